"""Times a layer's own expert kernel. A quantized one is several times as quick as a plain matrix product."""

from collections.abc import Callable, Sequence

import torch
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv

from ultraep_vllm.balancer.tuning import REPEATS, ExpertShape, time_once, typical_time
from ultraep_vllm.core.layout import LayoutState
from ultraep_vllm.distributed.group import ExpertParallelGroup
from ultraep_vllm.plugin.layers.balanced_layer import EXPERT_WEIGHT_PREFIXES, BalancedLayer
from ultraep_vllm.plugin.layers.batch import made_up_batch

# The token-expert pairs of a busy rank: enough that arithmetic decides its time, and not the reading of weights.
_NUM_BUSY_PAIRS = {"cuda": 8192, "cpu": 256}


def expert_shape(layer: BalancedLayer) -> ExpertShape:
    """The sizes of one expert of this layer, without its kernel's time."""
    config = layer.moe_config
    named = layer.named_parameters(recurse=False)
    tensors = [tensor for name, tensor in named if name.startswith(EXPERT_WEIGHT_PREFIXES)]
    num_rows = len(max(tensors, key=lambda tensor: tensor.nbytes))
    layer_bytes = sum(tensor.nbytes for tensor in tensors if tensor.ndim > 1 and len(tensor) == num_rows)
    num_matrices = 3 if config.is_act_and_mul else 2
    return ExpertShape(
        hidden_size=config.hidden_dim,
        num_weights=num_matrices * config.hidden_dim * config.intermediate_size_per_partition,
        nbytes=layer_bytes // num_rows,
        dtype=config.in_dtype,
        top_k=config.experts_per_token,
        num_experts=config.num_logical_experts,
    )


def static_expert_ids(layout_state: LayoutState, *, has_slots: bool) -> list[range]:
    """For each rank, the ids under which the kernel knows its static experts."""
    ids_by_rank = []
    first_id = 0
    for logical_ids in layout_state.layout.physical_to_logical[0]:
        num_used = int((logical_ids >= 0).sum())
        ids_by_rank.append(range(first_id, first_id + num_used))
        first_id += layout_state.capacity.num_local_experts if has_slots else num_used
    return ids_by_rank


@torch.inference_mode()
def seconds_per_pair(
    layer: BalancedLayer, config: VllmConfig, group: ExpertParallelGroup, ids_by_rank: Sequence[range]
) -> float | None:
    """The time that one more pair takes on this rank, or None if it is too short to tell. Every rank calls this.

    The even ranks get all of one batch, and the odd ranks all of another. What the kernel spends on each token of a
    batch, wherever its experts are, drops out of the difference. A kernel that includes the all-to-all waits for the
    busiest rank, so for such a kernel the second batch goes to all ranks, and the first rank's pairs are counted.
    """
    moe = layer.moe_config
    top_k = moe.experts_per_token
    num_senders = moe.dp_size * moe.sp_size
    num_tokens = _num_busy_tokens(layer, config, group)

    first_busy_ranks = range(0, group.size, 2)
    if layer.includes_all2all:
        second_busy_ranks = range(group.size)
        counted_ids = ids_by_rank[0]
    else:
        second_busy_ranks = range(1, group.size, 2)
        counted_ids = ids_by_rank[group.rank]

    samples: list[tuple[int, float]] = []
    for busy_ranks in (first_busy_ranks, second_busy_ranks):
        topk_ids = _batch_for(busy_ranks, ids_by_rank, num_tokens, top_k)
        is_counted = (topk_ids >= counted_ids.start) & (topk_ids < counted_ids.stop)
        num_pairs = int(is_counted.sum()) * num_senders
        samples.append((num_pairs, _kernel_seconds(layer, config, topk_ids, group.device)))
    (few_pairs, short_time), (many_pairs, long_time) = sorted(samples)
    if many_pairs > few_pairs and long_time > short_time:
        return (long_time - short_time) / (many_pairs - few_pairs)
    return None


@torch.inference_mode()
def seconds_per_added_expert(
    layer: BalancedLayer, config: VllmConfig, group: ExpertParallelGroup, ids_by_rank: Sequence[range]
) -> float | None:
    """What one more expert adds to this rank's time for the same load, as a replica does. Every rank calls this.

    Returns None if the rank cannot tell. On a CPU that converts the weights for each call, it is many copies' time.
    """
    top_k = layer.moe_config.experts_per_token
    num_tokens = _num_busy_tokens(layer, config, group)
    busy_ranks = range(0, group.size, 2)
    own_ids = ids_by_rank[group.rank]
    samples = []
    for min_experts in (0, sum(len(ids_by_rank[rank]) for rank in busy_ranks)):
        topk_ids = _batch_for(busy_ranks, ids_by_rank, num_tokens, top_k, min_experts)
        num_experts = len(set(topk_ids.flatten().tolist()).intersection(own_ids))
        samples.append((num_experts, _kernel_seconds(layer, config, topk_ids, group.device)))
    (few_experts, short_time), (many_experts, long_time) = samples
    return max(long_time - short_time, 0) / (many_experts - few_experts) if many_experts > few_experts else None


def _num_busy_tokens(layer: BalancedLayer, config: VllmConfig, group: ExpertParallelGroup) -> int:
    """The tokens that each sender needs to keep half of the ranks busy."""
    moe = layer.moe_config
    num_pairs = _NUM_BUSY_PAIRS[group.device.type] * (group.size // 2)
    wanted_tokens = cdiv(num_pairs, moe.experts_per_token * moe.dp_size * moe.sp_size)
    return max(1, min(wanted_tokens, config.scheduler_config.max_num_batched_tokens // moe.sp_size))


def _batch_for(
    busy_ranks: range, ids_by_rank: Sequence[range], num_tokens: int, top_k: int, min_experts: int = 0
) -> torch.Tensor:
    """Physical ids [num_tokens, top_k] that load the busy ranks evenly, with distinct experts for each token."""
    # In this order the busy ranks' first rows come first, then their second rows, and the other ranks come last.
    candidates = sorted(
        (rank not in busy_ranks, row, physical_id)
        for rank, ids in enumerate(ids_by_rank)
        for row, physical_id in enumerate(ids)
    )
    num_experts = max(top_k, len(busy_ranks), min_experts)
    chosen = torch.tensor([physical_id for _, _, physical_id in candidates[:num_experts]])
    return chosen[torch.arange(num_tokens * top_k) % len(chosen)].view(num_tokens, top_k)


def _kernel_seconds(layer: BalancedLayer, config: VllmConfig, topk_ids: torch.Tensor, device: torch.device) -> float:
    moe = layer.moe_config
    generator = torch.Generator(device).manual_seed(0)  # The global generator is the sampler's.
    x = torch.randn(len(topk_ids), moe.hidden_dim, dtype=moe.in_dtype, device=device, generator=generator)
    topk_ids = topk_ids.to(device)
    topk_weights = torch.full_like(topk_ids, 1 / topk_ids.shape[1], dtype=torch.float32)
    times: list[float] = []

    def timer(run_kernel: Callable[[], object]) -> None:
        times.append(time_once(device, run_kernel))

    with layer.unbound(), made_up_batch(config, moe, len(topk_ids)):
        for _ in range(1 + REPEATS):
            layer.run_timed(x.clone(), topk_weights.clone(), topk_ids.clone(), timer)
    if not times:  # vLLM skips the kernel on a rank that receives no token.
        return 0.0
    return typical_time(times, device)
