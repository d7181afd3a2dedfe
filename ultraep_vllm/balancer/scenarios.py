"""The loads that a forecast should suit: the predicted one, the latest ones, and others that stray as batches do."""

from typing import NamedTuple

import numpy as np

from ultraep_kernels.support.jit import cached_njit
from ultraep_vllm.common.arrays import FloatArray, Int64Array
from ultraep_vllm.core.addresses import array_at
from ultraep_vllm.core.history import shares_of
from ultraep_vllm.placement.variation import varied_loads

_MIN_EXPECTED_PAIRS = 1e-3  # An expert that has had no load still needs an entry in the lookup table.
# A cold expert that gets a token after all may cost the whole layer a read. So a table expects this many times its
# load, up to so many pairs.
_COLD_LOAD_FACTOR = 8.0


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
    for scenario in range(len(loads)):
        for expert, load in enumerate(loads[scenario]):
            loads[scenario, expert] = max(load, min(_COLD_LOAD_FACTOR * load, _COLD_LOAD_FACTOR, read_cost))
    return loads
