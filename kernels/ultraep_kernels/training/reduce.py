"""Add the gradients of replicas, read from whichever ranks hold them, to those of this rank's static experts."""

import numpy as np
import torch
from numba import carray
from numpy.typing import NDArray

from ultraep_kernels.support.backend import Backend, uses_triton
from ultraep_kernels.support.checks import check_rank, check_table
from ultraep_kernels.support.jit import cached_njit
from ultraep_kernels.support.launch import KernelLauncher, Stream
from ultraep_kernels.support.raw_memory import pointer_at
from ultraep_kernels.support.triton_import import tl, triton

NUM_WARPS = 8
TILE = 8192  # A program adds this many elements at a time, which is 128 bytes for each thread.
MAX_PROGRAMS = 256
FLOAT_BYTES = 4
_FLOAT_BYTES = tl.constexpr(FLOAT_BYTES)  # A Triton kernel can read a global only if it is a constexpr.


def reduce(
    slot_source: torch.Tensor,
    slots_at: torch.Tensor,
    *,
    out: torch.Tensor,
    rank: int,
    stream: Stream = None,
    backend: Backend | None = None,
) -> None:
    """Add each replica of one of this rank's static experts to that expert's row of `out`, in the order of the plan.

    slot_source: int32 [ranks, slots], the static id that each slot copies, or -1.
    slots_at: int64 [ranks], the address of each rank's float32 [slots, width], aligned to 16 bytes if the rows are.
    out: float32 [static, width].
    """
    num_ranks, num_slots = slot_source.shape
    num_static, width = out.shape
    check_table("slot_source", slot_source, (num_ranks, num_slots), out.device)
    check_table("slots_at", slots_at, (num_ranks,), out.device, torch.int64)
    check_table("out", out, (num_static, width), out.device, torch.float32)
    check_rank(rank, num_ranks)
    if not uses_triton(out.device, backend):
        reduce_on_cpu(slot_source.numpy(), slots_at.numpy(), out.numpy(), rank)
        return
    launch = KernelLauncher(
        reduce_kernel,
        NUM_WARPS,
        slots_at=slots_at,
        out=out,
        rank=rank,
        NUM_RANKS=num_ranks,
        NUM_STATIC=num_static,
        NUM_SLOTS=num_slots,
        WIDTH=width,
        TILE=TILE,
    )
    num_programs = min(MAX_PROGRAMS, -(-width // TILE))
    launch((num_programs, 1, 1), stream, slot_source)


@cached_njit(nogil=True)
def reduce_on_cpu(
    slot_source: NDArray[np.int32], slots_at: NDArray[np.int64], out: NDArray[np.float32], rank: int
) -> None:
    num_static, width = out.shape
    for (holder, slot), static_id in np.ndenumerate(slot_source):
        if static_id // num_static == rank:
            target = out[static_id % num_static]
            address = slots_at[holder] + FLOAT_BYTES * slot * width
            source = carray(pointer_at(address), width, np.float32)
            for column in range(width):
                target[column] += source[column]


@triton.jit(do_not_specialize=["slot_source", "slots_at", "rank"])
def reduce_kernel(
    slot_source: tl.tensor,
    slots_at: tl.tensor,
    out: tl.tensor,
    rank: tl.tensor,
    NUM_RANKS: tl.constexpr,
    NUM_STATIC: tl.constexpr,
    NUM_SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """An element belongs to one thread throughout, so the order of its additions is fixed without atomics."""
    for entry in range(NUM_RANKS * NUM_SLOTS):
        row = tl.load(slot_source + entry).to(tl.int64) - rank * NUM_STATIC
        if (row >= 0) & (row < NUM_STATIC):
            first_slot_address = tl.load(slots_at + entry // NUM_SLOTS)
            address = first_slot_address + tl.cast(entry % NUM_SLOTS, tl.int64) * WIDTH * _FLOAT_BYTES
            # The hint about alignment allows loads of 128 bits.
            source = tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 16 if WIDTH % 4 == 0 else 4)
            for tile in range(tl.program_id(0), (WIDTH + TILE - 1) // TILE, tl.num_programs(0)):
                columns = tile * TILE + tl.arange(0, TILE)
                target = out + row * WIDTH + columns
                in_bounds = columns < WIDTH
                gradient = tl.load(source + columns, mask=in_bounds, cache_modifier=".cg")
                tl.store(target, tl.load(target, mask=in_bounds) + gradient, mask=in_bounds)
