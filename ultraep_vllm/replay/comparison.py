"""Take a trace through every policy, and sum up how each did."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from ultraep_vllm.common.arrays import FloatArray, Int32Array, Int64Array
from ultraep_vllm.replay.deployment import Deployment
from ultraep_vllm.replay.policies import (
    BalancerPolicy,
    EplbPolicy,
    NoBalancingPolicy,
    PlacementPolicy,
    Policy,
    TensorParallelPolicy,
    split_before,
)
from ultraep_vllm.replay.sampling import WARM_UP_STEPS, Sample, Use
from ultraep_vllm.replay.simulation import Outcome, Simulation

# The recommended number of slots is the least of these whose time, on the last few steps, is close to the best.
_SLOT_CHOICES = (1, 2, 4, 8)
_SLOT_TRIAL_STEPS = 8
_MAX_TIME_OVER_BEST = 1.005
_DECODE_STEPS = 4


class PolicyTotals:
    """One policy's sums over a trace. A *sample* is one layer in one step, and counts only if it had load."""

    def __init__(self, num_layers: int, num_ranks: int) -> None:
        self.samples_by_layer = np.zeros(num_layers)
        self.imbalance_sum_by_layer = np.zeros(num_layers)
        self.imbalance_by_step: list[float] = []
        self.worst_imbalance = 0.0
        self.rank_load = np.zeros((num_layers, num_ranks))
        self.copies = 0.0
        self.on_demand_copies = 0.0
        self.num_planned = 0.0
        # These two are in token-expert pairs.
        self.busiest_time = 0.0
        self.delay = 0.0

    def add(self, outcome: Outcome) -> None:
        imbalance = outcome.imbalance
        has_load = imbalance > 0
        self.samples_by_layer += has_load.sum(0)
        self.imbalance_sum_by_layer += imbalance.sum(0)
        self.imbalance_by_step += (imbalance.sum(1) / np.maximum(has_load.sum(1), 1)).tolist()
        self.worst_imbalance = max(self.worst_imbalance, float(imbalance.max()))
        self.rank_load += outcome.rank_load.sum(0)
        self.copies += float(outcome.copies.sum())
        self.on_demand_copies += float(outcome.on_demand_copies.sum())
        self.num_planned += float(outcome.is_planned.sum())
        self.busiest_time += float(outcome.busiest_time.sum())
        self.delay += float(outcome.delay.sum())

    @property
    def num_samples(self) -> float:
        return float(self.samples_by_layer.sum())

    @property
    def mean_pairs(self) -> float:
        """A sample's load over all ranks."""
        return float(self.rank_load.sum()) / self.num_samples

    @property
    def mean_imbalance(self) -> float:
        return float(self.imbalance_sum_by_layer.sum()) / self.num_samples

    @property
    def imbalance_by_layer(self) -> FloatArray:
        return np.asarray(self.imbalance_sum_by_layer / np.maximum(self.samples_by_layer, 1))


class Comparison:
    """All policies, side by side on the same steps.

    Attributes:
        totals: by policy, in the order of `POLICY_TITLES`.
        later_totals: the same for the second half of the steps.
        judged_steps: the numbers of the steps in `totals`.
    """

    def __init__(
        self,
        deployment: Deployment,
        balancer: BalancerPolicy,
        home_rank: Int64Array,
        *,
        num_steps: int,
        num_groups: int | None,
        history_load: FloatArray | None,
    ) -> None:
        """
        home_rank: [layers, experts], each expert's rank with no balancing.
        history_load: [layers, experts]. If it is given, EPLB and the placement are arranged for it, and never again.
        """
        settings = deployment.settings
        model = deployment.model
        self._settings = settings
        self._num_steps = num_steps
        self._num_layers = len(home_rank)
        self._balancer = balancer
        # vLLM's EPLB always follows the model's groups.
        eplb_groups = num_groups or (None if model is None else model.num_groups)
        self.eplb = EplbPolicy(settings, home_rank, eplb_groups, history_load)
        self._policies: dict[str, Policy] = {
            "none": NoBalancingPolicy(settings, home_rank),
            "eplb": self.eplb,
            "ultraep": balancer,
            "placement": PlacementPolicy(settings, home_rank, num_groups, history_load, restart_step=num_steps // 2),
        }
        if model is not None and deployment.can_split_experts:
            self._policies["tensor_parallel"] = TensorParallelPolicy(settings, model, deployment.gpu)
        self.totals = self._no_totals()
        self.later_totals = self._no_totals()
        self.judged_steps: list[int] = []
        self._last_loads = np.zeros((0, *home_rank.shape), np.int32)

    def run(self, chunks: Iterable[Int32Array], sample: Sample, on_progress: Callable[[int], object]) -> None:
        """
        chunks: the trace's loads, each [steps, layers, experts].
        on_progress: it is called with the number of steps that have just been done.
        """

        def is_boundary(step: int) -> bool:
            return step == self._num_steps // 2 or sample.use_of(step) != sample.use_of(step - 1)

        step = 0
        for chunk in chunks:
            for loads in split_before(chunk, step, is_boundary):
                self._run_steps(loads, step, sample.use_of(step))
                step += len(loads)
                on_progress(len(loads))
            self._last_loads = np.concatenate([self._last_loads, chunk[-_SLOT_TRIAL_STEPS:]])[-_SLOT_TRIAL_STEPS:]
        # EPLB's moves are rare, so a sample would miss them.
        self.totals["eplb"].copies = self.eplb.num_moves * len(self.judged_steps) / self._num_steps

    def decode(self, num_tokens: int, top_k: int) -> dict[str, PolicyTotals]:
        """Go on with a few batches of this size, which are drawn by the last steps' shares of the load."""
        load = self._last_loads.sum(0, np.float64)
        load[load.sum(1) == 0] = 1
        shape = (2 * WARM_UP_STEPS + _DECODE_STEPS, self._num_layers)
        loads = np.random.default_rng(0).multinomial(num_tokens * top_k, load / load.sum(1, keepdims=True), shape)
        totals = self._no_totals()
        for name, policy in self._policies.items():
            policy.run(loads[:-_DECODE_STEPS].astype(np.int32))
            totals[name].add(policy.run(loads[-_DECODE_STEPS:].astype(np.int32)))
        return totals

    def recommended_slots(self) -> int:
        slots_to_time = {}
        for num_slots in _SLOT_CHOICES:
            simulation = Simulation(replace(self._settings, num_slots=num_slots), self._balancer.layout)
            slots_to_time[num_slots] = simulation.run(self._last_loads).time
        max_time = min(slots_to_time.values()) * _MAX_TIME_OVER_BEST
        return min(num_slots for num_slots, time in slots_to_time.items() if time <= max_time)

    def _run_steps(self, loads: Int32Array, first_step: int, use: Use) -> None:
        for name, policy in self._policies.items():
            if use is Use.HISTORY:
                policy.skip(loads)
                continue
            outcome = policy.run(loads)
            if use is Use.JUDGED:
                self.totals[name].add(outcome)
                if first_step >= self._num_steps // 2:
                    self.later_totals[name].add(outcome)
        if use is Use.JUDGED:
            self.judged_steps += range(first_step, first_step + len(loads))

    def _no_totals(self) -> dict[str, PolicyTotals]:
        return {name: PolicyTotals(self._num_layers, self._settings.num_ranks) for name in self._policies}
