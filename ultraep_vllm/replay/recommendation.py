"""Choose the policy to recommend, and the command that runs it."""

import json
import math
import shlex
from collections.abc import Collection
from pathlib import Path

from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.hardware import CHECKPOINTS
from ultraep_vllm.core.layout import default_slots
from ultraep_vllm.replay.deployment import Deployment
from ultraep_vllm.replay.eplb_support import why_eplb_cannot_serve
from ultraep_vllm.replay.policies import POLICY_TITLES
from ultraep_vllm.replay.result import PolicyFigures, Recommendation
from ultraep_vllm.replay.simulation import MIN_SAVING

_SIMPLER_FIRST = ("tensor_parallel", "eplb", "ultraep", "placement")
# EPLB may pass over an unknown model, and our balancer serves any.
_SAFER_FIRST = ("tensor_parallel", "ultraep", "eplb", "placement")
# Besides saving `MIN_SAVING`, a policy must be this much faster than a simpler one.
_MIN_SPEEDUP_OVER_SIMPLER = 1.005


def recommend(
    policies: dict[str, PolicyFigures],
    deployment: Deployment,
    *,
    num_experts: int,
    eplb_redundant: int,
    given_model: str | None,
    recorded_model: str | None,
) -> Recommendation:
    """given_model: the value of `--model`. recorded_model: the name in the trace."""
    model = deployment.model
    eplb_refusal = None if model is None else why_eplb_cannot_serve(model)
    is_model_known = model is not None and model.architecture is not None
    if not is_model_known and recorded_model is not None:
        eplb_refusal = f"vLLM's EPLB passes over some models, so give --model to have it weighed for {recorded_model}"
    ruled_out = {"eplb"} if eplb_refusal else set()
    if deployment.settings.domain_size == 1:
        # A server refuses to balance where no rank can read another's memory.
        ruled_out |= {"ultraep", "placement"}
    order = _SIMPLER_FIRST if is_model_known else _SAFER_FIRST
    candidates = [name for name in order if name in policies and name not in ruled_out]

    speedups = {name: figures.modelled_expert_speedup for name, figures in policies.items()}
    best = "none"
    for name in candidates:
        if speedups[name] >= max(1 / (1 - MIN_SAVING), speedups[best] * _MIN_SPEEDUP_OVER_SIMPLER):
            best = name

    settled = {name: figures.modelled_prefill_speedup or speedups[name] for name, figures in policies.items()}
    text = _verdict(best, "the experts run" if model is None else "a whole prefill runs", settled, candidates)
    if eplb_refusal:
        text += f" {eplb_refusal}."
    elif best == "eplb" and not is_model_known:
        text += " EPLB passes over some models, such as gpt-oss and Granite: give --model to check yours."
    flags = _flags(best, deployment.settings, num_experts, eplb_redundant)
    command = ["vllm", "serve", _checkpoint(given_model, recorded_model), *deployment.parallel_flags(), *flags]
    return Recommendation(
        best, speedups[best] / speedups["eplb"], speedups[best], settled, shlex.join(flags), shlex.join(command), text
    )


def _verdict(best: str, subject: str, speedups: dict[str, float], candidates: Collection[str]) -> str:
    if best == "none":
        return f"Balancing will not pay: no policy takes {MIN_SAVING:.0%} off the experts' time (modelled)."
    text = f"Use {POLICY_TITLES[best]}: {subject} {speedups[best]:.3f} times as fast as with no balancing"
    rival = "ultraep" if best in ("eplb", "tensor_parallel") else "eplb"
    if rival in candidates:
        text += f", and {speedups[best] / speedups[rival]:.3f} times as fast as with {POLICY_TITLES[rival]}"
    return f"{text} (modelled)."


def _checkpoint(given_model: str | None, recorded_model: str | None) -> str:
    if given_model is None:
        return recorded_model or "MODEL"
    if given_model.lower() in CHECKPOINTS:
        return recorded_model or CHECKPOINTS[given_model.lower()]
    if not Path(given_model).is_file():
        return given_model
    return recorded_model or (str(Path(given_model).parent) if Path(given_model).name == "config.json" else "MODEL")


def _flags(policy: str, settings: ResolvedSettings, num_experts: int, eplb_redundant: int) -> list[str]:
    if policy == "tensor_parallel":
        return ["--no-enable-expert-parallel"]
    flags = ["--enable-expert-parallel"]
    if policy == "eplb":
        flags += _eplb_flags(eplb_redundant)
    elif policy != "none":
        flags += _balancer_flags(settings, num_experts, with_placement=policy == "placement")
    return flags


def _eplb_flags(num_redundant: int) -> list[str]:
    if num_redundant == 0:
        return ["--enable-eplb"]
    return ["--enable-eplb", "--eplb-config", json.dumps({"num_redundant_experts": num_redundant})]


def _balancer_flags(settings: ResolvedSettings, num_experts: int, *, with_placement: bool) -> list[str]:
    num_redundant = 0 if with_placement else settings.num_redundant
    num_static = math.ceil((num_experts + num_redundant) / settings.num_ranks)
    config: dict[str, object] = {}
    if with_placement:
        config["placement"] = "placement.json"
    if settings.num_slots != default_slots(num_static):
        config["slots"] = max(settings.num_slots, 1)  # A replay may have no slots, but a server needs one.

    flags = ["--moe-balancer", "ultraep"]
    if config:
        flags += ["--moe-balancer-config", json.dumps(config)]
    if num_redundant > 0:
        flags += _eplb_flags(num_redundant)
    return flags
