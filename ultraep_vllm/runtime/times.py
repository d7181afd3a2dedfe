"""A batch's time by the cost model, beside what it would have been with less balancing."""

import numpy as np
from numpy.typing import NDArray

from ultraep_vllm.report import Counts, Floats, Table, sum_into
from ultraep_vllm.runtime.costs import Costs


def modelled_times(
    costs: Costs,
    first_home: Counts,
    expert: Table,
    pairs: Table,
    prefetched: Table,
    rounds: Floats,
    is_planned: NDArray[np.bool_],
) -> Floats:
    """`Batches.times` [layers, 3] from one batch's other tables, but `prefetched` holds positions and not experts."""
    (layers, experts), (_, ranks, slots) = first_home.shape, prefetched.shape
    load, standing = sum_into(experts, expert.reshape(layers, -1), pairs.reshape(layers, -1)), pairs.shape[2] - slots
    held = expert[:, :, :standing].reshape(layers, -1)
    evenly = np.take_along_axis(load / sum_into(experts, held, np.ones_like(held)), held, 1) * (held >= 0)
    waited = costs.copy * rounds + costs.delay(costs.rounds(prefetched, standing), load.sum(1) / ranks)
    times = (
        sum_into(ranks, first_home, costs.row_time(load)).max(1),
        costs.row_time(evenly).reshape(layers, ranks, -1).sum(2).max(1),
        costs.row_time(pairs).sum(2).max(1) + waited + costs.plan * is_planned,
    )
    return np.asarray(np.stack(times, 1) * load.any(1)[:, None], np.float64)
