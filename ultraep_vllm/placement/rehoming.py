"""When the layout should change, and to what."""

from dataclasses import dataclass

from ultraep_vllm.placement.simulation import Cluster
from ultraep_vllm.report import Table
from ultraep_vllm.runtime.history import Traffic

FIRST_STEP = 32
EVERY = 256  # steps between later looks


def choose_layout(traffic: Traffic, cluster: Cluster) -> Table:
    """The best layout [layers, ranks, standing], whatever stands now."""
    raise NotImplementedError


@dataclass(frozen=True)
class Rehoming:
    cluster: Cluster

    def rearranged(self, traffic: Traffic, present: Table) -> Table:
        """`present` [layers, ranks, standing] after the moves that pay."""
        return present
