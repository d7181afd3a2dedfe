"""Measure the language model that transformers builds on the meta device, where weights take no memory.

Only transformers' own classes are built, and never a model's remote code.
"""

import importlib
import logging
from typing import Any

import torch
import transformers
from torch import nn
from transformers.activations import ACT2FN
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from ultraep_vllm.core import config_keys
from ultraep_vllm.core.config_keys import Config, get_size
from ultraep_vllm.core.hardware import BF16_BYTES, MATRICES_PER_EXPERT, ModelShape

_TYPE_TO_ARCHITECTURE = (
    modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
)
# For a missing key, transformers takes the value of one published model. These sizes are too important for that.
_REQUIRED_SIZES = (("hidden_size",), config_keys.NUM_EXPERTS_KEYS, config_keys.TOP_K_KEYS, config_keys.EXPERT_SIZE_KEYS)
_LAYER_TYPES_WITHOUT_CACHE = ("linear_attention", "mamba", "conv", "moe", "mlp")
_CACHED_PROJECTIONS = (".k_proj", ".v_proj", ".kv_a_proj_with_mqa", ".wk")  # The last makes an indexer's keys.


def default_architecture(outer_config: Config, config: Config) -> str | None:
    return _TYPE_TO_ARCHITECTURE.get(outer_config.get("model_type") or config["model_type"])


def shape_from_transformers(config: Config) -> ModelShape | None:
    """The shape of the language model, or None if transformers cannot build it with experts."""
    config_class = _find_config_class(config)
    has_period = isinstance(config.get("moe_layer_freq"), int) and config["moe_layer_freq"] > 1
    if config_class is None or has_period:  # vLLM follows such a period, and transformers does not.
        return None
    fields = _complete_fields(config, config_class)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        with torch.device("meta"):
            model = _find_model_class(config_class)(config_class(**fields))
    except Exception:  # Each family has its own checks, which raise errors of any kind.
        return None
    finally:
        transformers.logging.set_verbosity(verbosity)
    return _measure(model, get_size(config, *config_keys.LATENT_SIZE_KEYS, default=0))


def _find_config_class(config: Config) -> Any:
    """A model may have a type of its own and another model's architecture, as Kimi-K2 has DeepSeek-V3's."""
    architectures = config.get("architectures") or ()
    related_types = [name for name, architecture in _TYPE_TO_ARCHITECTURE.items() if architecture in architectures]
    known_types = [name for name in (config.get("model_type", ""), *related_types) if name in CONFIG_MAPPING]
    config_class: Any = CONFIG_MAPPING[known_types[0]] if known_types else None
    for part in ("thinker_config", "text_config"):
        config_class = getattr(config_class, "sub_configs", {}).get(part, config_class)
    return config_class if hasattr(config_class, "attribute_map") else None


def _find_model_class(config_class: Any) -> Any:
    """The class of the decoder. Raises an error for a family with no experts, some of which fetch code when built."""
    listed: Any = modeling_auto.MODEL_MAPPING.get(config_class, None)
    module_name = listed.__module__ if listed else config_class.__module__.replace(".configuration_", ".modeling_")
    classes = vars(importlib.import_module(module_name))
    if not any(name.endswith("Experts") for name in classes):
        raise LookupError(f"{module_name} has no experts")
    # The list lacks the language models of some multimodal models.
    models = [value for name, value in classes.items() if name.endswith("Model") and "PreTrained" not in name]
    return listed or next(model for model in models if getattr(model, "config_class", None) is config_class)


def _complete_fields(config: Config, config_class: Any) -> Config:
    """The arguments for the config's class."""
    # A key such as `attn_implementation` can name a kernel on the Hub, which transformers would fetch and run.
    fields = {
        config_class.attribute_map.get(key, key): value
        for key, value in config.items()
        if "implementation" not in key and key not in ("model_type", "quantization_config")
    }
    fields["pad_token_id"] = 0  # The default one may be outside the vocabulary.
    if fields.get("hidden_act", "silu") not in ACT2FN:
        fields["hidden_act"] = "silu"  # An activation has no matrices, so any other will do.
    for keys in _REQUIRED_SIZES:
        for name in {config_class.attribute_map.get(key, key) for key in keys} - fields.keys():
            if getattr(config_class, name, None):
                fields[name] = get_size(config, *dict.fromkeys((name, *keys)))
    if config.get("architectures"):
        return fields
    # This is no checkpoint's config, so the model lacks the optional parts that it does not mention.
    return {
        "num_key_value_heads": get_size(config, "num_attention_heads", default=1),
        "first_k_dense_replace": 0,
        "compress_ratios": [0] * get_size(config, "num_hidden_layers", default=0),
        "hc_mult": 1,
    } | fields


