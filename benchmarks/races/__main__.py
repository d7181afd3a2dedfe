"""Race no balancing, UltraEP's method, vLLM's EPLB and ours. Each figure is a modelled share of the bound.

EPLB and we get the same history and the same redundant experts. Races whose recordings are not there are left out.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.races.runners import shares_of_bound
from benchmarks.races.traffic import TARGETS
from benchmarks.timing import print_header, print_row
from benchmarks.workloads import DATA


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=DATA, help="recorded loads; see docs/performance.md")
    folder = parser.parse_args().folder
    races = [race for race in TARGETS if all(file.exists() for file in race.files(folder))]
    if not races:
        parser.error(f"{folder} holds none of the recordings that docs/performance.md lists")
    for race in races:
        shares, target = shares_of_bound(race, folder), TARGETS[race]
        if race is races[0]:
            print_header("traffic, ranks, redundant", "tokens", *shares, "target")
        verdict = f"{target}{', missed' * bool(round(shares['ours'], 3) < target)}" if target else ""
        print_row([race.setup, f"{race.tokens:,}", *(f"{share:.3f}" for share in shares.values()), verdict])
    if len(races) < len(TARGETS):
        print(f"Left out {len(TARGETS) - len(races)} races, whose recordings are not in {folder}.", file=sys.stderr)


if __name__ == "__main__":
    main()
