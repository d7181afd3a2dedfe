"""Turn the history's kept batches into the loads that a layout should suit besides the mean.

Each kind of request has its own hot experts. A layout that is even only on average may put one kind's on one rank.
"""

import numpy as np

from ultraep_kernels.support.jit import cached_njit
from ultraep_vllm.common.arrays import FloatArray
from ultraep_vllm.core.history import LoadSummary
from ultraep_vllm.placement.summation import pairwise_sum

_MIN_BATCHES = 4
# The batches must differ this many times as much as independent tokens would, or they show nothing but chance.
_MIN_VARIANCE_OVER_CHANCE = 1.5


def kept_by_layer(summary: LoadSummary) -> FloatArray:
    """[layers, batches, experts]."""
    kept = np.array(summary.kept_batches, np.float64).reshape(len(summary.kept_batches), *summary.load.shape)
    return np.ascontiguousarray(kept.swapaxes(0, 1))


@cached_njit()
def varied_loads(load: FloatArray, kept: FloatArray) -> FloatArray:
    """[any, experts]: one layer's `load`, moved as each of `kept` differs from the others, less what is chance."""
    num_experts = len(load)
    batch_pairs = np.zeros(len(kept))
    mean_shares = np.zeros(num_experts)
    for index, expert in np.ndindex(kept.shape):
        batch_pairs[index] += kept[index, expert]
        mean_shares[expert] += kept[index, expert]
    with_load = np.flatnonzero(batch_pairs)
    total_load = pairwise_sum(load)
    if len(with_load) < _MIN_BATCHES or total_load == 0:
        return np.zeros((0, num_experts))

    # In a batch of n independent pairs, the shares' variances add up to about 1 / n. What is beyond that is real.
    all_pairs = pairwise_sum(batch_pairs)
    for expert in range(num_experts):
        mean_shares[expert] /= all_pairs
    deviations = np.zeros((len(with_load), num_experts))
    squares = 0.0
    weight = 0.0
    for row, index in enumerate(with_load):
        weight += batch_pairs[index] * (1 - batch_pairs[index] / all_pairs)
        for expert in range(num_experts):
            deviations[row, expert] = kept[index, expert] / batch_pairs[index] - mean_shares[expert]
            squares += batch_pairs[index] * deviations[row, expert] * deviations[row, expert]
    squares_by_chance = len(with_load) - 1
    if squares < _MIN_VARIANCE_OVER_CHANCE * squares_by_chance:
        return np.zeros((0, num_experts))

    # Real variance is taken to grow with the square of an expert's share. So a cold expert's is mostly chance.
    squared_shares = 0.0
    for share in mean_shares:
        squared_shares += share * share
    relative_variance = (squares - squares_by_chance) / weight / squared_shares
    loads = np.zeros(deviations.shape)
    for row, index in enumerate(with_load):
        for expert, share in enumerate(mean_shares):
            real_over_chance = relative_variance * share * batch_pairs[index]
            real_part = np.sqrt(real_over_chance / (real_over_chance + 1))
            deviation = deviations[row, expert]
            if deviation < 0:
                # An expert that now has less load than it had then must not seem to lose all of it.
                deviation *= min(load[expert] / (share * total_load), 1.0)
            loads[row, expert] = load[expert] + real_part * deviation * total_load
    return loads
