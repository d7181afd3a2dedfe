"""The class that vLLM builds in place of `RoutedExperts`. It chooses its kernel, and can run a monolithic one.

kernel_choice.py has the choice, and self_routing.py makes a monolithic kernel follow the layout.
"""

from collections.abc import Callable, Sequence
from typing import Any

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
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from ultraep_vllm.balancer.balancer import Balancer
from ultraep_vllm.common.errors import BalancerError
from ultraep_vllm.common.report import KernelChoice
from ultraep_vllm.plugin.layers.balanced_layer import BalancedLayer, LayerRegistry
from ultraep_vllm.plugin.layers.batch import num_global_tokens, padding_mask
from ultraep_vllm.plugin.layers.kernel_choice import ChosenKernel
from ultraep_vllm.plugin.layers.kernel_probe import LayerArguments
from ultraep_vllm.plugin.layers.routed_experts import BalancedRoutedExperts
from ultraep_vllm.plugin.layers.self_routing import SelfRouting, make_form_with_ids
from ultraep_vllm.plugin.patch_points import PATCH_POINTS

logger = init_logger("vllm.ultraep")


class AnyKernelRoutedExperts(BalancedRoutedExperts):
    """The class name must contain "RoutedExperts", by which compressed-tensors finds the layers to quantize."""

    _chosen: ChosenKernel | None = None
    # These three are set if a balanced layer keeps a monolithic kernel. The last needs a form of it that takes ids.
    _self_routing: SelfRouting | None = None
    _monolithic_kernel: FusedMoEKernel | None = None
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
    @override
    def _kernel_takes_ids(self) -> bool:
        return super()._kernel_takes_ids or bool(self._chosen and self._chosen.form_with_ids)

    @override
    def _kernel_for_ids(self) -> FusedMoEKernel | None:
        kernel = self.quant_method.moe_kernel
        form = self._chosen.form_with_ids if self._chosen else None
        if kernel is None or form is None:
            return super()._kernel_for_ids()
        if kernel is not self._monolithic_kernel:
            self._form_with_ids = make_form_with_ids(kernel.fused_experts, form)
        return self._form_with_ids

    @override
    def bind(self, balancers: Sequence[Balancer], layer_index: int) -> None:
        if self.quant_method.is_monolithic and balancers[0].slots is not None:
            self._self_routing = SelfRouting(self, layer_index, balancers[0].remapper)
        elif self.quant_method.is_monolithic:
            logger.warning_once(
                "UltraEP: %s routes by itself, so to observe it the router also runs apart in large batches.",
                self.kernel_name,
            )
        super().bind(balancers, layer_index)

    @override
    def hook_kernel(self) -> None:
        super().hook_kernel()  # The form that takes ids must be made before the monolithic one is wrapped.
        kernel = self.quant_method.moe_kernel
        if self._self_routing and kernel is not None and kernel is not self._monolithic_kernel:
            self._monolithic_kernel = kernel
            self._self_routing.use(kernel.fused_experts)
            PATCH_POINTS.wrap("FusedMoEExpertsMonolithic.apply", self._route_by_layout, on=kernel.fused_experts)

    # A batch. vLLM calls one of these two `forward_` methods if the kernel is monolithic.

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
        route = remapper.choose_route(self._layer_index, num_tokens)
        remapper.routes[self._layer_index] = route._replace(is_planned=False)

    def _route_by_layout(self, apply_with_slots: Callable[..., Any], **arguments: Any) -> Any:
        assert self._self_routing is not None
        output, static_ids = self._time_and_apply(self._self_routing.apply, **arguments)
        if self._balancers:
            # An all-gather does not carry the padding's mask.
            is_gathered = self.moe_config.moe_parallel_config.use_all2all_kernels
            is_padding = None if is_gathered else padding_mask(static_ids, self.moe_config)
            self._self_routing.count(static_ids, is_padding, self._balancer.remapper.routes[self._layer_index].is_large)
        return output

    @override
    def _run_kernel(
        self, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if self._form_with_ids is None:
            return super()._run_kernel(x, topk_weights, topk_ids, *args, **kwargs)
        return self._form_with_ids.apply(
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


def install_routed_experts(config: VllmConfig, registry: LayerRegistry) -> None:
    """Make vLLM build our subclass wherever a model asks for `RoutedExperts`."""
    PATCH_POINTS.check_overrides(BalancedRoutedExperts, RoutedExperts)
    PATCH_POINTS.check_overrides(AnyKernelRoutedExperts, BalancedRoutedExperts)
    # vLLM looks an override up by the exact name of the class, so each of its own subclasses needs one too.
    overrides: dict[str, type] = {RoutedExperts.__name__: AnyKernelRoutedExperts}
    for subclass in _subclasses_for(config):
        overrides[subclass.__name__] = type(f"Balanced{subclass.__name__}", (AnyKernelRoutedExperts, subclass), {})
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
