"""The self-check of Waterfill: the shared expert's rows must compute what vLLM's own module does."""

from collections.abc import Sequence

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ultraep_kernels.support.backend import Backend
from ultraep_vllm.common.errors import BalancerError
from ultraep_vllm.distributed.expert_store import ExpertStore
from ultraep_vllm.plugin.layers.balanced_layer import BalancedLayer
from ultraep_vllm.plugin.layers.batch import made_up_batch
from ultraep_vllm.plugin.layers.routed_experts import BalancedRoutedExperts
from ultraep_vllm.plugin.layers.waterfill import Waterfill

_NUM_TOKENS = 16
_MAX_RELATIVE_ERROR = 0.1  # Two FP8 kernels differ by a few percent. A wrong activation or scale gives far more.


def start_waterfill(
    layers: Sequence[BalancedLayer], config: VllmConfig, store: ExpertStore, backend: Backend | None
) -> None:
    """Check every layer, and free the module's copy of the weights. Every rank calls this, before `bind`."""
    group = store.group
    errors = {}
    for layer in layers:
        assert isinstance(layer, BalancedRoutedExperts)
        waterfill = layer.waterfill
        assert waterfill is not None
        waterfill.bind(store.layout_state.capacity, group.rank, layer.top_k, group.device, backend)
        errors[layer.layer_name] = _relative_error(layer, waterfill, config, group.device)
        gate_parameters = set(waterfill.gate.parameters()) if waterfill.gate else set()
        for parameter in set(waterfill.module.parameters()) - gate_parameters:
            parameter.data = parameter.new_empty(0)
    with group.together():
        for layer_name, error in errors.items():
            if not error < _MAX_RELATIVE_ERROR:
                raise BalancerError(
                    f"self-check failed: the shared expert of {layer_name} computes something else in the routed "
                    "experts' kernel: drop 'waterfill'"
                )


@torch.inference_mode()
def _relative_error(
    layer: BalancedRoutedExperts, waterfill: Waterfill, config: VllmConfig, device: torch.device
) -> float:
    moe = layer.moe_config
    generator = torch.Generator(device).manual_seed(0)  # The global generator is the sampler's.
    x = torch.randn(_NUM_TOKENS, moe.hidden_dim, dtype=moe.in_dtype, device=device, generator=generator)
    # Every token goes to the first static expert alone, with no weight.
    ids = torch.full((_NUM_TOKENS, layer.top_k), -1, dtype=layer.quant_method.topk_indices_dtype, device=device)
    ids[:, 0] = 0
    RoutedExperts._ensure_moe_quant_config_init(layer)
    with made_up_batch(config, moe, _NUM_TOKENS):
        expected = waterfill.module(x).float() * waterfill.scale
        found = layer.forward_modular(x, torch.zeros_like(ids, dtype=torch.float32), ids).float()
    return float((found - expected).norm() / expected.norm().clamp(min=torch.finfo(torch.float32).tiny))
