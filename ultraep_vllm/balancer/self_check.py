"""Check at start, on this machine, that replicas arrive intact and that the kernels' plans are right."""

import hashlib
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ultraep_kernels import Plan
from ultraep_kernels.remap.choose import choose_on_cpu
from ultraep_kernels.weight_copy import ON_DEMAND_PROGRAMS, PREFETCH_PROGRAMS, bind_weight_copy
from ultraep_kernels.weight_copy.state import MIN_REPLICAS
from ultraep_vllm.balancer.balancer import Balancer
from ultraep_vllm.balancer.calibration import skewed_ids
from ultraep_vllm.balancer.host_planner import PlannerSettings, plan_on_host
from ultraep_vllm.balancer.remapper import ExpertRemapper
from ultraep_vllm.common.arrays import Int32Array
from ultraep_vllm.common.config import BalancerConfig
from ultraep_vllm.common.errors import BalancerError
from ultraep_vllm.core.layout import LayoutState
from ultraep_vllm.distributed.expert_store import ExpertStore, synchronize
from ultraep_vllm.distributed.group import ExpertParallelGroup
from ultraep_vllm.distributed.host_prefetch import bind_host_prefetch
from ultraep_vllm.distributed.side_stream import make_side_stream

# The checked batch is large enough to have load to move, and small enough to be quick.
_MIN_CHECKED_TOKENS = 256
_MAX_CHECKED_TOKENS = 8192
_DECODED_TOKENS = 16


class _TestCopy(NamedTuple):
    layer: int
    distance: int  # How many ranks further round the domain the source is.
    row: int


def check_copies(store: ExpertStore, config: BalancerConfig) -> None:
    """Pull an expert from every peer, in every layer and into every bank, and compare each with its source.

    The copy kernel pulls each expert, and then the host's prefetch does.
    """
    capacity = store.layout_state.capacity
    group = store.group
    num_layers = len(store.tensors)
    num_peers = max(store.domain_size - 1, 1)
    num_filled_rows = store.layout_state.num_experts // capacity.num_ranks
    copies = [
        _TestCopy(layer=turn % num_layers, distance=1 + turn % num_peers, row=turn % num_filled_rows)
        for turn in range(max(num_layers, num_peers, capacity.num_banks))
    ]
    source_hashes = group.gather([_hash_row(store, copy.layer, copy.row) for copy in copies])
    side_stream = make_side_stream(group.device, config.kernels, group.rank, config.timeout)

    def copy_by_kernel(layer: int, bank: int, sources: torch.Tensor) -> None:
        copy_weights = bind_weight_copy(
            store.addresses[bank][layer], store.banks[bank], rank=group.rank, backend=config.kernels
        )
        copy_weights(sources.to(group.device), ON_DEMAND_PROGRAMS, None)

    def prefetch_from_host(layer: int, bank: int, sources: torch.Tensor) -> None:
        prefetch = bind_host_prefetch(
            store.addresses[bank][layer], store.banks[bank], rank=group.rank, layer=layer, backend=config.kernels
        )
        wait = side_stream.submit(partial(prefetch, sources.numpy()))
        wait()
        store.banks[bank].forget()

    name_to_copy = {"expert": copy_by_kernel}
    if config.prefetch:
        name_to_copy["prefetched expert"] = prefetch_from_host
    with group.together():
        for turn, (layer, distance, row) in enumerate(copies):
            slot = turn % capacity.num_slots
            bank = turn % capacity.num_banks
            source_ranks = store.neighbours(distance)
            sources = Plan.empty(capacity.num_ranks, capacity.num_slots).slot_expert
            sources[:, slot] = source_ranks * capacity.num_static + row
            peer = int(source_ranks[group.rank])
            expert = store.layout_state.layout.physical_to_logical[layer, peer, row]
            for name, copy in name_to_copy.items():
                store.poison(layer, bank)
                copy(layer, bank, sources)
                if _hash_row(store, layer, capacity.first_slot(bank) + slot) != source_hashes[peer][turn]:
                    raise _link_fault(
                        f"{name} {expert} of MoE layer {layer} did not arrive bit for bit from rank {peer}"
                    )

    for bank, bank_state in enumerate(store.banks):
        can_relay = bank_state.flags is not None and store.domain_size * capacity.num_slots >= MIN_REPLICAS
        if can_relay:
            _check_relay(store, bank, store.domain, config)
            _check_relay(store, bank, store.domain[::-1], config)
    synchronize(group.device)


