"""Choose the standing layout: bridges first, and then the other experts around them, so that all ranks take as long."""

import numpy as np

from ultraep_vllm.placement.bridges import count_copies, place_bridges
from ultraep_vllm.placement.packing import Floats, Indices
from ultraep_vllm.placement.simulation import Cluster
from ultraep_vllm.placement.swaps import even_out, fill
from ultraep_vllm.report import Table
from ultraep_vllm.runtime.history import Traffic

# An expert's load in the coming batches, over its load in the history, and how likely each is.
_SCALES, _CHANCES = np.array([0.5, 1, 1.5, 4]), np.array([0.3, 0.42, 0.25, 0.03])
_LOYALTY = 1.5  # a bridge that stands gives way only to an expert that is this much hotter


def choose_layout(traffic: Traffic, cluster: Cluster) -> Table:
    """The best layout [layers, ranks, standing], whatever stands now. Where the rows do not divide, the last are -1."""
    experts = traffic.load.shape[1]
    if cluster.redundant < 0:
        raise ValueError(f"the number of redundant experts must be 0 or more, got {cluster.redundant}")
    each, more = divmod(experts + cluster.redundant, cluster.ranks)
    room = each + (np.arange(cluster.ranks) < more)
    layouts = []
    for load in traffic.load:
        layout, time = bridged(load, np.full((cluster.ranks, room[0]), -1), room, cluster)
        even_out(layout, time, copies_in(layout, experts) == 1, layout.size)
        layouts.append(layout)
    return np.array(layouts, np.int32)


def bridged(load: Floats, present: Indices, room: Indices, cluster: Cluster) -> tuple[Indices, Floats]:
    """One layer with the bridges that `load` calls for, and otherwise much like `present`; and each row's time."""
    read = cluster.costs.read
    copies = count_copies(load, copies_in(present, len(load)), int(room.sum()), cluster.ranks, _LOYALTY)
    layout = place_bridges(present, room, load, copies, cluster.domain_size)
    # The table splits an expert only into parts that are worth a read. Its other copies lie idle, on the fullest ranks.
    parts = np.clip(load // read if read else copies, 1, copies_in(layout, len(load)).clip(1)).astype(np.int64)
    part_time = expected_time(load / parts, read)
    time = np.where(layout >= 0, part_time[layout], 0)
    for expert in np.flatnonzero(parts < copies):
        ranks, rows = np.nonzero(layout == expert)
        idle = np.argsort(time[ranks].sum(1), kind="stable")[parts[expert] :]
        time[ranks[idle], rows[idle]] = 0
    fill(layout, time, present, room, part_time)
    return layout, time


def expected_time(load: Floats, read: float) -> Floats:
    """A row's mean time at this mean load. It takes at least a read, but not in a batch that gives it no pair."""
    pairs = load[..., None] * _SCALES
    return np.asarray((np.maximum(pairs, -read * np.expm1(-pairs)) * _CHANCES).sum(-1))


def copies_in(layout: Indices, experts: int) -> Indices:
    return np.bincount(layout[layout >= 0], minlength=experts)
