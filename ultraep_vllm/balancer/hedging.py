"""Fit a table's shares to several loads at once.

Shares that are best for the predicted load can cost a read too many in every batch that differs from it. Here they are
judged on scenarios. Each costs a high norm of the ranks' times, which is close to the busiest rank's time but smooth.
"""

import numpy as np

from ultraep_kernels.support.jit import cached_njit
from ultraep_vllm.common.arrays import FloatArray, Int32Array, Int64Array
from ultraep_vllm.placement.estimate import expected_time

_NUM_SQUARINGS = 4  # The norm's power is 16. Squares and their roots round alike on all processors.
_MAX_SWEEPS = 3
_MAX_PARTNERS = 3  # A copy tries so many of its expert's other copies.
_STEPS = (1.0, 0.5, 0.25, 0.125)  # A move passes one of these parts of a copy's load to another copy.
_MIN_GAIN = 1e-4  # As a share of the cost.


@cached_njit(nogil=True)
def hedge_shares(
    logical: Int32Array, row_load: FloatArray, loads: FloatArray, read_cost: float, speeds: FloatArray
) -> None:
    """Improve `row_load` [ranks, rows], each physical expert's load in the first scenario, in place.

    logical: [ranks, rows], each physical expert's logical expert, or -1.
    loads: [scenarios, experts], all above 0.
    """
    num_ranks, num_rows = logical.shape
    experts = logical.ravel()
    copy_load = row_load.ravel()
    next_copy = _link_copies(experts, loads.shape[1])
    rank_time = np.zeros((len(loads), num_ranks))
    power_sums = np.zeros(len(loads))
    for scenario, load in enumerate(loads):
        for copy, expert in enumerate(experts):
            time = expected_time(copy_load[copy] * load[expert] / loads[0, expert], read_cost)
            rank_time[scenario, copy // num_rows] += time / speeds[copy // num_rows]
        for time in rank_time[scenario]:
            power_sums[scenario] += _power(time)

    for _ in range(_MAX_SWEEPS):
        has_moved = False
        for copy, expert in enumerate(experts):
            other = next_copy[copy]
            for _ in range(_MAX_PARTNERS):
                if other == copy or copy_load[copy] == 0:
                    break
                ranks = (copy // num_rows, other // num_rows)
                held = (copy_load[copy], copy_load[other])
                if ranks[0] != ranks[1]:
                    part = _make_best_move(rank_time, power_sums, ranks, held, loads[:, expert], read_cost, speeds)
                    copy_load[copy] -= part
                    copy_load[other] += part
                    has_moved |= part > 0
                other = next_copy[other]
        if not has_moved:
            return


@cached_njit(inline="always")
def _link_copies(experts: Int32Array, num_experts: int) -> Int64Array:
    """For each physical expert, the next one in a ring of its logical expert's copies."""
    first_copy = np.full(num_experts, -1)
    next_copy = np.arange(len(experts))
    for copy, expert in enumerate(experts):
        if expert >= 0:
            if first_copy[expert] < 0:
                first_copy[expert] = copy
            next_copy[copy] = next_copy[first_copy[expert]]
            next_copy[first_copy[expert]] = copy
    return next_copy


@cached_njit(nogil=True)
def _make_best_move(
    rank_time: FloatArray,
    power_sums: FloatArray,
    ranks: tuple[int, int],
    held: tuple[float, float],
    expert_load: FloatArray,
    read_cost: float,
    speeds: FloatArray,
) -> float:
    """Returns the load that the first of two copies should pass to the second, and updates the first two arguments.

    rank_time: [scenarios, ranks].
    power_sums: [scenarios], the sum of the powers of those times.
    ranks, held: the two copies' ranks and loads.
    expert_load: [scenarios].
    """
    best_cost = 0.0
    for power_sum in power_sums:
        best_cost += _root(power_sum) * (1 - _MIN_GAIN)
    best_part = 0.0
    # A load that is under one read in every scenario moves only as a whole.
    num_steps = len(_STEPS) if expert_load.max() > read_cost else 1
    # One more pass than there are steps applies the best of them.
    for attempt in range(num_steps + 1):
        is_applied = attempt == num_steps
        part = best_part if is_applied else _STEPS[attempt] * held[0]
        if part == 0:
            break
        cost = 0.0
        for scenario, power_sum in enumerate(power_sums):
            factor = expert_load[scenario] / expert_load[0]
            for side, change in enumerate((-part, part)):
                time = rank_time[scenario, ranks[side]]
                time_before = expected_time(held[side] * factor, read_cost)
                time_after = expected_time((held[side] + change) * factor, read_cost)
                new_time = time + (time_after - time_before) / speeds[ranks[side]]
                power_sum += _power(new_time) - _power(time)
                if is_applied:
                    rank_time[scenario, ranks[side]] = new_time
                    power_sums[scenario] = power_sum
            cost += _root(power_sum)
        if cost < best_cost:
            best_cost = cost
            best_part = part
    return best_part


@cached_njit(inline="always")
def _power(value: float) -> float:
    for _ in range(_NUM_SQUARINGS):
        value *= value
    return value


@cached_njit(inline="always")
def _root(value: float) -> float:
    value = max(value, 0.0)  # Rounding can leave a sum of powers just below 0.
    for _ in range(_NUM_SQUARINGS):
        value = np.sqrt(value)
    return value
