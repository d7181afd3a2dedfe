"""Find the format of a model's routed experts in its quantization config, which may give other layers other formats."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from ultraep_vllm.core.config_keys import Config, get_size
from ultraep_vllm.core.hardware import BF16_BYTES, MXFP4_BYTES, NVFP4_SPEED


class WeightFormat(NamedTuple):
    """See the fields of the same names in `ModelShape`."""

    weight_type: str
    bytes_per_weight: float
    speed: int


_NAME_TO_FORMAT = {
    "bf16": WeightFormat("bf16", BF16_BYTES, speed=1),
    "fp8": WeightFormat("fp8", 1, speed=2),
    "fbgemm_fp8": WeightFormat("fp8", 1, speed=2),
    "fp8_per_channel_per_token": WeightFormat("fp8", 1, speed=2),
    "fp8_pb_wo": WeightFormat("fp8_block", 1, speed=2),
    "mxfp8": WeightFormat("mxfp8", 1 + 1 / 32, speed=2),
    "mxfp4": WeightFormat("mxfp4", MXFP4_BYTES, speed=1),
    "nvfp4": WeightFormat("nvfp4", 4.5 / 8, speed=NVFP4_SPEED),
    "w4a16_nvfp4": WeightFormat("nvfp4", 4.5 / 8, speed=1),
}
_WEIGHT_ONLY_METHODS = ("awq", "gptq", "auto-round", "moe_wna16")
_ROUTED_EXPERTS = re.compile(r"(?<!shared_)experts|\.moe(\.\w+_proj)?$")
# These are the names of a routed expert's matrices in checkpoints.
_BLOCK_NAMES = ("mlp", "block_sparse_moe", "feed_forward", "ffn", "mixer", "moe")
_MATRIX_NAMES = ("", ".0.gate_proj", ".0.down_proj", ".0.w1")


def expert_format(config: Config, quantization: Config, moe_layers: Sequence[int]) -> WeightFormat:
    formats = _formats(config, quantization, moe_layers) or {_NAME_TO_FORMAT["bf16"]}
    if len(formats) > 1:
        raise ValueError(f"its experts have several formats, {sorted(found.weight_type for found in formats)}")
    return formats.pop()


def _formats(config: Config, quantization: Config, moe_layers: Sequence[int]) -> set[WeightFormat]:
    """The quantized formats that any experts have. A setting for the experts overrides one for the whole model."""
    if quantization.get("moe_quant_algo"):
        return {_named_format(quantization["moe_quant_algo"], quantization)}
    layer_to_scheme = quantization.get("quantized_layers") or {}
    names = {scheme["quant_algo"] for layer, scheme in layer_to_scheme.items() if _names_experts(layer, moe_layers)}
    if names:
        return {_named_format(name, {}) for name in names}
    if (config | quantization).get("expert_dtype") == "fp4":
        return {_NAME_TO_FORMAT["mxfp4"]}

    # Many checkpoints leave out their first or last layers, so the middle one speaks for the model.
    middle_layer = [moe_layers[len(moe_layers) // 2]]
    ignored = [name for key in ("ignore", "exclude_modules", "ignored_layers") for name in quantization.get(key) or ()]
    is_ignored = any(_ROUTED_EXPERTS.search(name) and _names_experts(name, middle_layer) for name in ignored)
    if is_ignored or layer_to_scheme or not quantization:
        return set()
    method = quantization.get("quant_algo") or quantization.get("quant_method")
    if method == "compressed-tensors":
        schemes = _schemes_of_experts(list(quantization["config_groups"].values()), moe_layers)
        return {_scheme_format(scheme["weights"], scheme.get("input_activations")) for scheme in schemes}
    return {_named_format(method, quantization)}


def _named_format(method: str | None, quantization: Config) -> WeightFormat:
    name = str(method).lower()
    if name in _WEIGHT_ONLY_METHODS:
        weights = {"num_bits": get_size(quantization, "bits"), "group_size": quantization.get("group_size", 128)}
        return _scheme_format(weights, activations=None)
    if name == "fp8" and quantization.get("weight_block_size"):
        return _NAME_TO_FORMAT["fp8_pb_wo"]
    if name not in _NAME_TO_FORMAT:
        raise ValueError(f"its quantization {name!r} is not known here")
    return _NAME_TO_FORMAT[name]


def _schemes_of_experts(schemes: list[Config], moe_layers: Sequence[int]) -> list[Config]:
    """A target that says "experts" is more specific than another pattern, and that is more so than a class."""
    targets = [(target, scheme) for scheme in schemes for target in scheme.get("targets") or ["Linear"]]
    matches = [(target, scheme) for target, scheme in targets if _names_experts(target, moe_layers)]
    return (
        [scheme for target, scheme in matches if _ROUTED_EXPERTS.search(target)]
        or [scheme for _, scheme in matches]
        or [scheme for target, scheme in targets if re.fullmatch(r"[A-Z]\w*(Experts|Mo[eE]\w*)", target)]
        or [scheme for target, scheme in targets if target == "Linear"]
    )


def _names_experts(target: str, layers: Sequence[int]) -> bool:
    """Whether a module's name, or a pattern after `re:`, stands for routed experts in any of these layers."""
    if target.startswith("re:"):
        parts = itertools.product(("model", "language_model.model", "model.language_model"), layers, _BLOCK_NAMES)
        modules = [f"{root}.layers.{layer}.{block}.experts" for root, layer, block in parts]
        return any(re.match(target[3:], module + matrix) for module in modules for matrix in _MATRIX_NAMES)
    layer = re.search(r"layers\.(\d+)", target)
    return bool(_ROUTED_EXPERTS.search(target)) and "mtp" not in target and (not layer or int(layer[1]) in layers)


def _scheme_format(weights: Config, activations: Config | None) -> WeightFormat:
    num_bits = get_size(weights, "num_bits")
    group_size = max(weights.get("group_size") or 0, 0)  # It is -1 for one scale a channel.
    is_float = weights.get("type") == "float"
    if not is_float:
        weight_type = "int4" if num_bits <= 4 else "int8"
    elif num_bits == 4:
        weight_type = "nvfp4" if group_size == 16 else "mxfp4"
    elif group_size == 32:
        weight_type = "mxfp8"
    else:
        weight_type = "fp8_block" if weights.get("strategy") == "block" else "fp8"
    bytes_per_scale = 1 if is_float else 2
    scale_bytes = bytes_per_scale / group_size if group_size else 0
    # The products run faster than bf16's only if the activations are quantized too.
    speed = 16 // get_size(activations, "num_bits") if activations else 1
    return WeightFormat(weight_type, num_bits / 8 + scale_bytes, speed)
