"""Find every tensor that a layer's kernel may read, and say which of them make up an expert.

We know them by name, never by shape alone. A tensor that is not copied into a slot with its expert must be the same
for every expert of every rank, or the start stops.
"""

import hashlib
import re
from collections.abc import Iterator

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ultraep_vllm.executor.seams import SEAMS
from ultraep_vllm.runtime.errors import BalancerError
from ultraep_vllm.runtime.group import Group

_PER_EXPERT = re.compile(
    r"w13_.*|w2_.*|(a13|a2)_g?scale|g[12]_alphas|g1_scale_c|gemm1_(alpha|beta|clamp_limit)|fc2_input_scale"
    r"|[wa][12]\.(scale|alpha_or_gscale|zp|bias)"
)
_NOT_OF_EXPERTS = re.compile(r"e_score_correction_bias|hash_indices_table|expert_map|expert_mask|workspace")
_OTHER_KERNEL = "choose --moe-backend triton or marlin, or --moe-balancer observe"
# For MXFP4, `triton` is no way out: it is the kernel whose scales have no rows.
_OTHER_MXFP4_KERNEL = "choose --moe-backend marlin or humming, or --moe-balancer observe"


def expert_tensors(layer: RoutedExperts, group: Group) -> list[torch.Tensor]:
    """The tensors that a replica needs, as vLLM left them after loading. Every rank calls this."""
    travelling, staying = [], {}
    with group.together():
        for name, tensor in _tensors(layer):
            has_rows = tensor.shape[:1] == (layer.local_num_experts,) and tensor.stride(0) > 0
            if has_rows and _PER_EXPERT.fullmatch(name):
                travelling.append(tensor)
            elif has_rows and len({_digest(row) for row in tensor}) > 1:
                raise BalancerError(
                    f"{layer.layer_name} holds a per-expert tensor {name!r} that the balancer does not know, so a "
                    f"replica might lack it: {_OTHER_KERNEL}"
                )
            else:
                staying[name] = _digest(tensor)
        for weights in (getattr(layer, name, None) for name in ("w13_weight", "w2_weight")):
            if not any(tensor is weights for tensor in travelling):
                raise _opaque(layer, "weights")
    for theirs in group.gather(staying):
        for name in sorted(name for name, _ in staying.items() ^ theirs.items()):
            raise BalancerError(
                f"{layer.layer_name} holds a tensor {name!r} that differs between ranks but has no row for each "
                f"expert, so a replica would compute something else: {_OTHER_KERNEL}"
            )
    return travelling


def _tensors(layer: RoutedExperts) -> Iterator[tuple[str, torch.Tensor]]:
    method = layer.quant_method
    if SEAMS.optional("localized_shards", on=layer):
        raise _opaque(layer, "weights")
    held = [*layer.named_parameters(remove_duplicate=False), *layer.named_buffers(remove_duplicate=False)]
    held += [*vars(layer).items(), *vars(method).items()]
    configs = [method.moe_quant_config]
    if method.moe_kernel is not None:
        held += vars(method.moe_kernel.fused_experts).items()
        configs.append(method.moe_kernel.fused_experts.quant_config)
    for config in filter(None, configs):
        for operand in ("_w1", "_w2", "_a1", "_a2"):
            description = vars(SEAMS.get(f"FusedMoEQuantConfig.{operand}", on=config))
            if not isinstance(description["scale"], torch.Tensor | None):
                raise _opaque(layer, "scales", _OTHER_MXFP4_KERNEL)
            held += [(f"{operand}.{part}", value) for part, value in description.items()]
    for name, value in held:
        name = name.removeprefix("_experts_").lstrip("_")
        if isinstance(value, torch.Tensor) and SEAMS.get("_is_live")(value) and not _NOT_OF_EXPERTS.fullmatch(name):
            yield name, value


def _digest(tensor: torch.Tensor) -> bytes:
    flat = tensor.detach().flatten().cpu().clone(memory_format=torch.contiguous_format)
    return hashlib.sha256(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data).digest()


def _opaque(layer: RoutedExperts, what: str, fix: str = _OTHER_KERNEL) -> BalancerError:
    return BalancerError(f"{layer.layer_name} keeps its {what} in a form that has no row for each expert: {fix}")
