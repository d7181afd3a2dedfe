"""Each policy's modelled time in a race, in token-expert pairs, over the batches after the warm-up."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from vllm.distributed.eplb.policy import DefaultEplbPolicy, EplbStats

from benchmarks.baselines import ultraep_plan
from benchmarks.races.traffic import Race
from ultraep_vllm.balancer.agreement import ALL_TO_ALL_SECONDS, TENSOR_PARALLEL_SECONDS, with_agreement
from ultraep_vllm.common.arrays import FloatArray, Int32Array
from ultraep_vllm.common.costs import Costs
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.cost_model import copy_rounds, default_min_tokens, reachable_min_tokens
from ultraep_vllm.core.layout import RankCapacity
from ultraep_vllm.placement.layout_search import choose_layout
from ultraep_vllm.replay.inputs import EarlierLoad, summarize_history
from ultraep_vllm.replay.simulation import Simulation

# Every race has these costs: DeepSeek-V3's FP8 experts on an H100 with NVLink, at 60% of its peak arithmetic.
# vLLM's measured kernels are slower, which makes copies and plans cheaper. So this is the harder case for us.
COSTS = Costs(copy=1622, read=222, plan=681, window=1362, window_per_load=0.8, pair_seconds=0.073e-6)
# Our forecasts start in these batches, which are not timed for any policy.
WARM_UP_BATCHES = 4
# On a large cluster, the hosts have time for one forecast in about this many batches.
RARE_FORECAST_INTERVAL = 8


def shares_of_bound(race: Race, folder: Path) -> dict[str, float]:
    """The bound over each policy's time. The bound is the time of one copy of each expert, spread evenly over ranks."""
    history, batches = race.loads(folder)
    timed = batches[WARM_UP_BATCHES:]
    settings = default_settings(race, num_experts=batches.shape[2])
    times = {
        "no balancing": _busiest_rank_time(timed, race.ranks),
        "UltraEP": sum(_paper_time(load, settings) for batch in timed for load in batch),
        "EPLB": _eplb_time(history.totals, timed, race.ranks, race.redundant),
        # One more expert on each rank is the least that EPLB can add, and takes more memory than our slots do.
        "EPLB, a row more": _eplb_time(history.totals, timed, race.ranks, race.redundant + race.ranks),
        "ours": _our_time(history, batches, settings),
        # A server that measures no overlap at its start prefetches nothing.
        "ours, no prefetch": _our_time(history, batches, replace(settings, prefetch=False)),
        "ours, rare forecasts": _our_time(history, batches, settings, RARE_FORECAST_INTERVAL),
        # A server whose history has no single batches yet knows only what EPLB uses.
        "ours, totals only": _our_time(EarlierLoad(history.totals), batches, settings),
    }
    bound = COSTS.row_time(timed).sum() / race.ranks
    return {name: bound / time for name, time in times.items()}


def rivals_ahead(shares: dict[str, float]) -> list[str]:
    """The policies with no more memory than ours that beat it in the three decimals that are printed."""
    return [name for name in ("no balancing", "EPLB") if round(shares[name], 3) > round(shares["ours"], 3)]


def default_settings(race: Race, num_experts: int) -> ResolvedSettings:
    """The settings of a server that is given no config."""
    num_slots = RankCapacity.for_experts(num_experts, race.ranks, num_redundant=race.redundant).num_slots
    if race.is_decode:
        min_tokens = reachable_min_tokens(COSTS, race.ranks, num_experts, race.top_k, race.tokens)
    else:
        min_tokens = default_min_tokens(COSTS, race.ranks, num_experts, race.top_k)
    settings = ResolvedSettings(
        num_ranks=race.ranks,
        num_slots=num_slots,
        domain_size=race.domain_size,
        costs=COSTS,
        num_redundant=race.redundant,
        top_k=race.top_k,
        min_tokens=min_tokens,
        route="auto",
        has_gathered_ids=not race.parallelism,
    )
    seconds = TENSOR_PARALLEL_SECONDS if race.parallelism == "-tp" else ALL_TO_ALL_SECONDS
    return with_agreement(settings, seconds / COSTS.pair_seconds, num_experts)


def _our_time(
    history: EarlierLoad, batches: Int32Array, settings: ResolvedSettings, forecast_interval: int = 1
) -> float:
    summary = summarize_history(history, [batches])
    simulation = Simulation(settings, choose_layout(summary, settings), summary, forecast_interval)
    for _ in range(forecast_interval):
        simulation.run(batches[:WARM_UP_BATCHES])
    return simulation.run(batches[WARM_UP_BATCHES:]).time


def _eplb_time(history: FloatArray, batches: Int32Array, num_ranks: int, num_redundant: int) -> float:
    return _busiest_rank_time(eplb_pairs(history, batches, num_ranks, num_redundant), num_ranks)


def eplb_pairs(history: FloatArray, batches: Int32Array, num_ranks: int, num_redundant: int) -> FloatArray:
    """[batches, layers, physical experts] under vLLM's own policy. It has one group and one node, its best form."""
    num_layers, num_experts = history.shape
    stats = EplbStats(torch.tensor(history), num_experts + num_redundant, 1, 1, num_ranks)
    physical_to_logical = DefaultEplbPolicy().rebalance_experts(stats).numpy()
    # vLLM hashes each token to one copy of its expert, which is like an even random draw.
    random = np.random.default_rng(0)
    pairs = np.zeros((len(batches), *physical_to_logical.shape))
    for layer, expert in np.ndindex(num_layers, num_experts):
        copies = np.flatnonzero(physical_to_logical[layer] == expert)
        pairs[:, layer, copies] = random.multinomial(batches[:, layer, expert], [1 / len(copies)] * len(copies))
    return pairs


def _paper_time(load: Int32Array, settings: ResolvedSettings) -> float:
    """One layer's time under the UltraEP paper's method, with our slots and our cost of a plan.

    The method plans every batch, and neither rearranges nor prefetches. `load` is [experts].
    """
    num_ranks = settings.num_ranks
    domain_size = settings.domain_size
    num_static = len(load) // num_ranks
    load_at_home = load.copy()
    source = np.full((num_ranks, settings.num_slots), -1, np.int32)
    quota = np.zeros_like(source)
    for first_rank in range(0, num_ranks, domain_size):
        first_expert = first_rank * num_static
        domain_load = load[first_expert : first_expert + domain_size * num_static]
        for expert_in_domain, rank_in_domain, pairs in ultraep_plan(domain_load, domain_size, settings.num_slots):
            expert = first_expert + expert_in_domain
            rank = first_rank + rank_in_domain
            free_slot = source[rank].argmin()
            source[rank, free_slot] = expert
            quota[rank, free_slot] = pairs
            load_at_home[expert] -= pairs
    physical_load = np.hstack([load_at_home.reshape(num_ranks, -1), quota]).ravel()
    copy_time = COSTS.copy * float(copy_rounds(COSTS, source, num_static))
    return _busiest_rank_time(physical_load, num_ranks) + copy_time + COSTS.plan


def _busiest_rank_time(pairs: Int32Array | FloatArray, num_ranks: int) -> float:
    """The busiest rank's time, summed over the leading axes of `pairs` [..., physical experts]."""
    rank_time = COSTS.row_time(pairs).reshape(*pairs.shape[:-1], num_ranks, -1).sum(-1)
    return float(rank_time.max(-1).sum())
