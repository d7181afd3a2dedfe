"""Step 4, an attempt with copies: close the coldest open rank, fill it from the open ranks, and repeat."""

from typing import NamedTuple

from ultraep_kernels.planner import search
from ultraep_kernels.planner.gpu.domain import Draft, domain_ranks, home_of, own_experts, own_slots
from ultraep_kernels.planner.gpu.offers import (
    CLOSED,
    LOWEST_RESIDENT_TIER_KEY,
    SCORE_UNIT,
    OpenRanks,
    Rules,
    best_copy,
    best_resident,
    quota_weight,
    slot_for_copy,
)
from ultraep_kernels.planner.gpu.rounds import add_receiver, clear_receivers
from ultraep_kernels.planner.gpu.vectors import first_of, movable_load, pick, unpack_index
from ultraep_kernels.support.triton_import import tl, triton


class Receiver(NamedTuple):
    """The rank that is being filled."""

    room: tl.tensor
    unused_slots: tl.tensor  # [slots of one rank]: each slot's number, or INT_MAX once it has a quota.
    copies_left: tl.tensor  # It is 0 once the rank can take no more, for any reason.


@triton.jit
def attempt_with_copies(
    draft: Draft,
    first_rank: tl.tensor,
    excess: tl.tensor,  # [ranks]
    hottest_load: tl.tensor,  # [ranks]: the load of each rank's hottest expert.
    spare_room: tl.tensor,  # Once the closed ranks have left more room than this unfilled, the open ones cannot fit.
    has_residents: tl.tensor,
    rules: Rules,
    SHAPE: tl.constexpr,
    LIMITS_SENDS: tl.constexpr,
    CAN_RELAY: tl.constexpr,  # Whether a limit on sends is high enough for an expert to be relayed.
) -> tl.tensor:
    """Fill the draft's slots. Returns whether every rank fits."""
    ranks, is_rank = domain_ranks(first_rank, SHAPE)
    donors = OpenRanks(ranks, excess, tl.where(is_rank, hottest_load, CLOSED), tl.zeros_like(ranks) + rules.max_sent)
    if CAN_RELAY:
        clear_receivers(draft, first_rank, SHAPE)

    if SHAPE.rank_block > search.WARP_SIZE:
        # A move takes time in proportion to the vectors' length, so they are halved once enough ranks are closed.
        NUM_EARLY: tl.constexpr = SHAPE.domain_size - SHAPE.rank_block // 2
        donors, spare_room = _close_ranks(
            draft, donors, spare_room, has_residents, rules, NUM_EARLY, SHAPE, LIMITS_SENDS, CAN_RELAY
        )
        fits = tl.max(donors.excess) <= 0
        if _can_go_on(tl.max(donors.excess), tl.min(donors.excess), spare_room, rules):
            rest, spare_room = _close_ranks(
                draft, _halve(draft, donors), spare_room, has_residents, rules, None, SHAPE, LIMITS_SENDS, CAN_RELAY
            )
            fits = tl.max(rest.excess) <= 0
    else:
        donors, spare_room = _close_ranks(
            draft, donors, spare_room, has_residents, rules, None, SHAPE, LIMITS_SENDS, CAN_RELAY
        )
        fits = tl.max(donors.excess) <= 0
    return fits


@triton.jit
def _can_go_on(max_excess: tl.tensor, min_excess: tl.tensor, spare_room: tl.tensor, rules: Rules) -> tl.tensor:
    return (max_excess > 0) & (min_excess <= -rules.min_quota) & (spare_room >= 0)


@triton.jit
def _halve(draft: Draft, donors: OpenRanks) -> OpenRanks:
    """The same ranks, without the closed ones, in vectors of half the length."""
    HALF: tl.constexpr = donors.rank.shape[0] // 2
    is_open = donors.load_on_offer != CLOSED
    target = draft.workspace + tl.cumsum(is_open.to(tl.int32), 0) - 1
    tl.store(target, donors.rank, mask=is_open)
    tl.store(target + HALF, donors.excess, mask=is_open)
    tl.store(target + 2 * HALF, donors.load_on_offer, mask=is_open)
    tl.store(target + 3 * HALF, donors.sends_left, mask=is_open)
    tl.debug_barrier()
    source = draft.workspace + tl.arange(0, HALF)
    return OpenRanks(tl.load(source), tl.load(source + HALF), tl.load(source + 2 * HALF), tl.load(source + 3 * HALF))


