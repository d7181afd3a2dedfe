"""What the device left of a batch, and its description for the report."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ultraep_vllm.report import Batches, Counts, Floats, Table, sum_into
from ultraep_vllm.runtime.costs import Costs
from ultraep_vllm.runtime.expert_map import ExpertMap, Layout
from ultraep_vllm.runtime.forecast import Flags


@dataclass(frozen=True)
class Routed:
    """Slots go by the position that they copy, or -1."""

    layout: Layout
    pairs: Table  # [layers, ranks, standing + slots]: each row's load
    source: Table  # [layers, ranks, slots]
    prefetched: Table  # [layers, ranks, slots]
    is_planned: Flags  # [layers]

    @classmethod
    def without_slots(cls, layout: Layout, pairs: Table) -> "Routed":
        none = np.full_like(pairs[..., layout.expert.shape[2] :], -1)
        return cls(layout, pairs, none, none, np.zeros(len(pairs), bool))

    @property
    def load(self) -> Counts:
        """[layers, experts]."""
        held, pairs = (each.reshape(len(each), -1) for each in (self.layout.held(self.source), self.pairs))
        return sum_into(self.layout.position.shape[1], held, pairs)

    @property
    def standing_load(self) -> Counts:
        """[layers, positions]. A replica's load counts for its source."""
        by_row = *np.split(self.pairs, [self.layout.expert.shape[2]], 2), self.source
        standing, borrowed, source = (each.reshape(len(each), -1) for each in by_row)
        return np.asarray(standing + sum_into(standing.shape[1], source, borrowed))

    def described(self, experts: ExpertMap, costs: Costs) -> Batches:
        rows, load = experts.rows, self.load
        has_load = np.asarray(load.any(1))
        source, prefetched = np.where(has_load[:, None, None], (self.source, self.prefetched), -1)
        rounds = costs.rounds(np.where(source == prefetched, -1, source), rows.standing)
        tables: tuple[Any, ...] = (
            self.layout.held(source),
            self.pairs,
            self.layout.held(prefetched)[..., rows.standing :],
            sum_into(rows.ranks, experts.unbalanced, load),
            np.rint(self.layout.evenly(load).sum(2)).astype(np.int64),
            rounds,
            self.is_planned & has_load,
            self._times(experts, costs, load, rounds) * has_load[:, None],
        )
        return Batches(*(table[None] for table in tables))

    def _times(self, experts: ExpertMap, costs: Costs, load: Counts, rounds: Floats) -> Floats:
        """[layers, 3]: with no balancing, with the layout alone, and as the batch ran."""
        rows = experts.rows
        late = costs.delay(costs.rounds(self.prefetched, rows.standing), load.sum(1) / rows.ranks)
        times = (
            sum_into(rows.ranks, experts.unbalanced, costs.row_time(load)).max(1),
            costs.row_time(self.layout.evenly(load)).sum(2).max(1),
            costs.row_time(self.pairs).sum(2).max(1) + late + costs.copy * rounds + costs.plan * self.is_planned,
        )
        return np.stack(times, 1, dtype=np.float64)


def planned_pairs(load: Table, source: Table, quota: Table) -> Table:
    """Each row's load [..., ranks, standing + slots] under a plan [..., ranks, slots] for `load` [..., positions]."""
    flat = *load.shape[:-1], source.shape[-2] * source.shape[-1]
    kept = load - sum_into(load.shape[-1], source.reshape(flat), quota.reshape(flat))
    return np.concatenate([kept.reshape(*source.shape[:-1], -1), quota], -1, dtype=np.int32)
