"""The policies that a replay compares. No policy sees a step before it serves it.

`loads` is always [steps, layers, experts], and `home_rank` is [layers, experts], each expert's rank with no balancing.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from ultraep_vllm.common.arrays import BoolArray, FloatArray, Int32Array, Int64Array, sum_into
from ultraep_vllm.common.report import concatenate
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.hardware import GpuSpec, ModelShape
from ultraep_vllm.core.history import LoadSummary
from ultraep_vllm.core.kernel_times import kernel_time
from ultraep_vllm.core.layout import Layout, linear_homes
from ultraep_vllm.placement.eplb import place_replicas
from ultraep_vllm.placement.homes import MovingAverage, choose_homes
from ultraep_vllm.placement.layout_search import choose_layout
from ultraep_vllm.placement.rebalance_policy import CHECK_INTERVAL, FIRST_CHECK_STEP, RebalancePolicy
from ultraep_vllm.replay.plans_file import PlansFile
from ultraep_vllm.replay.simulation import Outcome, Simulation
from ultraep_vllm.traces import Trace

# Each policy's name in the JSON, and its title in the reports.
POLICY_TITLES = {
    "none": "no balancing",
    "eplb": "--enable-eplb",
    "ultraep": "--moe-balancer ultraep",
    "placement": "--moe-balancer ultraep with a placement",
    "tensor_parallel": "tensor-parallel experts",
}
# These are vLLM's defaults. Its first rearrangement comes after a quarter of the interval.
_EPLB_INTERVAL = 3000
_EPLB_WINDOW = 1000
EPLB_FIRST_STEP = _EPLB_INTERVAL // 4


class Policy(Protocol):
    """Each of a trace's steps goes, in order, to one of these methods."""

    def run(self, loads: Int32Array) -> Outcome: ...

    def skip(self, loads: Int32Array) -> None:
        """Learn from these steps, but do not simulate them."""


class NoBalancingPolicy:
    """Stock vLLM: each expert has one copy, which never moves."""

    def __init__(self, settings: ResolvedSettings, home_rank: Int64Array) -> None:
        self._settings = settings
        self._num_layers, self._num_experts = home_rank.shape
        # Both are [layers, physical experts].
        self._physical_to_logical = np.tile(np.arange(self._num_experts), (self._num_layers, 1))
        self._physical_to_rank = home_rank

    def run(self, loads: Int32Array) -> Outcome:
        num_ranks = self._settings.num_ranks
        num_copies = sum_into(self._num_experts, self._physical_to_logical, np.ones(self._physical_to_logical.shape))
        pairs = np.take_along_axis(loads / num_copies, self._physical_to_logical[None], 2)
        rank_load = sum_into(num_ranks, self._physical_to_rank, pairs)
        rank_time = sum_into(num_ranks, self._physical_to_rank, self._settings.costs.row_time(pairs))
        return Outcome.without_slots(rank_load, rank_time.max(2))

    def skip(self, loads: Int32Array) -> None:
        pass


class TensorParallelPolicy:
    """vLLM without expert parallelism. Each rank has a slice of every expert, and so handles every pair."""

    def __init__(self, settings: ResolvedSettings, model: ModelShape, gpu: GpuSpec) -> None:
        self._num_ranks = settings.num_ranks
        self._slice = kernel_time(model, gpu, num_shards=settings.num_ranks)
        self._pair_seconds = kernel_time(model, gpu).pair

    def run(self, loads: Int32Array) -> Outcome:
        rank_load = np.repeat(loads.sum(2, keepdims=True) / self._num_ranks, self._num_ranks, 2)
        return Outcome.without_slots(rank_load, self._slice.expert_seconds(loads).sum(2) / self._pair_seconds)

    def skip(self, loads: Int32Array) -> None:
        pass


