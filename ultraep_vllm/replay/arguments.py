"""The arguments that `ultraep replay` and `ultraep place` share."""

import argparse
import os
from collections.abc import Mapping
from pathlib import Path

from ultraep_kernels.count import MAX_POSITIONS
from ultraep_vllm.placement.simulation import Cluster
from ultraep_vllm.runtime.expert_map import default_slots
from ultraep_vllm.traces import Trace, add_trace_arguments


def add_cluster_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace_arguments(parser)
    parser.add_argument("--ranks", type=int, help="expert-parallel ranks (default: the trace's)")
    parser.add_argument("--domain-size", type=int, help="ranks that can read each other (default: the trace's, or all)")
    parser.add_argument("--groups", type=int, help="keep each of this many groups of experts (n_group) in one domain")


def cluster_for(
    trace: Trace, args: argparse.Namespace, slots: int | None = None, redundant: int | None = None
) -> Cluster:
    recording = trace.recording
    ranks = recording.ranks if args.ranks is None else args.ranks
    if ranks is None:
        raise ValueError("this trace does not say how many ranks there are: give --ranks")
    if not 1 <= ranks <= trace.experts:
        raise ValueError(f"--ranks must be from 1 to the trace's {trace.experts} experts, got {ranks}")
    as_recorded = ranks == recording.ranks
    if redundant is None:
        redundant = recording.redundant if as_recorded else 0
    else:
        _check_redundant(redundant, trace.experts, ranks)
    if slots is None:
        standing = -(-(trace.experts + redundant) // ranks)
        slots = recording.slots if as_recorded and recording.slots else default_slots(standing)
    domain_size = args.domain_size
    if domain_size is None:
        domain_size = recording.domain_size if as_recorded and recording.domain_size else ranks
    return Cluster(ranks, slots, min(domain_size, ranks), prefetch=recording.prefetch, redundant=redundant)


def check_output(path: Path, others: Mapping[str, Path | None]) -> None:
    """Before the work, so that none is lost. `others` are the command's other files, by what they are."""
    for name, other in others.items():
        if other and (path.samefile(other) if path.exists() and other.exists() else path.resolve() == other.resolve()):
            raise ValueError(f"{path} is the {name} itself: write to another file")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: name a file in a folder that exists and is writable")


def _check_redundant(redundant: int, experts: int, ranks: int) -> None:
    most = min(experts, MAX_POSITIONS // ranks) * ranks - experts  # beyond it, a rank would hold an expert twice
    if not 0 <= redundant <= most:
        raise ValueError(
            f"--redundant must be from 0 to {most:,} for {experts} experts on {ranks} ranks, got {redundant}"
        )
    if missing := -(experts + redundant) % ranks:
        raise ValueError(
            f"{experts} experts and {redundant} redundant ones do not divide over {ranks} ranks, as vLLM demands: "
            f"try --redundant {redundant + missing}"
        )
