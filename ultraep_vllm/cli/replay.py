"""`ultraep replay`: compare balancing policies on a trace. The work is in `ultraep_vllm.replay.runner`."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

from ultraep_vllm.cli.trace_arguments import add_shared_arguments, trace_options
from ultraep_vllm.common.costs import COST_NAMES
from ultraep_vllm.common.files import check_output, write_atomically
from ultraep_vllm.replay.inputs import MAX_TOKENS
from ultraep_vllm.replay.options import (
    ALL_GATHER,
    DEEP_EP,
    DEFAULT_DECODE_TOKENS_PER_RANK,
    DEFAULT_IMBALANCES,
    DEFAULT_PROMPT_TOKENS,
    ReplayOptions,
)
from ultraep_vllm.replay.progress import showing_compilation
from ultraep_vllm.replay.runner import replay_trace
from ultraep_vllm.replay.text_report import as_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser, is_trace_optional=True)
    parser.add_argument("--slots", type=int, help="on each rank (default: the trace's, or as a server would choose)")
    parser.add_argument("--redundant", type=int, metavar="N", help="redundant experts over all ranks, for EPLB and us")
    parser.add_argument("--history", type=Path, metavar="FILE", help="a trace that fixes the layout, for EPLB and us")
    parser.add_argument(
        "--costs", type=Path, metavar="FILE", help=f"JSON with any of {', '.join(COST_NAMES)}, in pairs"
    )
    parser.add_argument("--copy-cost", type=int, help="in pairs (default: the model's on the GPU, the trace's, or 0)")
    parser.add_argument("--tokens", type=int, help="scale each step to a batch of this many tokens over all ranks")
    parser.add_argument(
        "--prompt-tokens", type=int, default=DEFAULT_PROMPT_TOKENS, help="in each request (default: %(default)s)"
    )
    parser.add_argument(
        "--decode-tokens",
        type=int,
        help=f"in a decode step, over all ranks (default: {DEFAULT_DECODE_TOKENS_PER_RANK} for each rank)",
    )
    parser.add_argument("--all2all-backend", choices=(ALL_GATHER, DEEP_EP), default=ALL_GATHER, help="as in vLLM")
    parser.add_argument(
        "--imbalance",
        type=float,
        nargs="+",
        help=f"with --model and no trace: the imbalances to try (default: {' '.join(map(str, DEFAULT_IMBALANCES))})",
    )
    parser.add_argument("--all-steps", action="store_true", help="simulate every step of a long trace, not a sample")
    parser.add_argument("--json", action="store_true", help="print JSON, not a table")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a report with charts")
    parser.add_argument("--plans", type=Path, metavar="FILE.npz", help="also write the server's choice for every layer")


def run(args: argparse.Namespace) -> None:
    input_files = {"trace": args.trace, "history": args.history, "file of costs": args.costs}
    if args.html:
        check_output(args.html, input_files)
    if args.plans:
        check_output(args.plans, input_files | {"report": args.html})
    for flag, num_tokens in (("--prompt-tokens", args.prompt_tokens), ("--decode-tokens", args.decode_tokens)):
        if num_tokens is not None and not 1 <= num_tokens <= MAX_TOKENS:
            raise ValueError(f"{flag} must be from 1 to {MAX_TOKENS:,}, got {num_tokens}")

    options = ReplayOptions(
        trace=trace_options(args),
        num_slots=args.slots,
        num_redundant=args.redundant,
        copy_cost=args.copy_cost,
        num_tokens=args.tokens,
        prompt_tokens=args.prompt_tokens,
        decode_tokens=args.decode_tokens,
        all2all_backend=args.all2all_backend,
        imbalances=args.imbalance and tuple(args.imbalance),
        all_steps=args.all_steps,
        history_path=args.history,
        costs_path=args.costs,
        plans_path=args.plans,
    )
    with showing_compilation():
        replay = replay_trace(options)

    result = replay.result
    if args.json:
        print(result.read, *result.warnings, sep="\n", file=sys.stderr)
        print(json.dumps(asdict(result), indent=2))
    else:
        print(as_text(result))
    if args.html:
        # plotly is slow to import, and only this report needs it.
        from ultraep_vllm.replay.html_report import as_html

        write_atomically(args.html, as_html(replay))
