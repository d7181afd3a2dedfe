"""The grouped matrix products of training, each over all of a rank's physical experts at once.

The token-expert pairs are sorted by physical expert. `ends` is int32 [experts], where each expert's run of pairs ends.
"""

import torch
from torch.nn.functional import grouped_mm, pad

from ultraep_kernels.support.backend import Backend, uses_triton
from ultraep_kernels.support.checks import check_table
from ultraep_kernels.support.triton_import import tl, triton

NUM_WARPS = 8
TILE = 128  # A program computes a square of the result with this side.
PAIRS_AT_ONCE = 32
_ALIGNMENT = 8  # In elements. torch's `grouped_mm` needs strides that are multiples of 16 bytes.


def products(x: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Each pair of `x` [pairs, inputs] times its expert's matrix in `matrices` [experts, inputs, outputs]."""
    num_outputs = matrices.shape[2]
    if len(x) == 0:
        return x.new_empty(0, num_outputs)
    result = grouped_mm(_aligned(x.contiguous(), num_axes=1), _aligned(matrices, num_axes=2), offs=ends)
    if result.shape[1] == num_outputs:
        return result
    return result[:, :num_outputs].clone()


def outer_sums(
    left: torch.Tensor,
    right: torch.Tensor,
    ends: torch.Tensor,
    *,
    out: torch.Tensor | None = None,
    add: bool = False,
    backend: Backend | None = None,
) -> torch.Tensor:
    """For each expert, `left.T @ right` over its pairs, which is the gradient of its weights.

    `left` is [pairs, a], `right` is [pairs, b], and the result is float32 [experts, a, b]. torch's own product would
    round it to the dtype of its factors. With `add`, the result is added to `out`.
    """
    num_experts = len(ends)
    left_width = left.shape[1]
    right_width = right.shape[1]
    shape = (num_experts, left_width, right_width)
    check_table("ends", ends, (num_experts,), left.device)
    if out is not None:
        check_table("out", out, shape, left.device, torch.float32)
    if not uses_triton(left.device, backend):
        result = outer_sums_on_cpu(left, right, ends)
        if out is None:
            return result
        return out.add_(result) if add else out.copy_(result)

    result = left.new_empty(shape, dtype=torch.float32) if out is None else out
    needs_ieee = left.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    grid = (triton.cdiv(right_width, TILE), triton.cdiv(left_width, TILE), num_experts)
    outer_kernel[grid](
        left.contiguous(),
        right.contiguous(),
        ends,
        result,
        LEFT_WIDTH=left_width,
        RIGHT_WIDTH=right_width,
        TILE=TILE,
        PAIRS_AT_ONCE=PAIRS_AT_ONCE,
        ADD=add and out is not None,
        IEEE=needs_ieee,
        num_warps=NUM_WARPS,
    )
    return result


def outer_sums_on_cpu(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Products of 16-bit factors are exact in float32, so only the order of the additions differs from the kernel's."""
    if len(left) == 0:
        return left.new_zeros(len(ends), left.shape[1], right.shape[1], dtype=torch.float32)
    aligned_left = _aligned(left.float().contiguous(), num_axes=1)
    aligned_right = _aligned(right.float().contiguous(), num_axes=1)
    result = grouped_mm(aligned_left.T, aligned_right, offs=ends)
    return result[:, : left.shape[1], : right.shape[1]].contiguous()


def _aligned(tensor: torch.Tensor, num_axes: int) -> torch.Tensor:
    """Pad the last axes with zeros to multiples of _ALIGNMENT. No real model's sizes need that."""
    padding = []
    for size in reversed(tensor.shape[-num_axes:]):
        padding += [0, -size % _ALIGNMENT]
    return pad(tensor, padding) if any(padding) else tensor


@triton.jit
def outer_kernel(
    left: tl.tensor,
    right: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    LEFT_WIDTH: tl.constexpr,
    RIGHT_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    PAIRS_AT_ONCE: tl.constexpr,
    ADD: tl.constexpr,
    IEEE: tl.constexpr,
) -> None:
    """A program owns one tile of one expert's result, so the order of its additions is fixed."""
    expert = tl.program_id(2)
    start = tl.load(ends + expert - 1, mask=expert > 0, other=0)
    end = tl.load(ends + expert)
    rows = tl.program_id(1) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(0) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for first_pair in range(start, end, PAIRS_AT_ONCE):
        pairs = (first_pair + tl.arange(0, PAIRS_AT_ONCE)).to(tl.int64)[:, None]
        left_tile = tl.load(
            left + pairs * LEFT_WIDTH + rows[None, :], mask=(pairs < end) & (rows[None, :] < LEFT_WIDTH), other=0
        )
        right_tile = tl.load(
            right + pairs * RIGHT_WIDTH + columns[None, :],
            mask=(pairs < end) & (columns[None, :] < RIGHT_WIDTH),
            other=0,
        )
        total = tl.dot(tl.trans(left_tile), right_tile, total, input_precision="ieee" if IEEE else None)
    expert_out = out + expert.to(tl.int64) * LEFT_WIDTH * RIGHT_WIDTH
    target = expert_out + rows[:, None] * RIGHT_WIDTH + columns[None, :]
    in_bounds = (rows[:, None] < LEFT_WIDTH) & (columns[None, :] < RIGHT_WIDTH)
    if ADD:
        total += tl.load(target, mask=in_bounds)
    tl.store(target, total, mask=in_bounds)
