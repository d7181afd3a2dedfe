"""`ultraep place`: choose each expert's home rank from a trace, and write a placement file."""

import argparse
import sys
from pathlib import Path

from ultraep_vllm.cli.trace_arguments import add_shared_arguments, trace_options
from ultraep_vllm.common.arrays import FloatArray, Int64Array, sum_into
from ultraep_vllm.common.files import check_output, write_atomically
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.hardware import ModelShape
from ultraep_vllm.core.layout import linear_homes
from ultraep_vllm.placement import export
from ultraep_vllm.placement.file import Placement
from ultraep_vllm.placement.homes import MovingAverage, choose_homes
from ultraep_vllm.replay.inputs import known_top_k, read_trace_and_model
from ultraep_vllm.replay.progress import showing_compilation
from ultraep_vllm.replay.result import warnings_and_notes
from ultraep_vllm.replay.settings import cluster_settings
from ultraep_vllm.traces import Trace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="the placement file (default: print it)")
    parser.add_argument(
        "--format", type=str.lower, choices=("ultraep", "vllm", "sglang", "tensorrt"), default="ultraep"
    )


def run(args: argparse.Namespace) -> None:
    if args.output:
        check_output(args.output, {"trace": args.trace})
        if args.format == "sglang" and args.output.suffix != ".json":
            raise ValueError("SGLang reads this file only if its name ends in .json")
    elif args.format == "vllm":
        raise ValueError("vLLM's format is not text, so it cannot be printed: add -o FILE.npz")
    options = trace_options(args)
    trace, model = read_trace_and_model(options)
    settings = cluster_settings(trace, options)

    average = MovingAverage(len(trace.layers), trace.num_experts)
    for loads in trace.chunks():
        average.add(loads)
    with showing_compilation():
        home_rank = choose_homes(
            average.load, num_ranks=settings.num_ranks, domain_size=settings.domain_size, num_groups=options.num_groups
        )
    placement = Placement.from_home_ranks(home_rank, settings.num_ranks, settings.domain_size, trace.recording.model)

    content = _in_format(placement, args.format, trace, model)
    if args.output:
        write_atomically(args.output, content)
    else:
        print(content, end="")
    print(trace.described(known_top_k(trace, model)), *warnings_and_notes(trace), sep="\n", file=sys.stderr)
    _print_gain(average.load, home_rank, settings)


def _in_format(placement: Placement, file_format: str, trace: Trace, model: ModelShape | None) -> str | bytes:
    if file_format == "ultraep":
        return placement.dumps()
    moe_layers, num_model_layers = _layer_numbers(trace, model)
    if file_format == "vllm":
        return export.for_vllm(placement, moe_layers)
    if file_format == "sglang":
        return export.for_sglang(placement, moe_layers, num_model_layers)
    return export.for_tensorrt(placement, moe_layers)


def _layer_numbers(trace: Trace, model: ModelShape | None) -> tuple[list[int], int]:
    """The MoE layers' numbers in the model, and how many layers the model has with its dense ones."""
    if model is None:
        trace.notes.append(
            f"Took the MoE layers for {trace.layers[0]} to {trace.layers[-1]} of {trace.num_model_layers}. "
            "If not, give --model."
        )
        return trace.layers, trace.num_model_layers
    if model.num_moe_layers != len(trace.layers):
        raise ValueError(
            f"this format needs all {model.num_moe_layers} MoE layers, but the trace has {len(trace.layers)}"
        )
    num_model_layers = model.num_moe_layers + len(model.dense_layers)
    return [layer for layer in range(num_model_layers) if layer not in model.dense_layers], num_model_layers


def _print_gain(load: FloatArray, home_rank: Int64Array, settings: ResolvedSettings) -> None:
    """Compare the new homes with vLLM's linear placement, on the average load [layers, experts]."""
    num_layers, num_experts = load.shape
    linear_rank = linear_homes(num_layers, num_experts, settings.num_ranks)
    for name, block_size in (("domains", settings.domain_size), ("ranks", 1)):
        num_blocks = settings.num_ranks // block_size
        if num_blocks > 1:
            before = _mean_imbalance(sum_into(num_blocks, linear_rank // block_size, load))
            after = _mean_imbalance(sum_into(num_blocks, home_rank // block_size, load))
            print(f"Imbalance of their average between {name}: {before:.3f} -> {after:.3f}", file=sys.stderr)


def _mean_imbalance(block_load: FloatArray) -> float:
    """block_load: [layers, domains] or [layers, ranks]."""
    return float((block_load.max(1) / block_load.mean(1).clip(min=1e-9)).mean())
