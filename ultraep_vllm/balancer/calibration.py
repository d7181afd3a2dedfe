"""Measure the costs that need a running balancer or a whole model: a plan, an agreement and the prefetch overlap.

`tuning.py` has measured the others by then. Every rank calls these functions, and all end with the same costs.
"""

import math
import statistics
import time
import timeit
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ultraep_vllm.balancer.agreement import with_agreement
from ultraep_vllm.balancer.balancer import Balancer
from ultraep_vllm.balancer.routes import Route
from ultraep_vllm.balancer.tuning import HEAD_START_CYCLES, REPEATS, hidden_share, time_repeatedly, typical_time
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.cost_model import with_costs
from ultraep_vllm.core.layout import LayoutState
from ultraep_vllm.distributed.expert_store import synchronize
from ultraep_vllm.distributed.group import ExpertParallelGroup

_MAX_TIMED_TOKENS = 8192
_AGREEING_TOKENS = 32
_AGREEMENTS_IN_A_ROW = 8  # One alone is shorter than the error of a timing.

# A timed forward pass: its tokens over all ranks, and this rank's `OverlapStopwatch.seconds`.
TimedPass = tuple[int, list[float]]


def apply_settings(balancers: Sequence[Balancer], settings: ResolvedSettings) -> None:
    """Use these settings from now on, and drop the history. No graph that was captured before may be replayed."""
    recorder = balancers[0].remapper.recorder
    recorder.flush()
    recorder.settings = settings
    for balancer in balancers:
        balancer.remapper.forecasts.captured_routes.clear()
        balancer.remapper.reset()


def calibrate_pair_time(balancers: Sequence[Balancer], pair_seconds: float) -> None:
    """Change the unit of the costs, after the expert kernel has been timed again."""
    recorder = balancers[0].remapper.recorder
    settings = recorder.settings
    old = settings.costs
    # `window_per_load` is not yet a measured time.
    costs = replace(old.in_unit(pair_seconds), window_per_load=old.window_per_load)
    if old.copy_seconds is None:
        apply_settings(balancers, replace(settings, costs=costs))
    else:
        apply_settings(balancers, with_costs(settings, costs, recorder.layout_state.num_experts))


def calibrate_plan(
    balancers: Sequence[Balancer],
    group: ExpertParallelGroup,
    plan: Callable[[torch.Tensor], object],
    num_tokens: int,
    *,
    is_captured: bool,
) -> None:
    """Time `plan(topk_ids)` on `num_tokens` tokens of this rank, switched on and off, as the costs of a plan."""
    balancer = balancers[0]
    state = balancer.remapper.recorder.layout_state
    settings = balancer.remapper.recorder.settings
    topk_ids = skewed_ids(state, min(num_tokens, _MAX_TIMED_TOKENS), settings.top_k).to(group.device)

    # The replicas stay in their slots after the first repeat, so the time excludes copies, which have their own cost.
    def plan_one_layer() -> None:
        balancer.remapper.choose_route(0, len(topk_ids), must_plan=True)
        plan(topk_ids)
        balancer.wait_for_slots()

    def switched_off_plan() -> None:
        # No batch in bucket 0 is large, so its flag is always off.
        balancer.remapper.routes[0] = Route(0, is_large=True, is_planned=True, is_switched=True)
        plan(topk_ids)
        balancer.wait_for_slots()

    group.barrier()
    fixed_seconds = time_repeatedly(group, switched_off_plan)
    plan_seconds = time_repeatedly(group, plan_one_layer)
    if not is_captured:
        plan_seconds += _launch_seconds(group.device, plan_one_layer)
    # The quickest rank's time is the true one. The others' include their wait for it in a collective.
    plan_cost = min(group.gather(plan_seconds)) / settings.costs.pair_seconds
    fixed_cost = min(group.gather(fixed_seconds)) / settings.costs.pair_seconds
    costs = replace(settings.costs, plan=plan_cost, plan_fixed=min(fixed_cost, plan_cost))
    apply_settings(balancers, with_costs(settings, costs, state.num_experts))


def calibrate_agreement(balancers: Sequence[Balancer], group: ExpertParallelGroup, *, is_captured: bool) -> None:
    """Time an agreement on a small batch's active experts, and fix the sizes at which it pays."""
    remapper = balancers[0].remapper
    state = remapper.recorder.layout_state
    settings = remapper.recorder.settings
    topk_ids = skewed_ids(state, _AGREEING_TOKENS, settings.top_k).to(group.device)

    def agree_repeatedly() -> None:
        for _ in range(_AGREEMENTS_IN_A_ROW):
            remapper.agree(topk_ids)

    group.barrier()
    seconds = time_repeatedly(group, agree_repeatedly)
    if not is_captured:
        seconds += _launch_seconds(group.device, agree_repeatedly)
    cost = min(group.gather(seconds)) / _AGREEMENTS_IN_A_ROW / settings.costs.pair_seconds
    apply_settings(balancers, with_agreement(settings, cost, state.num_experts))


def _launch_seconds(device: torch.device, work: Callable[[], object]) -> float:
    """The host's time for the launches of `work`, which counts too outside a CUDA graph."""
    if device.type != "cuda":
        return 0
    seconds = typical_time(timeit.repeat(work, repeat=1 + REPEATS, number=1), device)
    synchronize(device)
    return seconds


