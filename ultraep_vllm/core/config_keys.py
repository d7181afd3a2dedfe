"""Read a model's shape from its config's keys alone, for a model that transformers cannot build."""

import re
from typing import Any

from ultraep_vllm.core.hardware import BF16_BYTES, MATRICES_PER_EXPERT, ModelShape

Config = dict[str, Any]

# Model families have different names for the same size.
NUM_EXPERTS_KEYS = ("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts")
TOP_K_KEYS = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "top_k_experts",
    "moe_topk",
    "moe_top_k",
    "moe_k",
)
EXPERT_SIZE_KEYS = ("moe_intermediate_size", "expert_ffn_hidden_size")
LATENT_SIZE_KEYS = ("routed_expert_hidden_size", "moe_latent_size")
_SHARED_SIZE_KEYS = (
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
)

# A key of such a name changes the experts, their layers or the attention's size, so it must be one that is read here.
_SHAPE_KEY = re.compile(
    r"(expert|moe|dense|share|mlp|ffn).*(size|dim|layer|step|num)|_size_mlp|lora_rank|block_type|override_pattern"
)
_READ_KEYS = {*NUM_EXPERTS_KEYS, *EXPERT_SIZE_KEYS, *LATENT_SIZE_KEYS, *_SHARED_SIZE_KEYS}
_READ_KEYS |= {"dense_intermediate_size", "q_lora_rank", "kv_lora_rank"}
_READ_KEYS |= {"mlp_layer_types", "mlp_only_layers", "moe_layer_freq", "num_dense_layers"}


def get_size(config: Config, *keys: str, default: int | None = None) -> int:
    """The value under any of `keys`, which are names for one size. Without a `default`, it must be above 0."""
    key = next((key for key in keys if config.get(key)), None)
    if key is None:
        if default is None:
            question = ". Is it a Mixture-of-Experts model?" if keys[0] in NUM_EXPERTS_KEYS else ""
            raise ValueError(f"its config has no {' or '.join(keys)}{question}")
        return default
    size = config[key]
    if isinstance(size, list) and size.count(size[0]) == len(size):
        size = size[0]  # Some configs repeat a size for each layer.
    if type(size) is not int or size < 0:
        raise ValueError(f"its {key} is {size!r:.40}, which is not one whole number")
    return size


def shape_from_keys(config: Config) -> ModelShape:
    """Take the model for a plain decoder with gated experts, and refuse a config that says otherwise."""
    num_experts = get_size(config, *NUM_EXPERTS_KEYS)
    for key, value in config.items():
        is_unread = _SHAPE_KEY.search(key) and key not in _READ_KEYS and value and value is not True
        if is_unread or value == "relu2":  # Experts with this activation have no gate.
            raise ValueError(f"transformers cannot build it, and the meaning of its {key} is not certain")

    top_k = get_size(config, *TOP_K_KEYS)
    hidden_size = get_size(config, "hidden_size")
    expert_hidden = get_size(config, *LATENT_SIZE_KEYS, default=hidden_size)
    num_layers = get_size(config, "num_hidden_layers")
    dense_layers = tuple(layer for layer in range(num_layers) if _is_dense(config, layer))
    dense_inner = get_size(config, "dense_intermediate_size", "intermediate_size") if dense_layers else 0
    # Only in a model without dense layers can `intermediate_size` be the experts'.
    expert_inner = get_size(config, *EXPERT_SIZE_KEYS, *(() if dense_inner else ("intermediate_size",)))
    num_shared = get_size(config, "n_shared_experts", "num_shared_experts", default=0)
    shared_inner = get_size(config, *_SHARED_SIZE_KEYS, default=num_shared * expert_inner)

    moe_parameters = MATRICES_PER_EXPERT * (top_k * expert_hidden * expert_inner + hidden_size * shared_inner)
    attention_parameters, kv_width = _attention_sizes(config, hidden_size)
    num_moe_layers = num_layers - len(dense_layers)
    active_parameters = (
        num_layers * attention_parameters
        + num_moe_layers * moe_parameters
        + len(dense_layers) * MATRICES_PER_EXPERT * hidden_size * dense_inner
        + hidden_size * get_size(config, "vocab_size", default=0)
    )
    has_other_attention = any(re.search("layer_(types|pattern|group)|linear|sparse_att|index_", key) for key in config)
    return ModelShape(
        num_moe_layers=num_moe_layers,
        num_experts=num_experts,
        top_k=top_k,
        hidden_size=expert_hidden,
        intermediate_size=expert_inner,
        active_parameters=active_parameters,
        dense_layers=dense_layers,
        kv_bytes_per_token=None if has_other_attention else num_layers * kv_width * BF16_BYTES,
        num_kv_heads=num_kv_heads(config),
    )


def num_kv_heads(config: Config) -> int:
    if config.get("kv_lora_rank"):
        return 1
    return get_size(config, "num_key_value_heads", "num_attention_groups", "num_attention_heads", default=1)


def _is_dense(config: Config, layer: int) -> bool:
    if config.get("mlp_layer_types"):
        return bool(config["mlp_layer_types"][layer] == "dense")
    if isinstance(config.get("moe_layer_freq"), list):
        return not config["moe_layer_freq"][layer]
    return (
        layer < get_size(config, "first_k_dense_replace", "num_dense_layers", default=0)
        or layer % get_size(config, "moe_layer_freq", default=1) != 0
        or (layer + 1) % get_size(config, "decoder_sparse_step", default=1) != 0
        or layer in (config.get("mlp_only_layers") or ())
    )


def _attention_sizes(config: Config, hidden_size: int) -> tuple[int, int]:
    """The parameters of one layer's attention, and the number of values that it caches for a token."""
    num_heads = get_size(config, "num_attention_heads", default=1)
    kv_rank = get_size(config, "kv_lora_rank", default=0)
    if kv_rank:
        nope_dim = get_size(config, "qk_nope_head_dim")
        rope_dim = get_size(config, "qk_rope_head_dim", default=0 if "qk_rope_head_dim" in config else None)
        key_dim = nope_dim + rope_dim
        value_dim = get_size(config, "v_head_dim")
        kv_width = kv_rank + rope_dim
        kv_expansion = kv_rank * num_heads * (nope_dim + value_dim)
    else:
        key_dim = get_size(config, "head_dim", default=hidden_size // num_heads)
        value_dim = get_size(config, "v_head_dim", default=key_dim)
        kv_width = num_kv_heads(config) * (key_dim + value_dim)
        kv_expansion = 0
    query_rank = get_size(config, "q_lora_rank", default=0)
    query_width = num_heads * key_dim
    query = query_rank * (hidden_size + query_width) if query_rank else hidden_size * query_width
    return query + kv_expansion + hidden_size * (kv_width + num_heads * value_dim), kv_width
