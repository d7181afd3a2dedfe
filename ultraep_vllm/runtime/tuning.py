"""Measure what a copy costs on this machine, and agree on it."""

import math
import statistics
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ultraep_kernels.stream import REPAIR_PROGRAMS, Bank, bind_stream
from ultraep_vllm.runtime.config import BalancerConfig
from ultraep_vllm.runtime.costs import WINDOW_SECONDS, Costs
from ultraep_vllm.runtime.group import Group
from ultraep_vllm.runtime.store import ExpertStore

# Below this a batch is too short for its experts' time to follow its load, however cheap a copy is.
MIN_TOKENS_FLOOR = 64
REPEATS = 7
# About 2 ms of a GPU's time, in which the launches queue up, so that the host's time stays out of a figure.
_HEAD_START_CYCLES = 4_000_000


@dataclass(frozen=True)
class ExpertShape:
    hidden: int
    weights: int  # the elements of one expert's matrices: each costs a unit of load one multiply-add
    nbytes: int
    dtype: torch.dtype  # of the activations
    top_k: int
    experts: int
    load_seconds: float | None = None  # one pair's time in the real expert kernel on this rank, if it is known


@dataclass(frozen=True)
class Tuning:
    """The same on every rank."""

    costs: Costs
    min_tokens: int
    domain_size: int
    top_k: int = 1
    always_plans: bool = True  # from `min_tokens` on. Otherwise the cost model chooses between a plan and the table.


def default_min_tokens(costs: Costs, ranks: int, experts: int, top_k: int) -> int:
    """A smaller batch would gain nothing even from a rank with twice the mean load."""
    return max(MIN_TOKENS_FLOOR, costs.break_even(1, ranks, experts, top_k))


def tune(store: ExpertStore, shape: ExpertShape, config: BalancerConfig) -> Tuning:
    group = store.group
    # The slowest link and the fastest rank: a copy that only just pays is not worth making.
    copy_seconds, read_seconds = max(group.gather(_copy_seconds(store))), min(group.gather(_read_seconds(group, shape)))
    pair = min(group.gather(shape.load_seconds or product_seconds(group, shape)))
    copy = math.ceil(copy_seconds / pair) if config.copy_cost is None else config.copy_cost
    relay = store.banks[0].flags is not None
    costs = Costs(copy, read_seconds / pair, window=WINDOW_SECONDS / pair, relay=relay, pair_seconds=pair)
    least = default_min_tokens(costs, group.size, shape.experts, shape.top_k)
    return Tuning(costs, config.min_tokens or least, store.domain_size, shape.top_k, config.min_tokens is not None)


def _copy_seconds(store: ExpertStore) -> float:
    """What one copy adds to a launch, with every rank pulling from its neighbour at once."""
    rows, group = store.map.rows, store.group
    none = torch.full((rows.ranks, rows.slots), -1, dtype=torch.int32, device=group.device)
    one = none.clone()
    one[:, 0] = store.neighbours(1) * rows.standing

    def timed(wanted: torch.Tensor) -> float:
        group.barrier()
        return seconds(group, lambda: fill(wanted, REPAIR_PROGRAMS, None))

    # This is the twin on a CPU, where the speed of Triton's interpreter means nothing.
    fill = bind_stream(store.addresses[0][0], Bank(rows.ranks, rows.slots, group.device), rank=group.rank)
    return max(timed(one) - timed(none), 0.0)


def _read_seconds(group: Group, shape: ExpertShape) -> float:
    """The time to read one expert from this rank's own memory."""
    nbytes = 2**27 if group.device.type == "cuda" else 2**24  # past the cache
    source, target = torch.ones(2, nbytes, dtype=torch.uint8, device=group.device)
    return seconds(group, lambda: target.copy_(source)) / (2 * nbytes) * shape.nbytes


def product_seconds(group: Group, shape: ExpertShape) -> float:
    """The time of one unit of load, from an unquantized matrix product of one expert's size."""
    on_gpu = group.device.type == "cuda"
    tokens, width = 4096 if on_gpu else 256, max(shape.weights // shape.hidden, 1)
    generator = torch.Generator(group.device).manual_seed(0)  # the global one is the sampler's

    def timed(dtype: torch.dtype) -> float:
        inputs, weights = (
            torch.randn(rows, shape.hidden, dtype=dtype, device=group.device, generator=generator)
            for rows in (tokens, width)
        )
        return seconds(group, lambda: torch.nn.functional.linear(inputs, weights))

    # A CPU without 16-bit arithmetic does its experts in float32.
    return min(map(timed, {shape.dtype} if on_gpu else {shape.dtype, torch.float32})) / tokens


def seconds(group: Group, work: Callable[[], object]) -> float:
    return typical([seconds_once(group.device, work) for _ in range(1 + REPEATS)], group.device)


def seconds_once(device: torch.device, work: Callable[[], object]) -> float:
    if device.type == "cpu":
        return timeit.timeit(work, number=1)
    started, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_HEAD_START_CYCLES)
    started.record()
    work()
    ended.record()
    ended.synchronize()
    return float(started.elapsed_time(ended)) / 1000


def typical(times: Sequence[float], device: torch.device) -> float:
    """The first time includes compiling. On a CPU, other processes only ever add time."""
    return min(times[1:]) if device.type == "cpu" else statistics.median(times[1:])
