"""`ultraep replay`."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ultraep_vllm.hardware import GPUS, MODELS
from ultraep_vllm.replay import policies, table
from ultraep_vllm.replay.arguments import add_cluster_arguments, check_output, cluster_for
from ultraep_vllm.replay.figures import figures
from ultraep_vllm.report import Table
from ultraep_vllm.runtime.costs import Costs
from ultraep_vllm.runtime.expert_map import linear_homes
from ultraep_vllm.traces import Trace, read_trace

_MOST_TOKENS = 2**24
_FEW_STEPS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_cluster_arguments(parser)
    parser.add_argument("--slots", type=int, help="on each rank (default: the trace's, or as a server would choose)")
    parser.add_argument("--model", type=str.lower, choices=MODELS, help="for the modelled speed-up and slot memory")
    parser.add_argument("--gpu", type=str.lower, choices=GPUS, help="with --model (default: h100)")
    parser.add_argument("--copy-cost", type=int, help="in pairs (default: the model's on the GPU, the trace's, or 0)")
    parser.add_argument("--tokens", type=int, help="scale each step to a batch of this many tokens over all ranks")
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a report with charts")


def run(args: argparse.Namespace) -> None:
    if args.html:
        check_output(args.html, args.trace)
    model, gpu_name = MODELS.get(args.model), args.gpu or "h100"
    if args.gpu and not model:
        raise ValueError(f"--gpu needs --model: one of {', '.join(MODELS)}")
    trace = read_trace(args.trace, args.axes, args.experts or (model.experts if model else None))
    recording, gpu = trace.recording, GPUS[gpu_name]
    if model and model.experts != trace.experts:
        raise ValueError(f"{args.model} has {model.experts} experts a layer, but the trace has {trace.experts}")
    costs = Costs.modelled(model, gpu) if model else Costs(recording.copy_cost or 0)
    costs = costs if args.copy_cost is None else replace(costs, copy=args.copy_cost)
    cluster, known = replace(cluster_for(trace, args, args.slots), costs=costs), model or recording

    home = linear_homes(len(trace.layers), trace.experts, cluster.ranks)
    if recording.home is not None and recording.ranks == cluster.ranks:
        home[:] = recording.home
    with tqdm(total=trace.steps, unit="step", delay=2, mininterval=2, leave=False) as progress:
        steps = _scaled(trace, args.tokens, known.top_k)
        summaries, slots = policies.compare(steps, cluster, home, args.groups, progress.update)
    if trace.steps < _FEW_STEPS:
        trace.notes.append(
            "EPLB and placement have no history in the first step, which weighs much in so short a trace."
        )
    result = {
        "steps": trace.steps,
        "layers": len(trace.layers),
        "experts": trace.experts,
        **{name: getattr(cluster, name) for name in ("ranks", "domain_size", "slots")},
        "copy_cost": costs.copy,
        "model": args.model,
        "gpu": model and gpu_name,
        "recommended_slots": slots,
        "notes": trace.notes,
        "policies": {name: figures(name, summaries, cluster, known, trace.experts) for name in summaries},
    }
    print(json.dumps(result, indent=2) if args.json else table.as_text(result))
    if args.html:
        from ultraep_vllm.replay.report import as_html

        title = f"Replay of {recording.model or args.trace.name}"
        args.html.write_text(as_html(title, result, summaries, trace.layers), "utf-8", "replace")


def _scaled(trace: Trace, tokens: int | None, top_k: int | None) -> Iterator[Table]:
    if tokens is None:
        yield from trace.chunks()
        return
    if top_k is None or not trace.experts <= tokens <= _MOST_TOKENS:
        raise ValueError(f"--tokens must be from {trace.experts} to {_MOST_TOKENS:,}, and needs --model for the top-k")
    for loads in trace.chunks():
        yield np.rint(loads / np.maximum(loads.sum(2, keepdims=True), 1) * tokens * top_k).astype(np.int32)
