"""From loaded weights to balancers, one for each bank, that have passed their self-check."""

import torch

from ultraep_kernels.backend import uses_triton
from ultraep_vllm.runtime.balancer import Balancer
from ultraep_vllm.runtime.config import BalancerConfig
from ultraep_vllm.runtime.domains import domain_size_for, peer_access
from ultraep_vllm.runtime.errors import BalancerError
from ultraep_vllm.runtime.graphs import watch_graphs
from ultraep_vllm.runtime.group import Group
from ultraep_vllm.runtime.lane import lane_for
from ultraep_vllm.runtime.layout import Layout
from ultraep_vllm.runtime.recorder import Recorder
from ultraep_vllm.runtime.selfcheck import check_copies, check_plans
from ultraep_vllm.runtime.store import ExpertStore
from ultraep_vllm.runtime.tuning import ExpertShape, Tuning, tune


def find_domain_size(group: Group, config: BalancerConfig, *, moves: bool) -> int:
    """Needs no weights, so it can refuse a setup before they load."""
    uses_triton(group.device, config.kernels)
    group.require_same(config, "have different balancer settings: give all the same")
    size = domain_size_for(peer_access(group, config.timeout), config.domain_size)
    if size == 1 and moves:
        raise BalancerError(
            "no two ranks can read each other's memory, so no expert can be copied. Put two or more consecutive ranks "
            "on each host, in one container, on GPUs with peer access; `ultraep doctor` shows what is found"
        )
    return size


def start_balancers(
    store: ExpertStore, shape: ExpertShape, config: BalancerConfig, *, max_tokens: int
) -> list[Balancer]:
    """Every rank calls this once its layers are in `store`. `max_tokens` bounds a batch over all ranks."""
    tuning = connect_and_tune(store, shape, config)
    return _checked(store.layout, store.group, store, shape, config, tuning, len(store.rows), max_tokens)


def start_observers(
    layout: Layout,
    group: Group,
    shape: ExpertShape,
    config: BalancerConfig,
    *,
    domain_size: int,
    layers: int,
    max_tokens: int,
) -> list[Balancer]:
    """Balancers that move nothing. They time the links on one made-up expert a rank, and then free it."""
    probe = ExpertStore(Layout.linear(group.size, group.size, slots=1), group, domain_size)
    probe.add_layer([torch.full((2, shape.nbytes), group.rank % 255, dtype=torch.uint8, device=group.device)])
    tuning = connect_and_tune(probe, shape, config)
    group.barrier()
    return _checked(layout, group, None, shape, config, tuning, layers, max_tokens)


def connect_and_tune(store: ExpertStore, shape: ExpertShape, config: BalancerConfig) -> Tuning:
    # A CPU's ranks share one memory, so there is no link for a relay to spare.
    relay = store.group.device.type == "cuda" if config.relay is None else config.relay
    # Poisoning overwrites the slots without a signal, so a peer could relay the poison.
    store.connect(relay=relay and not config.poison_slots, timeout=config.timeout)
    check_copies(store, config)
    return tune(store, shape, config)


def _checked(
    layout: Layout,
    group: Group,
    store: ExpertStore | None,
    shape: ExpertShape,
    config: BalancerConfig,
    tuning: Tuning,
    layers: int,
    max_tokens: int,
) -> list[Balancer]:
    recorder, balancers = Recorder(layout, layers, group.device, config.kernels), []
    for bank in range(layout.banks):
        lane, max_pairs = lane_for(group.device, config.kernels, group.rank, config.timeout), max_tokens * shape.top_k
        balancers.append(
            Balancer(layout, group, store, config, tuning, recorder=recorder, lane=lane, bank=bank, max_pairs=max_pairs)
        )
        check_plans(balancers[-1], shape.top_k, max_tokens)
        watch_graphs(balancers[-1])
    return balancers
