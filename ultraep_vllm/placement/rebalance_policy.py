"""Decide at each rebalance check whether the static experts should move, and where to.

Every rank decides for itself, and all must get exactly the same layout. So random numbers have a fixed seed, every
sort is stable, and the arithmetic is only that which all processors round alike.

The search is one compiled call, which does not hold the GIL that a step needs.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from ultraep_kernels.support.jit import cached_njit
from ultraep_vllm.common.arrays import FloatArray, Int32Array, Int64Array
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.history import LoadSummary
from ultraep_vllm.placement.estimate import (
    LayerModel,
    chance_of_load,
    copy_waits,
    expected_time,
    is_only_reads,
    layer_time,
    uniform_draws,
)
from ultraep_vllm.placement.layout_search import search_from_current, search_with_new_copies, swaps_in_next_stage
from ultraep_vllm.placement.summation import pairwise_sum
from ultraep_vllm.placement.swaps import even_out
from ultraep_vllm.placement.variation import kept_by_layer, varied_loads

FIRST_CHECK_STEP = 32  # The step of the first rebalance check.
CHECK_INTERVAL = 256  # The number of steps between later checks.

# A history that has faded to fewer batches than this says nothing.
_MIN_HISTORY_BATCHES = 1e-3
# A rearrangement must take this share off a layer's time. A smaller gain is within the error of the estimate.
_MIN_GAIN = 0.015
# The largest of n normal samples is about sqrt(2 ln n) deviations above their mean, and 2 ln n is about 1.4 log2 n.
_TWO_LN_2 = 1.4
# Assumed: within an NVLink domain a move takes this many copies, as it goes through a buffer and two barriers.
_NVLINK_MOVE_COPIES = 4
# Assumed: between domains gloo moves 1.75 GB/s, through pinned host memory and TCP, where a copy moves 450 GB/s.
_GLOO_MOVE_COPIES = 256
# An asynchronous move stalls no step. It only delays its gain, assumed a quarter of a layer's time, by half its length.
_ASYNC_MOVE_SHARE = 1 / 8
# A layout is judged on scenarios in which each expert's load grows or shrinks by a factor of up to one plus these.
# On the history alone a redundant expert would be worth nothing, because swaps can fit any one load.
_MAX_DRIFTS = np.arange(8) / 5
# In the smallest batches a redundant expert evens out chance, so the scenarios are this many random batches instead.
_NUM_RANDOM_BATCHES = 64


def move_price(settings: ResolvedSettings, move_time: float | None = None, *, is_async: bool = True) -> float:
    """The time that serving loses when every rank receives one expert. Both times are in token-expert pairs.

    move_time: the measured length of such a move. By default it is assumed from the cost of a copy.
    """
    nvlink_move_time = _NVLINK_MOVE_COPIES * settings.costs.copy
    if move_time is None:
        is_one_domain = settings.domain_size == settings.num_ranks
        move_time = nvlink_move_time if is_one_domain else _GLOO_MOVE_COPIES * settings.costs.copy
    lost_time = move_time * _ASYNC_MOVE_SHARE if is_async else move_time
    return max(nvlink_move_time, lost_time)


@dataclass(frozen=True)
class RebalancePolicy:
    """Moves experts only where the predicted gain exceeds both the noise of the history and the price of the moves."""

    settings: ResolvedSettings
    price: float | None = None  # From `move_price`. None stands for its default.

    def rearranged(self, summary: LoadSummary, current: Int32Array) -> Int32Array:
        """The layout after the moves that pay. An expert that stays on its rank keeps its row.

        current: [layers, ranks, static], each static expert's logical expert, or -1. The result is of the same form.
        """
        num_layers, num_experts = summary.load.shape
        num_ranks = self.settings.num_ranks
        if current.shape[:2] != (num_layers, num_ranks) or (current >= num_experts).any():
            raise ValueError(f"the layout must have {num_layers} layers of {num_experts} experts on {num_ranks} ranks")
        if summary.batches < _MIN_HISTORY_BATCHES:
            return current.copy()
        load = np.array(summary.load, np.float64, order="C")
        layout = np.array(current, np.int64, order="C")
        _rearrange_layers(
            layout,
            load,
            kept_by_layer(summary),
            _drift_factors(num_experts),
            uniform_draws(_NUM_RANDOM_BATCHES, num_experts),
            copy_waits(self.settings, load.sum(1)),
            float(self.settings.costs.read),
            self.settings.domain_size,
            self.settings.speeds,
            float(summary.batches),
            self._price_per_step(summary.batches),
        )
        return layout.astype(current.dtype)

    def _price_per_step(self, num_batches: float) -> float:
        """What moving one expert must save in each step."""
        price = move_price(self.settings) if self.price is None else self.price
        # A move must pay before the next check, and sooner if the history is only a few batches.
        steps_to_repay = CHECK_INTERVAL * min(num_batches / FIRST_CHECK_STEP, 1)
        # All ranks receive their experts at the same time, so they share the price.
        return price / self.settings.num_ranks / steps_to_repay


@functools.cache
def _drift_factors(num_experts: int) -> FloatArray:
    """[scenarios, experts]: the factors on the experts' loads. Each scenario comes with its opposite."""
    drift = np.random.default_rng(0).uniform(-1, 1, (len(_MAX_DRIFTS), num_experts)) * _MAX_DRIFTS[:, None]
    factors = np.where(drift > 0, 1 + drift, 1 / (1 - drift))
    return np.concatenate([factors, 1 / factors])


