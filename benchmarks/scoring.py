"""Check a plan and model its time, apart from the planner's own code."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from benchmarks.baselines import Move
from ultraep_kernels import Plan

# One bf16 expert crosses NVLink (370 GB/s) while an H100 (600 TFLOP/s) computes this much load.
COPY_COST = 1600
RELAYED_ROUNDS = 3  # UltraEP's timings show a relaying home to take no longer than this many copies
# A prefetch is hidden behind the layer's dense work: 100 us, and this share of the mean rank's time in its experts.
WINDOW_COPIES, WINDOW_PER_LOAD = 0.85, 0.8


@dataclass(frozen=True)
class Score:
    mean: float
    busiest: int
    time: int  # in the slowest domain: the busiest load, plus the copies in series on the busiest link
    copies: int

    @property
    def imbalance(self) -> float:
        return self.busiest / self.mean

    @property
    def efficiency(self) -> float:
        return self.mean / self.time


def moves_of(plan: Plan, resident: torch.Tensor | None = None) -> tuple[list[Move], set[tuple[int, int]]]:
    """The plan's replicas, and the (expert, rank) pairs among them that stay in their slots."""
    experts, quotas = plan.slot_expert.cpu().numpy(), plan.slot_quota.cpu().numpy()
    if quotas[experts < 0].any():
        raise ValueError("an empty slot has a quota")
    filled = np.argwhere(experts >= 0).tolist()
    moves = [(int(experts[rank, slot]), rank, int(quotas[rank, slot])) for rank, slot in filled]
    stays = experts == (-2 if resident is None else resident.cpu().numpy())
    return moves, {move[:2] for move, (rank, slot) in zip(moves, filled, strict=True) if stays[rank, slot]}


def prefetch_delay(prefetched: torch.Tensor, load: np.ndarray, copy_cost: float = COPY_COST) -> float:
    """How long the layer waits for `prefetched` [ranks, slots], in units of load. Every copy counts, used or not."""
    table = prefetched.cpu().numpy()
    ranks, sent = len(table), np.zeros(len(table))
    for expert in np.unique(table[table >= 0]):
        takers = np.nonzero(table == expert)[0]
        is_relayed = len(takers) >= 3
        sent[expert * ranks // len(load)] += 1 if is_relayed else len(takers)
        sent[takers] += is_relayed * (len(takers) - 1) / len(takers)
    rounds = max(sent.max(), (table >= 0).sum(1).max())
    return max((rounds - WINDOW_COPIES) * copy_cost - WINDOW_PER_LOAD * load.sum() / ranks, 0)


def score(
    load: np.ndarray,
    ranks: int,
    slots: int,
    moves: Sequence[Move],
    kept: Collection[tuple[int, int]] = (),
    *,
    copy_cost: int = COPY_COST,
    domain_size: int | None = None,
) -> Score:
    size = domain_size or ranks
    home = np.arange(len(load)) * ranks // len(load)
    left, level, rounds = load.astype(np.int64), np.zeros(ranks, np.int64), np.zeros(ranks, np.int64)
    for expert, rank, quota in moves:
        if quota < 0 or home[expert] == rank or home[expert] // size != rank // size:
            raise ValueError(f"rank {rank} may not take {quota} of expert {expert}")
        left[expert] -= quota
        level[rank] += quota
    np.add.at(level, home, left)
    per_rank = Counter(rank for _, rank, _ in moves)
    if left.min() < 0 or max(per_rank.values(), default=0) > slots or len({move[:2] for move in moves}) < len(moves):
        raise ValueError("the quotas exceed a load, the replicas the slots, or a rank holds an expert twice")

    copied = [(expert, rank) for expert, rank, _ in moves if (expert, rank) not in kept]
    for rank, count in Counter(home[expert] for expert, _ in copied).items():
        rounds[rank] = min(count, RELAYED_ROUNDS)
    for rank, count in Counter(rank for _, rank in copied).items():
        rounds[rank] = max(rounds[rank], count)
    time = (level.reshape(-1, size).max(1) + copy_cost * rounds.reshape(-1, size).max(1)).max()
    return Score(float(level.mean()), int(level.max()), int(time), len(copied))
