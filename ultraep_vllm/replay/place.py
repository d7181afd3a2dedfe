"""`ultraep place`."""

import argparse
import sys
from pathlib import Path

from ultraep_vllm.placement import Placement
from ultraep_vllm.placement.homes import MovingAverage, choose_homes
from ultraep_vllm.replay.arguments import add_cluster_arguments, check_output, cluster_for
from ultraep_vllm.report import sum_into
from ultraep_vllm.runtime.expert_map import linear_homes
from ultraep_vllm.traces import read_trace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_cluster_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="the placement file (default: print it)")


def run(args: argparse.Namespace) -> None:
    if args.output:
        check_output(args.output, {"trace": args.trace})
    trace = read_trace(args.trace, args.axes, args.experts)
    cluster, average = cluster_for(trace, args), MovingAverage(len(trace.layers), trace.experts)
    for loads in trace.chunks():
        average.add(loads)
    home = choose_homes(average.load, ranks=cluster.ranks, domain_size=cluster.domain_size, groups=args.groups)
    placement = Placement(tuple(map(tuple, home.tolist())), cluster.ranks, cluster.domain_size, trace.recording.model)
    if args.output:
        placement.save(args.output)
    else:
        print(placement.dumps(), end="")

    print(*trace.notes, f"Placed {len(trace.layers)} MoE layers from {trace.steps:,} steps.", sep="\n", file=sys.stderr)
    linear = linear_homes(len(home), trace.experts, cluster.ranks)
    for name, size in (("domains", cluster.domain_size), ("ranks", 1)):
        if size < cluster.ranks:
            loads_of = (sum_into(cluster.ranks // size, homes // size, average.load) for homes in (linear, home))
            before, after = ((load.max(1) / load.mean(1).clip(1e-9)).mean() for load in loads_of)
            print(f"Imbalance of their average between {name}: {before:.3f} -> {after:.3f}", file=sys.stderr)
