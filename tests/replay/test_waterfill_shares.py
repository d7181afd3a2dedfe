"""The shares of the load at which the forecasts make Waterfill aim."""

import numpy as np
import pytest

from ultraep_kernels.remap.waterfill import SHARE_BITS
from ultraep_vllm.common.costs import Costs
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.replay.simulation import Simulation

COSTS = Costs(copy=10**6, read=200)
LOAD = np.array([[900, 20, 20, 20, 240, 240, 240, 240]], np.int32)


@pytest.mark.parametrize("route", ["auto", "plan"])
@pytest.mark.parametrize("speeds", [(1, 1), (1, 0.8)])
def test_they_even_out_the_time_of_reads_and_slow_ranks(route, speeds):
    settings = ResolvedSettings(2, 1, 2, COSTS, prefetch=False, route=route, waterfill_per_load=1, rank_speed=speeds)
    simulation = Simulation(settings, np.arange(8, dtype=np.int32).reshape(1, 2, 4))
    assert simulation.forecast_for(LOAD).waterfill_corrections.tolist() == [[0, 0]]
    simulation.run(np.stack([LOAD] * 4))
    corrections = simulation.forecast_for(LOAD).waterfill_corrections[0] / 2**SHARE_BITS
    rank_load = (settings.speeds / sum(speeds) + corrections) * 2 * LOAD.sum()
    times = (rank_load + (COSTS.row_time(LOAD) - LOAD).reshape(2, 4).sum(1)) / speeds
    assert rank_load.sum() == pytest.approx(2 * LOAD.sum(), rel=1e-3)
    assert times[0] == pytest.approx(times[1], rel=1e-3)
