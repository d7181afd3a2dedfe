"""Throughput of real vLLM servers with no balancing, with vLLM's EPLB and with ours, in interleaved runs.

The servers stay up side by side, and each round sends the same prompt to every case, in a shuffled order. A ratio is
taken within each round, and the table gives their mean with its 95% interval. With `--within`, a workload goes on until
that interval is narrow enough.

The cases named "race" run on vLLM's Transformers backend, where Granite supports EPLB. Each of their servers first
rearranges on the same traffic, and then takes the workloads in turn. The other cases run the native model.
"""

import argparse
import contextlib
import itertools
import json
import random
import re
import statistics
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, Literal, NamedTuple

import httpx
import psutil
import torch
from tqdm import tqdm
from transformers import AutoTokenizer

from benchmarks import forced_routing
from benchmarks.timing import hardware, print_header, print_row, summary
from testbed.answers import complete
from testbed.server import Server
from testbed.serving import GRANITE
from ultraep_vllm.common.samples import MIN_SAMPLES, Estimate, Samples
from ultraep_vllm.common.timings import ratio_of, relative_difference
from ultraep_vllm.placement.rebalance_policy import CHECK_INTERVAL

NUM_DASHBOARDS = 20
NUM_WATCHED_LAYERS = 4  # The dashboards are spread over this many layers.
NUM_DECODE_REQUESTS = 8
MODE_TO_CONTENDER = {"none": "stock vLLM", "eplb": "EPLB", "ultraep": "ours"}
BATCHES_PER_DRAW = 3  # Where the hot experts change, they are drawn anew after this many batches.
# A race's server first answers a prompt of this length, and that answer goes on until the layout is rearranged.
HISTORY_TOKENS = 512
MIN_WARM_UP_STEPS = 32  # These steps give the usual pause. EPLB starts later, after a quarter of its interval.
MAX_WARM_UP_STEPS = 1000
SPARE_BATCH_TOKENS = 64
MIN_ROUNDS = 12
WARM_UP_LABEL = "warm-up"

ServerKey = tuple[str, bool, float | None]


class Case(NamedTuple):
    """One workload on one kind of server."""

    mode: str  # A value of --moe-balancer, or "eplb".
    skew: float | None = None  # The forced imbalance, or None for the model's own routing.
    num_decode_tokens: int = 0  # The tokens that each request generates. A prefill case has 0.
    num_dashboards: int = 0
    # The workload's turn in the race, or 0 outside it. All rounds of one phase are the load history of the next.
    phase: int = 0
    # How the hot experts change. A blind draw hardly unbalances two ranks. An aimed one gives every server `skew`.
    changes: Literal["blind", "aimed"] | None = None

    @property
    def is_race(self) -> bool:
        return self.phase > 0

    @property
    def server_key(self) -> ServerKey:
        """Cases with one key share a server. Each skew gets its own balancer, so that its load history is steady."""
        return self.mode, self.is_race, self.skew if self.mode == "ultraep" else None


class Ratio(NamedTuple):
    """One case's throughput over another's."""

    case: Case
    baseline: Case
    target: float | None  # The least that the ratio should be.


