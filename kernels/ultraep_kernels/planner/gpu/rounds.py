"""Count the copies that each rank receives and sends. A relayed expert is sent once by its home and each receiver."""

from ultraep_kernels.planner import search
from ultraep_kernels.planner.gpu.domain import Draft, domain_experts, domain_ranks, home_of, own_experts
from ultraep_kernels.planner.gpu.vectors import add_to, pick
from ultraep_kernels.support.triton_import import tl, triton


@triton.jit
def clear_receivers(draft: Draft, first_rank: tl.tensor, SHAPE: tl.constexpr) -> None:
    for start in range(0, SHAPE.domain_experts, SHAPE.expert_block):
        experts, is_expert = domain_experts(first_rank, start, SHAPE)
        tl.store(draft.num_receivers + experts, 0, mask=is_expert)
    tl.debug_barrier()


@triton.jit
def add_receiver(
    draft: Draft, home: tl.tensor, expert: tl.tensor, num_copies: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Count `num_copies`, which is 0 or 1, for an expert. Returns by how much a copy changes its home's sends."""
    experts, is_expert = own_experts(home, SHAPE)
    counts = tl.load(draft.num_receivers + experts, mask=is_expert, other=0) + num_copies
    tl.store(draft.num_receivers + experts, counts, mask=experts == expert)
    num_receivers = pick(counts, experts == expert)
    # Once an expert is relayed, the home's earlier sends of it become one.
    saved_sends = tl.where(num_receivers == search.RELAYED_RECEIVERS, search.RELAYED_RECEIVERS - 2, 0)
    return tl.where(num_receivers < search.RELAYED_RECEIVERS, 1, -saved_sends)


@triton.jit
def count_rounds(draft: Draft, first_rank: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """The most copies that one rank of the draft receives or sends."""
    ranks, is_rank = domain_ranks(first_rank, SHAPE)
    home_sends = draft.excess  # The attempt is over, so this table is free.
    tl.store(home_sends + ranks, 0, mask=is_rank)
    clear_receivers(draft, first_rank, SHAPE)
    for index in range(SHAPE.num_slots):
        expert, is_copy = _copies_in(draft, ranks * SHAPE.num_slots + index, is_rank)
        # As in `add_receiver`, the copy with which an expert becomes relayed takes back all but one of its sends.
        num_receivers = add_to(draft.num_receivers + expert, 1, is_copy) + 1
        num_sends = tl.where(num_receivers < search.RELAYED_RECEIVERS, 1, 2 - search.RELAYED_RECEIVERS)
        add_to(home_sends + home_of(expert, SHAPE), num_sends, is_copy & (num_receivers <= search.RELAYED_RECEIVERS))
    tl.debug_barrier()

    num_sent = tl.load(home_sends + ranks, mask=is_rank, other=0)
    num_received = tl.zeros_like(ranks)
    for index in range(SHAPE.num_slots):
        expert, is_copy = _copies_in(draft, ranks * SHAPE.num_slots + index, is_rank)
        is_relayed = tl.load(draft.num_receivers + expert, mask=is_copy, other=0) >= search.RELAYED_RECEIVERS
        num_received += is_copy.to(tl.int32)
        num_sent += is_relayed.to(tl.int32)
    return tl.max(tl.maximum(num_received, num_sent))


@triton.jit
def _copies_in(draft: Draft, slots: tl.tensor, is_slot: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each slot's expert, and whether it must be copied there."""
    expert = tl.load(draft.slot_expert + slots, mask=is_slot, other=-1)
    return expert, expert != tl.load(draft.resident + slots, mask=is_slot, other=-1)
