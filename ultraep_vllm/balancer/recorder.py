"""A background thread that turns each batch's counts into statistics, load history and forecasts.

It competes with the step for the GIL. So its work on arrays is compiled, and a step does not wake it for each batch:
the batches wait in a list until someone asks for a forecast, the history or a report.
"""

import copy
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ultraep_vllm.balancer.forecast import Forecast
from ultraep_vllm.balancer.forecaster import Forecaster
from ultraep_vllm.balancer.ledger import CountedBatch, Ledger
from ultraep_vllm.balancer.measurements import Adjustment
from ultraep_vllm.balancer.rearrangement_log import RearrangementLog
from ultraep_vllm.common.arrays import Int32Array
from ultraep_vllm.common.report import Report, ServerInfo, SmallBatchTotals
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.history import LoadSummary
from ultraep_vllm.core.layout import Layout, LayoutState

T = TypeVar("T")


class NewForecasts(NamedTuple):
    by_bucket: dict[int, Forecast]
    seconds: float  # What this rank took to make them.
    is_host_bound: bool  # The device ended the last batch as soon as the host had launched it.
    adjustment: Adjustment  # They were made with its settings.


class _LayoutChange(NamedTuple):
    new: Layout
    layers: list[int]
    time: float
    is_first: bool  # It starts a rearrangement.


class LoadRecorder:
    """There is one on each rank, shared by its microbatches. Call it from the step's thread only.

    Its own thread does everything in the order of the calls, so all ranks get the same forecasts and the same history.
    """

    def __init__(self, layout_state: LayoutState, settings: ResolvedSettings) -> None:
        self.layout_state = layout_state
        self.settings = settings
        self._thread = ThreadPoolExecutor(1, "ultraep-recorder", _use_device_of, (layout_state.logical_to_home,))
        self._waiting: list[CountedBatch | _LayoutChange] = []
        self._is_next_change_first = True
        self._is_host_bound = False
        self._rearrangements = RearrangementLog()
        self._layout = layout_state.layout  # As of the last change that the thread has come to.
        layout_state.listeners.append(self._on_new_layout)
        self.reset()

    def reset(self) -> None:
        """Drop the counters and the history, and forecast by the current `settings`."""
        self.flush()
        self.num_small_batches = 0
        self.ledger = Ledger(self.layout_state, self.settings)
        self.adjustment = self.ledger.measurements.adjustment  # The newest that has reached the step's thread.
        self._forecaster = Forecaster(self.layout_state, self.settings, self.ledger.no_batches)

    def start_from(self, summary: LoadSummary) -> None:
        """Act as if this load had come before the first batch."""
        self.ledger.history.start_from(summary)
        self._forecaster.start_from(summary)

    # These never wait for the thread.

    def add(self, batch: CountedBatch) -> None:
        self._waiting.append(batch)

    def begin_rearrangement(self) -> None:
        """Log the layout's next changes as a new rearrangement."""
        self._is_next_change_first = True

    def forecast_large(self, batches: Sequence[CountedBatch]) -> Future[NewForecasts]:
        """Make forecasts from batches that have been added."""
        return self.run_in_background(partial(self._forecast, self._forecaster.after_large_batches, batches))

    def forecast_small(self, batches: Sequence[CountedBatch], buckets: set[int]) -> Future[NewForecasts]:
        return self.run_in_background(partial(self._forecast, self._forecaster.after_small_batches, batches, buckets))

    def request_load_summary(self) -> Future[LoadSummary]:
        """The load history. Ranks that call this between the same two steps get exactly the same."""
        return self.run_in_background(lambda: self.ledger.history.summary)

    def run_in_background(self, task: Callable[[], T]) -> Future[T]:
        """Run `task` once all that was added so far is recorded. It may wait for the device."""
        waiting = self._waiting
        self._waiting = []
        return self._thread.submit(self._record_and_run, waiting, task)

    def _on_new_layout(self, old: Layout, layers: list[int]) -> None:
        if layers:
            change = _LayoutChange(self.layout_state.layout, layers, time.time(), self._is_next_change_first)
            self._waiting.append(change)
            self._is_next_change_first = False

    # These do.

    def flush(self) -> None:
        """Wait until every added batch is recorded."""
        self.run_in_background(lambda: None).result()

    def load_summary(self) -> LoadSummary:
        return self.request_load_summary().result()

    def take_static_load(self) -> Int32Array:
        """[layers, static ids]: the load that was added since the last call, for vLLM's own policies."""
        return self.run_in_background(lambda: self.ledger.take_static_load(self._layout)).result()

    def report(self, info: ServerInfo, since: int = 0) -> Report:
        """A report with the recent batches from number `since` on."""
        report, packed_batches = self.run_in_background(lambda: copy.deepcopy(self.live_report(info))).result()
        num_left_out = min(max(since - report.first, 0), len(packed_batches))
        batches = report.batches.unpack(np.concatenate([np.empty(0, np.uint8), *packed_batches[num_left_out:]]))
        return replace(report, first=report.first + num_left_out, batches=batches)

    # The recorder's thread runs the rest.

    def live_report(self, info: ServerInfo) -> tuple[Report, list[NDArray[np.uint8]]]:
        """A report without batches, whose arrays the next batch will change, and the recent batches in packed form."""
        ledger = self.ledger
        small_totals, large_totals = ledger.totals
        rearrangements = self._rearrangements.latest
        report = Report(
            info=info,
            home=self._layout.home_rank,
            totals=large_totals,
            skipped_small=self.num_small_batches,
            first=ledger.num_large_batches - len(ledger.recent),
            batches=ledger.no_batches,
            layout=self._layout.physical_to_logical,
            small=SmallBatchTotals(small_totals.rank_before, small_totals.rank_planned),
            first_home=self.layout_state.unbalanced_rank,
            rearrangements=rearrangements,
            rearranged=rearrangements[-1].number if rearrangements else 0,
            moved=self._rearrangements.num_moved,
            timings=ledger.measurements.timings,
        )
        return report, list(ledger.recent)

    def _record_and_run(self, waiting: list[CountedBatch | _LayoutChange], task: Callable[[], T]) -> T:
        batches = []
        for item in waiting:
            if isinstance(item, CountedBatch):
                batches.append(item)
                continue
            if item.is_first:
                # A rearrangement's entry has the history and the number of batches as they were at its start.
                self._record(batches)
                batches = []
                summary = self.ledger.history.summary
                self._rearrangements.begin(self._layout, summary.load, item.time, self.ledger.num_large_batches)
            self._rearrangements.add(item.new, item.layers)
            self._layout = item.new
        self._record(batches)
        return task()

    def _record(self, batches: list[CountedBatch]) -> None:
        if batches:
            last_download = batches[-1].download  # The downloads end in the order in which they were started.
            self._is_host_bound = last_download.is_done()
            last_download.wait()
            self.ledger.add(batches)

    def _forecast(self, make: Callable[..., dict[int, Forecast]], *args: object) -> NewForecasts:
        start = time.perf_counter()
        previous = self.ledger.measurements.adjustment
        adjustment = self.ledger.measurements.adjust()
        if adjustment is not previous:
            self.ledger.use(adjustment.settings)
            self._forecaster.use(adjustment.settings)
        forecasts = make(*args)
        return NewForecasts(forecasts, time.perf_counter() - start, self._is_host_bound, adjustment)


def _use_device_of(tensor: torch.Tensor) -> None:
    """A new thread's device is GPU 0. Waiting for an event there would open a context of about 800 MiB on that GPU."""
    if tensor.is_cuda:
        torch.accelerator.set_device_index(tensor.device)
