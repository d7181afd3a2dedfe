"""Take recorded batches through the server's own routing step, with its history and its prefetch."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from ultraep_kernels.planner.entry import MAX_COPY_COST, MAX_RANKS, MAX_SLOTS
from ultraep_vllm.report import Floats, Table, joined
from ultraep_vllm.runtime.costs import Costs
from ultraep_vllm.runtime.expert_map import ExpertMap, Layout, Rows
from ultraep_vllm.runtime.recorder import Recorder
from ultraep_vllm.runtime.routing import Router
from ultraep_vllm.runtime.tuning import Tuning


@dataclass(frozen=True)
class Cluster:
    ranks: int
    slots: int
    domain_size: int
    costs: Costs = field(default_factory=Costs)
    prefetch: bool = True
    redundant: int = 0  # standing rows beyond one for each expert, over all ranks
    top_k: int = 1
    min_tokens: int = 0  # smaller batches use the standing rows only
    always_plans: bool = True  # otherwise the cost model chooses between a plan and the table

    def __post_init__(self) -> None:
        for name, value, least, most in (
            ("the number of ranks", self.ranks, 1, MAX_RANKS),
            ("the number of slots", self.slots, 0, MAX_SLOTS),
            ("the copy cost", self.costs.copy, 0, MAX_COPY_COST),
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

    def time(self, costs: Costs) -> float:
        return float(costs.time(self.rank_load.max(2), self.rounds).sum())


class Simulation:
    """Feed it a trace's steps in order. `home` [layers, experts] gives each expert's rank."""

    def __init__(self, cluster: Cluster, home: NDArray[np.integer]) -> None:
        layout = Layout.of_homes(home, cluster.ranks)
        self.map = ExpertMap(Rows(cluster.ranks, layout.expert.shape[2], cluster.slots), layout, torch.device("cpu"))
        self._router = Router(
            Recorder(self.map, Tuning(cluster.costs, 0, cluster.domain_size), prefetch=cluster.prefetch)
        )

    def run(self, loads: Table) -> Outcome:
        """Balance `loads` [steps, layers, experts]."""
        router, recorded = self._router, []
        for load in loads:
            router.load.copy_(torch.from_numpy(self.map.layout.by_position(load)))
            for layer, each in enumerate(router.load):
                router.plan(layer, each)
            recorded.append(router.finish())
        batches = joined([each.result().batch for each in recorded if each])
        exposed = batches.is_exposed.sum((2, 3))
        return Outcome(batches.pairs.sum(3), exposed + (batches.prefetched >= 0).sum((2, 3)), exposed, batches.rounds)
