"""The long-term load history, from which layouts are chosen, and the prediction of the next batches' load.

The recorder's thread updates both, so the work on arrays is compiled, and does not hold the GIL.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ultraep_kernels.support.jit import cached_njit
from ultraep_vllm.common.arrays import FloatArray, Int64Array
from ultraep_vllm.core.addresses import address_of, array_at

# Each step decays the history by one part in this many, which gives a half-life of 256 steps.
_HISTORY_STEPS = 370
NUM_KEPT_BATCHES = 16
# At each sample, the predictor keeps these shares of the recent load and of its least-squares sums.
_RECENT_DECAY = 0.5
_FIT_DECAY = 0.95
_INITIAL_TREND_WEIGHT = 0.5  # This holds until a prediction has been compared with a sample.


@dataclass(frozen=True)
class LoadSummary:
    """A history, expressed as a number of typical batches."""

    load: FloatArray  # [layers, experts]: a typical batch's token-expert pairs. A layer with no history is all zero.
    batches: float
    # The loads [layers, experts] of a few real batches, oldest first. They show which experts get busy together.
    kept_batches: tuple[Int64Array, ...] = ()

    def of_layers(self, layers: slice) -> Self:
        return replace(self, load=self.load[layers], kept_batches=tuple(load[layers] for load in self.kept_batches))


class LoadHistory:
    """An exponentially decaying sum of each expert's load. A prefill token and a decode token count alike.

    It also keeps a few single batches, evenly spread over that sum.
    """

    def __init__(self, num_layers: int, num_experts: int) -> None:
        self.load = np.zeros((num_layers, num_experts))
        # The decaying sums of the batch sizes, and of their squares, give the size of a typical batch.
        self.size_sums = np.zeros(2)
        self.kept_batches = deque[Int64Array](maxlen=NUM_KEPT_BATCHES)
        self._share_since_kept = 0.0

    def start_from(self, summary: LoadSummary) -> None:
        num_batches = min(summary.batches, _HISTORY_STEPS)
        typical_size = float(summary.load.sum(1).max())
        self.load[:] = summary.load * num_batches
        self.size_sums[:] = (typical_size * num_batches, typical_size**2 * num_batches)
        self.kept_batches = deque(summary.kept_batches, NUM_KEPT_BATCHES)

    def add(self, load: Int64Array, num_steps: int = 1) -> None:
        """`load` [layers, experts] is the sum over `num_steps` steps."""
        num_pairs = add_to_history(self.load, self.size_sums, load, num_steps)
        self.keep_if_due(load, num_pairs, int(self.size_sums[0]), is_single=num_steps == 1)

    def keep_if_due(self, load: Int64Array, num_pairs: int, history_pairs: int, *, is_single: bool) -> None:
        """Call this after `add_to_history`, with what that returned and with the first of `size_sums` then."""
        self._share_since_kept += num_pairs / max(history_pairs, 1)
        is_due = self._share_since_kept >= 1 / NUM_KEPT_BATCHES or len(self.kept_batches) < NUM_KEPT_BATCHES
        if is_due and is_single and num_pairs:
            self._share_since_kept = 0
            self.kept_batches.append(load.copy())

    @property
    def summary(self) -> LoadSummary:
        sum_of_sizes, sum_of_squared_sizes = self.size_sums.tolist()
        # The typical batch is the one that the average token is in, so large batches weigh more.
        typical_size = sum_of_squared_sizes / (sum_of_sizes or 1)
        num_batches = sum_of_sizes / (typical_size or 1)
        return LoadSummary(shares_of(self.load, typical_size), num_batches, tuple(self.kept_batches))


class LoadPredictor:
    """Predicts each expert's share of the coming load, as `long-term share + weight * trend`.

    The trend is the difference between the last few batches and the long-term shares. Its weight is a least-squares
    fit to the samples so far. It nears 1 after a lasting shift, and 0 if the mix of requests changes in every batch.

    A prediction is used `lag` samples after the one that it was made from. `shares` is [layers, experts].
    """

    def __init__(self, num_layers: int, num_experts: int, lag: int) -> None:
        self.history = LoadHistory(num_layers, num_experts)
        self.shares = np.zeros((num_layers, num_experts))
        self._recent_load = np.zeros((num_layers, num_experts))
        # For each of the last `lag` samples, in turn: the long-term shares and the trend.
        self._earlier_terms = np.zeros((lag, 2, num_layers, num_experts))
        # The covariance of the trend with the deviation that followed it, and the trend's variance.
        self._fit = np.zeros(2)
        self._num_samples = 0

    def add(self, loads: Sequence[Int64Array], num_steps: int = 1) -> None:
        """Add one sample: the sum of `loads`, each [layers, experts], which covers `num_steps` steps.

        The last of `loads` must be a single batch.
        """
        assert all(load.dtype == np.int64 and load.shape == self.shares.shape for load in loads)
        num_pairs = _add_sample(
            np.array([address_of(load) for load in loads]),
            num_steps,
            self.history.load,
            self.history.size_sums,
            self._recent_load,
            self._earlier_terms[self._num_samples % len(self._earlier_terms)],
            self._fit,
            self.shares,
        )
        self._num_samples += 1
        self.history.keep_if_due(loads[-1], num_pairs, int(self.history.size_sums[0]), is_single=True)


@cached_njit(nogil=True)
def decay_over(num_steps: int, decay_per_step: float) -> float:
    """Every rank needs the same bits. A product rounds alike on all hosts, and `pow` may not."""
    decay = 1.0
    for _ in range(num_steps):
        decay *= decay_per_step
    return decay


@cached_njit(nogil=True)
def shares_of(load: Int64Array | FloatArray, total: float) -> FloatArray:
    """Scale each layer of `load` [layers, experts] to a sum of `total`. A layer of zeros stays zero."""
    shares = np.zeros(load.shape)
    for layer in range(len(load)):
        layer_load = load[layer].sum()
        if layer_load > 0:
            for expert in range(load.shape[1]):
                shares[layer, expert] = load[layer, expert] / layer_load * total
    return shares


@cached_njit(nogil=True)
def add_to_history(history: FloatArray, size_sums: FloatArray, load: Int64Array, num_steps: int) -> int:
    """`LoadHistory.add`, on its two arrays. Returns the busiest layer's load."""
    num_pairs = 0
    for layer in range(len(load)):
        num_pairs = max(num_pairs, load[layer].sum())
    # Idle steps say nothing new, and enough of them would decay the history to zero.
    if num_pairs > 0:
        decay = decay_over(num_steps, 1 - 1 / _HISTORY_STEPS)
        for layer, expert in np.ndindex(history.shape):
            history[layer, expert] = history[layer, expert] * decay + load[layer, expert]
        size_sums[0] = size_sums[0] * decay + num_pairs
        size_sums[1] = size_sums[1] * decay + float(num_pairs) * num_pairs / num_steps
    return num_pairs


