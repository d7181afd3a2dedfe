"""What the device left of a batch, and its description for the report."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ultraep_vllm.report import Batches, Counts, Table, sum_into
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

    def described(self, experts: ExpertMap, costs: Costs) -> Batches:
        rows, load = experts.rows, self.load
        has_load = np.asarray(load.any(1))
        source, prefetched = np.where(has_load[:, None, None], (self.source, self.prefetched), -1)
        tables: tuple[Any, ...] = (
            self.layout.held(source),
            self.pairs,
            self.layout.held(prefetched)[..., rows.standing :],
            sum_into(rows.ranks, experts.unbalanced, load),
            np.rint(self.layout.evenly(load)).astype(np.int64),
            costs.rounds(np.where(source == prefetched, -1, source), rows.standing),
            self.is_planned & has_load,
        )
        return Batches(*(table[None] for table in tables))


def planned_pairs(load: Table, source: Table, quota: Table) -> Table:
    """Each row's load [..., ranks, standing + slots] under a plan [..., ranks, slots] for `load` [..., positions]."""
    flat = *load.shape[:-1], source.shape[-2] * source.shape[-1]
    kept = load - sum_into(load.shape[-1], source.reshape(flat), quota.reshape(flat))
    return np.concatenate([kept.reshape(*source.shape[:-1], -1), quota], -1, dtype=np.int32)