@triton.jit
def _close_ranks(
    draft: Draft,
    donors: OpenRanks,
    spare_room: tl.tensor,
    has_residents: tl.tensor,
    rules: Rules,
    MAX_CLOSED: tl.constexpr,
    SHAPE: tl.constexpr,
    LIMITS_SENDS: tl.constexpr,
    CAN_RELAY: tl.constexpr,
) -> tuple[OpenRanks, tl.tensor]:
    """Close and fill ranks until the attempt is decided, or MAX_CLOSED are closed. Returns what is left."""
    max_excess = tl.max(donors.excess)
    min_excess = tl.min(donors.excess)
    num_closed = 0
    while _can_go_on(max_excess, min_excess, spare_room, rules) & (MAX_CLOSED is None or num_closed < MAX_CLOSED):
        rank = first_of(donors.rank, donors.excess == min_excess)
        is_open = donors.rank != rank
        excess = tl.where(is_open, donors.excess, 0)
        donors = OpenRanks(donors.rank, excess, tl.where(is_open, donors.load_on_offer, CLOSED), donors.sends_left)
        slots, is_slot = own_slots(rank, SHAPE)
        unused_slots = tl.where(is_slot, slots, search.INT_MAX)
        receiver = Receiver(-min_excess, unused_slots, tl.minimum(rules.round_limit, SHAPE.num_slots))
        if has_residents:
            donors, receiver, max_excess = _fill_beside_residents(
                draft, donors, rank, receiver, max_excess, rules, SHAPE, LIMITS_SENDS, CAN_RELAY
            )
        donors, room, max_excess = _fill_with_copies(
            draft, donors, receiver, max_excess, rules, SHAPE, LIMITS_SENDS, CAN_RELAY
        )
        min_excess = tl.min(donors.excess)
        spare_room -= room
        num_closed += 1
    return donors, spare_room


@triton.jit
def _fill_beside_residents(
    draft: Draft,
    donors: OpenRanks,
    rank: tl.tensor,
    receiver: Receiver,
    max_excess: tl.tensor,
    rules: Rules,
    SHAPE: tl.constexpr,
    LIMITS_SENDS: tl.constexpr,
    CAN_RELAY: tl.constexpr,
) -> tuple[OpenRanks, Receiver, tl.tensor]:
    """Fill a rank for as long as the home of one of its residents has load to offer."""
    indices = tl.arange(0, search.WARP_SIZE)
    slots, is_slot = own_slots(rank, SHAPE)
    # The experts of a closed rank are no longer on offer to their residents.
    tl.debug_barrier()
    closed_experts, is_closed_expert = own_experts(rank, SHAPE)
    tl.store(draft.home_load + closed_experts, 0, mask=is_closed_expert)
    resident = tl.load(draft.resident + slots, mask=is_slot, other=-1)
    resident_load = tl.load(draft.home_load + resident, mask=resident >= 0, other=0)

    # A halved vector has no padding.
    exists = tl.arange(0, donors.rank.shape[0]) < SHAPE.domain_size
    num_unused = tl.full([], SHAPE.num_slots, tl.int32)
    copies_left = rules.round_limit
    has_offer = tl.max(resident_load) > 0
    while has_offer:
        room = receiver.room
        weight = quota_weight(rules, (num_unused == 1) | (copies_left == 1))
        tl.store(draft.excess + donors.rank, donors.excess, mask=exists)
        tl.debug_barrier()
        home_excess = tl.load(draft.excess + home_of(resident, SHAPE), mask=resident >= 0)
        resident_quota = movable_load(resident_load, room, rules.read_cost)
        resident_key = best_resident(resident_quota, home_excess, room, num_unused, weight, rules)
        copy_key = 0
        if (copies_left > 0) & (resident_key < LOWEST_RESIDENT_TIER_KEY):
            copy_key = best_copy(donors, room, max_excess, weight, rules, LIMITS_SENDS)

        # A resident wins a tie of tier and score.
        is_copy_best = (resident_key | (SCORE_UNIT - 1)) < copy_key
        if is_copy_best | (resident_key > 0):
            if is_copy_best:
                donor = unpack_index(copy_key, search.RANK_BITS)
                loads = _loads_at(draft, donor, SHAPE)
                expert, quota = _hottest_offer(donor, loads, room, rules, SHAPE)
                is_unused = receiver.unused_slots < search.INT_MAX
                index, num_copies = slot_for_copy(resident == expert, resident_load, is_unused, rules)
                donors = _count_copies(draft, donors, donor, expert, num_copies, SHAPE, LIMITS_SENDS, CAN_RELAY)
                copies_left -= num_copies
            else:
                index = unpack_index(resident_key, search.RANK_BITS)
                expert = pick(resident, indices == index)
                quota = pick(resident_quota, indices == index)
                donor = home_of(expert, SHAPE)
                loads = _loads_at(draft, donor, SHAPE)
            donors = _move(draft, donors, donor, loads, expert, rank * SHAPE.num_slots + index, quota, SHAPE)
            max_excess = tl.max(donors.excess)
            num_unused -= 1
            unused_slots = tl.where(indices == index, search.INT_MAX, receiver.unused_slots)
            can_fill = (room - quota >= rules.min_quota) & (max_excess > 0)
            receiver = Receiver(room - quota, unused_slots, tl.where(can_fill, tl.minimum(copies_left, num_unused), 0))
            # A move that leaves some load at home is the rank's last, so only this slot's offer changes.
            resident_load = tl.where(indices == index, 0, resident_load)
            has_offer = can_fill & (tl.max(resident_load) > 0)
        else:
            receiver = Receiver(room, receiver.unused_slots, tl.zeros_like(room))
            has_offer = False
    return donors, receiver, max_excess


