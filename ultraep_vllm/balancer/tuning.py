"""Time weight copies and expert arithmetic on this machine, and resolve the settings from those times.

Every rank calls these functions, and all end with the same settings.
"""

import math
import statistics
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from ultraep_kernels.support.launch import Stream
from ultraep_kernels.weight_copy import ON_DEMAND_PROGRAMS, SlotBank, bind_weight_copy
from ultraep_kernels.weight_copy.entry import WeightCopy
from ultraep_vllm.common.config import BalancerConfig
from ultraep_vllm.common.costs import MODELLED_WINDOW_PER_LOAD, Costs
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.cost_model import WINDOW_SECONDS, default_min_tokens, modelled_costs
from ultraep_vllm.core.hardware import GPUS, MODELS
from ultraep_vllm.distributed.expert_store import ExpertStore
from ultraep_vllm.distributed.group import ExpertParallelGroup
from ultraep_vllm.distributed.host_prefetch import bind_host_prefetch
from ultraep_vllm.distributed.side_stream import make_side_stream

REPEATS = 7  # Of each timing, after one more that warms up.
# The GPU sleeps for about 2 ms before a timing. The launches queue up meanwhile, so the host's time is not measured.
HEAD_START_CYCLES = 4_000_000
_MATMUL_TOKENS = {"cuda": 4096, "cpu": 256}
_READ_BYTES = {"cuda": 2**27, "cpu": 2**24}  # These sizes exceed the caches.
_MAX_COPIES_BESIDE_MATMUL = 32
# With less overlap than this, a copy mostly takes turns with the arithmetic, as on a CPU with no idle core.
_MIN_OVERLAP = 0.5


@dataclass(frozen=True)
class ExpertShape:
    """The size of one expert, and how many there are."""

    hidden_size: int
    num_weights: int  # The elements of one expert's matrices. Each costs a token one multiply-add.
    nbytes: int
    dtype: torch.dtype  # Of the activations.
    top_k: int
    num_experts: int
    pair_seconds: float | None = None  # One token-expert pair's time in the real expert kernel, if it was measured.
    added_expert_seconds: float = 0  # What one more expert adds to that kernel's time for the same load.


def resolve_settings(store: ExpertStore, shape: ExpertShape, config: BalancerConfig) -> ResolvedSettings:
    """Combine the user's config with measured costs. `calibration.py` later measures a plan and the overlap time."""
    group = store.group
    # The fastest rank and the slowest link set the costs, because a copy that only just pays is not worth making.
    pair_seconds = min(group.gather(shape.pair_seconds or product_seconds(group, shape)))
    if config.copy_cost is None:
        costs = _measure_costs(store, shape, pair_seconds)
        costs_for_threshold = costs
    else:
        costs = _costs_in_proportion(config.copy_cost)
        costs_for_threshold = Costs(copy=config.copy_cost)
    costs = _with_overlap(costs, _resolve_overlap(store, shape, config))
    min_tokens = config.min_tokens or default_min_tokens(
        costs_for_threshold, group.size, shape.num_experts, shape.top_k
    )
    capacity = store.layout_state.capacity
    return ResolvedSettings(
        num_ranks=group.size,
        num_slots=capacity.num_slots,
        domain_size=store.domain_size,
        costs=replace(costs, relay=store.banks[0].flags is not None, pair_seconds=pair_seconds),
        prefetch=config.prefetch,
        num_redundant=capacity.num_redundant,
        top_k=shape.top_k,
        min_tokens=min_tokens,
        route=config.route,
        is_min_tokens_given=config.min_tokens is not None,
        adapts=config.adapt,
        has_control=config.control,
    )


def _measure_costs(store: ExpertStore, shape: ExpertShape, pair_seconds: float) -> Costs:
    group = store.group
    copy_seconds = max(group.gather(_copy_seconds(store)))
    read_seconds = min(group.gather(_read_seconds(group, shape)))
    # Each round gives a rank one more expert to run. The model of time already counts the read.
    overhead_seconds = max(shape.added_expert_seconds - read_seconds, 0)
    copy_seconds += overhead_seconds
    return Costs(
        copy=math.ceil(copy_seconds / pair_seconds),
        read=read_seconds / pair_seconds,
        window=WINDOW_SECONDS / pair_seconds,
        copy_seconds=copy_seconds,
        expert_overhead_seconds=overhead_seconds,
    )


def _costs_in_proportion(copy_cost: int) -> Costs:
    """Scale a typical GPU's costs to a given `copy_cost`. No clock has a part in this."""
    typical_costs = _typical_costs()
    return Costs(
        copy=copy_cost,
        read=typical_costs.read * copy_cost / typical_costs.copy,
        plan=typical_costs.plan * copy_cost / typical_costs.copy,
        window=typical_costs.window * copy_cost / typical_costs.copy,
    )


def in_proportion(seconds: float, copy_cost: int) -> float:
    """Convert a time on a typical GPU into a cost, on the scale of a given `copy_cost`."""
    typical_costs = _typical_costs()
    return seconds / typical_costs.pair_seconds * copy_cost / typical_costs.copy


def _typical_costs() -> Costs:
    return modelled_costs(MODELS["deepseek-v3"], GPUS["h100"])


def _resolve_overlap(store: ExpertStore, shape: ExpertShape, config: BalancerConfig) -> float:
    if not config.prefetch:
        return 0
    return _overlap(store, shape, config) if config.overlap is None else config.overlap


def _with_overlap(costs: Costs, overlap: float) -> Costs:
    """Only this share of the time between two layers' experts hides a prefetch."""
    window = costs.window * overlap
    return replace(costs, overlap=overlap, window=window, window_per_load=MODELLED_WINDOW_PER_LOAD * overlap)


