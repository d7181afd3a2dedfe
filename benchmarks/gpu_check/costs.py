"""The cost model's constants: an expert's time against its load, with torch's matrix products, in bf16 and FP8."""

from functools import partial

import numpy as np
import torch

from benchmarks.gpu_check.bench import Bench, Figures

LOADS = (16, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
EXPERTS = 8  # taken in turn, so that no weights are still in the cache when their turn comes again


def measure(bench: Bench) -> Figures:
    figures: Figures = {"setup": "one expert's two products, without the activation between them; microseconds"}
    loads = LOADS[: bench.size(len(LOADS), 3)]
    for name in ("qwen3-235b", "deepseek-v3"):
        model = bench.model(name)
        shapes = (2 * model.inner, model.hidden), (model.hidden, model.inner)
        for label, dtype in (("bf16", torch.bfloat16), ("fp8", torch.float8_e4m3fn)):
            weights = [(bench.random(EXPERTS, *shape) * shape[1] ** 0.5).to(dtype) for shape in shapes]
            times = [_expert_time(bench, weights, load) for load in loads]
            # The largest loads give the time of a pair, and the smallest that of reading the weights.
            pair = float(np.polyfit(loads[-3:], times[-3:], 1)[0])
            figures[f"{name}, {label}"] = {
                "time by load": dict(zip(loads, times, strict=True)),
                "a pair": pair,
                "a read, in pairs": times[0] / pair,
            }
    return figures


def _expert_time(bench: Bench, weights: list[torch.Tensor], load: int) -> float:
    inputs = [(bench.random(load, each.shape[2]) * each.shape[2] ** 0.5).to(each.dtype) for each in weights]
    one = torch.ones((), device=bench.device)
    scaled = partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.bfloat16)
    product = torch.mm if weights[0].dtype == torch.bfloat16 else scaled

    def all_experts() -> None:
        for expert in range(EXPERTS):
            for x, matrices in zip(inputs, weights, strict=True):
                product(x, matrices[expert].T)

    return bench.microseconds(all_experts, calls=2) / EXPERTS
