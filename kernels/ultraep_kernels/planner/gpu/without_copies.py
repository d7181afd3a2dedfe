"""Step 3, an attempt with no copy: push and relabel between the homes and the resident replicas.

A resident is an *edge* of the rank that holds it, and of its expert's home. A push looks only at the donor's edges.
"""

from typing import NamedTuple

from ultraep_kernels.planner import search
from ultraep_kernels.planner.gpu.domain import Domain, Draft, domain_ranks, domain_slots, home_of
from ultraep_kernels.planner.gpu.vectors import add_to, divide, first_of, movable_load, pack, shift_to_fit
from ultraep_kernels.support.triton_import import tl, triton

# The lowest receiver wins, so the draft keeps each rank's height as the part that it adds to a push's key.
HEIGHT_STEP = tl.constexpr(1 << search.GAIN_BITS << search.INDEX_BITS)
GROUND_KEY = tl.constexpr((search.MAX_HEIGHT + 1) * HEIGHT_STEP)


class Pushes(NamedTuple):
    """The push along each of a donor's edges. It moves load from one physical expert to another."""

    key: tl.tensor  # The largest wins. It is 0 if there is nothing to push.
    source: tl.tensor  # This points to the load of the donor's physical expert.
    source_load: tl.tensor
    target: tl.tensor
    target_load: tl.tensor
    receiver: tl.tensor
    receiver_excess: tl.tensor
    height_key: tl.tensor
    min_amount: tl.tensor
    gain: tl.tensor  # The load that would fit in the receiver's room.