class EplbPolicy(NoBalancingPolicy):
    """vLLM's `--enable-eplb`, with as many redundant experts as ours. An expert's copies share its load evenly."""

    def __init__(
        self, settings: ResolvedSettings, home_rank: Int64Array, num_groups: int | None, history_load: FloatArray | None
    ) -> None:
        """history_load: [layers, experts]. If it is given, the experts are arranged for it, and never again."""
        super().__init__(settings, home_rank)
        is_hierarchical = num_groups is not None and num_groups % settings.num_domains == 0
        self._num_groups = num_groups if num_groups and is_hierarchical else 1
        self._num_nodes = settings.num_domains if is_hierarchical else 1
        num_static = math.ceil((self._num_experts + settings.num_redundant) / settings.num_ranks)
        # A rank can hold each of its node's experts only once.
        self._num_static = min(num_static, self._num_experts // self._num_nodes)
        self.num_redundant = self._num_static * settings.num_ranks - self._num_experts
        self.num_moves = 0
        self._step = 0
        self._window_load = np.zeros(home_rank.shape)
        self._next_rearrangement: float = EPLB_FIRST_STEP
        if history_load is not None:
            self._rearrange(history_load)
            self.num_moves = 0
            self._next_rearrangement = math.inf
        elif self.num_redundant > 0:
            self._use(np.tile(_in_vllms_first_order(self._num_experts, self.num_redundant), (self._num_layers, 1)))

    def run(self, loads: Int32Array) -> Outcome:
        run = super().run
        return Outcome.concatenate([run(part) for part in self._between_rearrangements(loads)])

    def skip(self, loads: Int32Array) -> None:
        for _ in self._between_rearrangements(loads):
            pass

    def _between_rearrangements(self, loads: Int32Array) -> Iterator[Int32Array]:
        """Yield each run of steps while its layout is in place."""
        for part in split_before(loads, self._step, lambda step: step % _EPLB_INTERVAL == EPLB_FIRST_STEP):
            if self._step == self._next_rearrangement:
                self._rearrange(self._window_load)
                self._window_load.fill(0)
                self._next_rearrangement += _EPLB_INTERVAL
            is_in_window = self._step + np.arange(len(part)) >= self._next_rearrangement - _EPLB_WINDOW
            self._window_load += part[is_in_window].sum(0)
            self._step += len(part)
            yield part

    def _rearrange(self, load: FloatArray) -> None:
        num_ranks = self._settings.num_ranks
        num_physical = self._num_static * num_ranks
        held_before = self._is_held()
        self._use(place_replicas(load.astype(np.float32), num_physical, self._num_groups, self._num_nodes, num_ranks))
        self.num_moves += int((self._is_held() & ~held_before).sum())

    def _use(self, physical_to_logical: NDArray[np.integer]) -> None:
        self._physical_to_logical = physical_to_logical.astype(np.int64)
        rank_of_physical = np.repeat(np.arange(self._settings.num_ranks), self._num_static)
        self._physical_to_rank = np.tile(rank_of_physical, (self._num_layers, 1))

    def _is_held(self) -> BoolArray:
        """[layers, ranks, experts]."""
        is_held = np.zeros((self._num_layers, self._settings.num_ranks, self._num_experts), bool)
        layers = np.arange(self._num_layers)[:, None]
        is_held[layers, self._physical_to_rank, self._physical_to_logical] = True
        return is_held


class PlacementPolicy:
    """Our balancer with a placement file, and so with no redundant experts. A file never changes."""

    def __init__(
        self,
        settings: ResolvedSettings,
        home_rank: Int64Array,
        num_groups: int | None,
        history_load: FloatArray | None,
        restart_step: int,
    ) -> None:
        """The file is made from `history_load`, or else from the steps before `restart_step`. No call may span that."""
        self._settings = settings
        self._num_groups = num_groups
        self._simulation = Simulation(replace(settings, num_redundant=0), home_rank)
        self._average = MovingAverage(*home_rank.shape)
        self._restart_step = restart_step if history_load is None else 0
        if history_load is not None:
            self._place(history_load)

    def run(self, loads: Int32Array) -> Outcome:
        outcome = self._simulation.run(loads)
        self._record(loads)
        return outcome

    def skip(self, loads: Int32Array) -> None:
        self._simulation.skip(loads)
        self._record(loads)

    def _record(self, loads: Int32Array) -> None:
        if self._average.num_steps < self._restart_step:
            self._average.add(loads)
            if self._average.num_steps == self._restart_step:
                self._place(self._average.load)

    def _place(self, load: FloatArray) -> None:
        """Take the homes that `ultraep place` would choose for `load` [layers, experts]."""
        num_ranks = self._settings.num_ranks
        home_rank = choose_homes(
            load, num_ranks=num_ranks, domain_size=self._settings.domain_size, num_groups=self._num_groups
        )
        self._simulation.layout_state.publish(Layout.from_home_ranks(home_rank, num_ranks).physical_to_logical)


class BalancerPolicy:
    """`--moe-balancer ultraep`.

    Attributes:
        plans_file: if it is set, it gets the record of every batch.
    """

    def __init__(
        self,
        settings: ResolvedSettings,
        step_to_layout: Mapping[int, Int32Array],
        history: LoadSummary | None = None,
        *,
        rebalances: bool = False,
    ) -> None:
        """
        step_to_layout: each layout [layers, ranks, static], under the step at which it takes effect.
        rebalances: only the first layout is given, and the server's rebalance policy chooses the later ones.
        """
        self._settings = settings
        self._step_to_layout = step_to_layout
        self._rebalances = rebalances
        self._simulation = Simulation(settings, step_to_layout[0], history)
        self._step = 0
        self._has_skipped_a_check = False
        self.plans_file: PlansFile | None = None

    @classmethod
    def for_trace(
        cls, trace: Trace, settings: ResolvedSettings, home_rank: Int64Array, history: LoadSummary | None
    ) -> Self:
        """With one layout from the history, or else with the recorded layouts, or else rebalancing as a server does."""
        if history is not None:
            return cls(settings, {0: choose_layout(history, settings)}, history)

        first_layout = Layout.from_home_ranks(home_rank, settings.num_ranks).physical_to_logical
        recorded = trace.recording.settings
        if recorded is not None and _have_same_layouts(recorded, settings):
            # A server's moves also depend on its small batches and on EPLB's timing, so they cannot be recomputed.
            return cls(settings, trace.recording.layouts or {0: first_layout})

        if settings.num_redundant > 0:
            in_order = _in_vllms_first_order(trace.num_experts, settings.num_redundant)
            first_layout = np.tile(in_order.reshape(settings.num_ranks, -1), (len(trace.layers), 1, 1))
        return cls(settings, {0: first_layout}, rebalances=True)

    @property
    def layout(self) -> Int32Array:
        """[layers, ranks, static]: each static expert's logical expert now."""
        return self._simulation.layout_state.layout.physical_to_logical

    def run(self, loads: Int32Array) -> Outcome:
        records = []
        for part in split_before(loads, self._step, self._may_rearrange_before):
            if self._may_rearrange_before(self._step) or self._has_skipped_a_check:
                self._simulation.layout_state.publish(self._next_layout())
                self._has_skipped_a_check = False
            records.append(self._simulation.batches(part))
            self._step += len(part)
        batches = concatenate(records)
        if self.plans_file is not None:
            self.plans_file.add(batches)
        return Outcome.from_records(batches, self._settings.costs)

    def skip(self, loads: Int32Array) -> None:
        self._simulation.skip(loads)
        self._has_skipped_a_check |= any(map(self._may_rearrange_before, range(self._step, self._step + len(loads))))
        self._step += len(loads)

    def _may_rearrange_before(self, step: int) -> bool:
        if self._rebalances:
            return step >= FIRST_CHECK_STEP and (step - FIRST_CHECK_STEP) % CHECK_INTERVAL == 0
        return step > 0 and step in self._step_to_layout

    def _next_layout(self) -> Int32Array:
        if self._rebalances:
            return RebalancePolicy(self._settings).rearranged(self._simulation.recorder.load_summary(), self.layout)
        return self._step_to_layout[max(step for step in self._step_to_layout if step <= self._step)]


def unbalanced_homes(trace: Trace, num_ranks: int) -> Int64Array:
    """Each expert's rank [layers, experts] with no balancing: the recorded homes, or else vLLM's linear placement.

    If the server moved its experts, its homes are already balanced, and so they are no baseline.
    """
    recording = trace.recording
    home_rank = linear_homes(len(trace.layers), trace.num_experts, num_ranks)
    has_same_ranks = recording.settings is not None and recording.settings.num_ranks == num_ranks
    if recording.home is not None and has_same_ranks and not recording.can_rearrange:
        home_rank[:] = recording.home
    return home_rank


def split_before(loads: Int32Array, first_step: int, is_boundary: Callable[[int], bool]) -> Iterator[Int32Array]:
    """Split `loads` [steps, ...], which begin at `first_step`, so that each boundary step begins a part."""
    indices = [index for index in range(1, len(loads)) if is_boundary(first_step + index)]
    yield from np.split(loads, indices)


def _in_vllms_first_order(num_experts: int, num_redundant: int) -> Int32Array:
    """vLLM starts with every expert in order, followed by the first ones again."""
    return np.arange(num_experts + num_redundant, dtype=np.int32) % num_experts


def _have_same_layouts(one: ResolvedSettings, other: ResolvedSettings) -> bool:
    """Whether a layout that was made under one of these settings suits the other."""
    return (
        one.num_ranks == other.num_ranks
        and one.domain_size == other.domain_size
        and one.num_redundant == other.num_redundant
    )
