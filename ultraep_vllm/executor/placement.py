"""The placement file in a server, and the advice that the dashboard gives on it."""

import json

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group

from ultraep_server.schemas import PlacementAdvice
from ultraep_vllm.placement import Placement, PlacementError, advise
from ultraep_vllm.placement.simulation import Cluster
from ultraep_vllm.report import Counts, Report
from ultraep_vllm.runtime.costs import Costs
from ultraep_vllm.runtime.errors import BalancerError
from ultraep_vllm.runtime.group import Group


def read_placement(path: str, config: VllmConfig, *, ranks: int, experts: int, layers: int | None = None) -> Placement:
    """The number of MoE `layers` is known only once the model is built."""
    model = config.model_config
    try:
        placement = Placement.load(path)
        # A trace carries the name that its model was served under.
        name = str(model.served_model_name) if placement.model == model.served_model_name else model.model
        placement.check_fits(layers=layers or placement.layers, experts=experts, ranks=ranks, model=name)
    except PlacementError as error:
        raise BalancerError(f"--moe-balancer-config: {error}") from None
    return placement


def placed_homes(path: str, config: VllmConfig, linear: Counts) -> Counts:
    """The homes [layers, experts] of this pipeline stage's layers, which by default are `linear`."""
    stages = Group(get_pp_group().cpu_group, torch.device("cpu"))
    layers, ranks = stages.gather(len(linear)), int(linear.max()) + 1
    placement = read_placement(path, config, ranks=ranks, experts=linear.shape[1], layers=sum(layers))
    home = np.array(placement.home[sum(layers[: stages.rank]) :][: len(linear)])
    if (np.sort(home) != linear).any():
        raise BalancerError(
            "the placement must give each rank as many experts as it has without one, the first ranks taking the "
            "remainder: make it with `ultraep place`"
        )
    return home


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
