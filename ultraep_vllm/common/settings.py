"""The settings that the balancer runs with, once the user's config, the model and the measurements are combined."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ultraep_vllm.common.arrays import FloatArray
from ultraep_vllm.common.costs import Costs

Mode = Literal["ultraep", "observe", "none"]
ControlMode = Literal["ultraep", "observe"]  # A running server can switch between these.
# How a batch of `min_tokens` or more is remapped. Under "auto" the cost model chooses, for each layer.
RouteSetting = Literal["auto", "plan", "table"]


@dataclass(frozen=True)
class ResolvedSettings:
    """Everything that a balancing decision depends on, apart from the load. It is the same on every rank.

    A server makes this object at start, and makes another when its clocks correct the costs or the speeds. It goes
    into the reports and the traces, so the dashboard and `ultraep replay` decide as the server does.
    """

    num_ranks: int
    num_slots: int  # The replica slots on each rank.
    domain_size: int  # The number of consecutive ranks that can read each other's memory.
    costs: Costs = field(default_factory=Costs)
    prefetch: bool = True
    num_redundant: int = 0  # The redundant experts of one layer, over all ranks.
    top_k: int = 1
    min_tokens: int = 0  # A smaller batch, counted over all ranks, does not use the replica slots.
    route: RouteSetting = "plan"
    is_min_tokens_given: bool = True  # Otherwise `min_tokens` follows the costs, as calibration refines them.
    adapts: bool = False  # Whether the server runs trials, and changes its costs and `rank_speed` by its clocks.
    has_control: bool = False  # Whether a client may switch the mode.
    # If the expert kernel routes by groups of this many experts, a layout must keep each group in one run of ids.
    router_group_size: int | None = None
    # Whether all ranks have one copy of the whole batch's ids, as after an all-gather. Tensor-parallel ranks do not.
    has_gathered_ids: bool = True
    # Without gathered ids, the small batches of these buckets agree on their active experts by an all-reduce.
    agreeing_buckets: tuple[int, ...] = ()
    waterfill_per_load: float = 0  # Under Waterfill: the shared expert's work, as a share of the routed load.
    rank_speed: tuple[float, ...] = ()  # It is under 1 for each persistently slow rank, and empty if there is none.

    @property
    def num_domains(self) -> int:
        return self.num_ranks // self.domain_size

    def can_choose_copies(self, bucket: int) -> bool:
        """Whether a small batch may choose among an expert's copies. All ranks must know the same active experts."""
        return self.num_redundant > 0 and (self.has_gathered_ids or bucket in self.agreeing_buckets)

    @property
    def speeds(self) -> FloatArray:
        """[ranks]."""
        return np.array(self.rank_speed) if self.rank_speed else np.ones(self.num_ranks)
