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
    position: torch.Tensor, standing: int, rows: int, backend: Backend | None = None
) -> Callable[[torch.Tensor, torch.Tensor], None]:
    """Returns `route_home(ids, out)`, which is `reroute` with an empty plan. A rank has `standing` of its `rows`."""
    check_table("position", position, (position.numel(),), position.device)
    if not 1 <= standing <= rows:
        raise ValueError(f"a rank needs from 1 to all of its {rows} rows standing, got {standing}")
    if not uses_triton(position.device, backend):
        return lambda ids, out: route_home_twin(ids.numpy(), out.numpy(), position.numpy(), standing, rows - standing)
    sizes = {"STANDING": standing, "SLOTS": rows - standing, "TILE": TILE}
    launch = Launch(route_home_kernel, WARPS, position=position, experts=len(position), **sizes)

    def route_home(ids: torch.Tensor, out: torch.Tensor) -> None:
        pairs = ids.numel()
        launch((-(-pairs // TILE) or 1, 1, 1), None, ids, out, pairs)

    return route_home


@njit(nogil=True, cache=True)
def route_home_twin(
    ids: NDArray[np.integer], out: NDArray[np.integer], position: NDArray[np.int32], standing: int, slots: int
) -> None:
    for pair, expert in np.ndenumerate(ids):
        out[pair] = position[expert] + position[expert] // standing * slots if 0 <= expert < len(position) else -1


@triton.jit(do_not_specialize=["ids", "out", "pairs", "position", "experts"])
def route_home_kernel(
    ids: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    position: tl.tensor,
    experts: tl.tensor,
    STANDING: tl.constexpr,
    SLOTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pair = tl.program_id(0) * TILE + tl.arange(0, TILE)
    at = read_positions(ids, position, pair, pairs, experts)
    tl.store(out + pair, tl.where(at >= 0, at + at // STANDING * SLOTS, -1), mask=pair < pairs)