def _check_relay(store: ExpertStore, bank: int, rank_order: range, config: BalancerConfig) -> None:
    """Fill every slot of a domain with one expert. The ranks take turns, so each must relay from all earlier ones."""
    capacity = store.layout_state.capacity
    group = store.group
    bank_state = store.banks[bank]
    source_hash = group.gather(_hash_row(store, 0, 0))[store.domain[0]]
    first_rank_of_domain = torch.arange(capacity.num_ranks) // store.domain_size * store.domain_size
    sources = (first_rank_of_domain * capacity.num_static)[:, None].repeat(1, capacity.num_slots)
    sources = sources.to(group.device, torch.int32)
    copy_weights = bind_weight_copy(
        store.addresses[bank][0], bank_state, rank=group.rank, spins=1, backend=config.kernels
    )
    slot_rows = range(capacity.first_slot(bank), capacity.first_slot(bank + 1))
    store.poison(0, bank)
    for turn, rank in enumerate(rank_order):
        with group.together():
            if rank != group.rank:
                continue
            copy_weights(sources, PREFETCH_PROGRAMS, None)
            missed_signals = bank_state.missed.tolist()
            bank_state.missed.zero_()
            for peer in rank_order[:turn]:
                if missed_signals[peer]:
                    raise _link_fault(f"rank {peer}'s signal that it can relay an expert did not arrive")
            if any(_hash_row(store, 0, row) != source_hash for row in slot_rows):
                relaying_ranks = list(rank_order[: turn + 1])
                raise _link_fault(f"an expert relayed by ranks {relaying_ranks} did not arrive bit for bit")


def check_plans(balancer: Balancer, group: ExpertParallelGroup, max_tokens: int) -> None:
    """Run a skewed batch through the real kernels, and compare the plan with the CPU's and the other ranks'."""
    remapper = balancer.remapper
    state = remapper.recorder.layout_state
    settings = remapper.recorder.settings
    num_tokens = min(int(np.clip(settings.min_tokens, _MIN_CHECKED_TOKENS, _MAX_CHECKED_TOKENS)), max_tokens)
    logical_ids = skewed_ids(state, num_tokens, settings.top_k).numpy()
    load = np.bincount(logical_ids.ravel(), minlength=state.num_experts)
    bucket = remapper.choose_route(0, num_tokens, must_plan=True).bucket
    forecast = remapper.forecasts[bucket]
    expected_pairs, expected_source = plan_on_host(
        load,
        state.layout.physical_to_logical[0],
        forecast.rows[0],
        forecast.row_format,
        PlannerSettings.of(settings, bucket),
    )
    expected_plan = (expected_source.tolist(), expected_pairs[:, state.capacity.num_static :].tolist())

    topk_ids = torch.tensor(logical_ids, dtype=torch.int32, device=group.device)
    ids_by_plan = balancer.remap_by_plan(0, topk_ids).cpu().numpy().copy()
    balancer.wait_for_slots()
    ids_by_table = torch.empty_like(topk_ids)
    if balancer.slots is not None:
        remapper.look_up(0, topk_ids, None, ids_by_table, is_distributed=False)
    plan = (remapper.source[0].tolist(), remapper.quota[0].tolist())
    _compile_host_code(remapper)
    is_choice_right = balancer.slots is None or _chooses_as_the_cpu(remapper, topk_ids[:_DECODED_TOKENS], group.rank)

    all_plans = group.gather(plan)
    with group.together():
        if plan != expected_plan:
            raise _kernel_fault("the device's plan differs from the CPU's")
        if plan != all_plans[0]:
            raise _kernel_fault("its plan differs from rank 0's")
        if not is_choice_right:
            raise _kernel_fault("the device's choice of copies differs from the CPU's")
        if balancer.slots is None:
            return
        physical_to_logical, rows = _first_layer_experts(state, balancer.slots.bank, expected_source)
        for physical_ids in (ids_by_plan, ids_by_table.cpu().numpy()):
            is_in_range = physical_ids.min() >= 0 and physical_ids.max() < physical_to_logical.size
            if not is_in_range or (physical_to_logical.ravel()[physical_ids] != logical_ids).any():
                raise _kernel_fault("a token was rerouted to another expert")
        pairs = np.bincount(ids_by_plan.ravel(), minlength=physical_to_logical.size).reshape(physical_to_logical.shape)
        if (pairs[:, rows] != expected_pairs).any():
            raise _kernel_fault("the replicas' loads differ from their quotas")


