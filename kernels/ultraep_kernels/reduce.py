"""Add the gradients of a rank's replicas, wherever they are, into those of its home experts."""

import numpy as np
import torch
import triton
import triton.language as tl
from numba import carray, njit
from numpy.typing import NDArray

from ultraep_kernels.backend import Backend, uses_triton
from ultraep_kernels.checks import check_rank, check_table
from ultraep_kernels.launch import Launch, Stream
from ultraep_kernels.raw import pointer_at

TILE = 8192
PROGRAMS = 256
WARPS = 8


def reduce(
    slot_expert: torch.Tensor,
    sources: torch.Tensor,
    *,
    out: torch.Tensor,
    rank: int,
    stream: Stream = None,
    backend: Backend | None = None,
) -> None:
    """For each replica of an expert of `rank`, in the order of the plan's table, add its slot's row to its home's.

    slot_expert: int32 [ranks, slots].
    sources: int64 [ranks], the address of each rank's float32 [slots, width], aligned to 16 bytes if the rows are.
    out: float32 [homes, width].
    """
    (ranks, slots), (homes, width) = slot_expert.shape, out.shape
    check_table("slot_expert", slot_expert, (ranks, slots), out.device)
    check_table("sources", sources, (ranks,), out.device, torch.int64)
    check_table("out", out, (homes, width), out.device, torch.float32)
    check_rank(rank, ranks)
    if not uses_triton(out.device, backend):
        reduce_twin(slot_expert.numpy(), sources.numpy(), out.numpy(), rank)
        return
    sizes = {"RANKS": ranks, "HOMES": homes, "SLOTS": slots, "WIDTH": width, "TILE": TILE}
    launch = Launch(reduce_kernel, WARPS, sources=sources, out=out, rank=rank, **sizes)
    launch((min(PROGRAMS, -(-width // TILE)), 1, 1), stream, slot_expert)


@njit(nogil=True, cache=True)
def reduce_twin(
    slot_expert: NDArray[np.int32], sources: NDArray[np.int64], out: NDArray[np.float32], rank: int
) -> None:
    homes, width = out.shape
    for (holder, slot), expert in np.ndenumerate(slot_expert):
        if expert // homes == rank:
            row, source = out[expert % homes], carray(pointer_at(sources[holder] + 4 * slot * width), width, np.float32)
            for column in range(width):
                row[column] += source[column]


@triton.jit(do_not_specialize=["slot_expert", "sources", "rank"])
def reduce_kernel(
    slot_expert: tl.tensor,
    sources: tl.tensor,
    out: tl.tensor,
    rank: tl.tensor,
    RANKS: tl.constexpr,
    HOMES: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """An element belongs to one thread throughout, so the order of its additions is fixed without atomics."""
    for entry in range(RANKS * SLOTS):
        row = tl.load(slot_expert + entry).to(tl.int64) - rank * HOMES
        if (row >= 0) & (row < HOMES):
            address = tl.load(sources + entry // SLOTS) + tl.cast(entry % SLOTS, tl.int64) * WIDTH * 4
            source = tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 16 if WIDTH % 4 == 0 else 4)
            for tile in range(tl.program_id(0), (WIDTH + TILE - 1) // TILE, tl.num_programs(0)):
                column = tile * TILE + tl.arange(0, TILE)
                target, inside = out + row * WIDTH + column, column < WIDTH
                added = tl.load(source + column, mask=inside, cache_modifier=".cg")
                tl.store(target, tl.load(target, mask=inside) + added, mask=inside)
