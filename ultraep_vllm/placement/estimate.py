"""What one layer would take under a layout, once the table, the slots and the plans have done what they can."""

import numpy as np
from numba import njit

from ultraep_vllm.placement.packing import Floats, Indices
from ultraep_vllm.placement.simulation import Cluster

_SWEEPS = 12  # over all bridges; more change the estimate by less than 0.2%
# The share of a rank's excess that slots are not trusted to remove: forecasts err, and small batches get no slots.
_BEYOND_SLOTS = 0.25


def layer_time(layout: Indices, expert_time: Floats, cluster: Cluster, pairs: float) -> float:
    """The mean over batches of about so many `pairs`, in which the experts take `expert_time` [batches, experts]."""
    time, costs = row_times(layout, expert_time), cluster.costs
    level = time.sum(2)
    if not cluster.slots or pairs < cluster.min_tokens * cluster.top_k:
        return float(level.max(1).mean())
    even = level.reshape(len(level), -1, cluster.domain_size).mean(2).repeat(cluster.domain_size, 1)
    excess = np.maximum(level - even, 0)
    # In each round of copies, a rank can hand on one more of its heaviest rows.
    shed = np.maximum(-np.sort(-time)[..., : cluster.slots] - costs.read, 0).cumsum(2)
    rounds = np.arange(1, shed.shape[2] + 1)
    wait = costs.copy * rounds + (0 if cluster.always_plans else costs.plan)
    if cluster.prefetch:
        wait = np.minimum(wait, costs.delay(rounds, pairs / cluster.ranks))
    won = (np.minimum(shed, excess[..., None]) - wait).max(2).clip(0)
    return float((level - (1 - _BEYOND_SLOTS) * won).max(1).mean())


@njit(cache=True, nogil=True)
def row_times(layout: Indices, expert_time: Floats) -> Floats:
    """[batches, ranks, standing], with each expert's time poured over its copies so as to even out their ranks."""
    batches, experts = expert_time.shape
    ranks, standing = layout.shape
    rank_of, row_of = np.empty((experts, ranks), np.int64), np.empty((experts, ranks), np.int64)
    copies = np.zeros(experts, np.int64)
    for (rank, row), expert in np.ndenumerate(layout):
        if expert >= 0 and not (copies[expert] and rank_of[expert, copies[expert] - 1] == rank):
            rank_of[expert, copies[expert]], row_of[expert, copies[expert]] = rank, row
            copies[expert] += 1
    times, bridges = np.zeros((batches, ranks, standing)), np.flatnonzero(copies > 1)
    for batch in range(batches):
        time, level = times[batch], np.zeros(ranks)
        for expert in range(experts):
            for copy in range(copies[expert]):
                time[rank_of[expert, copy], row_of[expert, copy]] = expert_time[batch, expert] / copies[expert]
                level[rank_of[expert, copy]] += expert_time[batch, expert] / copies[expert]
        for _ in range(_SWEEPS):
            for expert in bridges:
                for copy in range(1, copies[expert]):
                    for earlier in range(copy):
                        one, other = rank_of[expert, copy], rank_of[expert, earlier]
                        row, other_row = row_of[expert, copy], row_of[expert, earlier]
                        moved = min(max((level[one] - level[other]) / 2, -time[other, other_row]), time[one, row])
                        time[one, row] -= moved
                        level[one] -= moved
                        time[other, other_row] += moved
                        level[other] += moved
    return times
