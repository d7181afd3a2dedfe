"""The settings of the server that a replay simulates.

Each setting comes from its flag, or else from the server that recorded the trace, or else from a server's default.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec

from ultraep_kernels.planner.entry import MAX_COPY_COST, MAX_RANKS, MAX_SLOTS
from ultraep_kernels.remap.count import MAX_STATIC_EXPERTS
from ultraep_vllm.common.costs import COST_NAMES, MODELLED_WINDOW_PER_LOAD, Costs
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.cost_model import default_min_tokens, modelled_costs
from ultraep_vllm.core.hardware import GPUS, ModelShape
from ultraep_vllm.core.layout import default_slots
from ultraep_vllm.replay.inputs import known_top_k
from ultraep_vllm.replay.options import ReplayOptions, TraceOptions
from ultraep_vllm.traces import Trace

_MAX_COSTS_FILE_BYTES = 64 << 10


def replay_settings(trace: Trace, model: ModelShape | None, options: ReplayOptions) -> ResolvedSettings:
    """The whole settings. If nothing gives the top-k, each token-expert pair counts as a token."""
    settings = cluster_settings(trace, options.trace, options.num_slots, options.num_redundant)
    costs = _resolve_costs(trace, model, options)
    settings = replace(settings, costs=costs, top_k=known_top_k(trace, model) or 1)
    _check_limits(settings)

    # The server's threshold followed from its ranks and its costs, so it holds only if those are unchanged.
    recorded = trace.recording.settings
    if recorded is not None and recorded.num_ranks == settings.num_ranks and recorded.costs == costs:
        return replace(settings, min_tokens=recorded.min_tokens, route=recorded.route)
    min_tokens = default_min_tokens(costs, settings.num_ranks, trace.num_experts, settings.top_k)
    return replace(settings, min_tokens=min_tokens, route="auto")


def cluster_settings(
    trace: Trace, options: TraceOptions, num_slots: int | None = None, num_redundant: int | None = None
) -> ResolvedSettings:
    """Only the ranks, the domains, the slots, the redundant experts and `prefetch`."""
    recorded = trace.recording.settings
    num_ranks = _resolve_num_ranks(trace, options)
    prefetch = True if recorded is None else recorded.prefetch
    if recorded is not None and recorded.num_ranks != num_ranks:
        recorded = None  # The recorded sizes say nothing about a cluster of another size.

    if num_redundant is None:
        num_redundant = 0 if recorded is None else recorded.num_redundant
    else:
        _check_num_redundant(num_redundant, trace.num_experts, num_ranks)

    if num_slots is None:
        if recorded is not None and recorded.num_slots > 0:
            num_slots = recorded.num_slots
        else:
            num_slots = default_slots(math.ceil((trace.num_experts + num_redundant) / num_ranks))

    domain_size = _resolve_domain_size(trace, options, num_ranks, recorded)
    settings = ResolvedSettings(num_ranks, num_slots, domain_size, prefetch=prefetch, num_redundant=num_redundant)
    _check_limits(settings)
    return settings


def model_behind_costs(trace: Trace, model: ModelShape | None, options: ReplayOptions) -> ModelShape | None:
    """The model whose costs on a named GPU are used, if any is."""
    recording = trace.recording
    if model is None and options.trace.gpu and recording.expert_bytes:
        return ModelShape.of_one_bf16_expert(recording.expert_bytes, recording.top_k or 1)
    return model


def _resolve_num_ranks(trace: Trace, options: TraceOptions) -> int:
    if options.num_ranks is not None:
        num_ranks = options.num_ranks
    elif trace.recording.settings is not None:
        num_ranks = trace.recording.settings.num_ranks
    else:
        raise ValueError("this trace does not say how many ranks there are: give --ranks")
    if not 1 <= num_ranks <= trace.num_experts:
        raise ValueError(f"--ranks must be from 1 to the trace's {trace.num_experts} experts, got {num_ranks}")
    return num_ranks


def _resolve_domain_size(trace: Trace, options: TraceOptions, num_ranks: int, recorded: ResolvedSettings | None) -> int:
    gpu = GPUS[options.gpu_or_default]
    if options.domain_size is not None:
        domain_size = min(options.domain_size, num_ranks)
        if domain_size > gpu.max_domain_size and (options.gpu or options.model):
            trace.warnings.append(
                f"No domain of {options.gpu_or_default} has over {gpu.max_domain_size} GPUs. A rack is --gpu gb200."
            )
        return domain_size
    if options.gpu is None and recorded is not None and recorded.domain_size > 0:
        return min(recorded.domain_size, num_ranks)
    return gpu.domain_size(num_ranks)


def _resolve_costs(trace: Trace, model: ModelShape | None, options: ReplayOptions) -> Costs:
    recording = trace.recording
    shape = model_behind_costs(trace, model, options)
    if shape is not None:
        costs = modelled_costs(shape, GPUS[options.trace.gpu_or_default])
        if model is None:
            trace.notes.append("Took the experts for bf16, and guessed their shape from their size: give --model.")
    elif recording.settings is not None:
        costs = recording.settings.costs
    else:
        costs = Costs(window_per_load=MODELLED_WINDOW_PER_LOAD)
    if options.costs_path is not None:
        costs = _read_costs(options.costs_path, defaults=costs)
    if options.copy_cost is not None:
        costs = replace(costs, copy=options.copy_cost)
    return costs


def _read_costs(path: Path, defaults: Costs) -> Costs:
    with path.open("rb") as file:
        content = file.read(_MAX_COSTS_FILE_BYTES + 1)
    if len(content) > _MAX_COSTS_FILE_BYTES:
        raise ValueError(f"{path} is over {_MAX_COSTS_FILE_BYTES >> 10} KiB: --costs takes a small JSON object")
    cost_type = Annotated[float, msgspec.Meta(ge=0, le=MAX_COPY_COST)]
    fields = [(name, cost_type, msgspec.UNSET) for name in COST_NAMES]
    schema = msgspec.defstruct("Costs", fields, forbid_unknown_fields=True)
    try:
        decoded = msgspec.json.decode(content.decode("utf-8-sig", "replace"), type=schema)
    except msgspec.DecodeError as error:
        raise ValueError(
            f"cannot read the costs in {path}: {error}. Give an object with any of {', '.join(COST_NAMES)}, in pairs"
        ) from None
    given = msgspec.to_builtins(decoded)  # This leaves out the names that the file does not have.
    if "plan" in given:
        # What was measured of another plan says nothing of how much of this one is hidden.
        defaults = replace(defaults, plan_fixed=0, shared_per_load=0, shared_min_load=0)
    costs = replace(defaults, **given)
    if costs.plan_fixed > costs.plan:
        raise ValueError(f"in {path}, plan_fixed is a part of plan, so it must be at most {costs.plan:g}")
    return replace(costs, copy=math.ceil(costs.copy))


def _check_limits(settings: ResolvedSettings) -> None:
    """Refuse what the planner cannot take."""
    _check_range("the number of ranks", settings.num_ranks, 1, MAX_RANKS)
    _check_range("the number of slots", settings.num_slots, 0, MAX_SLOTS)
    _check_range("the copy cost", settings.costs.copy, 0, MAX_COPY_COST)
    if settings.domain_size < 1 or settings.num_ranks % settings.domain_size != 0:
        raise ValueError(f"the domain size must divide the {settings.num_ranks} ranks, got {settings.domain_size}")


def _check_range(name: str, value: int, minimum: int, maximum: int) -> None:
    if not minimum <= value <= maximum:
        raise ValueError(f"{name} must be from {minimum} to {maximum:,}, got {value}")


def _check_num_redundant(num_redundant: int, num_experts: int, num_ranks: int) -> None:
    # A rank with more static experts than the model has experts would hold one twice.
    max_static = min(num_experts, MAX_STATIC_EXPERTS // num_ranks)
    max_redundant = max_static * num_ranks - num_experts
    if not 0 <= num_redundant <= max_redundant:
        raise ValueError(
            f"--redundant must be from 0 to {max_redundant:,} for {num_experts} experts on {num_ranks} ranks, "
            f"got {num_redundant}"
        )
    remainder = (num_experts + num_redundant) % num_ranks
    if remainder != 0:
        raise ValueError(
            f"{num_experts} experts and {num_redundant} redundant ones do not divide over {num_ranks} ranks, "
            f"as vLLM demands: try --redundant {num_redundant + num_ranks - remainder}"
        )
