"""Traffic with a given imbalance, for a replay without a trace."""

import numpy as np

from ultraep_vllm.common.arrays import FloatArray, sum_into
from ultraep_vllm.core.hardware import ModelShape
from ultraep_vllm.core.layout import linear_homes
from ultraep_vllm.traces import Trace
from ultraep_vllm.traces.source import RawTrace

# Assumed: this share of the variance of the experts' log-loads is new in each batch. No layout can balance it.
CHANGING_SHARE = 0.1
_NUM_LAYERS = 16  # The layers are alike, so a few stand for all.
_NUM_STEPS = 10
_NUM_HISTORY_STEPS = 32
_MAX_SPREAD = 4  # The largest deviation of the log-loads.
_NUM_BISECTIONS = 16


def made_up_traffic(model: ModelShape, num_ranks: int, num_tokens: int, imbalance: float) -> tuple[Trace, FloatArray]:
    """A trace with lognormal loads, and the total load [layers, experts] of earlier batches of the same traffic.

    imbalance: of vLLM's linear placement. The trace has the nearest that these sizes allow.
    """
    random = np.random.default_rng(0)
    shape = (_NUM_HISTORY_STEPS + _NUM_STEPS, _NUM_LAYERS, model.num_experts)
    lasting = random.standard_normal(shape[1:]) * np.sqrt(1 - CHANGING_SHARE)
    log_loads = lasting + random.standard_normal(shape) * np.sqrt(CHANGING_SHARE)
    home_rank = linear_homes(_NUM_LAYERS, model.num_experts, num_ranks)

    def loads_at(spread: float) -> FloatArray:
        loads = np.exp(spread * log_loads)
        for _ in range(4):  # No expert gets a token twice, and what it loses goes to the others.
            loads = np.minimum(loads / loads.sum(2, keepdims=True) * model.top_k, 1)
        return np.asarray(loads / loads.sum(2, keepdims=True) * model.top_k * num_tokens)

    low, high = 0.0, float(_MAX_SPREAD)
    for _ in range(_NUM_BISECTIONS):
        middle = (low + high) / 2
        rank_load = sum_into(num_ranks, home_rank, loads_at(middle)[-_NUM_STEPS:])
        low, high = (middle, high) if (rank_load.max(2) / rank_load.mean(2)).mean() < imbalance else (low, middle)
    loads = loads_at(high)
    counts = random.multinomial(num_tokens * model.top_k, loads[-_NUM_STEPS:] / loads[-_NUM_STEPS:].sum(2)[..., None])
    return Trace(RawTrace.from_counts(counts)), loads[:-_NUM_STEPS].sum(0)
