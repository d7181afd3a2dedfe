"""A batch's way from vLLM's MoE layer into the balancer, whichever of vLLM's classes holds the experts.

    forward (routed_experts.py, mega_moe.py)
        _begin_layer -> _remap -> Balancer.remap     the router's logical ids become physical ids
        vLLM's dispatch
        Balancer.wait_for_slots
        vLLM's expert kernel, and its combine
        _end_layer -> Balancer.end_layer

What the ranks must exchange for a plan depends on which tokens each of them sees:

    tensor parallelism   all see the whole batch, but must agree on its routing: `broadcast_routing`
    all-gather           all see the whole batch after the gather, so `_remap` runs only then, with no collective
    any other all-to-all each sees its own tokens, so they sum their counts: `sum_counts`

Except after an all-gather, a small batch that chooses its copies needs one more collective: `sum_marks`.
A planned layer may run its shared expert beside the plan: see shared_expert.py.
To support a new all-to-all backend, see all2all.py.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar, Protocol

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts
from vllm.v1.worker.ubatching import dbo_current_ubatch_id, dbo_enabled

from ultraep_vllm.balancer.balancer import Balancer, DistributedBatch
from ultraep_vllm.balancer.plan_stream import PlanStream, RunPlan, run_in_line
from ultraep_vllm.common.report import KernelChoice
from ultraep_vllm.plugin.layers.batch import mask_padding, num_global_tokens, padding_mask
from ultraep_vllm.plugin.layers.collectives import broadcast_routing, sum_counts
from ultraep_vllm.plugin.layers.kernel_choice import KernelChooser
from ultraep_vllm.plugin.layers.shared_expert import PostponedSharedExpert

# vLLM's names for the experts' weights, scales and biases begin with one of these.
EXPERT_WEIGHT_PREFIXES = ("w13_", "w2_")

Timer = Callable[[Callable[[], object]], None]  # It runs the function that it is given, and notes the time.


class LayerListener(Protocol):
    """Is told where each MoE layer begins and ends. Calibration times the gaps between them."""

    def on_shared_expert(self) -> None:
        """vLLM has reached a shared expert that hides plans."""

    def on_layer_begin(self, num_tokens: int) -> None: ...

    def on_layer_end(self) -> None: ...


class LayerRegistry(Protocol):
    """Is told of each layer as vLLM builds it. `LoadHooks`, in loading/load_hooks.py, is the only one."""

    @property
    def kernel_chooser(self) -> KernelChooser | None:
        """It is None in mode `observe`, and for a draft model's layers."""

    def register(self, layer: "BalancedLayer") -> None: ...


