"""The rebalance check, in which the ranks choose the next layout while their steps go on.

The ranks share out the layers, and each runs the policy in a thread. They agree by all-reduces that start in one step
and are read a fixed number of steps later. So no step waits, and every rank still gets the answer in the same step.

A layout here is `Layout.physical_to_logical`: int32 [layers, ranks, static], with -1 in an unused row.
"""

from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import repeat

import numpy as np

from ultraep_vllm.balancer.recorder import LoadRecorder
from ultraep_vllm.common.arrays import Int32Array
from ultraep_vllm.common.report import RebalanceStatus
from ultraep_vllm.core.history import LoadSummary
from ultraep_vllm.distributed.group import ExpertParallelGroup
from ultraep_vllm.placement.rebalance_policy import CHECK_INTERVAL, FIRST_CHECK_STEP, RebalancePolicy, move_price
from ultraep_vllm.placement.router_groups import GroupKeepingPolicy

# An all-reduce gets this many steps to end, and one more for every so many ranks, because gloo sends it round a ring.
_MIN_LAG_STEPS = 2
_RANKS_PER_LAG_STEP = 16


class RebalanceChecker:
    """There is one on each rank. Its generators read as a rank's story, in which each `yield` ends a step."""

    def __init__(
        self,
        group: ExpertParallelGroup,
        recorder: LoadRecorder,
        move_seconds: float | None,
        *,
        is_async: bool,
        first_check_step: int = FIRST_CHECK_STEP,
        interval: int = CHECK_INTERVAL,
    ) -> None:
        self._group = group
        self._recorder = recorder
        self._move_seconds = move_seconds
        self._is_async = is_async
        self._lag_steps = _MIN_LAG_STEPS + group.size // _RANKS_PER_LAG_STEP
        self._thread = ThreadPoolExecutor(1, "ultraep-rebalance-policy")
        self._num_steps = 0
        self._num_batches = 0  # These are the steps that were not dummy steps.
        self._next_check_step = first_check_step
        self._num_checks = 0
        self._is_checking = False
        self._steps = self._run_checks(first_check_step, interval)

        # numba compiles the policy on its first call, which should not be while requests wait.
        no_load = np.zeros((1, recorder.layout_state.num_experts))
        self._policy().rearranged(LoadSummary(no_load, 1), self._current_layout[:1])

    def step(self, is_dummy: bool = False) -> Int32Array | None:
        """Every rank calls this after every batch. Returns a new layout, on all ranks in the same step, or None.

        The caller must publish that layout before it calls again.
        """
        self._num_steps += 1
        self._num_batches += not is_dummy
        return next(self._steps)

    @property
    def status(self) -> RebalanceStatus:
        if self._is_checking:
            return RebalanceStatus("checking", 0, self._num_checks)
        num_steps = self._num_steps if self._num_checks else self._num_batches
        return RebalanceStatus("waiting", max(self._next_check_step - num_steps, 0), self._num_checks)

    @property
    def _current_layout(self) -> Int32Array:
        return self._recorder.layout_state.layout.physical_to_logical

    def _run_checks(self, first_check_step: int, interval: int) -> Iterator[Int32Array | None]:
        yield from self._wait_for_history(first_check_step)
        while True:
            self._next_check_step = self._num_steps + interval
            self._is_checking = True
            new_layout = yield from self._check()
            self._is_checking = False
            self._num_checks += 1
            yield new_layout
            yield from repeat(None, self._next_check_step - self._num_steps)

    def _wait_for_history(self, num_batches: int) -> Iterator[None]:
        """Wait until some rank has had so many batches. An idle data-parallel engine's dummy steps add no history."""
        yield from repeat(None, num_batches - 1)
        num_ready = 0
        while not num_ready:
            (num_ready,) = yield from self._count_ranks(self._num_batches >= num_batches)

    def _check(self) -> Generator[None, None, Int32Array | None]:
        """Returns the new layout, or None if no expert is to move."""
        current = self._current_layout
        choice = self._thread.submit(self._choose_changes, self._recorder.request_load_summary(), current)
        yield from repeat(None, self._lag_steps)

        while True:
            is_done = choice.done()
            has_changes = is_done and choice.result() is not None
            num_busy, num_with_changes = yield from self._count_ranks(not is_done, has_changes)
            if not num_busy:
                break
        if not num_with_changes:
            return None

        changes = choice.result()
        if changes is None:
            changes = np.zeros(current.shape, np.int32)
        yield from self._sum_over_ranks(changes)
        return current + changes

    def _count_ranks(self, *conditions: bool) -> Generator[None, None, list[int]]:
        """Returns, for each condition, the number of ranks on which it holds."""
        counts = np.array(conditions, np.int32)
        yield from self._sum_over_ranks(counts)
        return list(counts.tolist())

    def _sum_over_ranks(self, values: Int32Array) -> Iterator[None]:
        """Replace `values` by the sum of all ranks' values."""
        all_reduce = self._group.start_sum(values)
        yield from repeat(None, self._lag_steps)
        all_reduce.wait()

    def _choose_changes(self, history: Future[LoadSummary], current: Int32Array) -> Int32Array | None:
        """Runs in the thread. Returns what to add to `current` in this rank's layers, or None if that is nothing."""
        own_layers = slice(self._group.rank, None, self._group.size)
        own_summary = history.result().of_layers(own_layers)
        own_changes = self._policy().rearranged(own_summary, current[own_layers]) - current[own_layers]
        if not own_changes.any():
            return None
        changes = np.zeros(current.shape, np.int32)
        changes[own_layers] = own_changes
        return changes

    def _policy(self) -> RebalancePolicy | GroupKeepingPolicy:
        """Calibration may have changed the costs since the last check."""
        settings = self._recorder.settings
        if settings.router_group_size:
            return GroupKeepingPolicy(settings)
        move_time = None if self._move_seconds is None else self._move_seconds / settings.costs.pair_seconds
        return RebalancePolicy(settings, move_price(settings, move_time, is_async=self._is_async))
