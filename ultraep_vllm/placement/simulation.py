"""Plan recorded batches exactly as the running balancer does, with its planner, its history and its prefetch."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ultraep_kernels.planner.entry import MAX_COPY_COST, MAX_RANKS, MAX_SLOTS
from ultraep_kernels.planner.search import RELAYED_ROUNDS, row_count
from ultraep_kernels.planner.twin import plan_twin
from ultraep_vllm.placement.homes import sum_by_rank
from ultraep_vllm.placement.packing import Floats

Counts = NDArray[np.int32]


@dataclass(frozen=True)
class Cluster:
    ranks: int
    slots: int
    domain_size: int
    copy_cost: int = 0  # the time of one copy, in units of load
    prefetch: bool = True

    def __post_init__(self) -> None:
        for name, value, least, most in (
            ("the number of ranks", self.ranks, 1, MAX_RANKS),
            ("the number of slots", self.slots, 0, MAX_SLOTS),
            ("the copy cost", self.copy_cost, 0, MAX_COPY_COST),
        ):
            if not least <= value <= most:
                raise ValueError(f"{name} must be from {least} to {most:,}, got {value}")
        if self.domain_size < 1 or self.ranks % self.domain_size:
            raise ValueError(f"the domain size must divide the {self.ranks} ranks, got {self.domain_size}")


@dataclass(frozen=True)
class Outcome:
    """What a policy made of some steps. Every array starts with the axes [steps, layers]."""

    rank_load: Floats  # [steps, layers, ranks]
    copies: Floats  # every replica streamed, ahead of the router or after it
    exposed_copies: Floats  # those after the router, which the layer waits for
    rounds: Floats  # exposed copies in series on the busiest link

    @classmethod
    def without_copies(cls, rank_load: Floats) -> "Outcome":
        return cls(rank_load, *np.zeros((3, *rank_load.shape[:2])))

    @property
    def imbalance(self) -> Floats:
        """0 where a layer had no load."""
        mean = self.rank_load.mean(2)
        return np.asarray(self.rank_load.max(2) / np.where(mean > 0, mean, 1))

    def time(self, copy_cost: int) -> Floats:
        """The modelled time of the experts, in units of load."""
        return np.asarray(self.rank_load.max(2) + copy_cost * self.rounds)


class Simulation:
    """Feed it a trace's steps in order: like the balancer, it remembers each layer's recent load."""

    def __init__(self, cluster: Cluster, home: NDArray[np.integer]) -> None:
        self.cluster = cluster
        self._history = np.zeros(home.shape, np.int64)
        self.move_in(home)

    def move_in(self, home: NDArray[np.integer]) -> None:
        """Use the homes [layers, experts] from now on."""
        self._homes = -(-home.shape[1] // self.cluster.ranks)
        # The planner numbers experts by position: rank by rank, in rising order, with a gap after a short rank.
        order = np.argsort(home, axis=1, kind="stable")
        rank = np.take_along_axis(home, order, 1).astype(np.int64)
        row = np.arange(home.shape[1]) - np.array([np.searchsorted(ranks, ranks) for ranks in rank])
        self._position = np.empty_like(order)
        np.put_along_axis(self._position, order, rank * self._homes + row, 1)

    def remember(self, loads: Counts) -> Counts:
        """Take in `loads` [steps, layers, experts] unplanned. Returns the history as it stood before each step."""
        before = np.empty_like(loads)
        for step, load in enumerate(loads):
            before[step] = self._history
            self._history[:] = np.where(load.any(1, keepdims=True), (self._history + load + 1) // 2, before[step])
        return before

    def run(self, loads: Counts) -> Outcome:
        """Balance `loads` [steps, layers, experts]."""
        cluster = self.cluster
        history, load = self._by_position(self.remember(loads)), self._by_position(loads)
        tables = (*loads.shape[:2], cluster.ranks, cluster.slots)
        resident, slot_expert = np.full((2, *tables), -1, np.int32)
        slot_quota = np.zeros(tables, np.int32)
        nothing, unused = np.full((2, *tables[2:]), -1, np.int32)
        rows = row_count(cluster.slots)
        copy_cost = max(cluster.copy_cost, 1)  # at 0 the planner would also copy replicas that take no load

        for step, layer in np.argwhere(loads.any(2) & (cluster.slots > 0)).tolist():
            at = step, layer
            # Nothing runs ahead of a batch's first layer.
            if cluster.prefetch and layer > 0 and history[at].any():
                plan_twin(history[at], copy_cost, nothing, cluster.domain_size, rows, resident[at], unused)
            plan_twin(load[at], copy_cost, resident[at], cluster.domain_size, rows, slot_expert[at], slot_quota[at])
        return self._outcome(load, resident, slot_expert, slot_quota)

    def _by_position(self, loads: Counts) -> Counts:
        placed = np.zeros((*loads.shape[:2], self.cluster.ranks * self._homes), np.int32)
        placed[:, np.arange(loads.shape[1])[:, None], self._position] = loads
        return placed

    def _outcome(self, load: Counts, resident: Counts, slot_expert: Counts, slot_quota: Counts) -> Outcome:
        ranks, (steps, layers, _) = self.cluster.ranks, load.shape
        copied = (slot_expert >= 0) & (slot_expert != resident)
        lender = np.maximum(slot_expert, 0).reshape(steps, layers, -1) // self._homes
        shed, sent = (sum_by_rank(table.reshape(lender.shape), lender, ranks) for table in (slot_quota, copied))
        received = copied.sum(3, dtype=np.float64)
        return Outcome(
            rank_load=load.reshape(steps, layers, ranks, -1).sum(3) - shed + slot_quota.sum(3),
            copies=received.sum(2) + (resident >= 0).sum((2, 3)),
            exposed_copies=received.sum(2),
            rounds=np.maximum(np.minimum(sent.max(2), RELAYED_ROUNDS), received.max(2)),
        )
