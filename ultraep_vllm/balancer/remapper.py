"""Launch the kernels that count, plan and remap, and hand each finished batch to the recorder."""

from collections.abc import Callable

import torch

from ultraep_kernels import Plan
from ultraep_kernels.planner import bind_plan, scratch_for
from ultraep_kernels.remap.choose import MAX_CHOSEN_PAIRS, ChoiceInputs, bind_choose
from ultraep_kernels.remap.count import CountBuffers, bind_count
from ultraep_kernels.remap.lookup import bind_lookup
from ultraep_kernels.remap.mark import bind_mark
from ultraep_kernels.remap.pairs import check_ids, check_padding
from ultraep_kernels.remap.reroute import bind_reroute
from ultraep_kernels.remap.split import bind_split
from ultraep_kernels.support.backend import Backend
from ultraep_vllm.balancer.choice_gain import read_times
from ultraep_vllm.balancer.counters import DeviceCounters
from ultraep_vllm.balancer.forecast_tables import ForecastTables
from ultraep_vllm.balancer.host_planner import PlannerSettings
from ultraep_vllm.balancer.ledger import CountedBatch
from ultraep_vllm.balancer.recorder import LoadRecorder
from ultraep_vllm.balancer.routes import Activity, BatchRoutes, Route
from ultraep_vllm.balancer.schedule import LargeBatchSchedule, SmallBatchSchedule
from ultraep_vllm.balancer.step_clock import StepClock
from ultraep_vllm.core.handicaps import planner_handicaps
from ultraep_vllm.core.layout import Layout, upload
from ultraep_vllm.distributed.group import AllReduce

# It returns the sum of a vector over all ranks whose ids can differ, and may overwrite the vector.
SumMarks = Callable[[torch.Tensor], torch.Tensor]