def _measure(model: Any, latent_size: int) -> ModelShape | None:
    config = model.config
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    layers = max(stacks, key=_num_weights, default=nn.ModuleList())
    # A layer may have a second set of experts, which only images use.
    experts_by_layer = [_find_experts(layer) for layer in layers]
    all_experts = [found[0] for found in experts_by_layer if found]
    if not all_experts:
        return None
    sizes = {(experts.num_experts, _num_weights(experts)) for experts in all_experts}
    top_ks: set[Any] = {module.top_k for module in layers.modules() if getattr(module, "top_k", None)}
    top_ks = top_ks or {get_size(config.to_dict(), *config_keys.TOP_K_KEYS)}
    if len(sizes) != 1 or len(top_ks) != 1:
        raise ValueError("its layers differ in their experts or their top-k")
    ((num_experts, layer_weights),) = sizes
    (top_k,) = top_ks

    experts = all_experts[0]
    width = config.hidden_size
    if hasattr(experts, "is_transposed"):
        width = experts.down_proj.shape[2 if experts.is_transposed else 1]
    # Two matrices without a gate are counted as three narrower ones.
    intermediate_size = round(layer_weights / (num_experts * MATRICES_PER_EXPERT * width))
    routed_weights = sum(map(_num_weights, _find_experts(layers)))
    other_weights = _num_weights(layers) - routed_weights + config.vocab_size * config.hidden_size
    if latent_size not in (0, width):
        # vLLM projects into narrower experts and back, in a family where transformers does not.
        other_weights += len(all_experts) * 2 * width * latent_size
        width = latent_size
    return ModelShape(
        num_moe_layers=len(all_experts),
        num_experts=num_experts,
        top_k=top_k,
        hidden_size=width,
        intermediate_size=intermediate_size,
        active_parameters=other_weights + len(all_experts) * top_k * MATRICES_PER_EXPERT * width * intermediate_size,
        dense_layers=tuple(number for number, found in enumerate(experts_by_layer) if not found),
        kv_bytes_per_token=_kv_bytes_per_token(layers, getattr(config, "layer_types", None)),
        num_kv_heads=config_keys.num_kv_heads(config.to_dict()),
    )


def _find_experts(parent: nn.Module) -> list[Any]:
    return [
        module
        for name, module in parent.named_modules()
        if name.rpartition(".")[2] == "experts" and "attention" not in name and hasattr(module, "num_experts")
    ]


def _num_weights(module: nn.Module) -> int:
    """The size of the module's matrices. Norms, biases and embedding tables take almost no arithmetic."""
    tables = {id(part.weight) for part in module.modules() if isinstance(part, nn.Embedding)}
    return sum(
        weight.numel()
        for name, weight in module.named_parameters()
        if weight.ndim > 1 and not name.endswith("bias") and id(weight) not in tables
    )


def _kv_bytes_per_token(layers: nn.ModuleList, layer_types: list[str] | None) -> int | None:
    """None if a layer's attention has neither a latent nor plain keys and values, as where it compresses them."""
    num_values = 0
    for number, layer in enumerate(layers):
        if layer_types and layer_types[number] in _LAYER_TYPES_WITHOUT_CACHE:
            continue
        linears = [(name, module) for name, module in layer.named_modules() if isinstance(module, nn.Linear)]
        if not any(name.endswith((".v_proj", ".kv_a_proj_with_mqa")) for name, _ in linears):
            return None
        num_values += sum(linear.out_features for name, linear in linears if name.endswith(_CACHED_PROJECTIONS))
    return num_values * BF16_BYTES
