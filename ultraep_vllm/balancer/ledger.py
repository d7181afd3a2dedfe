"""Finished batches, and all that is summed over them: the totals for reports, the history, and the load for vLLM.

A step only keeps references to what a batch ran under. One compiled call then enters a whole run of batches, so the
recorder's thread takes the GIL equally often for one batch and for many.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ultraep_kernels.stopwatch import TICK_SECONDS
from ultraep_kernels.support.jit import cached_njit
from ultraep_kernels.support.raw_memory import copy_bytes
from ultraep_vllm.balancer import time_samples
from ultraep_vllm.balancer.batch_load import copy_into, describe, planned_pairs
from ultraep_vllm.balancer.counters import Counts, Download, compiled_split_counts, timed_layers
from ultraep_vllm.balancer.forecast import Forecast, RowFormat, source_in
from ultraep_vllm.balancer.measurements import Measurements
from ultraep_vllm.balancer.routes import BY_PLAN, BY_TABLE, NOT_LARGE, SWITCHED, Activity, BatchRoutes
from ultraep_vllm.balancer.running_totals import add_to_totals, zero_totals
from ultraep_vllm.common.arrays import BoolArray, FloatArray, Int32Array, Int64Array
from ultraep_vllm.common.report import BatchRecords, Totals
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.addresses import address_of, array_at
from ultraep_vllm.core.cost_model import CompiledCosts
from ultraep_vllm.core.history import LoadHistory, add_to_history
from ultraep_vllm.core.layout import Layout, LayoutState

# The ledger keeps as many recent batches as fit in one report of this size, within these bounds.
RECENT_BYTES = 4 * 2**20
_MIN_RECENT_BATCHES = 2
_MAX_RECENT_BATCHES = 256
_BALANCE = Activity.BALANCE.value


@dataclass(slots=True)
class CountedBatch:
    """One large batch, or the sum of some small ones."""

    download: Download  # Of the buffer of `split_counts`.
    layout: Layout  # The layout under which it ran.
    routes: BatchRoutes  # Only those of large layers matter.
    tables: Forecast  # Each layer's row in its own bucket.
    prefetches: Forecast  # Each layer's row in the bucket of the layer before, which prefetched for it.
    first_prefetch: Int32Array  # [ranks, slots]: the static ids that were prefetched for the first layer, or -1.
    num_steps: int = 1
    activity: Activity = Activity.BALANCE
    is_observed: bool = False  # Its plans were not applied.
    has_fixed_route: bool = False  # A CUDA graph holds its bucket, with no switch.

    # The ledger sets the rest.
    packed_record: NDArray[np.uint8] = field(init=False)  # As from `BatchRecords.pack`.
    load: Int64Array = field(init=False)  # [layers, experts]
    num_pairs: int = field(init=False)  # In the busiest layer. It is 0 in a dummy batch, which is all padding.
    wanted_interval: int = field(init=False)  # The most batches that any rank's host needs for one forecast.


class Ledger:
    """Only the recorder's thread may use this.

    Attributes:
        recent: the packed records of the latest large batches.
    """

    def __init__(self, state: LayoutState, settings: ResolvedSettings) -> None:
        capacity = state.capacity
        num_rows = capacity.num_static + capacity.num_slots
        self._state = state
        self._row_format = RowFormat.of(state)
        self._num_domains = settings.num_domains
        self.use(settings)
        self.measurements = Measurements(settings)
        self._timed_layers = np.array(timed_layers(state.num_layers))
        self.no_batches = BatchRecords.none(state.num_layers, capacity.num_ranks, num_rows, capacity.num_slots)
        record_dtype = self.no_batches.packed_dtype
        self._record_bytes = record_dtype.itemsize
        self._field_offsets = np.array([field[1] for field in (record_dtype.fields or {}).values()])
        max_recent = min(max(RECENT_BYTES // self._record_bytes, _MIN_RECENT_BATCHES), _MAX_RECENT_BATCHES)
        self.recent = deque[NDArray[np.uint8]](maxlen=max_recent)
        self.num_large_batches = 0
        self.history = LoadHistory(state.num_layers, state.num_experts)
        # These two have the small batches' totals first, and then the large ones'.
        self._totals_tuples = tuple(
            zero_totals(self.no_batches, state.num_experts, self._num_domains) for _ in range(2)
        )
        self.totals = [Totals(**arrays._asdict()) for arrays in self._totals_tuples]
        # Each layer's load by static id, and the version of the layout that it was counted under.
        self._static_load = np.zeros((state.num_layers, capacity.num_global_static), np.int64)
        self._static_version = np.zeros(state.num_layers, np.int64)

    def use(self, settings: ResolvedSettings) -> None:
        self.costs = CompiledCosts.of(settings.costs)
        self.speeds = settings.speeds
        self._seconds = (float(settings.costs.pair_seconds), float(settings.costs.expert_overhead_seconds))

    def add(self, batches: Sequence[CountedBatch]) -> None:
        """The batches' downloads must have ended."""
        entries = np.array([_entry_of(batch) for batch in batches])
        packed_records, loads, sizes_and_intervals, samples = _add_batches(
            entries,
            self._row_format,
            self._record_bytes,
            self._field_offsets,
            self._state.unbalanced_rank,
            self.costs,
            self.speeds,
            (self._timed_layers, self.measurements.cost_fit.marginal_share, *self._seconds),
            self._num_domains,
            self._totals_tuples,
            (self.history.load, self.history.size_sums),
            (self._static_load, self._static_version),
        )
        for index, batch in enumerate(batches):
            batch.download.is_in_use = False
            batch.packed_record = packed_records[index]
            batch.load = loads[index]
            batch.num_pairs, history_pairs, batch.wanted_interval = sizes_and_intervals[index].tolist()
            self.history.keep_if_due(batch.load, batch.num_pairs, history_pairs, is_single=batch.num_steps == 1)
            if not batch.routes.large_buckets:
                self.measurements.add(samples[index])
            elif batch.num_pairs:
                self.recent.append(batch.packed_record)
                self.num_large_batches += 1
                self.measurements.add_large(samples[index], batch.routes.large_bucket, batch.num_pairs, batch.activity)

    def take_static_load(self, layout: Layout) -> Int32Array:
        """[layers, static ids]: the load under `layout` since the last call."""
        load = self._static_load * (self._static_version == layout.version)[:, None]
        self._static_load.fill(0)
        return np.asarray(load, np.int32)


