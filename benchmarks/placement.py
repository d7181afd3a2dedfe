"""Imbalance on 8-GPU nodes with 2 slots, with history from one run and load from the other. Counted, not modelled."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.baselines import ultraep_plan
from benchmarks.scoring import score
from benchmarks.timing import print_header, print_row
from ultraep_vllm.placement.homes import choose_homes
from ultraep_vllm.placement.simulation import Cluster, Simulation
from ultraep_vllm.replay.policies import Eplb
from ultraep_vllm.runtime.expert_map import linear_homes

DOMAIN, SLOTS = 8, 2


def imbalances(history: np.ndarray, load: np.ndarray, ranks: int) -> dict[str, float]:
    cluster, linear = Cluster(ranks, SLOTS, DOMAIN, prefetch=False), linear_homes(*load.shape, ranks)
    eplb = Eplb(cluster, linear, groups=None)
    eplb.rearrange(history)
    by_rank = load.reshape(len(load), ranks, -1).sum(2)
    placed = choose_homes(history, ranks=ranks, domain_size=DOMAIN)

    def theirs(home: np.ndarray) -> float:
        by_domain = np.take_along_axis(load, home.argsort(1, kind="stable"), 1).reshape(len(load), ranks // DOMAIN, -1)
        busiest = [
            max(score(part, DOMAIN, SLOTS, ultraep_plan(part, DOMAIN, SLOTS)).busiest for part in layer)
            for layer in by_domain
        ]
        return (busiest / by_rank.mean(1)).mean()

    return {
        "no balancing": (by_rank.max(1) / by_rank.mean(1)).mean(),
        "UltraEP's method": theirs(linear),
        "EPLB, global policy": eplb.run(load[None]).imbalance.mean(),
        "our quotas": Simulation(cluster, linear).run(load[None]).imbalance.mean(),
        "our placement and UltraEP's method": theirs(placed),
        "our placement and quotas": Simulation(cluster, placed).run(load[None]).imbalance.mean(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a .npy of [2 runs, layers, experts]; see docs/performance.md")
    runs = np.load(parser.parse_args().file)
    history, load = runs / runs.sum(2, keepdims=True) * 2**22
    columns = {ranks: imbalances(history, load.round().astype(np.int32), ranks) for ranks in (16, 32, 64)}
    print_header("policy", *(f"{ranks} ranks" for ranks in columns))
    for policy in columns[16]:
        print_row([policy, *(f"{column[policy]:.3f}" for column in columns.values())])


if __name__ == "__main__":
    main()
