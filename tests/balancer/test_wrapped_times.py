"""A stall can last longer than the stopwatch's 32 bits hold."""

import numpy as np
import torch

from ultraep_vllm.common.costs import Costs
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.replay.simulation import Simulation


def test_a_time_that_wrapped_round_does_not_stop_the_recorder():
    simulation = Simulation(ResolvedSettings(2, 1, 2, Costs(copy=2), adapts=True), np.arange(4).reshape(1, 2, 2))
    counters = simulation._remapper.counters
    take_large_batch = counters.take_large_batch

    def with_wrapped_ticks(*args):
        download = take_large_batch(*args)
        buffer = torch.from_numpy(download.wait())
        buffer[-2 - counters.counts.ticks.numel() : -2] = -1000
        return download

    counters.take_large_batch = with_wrapped_ticks
    assert simulation.run(np.full((4, 1, 4), 100, np.int32)).rank_load.sum() == 1600
