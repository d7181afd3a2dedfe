"""Takes each layer's shared expert from vLLM's runner, for Waterfill, or says why that cannot be done."""

from collections.abc import Sequence

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import LinearBase

from ultraep_vllm.common.errors import BalancerError
from ultraep_vllm.plugin.layers.balanced_layer import EXPERT_WEIGHT_PREFIXES, BalancedLayer
from ultraep_vllm.plugin.layers.routed_experts import BalancedRoutedExperts, moe_runner_of
from ultraep_vllm.plugin.layers.waterfill import Waterfill

_PREFIX_TO_PROJECTION = {"w13": "gate_up_proj", "w2": "down_proj"}
_GATE_NAMES = ("expert_gate", "gate")
# A linear layer and a routed expert load these alike: plain weights, and FP8 with block scales.
_SAME_FORM = ("weight", "weight_scale_inv")


def fuse_shared_experts(layers: Sequence[BalancedLayer], config: VllmConfig) -> int:
    """Call this before the weights load. Returns the rows that the shared expert takes in each layer."""
    all_num_rows = set()
    for layer in layers:
        if not isinstance(layer, BalancedRoutedExperts):
            raise _refusal(layer, "runs its shared expert in its own kernel")
        layer.waterfill = _take_from_runner(layer, config)
        all_num_rows.add(layer.waterfill.num_rows)
    if len(all_num_rows) > 1:
        raise _refusal(layers[0], "has a shared expert of another size than other layers")
    return all_num_rows.pop()


def _take_from_runner(layer: BalancedRoutedExperts, config: VllmConfig) -> Waterfill:
    moe_runner = moe_runner_of(layer, config)
    if moe_runner.shared_experts is None:
        raise _refusal(layer, "has no shared expert that vLLM's MoE layer runs")
    has_transform = moe_runner.routed_input_transform or moe_runner.routed_output_transform
    if has_transform or layer.apply_router_weight_on_input:
        raise _refusal(layer, "gives its shared expert another input than its routed experts")
    if moe_runner.routed_scaling_factor != 1 and layer.moe_config.in_dtype == torch.float16:
        raise _refusal(layer, "scales its shared expert apart in float16")

    module = moe_runner.shared_experts._layer
    linears = {name.rpartition(".")[2]: part for name, part in module.named_modules() if isinstance(part, LinearBase)}
    gate = next((linears.pop(name) for name in _GATE_NAMES if name in linears), None)
    if set(linears) != set(_PREFIX_TO_PROJECTION.values()) or any(linear.tp_size > 1 for linear in linears.values()):
        raise _refusal(layer, "has a shared expert that is not one whole gated MLP on each rank")

    loaded = {}
    num_rows = linears["down_proj"].input_size // layer.moe_config.intermediate_size_per_partition
    for name, routed in layer.named_parameters(recurse=False):
        if not name.startswith(EXPERT_WEIGHT_PREFIXES):
            continue
        prefix, _, suffix = name.partition("_")
        shared = getattr(linears[_PREFIX_TO_PROJECTION[prefix]], suffix, None) if suffix in _SAME_FORM else None
        if (
            shared is None
            or shared.is_meta
            or shared.dtype != routed.dtype
            or shared.numel() != num_rows * routed[0].numel()
        ):
            raise _refusal(layer, "has a shared expert that is not a whole number of its bf16 or block-FP8 experts")
        # vLLM's processing replaces the module's parameters, so this keeps the tensor as it was loaded.
        loaded[name] = shared.data

    moe_runner._shared_experts = None
    moe_runner._forward_entry = moe_runner._select_forward()
    # The Transformers backend registers the gate only under the runner, where it must stay to get its weights.
    moe_runner.add_module("fused_shared_expert", module)
    return Waterfill(module, gate, 1 / moe_runner.routed_scaling_factor, loaded, num_rows)


def _refusal(layer: BalancedLayer, reason: str) -> BalancerError:
    return BalancerError(f"'waterfill' cannot be used, because {layer.layer_name} {reason}: drop that setting")