@cached_njit(nogil=True)
def _add_sample(
    load_addresses: Int64Array,
    num_steps: int,
    history: FloatArray,
    size_sums: FloatArray,
    recent_load: FloatArray,
    terms: FloatArray,  # They are from `lag` samples ago, or zero, and are replaced by this sample's.
    fit: FloatArray,
    predicted: FloatArray,
) -> int:
    load = np.zeros(history.shape, np.int64)
    for address in load_addresses:
        part = array_at(address, history.shape, np.int64)
        for layer, expert in np.ndindex(load.shape):
            load[layer, expert] += part[layer, expert]
    num_pairs = add_to_history(history, size_sums, load, num_steps)
    _update_fit(fit, load, terms[0], terms[1])
    weight = min(max(fit[0] / fit[1], 0.0), 1.0) if fit[1] else _INITIAL_TREND_WEIGHT

    for layer, expert in np.ndindex(load.shape):
        recent_load[layer, expert] = recent_load[layer, expert] * _RECENT_DECAY + load[layer, expert]
    long_term = shares_of(history, 1.0)
    recent = shares_of(recent_load, 1.0)
    for layer in range(len(load)):
        has_load = recent[layer].sum() > 0
        for expert in range(len(load[layer])):
            trend = (recent[layer, expert] - long_term[layer, expert]) * has_load
            terms[0, layer, expert] = long_term[layer, expert]
            terms[1, layer, expert] = trend
            predicted[layer, expert] = (long_term[layer, expert] + weight * trend) * has_load
    return int(num_pairs)


@cached_njit(nogil=True)
def _update_fit(fit: FloatArray, load: Int64Array, long_term: FloatArray, trend: FloatArray) -> None:
    shares = shares_of(load, 1.0)
    covariance = 0.0
    variance = 0.0
    for layer in range(len(load)):
        has_load = load[layer].sum() > 0
        for expert in range(load.shape[1]):
            deviation = (shares[layer, expert] - long_term[layer, expert]) * has_load
            covariance += deviation * trend[layer, expert]
            variance += trend[layer, expert] * trend[layer, expert]
    fit[0] = fit[0] * _FIT_DECAY + covariance * load.sum()
    fit[1] = fit[1] * _FIT_DECAY + variance * load.sum()
