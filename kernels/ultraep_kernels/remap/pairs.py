"""Check and read a batch's token-expert pairs. Pair `token * top_k + k` is one entry of the router's `topk_ids`."""

import torch

from ultraep_kernels.support.checks import describe
from ultraep_kernels.support.triton_import import tl, triton

MAX_PAIRS = 2**30  # The kernels index and count pairs in int32.


def check_ids(ids: torch.Tensor, device: torch.device) -> None:
    if ids.dtype not in (torch.int32, torch.int64) or ids.ndim != 2 or ids.device != device:
        raise ValueError(f"ids must be int32 or int64 [tokens, top_k] on {device}, got {describe(ids)}")
    if ids.numel() > MAX_PAIRS:
        raise ValueError(f"a batch may hold {MAX_PAIRS} token-expert pairs, got {ids.numel()}: split it")


def check_padding(is_padding: torch.Tensor, device: torch.device) -> None:
    if is_padding.dtype != torch.bool or is_padding.stride() != (1,) or is_padding.device != device:
        raise ValueError(f"is_padding must be a contiguous bool [tokens] on {device}, got {describe(is_padding)}")


@triton.jit
def read_homes(
    ids: tl.tensor, logical_to_home: tl.tensor, pairs: tl.tensor, num_pairs: tl.tensor, num_experts: tl.tensor
) -> tl.tensor:
    """For each pair, the static id of its expert's home, or -1 for an invalid id."""
    expert = tl.load(ids + pairs, mask=pairs < num_pairs, other=-1)
    return tl.load(logical_to_home + expert, mask=(expert >= 0) & (expert < num_experts), other=-1)


@triton.jit
def is_real_token(is_padding: tl.tensor, mask_length: tl.tensor, token: tl.tensor) -> tl.tensor:
    """`is_padding` has `mask_length` entries. A token past them is not padding."""
    return tl.load(is_padding + token, mask=token < mask_length, other=0) == 0
