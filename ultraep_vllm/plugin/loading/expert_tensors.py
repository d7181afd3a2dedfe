"""Finds every tensor that a layer's kernel may read, and says which of them make up an expert.

We know them by name, never by shape alone. A tensor that is not copied into a slot with its expert must be the same
for every expert of every rank, or the start stops.
"""

import hashlib
import re
from typing import NamedTuple

import torch
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.utils import _is_live

from ultraep_vllm.common.errors import BalancerError
from ultraep_vllm.distributed.group import ExpertParallelGroup
from ultraep_vllm.plugin.patch_points import PATCH_POINTS

_PER_EXPERT_NAME = re.compile(
    r"w13_.*|w2_.*|(a1|a13|a2)_g?scale|g[12]_alphas|g1_scale_c|gemm1_(alpha|beta|clamp_limit)|fc2_input_scale"
    r"|[wa][12]\.(scale|alpha_or_gscale|zp|bias)"
)
_IGNORED_NAME = re.compile(r"e_score_correction_bias|hash_indices_table|expert_map|expert_mask|workspace")
_FIX = "choose --moe-backend triton or marlin, or --moe-balancer observe"


class TensorKey(NamedTuple):
    """Where a tensor was found: in the layer, its quantization method, its kernel or a config, and under what name."""

    owner: str
    name: str


def find_expert_tensors(layer: RoutedExperts, group: ExpertParallelGroup) -> list[torch.Tensor]:
    """The tensors that a replica needs, each [local experts, ...], as vLLM processed them. Every rank calls this."""
    per_expert = []
    other_digests = {}
    with group.together():
        for key, tensor in reachable_tensors(layer).items():
            name = _plain_name(key.name)
            has_expert_rows = tensor.shape[:1] == (layer.local_num_experts,) and tensor.stride(0) > 0
            if has_expert_rows and _PER_EXPERT_NAME.fullmatch(name):
                per_expert.append(tensor)
            elif has_expert_rows and len({_digest(row) for row in tensor}) > 1:
                raise BalancerError(
                    f"{layer.layer_name} holds a per-expert tensor {name!r} that the balancer does not know, so a "
                    f"replica might lack it: {_FIX}"
                )
            else:
                other_digests[name] = _digest(tensor)
        for name in ("w13_weight", "w2_weight"):
            weights = getattr(layer, name, None)
            if not any(tensor is weights for tensor in per_expert):
                raise _has_no_rows(layer, "weights")

    for peer_digests in group.gather(other_digests):
        differing = [name for name, _ in other_digests.items() ^ peer_digests.items()]
        if differing:
            raise BalancerError(
                f"{layer.layer_name} holds a tensor {min(differing)!r} that differs between ranks but has no row for "
                f"each expert, so a replica would compute something else: {_FIX}"
            )
    return per_expert


def reachable_tensors(layer: RoutedExperts) -> dict[TensorKey, torch.Tensor]:
    """Every tensor that the layer's kernel may read. One tensor may appear under several keys."""
    if PATCH_POINTS.optional("localized_shards", on=layer):
        raise _has_no_rows(layer, "weights")
    method = layer.quant_method
    parameters = dict(layer.named_parameters(remove_duplicate=False))
    buffers = dict(layer.named_buffers(remove_duplicate=False))
    attributes_by_owner = {"layer": {**parameters, **buffers, **vars(layer)}, "method": vars(method)}
    quant_configs = {"method's config": method.moe_quant_config}
    if method.moe_kernel is not None:
        attributes_by_owner["kernel"] = vars(method.moe_kernel.fused_experts)
        quant_configs["kernel's config"] = method.moe_kernel.fused_experts.quant_config
    for owner, quant_config in quant_configs.items():
        if quant_config:
            attributes_by_owner[owner] = _quantization_attributes(layer, quant_config)

    tensors = {}
    for owner, attributes in attributes_by_owner.items():
        for name, wrapped in attributes.items():
            value = _unwrapped(wrapped)
            if isinstance(value, torch.Tensor) and _is_live(value) and not _IGNORED_NAME.fullmatch(_plain_name(name)):
                tensors[TensorKey(owner, name)] = value
    return tensors


def _quantization_attributes(layer: RoutedExperts, config: FusedMoEQuantConfig) -> dict[str, object]:
    """The scales, zero points and biases of both weights and both activations, under names such as "_w1.scale"."""
    attributes = {}
    operands = {"_w1": config._w1, "_w2": config._w2, "_a1": config._a1, "_a2": config._a2}
    for operand, description in operands.items():
        if not isinstance(_unwrapped(description.scale), torch.Tensor | None):
            raise _has_no_rows(layer, "scales")
        for name, value in vars(description).items():
            attributes[f"{operand}.{name}"] = value
    return attributes


def _unwrapped(value: object) -> object:
    """OpenAI's `triton_kernels` wraps each tensor, and keeps a weight's scales in a `PrecisionConfig`."""
    if "triton_kernels" not in type(value).__module__:
        return value
    for name in ("weight_scale", "b_mx_scale", "storage", "data"):
        if (inner := getattr(value, name, None)) is not None:
            return _unwrapped(inner)
    return value


def _plain_name(name: str) -> str:
    return name.removeprefix("_experts_").lstrip("_")


def _digest(tensor: torch.Tensor) -> bytes:
    flat = tensor.detach().flatten().cpu().clone(memory_format=torch.contiguous_format)
    # A tensor of one element may keep any stride, and a view as bytes needs a stride of 1.
    raw = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
    return hashlib.sha256(raw.numpy().data).digest()


def _has_no_rows(layer: RoutedExperts, what: str) -> BalancerError:
    return BalancerError(f"{layer.layer_name} keeps its {what} in a form that has no row for each expert: {_FIX}")
