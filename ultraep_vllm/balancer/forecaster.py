"""Make forecasts from the recent load, and choose between the table and a plan. This runs in the recorder's thread."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ultraep_kernels.support.jit import cached_njit
from ultraep_vllm.balancer.choice_gain import mark_worthwhile_layers
from ultraep_vllm.balancer.forecast import (
    IS_PLANNED,
    Forecast,
    RowFormat,
    add_handicaps_to_hints,
    reset_row,
    source_in,
    with_replicas,
    write_row,
    write_waterfill_corrections,
)
from ultraep_vllm.balancer.hedging import hedge_shares
from ultraep_vllm.balancer.host_planner import PlannerSettings, plan_savings
from ultraep_vllm.balancer.ledger import CountedBatch
from ultraep_vllm.balancer.prediction import CautiousPredictor
from ultraep_vllm.balancer.routes import plans_without_history, small_batch_pairs
from ultraep_vllm.balancer.scenarios import Scenarios, for_table, make_scenarios
from ultraep_vllm.balancer.shares import choose_replicas_and_shares
from ultraep_vllm.common.arrays import BoolArray, FloatArray, Int32Array, Int64Array
from ultraep_vllm.common.report import BatchRecords
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.addresses import address_of
from ultraep_vllm.core.cost_model import CompiledCosts
from ultraep_vllm.core.handicaps import handicap_shares
from ultraep_vllm.core.history import LoadSummary, decay_over
from ultraep_vllm.core.layout import Layout, LayoutState

_SAVING_DECAY = 0.9  # Each batch keeps this share of the earlier evidence on whether plans pay.
_NUM_SAMPLES = 4  # This many recent batches show how much the load varies.
# A table is hedged only up to this mean load of an expert, in reads. Beyond that, loads split as finely as one likes.
_MAX_HEDGED_READS = 4
_MAX_HEDGED_RANKS = 64  # With more, a forecast would take so long that a step might wait for it.
_MAX_FORECAST_AGE = 8  # After this many forecasts for other sizes, a bucket's is made again.


@dataclass
class _BucketHistory:
    """What is known about the large batches of one bucket."""

    prefers_plan: BoolArray  # [layers]
    plan_saving: FloatArray  # [layers]: a decaying sum of the table's time less a plan's time.
    saving_version: Int64Array  # [layers]: the version of the layout that `plan_saving` is about.
    recent_pairs: deque[int] = field(default_factory=lambda: deque(maxlen=_NUM_SAMPLES))
    last_forecast: int = 0


class Forecaster:
    """Its inputs are exact counts that are the same on every rank, so its forecasts are the same on every rank too."""

    def __init__(self, state: LayoutState, settings: ResolvedSettings, no_batches: BatchRecords) -> None:
        self._device = state.device
        self._record_dtype = no_batches.packed_dtype
        self._row_format = RowFormat.of(state)
        self.use(settings)
        self._has_redundant = state.capacity.num_redundant > 0
        # Prefill and decoding favour different experts, so large and small batches each have their own predictor.
        self._large_predictor = CautiousPredictor(state.num_layers, state.num_experts, lag=2)
        self._small_predictor = CautiousPredictor(state.num_layers, state.num_experts, lag=1)
        self._recent_loads = deque[Int64Array](maxlen=_NUM_SAMPLES)
        self._buckets: dict[int, _BucketHistory] = {}
        self._num_forecasts = 0

    def use(self, settings: ResolvedSettings) -> None:
        self._settings = settings
        self._costs = CompiledCosts.of(settings.costs)
        self._speeds = settings.speeds

    def start_from(self, summary: LoadSummary) -> None:
        self._large_predictor.start_from(summary)
        self._small_predictor.start_from(summary)

    def after_small_batches(self, parts: Sequence[CountedBatch], buckets: set[int]) -> dict[int, Forecast]:
        """New forecasts for these buckets, from the small batches since the last call."""
        if not self._has_redundant:
            return {}  # Small batches use no slots, so there is nothing to choose.
        self._small_predictor.add([part.load for part in parts], sum(part.num_steps for part in parts))
        return {bucket: self._forecast_small(parts[-1].layout, bucket) for bucket in sorted(buckets)}

    def after_large_batches(self, batches: Sequence[CountedBatch]) -> dict[int, Forecast]:
        """New forecasts by bucket, from the large batches since the last call. There are at most two."""
        batches = [batch for batch in batches if batch.num_pairs]
        settings = self._settings
        is_forecast_read = (
            settings.route != "plan" or settings.prefetch or self._has_redundant or settings.waterfill_per_load > 0
        )
        if not batches or not is_forecast_read:
            return {}
        self._num_forecasts += 1
        self._large_predictor.add([batch.load for batch in batches], len(batches))
        self._recent_loads.extend(batch.load for batch in batches[-_NUM_SAMPLES:])

        bucket = min(
            (batch.routes.large_bucket for batch in batches), key=lambda seen: self._history_of(seen).last_forecast
        )
        in_bucket = [batch for batch in batches if batch.routes.large_bucket == bucket]
        history = self._buckets[bucket]
        history.recent_pairs.extend(batch.num_pairs for batch in in_bucket[-_NUM_SAMPLES:])
        if in_bucket[-1].has_fixed_route:
            history.prefers_plan.fill(self._settings.route == "plan")
        elif self._settings.route == "auto":
            self._choose_routes(history, in_bucket[-1], len(in_bucket))

        due = {bucket}
        with_sizes = [other for other, known in self._buckets.items() if known.recent_pairs]
        oldest = min(with_sizes, key=lambda other: self._buckets[other].last_forecast)
        if self._buckets[oldest].last_forecast + _MAX_FORECAST_AGE <= self._num_forecasts:
            due.add(oldest)
        return {each: self._forecast_large(batches[-1].layout, self._buckets[each]) for each in sorted(due)}

    def _history_of(self, bucket: int) -> _BucketHistory:
        if bucket not in self._buckets:
            num_layers = len(self._large_predictor.shares)
            self._buckets[bucket] = _BucketHistory(
                prefers_plan=np.full(num_layers, plans_without_history(bucket, self._settings)),
                plan_saving=np.zeros(num_layers),
                saving_version=np.zeros(num_layers, np.int64),
            )
        return self._buckets[bucket]

    def _choose_routes(self, history: _BucketHistory, batch: CountedBatch, num_batches: int) -> None:
        """Weigh what each route took, or would have taken, on a batch that stands for `num_batches`."""
        (record,) = batch.packed_record.view(self._record_dtype)
        savings = plan_savings(
            batch.load,
            batch.routes.codes,
            record["is_planned"],
            record["pairs"],
            record["rounds"],
            batch.layout.physical_to_logical,
            batch.layout.version,
            (batch.tables.rows, batch.tables.version),
            self._row_format,
            PlannerSettings.of(self._settings, batch.routes.large_bucket),
            self._costs,
            self._speeds,
            float(self._settings.waterfill_per_load),
        )
        _add_savings(
            savings,
            num_batches,
            batch.layout.version,
            history.plan_saving,
            history.saving_version,
            history.prefers_plan,
        )

    def _forecast_small(self, layout: Layout, bucket: int) -> Forecast:
        num_pairs = small_batch_pairs(bucket)
        never = np.zeros(len(layout.version), bool)
        # A forecast for small batches is used long after its loads, so the latest of those count no more than others.
        predictor = self._small_predictor
        loads = make_scenarios(predictor.shares, _addresses(()), _addresses(predictor.kept_batches), float(num_pairs))
        forecast = self._forecast(layout, predictor, loads, self._is_hedged(num_pairs), never)
        mark_worthwhile_layers(forecast, layout.physical_to_logical, loads, bucket, self._settings)
        return forecast

    def _forecast_large(self, layout: Layout, history: _BucketHistory) -> Forecast:
        history.last_forecast = self._num_forecasts
        # The prefetch must fit beside the smallest recent batch, whose attention is the shortest.
        num_pairs = min(history.recent_pairs)
        max_rounds = 0
        if self._settings.prefetch:
            max_rounds = self._settings.costs.hidden_rounds(num_pairs / self._settings.num_ranks)
        is_hedged = self._is_hedged(num_pairs)
        predictor = self._large_predictor
        kept_loads = _addresses(predictor.kept_batches if is_hedged else ())
        loads = make_scenarios(predictor.shares, _addresses(self._recent_loads), kept_loads, float(num_pairs))
        waterfill_per_load = float(self._settings.waterfill_per_load)
        return self._forecast(layout, predictor, loads, is_hedged, history.prefers_plan, max_rounds, waterfill_per_load)

    def _is_hedged(self, num_pairs: int) -> bool:
        has_coarse_loads = num_pairs <= _MAX_HEDGED_READS * self._costs.read * self._row_format.num_experts
        return has_coarse_loads and self._row_format.num_ranks <= _MAX_HEDGED_RANKS

    def _forecast(
        self,
        layout: Layout,
        predictor: CautiousPredictor,
        loads: Scenarios,
        is_hedged: bool,
        is_planned: BoolArray,
        max_rounds: int = 0,
        waterfill_per_load: float = 0.0,
    ) -> Forecast:
        forecast = Forecast.allocate(self._row_format, layout.version, self._device)
        _write_forecast(
            forecast.rows,
            self._row_format,
            layout.physical_to_logical,
            predictor.shares,
            loads,
            is_hedged,
            is_planned,
            self._costs.read,
            max_rounds,
            self._settings.domain_size,
            self._speeds,
            waterfill_per_load,
        )
        return forecast


def _addresses(loads: Iterable[Int64Array]) -> Int64Array:
    return np.array([address_of(load) for load in loads], np.int64)


@cached_njit()
def _add_savings(
    savings: FloatArray,
    num_batches: int,
    version: Int64Array,
    plan_saving: FloatArray,
    saving_version: Int64Array,
    prefers_plan: BoolArray,
) -> None:
    """Update the last three, which are those of `_BucketHistory`."""
    for layer, saving in enumerate(savings):
        if saving != 0:
            # Earlier savings say nothing once the layer's experts have moved.
            kept = decay_over(num_batches, _SAVING_DECAY) if saving_version[layer] == version[layer] else 0.0
            plan_saving[layer] = plan_saving[layer] * kept + saving
            saving_version[layer] = version[layer]
            prefers_plan[layer] = plan_saving[layer] > 0


@cached_njit(nogil=True)
def _write_forecast(
    rows: Int32Array,
    row_format: RowFormat,
    physical_to_logical: Int32Array,
    predicted: FloatArray,  # [layers, experts]: the predicted shares of the load.
    all_loads: Scenarios,
    is_hedged: bool,
    is_planned: BoolArray,
    read_cost: float,
    max_rounds: int,
    domain_size: int,
    speeds: FloatArray,
    waterfill_per_load: float,
) -> None:
    rows.fill(0)
    # Only redundant experts can move load between domains.
    has_redundant = row_format.num_ranks * row_format.num_static > row_format.num_experts
    handicaps = handicap_shares(speeds, len(speeds))
    if not has_redundant:
        handicaps = handicap_shares(speeds, domain_size) * domain_size / len(speeds)

    for layer in range(len(rows)):
        row = rows[layer]
        row[IS_PLANNED] = is_planned[layer]
        if not predicted[layer].any():
            reset_row(row, row_format, physical_to_logical[layer])
            continue
        source = source_in(row, row_format)
        source.fill(-1)
        loads = for_table(all_loads, layer, read_cost)
        num_samples = 1 + all_loads.num_recent if max_rounds else 1
        expected = choose_replicas_and_shares(
            physical_to_logical[layer],
            loads[:num_samples],
            read_cost,
            max_rounds,
            domain_size,
            handicaps,
            source,
        )
        if not is_planned[layer]:
            # Where no load exceeds a read, hedging would only fit the table to which experts happened to be idle.
            if is_hedged and len(loads) > 1 and loads.max() > read_cost:
                hedge_shares(with_replicas(physical_to_logical[layer], source), expected, loads, read_cost, speeds)
            # The table never uses a replica that has no expected load, so only planned layers prefetch those.
            for rank, slot in np.ndindex(source.shape):
                if expected[rank, row_format.num_static + slot] <= 0:
                    source[rank, slot] = -1
        write_row(row, row_format, physical_to_logical[layer], expected)
        add_handicaps_to_hints(row, row_format, handicaps, domain_size)
        if waterfill_per_load:
            write_waterfill_corrections(row, row_format, expected, waterfill_per_load, read_cost, speeds)
