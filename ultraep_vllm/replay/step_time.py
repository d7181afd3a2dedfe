"""The time of everything in a step but the routed experts: attention, the dense layers and the communication.

NVIDIA's estimator, aiconfigurator, gives it from measured kernels. It is optional, and does not know every model.
Without it there is a rough figure from assumed rates, which leaves out attention's scores in a prefill.
"""

import logging
import math
import tempfile
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ultraep_vllm.core.hardware import BF16_BYTES, CHECKPOINTS, ModelShape
from ultraep_vllm.replay.deployment import Deployment
from ultraep_vllm.replay.options import ALL_GATHER

ESTIMATOR = "aiconfigurator"
ASSUMED_RATES = "assumed rates"
# The estimator comes with these models' configs. It would fetch any other by itself.
_BUNDLED_MODELS = ("deepseek-v3", "qwen3-235b", "qwen3-30b", "gpt-oss-120b", "mixtral-8x7b")
_LAUNCH_SECONDS_PER_LAYER = 60e-6  # Assumed: a layer's small kernels, and its collectives' latency.


@dataclass(frozen=True)
class StepSizes:
    prefill_tokens: int  # Over all ranks.
    decode_tokens: int  # Likewise. Each is a request's next token.
    prompt_tokens: int  # Of one request.


@dataclass(frozen=True)
class RestOfStep:
    prefill_seconds: float
    decode_seconds: float
    source: str  # `ESTIMATOR` or `ASSUMED_RATES`.
    note: str | None = None  # It says why the estimator was not used.


def rest_of_step(model: ModelShape, model_name: str, deployment: Deployment, sizes: StepSizes) -> RestOfStep:
    try:
        return _from_estimator(model, model_name, deployment, sizes)
    except ImportError:
        reason = "install ultraep-vllm[estimator] for measured kernels"
    except Exception as error:  # The estimator has no common class for the models and sizes that it lacks.
        reason = f"{ESTIMATOR} cannot model this setup ({textwrap.shorten(repr(error), 160)})"
    note = f"Attention and communication are rough figures from assumed rates: {reason}."
    prefill_seconds = _at_assumed_rates(model, deployment, sizes.prefill_tokens, num_cached_tokens=0)
    decode_seconds = _at_assumed_rates(model, deployment, sizes.decode_tokens, sizes.prompt_tokens)
    return RestOfStep(prefill_seconds, decode_seconds, ASSUMED_RATES, note)


def _from_estimator(model: ModelShape, model_name: str, deployment: Deployment, sizes: StepSizes) -> RestOfStep:
    engine = _compile_engine(model, model_name, deployment)
    # The estimator's sizes are those of one data-parallel engine.
    engine_tokens = math.ceil(sizes.prefill_tokens / deployment.num_engines)
    num_prompts = math.ceil(engine_tokens / sizes.prompt_tokens)
    num_decodes = math.ceil(sizes.decode_tokens / deployment.num_engines)
    prefill, _ = engine.run_static_per_op(batch_size=num_prompts, isl=engine_tokens // num_prompts, osl=2)
    _, decode = engine.run_static_per_op(batch_size=num_decodes, isl=sizes.prompt_tokens, osl=2)
    # In a decode step, one operation may cover both the experts and their dispatch. A tiny prefill has them apart.
    tiny_prefill, _ = engine.run_static_per_op(batch_size=num_decodes, isl=1, osl=2)

    def seconds(operations: Iterable[Any], dispatches: Iterable[Any], num_tokens: int) -> float:
        milliseconds = sum(time for name, time, *_ in operations if not _is_experts(name) and not _is_dispatch(name))
        if deployment.all2all_backend != ALL_GATHER:
            return float(milliseconds) / 1e3 + _dispatch_seconds(model, deployment, num_tokens)
        return float(milliseconds + sum(time for name, time, *_ in dispatches if _is_dispatch(name))) / 1e3

    if not any(_is_experts(name) for name, *_ in prefill) or not any(_is_experts(name) for name, *_ in decode):
        raise ValueError("its steps have no routed experts")
    prefill_seconds = seconds(prefill, prefill, sizes.prefill_tokens)
    return RestOfStep(prefill_seconds, seconds(decode, tiny_prefill, sizes.decode_tokens), ESTIMATOR)


def _compile_engine(model: ModelShape, model_name: str, deployment: Deployment) -> Any:
    from aiconfigurator_core.sdk import EngineHandle

    # It warns of every table that it borrows from another engine, whether or not this model needs it.
    logging.getLogger("aiconfigurator_core").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as folder:
        if model.config_path is not None:
            # The estimator reads a folder, in which the files must have these names.
            config = Path(model.config_path)
            Path(folder, "config.json").write_bytes(config.read_bytes())
            for quantization in config.parent.glob("hf_quant_config.json"):
                Path(folder, quantization.name).write_bytes(quantization.read_bytes())
        elif model_name.lower() not in _BUNDLED_MODELS:
            raise ValueError("it needs the model's config.json as --model")
        return EngineHandle.compile(
            folder if model.config_path else CHECKPOINTS[model_name.lower()],
            deployment.gpu.measured_as,
            "vllm",
            tp_size=deployment.tensor_parallel_size,
            attention_dp_size=deployment.num_engines,
            moe_tp_size=1,
            moe_ep_size=deployment.settings.num_ranks,
        )


def _is_experts(operation: str) -> bool:
    return "_moe" in operation and not _is_dispatch(operation)


def _is_dispatch(operation: str) -> bool:
    return "dispatch" in operation


def _at_assumed_rates(model: ModelShape, deployment: Deployment, num_tokens: int, num_cached_tokens: int) -> float:
    gpu = deployment.gpu
    num_ranks = deployment.settings.num_ranks
    dense_weights = model.active_parameters * (1 - model.expert_share)
    dense_speed = 2 if model.weight_type.startswith("fp8") else 1  # The other formats leave attention in bf16.
    arithmetic = 2 * dense_weights * num_tokens / num_ranks / (gpu.flops * dense_speed)
    weight_reads = dense_weights * BF16_BYTES / dense_speed / deployment.tensor_parallel_size / gpu.memory_bytes
    cache_reads = num_tokens * num_cached_tokens * deployment.kv_bytes_on_a_rank / gpu.memory_bytes
    cache_reads /= deployment.num_engines
    launches = (model.num_moe_layers + len(model.dense_layers)) * _LAUNCH_SECONDS_PER_LAYER
    return max(arithmetic, weight_reads) + cache_reads + launches + _dispatch_seconds(model, deployment, num_tokens)


def _dispatch_seconds(model: ModelShape, deployment: Deployment, num_tokens: int) -> float:
    """The time to bring all layers' tokens to their experts and back, at the links' assumed rates."""
    gpu = deployment.gpu
    settings = deployment.settings
    batch_bytes = 2 * model.num_moe_layers * num_tokens * model.hidden_size * BF16_BYTES
    if deployment.tensor_parallel_size > 1:
        batch_bytes *= 2  # Attention and the experts each end in an all-reduce.
    share_from_peers = deployment.share_of_tokens_on_a_rank(model.top_k) * (1 - 1 / settings.num_ranks)
    share_from_network = 1 - 1 / settings.num_domains
    if deployment.all2all_backend != ALL_GATHER:
        share_from_network *= 1 - (1 - 1 / settings.num_domains) ** model.top_k
    # A token crosses the network once for each domain, whose ranks share that work.
    network_seconds = batch_bytes * share_from_network / settings.domain_size / gpu.network_bytes
    return max(batch_bytes * share_from_peers / gpu.link_bytes, network_seconds)