def _entry_of(batch: CountedBatch) -> tuple[int, ...]:
    """The batch as a row of integers, in the order in which `_add_batches` and `_read_counts` take them."""
    return (
        batch.num_steps,
        bool(batch.routes.large_buckets),
        batch.is_observed,
        batch.activity,
        address_of(batch.layout.physical_to_logical),
        address_of(batch.layout.version),
        batch.download.address,
        batch.routes.codes_address,
        *batch.tables.addresses,
        *batch.prefetches.addresses,
        address_of(batch.first_prefetch),
    )


@cached_njit(nogil=True)
def _add_batches(
    entries: Int64Array,
    row_format: RowFormat,
    record_bytes: int,
    field_offsets: Int64Array,
    unbalanced_rank: Int64Array,
    costs: CompiledCosts,
    speeds: FloatArray,
    timing: tuple[Int64Array, float, float, float],
    num_domains: int,
    totals: tuple[Totals, Totals],
    history: tuple[FloatArray, FloatArray],
    static_sums: tuple[Int64Array, Int64Array],
) -> tuple[NDArray[np.uint8], Int64Array, Int64Array, FloatArray]:
    """For each batch: its packed record, its load, three integers, and its sample of times.

    The integers are its `num_pairs`, the history's pairs once it is added, and its `wanted_interval`.
    """
    timed, marginal_share, pair_seconds, overhead_seconds = timing
    samples = np.zeros((len(entries), time_samples.sample_width(row_format.num_ranks)))
    num_layers, num_experts = unbalanced_rank.shape
    packed_records = np.zeros((len(entries), record_bytes), np.uint8)
    loads = np.empty((len(entries), num_layers, num_experts), np.int64)
    sizes_and_intervals = np.empty((len(entries), 3), np.int64)
    for index, entry in enumerate(entries):
        num_steps, is_large, is_observed, activity, layout_address, version_address = entry[:6]
        layout = array_at(layout_address, (num_layers, row_format.num_ranks, row_format.num_static), np.int32)
        version = array_at(version_address, (num_layers,), np.int64)
        counts = _counts_at(entry[6], row_format, num_layers, len(timed))
        is_balanced = activity == _BALANCE
        pairs, source, prefetched, is_planned, is_switched_off = _read_counts(
            counts, entry[7:], version, row_format, is_balanced
        )
        record, load, static_load = describe(
            pairs, source, prefetched, is_planned, layout, unbalanced_rank, costs, speeds
        )
        record.is_observed.fill(is_observed)
        for layer in range(num_layers):
            record.times[layer, 2] += costs.plan_fixed * is_switched_off[layer]

        sample = samples[index]
        # A rank that began earlier only waited for the others, so the shortest time is the step's.
        step_seconds = max(counts.ticks[:, 0].min(), 0) * TICK_SECONDS
        sample[time_samples.NUM_STEPS] = num_steps * (step_seconds > 0)
        sample[time_samples.STEP_SECONDS] = step_seconds
        sample[time_samples.BALANCED_SECONDS] = step_seconds * (is_large and is_balanced and not is_observed)
        relative_error = time_samples.write_expert_times(
            sample,
            record,
            load,
            layout,
            timed,
            counts.ticks[:, 1:],
            num_steps,
            costs.read,
            overhead_seconds * is_large,
            speeds,
        )
        if is_large:
            saved_work = record.times[:, 0].sum() - record.times[:, 1].sum()
        else:
            saved_work = time_samples.work_saved_in_small_batches(
                pairs, record.expert, load, unbalanced_rank, num_steps, costs.read, speeds
            )
        time_samples.write_layout_saving(sample, saved_work, relative_error, marginal_share, pair_seconds)

        add_to_totals(totals[is_large], record, num_domains)
        _add_static_load(static_sums[0], static_sums[1], static_load, version)
        _pack(record, field_offsets, packed_records[index])
        copy_into(loads[index], load)
        sizes_and_intervals[index, 0] = add_to_history(history[0], history[1], load, num_steps)
        sizes_and_intervals[index, 1] = int(history[1][0])
        sizes_and_intervals[index, 2] = max(counts.wanted_intervals.max(), 1)
    return packed_records, loads, sizes_and_intervals, samples


