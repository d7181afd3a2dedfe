"""Take recorded batches through the server's own balancing code, with its history, its forecasts and its plans.

A trace has each expert's load but not each token's ids. So the simulation writes the counts that the counting kernel
and the lookup kernel would have written, and runs everything else as a server does.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from ultraep_kernels.remap.copy_search import search_on_cpu
from ultraep_kernels.remap.pairs import MAX_PAIRS
from ultraep_vllm.balancer.batch_load import describe
from ultraep_vllm.balancer.choice_gain import choice_time
from ultraep_vllm.balancer.forecast import Forecast
from ultraep_vllm.balancer.ledger import CountedBatch
from ultraep_vllm.balancer.recorder import LoadRecorder
from ultraep_vllm.balancer.remapper import ExpertRemapper
from ultraep_vllm.balancer.routes import Route
from ultraep_vllm.common.arrays import BoolArray, FloatArray, Int32Array, by_layer, sum_into
from ultraep_vllm.common.costs import Costs
from ultraep_vllm.common.report import BatchRecords, concatenate
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.history import LoadSummary
from ultraep_vllm.core.layout import Layout, LayoutState, RankCapacity

# A change of policy needs a restart, so it is advised only if it takes this share off the simulated time.
MIN_SAVING = 0.02
# This keeps a quotient of two shares defined, and at most 1, whatever the rounding.
_SHARE_EPSILON = 1e-12


@dataclass(frozen=True)
class Outcome:
    """How some steps ran under one policy. Every array is [steps, layers], except `rank_load`.

    Loads and times are in token-expert pairs.
    """

    rank_load: FloatArray  # [steps, layers, ranks]
    busiest_time: FloatArray  # The time of the busiest rank's experts.
    copies: FloatArray  # All experts that were copied between ranks.
    on_demand_copies: FloatArray  # The copies that started after the router, which the layer waits for.
    on_demand_rounds: FloatArray  # The on-demand copies in series on the busiest link.
    delay: FloatArray  # All that the experts wait for: the plan or the choice, and the copies that nothing hides.
    is_planned: BoolArray

    @classmethod
    def without_slots(cls, rank_load: FloatArray, busiest_time: FloatArray) -> Self:
        """The outcome of a policy that never plans, and never waits for a copy."""
        zeros = np.zeros(busiest_time.shape)
        return cls(
            rank_load,
            busiest_time,
            copies=zeros,
            on_demand_copies=zeros,
            on_demand_rounds=zeros,
            delay=zeros,
            is_planned=np.zeros(busiest_time.shape, bool),
        )

    @classmethod
    def concatenate(cls, outcomes: Sequence[Self]) -> Self:
        return cls(
            *(np.concatenate(arrays) for arrays in zip(*(vars(found).values() for found in outcomes), strict=True))
        )

    @classmethod
    def from_records(cls, batches: BatchRecords, costs: Costs) -> Self:
        on_demand_copies = batches.is_on_demand.sum((2, 3))
        prefetched_copies = (batches.prefetched >= 0).sum((2, 3))
        busiest_time = costs.row_time(batches.pairs).sum(3).max(2)
        return cls(
            rank_load=batches.pairs.sum(3),
            busiest_time=busiest_time,
            copies=on_demand_copies + prefetched_copies,
            on_demand_copies=on_demand_copies,
            on_demand_rounds=batches.rounds,
            delay=batches.times[..., 2] - busiest_time,
            is_planned=batches.is_planned,
        )

    @property
    def imbalance(self) -> FloatArray:
        """The busiest rank's load over the mean. It is 0 where a layer had no load."""
        mean_load = self.rank_load.mean(2)
        return np.asarray(self.rank_load.max(2) / np.where(mean_load > 0, mean_load, 1))

    @property
    def time(self) -> float:
        """The modelled time of all steps and layers."""
        return float((self.busiest_time + self.delay).sum())


