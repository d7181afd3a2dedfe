"""Find a model's `config.json`, and read the model's shape and quantization from it."""

import json
import re
from dataclasses import replace
from pathlib import Path

from ultraep_vllm.core.config_keys import Config, get_size, shape_from_keys
from ultraep_vllm.core.hardware import MODELS, ModelShape
from ultraep_vllm.core.quantization import expert_format

MODEL_HELP = f"a config.json, its folder, a Hugging Face name, or one of {', '.join(MODELS)}"

_CONFIG_FILE = "config.json"
_MODELOPT_FILE = "hf_quant_config.json"  # NVIDIA's ModelOpt keeps the quantization in a file of its own.
_MAX_FILE_BYTES = 16 << 20
# No real model is past these limits, and building a damaged one could take hours.
_KEY_PATTERN_TO_LIMIT = {
    "(layers|dense_replace|layer_types|block_type|pattern)$": 512,
    "(experts|labels)$": 1 << 16,
    "(hidden|intermediate)_size$": 1 << 20,
}
_INHERITED_KEYS = ("model_type", "architectures", "quantization_config", "expert_dtype", "vocab_size")
_LANGUAGE_MODEL_KEYS = ("thinker_config", "text_config", "llm_config", "language_config")  # From the outside in.


def find_model(name: str) -> ModelShape:
    """`name` is any of those that `MODEL_HELP` lists. Raises `ValueError` if the model cannot be used."""
    if name.lower() in MODELS:
        return MODELS[name.lower()]
    path = _locate(name, _CONFIG_FILE)
    if path is None or not path.is_file():
        raise ValueError(f"found no config.json for {name}: give {MODEL_HELP}")
    config = _read_json(path)
    try:
        return replace(_read_model(name, config), config_path=str(path.absolute()))
    except (TypeError, AttributeError, LookupError, ArithmeticError, re.error) as error:
        raise ValueError(f"the config of {name} has a field that is missing or of the wrong kind ({error!r})") from None
    except ValueError as error:
        raise ValueError(
            f"cannot use {name}: {error}\nMend the config, or leave out --model and give --costs"
        ) from None


def _read_model(name: str, outer_config: Config) -> ModelShape:
    config = _language_config(outer_config)
    _check_limits(config)
    architecture = next(iter(outer_config.get("architectures") or config.get("architectures") or ()), None)
    shape = None
    if architecture or config.get("model_type"):
        from ultraep_vllm.core import meta_model  # Importing transformers takes seconds.

        architecture = architecture or meta_model.default_architecture(outer_config, config)
        shape = meta_model.shape_from_transformers(config)
    shape = shape or shape_from_keys(config)
    if min(shape.num_moe_layers, shape.expert_weights) < 1 or not 1 <= shape.top_k <= shape.num_experts:
        experts = f"{shape.num_experts} experts of {shape.expert_weights:,} weights"
        raise ValueError(f"its config gives {shape.num_moe_layers} MoE layers of {experts}, with top-{shape.top_k}")

    num_layers = shape.num_moe_layers + len(shape.dense_layers)
    moe_layers = [layer for layer in range(num_layers) if layer not in shape.dense_layers]
    weight_format = expert_format(config, _quantization(name, config), moe_layers)
    num_groups = get_size(config, "n_group", "num_expert_group", default=1)
    return replace(shape, architecture=architecture, num_groups=num_groups, **weight_format._asdict())


def _language_config(config: Config) -> Config:
    """A multimodal model nests the config of its language model, and keeps some of its keys outside."""
    for key in _LANGUAGE_MODEL_KEYS:
        if config.get(key):
            inner: Config = config[key]
            config = inner | {name: config[name] for name in _INHERITED_KEYS if name in config and not inner.get(name)}
    return config


def _check_limits(config: Config) -> None:
    for key, value in config.items():
        size = len(value) if isinstance(value, list | str) else value
        for pattern, limit in _KEY_PATTERN_TO_LIMIT.items():
            if re.search(pattern, key) and isinstance(size, int) and size > limit:
                raise ValueError(f"its {key} has the size {size:,}, which is past the limit of {limit:,}")


def _quantization(name: str, config: Config) -> Config:
    quantization: Config = config.get("quantization_config") or {}
    if quantization.get("quant_method", "modelopt").startswith("modelopt"):
        path = _locate(name, _MODELOPT_FILE)
        if path is not None and path.is_file():
            quantization = _read_json(path) | quantization
    return quantization | dict(quantization.get("quantization", {}))


def _read_json(path: Path) -> Config:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError(f"{path} is past the limit of {_MAX_FILE_BYTES >> 20} MiB: give the model's config.json")
    try:
        config: Config = json.loads(path.read_bytes(), object_hook=_decode_float)
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is cut short or is not JSON ({error})") from None
    return config


def _decode_float(fields: Config) -> Config | float:
    """JSON has no infinity, so transformers writes it as an object."""
    return float(fields["__float__"]) if "__float__" in fields else fields


def _locate(name: str, file_name: str) -> Path | None:
    path = Path(name)
    if path.is_file():
        # The user has named the config itself, whatever the file is called.
        return path if file_name == _CONFIG_FILE else path.with_name(file_name)
    if path.is_dir():
        return path / file_name
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) is not None and not name.endswith(".json")
    return _download(name, file_name) if is_hub_name else None


def _download(name: str, file_name: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file_name))
    except (OSError, errors.EntryNotFoundError) as error:
        if file_name != _CONFIG_FILE:
            return None
        reason = str(error).strip().splitlines()[0]
        raise ValueError(f"{name} is no path, and the Hub did not give it ({reason}): give {MODEL_HELP}") from None
