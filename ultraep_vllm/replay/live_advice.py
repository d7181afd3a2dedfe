"""The dashboard's advice on whether a placement file would pay.

The advice simulates the server with the server's own settings, as `ultraep replay` does with its trace.
"""

import json
import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ultraep_server.schemas import PlacementAdvice
from ultraep_vllm.common.arrays import Int32Array, Int64Array
from ultraep_vllm.common.report import Report
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.placement.file import Placement
from ultraep_vllm.placement.homes import MovingAverage, choose_homes
from ultraep_vllm.replay.sampling import WARM_UP_STEPS
from ultraep_vllm.replay.simulation import MIN_SAVING, Simulation

_MIN_BATCHES = 2 * WARM_UP_STEPS
# This bounds the work in the API server, however many batches it has kept.
_MAX_JUDGED_BATCHES = 32


@dataclass(frozen=True)
class _Score:
    """How a layout does once each batch has been balanced. Both figures are modelled."""

    imbalance: float
    time: float  # The experts' time, with the waits for copies.


def advice_for(loads: Int64Array, report: Report) -> PlacementAdvice:
    """Compare the server's layout with a new placement, on `loads` [batches, layers, experts], oldest first.

    The placement is chosen from the older half of the batches and judged on the newer half, so it cannot gain by
    fitting noise. The file that is offered is then chosen from all batches.
    """
    settings = report.info.settings
    loaded_batches = loads[loads.any((1, 2))].astype(np.int32, copy=False)
    if len(loaded_batches) < _MIN_BATCHES:
        raise ValueError("too few batches have had load")
    older, newer = np.array_split(loaded_batches, 2)

    _, num_layers, num_experts = loads.shape
    average = MovingAverage(num_layers, num_experts)
    average.add(older)
    trial_homes = choose_homes(average.load, num_ranks=settings.num_ranks, domain_size=settings.domain_size)
    average.add(newer)
    final_homes = choose_homes(average.load, num_ranks=settings.num_ranks, domain_size=settings.domain_size)

    # The server may have redundant experts now, but with a placement file it would have none.
    present = _score(settings, report.layout, older, newer)
    proposed = _score(replace(settings, num_redundant=0), trial_homes, older, newer)
    placement = Placement.from_home_ranks(final_homes, settings.num_ranks, settings.domain_size, report.info.model)
    return PlacementAdvice(
        batches=len(loads),
        modelled_imbalance_present=present.imbalance,
        modelled_imbalance_proposed=proposed.imbalance,
        pays=proposed.time <= present.time * (1 - MIN_SAVING),
        placement=json.loads(placement.dumps()),
    )


def _score(settings: ResolvedSettings, layout: NDArray[np.integer], older: Int32Array, newer: Int32Array) -> _Score:
    """layout: in either form that `Simulation` takes."""
    simulation = Simulation(settings, layout)
    simulation.run(older[-WARM_UP_STEPS:])
    stride = math.ceil(len(newer) / _MAX_JUDGED_BATCHES)
    outcome = simulation.run(newer[::stride])
    imbalance = outcome.imbalance
    return _Score(imbalance=float(imbalance[imbalance > 0].mean()), time=outcome.time)
