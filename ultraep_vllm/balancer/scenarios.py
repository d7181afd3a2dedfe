"""The loads that a forecast should suit: the predicted one, the latest ones, and others that stray as batches do."""

from typing import NamedTuple

import numpy as np

from ultraep_kernels.support.jit import cached_njit
from ultraep_vllm.common.arrays import FloatArray, Int64Array
from ultraep_vllm.core.addresses import array_at
from ultraep_vllm.core.history import shares_of
from ultraep_vllm.placement.variation import varied_loads

_MIN_EXPECTED_PAIRS = 1e-3  # An expert that has had no load still needs an entry in the lookup table.
# An expert with this mean load is nearly always active. Once the average expert is, every expert counts as active,
# because a cold one that gets a token after all would cost the whole layer a read.
_ALWAYS_ACTIVE_PAIRS = 4.0


class Scenarios(NamedTuple):
    loads: FloatArray  # [layers, scenarios, experts], above 0.
    num_filled: Int64Array  # [layers]
    num_recent: int  # So many follow the predicted load, from the newest on.


@cached_njit(nogil=True)
def make_scenarios(
    predicted: FloatArray, recent_loads: Int64Array, kept_loads: Int64Array, num_pairs: float
) -> Scenarios:
    """Every scenario is scaled to `num_pairs`.

    predicted: [layers, experts], the predicted shares of the load.
    recent_loads, kept_loads: the addresses of the latest batches' loads and of the history's kept ones, oldest first.
    """
    num_layers, num_experts = predicted.shape
    num_recent = len(recent_loads)
    loads = np.zeros((num_layers, 1 + num_recent + len(kept_loads), num_experts))
    for scenario in range(1 + num_recent):
        if scenario:
            scaled = shares_of(array_at(recent_loads[-scenario], predicted.shape, np.int64), num_pairs)
        else:
            scaled = shares_of(predicted, num_pairs)
        for layer, expert in np.ndindex(num_layers, num_experts):
            loads[layer, scenario, expert] = scaled[layer, expert] + _MIN_EXPECTED_PAIRS

    num_filled = np.full(num_layers, 1 + num_recent)
    kept = np.zeros((len(kept_loads), num_experts))
    for layer in range(num_layers):
        for index, address in enumerate(kept_loads):
            for expert, pairs in enumerate(array_at(address, predicted.shape, np.int64)[layer]):
                kept[index, expert] = pairs
        for varied in varied_loads(loads[layer, 0], kept):
            for expert in range(num_experts):
                loads[layer, num_filled[layer], expert] = varied[expert] + _MIN_EXPECTED_PAIRS
            num_filled[layer] += 1
    return Scenarios(loads, num_filled, num_recent)


@cached_njit(nogil=True)
def for_table(scenarios: Scenarios, layer: int, read_cost: float) -> FloatArray:
    """[scenarios, experts]: one layer's loads, as a table must allow for them."""
    loads = scenarios.loads[layer, : scenarios.num_filled[layer]].copy()
    if loads[0].sum() >= _ALWAYS_ACTIVE_PAIRS * loads.shape[1]:
        return np.asarray(np.maximum(loads, min(2 * _ALWAYS_ACTIVE_PAIRS, read_cost)))
    return loads
