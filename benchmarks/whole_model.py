"""The whole model's modelled gain, as `ultraep replay` gives it: for the README, and for two published setups.

The folder holds deepseek-v3.npy and deepseek-r1.npy. See docs/development/benchmarks.md.
"""

import argparse
import tempfile
from dataclasses import replace
from importlib import resources
from pathlib import Path

import numpy as np

from benchmarks.timing import print_header, print_row
from ultraep_vllm.replay.options import DEEP_EP, ReplayOptions, TraceOptions
from ultraep_vllm.replay.result import ReplayResult
from ultraep_vllm.replay.runner import replay_trace

NUM_STEPS = 12
TOP_K = 8
# The ranks, the tokens in a batch and the redundant experts.
SETUPS = ((8, 8192, 0), (8, 65_536, 0), (8, 65_536, 32), (32, 262_144, 32))


def replay_deepseek(
    history: np.ndarray, load: np.ndarray, num_ranks: int, num_tokens: int, **options: object
) -> ReplayResult:
    """history, load: totals [layers, experts]. The batches are drawn at random by the shares of `load`."""
    shares = load / load.sum(1, keepdims=True)
    with tempfile.TemporaryDirectory() as folder:
        trace_path = Path(folder, "trace.npy")
        history_path = Path(folder, "history.npy")
        np.save(trace_path, np.random.default_rng(0).multinomial(num_tokens * TOP_K, shares, (NUM_STEPS, len(load))))
        np.save(history_path, history[None])
        trace = TraceOptions(trace_path, num_ranks=num_ranks, model="deepseek-v3", gpu="h200")
        return replay_trace(ReplayOptions(trace, history_path=history_path, all2all_backend=DEEP_EP, **options)).result


def print_gains(title: str, policies: dict) -> None:
    none = policies["none"]
    speedups = [policies[name].modelled_prefill_speedup for name in ("eplb", "ultraep")]
    experts = policies["ultraep"].modelled_expert_speedup
    cells = [f"{none.imbalance:.2f}", f"{none.modelled_prefill_tokens_per_second:,.0f}"]
    print_row([title, *cells, *(f"{ratio:.2f}" for ratio in (*speedups, experts))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    earlier, later = np.load(args.folder / "deepseek-v3.npy").astype(np.float64)
    unrelated = np.load(args.folder / "deepseek-r1.npy").astype(np.float64)

    print_header("setup", "imbalance", "tokens/s with no balancing", "EPLB", "ours", "ours, experts only")
    for num_ranks, num_tokens, num_redundant in SETUPS:
        for traffic, history in (("same traffic", earlier), ("other traffic", unrelated)):
            result = replay_deepseek(history, later, num_ranks, num_tokens, num_redundant=num_redundant)
            print_gains(f"{num_ranks} H200, {num_tokens:,} tokens, +{num_redundant}, {traffic}", result.policies)

    deepseek_v4 = resources.files("aiconfigurator_core") / "model_configs/nvidia--DeepSeek-V4-Pro-NVFP4_config.json"
    published = {
        "EvenMoE": ReplayOptions(
            TraceOptions(None, model="deepseek-v3", gpu="h200"), num_redundant=32, prompt_tokens=1024
        ),
        "ISER-MoE": ReplayOptions(
            TraceOptions(None, model=str(deepseek_v4), gpu="gb200"), num_slots=3, prompt_tokens=8192
        ),
    }
    for name, options in published.items():
        result = replay_trace(replace(options, all2all_backend=DEEP_EP)).result
        for scenario in result.scenarios:
            print_gains(f"{name}'s setup, made-up traffic, by {result.step_model}", scenario.policies)


if __name__ == "__main__":
    main()
