"""Race no balancing, the UltraEP paper's method, vLLM's EPLB and ours.

Each figure is the time of a perfect balance over the policy's modelled time, so 1 is the best. EPLB and we get the same
history and the same redundant experts. The last column names any of EPLB and no balancing that we are
behind. A race is left out if its recordings are not in the folder.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.races.runners import rivals_ahead, shares_of_bound
from benchmarks.races.traffic import RACE_TO_TARGET
from benchmarks.timing import print_header, print_row
from benchmarks.workloads import DATA


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=DATA, help="recorded loads; see docs/performance.md")
    parser.add_argument("--seed", type=int, default=0, help="draws other batches from the same recordings")
    parser.add_argument("--held-out", action="store_true", help="the history and the batches share no request")
    args = parser.parse_args()
    folder = args.folder
    races = [race for race in RACE_TO_TARGET if all(file.exists() for file in race.files(folder))]
    if not races:
        parser.error(f"{folder} holds none of the recordings that docs/performance.md lists")

    for race in races:
        shares = shares_of_bound(replace(race, seed=args.seed, is_held_out=args.held_out), folder)
        if race is races[0]:
            print_header("traffic, ranks, redundant", "tokens", *shares, "target", "behind")
        figures = [f"{share:.3f}" for share in shares.values()]
        verdict = _verdict(shares["ours"], RACE_TO_TARGET[race])
        print_row([race.setup, f"{race.tokens:,}", *figures, verdict, ", ".join(rivals_ahead(shares))])

    num_left_out = len(RACE_TO_TARGET) - len(races)
    if num_left_out > 0:
        print(f"Left out {num_left_out} races, whose recordings are not in {folder}.", file=sys.stderr)


def _verdict(share: float, target: float | None) -> str:
    if target is None:
        return ""
    return f"{target}, missed" if round(share, 3) < target else str(target)


if __name__ == "__main__":
    main()
