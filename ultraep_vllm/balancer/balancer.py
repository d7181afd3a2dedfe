"""The life of a batch. Read this file first.

In each MoE layer, the model's router picks logical experts, and `Balancer.remap` turns them into physical experts,
so that every rank gets about the same load. It takes one of two routes:

    plan    count this batch's load, plan replicas for it, copy their weights, and remap the ids to fit the plan
    table   remap the ids by a lookup table that was made from earlier batches, over replicas that were prefetched

A plan is exact, but costs more kernels. It also needs a broadcast under tensor parallelism, and an all-reduce under an
all-to-all backend. The table is one kernel, and is as good while the traffic is steady. Both give correct results for
any load. A CUDA graph cannot choose, so it launches both, and a flag in device memory lets one take effect.

With redundant experts, the table's launch for a very small batch may instead choose one copy of each active expert.
Ranks that have not gathered their ids first agree on those experts by an all-reduce, at the sizes where that pays.

The caller, such as `ultraep_vllm.plugin.layers`, does this on every rank:

    for each MoE layer:
        physical_ids = balancer.remap(layer, topk_ids)
        dispatch the tokens                  # Weights are copied meanwhile, on a side stream.
        balancer.wait_for_slots()
        run vLLM's own expert kernel on physical_ids, between `start_experts` and `stop_experts`, which time it
        balancer.end_layer(layer)            # This starts the next layer's prefetch.
    balancer.end_batch()                     # A background thread records the load, and updates the tables.

A server calls the last through `Steps`, which also decides whether the next step is balanced at all.
"""

from dataclasses import dataclass
from functools import partial

import torch

from ultraep_kernels.remap.pairs import check_ids
from ultraep_vllm.balancer.plan_stream import RunPlan, run_in_line
from ultraep_vllm.balancer.remapper import ExpertRemapper
from ultraep_vllm.balancer.replica_slots import Prefetch, ReplicaSlots
from ultraep_vllm.balancer.routes import Activity, Route
from ultraep_vllm.distributed.group import AllReduce


@dataclass(frozen=True)
class DistributedBatch:
    """Describes a batch of which each rank sees only its own tokens, as under an all-to-all backend."""

    num_tokens: int  # Over all ranks. Every rank must give the same number.
    all_reduce: AllReduce


