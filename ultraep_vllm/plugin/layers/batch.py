"""The size and the padding of the current batch, from vLLM's forward context, and the limits on any batch."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.utils.math_utils import cdiv, round_up


class BatchLimits(NamedTuple):
    """The most tokens that a MoE layer sees at once, over all ranks."""

    max_padded_tokens: int  # This bounds every batch, padding included. It sizes the buffers.
    max_microbatch_tokens_all_ranks: int  # Dual-batch overlap splits every large batch, which halves this.


def batch_limits(config: VllmConfig) -> BatchLimits:
    parallel = config.parallel_config
    max_tokens = config.scheduler_config.max_num_batched_tokens
    # Sequence parallelism pads each data-parallel rank's batch to a multiple of its tensor-parallel ranks.
    max_padding = parallel.tensor_parallel_size - 1 if parallel.use_sequence_parallel_moe else 0
    max_microbatch_tokens = max_tokens // max(parallel.num_ubatches, 1)
    return BatchLimits(
        max_padded_tokens=(max_tokens + max_padding) * parallel.data_parallel_size,
        max_microbatch_tokens_all_ranks=max_microbatch_tokens * parallel.data_parallel_size,
    )


@contextmanager
def made_up_batch(config: VllmConfig, moe: FusedMoEConfig, num_own_tokens: int) -> Iterator[None]:
    """The forward context in which a layer can run alone, if every rank brings so many tokens."""
    num_tokens = num_own_tokens * moe.sp_size
    num_engines = config.parallel_config.data_parallel_size
    num_tokens_across_dp = torch.full((num_engines,), num_tokens, dtype=torch.int32, device="cpu")
    with ExitStack() as stack:
        stack.enter_context(set_forward_context(None, config, num_tokens, num_tokens_across_dp))
        if dp_metadata := get_forward_context().dp_metadata:
            stack.enter_context(dp_metadata.sp_local_sizes(moe.sp_size))
        yield


def num_global_tokens(own_tokens: torch.Tensor, config: FusedMoEConfig) -> int:
    """The tokens of the batch over all ranks. Every rank already has these sizes, so this needs no collective.

    own_tokens: any tensor with a row for each of this rank's tokens.
    """
    dp_metadata = get_forward_context().dp_metadata
    sp_size = config.sp_size
    if dp_metadata is None:
        return int(own_tokens.shape[0] * sp_size)
    return sum(round_up(num_tokens, sp_size) for num_tokens in dp_metadata.num_tokens_across_dp_cpu.tolist())


def padding_mask(topk_ids: torch.Tensor, config: FusedMoEConfig) -> torch.Tensor | None:
    """bool [tokens]: which tokens of `topk_ids` are padding. It is None if vLLM does not say."""
    is_padding = get_forward_context().is_padding
    num_tokens = len(topk_ids)
    if is_padding is None or len(is_padding) == num_tokens:
        return is_padding
    if config.is_sequence_parallel and cdiv(len(is_padding), config.sp_size) == num_tokens:
        # The model padded the batch to a multiple of the ranks, and kept this rank's share.
        num_added = num_tokens * config.sp_size - len(is_padding)
        of_all_ranks = torch.nn.functional.pad(is_padding, (0, num_added), value=True)
        return of_all_ranks.view(config.sp_size, num_tokens)[config.ep_rank % config.sp_size]
    return is_padding[:num_tokens] if len(is_padding) > num_tokens else None


def mask_padding(topk_ids: torch.Tensor, config: FusedMoEConfig) -> torch.Tensor:
    """Set the ids of padding to -1, as most of vLLM's routers do. An all-gather carries the ids, but not the mask."""
    is_padding = padding_mask(topk_ids, config) if envs.VLLM_MOE_SKIP_PADDING else None
    if is_padding is None:
        return topk_ids
    return topk_ids.masked_fill(is_padding[:, None], -1)