# For each workload of the race: our case, and the least that its throughput should be over EPLB's.
RACE_WORKLOADS = {
    "steady prefill": (Case("ultraep", 1.5, phase=1), 1),
    "decoding": (Case("ultraep", 1.5, num_decode_tokens=4, phase=2), 1),
    "prefill, changing blindly": (Case("ultraep", 1.5, phase=3, changes="blind"), 1.15),
    "prefill, changing onto one rank": (Case("ultraep", 1.5, phase=4, changes="aimed"), 1.2),
}
NAME_TO_CASE = {
    "uniform, no balancing (the ideal)": Case("none", 1),
    "skew 1.5, no balancing": Case("none", 1.5),
    "skew 1.5, balanced": Case("ultraep", 1.5),
    "own routing, no balancing": Case("none"),
    "own routing, balanced": Case("ultraep"),
    f"own routing, observed by {NUM_DASHBOARDS} dashboards": Case("observe", num_dashboards=NUM_DASHBOARDS),
    "decode, no balancing": Case("none", num_decode_tokens=16),
    "decode, balanced": Case("ultraep", num_decode_tokens=16),
} | {
    f"race, {workload}, {contender}": ours._replace(mode=mode)
    for workload, (ours, _) in RACE_WORKLOADS.items()
    for mode, contender in MODE_TO_CONTENDER.items()
}
CASE_TO_NAME = {case: name for name, case in NAME_TO_CASE.items()}
RATIOS = [
    Ratio(Case("ultraep", 1.5), Case("none", 1), 0.98),
    Ratio(Case("ultraep", 1.5), Case("none", 1.5), 1),
    Ratio(Case("ultraep"), Case("none"), 1),
    Ratio(Case("observe", num_dashboards=NUM_DASHBOARDS), Case("none"), 0.99),
    Ratio(Case("ultraep", num_decode_tokens=16), Case("none", num_decode_tokens=16), 0.98),
]
RATIOS += [Ratio(ours, ours._replace(mode="eplb"), target) for ours, target in RACE_WORKLOADS.values()]
RATIOS += [Ratio(ours, ours._replace(mode="none"), None) for ours, _ in RACE_WORKLOADS.values()]


class WorkerControl:
    """The folder through which this process talks to `benchmarks.forced_routing` in the servers' workers."""

    def __init__(self, folder: Path, num_ranks: int) -> None:
        self._folder = folder
        self._num_ranks = num_ranks
        self._turns = itertools.count()

    def set_routing(
        self, label: str, skew: float | None = None, offset: int = 0, draw: int = 0, is_aimed: bool = False
    ) -> None:
        """Set the routing of the next batches. The workers add up their times under `label`.

        offset: where the prompt starts in the table of forced ids.
        draw: the seed that picks the hot experts. With 0 they are the usual ones.
        """
        settings = {
            "label": label,
            "skew": skew,
            "offset": offset,
            "draw": draw,
            "ranks": self._num_ranks,
            "is_aimed": is_aimed,
            "turn": next(self._turns),
        }
        # The file is replaced in one step, because a cancelled request may still be running and reading it.
        next_file = self._folder / "next.json"
        next_file.write_text(json.dumps(settings))
        next_file.replace(self._folder / "control.json")

    def rearrangement_span(self, server: Server) -> tuple[float, float] | None:
        """When the server's first rearrangement began and ended, by `time.monotonic`. None if it has not ended."""
        for file in self._folder.glob(f"rearranged-{server.process.pid}-*"):
            span = json.loads(file.read_text())
            return span["start"], span["end"]
        return None

    def seconds_spent(self) -> Counter[str]:
        """The workers' seconds, summed over the ranks. Each key is "label/part of the work"."""
        total = Counter[str]()
        for file in self._folder.glob("spent-*"):
            total += Counter(json.loads(file.read_text()))
        return total


def server_flags(case: Case, args: argparse.Namespace) -> list[object]:
    longest_prompt = max(args.tokens, HISTORY_TOKENS) if case.is_race else args.tokens
    max_batch_tokens = longest_prompt + SPARE_BATCH_TOKENS
    flags = ["-tp", args.ranks, "--enable-expert-parallel", "--no-enable-prefix-caching", "--enforce-eager"]
    flags += ["--max-model-len", max_batch_tokens + MAX_WARM_UP_STEPS, "--max-num-batched-tokens", max_batch_tokens]
    flags += forced_routing.FLAGS
    # The servers share the machine, so each takes little memory.
    flags += ["--kv-cache-memory-bytes", 2**29, "--gpu-memory-utilization", 0.2]
    if case.is_race:
        flags += ["--model-impl", "transformers"]
        eplb_config = {"num_redundant_experts": args.redundant}
        if case.mode == "eplb":
            # EPLB rearranges as often as we check for a rebalance.
            eplb_config |= {"step_interval": CHECK_INTERVAL, "window_size": CHECK_INTERVAL}
        if case.mode == "eplb" or (case.mode != "none" and args.redundant):
            flags += ["--enable-eplb", "--eplb-config", json.dumps(eplb_config)]
    balancer_mode = "none" if case.mode == "eplb" else case.mode
    return [*flags, "--moe-balancer", balancer_mode, "--moe-balancer-config", args.config]


