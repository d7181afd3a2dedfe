"""The times of the kernels that count, plan and remap, under graph replay, beside their targets on an H100."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from benchmarks.gpu_check.bench import Bench, Figures, at_most
from benchmarks.plan_cost import plan_times
from benchmarks.scoring import COPY_COST
from benchmarks.workloads import zipf_loads
from ultraep_kernels.remap.count import CountBuffers
from ultraep_kernels.remap.split import bind_split
from ultraep_kernels.remap.waterfill import SHARE_BITS, bind_waterfill
from ultraep_vllm.balancer.agreement import MARK_SECONDS
from ultraep_vllm.balancer.choice_gain import CHOICE_SECONDS, SECONDS_PER_MOVE, SECONDS_PER_PAIR
from ultraep_vllm.balancer.recorder import LoadRecorder
from ultraep_vllm.balancer.remapper import ExpertRemapper
from ultraep_vllm.common.costs import MODELLED_WINDOW_PER_LOAD, Costs
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.hardware import ModelShape
from ultraep_vllm.core.history import LoadSummary
from ultraep_vllm.core.layout import Layout, LayoutState, RankCapacity
from ultraep_vllm.distributed.group import AllReduce
from ultraep_vllm.placement.layout_search import choose_layout

RANK = 1
LAYER = 0
NUM_SLOTS = 2
SKEW = 1.5
DECODE_TOKENS = 64
CHOSEN_TOKENS = 32
TYPICAL_MOVES = 2  # In the search for so many tokens' copies, with a redundant expert a rank.
# These two are DeepSeek-V3's read cost on an H100, in token-expert pairs, and the GPUs in one host.
READ_COST = 222
MAX_DOMAIN_SIZE = 8
PLAN_TARGET_MICROSECONDS = 35
REMAP_TARGET_MICROSECONDS = 20
STOPWATCH_TARGET_MICROSECONDS = 6.5  # Eight of these are 0.3% of DeepSeek-V3's shortest modelled prefill, 18 ms.


def measure(bench: Bench) -> Figures:
    model = bench.model("deepseek-v3")
    num_ranks = bench.size(real=64, rehearsed=2)
    num_tokens = bench.size(real=8192, rehearsed=64)
    load = zipf_loads(num_ranks, model.num_experts, SKEW, seed=0, top_k=model.top_k).sum(0)
    popularity = torch.tensor(load, device=bench.device) + 1.0
    topk_ids = popularity.expand(num_tokens, -1).multinomial(model.top_k).int()
    physical_ids = torch.empty_like(topk_ids)

    # One plan is made first, so that the timed kernels have replicas to send tokens to.
    remapper = make_remapper(bench, model, num_ranks, max_pairs=topk_ids.numel())
    remapper.choose_route(LAYER, num_tokens)
    remapper.count(LAYER, topk_ids, None, all_reduce=lambda counts, summed: summed.copy_(counts))
    remapper.plan(LAYER)

    def count_and_remap_time(all_reduce: AllReduce | None) -> Figures:
        def count_and_remap() -> None:
            remapper.count(LAYER, topk_ids, None, all_reduce)
            remapper.reroute(LAYER, topk_ids, physical_ids)

        return at_most(REMAP_TARGET_MICROSECONDS, bench.microseconds(count_and_remap))

    sizes = f"{num_ranks} ranks, {model.num_experts} experts, {NUM_SLOTS} slots, {num_tokens} x {model.top_k} ids"
    figures: Figures = {"setup": f"{sizes}; microseconds"}
    case_to_time = plan_times(num_ranks, model.num_experts, NUM_SLOTS, bench.device, "triton", bench.microseconds)
    for case, plan_time in case_to_time.items():
        figures[f"plan, {case}"] = at_most(PLAN_TARGET_MICROSECONDS, plan_time)

    figures["count and reroute"] = count_and_remap_time(all_reduce=None)
    # Here each rank sees only its own tokens. The collective is left out.
    figures["count and reroute, spread"] = count_and_remap_time(all_reduce=lambda counts, summed: None)

    split = _make_split(bench, num_ranks, remapper.count_buffers.counts[0])
    figures["split, a redundant expert a rank"] = bench.microseconds(split)

    look_up = partial(remapper.look_up, LAYER, topk_ids[:DECODE_TOKENS], None, physical_ids[:DECODE_TOKENS], False)
    figures[f"table, {DECODE_TOKENS} tokens"] = bench.microseconds(look_up)

    figures |= _choice_times(bench, model, load, topk_ids[:CHOSEN_TOKENS])

    waterfill_sizes = {"top_k": model.top_k, "num_local": model.num_experts // num_ranks, "num_shared": 1}
    even_shares = topk_ids.new_full((num_ranks,), 2**SHARE_BITS // num_ranks)
    waterfill = bind_waterfill(even_shares, rank=RANK, backend="triton", **waterfill_sizes)
    waterfill_time = bench.microseconds(partial(waterfill, topk_ids, torch.zeros_like(even_shares)))
    figures["Waterfill"] = at_most(REMAP_TARGET_MICROSECONDS, waterfill_time)

    def time_nothing() -> None:
        remapper.clock.start_experts(LAYER, is_large=True)
        remapper.clock.stop_experts(LAYER, is_large=True)

    figures["stopwatch, start and stop"] = at_most(STOPWATCH_TARGET_MICROSECONDS, bench.microseconds(time_nothing))
    return figures


def make_remapper(bench: Bench, model: ModelShape, num_ranks: int, max_pairs: int) -> ExpertRemapper:
    capacity = RankCapacity.for_experts(model.num_experts, num_ranks, NUM_SLOTS)
    layout_state = LayoutState.linear(capacity, 1, model.num_experts, bench.device)
    # The batch is only one rank's tokens, so the cost of a copy is scaled down to match.
    costs = Costs(copy=COPY_COST // num_ranks, window_per_load=MODELLED_WINDOW_PER_LOAD)
    settings = ResolvedSettings(num_ranks, NUM_SLOTS, domain_size=num_ranks, costs=costs, prefetch=False, min_tokens=1)
    return ExpertRemapper(LoadRecorder(layout_state, settings), rank=RANK, max_pairs=max_pairs, backend="triton")


def _choice_times(bench: Bench, model: ModelShape, load: np.ndarray, topk_ids: torch.Tensor) -> Figures:
    """The kernels that choose a small batch's copies, on one host. Their targets are the times that are assumed."""
    num_ranks = MAX_DOMAIN_SIZE
    costs = Costs(read=READ_COST)
    settings = ResolvedSettings(num_ranks, NUM_SLOTS, num_ranks, costs, num_redundant=num_ranks, min_tokens=2**20)
    layout = choose_layout(LoadSummary(load[None] / load.sum() * topk_ids.numel(), batches=1), settings)
    capacity = RankCapacity.for_experts(model.num_experts, num_ranks, NUM_SLOTS, num_redundant=num_ranks)
    layout_state = LayoutState(capacity, Layout.from_physical_to_logical(layout), bench.device)
    recorder = LoadRecorder(layout_state, settings)
    remapper = ExpertRemapper(recorder, rank=RANK, max_pairs=topk_ids.numel(), backend="triton")
    remapper.choose_route(LAYER, len(topk_ids))
    remap = partial(remapper.look_up, LAYER, topk_ids, None, torch.empty_like(topk_ids), False)

    by_table = bench.microseconds(remap)
    remapper.choice_inputs.is_worthwhile.fill_(1)
    assumed_seconds = CHOICE_SECONDS + SECONDS_PER_PAIR * topk_ids.numel() + SECONDS_PER_MOVE * TYPICAL_MOVES
    added = at_most(round(assumed_seconds * 1e6, 1), bench.microseconds(remap) - by_table)
    marks = at_most(MARK_SECONDS * 1e6, bench.microseconds(partial(remapper.mark, topk_ids)))
    return {f"table, {CHOSEN_TOKENS} tokens": by_table, "choice of copies, added": added, "marks": marks}


def _make_split(bench: Bench, num_ranks: int, load: torch.Tensor) -> Callable[[], None]:
    """A function that splits `load` [experts] over a layout with as many redundant experts as ranks."""
    num_experts = len(load)
    num_redundant = num_ranks
    num_global_static = num_experts + num_redundant
    static_to_logical = np.arange(num_global_static) % num_experts
    layout = Layout.from_physical_to_logical(static_to_logical.reshape(1, num_ranks, -1))
    max_pairs = 1  # No ids are counted: the load is written into the buffers.
    buffers = CountBuffers(num_global_static, RANK, num_ranks, max_pairs, bench.device, num_redundant)
    buffers.counts[0, :num_experts] = load
    redundant_to_home = torch.tensor(layout.redundant_to_home[LAYER], device=bench.device)
    hints = load.new_zeros(1, 2 * num_redundant)
    split = bind_split(redundant_to_home, hints, buffers, READ_COST, min(num_ranks, MAX_DOMAIN_SIZE), "triton")
    return partial(split, LAYER, False)
