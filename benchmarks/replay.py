"""The time and memory of `ultraep replay` on 64 ranks, for 58 layers of 256 experts."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import torch

from benchmarks.timing import hardware, print_header, print_row

NUM_RANKS = 64
# These are DeepSeek-V3's sizes.
NUM_LAYERS = 58
NUM_EXPERTS = 256


def write_trace(path: str, num_steps: int) -> None:
    """Write an .npy file of int64 [steps, layers, experts], one step at a time so that it is never all in memory."""
    rng = np.random.default_rng(0)
    popularity = rng.lognormal(7, 0.8, (NUM_LAYERS, NUM_EXPERTS))
    header = {"descr": "<i8", "fortran_order": False, "shape": (num_steps, NUM_LAYERS, NUM_EXPERTS)}
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for _ in range(num_steps):
            load = popularity * rng.lognormal(0, 0.2, popularity.shape)
            file.write(load.astype("<i8").tobytes())


def measure_replay(path: str, flags: list[str]) -> tuple[float, int]:
    """The seconds and the peak megabytes of one replay, in a process of its own."""
    command = [sys.executable, "-m", "ultraep_vllm.cli.main", "replay", path, "--ranks", str(NUM_RANKS), *flags]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)  # Unlike `process.wait`, this also gives the peak memory.
    if status != 0:
        sys.exit("the replay failed")
    return time.perf_counter() - started, usage.ru_maxrss // 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to `ultraep replay`.")
    parser.add_argument("--steps", type=int, nargs="+", default=[1000, 5120])
    args, replay_flags = parser.parse_known_args()
    print(f"Measured on {hardware(torch.device('cpu'))}.")
    print_header("steps", "seconds", "peak MB")
    for num_steps in args.steps:
        with tempfile.NamedTemporaryFile() as file:
            write_trace(file.name, num_steps)
            seconds, peak_megabytes = measure_replay(file.name, replay_flags)
        print_row([num_steps, f"{seconds:.1f}", peak_megabytes])


if __name__ == "__main__":
    main()
