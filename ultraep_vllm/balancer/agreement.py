"""Decide at which sizes ranks without gathered ids agree on a small batch's active experts, to choose its copies.

An agreement is an all-reduce in every layer, which a CUDA graph cannot leave out later. So the sizes are fixed at
start, before any traffic is known. See docs/development/decoding.md.
"""

from dataclasses import replace

import numpy as np

from ultraep_kernels.remap.choose import MAX_CHOSEN_PAIRS
from ultraep_kernels.remap.copy_search import search_on_cpu
from ultraep_vllm.balancer.choice_gain import MAX_REDUNDANT, choice_time, read_times
from ultraep_vllm.balancer.routes import size_class, small_batch_pairs
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.history import LoadSummary
from ultraep_vllm.core.layout import Layout
from ultraep_vllm.placement.estimate import chance_of_load, uniform_draws
from ultraep_vllm.placement.layout_search import choose_layout

# These stand in where nothing is timed. NVIDIA's aiconfigurator measured the all-reduces, of 1 KiB on eight H100s:
# vLLM's custom one in a graph, which only tensor parallelism has, and NCCL's.
MARK_SECONDS = 1.5e-6  # Assumed.
TENSOR_PARALLEL_SECONDS = MARK_SECONDS + 4.6e-6
ALL_TO_ALL_SECONDS = MARK_SECONDS + 15.6e-6
_NUM_SAMPLES = 128


def could_gain_by_agreement(settings: ResolvedSettings) -> bool:
    return 0 < settings.num_redundant <= MAX_REDUNDANT and not settings.has_gathered_ids


def with_agreement(settings: ResolvedSettings, cost: float, num_experts: int) -> ResolvedSettings:
    """The settings with this cost of an agreement, and with the buckets in which the choice of copies repays it."""
    if not could_gain_by_agreement(settings):
        return settings
    settings = replace(settings, costs=replace(settings.costs, agreement=cost))
    # The last small bucket is left out: dual-batch overlap puts unsplit batches in it that are too large for a choice.
    end = size_class(min((settings.min_tokens - 1) * settings.top_k, MAX_CHOSEN_PAIRS))
    buckets = [bucket for bucket in range(end) if _repays(small_batch_pairs(bucket), settings, num_experts)]
    return replace(settings, agreeing_buckets=tuple(buckets))


def _repays(num_pairs: int, settings: ResolvedSettings, num_experts: int) -> bool:
    """Compare the choice with the best table, on random batches in which all experts are equally popular."""
    costs = settings.costs
    expert_load = num_pairs / num_experts
    if num_pairs < settings.top_k or costs.read <= max(expert_load, 1):
        return False
    even_load = LoadSummary(np.full((1, num_experts), expert_load), batches=1)
    layout = Layout.from_physical_to_logical(choose_layout(even_load, settings))
    reads_saved = 0
    num_moves = 0
    for is_active in uniform_draws(_NUM_SAMPLES, num_experts) < chance_of_load(expert_load):
        # The best table gives each rank an equal number of experts.
        by_table = np.bincount(np.flatnonzero(is_active) % settings.num_ranks, minlength=1)
        homes = layout.logical_to_home[0, is_active]
        holders = np.full(layout.physical_to_logical.size, -1, np.int32)
        holders[homes] = homes
        num_moves += search_on_cpu(holders, layout.redundant_to_home[0], read_times(settings))
        by_choice = np.bincount(holders[homes] // layout.num_static, minlength=1)
        reads_saved += by_table.max() - by_choice.max()
    cost = costs.agreement + choice_time(costs, num_pairs, np.array(num_moves / _NUM_SAMPLES))
    return bool(reads_saved / _NUM_SAMPLES * costs.read > cost)
