"""Race vLLM's EPLB and ours on a model with one shared expert, each with Waterfill and without.

Each figure is the time of a perfect balance over the policy's modelled time, the shared expert's work included. It
leaves out that stock vLLM can hide the shared expert behind the all-to-all, and Waterfill cannot.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.races.runners import COSTS, WARM_UP_BATCHES, default_settings, eplb_pairs
from benchmarks.races.traffic import Race
from benchmarks.timing import print_header, print_row
from benchmarks.workloads import DATA
from ultraep_kernels.remap.waterfill import SHARE_BITS, waterfill_on_cpu
from ultraep_vllm.common.arrays import FloatArray, Int32Array
from ultraep_vllm.common.report import concatenate
from ultraep_vllm.placement.layout_search import choose_layout
from ultraep_vllm.replay.inputs import summarize_history
from ultraep_vllm.replay.simulation import Outcome, Simulation

RACES = [
    Race("steady", ranks=8, domain_size=8, redundant=0, tokens=8192),
    Race("steady", ranks=8, domain_size=8, redundant=8, tokens=16384),
    Race("steady", ranks=16, domain_size=8, redundant=0, tokens=16384),
    Race("steady", ranks=32, domain_size=8, redundant=32, tokens=16384),
    Race("shifted", ranks=8, domain_size=8, redundant=8, tokens=8192),
    Race("shifted", ranks=32, domain_size=8, redundant=32, tokens=32768),
    Race("deepseek-v2-lite", ranks=8, domain_size=8, redundant=8, tokens=8192),
    Race("granite", ranks=8, domain_size=8, redundant=8, tokens=8192),
]


def shares_of_bound(race: Race, folder: Path) -> dict[str, float]:
    history, batches = race.loads(folder)
    timed = batches[WARM_UP_BATCHES:]
    settings = default_settings(race, num_experts=batches.shape[2])
    summary = summarize_history(history, [batches])
    layout = choose_layout(summary, settings)
    num_tokens = timed.sum(2) // race.top_k
    # SGLang's Waterfill aims at even loads, and ours corrects those for the weight reads.
    even_shares = np.full((*timed.shape[:2], race.ranks), 2**SHARE_BITS // race.ranks, np.int32)

    def time_of(pairs: Int32Array | FloatArray, rank_shares: Int32Array | None) -> float:
        """`rank_shares` [batches, layers, ranks] is None without Waterfill."""
        at_home = num_tokens[..., None] / race.ranks
        shared_load = at_home if rank_shares is None else _waterfill(pairs.sum(3), rank_shares, race.top_k)
        return float((COSTS.row_time(pairs).sum(3) + COSTS.row_time(shared_load)).max(2).sum())

    def our_time(has_waterfill: bool) -> float:
        simulation = Simulation(replace(settings, waterfill_per_load=has_waterfill / race.top_k), layout, summary)
        simulation.run(batches[:WARM_UP_BATCHES])
        corrections = []
        steps = []
        for batch in timed:
            corrections.append(simulation.forecast_for(batch).waterfill_corrections)
            steps.append(simulation.batches(batch[None]))
        records = concatenate(steps)
        delay = float(Outcome.from_records(records, COSTS).delay.sum())
        return time_of(records.pairs, even_shares + np.array(corrections) if has_waterfill else None) + delay

    eplb = eplb_pairs(history.totals, timed, race.ranks, race.redundant).reshape(*timed.shape[:2], race.ranks, -1)
    times = {
        "EPLB": time_of(eplb, None),
        "EPLB with Waterfill": time_of(eplb, even_shares),
        "ours": our_time(has_waterfill=False),
        "ours with Waterfill": our_time(has_waterfill=True),
    }
    bound = (COSTS.row_time(timed).sum() + num_tokens.sum()) / race.ranks
    return {name: bound / time for name, time in times.items()}


def _waterfill(rank_load: Int32Array | FloatArray, rank_shares: Int32Array, top_k: int) -> FloatArray:
    """The shared expert's load [..., ranks], by the server's own code, if the pairs fall to the tokens at random."""
    num_ranks = rank_load.shape[-1]
    random = np.random.default_rng(0)
    shared_load = np.zeros(rank_load.shape)
    for index in np.ndindex(rank_load.shape[:-1]):
        holders = random.permutation(np.repeat(np.arange(num_ranks), rank_load[index].astype(np.int64)))
        tokens = holders[: len(holders) // top_k * top_k].reshape(-1, top_k)
        for sender, own_tokens in enumerate(np.array_split(tokens, num_ranks)):
            # Each rank has one routed row here, after its shared one.
            chosen = waterfill_on_cpu(own_tokens, rank_shares[index], sender, 1, 1)[:, -1] // 2
            shared_load[index] += np.bincount(chosen, minlength=num_ranks)
    return shared_load


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=DATA, help="recorded loads; see docs/performance.md")
    folder = parser.parse_args().folder
    races = [race for race in RACES if all(file.exists() for file in race.files(folder))]
    if not races:
        parser.error(f"{folder} holds none of the recordings that docs/performance.md lists")
    for race in races:
        shares = shares_of_bound(race, folder)
        if race is races[0]:
            print_header("traffic, ranks, redundant", "tokens", *shares)
        print_row([race.setup, f"{race.tokens:,}", *(f"{share:.3f}" for share in shares.values())])


if __name__ == "__main__":
    main()