def skewed_ids(state: LayoutState, num_tokens: int, top_k: int) -> torch.Tensor:
    """Expert ids, int32 [tokens, top_k], that give the planner real work. On an even load it would end at once.

    The experts' popularity follows Zipf's law, and the hottest experts are on the first ranks.
    """
    popularity = np.empty(state.num_experts)
    popularity[np.argsort(state.layout.logical_to_home[0])] = np.arange(1, state.num_experts + 1) ** -1.0
    ids = np.random.default_rng(0).choice(state.num_experts, (num_tokens, top_k), p=popularity / popularity.sum())
    return torch.tensor(ids, dtype=torch.int32, device="cpu")


class OverlapStopwatch:
    """A stopwatch on the device for the gaps between one layer's experts and the next's, where a prefetch can run.

    A gap lasts from `open` to the first `close` after it, less the time that the stopwatch was `paused`.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[list[Any]] = []  # For each gap: start, stop, start, stop and so on.
        self._is_running = False

    def open(self) -> None:
        if self._on_gpu:
            torch.cuda._sleep(HEAD_START_CYCLES)
        self._marks.append([self._now()])
        self._is_running = True

    def close(self) -> None:
        if self._is_running:
            self._marks[-1].append(self._now())
            self._is_running = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_running = self._is_running
        self.close()
        yield
        if was_running:
            self._marks[-1].append(self._now())
            self._is_running = True

    def seconds(self) -> list[float]:
        """The length of each closed gap."""
        if self._on_gpu:
            torch.cuda.synchronize()
        closed = self._marks[:-1] if self._is_running else self._marks
        return [sum(map(self._elapsed, marks[::2], marks[1::2])) for marks in closed]

    def _elapsed(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end) / 1000 if self._on_gpu else end - start)

    def _now(self) -> Any:
        if self._on_gpu:
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        return time.perf_counter()


def calibrate_kernel_prefetch(
    balancers: Sequence[Balancer],
    group: ExpertParallelGroup,
    plain: Sequence[TimedPass],
    with_prefetch: Sequence[TimedPass],
) -> bool:
    """Find whether the copy kernel's prefetch pays in full graphs. If not, batches of their sizes get no window.

    plain: passes of the largest batch that a full graph holds.
    with_prefetch: the same, with a prefetch of one expert and its reservation of SMs in each gap. It may be empty.
    """
    settings = balancers[0].remapper.recorder.settings
    costs = settings.costs
    ((mean_load, plain_gap),) = _gap_by_load(group, plain, settings.top_k).items()
    gap_with_prefetch = _gap_by_load(group, with_prefetch, settings.top_k).get(mean_load, math.inf)
    copy_seconds = costs.planner_copy * costs.pair_seconds
    # One window serves both kinds of prefetch.
    overlap = min(costs.overlap, hidden_share(plain_gap, copy_seconds, gap_with_prefetch))
    if plain_gap * overlap < copy_seconds:
        apply_settings(balancers, replace(settings, costs=replace(costs, min_window_load=mean_load + 1)))
        return False
    apply_settings(balancers, replace(settings, costs=replace(costs, overlap=overlap)))
    return True


def calibrate_overlap_time(
    balancers: Sequence[Balancer], group: ExpertParallelGroup, passes: Sequence[TimedPass]
) -> None:
    """Fit the prefetch overlap time as a linear function of the load."""
    settings = balancers[0].remapper.recorder.settings
    costs = settings.costs
    gap_by_load = _gap_by_load(group, passes, settings.top_k)
    overlap_time_by_load = {load: gap * costs.overlap / costs.pair_seconds for load, gap in gap_by_load.items()}
    intercept, slope = line_under(overlap_time_by_load)
    apply_settings(balancers, replace(settings, costs=replace(costs, window=intercept, window_per_load=slope)))


def _gap_by_load(group: ExpertParallelGroup, passes: Sequence[TimedPass], top_k: int) -> dict[float, float]:
    """The typical gap in seconds at each mean load. It is from the quickest pass, because another may have compiled."""
    passes_by_rank = group.gather(passes)
    gap_by_load: dict[float, float] = {}
    for index, (num_tokens, _) in enumerate(passes_by_rank[0]):
        gaps_by_rank = [rank_passes[index][1] for rank_passes in passes_by_rank]
        # A gap may include a wait for the layer's busiest rank. That rank's gap is the shortest, and the true one.
        gap = statistics.median(min(layer_gaps) for layer_gaps in zip(*gaps_by_rank, strict=True))
        mean_load = num_tokens * top_k / group.size
        gap_by_load[mean_load] = min(gap_by_load.get(mean_load, math.inf), gap)
    return gap_by_load


def line_under(points: Mapping[float, float]) -> tuple[float, float]:
    """The intercept and the slope, neither negative, of a line that follows the points and is above none of them."""
    first = min(points)
    last = max(points)
    overall_slope = (points[last] - points[first]) / (last - first) if last > first else 0
    steepest_through_origin = min(y / x for x, y in points.items())
    slope = max(min(overall_slope, steepest_through_origin), 0)
    intercept = max(min(y - slope * x for x, y in points.items()), 0)
    return intercept, slope
