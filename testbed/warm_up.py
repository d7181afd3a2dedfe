"""Fill numba's cache before the tests. From an empty one, every rank of the first tests would compile the same code."""

import multiprocessing
from dataclasses import replace

import numpy as np

from ultraep_vllm.common.costs import Costs
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.history import LoadSummary
from ultraep_vllm.placement.rebalance_policy import RebalancePolicy
from ultraep_vllm.replay.simulation import Simulation

SETTINGS = ResolvedSettings(2, 1, 2, Costs(copy=2, window=50), route="auto", adapts=True)
DECODING = replace(SETTINGS, num_redundant=2, min_tokens=1000)
LAYOUT = np.arange(4, dtype=np.int32).reshape(1, 2, 2)
LOAD = np.array([[90, 40, 10, 20]], np.int32)


def compile_policy():
    RebalancePolicy(SETTINGS).rearranged(LoadSummary(LOAD.astype(float), 1), LAYOUT)


if __name__ == "__main__":
    policy = multiprocessing.Process(target=compile_policy)
    policy.start()
    Simulation(SETTINGS, LAYOUT).batches(np.stack([LOAD] * 3))
    Simulation(DECODING, np.array([[[0, 1, 2], [2, 3, 0]]])).batches(np.stack([LOAD] * 3))
    policy.join()
