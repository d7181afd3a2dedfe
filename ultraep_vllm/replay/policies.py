"""The policies of a replay. Each takes a trace's steps in order, and sees only those before the one that it serves."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ultraep_vllm.placement.eplb import place_replicas
from ultraep_vllm.placement.homes import choose_homes
from ultraep_vllm.placement.rehoming import EVERY, FIRST_STEP, Rehoming
from ultraep_vllm.placement.simulation import Cluster, Outcome, Simulation
from ultraep_vllm.replay.plans import Plans
from ultraep_vllm.report import Floats, Table, joined, sum_into
from ultraep_vllm.runtime.expert_map import Layout
from ultraep_vllm.runtime.history import Traffic


class Unbalanced:
    """An expert's copies, if it has several, share its load evenly."""

    def __init__(self, cluster: Cluster, home: NDArray[np.integer]) -> None:
        self._cluster, (layers, self._experts) = cluster, home.shape
        self._expert, self._rank = np.tile(np.arange(self._experts), (layers, 1)), home

    def run(self, loads: Table) -> Outcome:
        shares = loads / sum_into(self._experts, self._expert, np.ones(self._expert.shape))
        pairs, ranks = np.take_along_axis(shares, self._expert[None], 2), self._cluster.ranks
        time = sum_into(ranks, self._rank, self._cluster.costs.row_time(pairs))
        return Outcome.without_copies(sum_into(ranks, self._rank, pairs), time.max(2))


class Eplb(Unbalanced):
    """Without a number of `redundant` experts, it has the cluster's slots in every layer."""

    def __init__(self, cluster: Cluster, home: NDArray[np.integer], groups: int | None, redundant: int | None) -> None:
        super().__init__(cluster, home)
        self._groups, self._nodes = groups or 1, cluster.ranks // cluster.domain_size if groups else 1
        extra = cluster.slots * cluster.ranks if redundant is None else redundant
        self._rows = min(-(-(self._experts + extra) // cluster.ranks), self._experts // self._nodes)
        self._moved, self.redundant = np.zeros(len(home)), self._rows * cluster.ranks - self._experts

    def rearrange(self, load: Floats, *, is_live: bool = True) -> None:
        before, ranks = self._holds(), self._cluster.ranks
        self._expert = place_replicas(load.astype(np.float32), self._rows * ranks, self._groups, self._nodes, ranks)
        self._rank = np.repeat(np.arange(ranks), self._rows)
        self._moved = (self._holds() & ~before).sum((1, 2)) * is_live

    def run(self, loads: Table) -> Outcome:
        outcome = super().run(loads)
        outcome.copies[0], self._moved = self._moved, self._moved * 0
        return outcome

    def _holds(self) -> NDArray[np.bool_]:
        holds = np.zeros((len(self._expert), self._cluster.ranks, self._experts), bool)
        holds[np.arange(len(holds))[:, None], self._rank, self._expert] = True
        return holds


class Placed:
    """A server with a placement file, and so with no redundant experts."""

    def __init__(self, cluster: Cluster, home: NDArray[np.integer], groups: int | None) -> None:
        self._cluster, self._groups = cluster, groups
        self._simulation = Simulation(replace(cluster, redundant=0), home)
        self.run = self._simulation.run

    def rearrange(self, load: Floats) -> None:
        ranks = self._cluster.ranks
        homes = choose_homes(load, ranks=ranks, domain_size=self._cluster.domain_size, groups=self._groups)
        self._simulation.map.publish(Layout.of_homes(homes, ranks).expert)


class Server:
    """`layouts` [layers, ranks, standing] go by each one's first step. If it `rehomes`, it finds the later ones."""

    def __init__(
        self, cluster: Cluster, layouts: Mapping[int, Table], history: Traffic | None = None, *, rehomes: bool = False
    ) -> None:
        self._cluster, self._layouts, self._rehomes = cluster, layouts, rehomes
        self._simulation, self._steps = Simulation(cluster, layouts[0], history), 0
        self.plans: Plans | None = None

    @property
    def layout(self) -> Table:
        return self._simulation.map.layout.expert

    def run(self, loads: Table) -> Outcome:
        parts = np.split(loads, [at for at in range(1, len(loads)) if self._may_move_before(self._steps + at)])
        done = []
        for part in parts:
            if self._may_move_before(self._steps):
                self._simulation.map.publish(self._next_layout())
            done.append(self._simulation.batches(part))
            self._steps += len(part)
        batches = joined(done)
        if self.plans:
            self.plans.add(batches)
        return Outcome.of(batches, self._cluster.costs)

    def _may_move_before(self, step: int) -> bool:
        if self._rehomes:
            return step >= FIRST_STEP and (step - FIRST_STEP) % EVERY == 0
        return step > 0 and step in self._layouts

    def _next_layout(self) -> Table:
        if self._rehomes:
            return Rehoming(self._cluster).rearranged(self._simulation.recorder.traffic(), self.layout)
        return self._layouts[self._steps]