@cached_njit(nogil=True)
def _rearrange_layers(
    layouts: Int64Array,
    loads: FloatArray,
    kept_batches: FloatArray,
    drift_factors: FloatArray,
    draws: FloatArray,
    waits: FloatArray,
    read_cost: float,
    domain_size: int,
    speeds: FloatArray,
    num_batches: float,
    price_per_step: float,
) -> None:
    """Improve `layouts` [layers, ranks, static] in place. `waits` is from `copy_waits`."""
    for layer in range(len(layouts)):
        load = loads[layer]
        if pairwise_sum(load) == 0:
            continue
        layout = layouts[layer]
        # Swaps can fit any few batches. So they fit half, and are judged on the others.
        fitted_loads = varied_loads(load, kept_batches[layer, ::2].copy())
        judged_loads = varied_loads(load, kept_batches[layer, 1::2].copy())
        if _num_rows(layout).sum() > len(load) and is_only_reads(load, read_cost):
            scenario_times = _random_reads(load, draws, read_cost)
        else:
            scenario_times = _scenario_times(load, drift_factors, judged_loads, read_cost)
        model = LayerModel(scenario_times, waits[layer], read_cost, domain_size, speeds)
        current = layout.copy()
        # The search repeats until nothing pays, so that the next check moves nothing if the traffic stays the same.
        while True:
            better_layout = _find_better_layout(layout, load, fitted_loads, model, num_batches, price_per_step)
            if better_layout is None:
                break
            _keep_rows(better_layout, current, layout)


@cached_njit()
def _scenario_times(
    load: FloatArray, drift_factors: FloatArray, other_loads: FloatArray, read_cost: float
) -> FloatArray:
    """[scenarios, experts]: each expert's time. Any `other_loads` make up half of the scenarios."""
    num_drifts = len(drift_factors)
    times = np.zeros((2 * num_drifts if len(other_loads) else num_drifts, len(load)))
    for scenario in range(num_drifts, len(times)):
        for expert in range(len(load)):
            times[scenario, expert] = expected_time(other_loads[scenario % len(other_loads), expert], read_cost)
    drifted = np.zeros(len(load))
    for scenario, factors in enumerate(drift_factors):
        for expert in range(len(load)):
            drifted[expert] = load[expert] * factors[expert]
        scale = pairwise_sum(load) / pairwise_sum(drifted)
        for expert in range(len(load)):
            times[scenario, expert] = expected_time(drifted[expert] * scale, read_cost)
    return times