@triton.jit
def attempt_without_copies(
    domain: Domain, draft: Draft, rank_load: tl.tensor, ceiling: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    """Give the draft's residents their quotas. Returns whether every rank fits."""
    first_rank = domain.first_rank
    read_cost = domain.read_cost >> domain.unit_shift
    gain_shift = shift_to_fit(tl.max(rank_load), search.GAIN_BITS)
    ranks, is_rank = domain_ranks(first_rank, SHAPE)
    excess = tl.where(is_rank, rank_load - ceiling, 0)
    tl.store(draft.excess + ranks, excess, mask=is_rank)
    tl.store(draft.height_key + ranks, GROUND_KEY, mask=is_rank)
    slots, is_slot = domain_slots(first_rank, 0, SHAPE)
    resident = tl.load(draft.resident + slots, mask=is_slot, other=-1)
    if SHAPE.domain_slots > search.WARP_SIZE:
        _list_edges(draft, first_rank, SHAPE)
    tl.debug_barrier()

    max_excess = tl.max(excess)
    pushes_left = tl.full([], SHAPE.domain_size + search.EXTRA_PUSHES, tl.int32)
    while (max_excess > 0) & (pushes_left > 0):
        donor = first_of(ranks, excess == max_excess)
        if SHAPE.domain_slots > search.WARP_SIZE:
            edges, is_edge = _best_edges(draft, donor, read_cost, gain_shift, SHAPE)
        else:
            # Every slot has a lane, so no list is needed.
            edges = (slots << search.INDEX_BITS) + resident
            is_edge = (resident >= 0) & (
                (divide(slots, SHAPE.num_slots) == donor) | (home_of(resident, SHAPE) == donor)
            )
        pushes = _weigh_pushes(draft, edges, is_edge, donor, read_cost, gain_shift, SHAPE)
        best_key = tl.max(pushes.key)
        pushes_left = tl.where(best_key > 0, pushes_left - 1, 0)

        # A receiver with no room still takes the load, and passes it on in a later push.
        amount = tl.where(pushes.gain > 0, pushes.gain, pushes.source_load)
        amount = tl.maximum(tl.minimum(amount, max_excess), pushes.min_amount)
        amount = tl.where(pushes.source_load - amount < read_cost, pushes.source_load, amount)

        # The lane of the best edge makes the push.
        is_best = pushes.key == tl.maximum(best_key, 1)
        donors = donor + tl.zeros_like(edges)
        if SHAPE.num_warps > 1:
            tl.debug_barrier()  # Every warp has weighed the same pushes, and only one of them stores.
        tl.store(pushes.source, pushes.source_load - amount, mask=is_best)
        tl.store(pushes.target, pushes.target_load + amount, mask=is_best)
        tl.store(draft.excess + donors, max_excess - amount, mask=is_best)
        tl.store(draft.excess + pushes.receiver, pushes.receiver_excess + amount, mask=is_best)
        tl.store(draft.height_key + donors, tl.maximum(pushes.height_key - HEIGHT_STEP, HEIGHT_STEP), mask=is_best)
        tl.debug_barrier()
        excess = tl.load(draft.excess + ranks, mask=is_rank, other=0)
        max_excess = tl.max(excess)
    return max_excess <= 0


@triton.jit
def _list_edges(draft: Draft, first_rank: tl.tensor, SHAPE: tl.constexpr) -> None:
    """A counting sort by rank. The order of one rank's edges does not matter, because a key includes the slot."""
    ranks, is_rank = domain_ranks(first_rank, SHAPE)
    tl.store(draft.first_edge + ranks, 0, mask=is_rank)
    tl.debug_barrier()
    for start in range(0, SHAPE.domain_slots, SHAPE.slot_block):
        slots, is_slot = domain_slots(first_rank, start, SHAPE)
        expert = tl.load(draft.resident + slots, mask=is_slot, other=-1)
        add_to(draft.first_edge + divide(slots, SHAPE.num_slots), 1, expert >= 0)
        add_to(draft.first_edge + home_of(expert, SHAPE), 1, expert >= 0)
    tl.debug_barrier()

    # Each rank's edges are written from its end downwards, which leaves its entry at its first edge.
    num_edges = tl.load(draft.first_edge + ranks, mask=is_rank, other=0)
    tl.debug_barrier()
    tl.store(draft.first_edge + ranks, tl.cumsum(num_edges, 0), mask=is_rank)
    tl.store(draft.first_edge + first_rank + SHAPE.domain_size, tl.sum(num_edges))
    tl.debug_barrier()
    for start in range(0, SHAPE.domain_slots, SHAPE.slot_block):
        slots, is_slot = domain_slots(first_rank, start, SHAPE)
        expert = tl.load(draft.resident + slots, mask=is_slot, other=-1)
        edges = (slots << search.INDEX_BITS) + expert
        holder_end = add_to(draft.first_edge + divide(slots, SHAPE.num_slots), -1, expert >= 0)
        home_end = add_to(draft.first_edge + home_of(expert, SHAPE), -1, expert >= 0)
        tl.store(draft.workspace + holder_end - 1, edges, mask=expert >= 0)
        tl.store(draft.workspace + home_end - 1, edges, mask=expert >= 0)


@triton.jit
def _best_edges(
    draft: Draft, donor: tl.tensor, read_cost: tl.tensor, gain_shift: tl.tensor, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The donor's edges and their mask. If there are more edges than lanes, each lane keeps its best."""
    lanes = tl.arange(0, search.WARP_SIZE)
    first = tl.load(draft.first_edge + donor)
    end = tl.load(draft.first_edge + donor + 1)
    is_edge = first + lanes < end
    edges = tl.load(draft.workspace + (first + lanes), mask=is_edge)
    if end - first > search.WARP_SIZE:
        best_key = tl.zeros_like(lanes)
        has_more = True
        while has_more:
            is_other = first + lanes < end
            others = tl.load(draft.workspace + (first + lanes), mask=is_other)
            key = _weigh_pushes(draft, others, is_other, donor, read_cost, gain_shift, SHAPE).key
            edges = tl.where(key > best_key, others, edges)
            best_key = tl.maximum(key, best_key)
            first += search.WARP_SIZE
            has_more = first < end
    return edges, is_edge


@triton.jit
def _weigh_pushes(
    draft: Draft,
    edges: tl.tensor,  # Each has a slot above that slot's expert.
    is_edge: tl.tensor,
    donor: tl.tensor,
    read_cost: tl.tensor,
    gain_shift: tl.tensor,
    SHAPE: tl.constexpr,
) -> Pushes:
    """The donor can push back to the home of a replica that it holds, or to a replica of one of its own experts."""
    slot = divide(edges, 1 << search.INDEX_BITS)
    expert = edges & ((1 << search.INDEX_BITS) - 1)
    holder = divide(slot, SHAPE.num_slots)
    is_push_back = holder == donor
    source = tl.where(is_push_back, draft.slot_quota + slot, draft.home_load + expert)
    target = tl.where(is_push_back, draft.home_load + expert, draft.slot_quota + slot)
    receiver = tl.where(is_push_back, home_of(expert, SHAPE), holder)
    source_load = tl.load(source, mask=is_edge, other=0)
    target_load = tl.load(target, mask=is_edge)
    excess = tl.load(draft.excess + receiver, mask=is_edge)
    height_key = tl.load(draft.height_key + receiver, mask=is_edge)

    min_amount = tl.where(target_load > 0, 0, read_cost)
    gain = movable_load(source_load, -excess, read_cost)
    gain = tl.where(gain >= min_amount, gain, 0)
    rounded_gain = tl.maximum(gain >> gain_shift, tl.minimum(gain, 1))
    key = tl.where(source_load > 0, height_key + pack(rounded_gain, slot, search.INDEX_BITS), 0)
    return Pushes(key, source, source_load, target, target_load, receiver, excess, height_key, min_amount, gain)