@contextlib.contextmanager
def open_dashboards(server: Server, num_dashboards: int) -> Iterator[None]:
    """Ask of the server what the dashboard's page does: an open event stream, and advice on placement."""
    with httpx.Client(trust_env=False, timeout=None) as client, contextlib.ExitStack() as streams:
        for number in range(num_dashboards):
            params = {"layer": number % NUM_WATCHED_LAYERS}
            response = streams.enter_context(client.stream("GET", f"{server.url}/v1/ultraep/events", params=params))
            response.raise_for_status()
            threading.Thread(target=_read_until_closed, args=[response], daemon=True).start()
        if num_dashboards:
            client.get(f"{server.url}/v1/ultraep/placement")
        yield


def _read_until_closed(response: httpx.Response) -> None:
    with contextlib.suppress(httpx.HTTPError, httpx.StreamError):
        for _ in response.iter_raw():
            pass


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def measure_case(server: Server, case: Case, prompt: list[int]) -> tuple[float, float]:
    """Tokens a second, and the CPU seconds that the API server used meanwhile."""
    if case.num_decode_tokens:
        prompts = [[token] for token in prompt[:NUM_DECODE_REQUESTS]]
        max_tokens = case.num_decode_tokens
        num_tokens = NUM_DECODE_REQUESTS * max_tokens
    else:
        prompts = [prompt]
        max_tokens = 1
        num_tokens = len(prompt)
    api_server = psutil.Process(server.process.pid)
    with open_dashboards(server, case.num_dashboards):
        started = time.perf_counter()
        cpu_seconds_before = _cpu_seconds(api_server)
        complete(server, prompts, max_tokens)
        seconds = time.perf_counter() - started
        return num_tokens / seconds, _cpu_seconds(api_server) - cpu_seconds_before


def warm_up(server: Server, case: Case, prompt: list[int], control: WorkerControl) -> list[str]:
    """Stream an answer until the first rearrangement is over. Returns the server's row in the table of pauses."""
    control.set_routing(WARM_UP_LABEL, case.skew)
    rearranges = case.mode != "none"
    arrivals: list[float] = []
    span = None
    with server.client.completions.create(
        model=server.model,
        prompt=prompt,
        stream=True,
        max_tokens=MAX_WARM_UP_STEPS,
        temperature=0,
        extra_body={"ignore_eos": True},
    ) as stream:
        for _ in stream:
            arrivals.append(time.monotonic())
            # The span is from the token before, so that the last pause of the rearrangement is among the arrivals.
            is_settled = span is not None or not rearranges
            if is_settled and len(arrivals) > MIN_WARM_UP_STEPS:
                break
            span = control.rearrangement_span(server)
    if span is None:
        if rearranges:
            raise SystemExit(
                f"No rearrangement ended in {MAX_WARM_UP_STEPS} steps. The log ends:\n{server.log[-3000:]}"
            )
        span = (arrivals[0], arrivals[-1])

    span_start, span_end = span
    gaps = list(itertools.pairwise(arrivals))
    usual = statistics.median(end - start for start, end in gaps[:MIN_WARM_UP_STEPS])
    pauses = [end - start for start, end in gaps if end > span_start and start < span_end]
    longest = max(pauses)
    contender = MODE_TO_CONTENDER[case.mode]
    return [contender, f"{usual * 1e3:.0f}", f"{longest * 1e3:.0f}", f"{longest / usual:.2f}", str(len(pauses))]


def paired_ratio(speeds: list[float], baseline_speeds: list[float]) -> Estimate | None:
    differences = map(relative_difference, speeds, baseline_speeds)
    mean = Samples.pooled(map(Samples.of, differences)).mean()
    return None if mean is None else Estimate._make(map(ratio_of, mean))


