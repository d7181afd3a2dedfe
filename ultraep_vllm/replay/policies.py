"""Take a trace through each policy. EPLB and placement see only the steps before the one that they serve."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ultraep_vllm.placement.eplb import place_replicas
from ultraep_vllm.placement.homes import MovingAverage, choose_homes
from ultraep_vllm.placement.simulation import Cluster, Outcome, Simulation
from ultraep_vllm.report import Table, sum_into
from ultraep_vllm.runtime.expert_map import Layout

NAMES = {"none": "no balancing", "eplb": "EPLB", "ultraep": "per-batch quotas", "placement": "placement and quotas"}
REARRANGE_EVERY = 128  # steps; before that, after steps 1, 2, 4 and so on
_SLOT_CHOICES = (1, 2, 4, 8)
_GOOD_ENOUGH = 1.005  # over the best time


class Summary:
    """One policy's sums. A layer counts in a step only if it had load."""

    def __init__(self, layers: int, ranks: int) -> None:
        self.plans, self.imbalance_sum = np.zeros((2, layers))
        self.rank_load = np.zeros((layers, ranks))
        self.by_step: list[float] = []
        self.worst = self.copies = self.exposed_copies = self.rounds = self.busiest = 0.0

    def add(self, outcome: Outcome) -> None:
        imbalance = outcome.imbalance
        self.plans += (imbalance > 0).sum(0)
        self.imbalance_sum += imbalance.sum(0)
        self.rank_load += outcome.rank_load.sum(0)
        self.by_step += (imbalance.sum(1) / np.maximum((imbalance > 0).sum(1), 1)).tolist()
        self.worst = max(self.worst, float(imbalance.max()))
        self.copies += float(outcome.copies.sum())
        self.exposed_copies += float(outcome.exposed_copies.sum())
        self.rounds += float(outcome.rounds.sum())
        self.busiest += float(outcome.rank_load.max(2).sum())

    def per_plan(self, total: float) -> float:
        return total / float(self.plans.sum())

    @property
    def imbalance(self) -> float:
        return self.per_plan(float(self.imbalance_sum.sum()))


class Eplb:
    """An expert's copies share its load evenly. It has its slots in every layer."""

    def __init__(self, cluster: Cluster, home: NDArray[np.integer], groups: int | None) -> None:
        self._ranks, self._groups = cluster.ranks, groups or 1
        self._nodes = cluster.ranks // cluster.domain_size if groups else 1
        layers, self._experts = home.shape
        self._rows = min(-(-self._experts // cluster.ranks) + cluster.slots, self._experts // self._nodes)
        self._expert, self._rank = np.tile(np.arange(self._experts), (layers, 1)), home
        self._moved = np.zeros(layers)

    def rearrange(self, load: NDArray[np.float64]) -> None:
        before = self._holds()
        self._expert = place_replicas(
            load.astype(np.float32), self._rows * self._ranks, self._groups, self._nodes, self._ranks
        )
        self._rank = np.repeat(np.arange(self._ranks), self._rows)
        self._moved = (self._holds() & ~before).sum((1, 2))

    def run(self, loads: Table) -> Outcome:
        shares = loads / sum_into(self._experts, self._expert, np.ones(self._expert.shape))
        physical = np.take_along_axis(shares, self._expert[None], 2)
        outcome = Outcome.without_copies(sum_into(self._ranks, self._rank, physical))
        outcome.copies[0], self._moved = self._moved, self._moved * 0
        return outcome

    def _holds(self) -> NDArray[np.bool_]:
        holds = np.zeros((len(self._expert), self._ranks, self._experts), bool)
        holds[np.arange(len(holds))[:, None], self._rank, self._expert] = True
        return holds


def compare(
    chunks: Iterable[Table],
    cluster: Cluster,
    home: NDArray[np.integer],
    groups: int | None,
    advance: Callable[[int], object],
) -> tuple[dict[str, Summary], int]:
    """Each policy's summary, and the number of slots to recommend."""
    summaries = {name: Summary(len(home), cluster.ranks) for name in NAMES}
    average, eplb = MovingAverage(*home.shape), Eplb(cluster, home, groups)
    quotas, placed = Simulation(cluster, home), Simulation(cluster, home)
    policies: dict[str, Callable[[Table], Outcome]] = {
        "ultraep": quotas.run,
        "placement": placed.run,
        "eplb": eplb.run,
        "none": lambda loads: Outcome.without_copies(sum_into(cluster.ranks, home, loads)),
    }
    latest = np.zeros((0, *home.shape), np.int32)
    with ThreadPoolExecutor(2) as pool:
        for loads in _cut_at_rearrangements(chunks):
            if _is_rearrangement(average.steps):
                eplb.rearrange(average.load)
                homes = choose_homes(average.load, ranks=cluster.ranks, domain_size=cluster.domain_size, groups=groups)
                placed.map.publish(Layout.of_homes(homes, cluster.ranks).expert)
            for name, outcome in {name: pool.submit(run, loads) for name, run in policies.items()}.items():
                summaries[name].add(outcome.result())
            average.add(loads)
            latest = np.concatenate([latest, loads])[-8:]
            advance(len(loads))
    return summaries, _recommended_slots(latest, cluster, home)


def _recommended_slots(loads: Table, cluster: Cluster, home: NDArray[np.integer]) -> int:
    """The fewest that are about as quick as any, on the last steps."""
    times = {
        slots: Simulation(replace(cluster, slots=slots), home).run(loads).time(cluster.costs) for slots in _SLOT_CHOICES
    }
    return next(slots for slots, time in times.items() if time <= min(times.values()) * _GOOD_ENOUGH)


def _is_rearrangement(step: int) -> bool:
    return step > 0 and (step % REARRANGE_EVERY == 0 or step & (step - 1) == 0)


def _cut_at_rearrangements(chunks: Iterable[Table]) -> Iterator[Table]:
    first = 0
    for loads in chunks:
        yield from np.split(loads, [at for at in range(1, len(loads)) if _is_rearrangement(first + at)])
        first += len(loads)
