"""Plot the races against the batch size: modelled for an H100, and measured too if `benchmarks.layer` gave a file."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from matplotlib import pyplot

from benchmarks.races.runners import shares_of_bound
from benchmarks.races.traffic import Race
from benchmarks.timing import print_header, print_row

Panel = tuple[str, dict[int, dict[str, float]]]  # a title, and for each size of batch each policy's share

RACES = Race("steady", 8, 8, 8, 0), Race("shifted", 8, 8, 8, 0), Race("steady", 32, 8, 32, 0)
TOKENS_A_RANK = [2**power for power in range(5, 14)]
COLOURS = {"no balancing": "#777777", "UltraEP": "#d55e00", "EPLB": "#cc79a7", "ours": "#0072b2"}
_MEASURED = {"no balancing": "none", "UltraEP": "UltraEP", "ours": "ours, prefetched"}


def modelled(folder: Path) -> Iterator[Panel]:
    for race in RACES:
        sizes = [tokens * race.ranks for tokens in TOKENS_A_RANK]
        yield f"{race.setup}\nmodelled", {size: shares_of_bound(replace(race, tokens=size), folder) for size in sizes}


def measured(path: Path) -> Iterator[Panel]:
    """Here the bound is the time under uniform routing."""
    document = json.loads(path.read_text())
    for model in dict.fromkeys(result["model"] for result in document["results"]):
        times = {r["tokens"] * document["ranks"]: r["microseconds"] for r in document["results"] if r["model"] == model}
        shares = {size: {name: t["uniform"] / t[key] for name, key in _MEASURED.items()} for size, t in times.items()}
        yield f"{model}, plans alone\nmeasured on {document['device']}", shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="recorded loads; see docs/performance.md")
    parser.add_argument("--measured", type=Path, metavar="FILE", help="from `benchmarks.layer --json`")
    parser.add_argument("--output", type=Path, default=Path("docs/gain.png"))
    args = parser.parse_args()
    if missing := [file for race in RACES for file in race.files(args.folder) if not file.exists()]:
        parser.error(f"{missing[0]} is missing: docs/performance.md says where it comes from")
    panels = [*(measured(args.measured) if args.measured else ()), *modelled(args.folder)]

    figure, axes = pyplot.subplots(1, len(panels), figsize=(3.6 * len(panels), 3.6), sharey=True, layout="constrained")
    print_header("race", "tokens", *COLOURS)
    for axis, (title, shares) in zip(axes, panels, strict=True):
        for name, colour in COLOURS.items():
            axis.plot(list(shares), [each.get(name) for each in shares.values()], ".-", color=colour, label=name)
        axis.set(title=title, xscale="log", xlabel="tokens in the batch, over all ranks", ylim=(0, 1.02))
        axis.grid(axis="y", linewidth=0.4)
        for size, each in shares.items():
            print_row([title.replace("\n", ", "), size, *(f"{each[n]:.3f}" if n in each else "" for n in COLOURS)])
    axes[0].set_ylabel("share of the bound")
    figure.legend(*axes[0].get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=len(COLOURS))
    figure.savefig(args.output, dpi=110)


if __name__ == "__main__":
    main()