def is_precise(case_to_speeds: dict[Case, list[float]], within: float) -> bool:
    """Whether these cases have a ratio with a target, and each such ratio is known within this share."""
    ratios = [
        paired_ratio(case_to_speeds[case], case_to_speeds[baseline])
        for case, baseline, target in RATIOS
        if target and case in case_to_speeds and baseline in case_to_speeds
    ]
    return bool(ratios) and all(ratio and ratio.high <= ratio.value * (1 + within) for ratio in ratios)


def run_phase(
    cases: list[Case],
    servers: dict[ServerKey, Server],
    control: WorkerControl,
    text: list[int],
    args: argparse.Namespace,
) -> tuple[dict[Case, list[float]], Counter[str]]:
    """Each case's tokens a second in each round, and the API servers' CPU seconds by "case name/API server"."""
    rng = random.Random(cases[0].phase)
    case_to_speeds: dict[Case, list[float]] = {case: [] for case in cases}
    seconds_spent = Counter[str]()
    # The race's servers are warm already. The others get a round numbered -1, which does not count.
    for number in tqdm(range(0 if cases[0].is_race else -1, args.rounds), desc="rounds", leave=False):
        if number >= MIN_ROUNDS and is_precise(case_to_speeds, args.within):
            break
        is_counted = number >= 0
        start = rng.randrange(len(text) - args.tokens)
        prompt = text[start : start + args.tokens]
        for case in rng.sample(cases, len(cases)):
            label = CASE_TO_NAME[case] if is_counted else WARM_UP_LABEL
            draw = 1 + number // BATCHES_PER_DRAW if case.changes else 0
            control.set_routing(label, case.skew, offset=start, draw=draw, is_aimed=case.changes == "aimed")
            speed, api_seconds = measure_case(servers[case.server_key], case, prompt)
            if is_counted:
                case_to_speeds[case].append(speed)
                seconds_spent[f"{label}/API server"] += api_seconds
    return case_to_speeds, seconds_spent


def run_phases(
    cases: list[Case],
    servers: dict[ServerKey, Server],
    control: WorkerControl,
    text: list[int],
    args: argparse.Namespace,
) -> tuple[dict[Case, list[float]], Counter[str], dict[Case, dict[str, Any]]]:
    """Each case's tokens a second in each round, the CPU seconds by "case name/part of the work", and our `stats`."""
    case_to_speeds = {}
    seconds_spent = Counter[str]()
    case_to_stats = {}
    for phase in sorted({case.phase for case in cases}):
        phase_cases = [case for case in cases if case.phase == phase]
        speeds, api_seconds = run_phase(phase_cases, servers, control, text, args)
        case_to_speeds |= speeds
        seconds_spent += api_seconds
        for case in phase_cases:
            if case.mode == "ultraep":
                case_to_stats[case] = servers[case.server_key].get("stats", window="recent").json()

    # A worker writes its times when a batch starts, so each server gets one more batch.
    for server in servers.values():
        complete(server, [0], 1)
    return case_to_speeds, seconds_spent + control.seconds_spent(), case_to_stats


def print_speeds(case_to_speeds: dict[Case, list[float]]) -> None:
    print_header("case", "tokens/s", "middle half")
    for case, speeds in case_to_speeds.items():
        print_row([CASE_TO_NAME[case], *summary(speeds, ".1f")])
    print()
    print_header("ratio", "mean", "95% interval", "rounds", "target")
    for case, baseline, target in RATIOS:
        if case not in case_to_speeds or baseline not in case_to_speeds:
            continue
        ratio = paired_ratio(case_to_speeds[case], case_to_speeds[baseline])
        assert ratio is not None
        title = f"{CASE_TO_NAME[case]} / {CASE_TO_NAME[baseline]}"
        cells = [f"{ratio.value:.3f}", f"{ratio.low:.3f} to {ratio.high:.3f}", len(case_to_speeds[case])]
        print_row([title, *cells, "" if target is None else f"at least {target}"])


