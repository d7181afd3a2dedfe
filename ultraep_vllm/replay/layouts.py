"""Where the experts stand in a replay."""

import numpy as np

from ultraep_vllm.placement.rehoming import choose_layout
from ultraep_vllm.placement.simulation import Cluster
from ultraep_vllm.replay.policies import Server
from ultraep_vllm.report import Counts
from ultraep_vllm.runtime.expert_map import Layout, linear_homes
from ultraep_vllm.runtime.history import Traffic
from ultraep_vllm.traces import Trace


def unbalanced_homes(trace: Trace, ranks: int) -> Counts:
    """[layers, experts]. Homes that a server has moved are already balanced, so they are no baseline."""
    recording, home = trace.recording, linear_homes(len(trace.layers), trace.experts, ranks)
    if recording.home is not None and recording.ranks == ranks and not recording.has_mover:
        home[:] = recording.home
    return home


def start_server(trace: Trace, cluster: Cluster, history: Traffic | None) -> Server:
    if history is not None:
        return Server(cluster, {0: choose_layout(history, cluster)}, history)
    recording, first = trace.recording, Layout.of_homes(unbalanced_homes(trace, cluster.ranks), cluster.ranks).expert
    shape = cluster.ranks, cluster.domain_size, cluster.redundant
    if shape == (recording.ranks, recording.domain_size, recording.redundant):
        # A server's moves follow from small batches and from its mover's timing too, so only its record can tell them.
        return Server(cluster, recording.layouts or {0: first})
    if cluster.redundant:  # vLLM starts with every expert in order, and then the first ones again
        held = np.arange(trace.experts + cluster.redundant, dtype=np.int32) % trace.experts
        first = np.tile(held.reshape(cluster.ranks, -1), (len(trace.layers), 1, 1))
    return Server(cluster, {0: first}, rehomes=True)
