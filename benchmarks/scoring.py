"""Check that a plan is legal, and model its time. None of this uses the planner's own code."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from benchmarks.baselines import Replica
from ultraep_kernels import Plan
from ultraep_kernels.planner.search import RELAYED_ROUNDS
from ultraep_vllm.common.costs import Costs
from ultraep_vllm.core.cost_model import copy_rounds

# Assumed: an H100's link, and arithmetic at 60% of its peak. Measured kernels are about as fast in bf16.
COPY_COST = 1622

ExpertAndRank = tuple[int, int]


@dataclass(frozen=True)
class Score:
    """How good a plan is. Both numbers are in token-expert pairs."""

    busiest: int  # The load of the busiest rank.
    time: int  # The planner's objective: in the slowest domain, the busiest load plus the cost of the rounds of copies.


def replicas_of(plan: Plan, resident: torch.Tensor | None = None) -> tuple[list[Replica], set[ExpertAndRank]]:
    """The plan's replicas, and those of them that are kept: they are in their slots already, and need no copy.

    resident: [ranks, slots], the expert that each slot holds before the plan, or -1.
    """
    slot_expert = plan.slot_expert.cpu().numpy()
    slot_quota = plan.slot_quota.cpu().numpy()
    if slot_quota[slot_expert < 0].any():
        raise ValueError("an empty slot has a quota")
    held = np.full_like(slot_expert, -1) if resident is None else resident.cpu().numpy()
    replicas = []
    kept = set()
    for rank, slot in np.argwhere(slot_expert >= 0).tolist():
        expert = int(slot_expert[rank, slot])
        replicas.append(Replica(expert, rank, int(slot_quota[rank, slot])))
        if held[rank, slot] == expert:
            kept.add((expert, rank))
    return replicas, kept


def prefetch_delay(prefetched: torch.Tensor, load: np.ndarray, costs: Costs) -> float:
    """How long a layer with `load` [experts] waits for `prefetched` [ranks, slots]. Every copy counts, used or not."""
    num_ranks = len(prefetched)
    rounds = copy_rounds(costs, prefetched.cpu().numpy(), len(load) // num_ranks)
    return float(costs.delay(rounds, load.sum() / num_ranks))


def on_demand_rounds(
    replicas: Sequence[Replica], kept: Collection[ExpertAndRank], num_experts: int, num_ranks: int
) -> float:
    """The time to copy the replicas that are not kept, as the number of copies in series on the busiest link."""
    # Only the rank of a slot matters here, so each replica gets a column of its own.
    source = np.full((num_ranks, max(len(replicas), 1)), -1, np.int32)
    for column, (expert, rank, _) in enumerate(replicas):
        if (expert, rank) not in kept:
            source[rank, column] = expert
    return float(copy_rounds(Costs(copy=COPY_COST), source, num_experts // num_ranks))


def score(
    load: np.ndarray,
    num_ranks: int,
    num_slots: int,
    replicas: Sequence[Replica],
    kept: Collection[ExpertAndRank] = (),
    *,
    copy_cost: int = COPY_COST,
    domain_size: int | None = None,
) -> Score:
    """Score the replicas for `load` [experts]. Raises ValueError if they are not a legal plan."""
    if domain_size is None:
        domain_size = num_ranks
    home_rank = np.arange(len(load)) * num_ranks // len(load)

    home_load = load.astype(np.int64)
    rank_load = np.zeros(num_ranks, np.int64)
    for expert, rank, quota in replicas:
        is_in_domain = home_rank[expert] // domain_size == rank // domain_size
        if quota < 0 or home_rank[expert] == rank or not is_in_domain:
            raise ValueError(f"rank {rank} may not take {quota} of expert {expert}")
        home_load[expert] -= quota
        rank_load[rank] += quota
    np.add.at(rank_load, home_rank, home_load)

    placed = [(expert, rank) for expert, rank, _ in replicas]
    most_on_a_rank = max(Counter(rank for _, rank in placed).values(), default=0)
    has_duplicate = len(set(placed)) < len(placed)
    if home_load.min() < 0 or most_on_a_rank > num_slots or has_duplicate:
        raise ValueError("the quotas exceed a load, the replicas the slots, or a rank holds an expert twice")

    num_sent = np.zeros(num_ranks, np.int64)
    num_received = np.zeros(num_ranks, np.int64)
    for expert, rank in placed:
        if (expert, rank) not in kept:
            num_sent[home_rank[expert]] += 1
            num_received[rank] += 1
    # With the relay, a rank can send any number of copies in `RELAYED_ROUNDS` rounds.
    rank_rounds = np.maximum(np.minimum(num_sent, RELAYED_ROUNDS), num_received)

    domain_busiest = rank_load.reshape(-1, domain_size).max(1)
    domain_rounds = rank_rounds.reshape(-1, domain_size).max(1)
    domain_time = domain_busiest + copy_cost * domain_rounds
    return Score(busiest=int(rank_load.max()), time=int(domain_time.max()))
