"""Read a replay's trace, its model and its history."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ultraep_vllm.common.arrays import FloatArray, Int32Array, Int64Array
from ultraep_vllm.core.hardware import ModelShape
from ultraep_vllm.core.history import NUM_KEPT_BATCHES, LoadSummary
from ultraep_vllm.core.model_config import find_model
from ultraep_vllm.replay.options import TraceOptions
from ultraep_vllm.traces import Trace, TraceError, read_trace

# With any usual top-k, the pairs of this many tokens still fit the planner's 32-bit counts.
MAX_TOKENS = 2**24


def read_trace_and_model(options: TraceOptions) -> tuple[Trace, ModelShape | None]:
    assert options.path is not None
    model = find_model(options.model) if options.model else None
    trace = read_trace(options.path, options.axes, options.num_experts, model)
    if model is None:
        return trace, None
    recorded_top_k = trace.recording.top_k
    if recorded_top_k is not None and recorded_top_k != model.top_k:
        raise ValueError(f"the trace is of top-{recorded_top_k} routing, but {options.model} has top-{model.top_k}")
    if model.num_moe_layers != len(trace.layers):
        trace.warnings.append(
            f"{options.model} has {model.num_moe_layers} MoE layers, but the trace has {len(trace.layers)}."
        )
    return trace, model


def known_top_k(trace: Trace, model: ModelShape | None) -> int | None:
    """The model's top-k, or else the trace's. Few other programs' traces have one."""
    return trace.recording.top_k if model is None else model.top_k


def scaled_chunks(trace: Trace, num_tokens: int | None, top_k: int | None) -> Iterator[Int32Array]:
    """The trace's loads in chunks [steps, layers, experts], with each step scaled to `num_tokens` if that is given."""
    if num_tokens is None:
        yield from trace.chunks()
        return
    top_k = check_num_tokens(num_tokens, trace.num_experts, top_k)
    for loads in trace.chunks():
        shares = loads / np.maximum(loads.sum(2, keepdims=True), 1)
        yield np.rint(shares * num_tokens * top_k).astype(np.int32)


def check_num_tokens(num_tokens: int, num_experts: int, top_k: int | None) -> int:
    """Check the value of `--tokens`, and return the top-k that it needs."""
    if top_k is None or not num_experts <= num_tokens <= MAX_TOKENS:
        raise ValueError(f"--tokens must be from {num_experts} to {MAX_TOKENS:,}, and needs --model for the top-k")
    return top_k


class EarlierLoad(NamedTuple):
    """What every policy has seen before a replay's first step. EPLB uses only the totals, as it does in vLLM."""

    totals: FloatArray  # [layers, experts]
    kept_batches: tuple[Int64Array, ...] = ()  # As in `LoadSummary`.

    @classmethod
    def of(cls, chunks: Iterable[Int32Array], num_steps: int) -> Self:
        stride = -(-num_steps // NUM_KEPT_BATCHES)
        totals = np.zeros(())
        kept_batches = []
        for step, load in enumerate(itertools.chain.from_iterable(chunks)):
            totals = totals + load
            if step % stride == 0:
                kept_batches.append(load.astype(np.int64, order="C"))
        return cls(totals, tuple(kept_batches))


def read_history(path: Path, axes: str | None, trace: Trace, model: ModelShape | None) -> EarlierLoad:
    """Read `--history`, which is an earlier trace of the same model."""
    history = _read_with_any_axes(path, axes, trace.num_experts, model)
    trace.warnings += [f"In the history: {warning}" for warning in history.warnings]
    if len(history.layers) != len(trace.layers) or history.num_experts != trace.num_experts:
        raise ValueError(
            f"the history has {len(history.layers)} MoE layers of {history.num_experts} experts, but the trace has "
            f"{len(trace.layers)} of {trace.num_experts}: give a history of the same model"
        )
    return EarlierLoad.of(history.chunks(), history.num_steps)


def summarize_history(earlier: EarlierLoad, chunks: Iterable[Int32Array]) -> LoadSummary:
    """The history's shares, at the size of a typical batch in `chunks`.

    The history's own batch size is no guide, because a history may be the totals of a whole run.
    """
    pairs_by_step = np.concatenate([loads.sum(2, np.float64).max(1) for loads in chunks])
    # The typical batch is the one that the average token-expert pair is in.
    typical_pairs = np.average(pairs_by_step, weights=pairs_by_step)
    pairs_by_layer = earlier.totals.sum(1, keepdims=True)
    num_batches = float(pairs_by_layer.max() / typical_pairs)
    typical_load = earlier.totals * typical_pairs / np.maximum(pairs_by_layer, 1)
    return LoadSummary(typical_load, num_batches, earlier.kept_batches)


def _read_with_any_axes(path: Path, axes: str | None, num_experts: int, model: ModelShape | None) -> Trace:
    try:
        return read_trace(path, axes, num_experts, model)
    except TraceError:
        # `--axes` describes the trace. A history may be in another format, and totals often lack the axis of steps.
        # A file that opens only without `num_experts` is another model's, and the caller then says so.
        for other_axes, other_num_experts in itertools.product((axes, None, "layers,experts"), (num_experts, None)):
            with suppress(TraceError):
                return read_trace(path, other_axes, other_num_experts, model)
        raise
