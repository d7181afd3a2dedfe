"""Predict one layer's time under a layout, given what the lookup table, the replica slots and the plans can mend.

Every time is in token-expert pairs, the unit of `Costs`.
"""

import functools
from typing import NamedTuple

import numpy as np

from ultraep_kernels.remap.choose import MAX_CHOSEN_PAIRS
from ultraep_kernels.support.jit import cached_njit
from ultraep_vllm.common.arrays import FloatArray, Int64Array
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.handicaps import handicap_shares

# The copies of each replicated expert share out its time anew this many times, since each affects the others' ranks.
_NUM_SWEEPS = 8
# Only this share of the slots' best gain counts, because forecasts err and smaller batches get no slots.
_SLOT_GAIN_SHARE = 0.5


class LayerModel(NamedTuple):
    """All that a layer's mean time over some batches depends on, apart from the layout."""

    expert_time: FloatArray  # [batches, experts], from `expected_time`. The batches must be of about one size.
    copy_waits: FloatArray  # [slots], from `copy_waits`.
    read_cost: float
    domain_size: int
    speeds: FloatArray  # [ranks]


def copy_waits(settings: ResolvedSettings, num_pairs: FloatArray) -> FloatArray:
    """[layers, slots]: how long a layer waits for 1, 2, ... rounds of copies. A small batch would wait forever.

    num_pairs: [layers], the size of a batch.
    """
    costs = settings.costs
    rounds = np.arange(1.0, 1 + settings.num_slots)
    mean_load = num_pairs[:, None] / settings.num_ranks
    # A copy on demand needs a plan. That is an extra cost, unless every batch is planned anyway.
    paid_anyway = costs.plan_delay(0, mean_load) if settings.route == "plan" else 0
    waits = costs.plan_delay(rounds, mean_load) - paid_anyway
    if settings.route == "table":
        waits = np.full(waits.shape, np.inf)
    if settings.prefetch:
        waits = np.minimum(waits, costs.delay(rounds, mean_load))
    is_large = num_pairs >= settings.min_tokens * settings.top_k
    return np.where(is_large[:, None], waits, np.inf)


@cached_njit()
def expected_time(mean_load: float, read_cost: float) -> float:
    """A physical expert's mean time. It takes at least one read of its weights, except in a batch with no load."""
    return max(mean_load, read_cost * float(chance_of_load(mean_load)))


@cached_njit(inline="always")
def chance_of_load(mean_load: float) -> float:
    """1 - exp(-mean_load). A series stands in, because processors round `exp` in different ways."""
    return 1 - 1 / (1 + mean_load * (1 + mean_load * (1 / 2 + mean_load / 6)))


@cached_njit()
def is_only_reads(load: FloatArray, read_cost: float) -> bool:
    """Whether batches of this mean load [experts] take one read for each active expert, whose copy they can choose."""
    return bool(load.max() < read_cost and load.sum() <= MAX_CHOSEN_PAIRS)


@functools.cache
def uniform_draws(num_samples: int, width: int) -> FloatArray:
    """[samples, width], the same on every rank. Each column has one draw in each equal part of the range 0 to 1."""
    draws = np.tile((np.arange(num_samples) + 0.5) / num_samples, (width, 1))
    return np.ascontiguousarray(np.random.default_rng(0).permuted(draws, axis=1).T)


@cached_njit(inline="always")
def layer_time(model: LayerModel, layout: Int64Array) -> float:
    """layout: [ranks, static], each static expert's logical expert, or -1."""
    static_time = static_expert_times(layout, model.expert_time, model.read_cost, model.speeds)
    return float(_time_with_slots(static_time, model.copy_waits, model.read_cost, model.domain_size, model.speeds))