class ExpertRemapper:
    """The part of balancing that moves no weights. Serving, training and replay all use it.

    For each layer, call `choose_route`, and then `count`, `plan` and `reroute`, or `look_up`, or all four if the route
    is switched. After the last layer, call `end_batch`. The kernels' arguments are checked and bound here, once, so
    that a launch is cheap.

    Attributes:
        routes: the route of each layer that has run in this batch.
        source, quota: each layer's latest plan, as in `Counts`.
        choice_inputs: what the kernel that chooses a small batch's copies reads.
        mark: gives a vector with a 1 for each expert among this rank's ids.
        sum_marks: the collective of an agreement. Whoever sets `agreeing_buckets` in the settings must set this.
    """

    def __init__(
        self,
        recorder: LoadRecorder,
        *,
        rank: int = 0,
        bank: int = 0,
        max_pairs: int = 0,
        backend: Backend | None = None,
        all_reduce: AllReduce | None = None,
        forecast_interval: int | None = None,
        is_observer: bool = False,
    ) -> None:
        """
        all_reduce: sums the counts over the ranks between steps. It is None if that is not needed.
        forecast_interval: the number of large batches for each forecast. By default it follows the hosts' speed.
        is_observer: whether the caller applies no plan, because it has no slots.
        """
        state = recorder.layout_state
        capacity = state.capacity
        self.recorder = recorder
        self.max_pairs = max_pairs
        self._layout_state = state
        self._device = state.device
        self.backend = backend
        self._forecast_interval = forecast_interval
        self._is_observer = is_observer

        num_links = state.redundant_to_home.shape[2] if capacity.num_redundant else 0
        self.count_buffers = CountBuffers(
            capacity.num_global_static, rank, capacity.num_ranks, max_pairs, self._device, num_links
        )
        self.forecasts = ForecastTables(state, max_pairs)
        self.counters = DeviceCounters(state, rank, all_reduce)
        self.source: torch.Tensor = self.counters.counts.source
        self.quota: torch.Tensor = self.counters.counts.quota
        self._local_counts = self.count_buffers.counts[0]
        self._global_counts = self.count_buffers.summed[0]
        self._scratch = scratch_for(capacity.num_ranks, capacity.num_slots, recorder.settings.domain_size, self._device)

        self._count_kernels = [bind_count(homes, self.count_buffers, backend) for homes in state.logical_to_home]
        self._reroute_kernels = [
            bind_reroute(
                state.logical_to_home[layer],
                self.count_buffers,
                self.source[layer],
                self.quota[layer],
                (bank, capacity.num_banks),
                backend,
                state.redundant_to_home[layer] if num_links else None,
            )
            for layer in range(state.num_layers)
        ]
        self._lookup_kernels = [  # For small batches, and for large ones.
            bind_lookup(
                self.forecasts.tables.flatten(0, 1),
                pairs,
                num_experts=state.num_experts,
                num_static=capacity.num_static,
                rank=rank,
                bank=(bank, capacity.num_banks),
                backend=backend,
            )
            for pairs in self.counters.pairs
        ]
        self.choice_inputs = ChoiceInputs(
            state.logical_to_home,
            state.redundant_to_home,
            read_times=self.source.new_zeros(capacity.num_ranks),
            tables=self.forecasts.tables.flatten(0, 1),
            is_worthwhile=self.forecasts.chooses_copies.view(-1),
        )
        if capacity.num_redundant:
            self._choose_kernel = bind_choose(
                self.choice_inputs,
                self.counters.pairs[0],
                num_static=capacity.num_static,
                num_local_experts=capacity.num_local_experts,
                rank=rank,
                backend=backend,
            )
        self.mark = bind_mark(state.num_experts, self._device, backend)
        self.sum_marks: SumMarks | None = None
        self.clock = StepClock(self.counters, backend)
        self._handicaps = self.source.new_zeros(capacity.num_ranks)

        self._switches = [flags.unbind() for flags in self.forecasts.is_planned]

        # `count` keeps these two for the `plan` and `reroute` that follow it.
        self._no_padding = torch.zeros(0, dtype=torch.bool, device=self._device)
        self._is_padding = self._no_padding
        self._is_distributed = False
        state.listeners.append(self._on_new_layout)
        self._reset_own_state()

    def _reset_own_state(self) -> None:
        self.routes: dict[int, Route] = {}
        self.last_large_bucket = 0  # The first layer's replicas are prefetched for this bucket.
        self._planners: dict[tuple[int, int], Callable[[torch.Tensor], None]] = {}
        self._planners_costs = self.recorder.settings.costs
        self._last_routes = BatchRoutes.of({}, self._layout_state.num_layers)
        self._first_layer_prefetch = self.forecasts.no_source
        self.forecasts.reset(self.recorder.settings)
        self.counters.clear()
        self._settings_at_capture = self.recorder.settings
        self._upload_speeds()
        self.large_batches = LargeBatchSchedule(self.recorder, self.counters, self.forecasts, self._forecast_interval)
        self._small_batches = SmallBatchSchedule(self.recorder, self.counters, self.forecasts)

    def choose_route(self, layer: int, num_tokens: int, *, must_plan: bool = False) -> Route:
        """Choose the layer's route for a batch of this many tokens over all ranks. All ranks must agree on it."""
        if must_plan:
            large_enough = max(num_tokens, self.recorder.settings.min_tokens)
            route = self.forecasts.route(layer, large_enough)._replace(is_planned=True, is_switched=False)
        else:
            route = self.forecasts.route(layer, num_tokens)
        self.routes[layer] = route
        return route

    def count(
        self, layer: int, topk_ids: torch.Tensor, is_padding: torch.Tensor | None, all_reduce: AllReduce | None
    ) -> None:
        """Count each expert's load. With `all_reduce` each rank gives its own tokens, and without it the whole batch.

        topk_ids: contiguous int32 or int64 [tokens, top_k]. An id of -1 is not load.
        is_padding: bool [tokens]. A marked token is not load.
        """
        check_ids(topk_ids, self._device)
        self._is_padding = self._padding_mask(is_padding)
        self._is_distributed = all_reduce is not None
        self._count_kernels[layer](topk_ids, self._is_padding, *self._switch_of(layer))
        if all_reduce is not None:
            all_reduce(self.count_buffers.counts, self.count_buffers.summed)

    def plan(self, layer: int) -> None:
        """Split the counted load over the redundant experts, and then move load to replicas. Fills `source`."""
        key = (self.routes[layer].bucket, layer)
        if key not in self._planners:
            self._planners[key] = self._bind_planner(*key)
        self._planners[key](self._global_counts if self._is_distributed else self._local_counts)

    def reroute(self, layer: int, topk_ids: torch.Tensor, out: torch.Tensor) -> None:
        """Write the plan's physical ids for the counted `topk_ids` to `out`, which has their shape and dtype."""
        self._reroute_kernels[layer](topk_ids, self._is_padding, out, self._is_distributed, *self._switch_of(layer))

    def look_up(
        self,
        layer: int,
        topk_ids: torch.Tensor,
        is_padding: torch.Tensor | None,
        out: torch.Tensor,
        is_distributed: bool,
    ) -> None:
        """Write an unplanned batch's physical ids to `out`, and count them. The caller has checked `topk_ids`."""
        route = self.routes[layer]
        table_index = self.forecasts.bucket_in_effect(route) * self._layout_state.num_layers + layer
        is_padding = self._padding_mask(is_padding)
        if self.may_choose_copies(route, topk_ids.numel()):
            if not self.recorder.settings.has_gathered_ids:
                self._choose_kernel(topk_ids, is_padding, out, table_index, layer, is_distributed, self.agree(topk_ids))
                return
            if not is_distributed:
                self._choose_kernel(topk_ids, is_padding, out, table_index, layer)
                return
        look_up = self._lookup_kernels[route.is_large]
        look_up(topk_ids, is_padding, out, table_index, layer, is_distributed, *self._switch_of(layer))

    def agree(self, topk_ids: torch.Tensor) -> torch.Tensor:
        """The same vector on all ranks, which is above 0 for each expert that is among any rank's ids."""
        assert self.sum_marks is not None
        return self.sum_marks(self.mark(topk_ids))

    def may_choose_copies(self, route: Route, num_pairs: int) -> bool:
        """Whether such a batch launches the kernel that can choose its copies.

        This never changes once a graph is captured, so a rank that replays it does the same as one that runs eagerly.
        """
        fits_kernel = not route.is_large and num_pairs <= MAX_CHOSEN_PAIRS
        return fits_kernel and self.recorder.settings.can_choose_copies(route.bucket)

    def end_batch(self, *, ends_step: bool = False) -> CountedBatch | None:
        """Hand the batch to the recorder, and let any forecast that is due take effect. Returns it if it was large.

        ends_step: whether to stop the clock of the step, which the caller has started.
        """
        # Most batches take the same routes as the one before, and comparing them is quicker than sorting them out.
        if self.routes != self._last_routes.by_layer:
            self._last_routes = BatchRoutes.of(self.routes, self._layout_state.num_layers)
        routes = self._last_routes
        self.routes = {}
        if ends_step and routes.by_layer:
            self.clock.stop_step(is_large=bool(routes.large_buckets))
        if routes.small_buckets:
            if 0 in routes.by_layer and not routes.by_layer[0].is_large:
                self.recorder.num_small_batches += 1
            self._small_batches.add(routes.small_buckets)
        if not routes.large_buckets:
            return None

        bucket = routes.large_bucket
        captured_route = self.forecasts.captured_routes.get(bucket)
        batch = CountedBatch(
            self.counters.take_large_batch(),
            self._layout_state.layout,
            routes,
            tables=self.forecasts.of_each_layer(routes, lag=0),
            prefetches=self.forecasts.of_each_layer(routes, lag=1),
            first_prefetch=self._first_layer_prefetch,
            activity=self.forecasts.activity,
            is_observed=self._is_observer or self.forecasts.activity is Activity.OBSERVE,
            has_fixed_route=captured_route is not None and not captured_route.is_switched,
        )
        self.large_batches.add(batch)
        self.last_large_bucket = bucket
        self._first_layer_prefetch = self.forecasts.source_on_host(bucket, 0)
        return batch

    def follow_settings(self) -> None:
        """Plan by the recorder's settings from the next step on. Only their costs and speeds may have changed."""
        if self.recorder.settings.costs != self._planners_costs:
            self._planners = {}
            self._planners_costs = self.recorder.settings.costs
        self._upload_speeds()

    def reset(self) -> None:
        """Drop the counters and the history, such as those of the warm-up, and follow the recorder's settings."""
        self.recorder.reset()
        self._reset_own_state()

    def _upload_speeds(self) -> None:
        upload(planner_handicaps(self.recorder.settings), self._handicaps)
        upload(read_times(self.recorder.settings), self.choice_inputs.read_times)

    def _on_new_layout(self, old: Layout, layers: list[int]) -> None:
        for layer in layers:
            self.forecasts.reset_layer(layer)
        self._first_layer_prefetch = self.forecasts.no_source  # A rearrangement empties the slots.
        # The counts are by physical expert, so they only make sense under the old layout.
        self._small_batches.record(old)

    def _switch_of(self, layer: int) -> tuple[torch.Tensor, ...]:
        """The kernels' optional last argument: the flag on the device, if the layer's route is switched."""
        route = self.routes.get(layer)
        return (self._switches[route.bucket][layer],) if route is not None and route.is_switched else ()

    def _bind_planner(self, bucket: int, layer: int) -> Callable[[torch.Tensor], None]:
        # A graph holds the costs as launch arguments, and a rank that runs eagerly must come to the same plan.
        is_captured = bucket in self.forecasts.captured_routes
        planner = PlannerSettings.of(self._settings_at_capture if is_captured else self.recorder.settings, bucket)
        capacity = self._layout_state.capacity
        # The planner takes each static expert for an expert of its own.
        plan_replicas = bind_plan(
            capacity.num_global_static,
            Plan(self.source[layer], self.quota[layer]),
            planner.copy_cost,
            planner.domain_size,
            self.forecasts.source[bucket, layer],
            self._scratch,
            out_load=self.counters.counts.load[layer],
            read_cost=planner.read_cost,
            handicaps=self._handicaps,
            backend=self.backend,
        )
        if not capacity.num_redundant:
            return plan_replicas
        split_over_redundant = bind_split(
            self._layout_state.redundant_to_home[layer],
            self.forecasts.hints[bucket, layer][None],
            self.count_buffers,
            planner.read_cost,
            planner.domain_size,
            self.backend,
        )

        def split_and_plan(load: torch.Tensor) -> None:
            split_over_redundant(0, self._is_distributed)
            plan_replicas(load)

        return split_and_plan

    def _padding_mask(self, is_padding: torch.Tensor | None) -> torch.Tensor:
        if is_padding is None:
            return self._no_padding
        check_padding(is_padding, self._device)
        return is_padding
