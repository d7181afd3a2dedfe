"""Prove at start, on this machine, that replicas arrive whole and that the plans are right."""

import hashlib

import numpy as np
import torch

from ultraep_kernels import Plan, plan
from ultraep_kernels.stream import PREFETCH_PROGRAMS, REPAIR_PROGRAMS, Bank, bind_stream
from ultraep_kernels.stream.state import MIN_REPLICAS
from ultraep_vllm.runtime.balancer import Balancer
from ultraep_vllm.runtime.config import BalancerConfig
from ultraep_vllm.runtime.errors import BalancerError
from ultraep_vllm.runtime.store import ExpertStore, synchronize

_CHECKED_TOKENS = 256, 8192  # the fewest, so that there is load to move; the most, so that the check is quick


def check_copies(store: ExpertStore, config: BalancerConfig) -> None:
    """Pull an expert from every peer, and one in every layer; compare each with what its home holds."""
    layout, group = store.layout, store.group
    rounds = []  # the layer, how many ranks away the home is, and the expert's row there
    peers = max(store.domain_size - 1, 1)
    for turn in range(max(len(store.rows), peers, layout.banks)):
        rounds.append((turn % len(store.rows), 1 + turn % peers, turn % (layout.experts // layout.ranks)))
    originals = group.gather([_fingerprint(store, layer, row) for layer, _, row in rounds])
    with group.together():
        for turn, (layer, distance, row) in enumerate(rounds):
            slot, bank, homes = turn % layout.slots, turn % layout.banks, store.neighbours(distance)
            wanted = Plan.empty(layout.ranks, layout.slots).slot_expert
            wanted[:, slot] = homes * layout.homes + row
            store.poison(layer, bank)
            fill = bind_stream(store.addresses[bank][layer], store.banks[bank], rank=group.rank, backend=config.kernels)
            fill(wanted.to(group.device), REPAIR_PROGRAMS, None)
            peer = int(homes[group.rank])
            if _fingerprint(store, layer, layout.homes + bank * layout.slots + slot) != originals[peer][turn]:
                expert = layout.experts_of(peer, layer)[row]
                raise _link_fault(f"expert {expert} of MoE layer {layer} did not arrive bit for bit from rank {peer}")
    for bank, state in enumerate(store.banks):
        if state.flags is not None and store.domain_size * layout.slots >= MIN_REPLICAS:
            for order in (1, -1):
                _check_relay(store, bank, state, order, config)
    synchronize(group.device)


def _check_relay(store: ExpertStore, bank: int, state: Bank, order: int, config: BalancerConfig) -> None:
    """Fill every slot of a domain with one expert. The ranks take turns, so each must relay from all before it."""
    layout, group, turns = store.layout, store.group, store.domain[::order]
    original = group.gather(_fingerprint(store, 0, 0))[store.domain[0]]
    first_ranks = torch.arange(layout.ranks) // store.domain_size * store.domain_size
    wanted = (first_ranks * layout.homes)[:, None].repeat(1, layout.slots).to(group.device, torch.int32)
    fill = bind_stream(store.addresses[bank][0], state, rank=group.rank, spins=1, backend=config.kernels)
    store.poison(0, bank)
    for turn, rank in enumerate(turns):
        with group.together():
            if rank == group.rank:
                fill(wanted, PREFETCH_PROGRAMS, None)
                missed = state.missed.tolist()
                state.missed.zero_()
                for peer in (peer for peer in turns[:turn] if missed[peer]):
                    raise _link_fault(f"rank {peer}'s signal that it can relay an expert did not arrive")
                first = layout.homes + bank * layout.slots
                if any(_fingerprint(store, 0, first + slot) != original for slot in range(layout.slots)):
                    raise _link_fault(
                        f"an expert relayed by ranks {list(turns[: turn + 1])} did not arrive bit for bit"
                    )


def check_plans(balancer: Balancer, top_k: int, max_tokens: int) -> None:
    """Take a skewed batch through the real path, and compare it with the twin's plan and the other ranks'."""
    layout, group, tuning = balancer.layout, balancer.group, balancer.tuning
    tokens = min(int(np.clip(tuning.min_tokens, *_CHECKED_TOKENS)), max_tokens)
    random = np.random.default_rng(0)
    chance = 1 / np.arange(1, layout.experts + 1)
    ids = random.choice(layout.experts, (tokens, top_k), p=chance / chance.sum())
    at = layout.position_table(1)[0, ids]
    load = torch.from_numpy(np.bincount(at.ravel(), minlength=layout.positions)).int()
    expected = plan(
        load, ranks=layout.ranks, slots=layout.slots, copy_cost=tuning.repair_cost, domain_size=tuning.domain_size
    )

    physical = balancer.route_by_plan(0, torch.tensor(ids, dtype=torch.int32, device=group.device)).cpu().numpy()
    balancer.release(0)
    found = balancer.router.plans.slot_expert[0].tolist(), balancer.router.plans.slot_quota[0].tolist()
    balancer.forget()
    plans = group.gather(found)
    with group.together():
        if found != (expected.slot_expert.tolist(), expected.slot_quota.tolist()):
            raise _kernel_fault("the device's plan differs from the CPU twin's")
        if found != plans[0]:
            raise _kernel_fault("its plan differs from rank 0's")
        if balancer.store is not None:
            bank = layout.homes + balancer.bank * layout.slots + np.arange(layout.slots)
            rows = np.full((layout.ranks, layout.rows), -1)
            rows[:, : layout.homes], rows[:, bank] = np.arange(layout.positions).reshape(layout.ranks, -1), found[0]
            held = rows.ravel()
            received = np.bincount(physical.ravel().clip(0), minlength=len(held))[: len(held)]
            if physical.min() < 0 or physical.max() >= len(held) or (held[physical] != at).any():
                raise _kernel_fault("a token was rerouted to another expert")
            if received.reshape(layout.ranks, -1)[:, bank].tolist() != found[1]:
                raise _kernel_fault("the replicas' loads differ from their quotas")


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


def _fingerprint(store: ExpertStore, layer: int, row: int) -> bytes:
    digest = hashlib.sha256()
    for rows in store.rows[layer]:
        digest.update(rows[row].cpu().numpy().data)
    return digest.digest()
