"""The override of vLLM's routed experts. vLLM's own kernels still do the arithmetic."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from vllm.config import ModelConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.v1.worker.ubatching import dbo_current_ubatch_id

from ultraep_vllm.executor.batch import mask_padding, padding_of, tokens_of_all_ranks
from ultraep_vllm.executor.collectives import adopt_first_routing, sum_counts
from ultraep_vllm.executor.seams import SEAMS
from ultraep_vllm.runtime.balancer import Balancer, Observer, Spread
from ultraep_vllm.runtime.errors import BalancerError


class BalancedRoutedExperts(RoutedExperts):
    """Runs as vLLM's class does until `bind` gives it a balancer. A draft model's layers never get one.

    compressed-tensors finds the layers to quantize by "RoutedExperts" in their class's name.
    """

    on_created: ClassVar[Callable[["BalancedRoutedExperts"], None]]
    standing_rows: Sequence[torch.Tensor] = ()  # in the store: all that makes up this rank's experts, as bytes
    expert_of: torch.Tensor | None = None  # where vLLM's EPLB maps the ids: the expert at each position
    _banks: Sequence[Observer] = ()

    def __init__(self, layer_name: str, dtype: torch.dtype, moe_config: FusedMoEConfig, *args: Any, **kwargs: Any):
        SEAMS.set("FusedMoEConfig.require_decomposed_backend", True, on=moe_config)
        super().__init__(layer_name, dtype, moe_config, *args, **kwargs)
        BalancedRoutedExperts.on_created(self)

    def check_takes_ids(self) -> None:
        if self.quant_method.moe_kernel is None or self.quant_method.is_monolithic:
            raise BalancerError(
                f"{self.layer_name} runs on {type(self.quant_method).__name__}, which routes by itself and so cannot "
                "be balanced: choose --moe-backend triton"
            )

    def get_expert_weights(self) -> Iterable[torch.Tensor]:
        """What vLLM's EPLB moves: never the slots."""
        return self.standing_rows or super().get_expert_weights()

    def bind(self, banks: Sequence[Observer], layer: int) -> None:
        kernel, parallel = self.quant_method.moe_kernel, self.moe_config.moe_parallel_config
        assert kernel is not None
        self._banks, self._layer = banks, layer
        self._is_gathered = parallel.use_ag_rs_all2all_kernels
        self._is_spread = parallel.use_all2all_kernels and not self._is_gathered
        shares_tokens = get_tp_group().world_size > 1 and not parallel.is_sequence_parallel
        # Ranks that hold the same tokens must route them alike, unless an all-to-all sends each rank's pairs apart.
        self._must_agree = shares_tokens and not self._is_spread and isinstance(banks[0], Balancer)
        if self._is_gathered:
            SEAMS.wrap("FusedMoEPrepareAndFinalizeModular.prepare", self._route_after_gather, kernel.prepare_finalize)
        if hasattr(kernel.fused_experts, "before_row"):
            # Our CPU kernel runs one row at a time, so the slots can fill while it works on the standing rows.
            kernel.fused_experts.before_row = self._before_row
        else:
            SEAMS.wrap("FusedMoEExpertsModular.apply", self._apply_when_filled, on=kernel.fused_experts)

    @property
    def _balancer(self) -> Observer:
        return self._banks[dbo_current_ubatch_id()]

    def forward_modular(
        self, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._banks:
            return super().forward_modular(x, topk_weights, topk_ids, *args, **kwargs)
        balancer, config = self._balancer, self.moe_config
        tokens = tokens_of_all_ranks(topk_ids, config)
        _, is_large, is_planned = balancer.route_for(self._layer, tokens)
        if is_planned and self._must_agree:
            topk_ids, topk_weights = topk_ids.contiguous(), topk_weights.contiguous()
            adopt_first_routing(topk_ids, topk_weights)
        if not self._is_gathered:
            is_padding = padding_of(topk_ids, config) if is_large else None
            spread = Spread(tokens, sum_counts) if self._is_spread else None
            topk_ids = self._route(topk_ids, is_padding, spread)
        elif is_large:
            topk_ids = mask_padding(topk_ids, config)
        output = super().forward_modular(x, topk_weights, topk_ids, *args, **kwargs)
        balancer.release(self._layer)
        return output

    def plan_only(self, ids: torch.Tensor, weights: torch.Tensor) -> None:
        """What a plan adds to a batch, its collectives included, for timing."""
        if self._must_agree:
            adopt_first_routing(ids, weights)
        self._balancer.route_by_plan(self._layer, ids, None, sum_counts if self._is_spread else None)

    def _route_after_gather(self, prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """After an all-gather every rank sees the whole batch, so the ranks need exchange no counts."""
        x, scale, counts, ids, weights = prepare(*args, **kwargs)
        return x, scale, counts, self._route(ids), weights

    def _route(
        self, ids: torch.Tensor, is_padding: torch.Tensor | None = None, spread: Spread | None = None
    ) -> torch.Tensor:
        if self.expert_of is None:
            return self._balancer.route(self._layer, ids, is_padding, spread)
        self._balancer.route(self._layer, self.expert_of[ids].masked_fill(ids < 0, -1), is_padding, spread)
        return ids

    def _before_row(self, row: int) -> None:
        if row >= self._balancer.router.recorder.map.rows.standing:
            self._balancer.wait_for_slots()

    def _apply_when_filled(self, apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._balancer.wait_for_slots()
        return apply(*args, **kwargs)


def override_experts(model: ModelConfig, on_created: Callable[[BalancedRoutedExperts], None]) -> None:
    """vLLM looks an override up by exact class name. These subclasses of its own change only how weights load."""
    SEAMS.check("RoutedExperts.forward_modular", "RoutedExperts.get_expert_weights")
    subclasses: list[type] = []
    if model.hf_text_config.model_type == "gpt_oss":
        from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

        subclasses.append(GptOssRoutedExperts)
    if model.using_transformers_backend():
        from vllm.model_executor.models.transformers.moe import TransformersRoutedExperts

        subclasses.append(TransformersRoutedExperts)
    overrides: dict[str, type] = {RoutedExperts.__name__: BalancedRoutedExperts}
    overrides |= {
        each.__name__: type(f"Balanced{each.__name__}", (BalancedRoutedExperts, each), {}) for each in subclasses
    }
    for name, override in overrides.items():
        if name in op_registry_oot:
            other = op_registry_oot[name].__module__
            raise BalancerError(f"{other} also replaces vLLM's experts: leave that plugin out with VLLM_PLUGINS")
        PluggableLayer.register_oot(override, name=name)
    BalancedRoutedExperts.on_created = on_created
