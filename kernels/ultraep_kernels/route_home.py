"""Send every pair to its expert's home, for a batch that is not planned."""

from collections.abc import Callable

import numpy as np
import torch
import triton
import triton.language as tl
from numba import njit
from numpy.typing import NDArray

from ultraep_kernels.backend import Backend, uses_triton
from ultraep_kernels.checks import check_table
from ultraep_kernels.launch import Launch
from ultraep_kernels.pairs import read_positions

TILE = 512
WARPS = 4


def bind_route_home(
    position: torch.Tensor, *, homes: int, slots: int, calls: torch.Tensor, backend: Backend | None = None
) -> Callable[[torch.Tensor, torch.Tensor], None]:
    """Returns `route_home(ids, out)`, which is `reroute` with an empty plan.

    slots: on each rank, in all banks.
    calls: int64 [1], to which each call adds one. It is counted on the device so that a replayed graph counts too.
    """
    check_table("position", position, (position.numel(),), calls.device)
    check_table("calls", calls, (1,), position.device, torch.int64)
    if homes < 1 or slots < 0:
        raise ValueError(f"a rank needs at least 1 home and 0 slots, got {homes} and {slots}")
    if not uses_triton(position.device, backend):
        tables = position.numpy(), calls.numpy(), homes, slots
        return lambda ids, out: route_home_twin(ids.numpy(), out.numpy(), *tables)
    launch = Launch(
        route_home_kernel,
        WARPS,
        position=position,
        calls=calls,
        experts=len(position),
        HOMES=homes,
        SLOTS=slots,
        TILE=TILE,
    )

    def route_home(ids: torch.Tensor, out: torch.Tensor) -> None:
        pairs = ids.numel()
        launch((-(-pairs // TILE) or 1, 1, 1), None, ids, out, pairs)

    return route_home


@njit(nogil=True, cache=True)
def route_home_twin(
    ids: NDArray[np.integer],
    out: NDArray[np.integer],
    position: NDArray[np.int32],
    calls: NDArray[np.int64],
    homes: int,
    slots: int,
) -> None:
    calls[0] += 1
    for pair, expert in np.ndenumerate(ids):
        out[pair] = position[expert] + position[expert] // homes * slots if 0 <= expert < len(position) else -1


@triton.jit(do_not_specialize=["ids", "out", "pairs", "position", "calls", "experts"])
def route_home_kernel(
    ids: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    position: tl.tensor,
    calls: tl.tensor,
    experts: tl.tensor,
    HOMES: tl.constexpr,
    SLOTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pair = tl.program_id(0) * TILE + tl.arange(0, TILE)
    at = read_positions(ids, position, pair, pairs, experts)
    tl.store(out + pair, tl.where(at >= 0, at + at // HOMES * SLOTS, -1), mask=pair < pairs)
    tl.atomic_add(calls, 1, mask=tl.program_id(0) == 0, sem="relaxed")
