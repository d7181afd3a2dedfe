"""Our subclass of vLLM's `RoutedExperts`, which most MoE models use. vLLM's own kernels still do the arithmetic.

This is all for a kernel that takes ids. any_kernel.py adds the kernels that route by themselves.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ultraep_vllm.balancer.balancer import Balancer
from ultraep_vllm.common.errors import BalancerError
from ultraep_vllm.plugin.layers.balanced_layer import BalancedLayer, Timer
from ultraep_vllm.plugin.layers.kernel_choice import kernel_class_of, refusal
from ultraep_vllm.plugin.layers.waterfill import Waterfill
from ultraep_vllm.plugin.patch_points import PATCH_POINTS


class SlotSwitch(Protocol):
    """Hides a layer's slots from vLLM while the layer loads. See `WeightProcessingHook` in loading/."""

    is_awaiting_weights: bool

    def hide_slots(self) -> None: ...

    def show_slots(self) -> None: ...


class BalancedRoutedExperts(BalancedLayer, RoutedExperts):
    """vLLM's `RoutedExperts`, with its expert ids passed through the balancer."""

    slot_switch: SlotSwitch | None = None  # It stays None in a layer without slots.
    is_in_load_weights = False  # It is true while the model's `load_weights` runs on a model that is serving.
    waterfill: Waterfill | None = None
    _hooked_kernel_parts: Sequence[object] = ()

    # Building.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.registry.register(self)

    @property
    def kernel_name(self) -> str:
        kernel_class = kernel_class_of(self.quant_method)
        return type(self.quant_method).__name__ if kernel_class is None else kernel_class.__name__

    @property
    def remaps_after_gather(self) -> bool:
        return self.moe_config.moe_parallel_config.use_ag_rs_all2all_kernels and self._kernel_takes_ids

    @property
    def remaps_own_tokens(self) -> bool:
        return self.moe_config.moe_parallel_config.use_all2all_kernels and not self.remaps_after_gather

    @property
    def _kernel_takes_ids(self) -> bool:
        return not self.quant_method.is_monolithic

    def _kernel_for_ids(self) -> FusedMoEKernel | None:
        return self.quant_method.moe_kernel if self._kernel_takes_ids else None

    def bind(self, balancers: Sequence[Balancer], layer_index: int) -> None:
        if self.quant_method.moe_kernel is None and self._kernel_takes_ids:
            raise refusal(self.kernel_name, "does not let the ids be changed", self.moe_config)
        super().bind(balancers, layer_index)
        self.hook_kernel()

    def hook_kernel(self) -> None:
        """Hook the modular kernel's dispatch and compute. Call this again after a reload, which may replace them."""
        kernel = self._kernel_for_ids()
        if kernel is None or kernel.fused_experts in self._hooked_kernel_parts:
            return
        all2all = kernel.prepare_finalize
        experts = kernel.fused_experts
        if self._remaps_after_gather and all2all not in self._hooked_kernel_parts:
            PATCH_POINTS.wrap("FusedMoEPrepareAndFinalizeModular.prepare", self._gather_and_remap, on=all2all)
        apply = self._wait_and_apply
        if hasattr(experts, "before_row"):
            # cpu_platform/experts.py runs one expert at a time, so the slots can fill while the static experts run.
            experts.before_row = self._wait_if_slot
            apply = self._time_and_apply
        PATCH_POINTS.wrap("FusedMoEExpertsModular.apply", apply, on=experts)
        self._hooked_kernel_parts = (all2all, experts)

    # A batch.

    @override
    def forward_modular(
        self, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        topk_weights, topk_ids = self._begin_layer(topk_weights, topk_ids)
        if self.waterfill:
            balancer, layer = (self._balancer, self._layer_index) if self._balancers else (None, 0)
            topk_weights, topk_ids = self.waterfill.add_shared_expert(x, topk_weights, topk_ids, balancer, layer)
        # Inside this call, vLLM's kernel runs `_gather_and_remap` on the all-gather backend, and then
        # `_wait_and_apply`. The CPU platform's kernel calls `_wait_if_slot` in its place.
        output = self._run_kernel(x, topk_weights, topk_ids, *args, **kwargs)
        self._end_layer()
        return output

    def _run_kernel(
        self, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        return super().forward_modular(x, topk_weights, topk_ids, *args, **kwargs)

    def _gather_and_remap(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """After an all-gather every rank sees the whole batch, so the ranks need not exchange their counts."""
        x, x_scale, expert_tokens_meta, topk_ids, topk_weights = prepare(*args, **kwargs)
        if self._balancers:
            topk_ids = self._remap(topk_ids)
        return x, x_scale, expert_tokens_meta, topk_ids, topk_weights

    def _wait_and_apply(self, apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._wait_for_slots()
        return self._time_and_apply(apply, *args, **kwargs)

    def _time_and_apply(self, apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._balancers:
            return apply(*args, **kwargs)
        balancer = self._balancer
        balancer.start_experts(self._layer_index)
        output = apply(*args, **kwargs)
        balancer.stop_experts(self._layer_index)
        return output

    def _wait_if_slot(self, row: int) -> None:
        if not self._balancers:
            return
        capacity = self._balancer.remapper.recorder.layout_state.capacity
        if row >= capacity.num_shared + capacity.num_static:
            # A wait for a copy says nothing of this rank's speed.
            self._balancer.stop_experts(self._layer_index)
            self._balancer.wait_for_slots()
            self._balancer.start_experts(self._layer_index)

    def run_timed(self, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, timer: Timer) -> None:
        """The whole layer runs, with its dispatch and combine, so that the kernel gets its input in its own form."""
        method = self.quant_method
        # vLLM would do this only in the first batch.
        RoutedExperts._ensure_moe_quant_config_init(self)
        kernel = self._kernel_for_ids()
        if kernel is None:
            return

        def timed_apply(apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            outputs = []
            timer(lambda: outputs.append(apply(*args, **kwargs)))
            return outputs[0]

        with PATCH_POINTS.wrapped("FusedMoEExpertsModular.apply", timed_apply, on=kernel.fused_experts):
            self.forward_modular(x, topk_weights, topk_ids.to(method.topk_indices_dtype or torch.int32))

    # Moved experts and new weights.

    @override
    def get_expert_weights(self) -> Iterable[torch.Tensor]:
        """The tensors that vLLM's EPLB moves. They never include the slots."""
        if self.static_weights:
            return self.static_weights
        num_static = None
        if self.static_to_physical is not None:
            num_static = (len(self.static_to_physical) - 1) // self.moe_config.ep_size
        return [weights[:num_static] for weights in super().get_expert_weights()]

    @property
    def _has_live_weights(self) -> bool:
        """Whether the tensors are the kernel's, with slots, and not those of a layer that is being loaded."""
        if self.slot_switch is None or self.rows_for_expert is None:
            return False
        return not self.slot_switch.is_awaiting_weights

    @property
    @override
    def expert_map(self) -> torch.Tensor | None:
        """A loader that finds no map hands over all experts, and not only those that this rank held at the start."""
        if self.is_in_load_weights and self._has_live_weights:
            return None
        return super().expert_map

    @override
    def weight_loader(  # type: ignore[override]  # vLLM's has an overload for each value of `return_success`.
        self,
        param: torch.nn.Parameter,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool | None:
        """Sparse updates and some trainers write into the live tensors, where an expert may be in any rows."""
        load: Callable[..., bool | None] = super().weight_loader
        if not self._has_live_weights:
            return load(param, loaded_weight, weight_name, shard_id, expert_id, return_success)
        assert self.rows_for_expert is not None

        num_experts = self.moe_config.num_logical_experts
        is_one_expert = expert_id is not None and (loaded_weight.ndim < 3 or shard_id.startswith("gpt_oss"))
        if is_one_expert:
            weights_by_expert = {expert_id % num_experts: loaded_weight}
        elif len(loaded_weight) == num_experts:
            weights_by_expert = dict(enumerate(loaded_weight))
        else:
            raise BalancerError(f"{weight_name} has only a rank's experts, in one tensor: use reload_weights")

        first_physical_id = self.moe_config.ep_rank * self.local_num_experts
        has_written = False
        for expert, weights in weights_by_expert.items():
            for row in self.rows_for_expert(expert):
                if load(param, weights, weight_name, shard_id, first_physical_id + row, True):
                    has_written = True
        return has_written if return_success else None

    weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]


def moe_runner_of(layer: BalancedRoutedExperts, config: VllmConfig) -> MoERunner:
    """vLLM's object around the layer, which has its router and its shared expert."""
    moe_runner: MoERunner = config.compilation_config.static_forward_context[layer.layer_name]
    return moe_runner