@cached_njit(nogil=True)
def static_expert_times(
    layout: Int64Array, expert_time: FloatArray, read_cost: float, speeds: FloatArray
) -> FloatArray:
    """Split each logical expert's time over its static experts, so as to even out their ranks.

    layout: [ranks, static], each static expert's logical expert, or -1.
    expert_time: [batches, experts].

    Returns [batches, ranks, static].
    """
    num_batches, num_experts = expert_time.shape
    num_ranks, num_static = layout.shape
    # Each expert's copies form a linked list of static ids. A second copy on the same rank is left out.
    last_copy = np.full(num_experts, -1)
    previous_copy = np.full(layout.size, -1)
    for static_id, expert in enumerate(layout.ravel()):
        if expert >= 0 and last_copy[expert] // num_static != static_id // num_static:
            previous_copy[static_id] = last_copy[expert]
            last_copy[expert] = static_id
    last_copy_of_replicated = last_copy[previous_copy[last_copy] >= 0]

    times = np.zeros((num_batches, layout.size))
    for batch in range(num_batches):
        static_time = times[batch]
        rank_time = handicap_shares(speeds, num_ranks) * expert_time[batch].sum()
        # Each expert's whole time starts on its last copy.
        for logical_id, copy in enumerate(last_copy):
            static_time[copy] = expert_time[batch, logical_id]
            rank_time[copy // num_static] += expert_time[batch, logical_id]
        for _ in range(_NUM_SWEEPS):
            for copy in last_copy_of_replicated:
                while copy >= 0:
                    other_copy = previous_copy[copy]
                    while other_copy >= 0:
                        _share_between(static_time, rank_time, copy, other_copy, num_static, read_cost)
                        other_copy = previous_copy[other_copy]
                    copy = previous_copy[copy]
    return times.reshape(num_batches, num_ranks, num_static)


@cached_njit(inline="always")
def _share_between(
    static_time: FloatArray, rank_time: FloatArray, copy: int, other_copy: int, num_static: int, read_cost: float
) -> None:
    """Share the time of two copies of an expert anew. Each copy takes no time, or at least one read."""
    rank = copy // num_static
    other_rank = other_copy // num_static
    total = static_time[copy] + static_time[other_copy]
    # These are the two ranks' times without this expert.
    base = rank_time[rank] - static_time[copy]
    other_base = rank_time[other_rank] - static_time[other_copy]
    if total < 2 * read_cost or abs(other_base - base) > total - read_cost:
        # A split would not repay the second read, so the less busy rank takes all.
        part = total if base < other_base else 0.0
    else:
        even_part = (total + other_base - base) / 2
        part = min(max(even_part, read_cost), total - read_cost)
    static_time[copy] = part
    static_time[other_copy] = total - part
    rank_time[rank] = base + part
    rank_time[other_rank] = other_base + total - part


@cached_njit(nogil=True)
def _time_with_slots(
    static_times: FloatArray, copy_waits: FloatArray, read_cost: float, domain_size: int, speeds: FloatArray
) -> float:
    """The busiest rank's mean time, if each round of copies lets a rank shed the load of one more expert.

    static_times: [batches, ranks, static]. It is overwritten.
    """
    num_ranks = static_times.shape[1]
    total = 0.0
    rank_time = np.zeros(num_ranks)
    domain_speed = np.zeros(num_ranks // domain_size)
    for rank in range(num_ranks):
        domain_speed[rank // domain_size] += speeds[rank]
    for static_time in static_times:
        domain_mean = np.zeros(num_ranks // domain_size)
        for rank in range(num_ranks):
            time_at_full_speed = static_time[rank].sum()
            rank_time[rank] = time_at_full_speed / speeds[rank]
            domain_mean[rank // domain_size] += time_at_full_speed / domain_speed[rank // domain_size]
        busiest = 0.0
        for rank in range(num_ranks):
            if rank_time[rank] > busiest:
                # Replicas stay in their domain, so a rank can at best come down to the domain's mean.
                excess = rank_time[rank] - domain_mean[rank // domain_size]
                shed = 0.0
                best_gain = 0.0
                for wait in copy_waits:
                    heaviest = static_time[rank].argmax()
                    shed += max(static_time[rank, heaviest] - read_cost, 0.0) / speeds[rank]
                    static_time[rank, heaviest] = 0
                    best_gain = max(best_gain, min(shed, excess) - wait)
                busiest = max(busiest, rank_time[rank] - _SLOT_GAIN_SHARE * best_gain)
        total += busiest
    return total / len(static_times)