@cached_njit()
def _random_reads(load: FloatArray, draws: FloatArray, read_cost: float) -> FloatArray:
    """[batches, experts]: a read for each expert that is active. `draws` has that shape."""
    times = np.zeros(draws.shape)
    for batch in range(len(draws)):
        for expert in range(len(load)):
            if draws[batch, expert] < chance_of_load(load[expert]):
                times[batch, expert] = read_cost
    return times


@cached_njit(inline="always")
def _find_better_layout(
    current: Int64Array,
    load: FloatArray,
    other_loads: FloatArray,
    model: LayerModel,
    num_batches: float,
    price_per_step: float,
) -> Int64Array | None:
    """The layout with the least time, counting the price of its moves. None if no layout gains enough."""
    num_ranks = len(current)
    current_time = layer_time(model, current)
    # This is the time if all ranks were exactly even. No layout takes less.
    lower_bound = pairwise_sum(model.expert_time.ravel()) / len(model.expert_time) / model.speeds.sum()
    # In a history of so few pairs, chance alone puts the busiest rank this far above the mean.
    _, log2_ranks = math.frexp(num_ranks - 1.0)
    noise = math.sqrt(_TWO_LN_2 * log2_ranks * pairwise_sum(load) / num_ranks / num_batches)
    time_to_beat = current_time * (1 - _MIN_GAIN) - noise
    if time_to_beat <= lower_bound:
        return None

    # Even if copies are free, the second term keeps an expert from moving for next to nothing.
    price_per_move = max(price_per_step, _MIN_GAIN * current_time / current.size)
    num_rows = _num_rows(current)
    has_redundant_experts = num_rows.sum() > len(load)
    best_layout = None
    for has_new_copies in (False, True):
        if not has_new_copies:
            search = search_from_current(load, other_loads, current, model.read_cost, model.domain_size, model.speeds)
        elif has_redundant_experts:
            search = search_with_new_copies(load, other_loads, current, num_rows, model.read_cost, model.domain_size)
        else:
            break
        total_swaps = 0
        while True:
            price = price_per_move * _num_moves(search.layout, current)
            if lower_bound + price >= time_to_beat:
                break
            time = layer_time(model, search.layout) + price
            if time < time_to_beat:
                best_layout = search.layout.copy()
                time_to_beat = time
            max_swaps = swaps_in_next_stage(total_swaps)
            num_swaps = even_out(search.layout, search.size, search.reach, model.speeds, max_swaps)
            if num_swaps == 0:
                break
            total_swaps += num_swaps
    return best_layout


@cached_njit()
def _num_rows(layout: Int64Array) -> Int64Array:
    """[ranks]: the number of static experts that each rank holds."""
    num_rows = np.zeros(len(layout), np.int64)
    for rank in range(len(layout)):
        for expert in layout[rank]:
            num_rows[rank] += expert >= 0
    return num_rows


@cached_njit()
def _num_moves(layout: Int64Array, current: Int64Array) -> int:
    """The number of static experts in `layout` that their rank does not hold now. Both are [ranks, static]."""
    num_moves = 0
    for rank in range(len(layout)):
        for expert in layout[rank]:
            num_moves += expert not in current[rank]
    return num_moves


@cached_njit()
def _keep_rows(layout: Int64Array, current: Int64Array, reordered: Int64Array) -> None:
    """Write `layout` into `reordered`, so that the experts that stay keep their rows and the new ones take the rest."""
    num_ranks, num_static = layout.shape
    for rank in range(num_ranks):
        is_taken = np.zeros(num_static, np.bool_)
        is_placed = np.zeros(num_static, np.bool_)
        for is_any_row_allowed in (False, True):
            for index, expert in enumerate(layout[rank]):
                for row in range(num_static):
                    is_allowed = is_any_row_allowed or current[rank, row] == expert
                    if is_allowed and not is_taken[row] and not is_placed[index]:
                        reordered[rank, row] = expert
                        is_taken[row] = True
                        is_placed[index] = True
