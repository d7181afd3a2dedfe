"""Steps 4 and 5: an attempt with copies, and the spare replicas of a plan whose copies are free."""

import triton
import triton.language as tl

from ultraep_kernels.planner import search
from ultraep_kernels.planner.kernel.domain import pick, pick_best


@triton.jit
def close_ranks(
    left: tl.tensor,  # [experts]: the load at home
    home: tl.tensor,  # [experts]
    excess: tl.tensor,  # [ranks]
    top: tl.tensor,  # [ranks]: the hottest expert's load
    held: tl.tensor,  # [slots]: the resident, or -1; the next three are its home, its load there and its home's excess
    held_home: tl.tensor,
    held_left: tl.tensor,
    held_excess: tl.tensor,
    rounds: tl.tensor,
    style: tl.tensor,
    shift: tl.tensor,  # a key holds a load in units of 2**shift
    DOMAIN: tl.constexpr,
    SLOTS: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Whether every rank fits, each slot's expert and quota, and the load left at each expert's home."""
    experts, ranks, slots = tl.arange(0, left.shape[0]), tl.arange(0, top.shape[0]), tl.arange(0, held.shape[0])
    quota, is_largest_first = tl.zeros_like(slots), style == search.LARGEST_FIRST
    spare_room = -tl.sum(tl.where(ranks < DOMAIN, excess, 0).to(tl.int64))
    excess = tl.where(ranks < DOMAIN, excess, search.CLOSED)
    # The copies that each rank may still send. With relay, that is more than there are slots.
    sends = tl.where(ranks < DOMAIN, tl.where(rounds < search.RELAYED_ROUNDS, rounds, DOMAIN * SLOTS + 1), 0)
    worst = tl.max(excess)
    lowest = tl.min(tl.where(excess == search.CLOSED, 0, excess))
    while (worst > 0) & (lowest < 0) & (spare_room >= 0):
        rank = tl.min(tl.where(excess == lowest, ranks, DOMAIN))
        excess, sends = tl.where(ranks == rank, search.CLOSED, excess), tl.where(ranks == rank, 0, sends)
        held_left = tl.where(held_home == rank, 0, held_left)
        room, filled, received = -lowest, 0, 0
        has_residents = RESIDENT and tl.max(tl.where(slots // SLOTS == rank, held, -1)) >= 0
        while (room > 0) & (worst > 0) & (filled < SLOTS):
            # 4a and 4b. The best copy, unless a resident is worth as much.
            is_final = (filled == SLOTS - 1) | (received == rounds - 1)
            weight = tl.where(is_largest_first, search.LARGEST_WEIGHT, tl.where(is_final, search.FINAL_WEIGHT, 0))
            amounts, is_last_send = tl.minimum(top, room), sends == 1
            taken, over, is_pooling = amounts >> shift, excess >> shift, is_last_send & (worst > room)
            score = tl.where(is_pooling, search.POOLING_WEIGHT * taken - over, weight * taken + over)
            tier = tl.where(is_last_send & (amounts < excess), search.STRANDING_TIER, search.ORDINARY_TIER)
            can_send = (sends > 0) & (top > 0) & (received < rounds)
            best, donor = pick_best((tier << search.TIER_SHIFT) + score, ranks, can_send, search.RANK_BITS)
            donor = tl.where(best > 0, donor, -1)
            available = pick(top, ranks == donor)
            expert = tl.min(tl.where((home == donor) & (left == available), experts, search.INT_MAX))
            slot, is_copy = rank * SLOTS + filled, 1

            if has_residents:
                is_unused = (slots // SLOTS == rank) & (quota == 0)
                offers = tl.minimum(held_left, room) >> shift
                is_worth_slot = offers * (SLOTS - filled) * search.SHARE_DIVISOR >= room >> shift
                is_preferred = ~is_largest_first & (held_excess > 0) & is_worth_slot
                key = tl.where(is_preferred, search.RESIDENT_TIER, search.ORDINARY_TIER) << search.TIER_SHIFT
                key += weight * offers + (held_excess >> shift) + tl.where(is_largest_first, room >> shift, 0)
                best_held, kept = pick_best(key, slots % SLOTS, is_unused & (held_left > 0), search.RANK_BITS)
                if (best_held > 0) & (best_held >= best):
                    slot, is_copy = rank * SLOTS + kept, 0
                    expert, donor = pick(held, slots == slot), pick(held_home, slots == slot)
                    available = pick(held_left, slots == slot)
                else:  # 4c. The slot that already holds the expert, or else the one with the least to offer.
                    HOLDS_EXPERT: tl.constexpr = (1 << search.KEY_BITS) + 1
                    key = tl.where(held == expert, HOLDS_EXPERT, HOLDS_EXPERT - 1 - (held_left >> shift))
                    best_held, slot = pick_best(key, slots, is_unused, search.INDEX_BITS)
                    is_copy = (best_held < HOLDS_EXPERT).to(tl.int32)

            amount = tl.minimum(available, room)
            held_left -= tl.where((held == expert) & (held_left > 0), amount, 0)
            held_excess -= tl.where(held_home == donor, amount, 0)
            held, quota = tl.where(slots == slot, expert, held), tl.where(slots == slot, amount, quota)
            left -= tl.where(experts == expert, amount, 0)
            top = tl.where(ranks == donor, pick(left, home == donor), top)
            excess -= tl.where(ranks == donor, amount, 0)
            sends -= tl.where(ranks == donor, is_copy, 0)
            worst = tl.max(excess)
            room, filled, received = room - amount, tl.where(amount > 0, filled + 1, SLOTS), received + is_copy
        lowest, spare_room = tl.min(tl.where(excess == search.CLOSED, 0, excess)), spare_room - room
    return worst <= 0, held, quota, left


@triton.jit
def fill_spares(
    held: tl.tensor, left: tl.tensor, home: tl.tensor, shift: tl.tensor, DOMAIN: tl.constexpr, SLOTS: tl.constexpr
) -> tl.tensor:
    """Each slot's expert, with the empty slots of `held` filled."""
    experts, slots = tl.arange(0, left.shape[0]), tl.arange(0, held.shape[0])
    claim = tl.minimum(left, 1) + (left >> shift)
    slot = tl.min(tl.where(held < 0, slots, search.INT_MAX))
    while slot < DOMAIN * SLOTS:
        is_allowed = (home != slot // SLOTS) & (claim > 0)
        for other in tl.static_range(SLOTS):
            is_allowed &= experts + 1 != pick(held + 1, slots == slot // SLOTS * SLOTS + other)
        best, expert = pick_best(claim, experts, is_allowed, search.INDEX_BITS)
        expert = tl.where(best > 0, expert, -1)
        claim = tl.where(experts == expert, tl.cdiv(best, search.SPARE_DIVISOR), claim)
        following = tl.min(tl.where((held < 0) & (slots > slot), slots, search.INT_MAX))
        held, slot = tl.where(slots == slot, expert, held), following
    return held
