"""Mark the experts that a small batch uses. The sum of all ranks' marks lets ranks with different ids choose alike."""

from collections.abc import Callable

import torch

from ultraep_kernels.support.backend import Backend, uses_triton
from ultraep_kernels.support.launch import KernelLauncher
from ultraep_kernels.support.triton_import import tl, triton

NUM_WARPS = 4
TILE = 512
# vLLM's custom all-reduce takes only floats, and only a multiple of 16 bytes. Anything else goes to the slower NCCL.
MARK_DTYPE = torch.float32
_WIDTH_MULTIPLE = 4


def bind_mark(
    num_experts: int, device: torch.device, backend: Backend | None = None
) -> Callable[[torch.Tensor], torch.Tensor]:
    """Returns a function from contiguous ids to a new vector, which has 1 for each expert among them and else 0.

    The vector is new each time, because a captured all-reduce needs its input in the graph's own memory.
    """
    width = -(-num_experts // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE
    if not uses_triton(device, backend):

        def mark_on_cpu(ids: torch.Tensor) -> torch.Tensor:
            marks = ids.new_zeros(width, dtype=MARK_DTYPE)
            experts = ids.numpy()
            marks.numpy()[experts[(experts >= 0) & (experts < num_experts)]] = 1
            return marks

        return mark_on_cpu

    launch = KernelLauncher(mark_kernel, NUM_WARPS, NUM_EXPERTS=num_experts, WIDTH=width, TILE=TILE)

    def mark(ids: torch.Tensor) -> torch.Tensor:
        marks = ids.new_empty(width, dtype=MARK_DTYPE)
        launch((1, 1, 1), None, ids, marks, ids.numel())
        return marks

    return mark


@triton.jit(do_not_specialize=["ids", "marks", "num_pairs"])
def mark_kernel(
    ids: tl.tensor,
    marks: tl.tensor,
    num_pairs: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = tl.arange(0, TILE)
    for start in range(0, WIDTH, TILE):
        tl.store(marks + start + tile, 0.0, mask=start + tile < WIDTH)
    tl.debug_barrier()
    for start in range(0, num_pairs, TILE):
        expert = tl.load(ids + start + tile, mask=start + tile < num_pairs, other=-1)
        tl.store(marks + expert, 1.0, mask=(expert >= 0) & (expert < NUM_EXPERTS))