class BalancedLayer(torch.nn.Module):
    """The base of our MoE layers. One runs as vLLM's class does until `bind`. A draft model's is never bound."""

    registry: ClassVar[LayerRegistry]
    # Whether the layer's kernel includes the all-to-all, and so waits for the busiest rank.
    includes_all2all: ClassVar[bool] = False

    layer_name: str
    moe_config: FusedMoEConfig
    # All that makes up this rank's static experts, in the shared store. Each tensor is uint8 [static, bytes].
    static_weights: Sequence[torch.Tensor] = ()
    # In a layer with slots, this gives the local rows into which a logical expert's new weights must be written.
    rows_for_expert: Callable[[int], list[int]] | None = None
    # In mode `observe` under vLLM's EPLB, the router returns static ids. This maps them back: [ranks * static].
    static_to_logical: torch.Tensor | None = None
    # In a draft model's layer with idle slots, this maps the router's ids past the slots. Its last entry is -1, for -1.
    static_to_physical: torch.Tensor | None = None
    # A batch of one of these sizes counts as small unless dual-batch overlap has split it. Unsplit, it has no other
    # microbatch to hide a prefetch behind. worker/calibration.py sets the range.
    large_only_as_microbatch = range(0)
    listener: LayerListener | None = None
    _balancers: Sequence[Balancer] = ()  # One for each microbatch, while the layer is bound.

    @property
    def kernel_name(self) -> str:
        raise NotImplementedError

    @property
    def kernel_choice(self) -> KernelChoice:
        return KernelChoice(self.kernel_name, self.kernel_name, self.kernel_name)

    @property
    def remaps_after_gather(self) -> bool:
        """Whether the ids are remapped after an all-gather, when every rank sees the whole batch."""
        return False

    @property
    def remaps_own_tokens(self) -> bool:
        """Whether each rank remaps only its own tokens, which an all-to-all then dispatches."""
        raise NotImplementedError

    def bind(self, balancers: Sequence[Balancer], layer_index: int) -> None:
        """From now on, every batch goes through the balancer. `layer_index` counts this stage's MoE layers."""
        self._balancers = balancers
        self._layer_index = layer_index
        self._run_plan: RunPlan = run_in_line
        # These are looked up once, because every batch reads them.
        self._remaps_own_tokens = self.remaps_own_tokens
        self._remaps_after_gather = self.remaps_after_gather
        # Ranks that hold the same tokens must remap them alike, unless an all-to-all dispatches each rank's copy.
        changes_ids = balancers[0].slots is not None
        self._needs_same_routing = self._shares_tokens and changes_ids and not self._remaps_own_tokens

    @property
    def has_gathered_ids(self) -> bool:
        """As in `ResolvedSettings`."""
        return self.remaps_after_gather and not self._shares_tokens

    @property
    def _shares_tokens(self) -> bool:
        """Whether other ranks run the router on this rank's tokens too."""
        return get_tp_group().world_size > 1 and not self.moe_config.is_sequence_parallel

    def hide_plans_behind(self, shared_experts: SharedExperts, plan_stream: PlanStream) -> None:
        """From now on, a planned batch runs this layer's shared expert beside its plan."""
        postponed = PostponedSharedExpert(shared_experts, plan_stream, self._should_postpone_shared_expert)
        self._run_plan = postponed.run_with_plan

    def _should_postpone_shared_expert(self, hidden_states: torch.Tensor) -> bool:
        if self.listener:
            self.listener.on_shared_expert()
        num_tokens = self._tokens_for_route(num_global_tokens(hidden_states, self.moe_config))
        return self._balancer.route_for(self._layer_index, num_tokens).is_planned

    def _tokens_for_route(self, num_tokens: int) -> int:
        # All ranks split a batch into microbatches or none does, so all take the same route.
        if num_tokens in self.large_only_as_microbatch and not dbo_enabled():
            return self.large_only_as_microbatch.start - 1
        return num_tokens

    @property
    def _balancer(self) -> Balancer:
        return self._balancers[dbo_current_ubatch_id()]

    def _begin_layer(self, topk_weights: torch.Tensor, topk_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Turn the router's weights and ids, both [tokens, top_k], into those for the dispatch."""
        if not self._balancers:
            if self.static_to_physical is not None:
                topk_ids = self.static_to_physical[topk_ids].to(topk_ids.dtype)
            return topk_weights, topk_ids

        num_tokens = num_global_tokens(topk_ids, self.moe_config)
        if self.listener:
            self.listener.on_layer_begin(num_tokens)
        num_tokens = self._tokens_for_route(num_tokens)
        route = self._balancer.route_for(self._layer_index, num_tokens)

        if route.is_planned and self._needs_same_routing:
            topk_ids = topk_ids.contiguous()
            topk_weights = topk_weights.contiguous()
            broadcast_routing(topk_ids, topk_weights)
        if self._remaps_after_gather:
            # `BalancedRoutedExperts._gather_and_remap` calls `_remap` later.
            if route.is_large:
                topk_ids = mask_padding(topk_ids, self.moe_config)
            return topk_weights, topk_ids

        is_padding = padding_mask(topk_ids, self.moe_config) if route.is_large else None
        batch = DistributedBatch(num_tokens, sum_counts) if self._remaps_own_tokens else None
        return topk_weights, self._remap(topk_ids, is_padding, batch)

    def _remap(
        self, topk_ids: torch.Tensor, is_padding: torch.Tensor | None = None, batch: DistributedBatch | None = None
    ) -> torch.Tensor:
        if self.static_to_logical is None:
            return self._balancer.remap(self._layer_index, topk_ids, is_padding, batch, self._run_plan)
        # The balancer only observes here. It counts logical ids, and the kernel keeps the static ids from vLLM's EPLB.
        logical_ids = self.static_to_logical[topk_ids].masked_fill(topk_ids < 0, -1)
        self._balancer.remap(self._layer_index, logical_ids, is_padding, batch)
        return topk_ids

    def _wait_for_slots(self) -> None:
        if self._balancers:
            self._balancer.wait_for_slots()

    def _end_layer(self) -> None:
        if self._balancers:
            self._balancer.end_layer(self._layer_index)
            if self.listener:
                self.listener.on_layer_end()

    # The rest is for the timing at start.

    @contextmanager
    def unbound(self) -> Iterator[None]:
        """In this block the layer takes physical ids, and the balancer sees nothing."""
        balancers = self._balancers
        self._balancers = ()
        try:
            yield
        finally:
            self._balancers = balancers

    def run_timed(self, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, timer: Timer) -> None:
        """Run the unbound layer on physical ids, with its expert kernel inside `timer`."""
        raise NotImplementedError

    def plan_only(self, topk_ids: torch.Tensor, topk_weights: torch.Tensor, run_plan: RunPlan = run_in_line) -> None:
        """Do only what a plan adds to a batch, its collectives included."""
        if self._needs_same_routing:
            broadcast_routing(topk_ids, topk_weights)
        all_reduce = sum_counts if self._remaps_own_tokens else None
        self._balancer.remap_by_plan(self._layer_index, topk_ids, None, all_reduce, run_plan)
