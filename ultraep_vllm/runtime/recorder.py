"""Counters and predictions. A thread makes them from each batch's tables, so no step waits for them."""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ultraep_kernels import Plan
from ultraep_kernels.planner import bind_plan
from ultraep_vllm.report import Batches, Mode, Report, Setup, Small, Table, Totals, joined, sum_into
from ultraep_vllm.runtime.expert_map import ExpertMap, Layout
from ultraep_vllm.runtime.history import History, Traffic
from ultraep_vllm.runtime.times import modelled_times
from ultraep_vllm.runtime.tuning import ExpertShape, Tuning

RECENT_BYTES = 4 * 2**20  # what one report can carry
_FEWEST_BATCHES, _MOST_BATCHES = 8, 256


@dataclass(frozen=True)
class Routed:
    """One batch, as the device left it. Slots go by the position that they copy, or -1."""

    layout: Layout
    load: Table  # [layers, positions]; none in a layer that was not planned
    source: Table  # [layers, ranks, slots]
    quota: Table  # [layers, ranks, slots]
    prefetched: Table  # [layers, ranks, slots]


@dataclass(frozen=True)
class Recorded:
    batch: Batches
    layout: Layout
    predicted: Table  # [layers, ranks, slots]: the positions to prefetch, in that layout


class Recorder:
    def __init__(self, experts: ExpertMap, tuning: Tuning, *, prefetch: bool) -> None:
        self.map, self.tuning, self.prefetch, rows = experts, tuning, prefetch, experts.rows
        self._none = Batches.none(experts.layers, rows.ranks, rows.standing + rows.slots, rows.slots)
        batch_bytes = sum(table.itemsize * math.prod(table.shape[1:]) for table in vars(self._none).values())
        self.recent = deque[Batches](maxlen=min(max(RECENT_BYTES // batch_bytes, _FEWEST_BATCHES), _MOST_BATCHES))
        self._thread, self._lock = ThreadPoolExecutor(1, "ultraep-recorder"), threading.Lock()
        self._plan = Plan.empty(rows.ranks, rows.slots)
        self._planner = bind_plan(rows.positions, self._plan, tuning.costs.planner_copy, tuning.domain_size)
        self.reset()

    def reset(self) -> None:
        self.settle()
        self.recent.clear()
        self.skipped_small, self._count, self._totals = 0, 0, self._totals_of(self._none)
        self._history = np.zeros((self.map.layers, self.map.experts), np.int64)  # a moving average of the load
        self._long_history = History(self.map.layers, self.map.experts)

    def submit(self, fetch: Callable[[], Routed]) -> "Future[Recorded]":
        """Record a batch, once `fetch` has waited for its tables, and predict from it."""
        return self._thread.submit(lambda: self._record(fetch()))

    def traffic(self) -> Traffic:
        """Between the same two steps, every rank gets exactly the same."""
        self.settle()
        return self._long_history.traffic

    def begin_rearrangement(self) -> None:
        """The layout's next changes belong to a new rearrangement."""

    def settle(self) -> None:
        """Wait until every batch so far is recorded."""
        self._thread.submit(int).result()

    def report(self, setup: Setup, since: int = 0, *, wait: bool = True) -> Report:
        """With the batches from number `since` on that are still kept. Without `wait`, it may lack the very latest."""
        if wait:
            self.settle()
        with self._lock:
            first = min(max(since, self._count - len(self.recent)), self._count)
            batches, totals = list(self.recent)[len(self.recent) - (self._count - first) :], self._totals
        layout, small = self.map.layout, Small(totals.rank_before * 0, totals.rank_before * 0)
        kept, first_home = joined([self._none, *batches]), self.map.loaded.home
        return Report(setup, layout.home, totals, self.skipped_small, first, kept, layout.expert, small, first_home)

    def setup(
        self, model: str, mode: Mode, shape: ExpertShape, layers: Sequence[int], overridden: Sequence[str]
    ) -> Setup:
        rows, costs = self.map.rows, self.tuning.costs
        return Setup(
            model,
            mode,
            self.map.position.device.type,
            ranks=rows.ranks,
            domains=rows.ranks // self.tuning.domain_size,
            slots=rows.slots,
            experts=self.map.experts,
            top_k=shape.top_k,
            layers=layers,
            expert_bytes=shape.nbytes,
            copy_cost=costs.copy,
            load_seconds=costs.pair_seconds,
            min_tokens=self.tuning.min_tokens,
            prefetch=self.prefetch,
            relay=costs.relay,
            overridden=overridden,
        )

    def _record(self, routed: Routed) -> Recorded:
        batch, has_load = self._described(routed), np.asarray(routed.load.any(1))
        if has_load.any():
            totals = self._totals_of(batch)
            self._history[has_load] = (self._history + totals.expert_load + 1)[has_load] // 2
            self._long_history.add(totals.expert_load)
            with self._lock:
                self.recent.append(batch)
                self._count, self._totals = self._count + 1, self._totals + totals
        # A layer's prefetch starts when the layer before it is done, so it is of use only if both are planned.
        source, expected = np.full_like(routed.source, -1), torch.from_numpy(routed.layout.by_position(self._history))
        for layer in 1 + np.flatnonzero(has_load[:-1] & has_load[1:] & self.prefetch):
            self._planner(expected[layer])
            source[layer] = self._plan.slot_expert.numpy()
        return Recorded(batch, routed.layout, source)

    def _described(self, routed: Routed) -> Batches:
        standing, rows, layers = routed.layout.expert, self.map.rows, np.arange(self.map.layers)[:, None]
        by_position = np.hstack([standing.reshape(len(layers), -1), np.full_like(layers, -1)])  # so that -1 gives -1
        replica, prefetched = (by_position[layers[:, None], each] for each in (routed.source, routed.prefetched))
        shed = sum_into(rows.positions, *(each.reshape(len(layers), -1) for each in (routed.source, routed.quota)))
        exposed = np.where(routed.source == routed.prefetched, -1, routed.source)
        tables: tuple[Any, ...] = (
            np.concatenate([standing, replica], 2, dtype=np.int32),
            np.concatenate([(routed.load - shed).reshape(standing.shape), routed.quota], 2, dtype=np.int32),
            prefetched.astype(np.int32),
            sum_into(rows.ranks, np.take_along_axis(self.map.loaded.home, by_position[:, :-1], 1), routed.load),
            routed.load.reshape(standing.shape).sum(2, np.int64),
            self.tuning.costs.rounds(exposed, rows.standing),
            routed.load.any(1),
        )
        times = modelled_times(self.tuning.costs, self.map.loaded.home, *tables[:2], routed.prefetched, *tables[-2:])
        return Batches(*(table[None] for table in (*tables, times)))

    def _totals_of(self, batches: Batches) -> Totals:
        return Totals.of(batches, self.map.experts, self.map.rows.ranks // self.tuning.domain_size)
