"""A checked trace: whole counts, without its dense layers and unused steps."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ultraep_vllm.traces.source import MAX_EXPERTS, MAX_LAYERS, MAX_STEPS, Source, TraceError, check_counts

_COUNTS_IN_A_CHUNK = 2**19
_MOST_LOAD = 2**29  # of one layer in one step, so that the planner is exact
_LEAST_MEAN_COUNT = 1000  # of fractional counts, so that rounding them changes nothing


class Trace:
    def __init__(self, source: Source) -> None:
        steps, layers, self.experts = source.shape
        for name, size, most in (
            ("steps", steps, MAX_STEPS),
            ("layers", layers, MAX_LAYERS),
            ("experts", self.experts, MAX_EXPERTS),
        ):
            if not 1 <= size <= most:
                raise TraceError(f"it has {size:,} {name}; a trace of [steps, layers, experts] may have 1 to {most:,}")
        self._source, self._chunk = source, max(1, _COUNTS_IN_A_CHUNK // (layers * self.experts))
        self._used_steps, self._used_layers = np.zeros(steps, bool), np.zeros(layers, bool)
        largest, has_fractions, self._pairs = 0.0, False, np.zeros(steps)
        is_loaded, largest_count, last = np.zeros(self.experts, bool), 0.0, np.zeros(layers)
        for at, counts in self._raw_chunks():
            _check(counts, at.start)
            totals = counts.sum(2, dtype=np.float64)
            self._used_steps[at] = totals.any(1)
            self._used_layers |= totals.any(0)
            largest, largest_count = max(largest, totals.max()), max(largest_count, float(counts.max()))
            is_loaded |= counts.any((0, 1))
            self._pairs[at], last = totals.max(1), totals[totals.any(1)][-1] if totals.any() else last
            has_fractions |= counts.dtype.kind == "f" and bool((counts % 1).any())
        if not 0 < largest < math.inf:
            raise TraceError("its counts overflow" if largest else "all its counts are 0: record it under traffic")

        numbers = np.array(source.layers or range(layers))
        self.steps, self.layers = int(self._used_steps.sum()), list[int](numbers[self._used_layers].tolist())
        self.recording, self.notes = source.recording, list(source.notes)
        if self.recording.home is not None and self.recording.home.ndim == 2:
            self.recording = replace(self.recording, home=self.recording.home[self._used_layers])
        used_before = np.append(0, self._used_steps.cumsum())
        layouts = {int(used_before[step]): each[self._used_layers] for step, each in self.recording.layouts.items()}
        self.recording = replace(self.recording, layouts=layouts)
        if len(self.layers) < layers:
            self.notes.append(f"Skipped the dense or unused layers {numbers[~self._used_layers].tolist()}.")
        if self.steps < steps:
            self.notes.append(f"Skipped {steps - self.steps:,} unused steps.")
        self.all_layers = max(layers, int(numbers.max()) + 1)  # the dense ones too, as far as the file shows them
        self.warnings = [*source.warnings, *_doubts(is_loaded, largest_count, last[self._used_layers])]
        least = _LEAST_MEAN_COUNT * self.experts if has_fractions else 0
        self._scale = float(np.clip(largest, least, _MOST_LOAD)) / largest
        if self._scale != 1:
            self.notes.append(f"Scaled the counts by {self._scale:.3g} to plan them as 32-bit integers.")

    @property
    def pairs_a_step(self) -> float:
        """In one layer, as the file has them."""
        return float(self._pairs[self._used_steps].mean())

    def described(self, top_k: int | None) -> str:
        pairs = f"{self.pairs_a_step:,.0f} token-expert pairs a layer"
        size = f"{self.pairs_a_step / top_k:,.0f} tokens a step ({pairs})" if top_k else f"{pairs} in a step"
        return f"Read {self.steps:,} steps of {len(self.layers)} MoE layers and {self.experts} experts, with {size}."

    def chunks(self) -> Iterator[NDArray[np.int32]]:
        """The loads, a few steps at a time, each [steps, layers, experts]."""
        for at, counts in self._raw_chunks():
            counts = counts[self._used_steps[at]][:, self._used_layers]
            if counts.dtype.kind == "f" or self._scale != 1:
                counts = np.rint(counts.astype(np.float64) * self._scale)
            if len(counts):
                yield counts.astype(np.int32, order="C")

    def _raw_chunks(self) -> Iterator[tuple[slice, NDArray[Any]]]:
        for start in range(0, self._source.shape[0], self._chunk):
            at = slice(start, start + self._chunk)
            yield at, self._source.read(at)


def _doubts(is_loaded: NDArray[np.bool_], largest_count: float, last_step: NDArray[Any]) -> Iterator[str]:
    if is_loaded.mean() <= 2 / 3:
        yield (
            f"{(~is_loaded).sum()} of {len(is_loaded)} experts have no load in any layer. If this is one rank's share, "
            "or --experts is too high, the figures mean nothing."
        )
    if largest_count == 1:
        yield "No count is above 1: this may be a placement's mask, and not loads."
    if last_step.min() < 0.999 * last_step.max():
        yield (
            f"The last step's layers have {last_step.min():,.0f} to {last_step.max():,.0f} pairs, though a token "
            "passes them all. The file may be cut short, or its axes may be others."
        )


def _check(counts: NDArray[Any], first_step: int) -> None:
    try:
        check_counts(counts, "it")
    except TraceError:
        for step, layer in np.ndindex(counts.shape[:2]):
            check_counts(counts[step, layer], f"step {first_step + step}, layer {layer}")