@triton.jit
def _fill_with_copies(
    draft: Draft,
    donors: OpenRanks,
    receiver: Receiver,
    max_excess: tl.tensor,
    rules: Rules,
    SHAPE: tl.constexpr,
    LIMITS_SENDS: tl.constexpr,
    CAN_RELAY: tl.constexpr,
) -> tuple[OpenRanks, tl.tensor, tl.tensor]:
    """Fill a rank whose residents have nothing to offer. Returns the donors, the room left, and the largest excess."""
    room, unused_slots, copies_left = receiver
    while copies_left > 0:
        key = best_copy(donors, room, max_excess, quota_weight(rules, copies_left == 1), rules, LIMITS_SENDS)
        if key > 0:
            donor = unpack_index(key, search.RANK_BITS)
            loads = _loads_at(draft, donor, SHAPE)
            expert, quota = _hottest_offer(donor, loads, room, rules, SHAPE)
            slot = tl.min(unused_slots)
            donors = _count_copies(draft, donors, donor, expert, 1, SHAPE, LIMITS_SENDS, CAN_RELAY)
            donors = _move(draft, donors, donor, loads, expert, slot, quota, SHAPE)
            max_excess = tl.max(donors.excess)
            room -= quota
            unused_slots = tl.where(unused_slots == slot, search.INT_MAX, unused_slots)
            copies_left = tl.where((room >= rules.min_quota) & (max_excess > 0), copies_left - 1, 0)
        else:
            copies_left = 0
    return donors, room, max_excess


@triton.jit
def _loads_at(draft: Draft, rank: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    experts, is_expert = own_experts(rank, SHAPE)
    return tl.load(draft.home_load + experts, mask=is_expert, other=0)


@triton.jit
def _hottest_offer(
    donor: tl.tensor, loads: tl.tensor, room: tl.tensor, rules: Rules, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The donor's hottest expert, and the quota of its copy."""
    experts, _ = own_experts(donor, SHAPE)
    load = tl.max(loads)
    return first_of(experts, loads == load), movable_load(load, room, rules.read_cost)


@triton.jit
def _count_copies(
    draft: Draft,
    donors: OpenRanks,
    donor: tl.tensor,
    expert: tl.tensor,
    num_copies: tl.tensor,  # 0 or 1.
    SHAPE: tl.constexpr,
    LIMITS_SENDS: tl.constexpr,
    CAN_RELAY: tl.constexpr,
) -> OpenRanks:
    sends_left = donors.sends_left
    if LIMITS_SENDS:
        num_sends = num_copies
        if CAN_RELAY:
            num_sends *= add_receiver(draft, donor, expert, num_copies, SHAPE)
        sends_left = tl.where(donors.rank == donor, sends_left - num_sends, sends_left)
    return OpenRanks(donors.rank, donors.excess, donors.load_on_offer, sends_left)


@triton.jit
def _move(
    draft: Draft,
    donors: OpenRanks,
    donor: tl.tensor,
    loads: tl.tensor,  # [experts of one rank]: the donor's.
    expert: tl.tensor,
    slot: tl.tensor,
    quota: tl.tensor,
    SHAPE: tl.constexpr,
) -> OpenRanks:
    """Move `quota` from the expert's home to this slot. Returns the donors after that.

    No barrier follows the stores, because the next move reads each load in the thread that wrote it.
    """
    experts, is_expert = own_experts(donor, SHAPE)
    loads = tl.where(experts == expert, loads - quota, loads)
    tl.store(draft.home_load + experts, loads, mask=is_expert)
    tl.store(draft.slot_expert + slot, expert)
    tl.store(draft.slot_quota + slot, quota)

    is_donor = donors.rank == donor
    excess = tl.where(is_donor, donors.excess - quota, donors.excess)
    load_on_offer = tl.where(is_donor, tl.where(donors.sends_left > 0, tl.max(loads), 0), donors.load_on_offer)
    return OpenRanks(donors.rank, excess, load_on_offer, donors.sends_left)
