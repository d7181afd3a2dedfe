"""Calculations on `Costs`: a named GPU's costs, the time of a set of copies, and the smallest batch to balance."""

import math
import sys
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from ultraep_kernels.support.jit import cached_njit
from ultraep_kernels.weight_copy.state import MIN_REPLICAS
from ultraep_vllm.common.arrays import FloatArray, Int32Array
from ultraep_vllm.common.costs import MODELLED_WINDOW_PER_LOAD, Costs
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.hardware import GpuSpec, ModelShape
from ultraep_vllm.core.kernel_times import kernel_time

PLAN_SECONDS = 50e-6  # Assumed: the kernels of one planned layer on a GPU.
WINDOW_SECONDS = 100e-6  # Assumed: the least dense work between two layers' experts.
# In a smaller batch the experts' time does not follow their load, however cheap a copy is.
MIN_TOKENS_FLOOR = 64
_HOTTEST_OVER_MEAN = 8  # Assumed: the load of a layer's hottest expert, over the mean.


def modelled_costs(model: ModelShape, gpu: GpuSpec) -> Costs:
    """The costs on a named GPU, from its fitted kernels and its assumed links. A server measures its own instead."""
    kernel = kernel_time(model, gpu)
    pair_seconds = kernel.pair
    return Costs(
        copy=math.ceil(model.expert_bytes / gpu.link_bytes / pair_seconds),
        read=kernel.read / pair_seconds,
        plan=PLAN_SECONDS / pair_seconds,
        window=WINDOW_SECONDS / pair_seconds,
        window_per_load=MODELLED_WINDOW_PER_LOAD,
        pair_seconds=pair_seconds,
    )


def default_min_tokens(costs: Costs, num_ranks: int, num_experts: int, top_k: int) -> int:
    """The batch size below which a plan would gain nothing, even if one rank had twice the mean load."""
    return max(MIN_TOKENS_FLOOR, costs.break_even(1, num_ranks, num_experts, top_k))


def with_costs(settings: ResolvedSettings, costs: Costs, num_experts: int) -> ResolvedSettings:
    """The settings with other costs, and with the `min_tokens` that follows from those unless the user gave one."""
    if settings.is_min_tokens_given:
        return replace(settings, costs=costs)
    min_tokens = default_min_tokens(costs, settings.num_ranks, num_experts, settings.top_k)
    return replace(settings, costs=costs, min_tokens=min_tokens)


def reachable_min_tokens(costs: Costs, num_ranks: int, num_experts: int, top_k: int, max_batch_tokens: int) -> int:
    """The default `min_tokens`, lowered towards half of the largest batch if such batches could gain from a replica."""
    default = default_min_tokens(costs, num_ranks, num_experts, top_k)
    # A prefetched replica needs no plan, and a few experts are compute-bound long before the average one is.
    hottest = min(_HOTTEST_OVER_MEAN, num_experts / top_k)
    smallest_useful = costs.prefetch_break_even(hottest, num_ranks, num_experts, top_k)
    worst_imbalance = min(num_ranks, num_experts / top_k)
    if default > max_batch_tokens and worst_imbalance > 2:
        smallest_useful = min(smallest_useful, costs.break_even(worst_imbalance - 1, num_ranks, num_experts, top_k))
    lowered = max(MIN_TOKENS_FLOOR, max_batch_tokens // 2, smallest_useful)
    if lowered > max_batch_tokens:
        return default
    return min(int(lowered), default)


class CompiledCosts(NamedTuple):
    """`Costs` in a form that compiled code can take."""

    copy: float
    read: float
    plan: float
    plan_fixed: float
    shared_per_load: float
    shared_min_load: float
    window: float
    window_per_load: float
    min_window_load: float
    min_relayed: int  # From this many new replicas of one expert, an on-demand copy is relayed.

    @classmethod
    def of(cls, costs: Costs) -> Self:
        *names, _ = cls._fields
        return cls._make([*(float(getattr(costs, name)) for name in names), _min_relayed(costs)])


# Compiled code uses the formulas of `Costs` itself, with `CompiledCosts` as their first argument.
row_time = cached_njit(inline="always")(Costs.row_time)
plan_delay = cached_njit(inline="always")(Costs.plan_delay)
window_at = cached_njit(inline="always")(Costs.window_at)
NO_RELAY = sys.maxsize  # As `min_relayed`. A prefetch is never relayed.


def _min_relayed(costs: Costs) -> int:
    return MIN_REPLICAS if costs.relay else NO_RELAY


def copy_rounds(costs: Costs, source: Int32Array, num_static: int) -> FloatArray:
    """The time to fill some slots on demand, as the number of copies in series on the busiest link.

    source: [..., ranks, slots], the static id that each slot copies, or -1.
    num_static: the static experts on each rank.
    """
    leading_shape = source.shape[:-2]
    layers = np.ascontiguousarray(source).reshape(math.prod(leading_shape), *source.shape[-2:])
    return np.reshape([layer_copy_rounds(layer, num_static, _min_relayed(costs)) for layer in layers], leading_shape)


@cached_njit(nogil=True)
def layer_copy_rounds(source: Int32Array, num_static: int, min_relayed: int) -> float:
    """`copy_rounds` of one layer's `source` [ranks, slots]."""
    num_ranks, num_slots = source.shape
    num_replicas = np.zeros(num_ranks * num_static, np.int64)
    for rank, slot in np.ndindex(num_ranks, num_slots):
        if source[rank, slot] >= 0:
            num_replicas[source[rank, slot]] += 1
    sent = np.zeros(num_ranks)
    most_received = 0
    for rank in range(num_ranks):
        num_received = 0
        for static_id in source[rank]:
            if static_id >= 0:
                # With the relay, a replica gets one stripe from the source, and sends it to the other replicas.
                stripe = 1 / num_replicas[static_id] if num_replicas[static_id] >= min_relayed else 1
                sent[static_id // num_static] += stripe
                sent[rank] += 1 - stripe
                num_received += 1
        most_received = max(most_received, num_received)
    return float(max(sent.max(), most_received))
