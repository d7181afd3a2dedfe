"""The arguments that `ultraep replay` and `ultraep place` share."""

import argparse

from ultraep_vllm.core.hardware import GPUS
from ultraep_vllm.core.model_config import MODEL_HELP
from ultraep_vllm.replay.options import DEFAULT_GPU, TraceOptions
from ultraep_vllm.traces import add_trace_arguments


def add_shared_arguments(parser: argparse.ArgumentParser, *, is_trace_optional: bool = False) -> None:
    add_trace_arguments(parser, is_optional=is_trace_optional)
    parser.add_argument("--ranks", type=int, help="expert-parallel ranks (default: the trace's)")
    parser.add_argument(
        "--domain-size", type=int, help="ranks that can read each other (default: the trace's, or the GPU's)"
    )
    parser.add_argument("--model", help=MODEL_HELP)
    parser.add_argument("--gpu", type=str.lower, choices=GPUS, help=f"(default: {DEFAULT_GPU}, or the trace's server)")
    parser.add_argument("--groups", type=int, help="keep each of this many groups of experts (n_group) in one domain")


def trace_options(args: argparse.Namespace) -> TraceOptions:
    return TraceOptions(
        path=args.trace,
        axes=args.axes,
        num_experts=args.experts,
        num_ranks=args.ranks,
        domain_size=args.domain_size,
        model=args.model,
        gpu=args.gpu,
        num_groups=args.groups,
    )
