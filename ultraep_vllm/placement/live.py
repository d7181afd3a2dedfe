"""The advice that the dashboard gives on a placement."""

import json

from ultraep_server.schemas import PlacementAdvice
from ultraep_vllm.placement.advice import advise
from ultraep_vllm.placement.simulation import Cluster
from ultraep_vllm.report import Counts, Report
from ultraep_vllm.runtime.costs import Costs


def advice_for(loads: Counts, report: Report) -> PlacementAdvice:
    setup = report.setup
    costs = Costs(setup.copy_cost, relay=setup.relay)
    cluster = Cluster(setup.ranks, setup.slots, setup.ranks // setup.domains, costs, setup.prefetch)
    if (advice := advise(loads, report.home, cluster, setup.model)) is None:
        raise ValueError("too few batches have had load")
    return PlacementAdvice(
        batches=len(loads),
        modelled_imbalance_present=advice.imbalance_present,
        modelled_imbalance_proposed=advice.imbalance_proposed,
        pays=advice.pays,
        placement=json.loads(advice.placement.dumps()),
    )
