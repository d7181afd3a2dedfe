"""When the layout should change, and to what."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ultraep_vllm.placement.estimate import layer_time, row_times
from ultraep_vllm.placement.layout import bridged, choose_layout, copies_in, expected_time
from ultraep_vllm.placement.packing import Floats, Indices, Mask
from ultraep_vllm.placement.simulation import Cluster
from ultraep_vllm.placement.swaps import even_out
from ultraep_vllm.report import Table
from ultraep_vllm.runtime.history import Traffic

__all__ = ["EVERY", "FIRST_STEP", "Rehoming", "choose_layout"]

FIRST_STEP = 32
EVERY = 256  # steps between later looks

_LEAST_GAIN = 0.02  # of a layer's time: a smaller gain is within the error of the estimate
# A layout is judged on futures in which each expert's load drifts by these standard deviations of its logarithm.
# On the history alone a bridge would be worth nothing, because swaps can fit any one load.
_DRIFTS = np.linspace(0, 0.4, 16)


@dataclass(frozen=True)
class Rehoming:
    cluster: Cluster

    def rearranged(self, traffic: Traffic, present: Table) -> Table:
        """`present` [layers, ranks, standing] after the moves that pay. An expert that stays on a rank keeps its row."""
        # The seed is fixed because every rank works this out for itself.
        drift = np.random.default_rng(0).standard_normal((len(_DRIFTS), traffic.load.shape[1])) * _DRIFTS[:, None]
        factors = np.exp(np.concatenate([drift, -drift]))
        layout = present.copy()
        for layer, load in enumerate(traffic.load):
            if load.any() and traffic.batches > 0:
                futures = load * factors * (load.sum() / (load * factors).sum(1, keepdims=True))
                layout[layer] = self._layer(load, futures, traffic.batches, present[layer].astype(np.int64))
        return layout

    def _layer(self, load: Floats, futures: Floats, batches: float, present: Indices) -> Indices:
        cluster, pairs = self.cluster, float(load.sum())
        expert_time = expected_time(futures, cluster.costs.read)
        before = layer_time(present, expert_time, cluster, pairs)
        # Even a perfect layout seems this far from even, in a history of so few pairs.
        noise = math.sqrt(2 * math.log(cluster.ranks) * pairs / cluster.ranks / batches)
        least_gain = _LEAST_GAIN * before + noise
        # Moves must pay before the next look, and within fewer batches if the history has seen only a few.
        horizon = EVERY * min(batches / FIRST_STEP, 1)
        # Were copies free, this keeps an expert from moving for next to nothing.
        price = max(cluster.costs.copy / horizon, _LEAST_GAIN * before / present.size)
        best, best_gain = present, 0.0
        for layout in self._candidates(load, present):
            moved = int(_arrivals(layout, present).sum())
            gain = before - layer_time(layout, expert_time, cluster, pairs) - price * moved
            if gain > best_gain:
                best, best_gain = layout.copy(), gain
        return _in_present_rows(best, present) if best_gain > least_gain else present

    def _candidates(self, load: Floats, present: Indices) -> Iterator[Indices]:
        """Layouts ever further from `present`: by swaps alone, and then by new bridges and swaps."""
        experts, room = len(load), (present >= 0).sum(1)
        if all(len(set(held[held >= 0])) == rows for held, rows in zip(present, room, strict=True)):
            time = row_times(present, expected_time(load[None], self.cluster.costs.read))[0]
            yield from _descent(present.copy(), time, np.ones(experts, bool))
        if room.sum() > experts:
            layout, time = bridged(load, present, room, self.cluster)
            yield layout
            yield from _descent(layout, time, copies_in(layout, experts) == 1)


def _descent(layout: Indices, time: Floats, may_move: Mask) -> Iterator[Indices]:
    """`layout`, changed in place, after 1, 2, 3, 4, 6, 9, 13 ... swaps. The first swaps gain the most."""
    swaps = 0
    while made := even_out(layout, time, may_move, max(swaps // 2, 1)):
        swaps += made
        yield layout


def _arrivals(layout: Indices, present: Indices) -> Mask:
    """[ranks, standing]: whether a row of `layout` holds an expert that its rank does not have at `present`."""
    return np.asarray((layout[:, :, None] != present[:, None, :]).all(2))


def _in_present_rows(layout: Indices, present: Indices) -> Indices:
    """The same experts on each rank, with the new ones in the rows that the others have left."""
    aligned = present.copy()
    for held, wanted in zip(aligned, layout, strict=True):
        coming, left = wanted.tolist(), []
        for row, expert in enumerate(held):
            if expert in coming:
                coming.remove(expert)
            else:
                left.append(row)
        held[left] = coming
    return aligned
