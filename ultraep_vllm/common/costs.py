"""The costs behind every balancing decision, in serving, training and replay."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

# These are the costs that `ultraep doctor` writes to a file and `ultraep replay --costs` reads.
COST_NAMES = ("read", "copy", "plan", "plan_fixed", "shared_per_load", "shared_min_load", "window", "window_per_load")
# Assumed where no model runs: the dense work between two layers' experts, as a share of the mean rank's load.
MODELLED_WINDOW_PER_LOAD = 0.8


@dataclass(frozen=True)
class Costs:
    """Times, in units of one token-expert pair: the time that one more token takes in one expert.

    A *round* is the time of one expert's copy on the busiest link.
    """

    copy: int = 0  # Copying one expert over one link.
    read: float = 0  # Reading one expert's weights from the rank's own memory.
    plan: float = 0  # Running the kernels that count, plan and remap one layer.
    # The part of `plan` that nothing hides: its collectives. A CUDA graph pays it even while its plan is switched off.
    plan_fixed: float = 0
    agreement: float = 0  # Marking a small batch's active experts, and summing the marks over the ranks.
    # The shared expert hides `shared_per_load * mean_load` of the rest of a plan, and of its on-demand copies.
    shared_per_load: float = 0
    # Up to this mean load it hides nothing, because vLLM runs it on a stream of its own.
    shared_min_load: float = 0
    # A prefetch overlaps the work between two layers' experts, which takes `window + window_per_load * mean_load`.
    window: float = 0
    window_per_load: float = 0
    # A smaller mean load has no window. Such batches may run in full CUDA graphs, where a prefetch was not hidden.
    min_window_load: float = 0
    relay: bool = True  # Whether new replicas of one expert forward parts of it to each other.
    pair_seconds: float = 0  # The unit itself, in seconds. It is 0 if it is unknown.
    overlap: float = 0  # The fraction of a prefetch's time that is saved by running it beside other work.
    copy_seconds: float | None = None  # The measurement behind `copy`, before rounding. None if `copy` was given.
    expert_overhead_seconds: float = 0  # What the kernel spends on each expert in a large batch, beyond its read.

    def in_unit(self, pair_seconds: float) -> Self:
        """The same times, if a pair takes this long. Costs that the user gave in pairs keep their values."""
        if self.copy_seconds is None:
            return replace(self, pair_seconds=pair_seconds)
        scale = self.pair_seconds / pair_seconds
        return replace(
            self,
            copy=math.ceil(self.copy_seconds / pair_seconds),
            read=self.read * scale,
            plan=self.plan * scale,
            plan_fixed=self.plan_fixed * scale,
            agreement=self.agreement * scale,
            shared_per_load=self.shared_per_load * scale,
            window=self.window * scale,
            window_per_load=self.window_per_load * scale,
            pair_seconds=pair_seconds,
        )

    @property
    def planner_copy(self) -> int:
        """The copy cost for the planner. At 0 it would fill spare slots with replicas that take no load."""
        return max(self.copy, 1)

    def planner_copy_at(self, mean_load: float, num_slots: int) -> int:
        """`planner_copy`, less what the shared expert hides of each round if a plan fills all of a rank's slots."""
        rounds = max(num_slots, 1)
        exposed_copy_time = self.plan_delay(rounds, mean_load) - self.plan_delay(0, mean_load)
        return max(round(exposed_copy_time / rounds), 1)

    def row_time(self, pairs: Any) -> Any:
        """The time of a physical expert with this load. With any load, it must at least read its weights."""
        return np.maximum(pairs, self.read) * (pairs > 0)

    def window_at(self, mean_load: Any) -> Any:
        """How long a prefetch is hidden."""
        return (self.window + self.window_per_load * mean_load) * (mean_load >= self.min_window_load)

    def hidden_rounds(self, mean_load: float) -> int:
        """The most rounds of prefetching that do not delay a layer."""
        return int(self.window_at(mean_load) // self.planner_copy)

    def delay(self, rounds: Any, mean_load: Any) -> Any:
        """How long a layer waits for a prefetch of this many rounds."""
        return np.maximum(self.copy * rounds - self.window_at(mean_load), 0)

    def plan_delay(self, rounds: Any, mean_load: Any) -> Any:
        """How long a layer's experts wait for a plan with this many rounds of on-demand copies."""
        beside_shared_expert = self.plan - self.plan_fixed + self.copy * rounds
        hidden = self.shared_per_load * mean_load * (mean_load > self.shared_min_load)
        return self.plan_fixed + np.maximum(beside_shared_expert - hidden, 0)

    def break_even(self, imbalance_removed: float, num_ranks: int, num_experts: int, top_k: int) -> int:
        """The batch size, in tokens over all ranks, from which a plan with one round of copies saves time."""
        load_if_exposed = (self.plan + self.copy) / imbalance_removed
        load_if_hidden = max(
            (self.plan + self.copy) / (imbalance_removed + self.shared_per_load),
            self.plan_fixed / imbalance_removed,
            self.shared_min_load,
        )
        load_to_repay = min(load_if_exposed, load_if_hidden)
        pairs_to_repay = load_to_repay * num_ranks
        # In a smaller batch most experts only wait for their weights, so moving load saves nothing.
        pairs_to_be_compute_bound = self.read * num_experts
        return math.ceil(max(pairs_to_repay, pairs_to_be_compute_bound) / top_k)

    def prefetch_break_even(self, hottest: float, num_ranks: int, num_experts: int, top_k: int) -> float:
        """The batch size from which it pays to prefetch a replica of an expert with `hottest` times the mean load."""
        uncovered = max(self.planner_copy - self.window, 0)
        if uncovered and not self.window_per_load:
            return math.inf
        pairs_to_hide_copy = uncovered / self.window_per_load * num_ranks if uncovered else 0
        # The expert and its replica each read the weights, so each needs at least a read's worth of load.
        pairs_to_split = 2 * self.read * num_experts / hottest
        return math.ceil(max(pairs_to_hide_copy, self.min_window_load * num_ranks, pairs_to_split) / top_k)