def _chooses_as_the_cpu(remapper: ExpertRemapper, topk_ids: torch.Tensor, rank: int) -> bool:
    """Turn on the choice of a small batch's copies for one launch, if the layout has any to choose from."""
    route = remapper.forecasts.route(0, num_tokens=0)
    if not remapper.may_choose_copies(route, topk_ids.numel()):
        return True
    inputs = remapper.choice_inputs
    inputs.is_worthwhile.fill_(1)
    on_device = torch.empty_like(topk_ids)
    remapper.choose_route(0, num_tokens=0)
    remapper.look_up(0, topk_ids, None, on_device, is_distributed=False)
    remapper.reset()

    state = remapper.recorder.layout_state
    capacity = state.capacity
    on_cpu = np.empty(topk_ids.shape, np.int32)
    choose_on_cpu(
        topk_ids.cpu().numpy(),
        np.zeros(0, bool),
        on_cpu,
        remapper.mark(topk_ids).cpu().numpy(),  # The device chose from the ids, so this checks the marks too.
        state.layout.logical_to_home[0],
        state.layout.redundant_to_home[0],
        inputs.read_times.cpu().numpy(),
        np.zeros((capacity.num_ranks, capacity.num_static), np.int32),
        False,
        rank,
        capacity.num_static,
        capacity.num_local_experts,
    )
    return np.array_equal(on_device.cpu().numpy(), on_cpu)


def _compile_host_code(remapper: ExpertRemapper) -> None:
    """Make numba compile the recorder's and the forecaster's code now, and not while requests wait."""
    remapper.end_batch()
    remapper.choose_route(0, num_tokens=0)
    remapper.end_batch()
    remapper.forecasts.reset_layer(0)
    remapper.reset()


def _first_layer_experts(state: LayoutState, bank: int, source: Int32Array) -> tuple[Int32Array, list[int]]:
    """The logical expert in every row [ranks, local experts] once a bank holds `source`, and the rows in use."""
    capacity = state.capacity
    rows = [*range(capacity.num_static), *range(capacity.first_slot(bank), capacity.first_slot(bank + 1))]
    physical_to_logical = np.full((capacity.num_ranks, capacity.num_local_experts), -1, np.int32)
    physical_to_logical[:, rows] = state.layout.with_replicas(source[None].repeat(state.num_layers, 0))[0]
    return physical_to_logical, rows


def _link_fault(what: str) -> BalancerError:
    return BalancerError(
        f"self-check failed: {what}. Peer access between these ranks is faulty (on PCIe, turn off ACS and the IOMMU); "
        "do not balance on this machine until it is mended"
    )


def _kernel_fault(what: str) -> BalancerError:
    return BalancerError(
        f"self-check failed: {what}. Check that all ranks run the same ultraep-vllm, clear Triton's cache "
        "(~/.triton), and report this with the GPU model and the Triton version"
    )


def _hash_row(store: ExpertStore, layer: int, row: int) -> bytes:
    digest = hashlib.sha256()
    for tensor in store.tensors[layer]:
        digest.update(tensor[row].cpu().numpy().data)
    return digest.digest()
