"""Predict the next batches' load, and follow a trend only once it has outlasted the differences between batches.

A few batches are a few requests. `LoadPredictor` fits its trend to however few it has seen, and a table that follows
a passing trend is worse than one that follows none.
"""

from collections.abc import Sequence

import numpy as np

from ultraep_kernels.support.jit import cached_njit
from ultraep_vllm.common.arrays import FloatArray, Int64Array
from ultraep_vllm.core.addresses import address_of, array_at
from ultraep_vllm.core.history import LoadPredictor, LoadSummary, shares_of

# Assumed: the variance of a lasting change in an expert's load, relative to that load.
_LASTING_VARIANCE = 0.025**2
_DECAY = 0.9  # Each sample keeps this share of the earlier differences.
_MAX_VARIANCE_OVER_LATEST = 8  # Once the batches are alike again, an earlier shift must not keep the trust low.


class CautiousPredictor:
    """`shares` is [layers, experts]. The arguments are those of `LoadPredictor`."""

    def __init__(self, num_layers: int, num_experts: int, lag: int) -> None:
        self.shares = np.zeros((num_layers, num_experts))
        self._predictor = LoadPredictor(num_layers, num_experts, lag)
        self._last_load = np.zeros((num_layers, num_experts), np.int64)
        self._last_num_steps = 1
        self._num_steps = 0
        self._sums = np.zeros(2)  # Their quotient is the relative variance of an expert's load between batches.

    @property
    def usual_load(self) -> FloatArray:
        """[layers, experts]: the long-term load, at no particular scale."""
        return self._predictor.history.load

    @property
    def kept_batches(self) -> Sequence[Int64Array]:
        return self._predictor.history.kept_batches

    def start_from(self, summary: LoadSummary) -> None:
        self._predictor.history.start_from(summary)

    def add(self, loads: Sequence[Int64Array], num_steps: int) -> None:
        self._predictor.add(loads, num_steps)
        addresses = np.array([address_of(load) for load in loads])
        earlier_sums = self._sums * _DECAY
        _add_differences(self._sums, self._last_load, addresses, 1 / num_steps + 1 / self._last_num_steps)
        self._last_num_steps = num_steps
        self._num_steps += num_steps

        variance = min(_variance(self._sums), _MAX_VARIANCE_OVER_LATEST * _variance(self._sums - earlier_sums))
        variance_of_mean = variance / self._num_steps
        trust = _LASTING_VARIANCE / (_LASTING_VARIANCE + variance_of_mean)
        _blend(self.shares, self.usual_load, self._predictor.shares, trust)


def _variance(sums: FloatArray) -> float:
    squared_differences, squared_shares = sums.tolist()
    return float(max(squared_differences, 0) / (squared_shares or 1))


@cached_njit(nogil=True)
def _add_differences(sums: FloatArray, last_load: Int64Array, addresses: Int64Array, inverse_steps: float) -> None:
    """Compare the sum of the loads at `addresses` with `last_load`, and then make it the last load."""
    sums[0] *= _DECAY
    sums[1] *= _DECAY
    for layer, earlier in enumerate(last_load):
        later = np.zeros(len(earlier), np.int64)
        for address in addresses:
            for expert, pairs in enumerate(array_at(address, last_load.shape, np.int64)[layer]):
                later[expert] += pairs
        earlier_total = earlier.sum()
        later_total = later.sum()
        for expert in range(len(later)):
            if earlier_total and later_total:
                share = (earlier[expert] + later[expert]) / (earlier_total + later_total)
                difference = later[expert] / later_total - earlier[expert] / earlier_total
                # Independent tokens would differ by this much, and the predictor's own fit allows for that.
                by_chance = share / earlier_total + share / later_total
                sums[0] += (difference * difference - by_chance) / inverse_steps
                sums[1] += share * share
            earlier[expert] = later[expert]


@cached_njit(nogil=True)
def _blend(shares: FloatArray, usual_load: FloatArray, with_trend: FloatArray, trust: float) -> None:
    usual = shares_of(usual_load, 1.0)
    for layer in range(len(shares)):
        has_prediction = with_trend[layer].sum() > 0
        for expert, share in enumerate(usual[layer]):
            shares[layer, expert] = (share + trust * (with_trend[layer, expert] - share)) * has_prediction
