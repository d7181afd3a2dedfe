"""Our subclass of vLLM's `RoutedExperts`, which most MoE models use. vLLM's own kernels still do the arithmetic."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import triton_weight
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from ultraep_vllm.balancer.balancer import Balancer
from ultraep_vllm.common.errors import BalancerError
from ultraep_vllm.common.report import KernelChoice
from ultraep_vllm.plugin.layers.balanced_layer import BalancedLayer, LayerRegistry, Timer
from ultraep_vllm.plugin.layers.batch import num_global_tokens, padding_mask
from ultraep_vllm.plugin.layers.kernel_choice import ChosenKernel, kernel_class_of, refusal
from ultraep_vllm.plugin.layers.kernel_probe import LayerArguments
from ultraep_vllm.plugin.layers.self_routing import SelfRouting, make_form_with_ids
from ultraep_vllm.plugin.layers.waterfill import Waterfill
from ultraep_vllm.plugin.patch_points import PATCH_POINTS

logger = init_logger("vllm.ultraep")


class SlotSwitch(Protocol):
    """Hides a layer's slots from vLLM while the layer loads. See `WeightProcessingHook` in loading/."""

    is_awaiting_weights: bool

    def hide_slots(self) -> None: ...

    def show_slots(self) -> None: ...


class BalancedRoutedExperts(BalancedLayer, RoutedExperts):
    """vLLM's `RoutedExperts`, with its expert ids passed through the balancer.

    The class name must contain "RoutedExperts", by which compressed-tensors finds the layers to quantize.
    """

    slot_switch: SlotSwitch | None = None  # It stays None in a layer without slots.
    is_in_load_weights = False  # It is true while the model's `load_weights` runs on a model that is serving.
    waterfill: Waterfill | None = None
    _hooked_kernel_parts: Sequence[object] = ()
    _chosen: ChosenKernel | None = None
    # These two are set if the layer keeps a monolithic kernel, and if that has a form that takes ids.
    _self_routing: SelfRouting | None = None
    _form_with_ids: FusedMoEKernel | None = None

    # Building.

    def __init__(
        self,
        layer_name: str,
        params_dtype: torch.dtype,
        moe_config: FusedMoEConfig,
        quant_config: QuantizationConfig | None,
        **keywords: Any,
    ) -> None:
        object.__setattr__(
            self, "_arguments", LayerArguments(layer_name, params_dtype, moe_config, quant_config, keywords)
        )
        # Under --enable-eplb, vLLM would refuse some quantizations and kernels that its own router cannot serve.
        parallel = moe_config.moe_parallel_config
        has_eplb_flag = parallel.enable_eplb
        parallel.enable_eplb = has_eplb_flag and self.registry.kernel_chooser is None
        super().__init__(layer_name, params_dtype, moe_config, quant_config, **keywords)
        parallel.enable_eplb = has_eplb_flag
        self.registry.register(self)

    @override
    def _get_quant_method(
        self, prefix: str, quant_config: QuantizationConfig | None, moe_config: FusedMoEConfig
    ) -> FusedMoEMethodBase:
        def choose_stock(layer: RoutedExperts) -> FusedMoEMethodBase:
            return RoutedExperts._get_quant_method(layer, prefix, quant_config, layer.moe_config)

        arguments = vars(self).pop("_arguments")
        if chooser := self.registry.kernel_chooser:
            self._chosen = chooser.choose(self, arguments, choose_stock)
            return self._chosen.method
        return super()._get_quant_method(prefix, quant_config, moe_config)

    @property
    def kernel_choice(self) -> KernelChoice:
        return (self._chosen and self._chosen.choice) or super().kernel_choice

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
        """A monolithic kernel takes the router's logits, and chooses the experts itself."""
        return not self.quant_method.is_monolithic or bool(self._chosen and self._chosen.form_with_ids)

    def bind(self, balancers: Sequence[Balancer], layer_index: int) -> None:
        is_observing = balancers[0].slots is None
        is_monolithic = self.quant_method.is_monolithic
        if is_observing and is_monolithic:
            super().bind(balancers, layer_index)
            logger.warning_once(
                "UltraEP: %s routes by itself, so to observe it the router also runs apart in large batches.",
                self.kernel_name,
            )
            return
        if self.quant_method.moe_kernel is None:
            raise refusal(self.kernel_name, "does not let the ids be changed", self.moe_config)
        super().bind(balancers, layer_index)
        if is_monolithic:
            self._self_routing = SelfRouting(self, layer_index, balancers[0].remapper)
        self.hook_kernel()

    def hook_kernel(self) -> None:
        """Hook the kernel's dispatch and compute. Call this again after a reload, which may replace them."""
        vllms_kernel = self.quant_method.moe_kernel
        assert vllms_kernel is not None
        if vllms_kernel.fused_experts in self._hooked_kernel_parts:
            return
        kernel = self._kernel_for_ids()
        if self._self_routing:
            self._self_routing.use(vllms_kernel.fused_experts)
            PATCH_POINTS.wrap("FusedMoEExpertsMonolithic.apply", self._route_by_layout, on=vllms_kernel.fused_experts)
        if kernel is not None:
            self._hook_modular_kernel(kernel)
        self._hooked_kernel_parts = (vllms_kernel.fused_experts, kernel and kernel.prepare_finalize)

    def _hook_modular_kernel(self, kernel: FusedMoEKernel) -> None:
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

    def _kernel_for_ids(self) -> FusedMoEKernel | None:
        """The modular kernel on the current weights, if there is one."""
        kernel = self.quant_method.moe_kernel
        if kernel is None or not kernel.is_monolithic:
            return kernel
        form = self._chosen and self._chosen.form_with_ids
        if form and kernel.fused_experts not in self._hooked_kernel_parts:
            self._form_with_ids = make_form_with_ids(kernel.fused_experts, form)
        return self._form_with_ids

    # A batch. vLLM calls one of the three `forward_` methods, as its kernel requires.

    @override
    def forward_modular(
        self, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        topk_weights, topk_ids = self._begin_layer(topk_weights, topk_ids)
        # Inside this call, vLLM's kernel runs `_gather_and_remap` on the all-gather backend, and then
        # `_wait_and_apply`. The CPU platform's kernel calls `_wait_if_slot` in its place.
        if self.waterfill:
            topk_weights, topk_ids = self.waterfill.add_shared_expert(x, topk_weights, topk_ids, self._balancers)
        if self._form_with_ids:
            output = self._apply_form_with_ids(self._form_with_ids, x, topk_weights, topk_ids)
        else:
            output = super().forward_modular(x, topk_weights, topk_ids, *args, **kwargs)
        self._end_layer()
        return output

    @override
    def forward_monolithic_routed(self, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor) -> Any:
        if self._form_with_ids:
            return self.forward_modular(x, topk_weights, topk_ids)
        topk_weights, topk_ids = self._begin_layer(topk_weights, topk_ids)
        output = super().forward_monolithic_routed(x, topk_weights, topk_ids)
        self._end_layer()
        return output

    @override
    def forward_monolithic(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor | None = None,
        input_ids: torch.Tensor | None = None,
        x_scale: torch.Tensor | None = None,
    ) -> Any:
        """Inside vLLM's call, a balanced layer's kernel runs `_route_by_layout`."""
        if self._balancers:
            num_tokens = num_global_tokens(x, self.moe_config)
            route = self._balancer.route_for(self._layer_index, num_tokens)
            needs_ids = route.is_planned or (route.is_large and not route.is_by_layout)
            if self._form_with_ids and (needs_ids or SelfRouting.runs_both_forms):
                if SelfRouting.runs_both_forms:
                    with self.unbound():
                        super().forward_monolithic(x, router_logits, input_ids, x_scale)
                return self.forward_modular(x, *self._run_router(x, router_logits, input_ids))
            if self._self_routing:
                self._begin_self_routed_layer(num_tokens)
            elif route.is_planned:
                self._begin_layer(*self._run_router(x, router_logits, input_ids))
            else:
                # Of a batch that is not planned, an observer reads only the size.
                unread = x.new_empty((len(x), self.top_k), dtype=torch.int32)
                self._begin_layer(unread, unread)
        output = super().forward_monolithic(x, router_logits, input_ids, x_scale)
        self._end_layer()
        return output

    def _run_router(
        self, x: torch.Tensor, router_logits: torch.Tensor | None, input_ids: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        router = get_forward_context().no_compile_layers[self.layer_name].router
        topk_weights, topk_ids = router.select_experts(x, router_logits, torch.int32, input_ids=input_ids)
        return topk_weights, topk_ids

    def _begin_self_routed_layer(self, num_tokens: int) -> None:
        if self.listener:
            self.listener.on_layer_begin(num_tokens)
        remapper = self._balancer.remapper
        # A server that is switched to `observe` would like a plan, but there are no ids to make one from.
        remapper.routes[self._layer_index] = remapper.choose_route(self._layer_index, num_tokens)._replace(
            is_planned=False
        )

    def _route_by_layout(self, apply_with_slots: Callable[..., Any], **arguments: Any) -> Any:
        assert self._self_routing is not None
        output, static_ids = self._time_and_apply(self._self_routing.apply, **arguments)
        if self._balancers:
            # An all-gather does not carry the padding's mask.
            is_gathered = self.moe_config.moe_parallel_config.use_all2all_kernels
            is_padding = None if is_gathered else padding_mask(static_ids, self.moe_config)
            self._self_routing.count(static_ids, is_padding, self._balancer.remapper.routes[self._layer_index].is_large)
        return output

    def _apply_form_with_ids(
        self, kernel: FusedMoEKernel, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor
    ) -> Any:
        return kernel.apply(
            hidden_states=x,
            w1=triton_weight(self, "w13_weight"),
            w2=triton_weight(self, "w2_weight"),
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=self.activation,
            global_num_experts=self.global_num_experts,
            expert_map=self.expert_map,
            apply_router_weight_on_input=self.apply_router_weight_on_input,
        )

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


def install_routed_experts(config: VllmConfig, registry: LayerRegistry) -> None:
    """Make vLLM build our subclass wherever a model asks for `RoutedExperts`."""
    PATCH_POINTS.check_overrides(BalancedRoutedExperts, RoutedExperts)
    # vLLM looks an override up by the exact name of the class, so each of its own subclasses needs one too.
    overrides: dict[str, type] = {RoutedExperts.__name__: BalancedRoutedExperts}
    for subclass in _subclasses_for(config):
        overrides[subclass.__name__] = type(f"Balanced{subclass.__name__}", (BalancedRoutedExperts, subclass), {})
    for name, ours in overrides.items():
        if name in op_registry_oot:
            other_plugin = op_registry_oot[name].__module__
            raise BalancerError(f"{other_plugin} also replaces vLLM's experts: leave that plugin out with VLLM_PLUGINS")
        PluggableLayer.register_oot(ours, name=name)
    BalancedLayer.registry = registry


def _subclasses_for(config: VllmConfig) -> list[type]:
    """The subclasses of `RoutedExperts` that this model may use. They change only how the weights load."""
    subclasses: list[type] = []
    if config.model_config.hf_text_config.model_type == "gpt_oss":
        from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

        subclasses.append(GptOssRoutedExperts)
    if config.model_config.using_transformers_backend():
        from vllm.model_executor.models.transformers.moe import TransformersRoutedExperts

        subclasses.append(TransformersRoutedExperts)
    return subclasses
