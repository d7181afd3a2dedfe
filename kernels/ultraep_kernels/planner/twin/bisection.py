"""Step 2: bisect each strategy's ceilings, and keep the quickest plan."""

import numpy as np
from numba import njit

from ultraep_kernels.planner import search
from ultraep_kernels.planner.twin.closing import close_ranks, fill_spares
from ultraep_kernels.planner.twin.domain import Domain, Ints, read_domain
from ultraep_kernels.planner.twin.flow import flow


@njit(nogil=True, cache=True)
def plan_twin(
    load: Ints, copy_cost: int, resident: Ints, domain_size: int, strategies: int, slot_expert: Ints, slot_quota: Ints
) -> None:
    """`plan` on arrays, unchecked. It fills the last two, [ranks, slots]. `strategies` is `strategy_count(slots)`."""
    for first in range(0, len(resident), domain_size):
        domain, offset = read_domain(load, resident, first, domain_size)
        experts, quotas = _quickest(domain, -(-copy_cost >> domain.unit_shift), strategies)
        for rank, slot in np.ndindex(experts.shape):
            slot_expert[first + rank, slot] = experts[rank, slot] + offset if experts[rank, slot] >= 0 else -1
            slot_quota[first + rank, slot] = quotas[rank, slot] << domain.unit_shift


@njit(nogil=True, cache=True)
def _quickest(domain: Domain, cost: int, strategies: int) -> tuple[Ints, Ints]:
    ranks, slots = domain.resident.shape
    mean, busiest = -(-domain.level.sum() // ranks), domain.level.max()
    # Three plans swap roles, so none is copied: the best of all, this strategy's best, and the current attempt.
    experts, quotas = np.full((3, ranks, slots), -1, np.int32), np.zeros((3, ranks, slots), np.int32)
    best, fitted, trial = 0, 1, 2
    # Free copies need only the strategies with no limit, and strategy 0 needs residents.
    first_strategy = strategies - search.STYLES if cost == 0 else 0 if domain.resident.max() >= 0 else 1
    time_to_match, is_planned = busiest - (cost > 0), False

    # The last strategy goes first: it nearly always fits at once, and its time rules out most of the others' ceilings.
    for strategy in range(strategies - 1, first_strategy - 1, -1):
        limit = (strategy + search.STYLES - 1) // search.STYLES  # the rounds are entry `limit - 1` of `round_limits`
        rounds = min(limit + max(limit - search.DENSE_ROUNDS, 0), max(slots, search.RELAYED_ROUNDS))
        low, high, probe = 0, search.CEILINGS, 0
        while low < high and _ceiling(mean, busiest, low) + rounds * cost <= time_to_match:
            ceiling = _ceiling(mean, busiest, probe)
            if strategy == 0:
                fits = flow(domain, ceiling, experts[trial], quotas[trial])
            else:
                style = (strategy - 1) % search.STYLES
                fits = close_ranks(domain, ceiling, rounds, style, experts[trial], quotas[trial])
            if fits:
                high, fitted, trial = probe, trial, fitted
            else:
                low = probe + 1
            probe = (low + high) // 2
        time = _ceiling(mean, busiest, high) + rounds * cost
        if high < search.CEILINGS and time <= time_to_match:
            time_to_match, best, fitted, is_planned = time, fitted, best, True

    for rank, slot in np.ndindex(ranks, slots):
        if quotas[best, rank, slot] == 0:
            experts[best, rank, slot] = -1
    if cost == 0 and is_planned:
        fill_spares(domain, experts[best], quotas[best])
    return experts[best], quotas[best]


@njit(nogil=True, cache=True)
def _ceiling(mean: int, busiest: int, number: int) -> int:
    return mean + (busiest - mean) * number * number // search.CEILINGS**2