@cached_njit(inline="always")
def _counts_at(address: int, row_format: RowFormat, num_layers: int, num_timed_layers: int) -> Counts:
    num_static = row_format.num_static
    num_slots = row_format.num_slots
    size_for_each_rank = num_layers * (2 * num_static + 3 * num_slots) + num_timed_layers + 2
    buffer = array_at(address, (row_format.num_ranks * size_for_each_rank,), np.int32)
    return compiled_split_counts(buffer, num_layers, row_format.num_ranks, num_static, num_slots)  # type: ignore[no-any-return]


@cached_njit(nogil=True)
def _read_counts(
    counts: Counts, addresses: Int64Array, version: Int64Array, row_format: RowFormat, is_balanced: bool
) -> tuple[Int32Array, Int32Array, Int32Array, BoolArray, BoolArray]:
    """The first four arguments of `describe`, and the layers whose plan was switched off."""
    num_layers = len(version)
    routes = array_at(addresses[0], (num_layers,), np.int8)
    table_rows = array_at(addresses[1], (num_layers, row_format.width), np.int32)
    table_version = array_at(addresses[2], (num_layers,), np.int64)
    prefetch_rows = array_at(addresses[3], (num_layers, row_format.width), np.int32)
    prefetch_version = array_at(addresses[4], (num_layers,), np.int64)
    first_prefetch = array_at(addresses[5], (row_format.num_ranks, row_format.num_slots), np.int32)

    pairs = counts.table_pairs.copy()
    source = np.full(counts.source.shape, -1, np.int32)
    prefetched = source.copy()
    is_planned = np.zeros(num_layers, np.bool_)
    is_switched_off = np.zeros(num_layers, np.bool_)
    for layer in range(num_layers):
        # A plan that is switched off counts no load.
        is_planned[layer] = routes[layer] in (BY_PLAN, SWITCHED) and counts.load[layer].any()
        if is_planned[layer]:
            copy_into(pairs[layer], planned_pairs(counts.load[layer], counts.source[layer], counts.quota[layer]))
            copy_into(source[layer], counts.source[layer])
        elif not pairs[layer].any():
            continue
        elif is_balanced and routes[layer] in (BY_TABLE, SWITCHED) and table_version[layer] == version[layer]:
            copy_into(source[layer], source_in(table_rows[layer], row_format))
        is_switched_off[layer] = routes[layer] == SWITCHED and not is_planned[layer]
        if layer == 0:
            copy_into(prefetched[layer], first_prefetch)
        elif not is_balanced and not is_planned[layer]:
            continue
        elif routes[layer - 1] != NOT_LARGE and prefetch_version[layer] == version[layer]:
            copy_into(prefetched[layer], source_in(prefetch_rows[layer], row_format))
    return pairs, source, prefetched, is_planned, is_switched_off


@cached_njit(nogil=True)
def _add_static_load(total: Int64Array, total_version: Int64Array, load: Int64Array, version: Int64Array) -> None:
    """Once a layer's experts have moved, its static ids mean other experts, so its sum starts anew."""
    for layer in range(len(total)):
        if version[layer] > total_version[layer]:
            total[layer].fill(0)
            total_version[layer] = version[layer]
        if version[layer] == total_version[layer]:
            for static_id in range(total.shape[1]):
                total[layer, static_id] += load[layer, static_id]


@cached_njit(nogil=True)
def _pack(record: BatchRecords, field_offsets: Int64Array, packed: NDArray[np.uint8]) -> None:
    """As `BatchRecords.pack`."""
    arrays = (
        (record.expert.ctypes.data, record.expert.nbytes),
        (record.pairs.ctypes.data, record.pairs.nbytes),
        (record.prefetched.ctypes.data, record.prefetched.nbytes),
        (record.before.ctypes.data, record.before.nbytes),
        (record.by_layout.ctypes.data, record.by_layout.nbytes),
        (record.rounds.ctypes.data, record.rounds.nbytes),
        (record.is_planned.ctypes.data, record.is_planned.nbytes),
        (record.is_observed.ctypes.data, record.is_observed.nbytes),
        (record.times.ctypes.data, record.times.nbytes),
    )
    for offset, (address, num_bytes) in zip(field_offsets, arrays):  # noqa: B905  (numba's `zip` has no `strict`.)
        copy_bytes(np.int64(packed.ctypes.data) + offset, np.int64(address), num_bytes)