def print_own_measurements(case_to_stats: dict[Case, dict[str, Any]]) -> None:
    print("\nWhat our server measured itself, in its last 32 samples. A ratio is over no balancing:")
    print_header("case", "ratio", "95% interval", "time imbalance", "copies", "by table", "stopped")
    for case, stats in case_to_stats.items():
        measured = stats["measured"]
        cells = ["", ""]
        if measured["saved_share"] is not None:
            ratio, low, high = (1 / (1 - measured[f"saved_share{end}"]) for end in ("", "_low", "_high"))
            cells = [f"{ratio:.3f}", f"{low:.3f} to {high:.3f}"]
        cells += [f"{measured['time_imbalance']:.3f}", stats["copies"], f"{stats['by_table_share']:.0%}"]
        print_row([CASE_TO_NAME[case], *cells, stats["per_batch_stopped"]])


def print_time_shares(
    case_to_speeds: dict[Case, list[float]], seconds_spent: Counter[str], args: argparse.Namespace
) -> None:
    print("\nThe share of a rank's time, on a CPU:")
    parts = list(dict.fromkeys(key.partition("/")[2] for key in seconds_spent))
    print_header("case", *parts)
    for case, speeds in case_to_speeds.items():
        if case.num_decode_tokens:
            continue
        name = CASE_TO_NAME[case]
        rank_seconds = args.ranks * sum(args.tokens / speed for speed in speeds)
        shares = [seconds_spent[f"{name}/{part}"] / rank_seconds for part in parts]
        print_row([name] + [f"{share:.2%}" for share in shares])


def print_pauses(table_rows: list[list[str]]) -> None:
    print("\nOne request's pauses between tokens during the first rearrangement, or with none for stock vLLM:")
    print_header("server", "usual pause, ms", "longest, ms", "longest / usual", "steps")
    for cells in table_rows:
        print_row(cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=256, help="in each prompt")
    parser.add_argument("--rounds", type=int, default=MIN_ROUNDS, help="the most, for each workload")
    parser.add_argument("--within", type=float, default=0.02, help="stop at a 95%% interval within this share")
    parser.add_argument("--config", default="{}", help="for --moe-balancer-config")
    parser.add_argument("--cases", type=re.compile, default="race", help="a pattern that picks cases by name")
    parser.add_argument("--redundant", type=int, default=0, help="experts in the race, for EPLB and for us")
    args = parser.parse_args()
    cases = [case for name, case in NAME_TO_CASE.items() if args.cases.search(name)]
    if args.rounds < MIN_SAMPLES or not cases:
        parser.error(f"give {MIN_SAMPLES} or more --rounds, and --cases that match one of: {'; '.join(NAME_TO_CASE)}")

    # Python's own help pages are a long text that every machine has.
    text = AutoTokenizer.from_pretrained(args.model).encode("".join(topics.values()), verbose=False)
    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        control = WorkerControl(folder, args.ranks)
        control.set_routing(WARM_UP_LABEL)
        env = {forced_routing.FOLDER_VARIABLE: folder}
        key_to_case = {case.server_key: case for case in cases}
        servers = {
            key: stack.enter_context(Server(args.model, *server_flags(case, args), env=env))
            for key, case in key_to_case.items()
        }
        race_cases = [case for case in key_to_case.values() if case.is_race]
        pause_rows = [
            warm_up(servers[case.server_key], case, text[:HISTORY_TOKENS], control)
            for case in tqdm(race_cases, desc="rearranging", leave=False)
        ]
        case_to_speeds, seconds_spent, case_to_stats = run_phases(cases, servers, control, text, args)
        last_server = list(servers.values())[-1]
        machine = hardware(torch.device(last_server.stats()["device"]))

    print(f"Measured on {machine}: {args.model}, {args.ranks} ranks, {args.tokens} tokens.")
    print_speeds(case_to_speeds)
    print_own_measurements(case_to_stats)
    print_time_shares(case_to_speeds, seconds_spent, args)
    if pause_rows:
        print_pauses(pause_rows)
    print(f"\nThe run took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
