"""The list of changes to the layout. vLLM's asynchronous mover makes each in many pieces, a layer at a time."""

from dataclasses import replace

import numpy as np

from ultraep_vllm.report import Rearrangement
from ultraep_vllm.runtime.expert_map import Layout
from ultraep_vllm.runtime.history import Traffic

_MOST_KEPT = 32


class Rearrangements:
    def __init__(self) -> None:
        self.latest: list[Rearrangement] = []
        self.count = self.moved = 0  # since the start
        self._begun_from: tuple[Layout, Traffic] | None = None

    def begin(self) -> None:
        self._begun_from = None

    def add(self, old: Layout, new: Layout, traffic: Traffic, now: float, batch: int) -> None:
        """One more piece. Each is summed up anew from the layout and the traffic before the first."""
        earlier, begun = self.latest, Rearrangement(self.count + 1, now, batch, 0, 0, 0, 0)
        if self._begun_from is not None:
            *earlier, begun = self.latest
        old, traffic = self._begun_from = self._begun_from or (old, traffic)
        changed = np.flatnonzero(old.version != new.version)
        is_kept = (new.expert[changed, :, :, None] == old.expert[changed, :, None]).any(3) | (new.expert[changed] < 0)
        by_rank = [each.evenly(traffic.load)[changed].sum(2) + np.finfo(float).tiny for each in (old, new)]
        before, after = (float((each.max(1) / each.mean(1)).mean()) for each in by_rank)
        moved = int((~is_kept).sum())
        whole = replace(begun, layers=len(changed), moved=moved, imbalance_before=before, imbalance_after=after)
        self.latest = [*earlier, whole][-_MOST_KEPT:]
        self.count, self.moved = whole.number, self.moved + moved - begun.moved