class Balancer:
    """Balances the batches of one microbatch stream. Dual-batch overlap uses two of these.

    In mode `observe`, `slots` is None. The balancer then counts and plans, so that it can report what it would gain,
    but it copies nothing and returns the ids unchanged.

    A batch may skip layers, and layers may run inside a CUDA graph. The host therefore keeps no record of what the
    slots hold. The copy kernel keeps that record on the device, and copies whatever is missing.
    """

    def __init__(self, remapper: ExpertRemapper, slots: ReplicaSlots | None = None) -> None:
        self.remapper = remapper
        self.slots = slots
        self._is_prefetch_enabled = remapper.recorder.settings.prefetch
        # Indexing a tensor takes microseconds, so the views for each layer are made once.
        self._planned_sources = remapper.source.unbind()
        self._forecast_sources = [bucket.unbind() for bucket in remapper.forecasts.source]
        self._ids_buffer = remapper.source.new_empty(remapper.max_pairs if slots else 0, dtype=torch.int64)
        self._physical_ids: torch.Tensor = self._ids_buffer

    def route_for(self, layer: int, num_tokens: int) -> Route:
        """The route that `remap` would take for a batch of this many tokens over all ranks."""
        return self.remapper.forecasts.route(layer, num_tokens)

    def remap(
        self,
        layer: int,
        topk_ids: torch.Tensor,
        is_padding: torch.Tensor | None = None,
        batch: DistributedBatch | None = None,
        run_plan: RunPlan = run_in_line,
    ) -> torch.Tensor:
        """Turn the router's logical expert ids into physical ones. The result is valid until the next call.

        topk_ids: int32 or int64 [tokens, top_k]. An id of -1 means no expert.
        is_padding: bool [tokens]. Padding does not count as load.
        batch: None if every rank sees the whole batch. For a plan, all ranks must then give exactly the same ids.
        run_plan: runs the part of a plan that follows the count, and may overlap it with other work.
        """
        num_tokens = topk_ids.shape[0] if batch is None else batch.num_tokens
        route = self.remapper.choose_route(layer, num_tokens)
        if route.is_by_layout:
            return self._remap_by_layout(layer, route, topk_ids.contiguous(), is_padding, batch, run_plan)
        if route.is_switched:
            # The lookup writes nothing if the flag says to plan. Otherwise the plan is empty, and writes nothing.
            self._remap_by_table(layer, route, topk_ids, is_padding, is_distributed=batch is not None)
        if route.is_planned:
            all_reduce = None if batch is None else batch.all_reduce
            return self.remap_by_plan(layer, topk_ids.contiguous(), is_padding, all_reduce, run_plan)
        return self._remap_by_table(layer, route, topk_ids, is_padding, is_distributed=batch is not None)

    def remap_by_plan(
        self,
        layer: int,
        topk_ids: torch.Tensor,
        is_padding: torch.Tensor | None = None,
        all_reduce: AllReduce | None = None,
        run_plan: RunPlan = run_in_line,
    ) -> torch.Tensor:
        """Count, plan, copy and remap. Each step queues kernels, and none waits for the device."""
        # 1. Count each expert's tokens, over all ranks.
        self.remapper.count(layer, topk_ids, is_padding, all_reduce)
        physical_ids = topk_ids if self.slots is None else self._buffer_like(topk_ids)
        run_plan(lambda: self._plan_copy_and_reroute(layer, topk_ids, physical_ids))
        return physical_ids

    def _plan_copy_and_reroute(self, layer: int, topk_ids: torch.Tensor, physical_ids: torch.Tensor) -> None:
        # 2. Choose the replicas, and the quota of tokens that each takes. Every rank computes the same plan.
        self.remapper.plan(layer)
        if self.slots is None:
            return
        # 3. On the side stream, pull the weights of the planned replicas that were not prefetched.
        self.slots.copy_on_demand(layer, self._planned_sources[layer])
        # 4. Give each replica its quota of tokens, and the static experts the rest.
        self.remapper.reroute(layer, topk_ids, physical_ids)

    def _remap_by_layout(
        self,
        layer: int,
        route: Route,
        topk_ids: torch.Tensor,
        is_padding: torch.Tensor | None,
        batch: DistributedBatch | None,
        run_plan: RunPlan,
    ) -> torch.Tensor:
        if route.is_planned:
            self.remapper.count(layer, topk_ids, is_padding, None if batch is None else batch.all_reduce)
            run_plan(lambda: self.remapper.plan(layer))
        physical_ids = self._buffer_like(topk_ids)
        self.remapper.look_up(layer, topk_ids, is_padding, physical_ids, is_distributed=batch is not None)
        return physical_ids

    def _remap_by_table(
        self, layer: int, route: Route, topk_ids: torch.Tensor, is_padding: torch.Tensor | None, is_distributed: bool
    ) -> torch.Tensor:
        if self.slots is None:
            return topk_ids
        physical_ids = self._buffer_like(topk_ids)
        if route.is_large and self._is_prefetch_enabled:
            # The table counts on the prefetched replicas. This copies nothing unless the prefetch was skipped.
            self.slots.copy_on_demand(layer, self._forecast_sources[route.bucket][layer])
        self.remapper.look_up(layer, topk_ids.contiguous(), is_padding, physical_ids, is_distributed)
        return physical_ids

    def waterfill_corrections(self, layer: int) -> torch.Tensor:
        """What Waterfill should add to the ranks' shares of the load. Call this after `remap`."""
        return self.remapper.forecasts.waterfill_corrections(self.remapper.routes[layer], layer)

    def wait_for_slots(self) -> None:
        """Make the current stream wait for the copies. Call this as late as possible before the expert kernel."""
        if self.slots is not None:
            self.slots.wait()

    def start_experts(self, layer: int) -> None:
        """A layer that bypassed `remap` has no route. The start's self-check reports that."""
        if route := self.remapper.routes.get(layer):
            self.remapper.clock.start_experts(layer, route.is_large)

    def stop_experts(self, layer: int) -> None:
        if route := self.remapper.routes.get(layer):
            self.remapper.clock.stop_experts(layer, route.is_large)

    def end_layer(self, layer: int) -> None:
        """The expert kernel is done with the slots, so prefetch the next layer's replicas during its attention."""
        if self.slots is None:
            return
        self.slots.end_layer()
        route = self.remapper.routes[layer]
        next_layer = layer + 1
        uses_slots = route.is_large and not route.is_by_layout
        if uses_slots and self._is_prefetch_enabled and next_layer < len(self._planned_sources):
            self.slots.prefetch(self._prefetch_for(route.bucket, next_layer))

    def end_batch(self, *, ends_step: bool = False) -> bool:
        """Record the batch, and prefetch the first layer's replicas during sampling. Call this outside any graph.

        Returns whether the batch was large. `ends_step` is as in `ExpertRemapper.end_batch`.
        """
        self.wait_for_slots()
        was_large = self.remapper.end_batch(ends_step=ends_step) is not None
        is_balancing = self.remapper.forecasts.activity is Activity.BALANCE
        if was_large and is_balancing and self._is_prefetch_enabled and self.slots is not None:
            self.slots.prefetch(self._prefetch_for(self.remapper.last_large_bucket, 0))
        return was_large

    def _prefetch_for(self, bucket: int, layer: int) -> Prefetch:
        get_host_sources = partial(self.remapper.forecasts.source_on_host, bucket, layer)
        return Prefetch(layer, self._forecast_sources[bucket][layer], get_host_sources)

    def _buffer_like(self, topk_ids: torch.Tensor) -> torch.Tensor:
        """A view of the preallocated output buffer. Only the first layer of a batch has to make a new one."""
        if self._physical_ids.shape != topk_ids.shape or self._physical_ids.dtype != topk_ids.dtype:
            check_ids(topk_ids, self._ids_buffer.device)
            num_pairs = topk_ids.numel()
            if num_pairs > len(self._ids_buffer):
                raise ValueError(f"a batch of {num_pairs:,} pairs is past the {len(self._ids_buffer):,} set at start")
            self._physical_ids = self._ids_buffer.view(topk_ids.dtype)[:num_pairs].view(topk_ids.shape)
        return self._physical_ids