class Simulation:
    """One balancer with no model and no weights. Give it a trace's steps in order."""

    def __init__(
        self,
        settings: ResolvedSettings,
        layout: NDArray[np.integer],
        history: LoadSummary | None = None,
        forecast_interval: int = 1,
    ) -> None:
        """
        layout: each static expert's logical expert [layers, ranks, static], or each expert's rank [layers, experts].
        history: the load that the server has seen before the first step.
        forecast_interval: the number of large batches for each forecast. A server's is above 1 if its hosts are slow.
        """
        if layout.ndim == 3:
            first_layout = Layout.from_physical_to_logical(layout)
        else:
            first_layout = Layout.from_home_ranks(layout, settings.num_ranks)
        capacity = RankCapacity(
            settings.num_ranks, first_layout.num_static, settings.num_slots, num_redundant=settings.num_redundant
        )
        self.layout_state = LayoutState(capacity, first_layout, torch.device("cpu"))
        self.recorder = LoadRecorder(self.layout_state, settings)
        self._remapper = ExpertRemapper(self.recorder, max_pairs=MAX_PAIRS, forecast_interval=forecast_interval)
        self._random = np.random.default_rng(0)
        if history is not None:
            self.recorder.start_from(history)

    def batches(self, loads: Int32Array) -> BatchRecords:
        """The records that a server would make of `loads` [steps, layers, experts]."""
        steps = [self._step(load) for load in loads]
        self.recorder.flush()
        no_batches = self.recorder.ledger.no_batches
        records: BatchRecords = concatenate(
            [no_batches.unpack(step.packed_record) if isinstance(step, CountedBatch) else step for step in steps]
        )
        return records

    def run(self, loads: Int32Array) -> Outcome:
        return Outcome.from_records(self.batches(loads), self.recorder.settings.costs)

    def skip(self, loads: Int32Array) -> None:
        """Add these steps to the history, and do not simulate them."""
        history = self.recorder.ledger.history
        for load in loads:
            history.add(load.astype(np.int64))
        self.recorder.start_from(history.summary)

    def forecast_for(self, load: Int32Array) -> Forecast:
        """The forecast that this batch [layers, experts] would follow if it came next."""
        forecasts = self._remapper.forecasts
        return forecasts.as_on_device(forecasts.route(0, self._num_tokens(load)).bucket)

    def _num_tokens(self, load: Int32Array) -> int:
        return math.ceil(int(load.sum(1).max()) / self.recorder.settings.top_k)

    def _step(self, load: Int32Array) -> CountedBatch | BatchRecords:
        """Run one batch [layers, experts]. The recorder makes a large batch's record, but keeps none of a small one."""
        remapper = self._remapper
        settings = self.recorder.settings
        num_tokens = self._num_tokens(load)
        routes = [remapper.choose_route(layer, num_tokens) for layer in range(len(load))]
        layout = self.layout_state.layout

        counts = remapper.count_buffers.counts[0].numpy()
        for layer, static_load in enumerate(layout.load_by_static_id(load)):
            if routes[layer].is_planned:
                counts[:] = static_load
                remapper.plan(layer)

        uses_table = np.array([not route.is_planned for route in routes])
        if uses_table.any():
            forecast = remapper.forecasts.as_on_device(routes[0].bucket)
            table_pairs = self._sample_table(load * uses_table[:, None], forecast)
            choice_times = self._choose_copies(load, routes[0], num_tokens * settings.top_k, table_pairs)
            remapper.counters.pairs.numpy()[int(routes[0].is_large)] += table_pairs

        if large_batch := remapper.end_batch():
            return large_batch
        return self._record_of_small_batch(table_pairs, choice_times)

    def _choose_copies(self, load: Int32Array, route: Route, num_pairs: int, pairs: Int32Array) -> FloatArray:
        """Rewrite the table's `pairs` in the layers that choose their copies. Returns each layer's time for that."""
        times = np.zeros(len(load))
        if not self._remapper.may_choose_copies(route, num_pairs):
            return times
        layout = self.layout_state.layout
        inputs = self._remapper.choice_inputs
        static_loads = layout.load_by_static_id(load)
        layers = np.flatnonzero(self._remapper.forecasts.chooses_copies[route.bucket].numpy())
        num_moves = np.zeros(len(load))
        for layer in layers:
            active_homes = np.flatnonzero(static_loads[layer])
            holders = np.full_like(static_loads[layer], -1)
            holders[active_homes] = active_homes
            num_moves[layer] = search_on_cpu(holders, layout.redundant_to_home[layer], inputs.read_times.numpy())
            ranks, rows = np.divmod(holders[active_homes], layout.num_static)
            pairs[layer] = 0
            pairs[layer, ranks, rows] = static_loads[layer, active_homes]
        settings = self.recorder.settings
        times[layers] = choice_time(settings.costs, num_pairs, num_moves[layers])
        return times if settings.has_gathered_ids else times + settings.costs.agreement

    def _record_of_small_batch(self, pairs: Int32Array, choice_times: FloatArray) -> BatchRecords:
        state = self.layout_state
        no_replicas = np.full(pairs[..., state.capacity.num_static :].shape, -1, np.int32)
        is_planned = np.zeros(len(pairs), bool)
        layout = state.layout.physical_to_logical
        ledger = self.recorder.ledger
        record, _, _ = describe(
            pairs, no_replicas, no_replicas, is_planned, layout, state.unbalanced_rank, ledger.costs, ledger.speeds
        )
        record.times[:, 2] += choice_times
        return BatchRecords(*(array[None] for array in record))

    def _sample_table(self, load: Int32Array, forecast: Forecast) -> Int32Array:
        """Each physical expert's load [layers, ranks, static + slots], drawn at random by the lookup table's shares.

        This is a multinomial draw for each logical expert: its physical experts in turn draw from what is left.
        """
        num_layers, num_experts = load.shape
        layers = np.arange(num_layers)
        by_rank = self.layout_state.layout.with_replicas(forecast.source)
        physical_to_logical = by_layer(by_rank)
        shares = by_layer(forecast.share)
        # These three are [layers, experts].
        load_left = load.copy()
        share_left = np.ones(load.shape)
        copies_left = sum_into(num_experts, physical_to_logical, shares > 0)

        pairs = np.zeros_like(physical_to_logical)
        for physical_id in range(pairs.shape[1]):
            logical = (layers, physical_to_logical[:, physical_id])
            share = shares[:, physical_id]
            has_share = share > 0
            copies_left[logical] -= has_share
            # An expert's last copy takes all that is left, so that rounding loses no pair.
            share_of_rest = share / np.maximum(share_left[logical], share + _SHARE_EPSILON)
            chance = np.where(copies_left[logical] > 0, share_of_rest, has_share)
            pairs[:, physical_id] = self._random.binomial(load_left[logical], chance)
            load_left[logical] -= pairs[:, physical_id]
            share_left[logical] -= share
        return pairs.reshape(by_rank.shape)
