"""Score the planner beside UltraEP's method. Imbalance is counted; efficiency is modelled.

Efficiency is the mean load over the busiest load plus the exposed copies and the part of a prefetch that is not hidden.
A large batch is about 8,192 tokens a rank, and a small one an eighth of that. Rows whose recordings are not in the
folder are left out.
"""

import argparse
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.baselines import Move, ultraep_plan
from benchmarks.scoring import COPY_COST, Score, exposed_rounds, moves_of, prefetch_delay, score
from benchmarks.timing import print_header, print_row
from benchmarks.workloads import drifting_loads, zipf_loads
from ultraep_kernels import plan

DATA = Path(__file__).parent / "data"
_DRAWN = {  # for each model: the batch's size, ranks, slots, and requests in a batch
    "deepseek-v2-lite": [("large", 8, 2, 256), ("large", 16, 1, 512), ("small", 8, 2, 32)],
    "granite": [("large", 8, 2, 128), ("small", 8, 2, 16)],
}


class Workload(NamedTuple):
    name: str
    ranks: int
    domain: int
    slots: int
    steps: list[tuple[np.ndarray, np.ndarray]]  # a layer's load in one batch, and in the next


class Row(NamedTuple):
    imbalance_none: float
    imbalance_ultraep: float
    imbalance_ours: float
    efficiency_none: float
    efficiency_ultraep: float
    efficiency_ours: float
    efficiency_prefetch: float
    worst_loss: float


def workloads(folder: Path) -> Iterator[Workload]:
    skewed = [[zipf_loads(64, 256, imbalance, seed).sum(0) for seed in (0, 1)] for imbalance in (1.5, 2, 3)]
    yield Workload("zipf", 64, 64, 2, [(first, second) for first, second in skewed])
    if (folder / "deepseek-v3.npy").exists():
        totals = np.load(folder / "deepseek-v3.npy")
        shares = totals / totals.sum(-1, keepdims=True)
        for ranks, domain, slots in [(8, 8, 2), (8, 8, 4), (32, 8, 2), (32, 32, 2), (64, 64, 1)]:
            first, second = np.rint(shares * ranks * 8192 * 8).astype(np.int64)
            yield Workload("deepseek-v3", ranks, domain, slots, list(zip(first, second, strict=True)))
    for model, settings in _DRAWN.items():
        texts = [np.load(path) for path in sorted(folder.glob(f"{model}/*.npy"))]
        for size, ranks, slots, requests in settings if texts else []:
            layers = drifting_loads(texts, requests, batches=25, seed=0).swapaxes(0, 1)[::3]
            steps = [step for layer in layers for step in pairwise(layer)]
            yield Workload(f"{model} {size}", ranks, ranks, slots, steps)


def measure(workload: Workload) -> Row:
    _, ranks, domain, slots, steps = workload
    planner = partial(plan, ranks=ranks, slots=slots, domain_size=domain)

    def judge(load: np.ndarray, moves: list[Move], kept: Collection[tuple[int, int]] = ()) -> Score:
        scored = score(load, ranks, slots, moves, kept, domain_size=domain)
        return replace(scored, time=round(scored.busiest + COPY_COST * exposed_rounds(moves, kept, len(load), ranks)))

    def ours(load: np.ndarray, cost: int, resident: torch.Tensor | None = None) -> Score:
        planned = planner(torch.tensor(load).int(), copy_cost=cost, resident=resident)
        scored = judge(load, *moves_of(planned, resident))
        return scored if resident is None else replace(scored, time=scored.time + round(prefetch_delay(resident, load)))

    def theirs(load: np.ndarray) -> list[Move]:
        return [
            (expert + number * len(part), rank + number * domain, quota)
            for number, part in enumerate(np.split(load, ranks // domain))
            for expert, rank, quota in ultraep_plan(part, domain, slots)
        ]

    imbalances, efficiencies = [], []
    for earlier, load in steps:
        baselines = [judge(load, moves) for moves in ([], theirs(load))]
        prefetched = planner(torch.tensor(earlier).int(), copy_cost=COPY_COST).slot_expert
        imbalances.append([each.imbalance for each in (*baselines, ours(load, 0))])
        timed = (*baselines, ours(load, COPY_COST), ours(load, COPY_COST, prefetched))
        efficiencies.append([each.efficiency for each in timed])
    worst_loss = max(0, *(none - min(planned) for none, _, *planned in efficiencies))
    return Row(*np.mean(imbalances, 0), *np.mean(efficiencies, 0), worst_loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=DATA, help="recorded loads; see docs/performance.md")
    folder = parser.parse_args().folder
    if not folder.is_dir():
        parser.error(f"{folder} is not a folder")
    print_header("workload", "ranks", "domain", "slots", *(name.replace("_", " ") for name in Row._fields))
    for workload in workloads(folder):
        print_row([*workload[:4], *(f"{figure:.3f}" for figure in measure(workload))])


if __name__ == "__main__":
    main()
