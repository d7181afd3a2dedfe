"""The costs that only a started balancer or a whole model shows: a plan's time, and the window of a prefetch."""

import math
import statistics
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ultraep_vllm.runtime.balancer import Observer
from ultraep_vllm.runtime.group import Group
from ultraep_vllm.runtime.store import synchronize
from ultraep_vllm.runtime.tuning import HEAD_START_CYCLES, REPEATS, Tuning, default_min_tokens, seconds, typical

_MOST_TIMED_TOKENS = 8192


def calibrate_plan(
    banks: Sequence[Observer],
    group: Group,
    plan: Callable[[torch.Tensor], object],
    tokens: int,
    *,
    is_captured: bool,
) -> None:
    """Time `plan(ids)`, which routes so many of this rank's tokens by a plan, and put that in the cost model."""
    recorder = banks[0].router.recorder
    tuning, experts = recorder.tuning, recorder.map.experts
    # An even load needs no copy, whose time the cost model counts apart.
    pairs = torch.arange(min(tokens, _MOST_TIMED_TOKENS) * tuning.top_k, dtype=torch.int32, device=group.device)
    ids = (pairs % experts).view(-1, tuning.top_k)

    def layer() -> None:
        banks[0].router.choose(0, len(ids), must_plan=True)
        plan(ids)
        banks[0].wait_for_slots()

    group.barrier()
    taken = seconds(group, layer)
    if group.device.type == "cuda" and not is_captured:
        taken += typical(timeit.repeat(layer, repeat=1 + REPEATS, number=1), group.device)
        synchronize(group.device)
    # The other ranks' times include their wait for the last to reach a collective.
    costs = replace(tuning.costs, plan=min(group.gather(taken)) / tuning.costs.pair_seconds)
    least = tuning.min_tokens if tuning.always_plans else default_min_tokens(costs, group.size, experts, tuning.top_k)
    adopt(banks, replace(tuning, costs=costs, min_tokens=least))


class Gaps:
    """In one forward pass, the device's time from each `open` to the first `close` after it."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu, self._marks = device.type == "cuda", list[Any]()

    def open(self) -> None:
        if self._on_gpu:
            torch.cuda._sleep(HEAD_START_CYCLES)
        self._marks.append(self._now())

    def close(self) -> None:
        if len(self._marks) % 2:
            self._marks.append(self._now())

    def seconds(self) -> list[float]:
        if self._on_gpu:
            torch.cuda.synchronize()
        gaps = zip(self._marks[::2], self._marks[1::2], strict=False)
        return [start.elapsed_time(end) / 1000 if self._on_gpu else end - start for start, end in gaps]

    def _now(self) -> Any:
        if self._on_gpu:
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        return time.perf_counter()


def calibrate_window(banks: Sequence[Observer], group: Group, passes: Sequence[tuple[int, list[float]]]) -> None:
    """Put the window in the cost model. Each pass gives its tokens over all ranks, and this rank's `Gaps.seconds`."""
    tuning, hidden = banks[0].router.recorder.tuning, dict[float, float]()
    for ranks in zip(*group.gather(passes), strict=True):
        load = ranks[0][0] * tuning.top_k / group.size
        # A gap includes the wait for the layer's busiest rank, so that rank's is the shortest and the true one.
        gap = statistics.median(map(min, zip(*(gaps for _, gaps in ranks), strict=True)))
        hidden[load] = min(hidden.get(load, math.inf), gap * tuning.overlap / tuning.costs.pair_seconds)
    window, slope = line_under(hidden)
    adopt(banks, replace(tuning, costs=replace(tuning.costs, window=window, window_per_load=slope)))


def line_under(points: Mapping[float, float]) -> tuple[float, float]:
    """The intercept and the slope, neither negative, of a line that follows the points and is above none."""
    first, last = min(points), max(points)
    rise = (points[last] - points[first]) / (last - first) if last > first else 0
    slope = max(min(rise, *(y / x for x, y in points.items())), 0)
    return max(min(y - slope * x for x, y in points.items()), 0), slope


def adopt(banks: Sequence[Observer], tuning: Tuning) -> None:
    """Route by `tuning` from now on, with no history. Graphs of before, such as a memory profile's, must be gone."""
    banks[0].router.recorder.settle()
    banks[0].router.recorder.tuning = tuning
    for balancer in banks:
        balancer.router.forecasts.unpin()
        balancer.router.forget()