def _copy_seconds(store: ExpertStore) -> float:
    """The time that one expert adds to an empty copy kernel, while every rank pulls from its neighbour."""
    group = store.group
    copy_weights = _on_demand_copy(store)
    one_expert = neighbour_sources(store)

    def time_copy(sources: torch.Tensor) -> float:
        group.barrier()
        return time_repeatedly(group, lambda: copy_weights(sources, ON_DEMAND_PROGRAMS, None))

    return max(time_copy(one_expert) - time_copy(torch.full_like(one_expert, -1)), 0.0)


def neighbour_sources(store: ExpertStore) -> torch.Tensor:
    """The sources [ranks, slots] that bring every rank one expert from its neighbour."""
    capacity = store.layout_state.capacity
    sources = torch.full((capacity.num_ranks, capacity.num_slots), -1, dtype=torch.int32, device=store.group.device)
    sources[:, 0] = store.neighbours(1) * capacity.num_static
    return sources


def _scratch_bank(store: ExpertStore) -> SlotBank:
    capacity = store.layout_state.capacity
    return SlotBank(capacity.num_ranks, capacity.num_slots, store.group.device)


def _on_demand_copy(store: ExpertStore) -> WeightCopy:
    # The device's default backend is used, because the speed of Triton's interpreter on a CPU would mean nothing.
    return bind_weight_copy(store.addresses[0][0], _scratch_bank(store), rank=store.group.rank)


def _overlap(store: ExpertStore, shape: ExpertShape, config: BalancerConfig) -> float:
    """The share of a copy's time that the host's prefetch saves, beside a matrix product of about the same length."""
    group = store.group
    sources = neighbour_sources(store)
    host_sources = sources.cpu().numpy()
    copy_weights = _on_demand_copy(store)
    prefetch = bind_host_prefetch(store.addresses[0][0], _scratch_bank(store), rank=group.rank, layer=0)
    side_stream = make_side_stream(group.device, None, group.rank, config.timeout)
    matmul = _product(group, shape, shape.dtype if group.device.type == "cuda" else torch.float32)

    def time_together(work: Callable[[], object]) -> float:
        # The ranks start each repeat together. On a CPU, one that had finished would lend its core to another's copy.
        times = [max(group.gather(time_once(group.device, work))) for _ in range(1 + REPEATS)]
        return typical_time(times, group.device)

    def copy_on_demand(num_copies: int) -> None:
        for _ in range(num_copies):
            copy_weights(sources, ON_DEMAND_PROGRAMS, None)

    matmul_seconds = time_together(matmul)
    one_copy_seconds = time_together(partial(copy_on_demand, 1))
    num_copies = min(math.ceil(matmul_seconds / one_copy_seconds), _MAX_COPIES_BESIDE_MATMUL)
    copies_seconds = time_together(partial(copy_on_demand, num_copies))

    def prefetch_all(stream: Stream) -> None:
        for _ in range(num_copies):
            prefetch(host_sources, stream)

    def prefetch_beside_matmul() -> None:
        wait = side_stream.submit(prefetch_all)
        matmul()
        wait()

    return hidden_share(matmul_seconds, copies_seconds, time_together(prefetch_beside_matmul))


def hidden_share(work_seconds: float, copy_seconds: float, together_seconds: float) -> float:
    """The time that a prefetch saved over an on-demand copy, as a share of the most that it could. It may be 0."""
    most_saved = min(work_seconds, copy_seconds)
    saved = work_seconds + copy_seconds - together_seconds
    if most_saved <= 0 or saved < _MIN_OVERLAP * most_saved:
        return 0
    return min(saved / most_saved, 1)


def _read_seconds(group: ExpertParallelGroup, shape: ExpertShape) -> float:
    """The time to read one expert from this rank's own memory."""
    nbytes = _READ_BYTES[group.device.type]
    source, target = torch.ones(2, nbytes, dtype=torch.uint8, device=group.device)
    seconds_per_byte = time_repeatedly(group, lambda: target.copy_(source)) / (2 * nbytes)  # A copy reads and writes.
    return seconds_per_byte * shape.nbytes


def product_seconds(group: ExpertParallelGroup, shape: ExpertShape) -> float:
    """The time of one token-expert pair, estimated from an unquantized matrix product of one expert's size."""
    # A CPU without 16-bit arithmetic runs its experts in float32.
    dtypes = {shape.dtype} if group.device.type == "cuda" else {shape.dtype, torch.float32}
    return (
        min(time_repeatedly(group, _product(group, shape, dtype)) for dtype in dtypes)
        / _MATMUL_TOKENS[group.device.type]
    )


def _product(group: ExpertParallelGroup, shape: ExpertShape, dtype: torch.dtype) -> Callable[[], object]:
    # The global generator belongs to the sampler, whose results must not change.
    generator = torch.Generator(group.device).manual_seed(0)
    random = partial(torch.randn, dtype=dtype, device=group.device, generator=generator)
    inputs = random(_MATMUL_TOKENS[group.device.type], shape.hidden_size)
    weights = random(max(shape.num_weights // shape.hidden_size, 1), shape.hidden_size)
    return partial(torch.nn.functional.linear, inputs, weights)


def time_repeatedly(group: ExpertParallelGroup, work: Callable[[], object]) -> float:
    """The typical time of `work` on this rank's device."""
    return typical_time([time_once(group.device, work) for _ in range(1 + REPEATS)], group.device)


def time_once(device: torch.device, work: Callable[[], object]) -> float:
    if device.type == "cpu":
        return timeit.timeit(work, number=1)
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def typical_time(times: Sequence[float], device: torch.device) -> float:
    """One figure from repeated timings. The first is dropped, because it includes compiling."""
    # On a CPU, other processes only ever add time.
    return min(times[1:]) if device.type == "cpu" else statistics.median(times[1:])
