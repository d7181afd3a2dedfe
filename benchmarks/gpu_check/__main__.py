"""Run the benchmarks and then the tests that need a GPU, into one JSON report. A part that fails stops no other."""

import argparse
import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.gpu_check.bench import Bench, Figures
from benchmarks.timing import hardware

ROOT = Path(__file__).parents[2]
SECONDS_IN_ALL = 450
# Each benchmark, and the seconds after which it is stopped. They run one at a time, in processes of their own.
BENCHMARKS = {"kernels": 70, "copies": 50, "costs": 40, "shared_expert": 40, "prefill": 110}
# These run side by side in the time that is left, most of which goes to compiling.
TESTS = (
    "tests/kernels/test_plan.py",
    "tests/kernels/test_reroute.py",
    "tests/kernels/test_distributed_batch.py",
    "tests/kernels/test_weight_copy.py",
    "tests/kernels/test_reduce.py",
    "tests/kernels/test_stopwatch.py",
    "tests/kernels/test_waterfill.py",
    "tests/kernels/test_choose.py",
    "tests/kernels/test_plan_for_time.py",
    "tests/balancer/test_graphs.py",
    "tests/balancer/test_balancer.py",
    "tests/balancer/test_self_check.py",
    "tests/distributed/test_memory.py",
    "tests/balancer/test_recorder.py",
    "tests/core/test_layout.py",
    "tests/training/test_layer.py",
)
_PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
_TESTS_AT_ONCE = 6
# A busy CPU may be this much slower than a GPU, even at a rehearsal's sizes.
_REHEARSAL_SLOWDOWN = 10
# The report keeps this much of the end of each part's output, and a failed part prints a little less.
_LOG_CHARACTERS = 6000
_PRINTED_LOG_CHARACTERS = 1500


def run(command: list[str], timeout: float) -> Figures:
    """The command's status, its time, and the end of its output. At the end, all its processes are stopped."""
    started = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=_environment(), stdout=output, stderr=output, start_new_session=True
        )
        try:
            exit_code = process.wait(max(timeout, 0))
            status = "passed" if exit_code == 0 else "failed"
        except subprocess.TimeoutExpired:
            status = "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        log = output.read()[-_LOG_CHARACTERS:]
    return {"status": status, "seconds": round(time.monotonic() - started, 1), "log": log}


def _environment() -> dict[str, str]:
    """The environment in which a part runs from this checkout, with nothing installed."""
    inherited = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels"), *inherited]),
        # Other pytest plugins on the machine must not break the tests.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }


def run_parts(parts: list[str], is_rehearsal: bool) -> Iterator[tuple[str, Figures]]:
    """Yield the name and the result of each benchmark and each test file, as it ends."""
    slowdown = _REHEARSAL_SLOWDOWN if is_rehearsal else 1
    deadline = time.monotonic() + SECONDS_IN_ALL * slowdown
    for name, timeout in BENCHMARKS.items():
        if name in parts:
            yield name, _run_benchmark(name, timeout * slowdown, is_rehearsal)
    if "tests" not in parts:
        return

    def run_pytest(*arguments: str) -> Figures:
        return run([*_PYTEST, *arguments], deadline - time.monotonic())

    if is_rehearsal:
        # `make test` runs these tests on the stand-in GPU anyway, so a rehearsal only collects them.
        yield "tests", run_pytest("--collect-only", *TESTS)
    else:
        with ThreadPoolExecutor(_TESTS_AT_ONCE) as pool:
            yield from zip(TESTS, pool.map(run_pytest, TESTS), strict=True)


def _run_benchmark(name: str, timeout: float, is_rehearsal: bool) -> Figures:
    with tempfile.NamedTemporaryFile("r") as file:
        command = [sys.executable, "-m", __package__, "--measure", name, "--report", file.name]
        if is_rehearsal:
            command.append("--rehearse")
        result = run(command, timeout)
        if result["status"] == "passed":
            result["figures"] = json.load(file)
    return result


def print_result(name: str, result: Figures) -> None:
    print(f"{name}: {result['status']} in {result['seconds']} s")
    _print_figures(result.get("figures", {}), indent="  ")
    if result["status"] != "passed":
        print(result["log"][-_PRINTED_LOG_CHARACTERS:])
    sys.stdout.flush()


def _print_figures(figures: Figures, indent: str) -> None:
    for name, value in figures.items():
        if isinstance(value, float):
            print(f"{indent}{name}: {value:.4g}")
        elif not isinstance(value, dict):
            print(f"{indent}{name}: {value}")
        elif "target" in value:
            verdict = "met" if value["met"] else "MISSED"
            print(f"{indent}{name}: {value['value']:.4g} ({verdict}: {value['target']})")
        else:
            print(f"{indent}{name}")
            _print_figures(value, indent + "  ")


def main() -> int:
    all_parts = [*BENCHMARKS, "tests"]
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path(os.environ.get("OUT", ".")) / "gpu-check.json")
    parser.add_argument("--parts", nargs="+", choices=all_parts, default=all_parts)
    parser.add_argument("--rehearse", action="store_true", help="run at tiny sizes on a CPU; the times mean nothing")
    # `_run_benchmark` gives this flag to the process that it starts.
    parser.add_argument("--measure", choices=BENCHMARKS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        part = importlib.import_module(f"{__package__}.{args.measure}")
        figures = part.measure(Bench.start(args.rehearse))
        args.report.write_text(json.dumps(figures))
        return 0
    if not args.rehearse and not torch.cuda.is_available():
        parser.error("there is no GPU here. To try the script without one, run: make gpu-check ARGS=--rehearse")

    machine = "a rehearsal on a CPU" if args.rehearse else hardware(torch.device("cuda"))
    name_to_result: dict[str, Figures] = {}
    report = {"hardware": machine, "triton": version("triton"), "parts": name_to_result}
    # If the path cannot be written, this fails before any of the GPU's time is spent.
    args.report.write_text(json.dumps(report))
    for name, result in run_parts(args.parts, args.rehearse):
        name_to_result[name] = result
        args.report.write_text(json.dumps(report, indent=1))
        print_result(name, result)
    print(f"Measured on {machine}. The report is in {args.report}.")
    all_passed = all(result["status"] == "passed" for result in name_to_result.values())
    return 0 if all_passed else 1


if __name__ == "__main__":
    sys.exit(main())
