"""When forecasts are made, and when they take effect.

The batches are counted off in *intervals*. At the end of one, the recorder starts to forecast from its batches, and the
forecast from the interval before takes effect. So all ranks switch tables in the same step, and the recorder has a
whole interval for its work. A step waits for it only if it takes longer than that.
"""

import math
import statistics
import time
from collections import deque
from concurrent.futures import Future

from ultraep_vllm.balancer.counters import DeviceCounters
from ultraep_vllm.balancer.forecast_tables import ForecastTables
from ultraep_vllm.balancer.ledger import CountedBatch
from ultraep_vllm.balancer.recorder import LoadRecorder, NewForecasts
from ultraep_vllm.balancer.routes import BatchRoutes
from ultraep_vllm.core.layout import Layout

# An interval of large batches lasts this many times as long as a forecast takes, so that a slow one is still in time.
_HEADROOM = 3
# Where the device waits for the host, a better balance gains nothing, and each forecast's use of the GIL delays a step.
# An interval then lasts at least this long.
_HOST_BOUND_SECONDS = 2.0
_MAX_LARGE_INTERVAL = 64  # The batches of an interval wait in pinned memory.
_MIN_STEP_SECONDS = 0.01  # Large batches that end closer together only show that the host runs ahead of the device.
_NUM_TIMED_STEPS = 32
_NUM_TIMED_FORECASTS = 3
# Intervals of small batches end after 1, 2, 4, 8 and 16 steps, and then at every multiple of this.
_SMALL_INTERVAL = 32


class LargeBatchSchedule:
    """Forecasts after every large batch if the hosts can keep up, and otherwise as often as the slowest one can.

    Each rank times its own forecasts and steps, and sends the interval that it wants along with a batch's counts.
    All ranks then take the longest, so none decides from a clock that the others do not see.
    """

    def __init__(
        self, recorder: LoadRecorder, counters: DeviceCounters, tables: ForecastTables, fixed_interval: int | None
    ) -> None:
        self._recorder = recorder
        self._counters = counters
        self._tables = tables
        self._is_fixed = fixed_interval is not None
        self.interval = fixed_interval or 1
        self._batches: list[CountedBatch] = []
        # The forecasts that are being made, and the last of the batches that they are made from.
        self._pending: tuple[Future[NewForecasts], CountedBatch] | None = None
        self._forecast_seconds = deque[float](maxlen=_NUM_TIMED_FORECASTS)
        self._was_host_bound = deque[bool](maxlen=_NUM_TIMED_FORECASTS)
        self._step_seconds = deque[float](maxlen=_NUM_TIMED_STEPS)
        self._last_step_end = -math.inf
        self._wanted_interval = self.interval
        counters.want_interval(self.interval)

    def add(self, batch: CountedBatch) -> None:
        self._step_seconds.append(time.perf_counter() - self._last_step_end)
        self._recorder.add(batch)
        self._batches.append(batch)
        if len(self._batches) >= self.interval:
            self._end_interval()
        self._last_step_end = time.perf_counter()

    def _end_interval(self) -> None:
        earlier = self._pending
        self._pending = (self._recorder.forecast_large(self._batches), self._batches[-1])
        self._batches = []
        if earlier is None:
            return
        pending_forecasts, last_batch = earlier
        forecasts = _activate(pending_forecasts, self._tables, self._recorder)
        self._forecast_seconds.append(forecasts.seconds)
        self._was_host_bound.append(forecasts.is_host_bound)
        self.interval = last_batch.wanted_interval
        if not self._is_fixed and len(self._forecast_seconds) == _NUM_TIMED_FORECASTS:
            self._want_interval()

    def _want_interval(self) -> None:
        # Under dual-batch overlap, the one recorder forecasts for both microbatches.
        work_seconds = statistics.median(self._forecast_seconds) * self._recorder.layout_state.capacity.num_banks
        # The time between two large batches may include decoding or idling, so the lower quartile is what counts.
        step_seconds = max(sorted(self._step_seconds)[len(self._step_seconds) // 4], _MIN_STEP_SECONDS)
        interval_seconds = _HEADROOM * work_seconds
        if all(self._was_host_bound):
            interval_seconds = max(interval_seconds, _HOST_BOUND_SECONDS)
        wanted = min(int(interval_seconds / step_seconds) + 1, _MAX_LARGE_INTERVAL)
        if wanted != self._wanted_interval:
            self._wanted_interval = wanted
            self._counters.want_interval(wanted)


class SmallBatchSchedule:
    """Small batches add up on the device, and are summed over the ranks only at the end of an interval.

    An interval's last batch is recorded separately, because a sum of many hides how much batches differ.
    The intervals are long, so a forecast takes effect halfway through the next one.
    """

    def __init__(self, recorder: LoadRecorder, counters: DeviceCounters, tables: ForecastTables) -> None:
        self._recorder = recorder
        self._counters = counters
        self._tables = tables
        self._no_routes = BatchRoutes.of({}, recorder.layout_state.num_layers)
        self._num_steps = 0
        self._num_recorded_steps = 0
        self._buckets: set[int] = set()
        self._recorded: list[CountedBatch] = []
        self._pending: Future[NewForecasts] | None = None
        self._activation_step = 0

    def add(self, buckets: set[int]) -> None:
        self._buckets |= buckets
        self._num_steps += 1
        if self._pending is not None and self._num_steps == self._activation_step:
            _activate(self._pending, self._tables, self._recorder)
        ends_interval = _ends_small_interval(self._num_steps)
        if ends_interval or _ends_small_interval(self._num_steps + 1):
            self.record(self._recorder.layout_state.layout)
        if ends_interval:
            self._pending = self._recorder.forecast_small(self._recorded, self._buckets)
            self._activation_step = self._num_steps + (min(self._num_steps, _SMALL_INTERVAL) + 1) // 2
            self._recorded = []
            self._buckets = set()

    def record(self, layout: Layout) -> None:
        """Hand the recorder the small batches since the last call, which ran under `layout`."""
        num_steps = self._num_steps - self._num_recorded_steps
        if num_steps:
            self._num_recorded_steps = self._num_steps
            unused = self._tables[0]
            download = self._counters.take_small_batches()
            batches = CountedBatch(download, layout, self._no_routes, unused, unused, self._tables.no_source, num_steps)
            self._recorded.append(batches)
            self._recorder.add(batches)


def _ends_small_interval(step: int) -> bool:
    is_power_of_two = step.bit_count() == 1
    return is_power_of_two or step % _SMALL_INTERVAL == 0


def _activate(pending: Future[NewForecasts], tables: ForecastTables, recorder: LoadRecorder) -> NewForecasts:
    forecasts = pending.result()
    # Small and large batches have schedules of their own, so an older adjustment may arrive later.
    if forecasts.adjustment.number > recorder.adjustment.number:
        recorder.adjustment = forecasts.adjustment
    for bucket, forecast in forecasts.by_bucket.items():
        tables.activate(bucket, forecast)
    return forecasts
