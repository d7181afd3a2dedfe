"""Plot a layer's gain against the batch size: modelled for an H100, and measured if `benchmarks.layer` gave a file.

In the model a row of experts takes the longer of its arithmetic and the time to read its weights.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from matplotlib import pyplot

from benchmarks.baselines import Move, ultraep_plan
from benchmarks.scoring import exposed_rounds, moves_of, prefetch_delay
from benchmarks.timing import print_header, print_row
from ultraep_kernels import plan
from ultraep_vllm.hardware import GPUS, MODELS, Model
from ultraep_vllm.runtime.costs import Costs
from ultraep_vllm.runtime.expert_map import default_slots

RANKS, GPU, BATCHES = 8, GPUS["h100"], [2**power for power in range(8, 17)]
COLOURS = {"UltraEP": "#d55e00", "ours": "#56b4e9", "ours, prefetched": "#0072b2", "uniform": "#777777"}


def modelled_gains(model: Model, tokens: int, seed: int) -> dict[str, float]:
    """Popularity is log-normal, and varies by a fifth from one batch to the next. No batch is skipped for its size."""
    costs = Costs.modelled(model, GPU)
    random, cost, slots = np.random.default_rng(seed), costs.copy, default_slots(model.experts // RANKS)
    popularity = random.lognormal(0, 1.1, model.experts) * random.lognormal(0, 0.2, (2, model.experts))
    earlier, load = (random.multinomial(tokens * model.top_k, each / each.sum()) for each in popularity)
    kernels = costs.plan

    def time(load: np.ndarray, moves: list[Move], kept: set[tuple[int, int]]) -> float:
        at_home, borrowed = load.copy(), np.zeros(RANKS)
        for expert, rank, quota in moves:
            at_home[expert] -= quota
            borrowed[rank] += max(quota, costs.read)
        by_rank = (np.maximum(at_home, costs.read) * (at_home > 0)).reshape(RANKS, -1).sum(1) + borrowed
        return by_rank.max() + cost * exposed_rounds(moves, kept, len(load), RANKS)

    times = {"UltraEP": time(load, ultraep_plan(load, RANKS, slots), set()) + kernels}
    predicted = plan(torch.tensor(earlier).int(), ranks=RANKS, slots=slots, copy_cost=cost).slot_expert
    for policy, resident in (("ours", None), ("ours, prefetched", predicted)):
        planned = plan(torch.tensor(load).int(), ranks=RANKS, slots=slots, copy_cost=cost, resident=resident)
        times[policy] = time(load, *moves_of(planned, resident)) + kernels
    times["ours, prefetched"] += prefetch_delay(predicted, load, costs)
    times["uniform"] = time(np.full_like(load, load.mean()), [], set())
    return {policy: time(load, [], set()) / each for policy, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measured", nargs="?", type=Path, help="from `benchmarks.layer --json`")
    parser.add_argument("--output", type=Path, default=Path("docs/gain.png"))
    args = parser.parse_args()
    panels: dict[str, dict[int, dict[str, float]]] = {}
    for name in ("qwen3-235b", "deepseek-v3"):
        runs = {tokens: [modelled_gains(MODELS[name], tokens, seed) for seed in range(30)] for tokens in BATCHES}
        panels[f"{name}, modelled on H100"] = {
            tokens: {policy: np.mean([run[policy] for run in gains]) for policy in COLOURS}
            for tokens, gains in runs.items()
        }
    if args.measured:
        document = json.loads(args.measured.read_text())
        for result in document["results"]:
            times, panel = (
                result["microseconds"],
                panels.setdefault(f"{result['model']}, measured on {document['device']}", {}),
            )
            panel[result["tokens"] * document["ranks"]] = {policy: times["none"] / times[policy] for policy in COLOURS}

    figure, (axes,) = pyplot.subplots(
        1, len(panels), figsize=(4 * len(panels), 3.4), squeeze=False, layout="constrained"
    )
    print_header("layer", "tokens in the batch", *COLOURS)
    for axis, (title, gains) in zip(axes, panels.items(), strict=True):
        for policy, colour in COLOURS.items():
            axis.plot(list(gains), [each[policy] for each in gains.values()], ".-", color=colour, label=policy)
        axis.axhline(1, color="black", linewidth=0.6)
        axis.set(title=title, xscale="log", xlabel="tokens in the batch, over all ranks")
        for tokens, each in gains.items():
            print_row([title, tokens, *(f"{each[policy]:.2f}" for policy in COLOURS)])
    axes[0].set_ylabel("speed over no balancing")
    figure.legend(*axes[0].get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=len(COLOURS))
    figure.savefig(args.output, dpi=110)


if __name__ == "__main__":
    main()
