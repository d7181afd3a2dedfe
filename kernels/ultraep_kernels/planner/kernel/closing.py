"""An attempt with copies. Its vectors have an entry for each expert, each rank or each slot (`held_*`)."""

import triton
import triton.language as tl

from ultraep_kernels.planner import search
from ultraep_kernels.planner.kernel.domain import pick

KEY_UNIT = tl.constexpr(1 << search.KEY_BITS)
RELAYED_ROUNDS = tl.constexpr(search.RELAYED_ROUNDS)
CLOSED = tl.constexpr(-(2**31))  # a closed rank's excess


@triton.jit
def close_ranks(
    left: tl.tensor,
    home: tl.tensor,
    excess: tl.tensor,
    top: tl.tensor,
    held: tl.tensor,
    held_home: tl.tensor,
    held_left: tl.tensor,
    held_excess: tl.tensor,
    rounds: tl.tensor,
    style: tl.tensor,
    shift: tl.tensor,
    DOMAIN: tl.constexpr,
    SLOTS: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Whether every rank fits, each slot's expert and quota, and the load left at each expert's home."""
    experts, ranks, cells = tl.arange(0, left.shape[0]), tl.arange(0, top.shape[0]), tl.arange(0, held.shape[0])
    quota = tl.zeros_like(cells)
    spare_room = -tl.sum(tl.where(ranks < DOMAIN, excess, 0).to(tl.int64))
    excess = tl.where(ranks < DOMAIN, excess, CLOSED)
    sends = tl.where(ranks < DOMAIN, tl.where(rounds < RELAYED_ROUNDS, rounds, DOMAIN * SLOTS + 1), 0)
    worst = tl.max(excess)
    lowest = tl.min(tl.where(excess == CLOSED, 0, excess))
    while (worst > 0) & (lowest < 0) & (spare_room >= 0):
        rank = tl.min(tl.where(excess == lowest, ranks, DOMAIN))
        excess, sends = tl.where(ranks == rank, CLOSED, excess), tl.where(ranks == rank, 0, sends)
        held_left = tl.where(held_home == rank, 0, held_left)
        room, piece, copies = -lowest, 0, 0
        has_residents = RESIDENT and tl.max(tl.where(cells // SLOTS == rank, held, -1)) >= 0
        while (room > 0) & (worst > 0) & (piece < SLOTS):
            weight = tl.where(style == 0, 16, tl.where((piece == SLOTS - 1) | (copies == rounds - 1), 8, 0))
            amounts, is_last_send = tl.minimum(top, room), sends == 1
            worth = tl.where(
                is_last_send & (worst > room),
                4 * (amounts >> shift) - (excess >> shift),
                weight * (amounts >> shift) + (excess >> shift),
            )
            worth += tl.where(is_last_send & (amounts < excess), KEY_UNIT * 2, KEY_UNIT * 66)
            best = pick(worth << 8 | 255 - ranks, (sends > 0) & (top > 0) & (copies < rounds))
            donor = tl.where(best > 0, 255 - (best & 255), -1)
            available = pick(top, ranks == donor)
            expert = tl.min(tl.where((home == donor) & (left == available), experts, 4096))
            cell, is_copy = rank * SLOTS + piece, 1

            if has_residents:
                is_unused = (cells // SLOTS == rank) & (quota == 0)
                offers = tl.minimum(held_left, room) >> shift
                is_enough = (held_excess > 0) & (offers * (SLOTS - piece) * 2 >= room >> shift)
                bonus = tl.where(style == 0, room >> shift, tl.where(is_enough, KEY_UNIT * 32, 0))
                key = weight * offers + (held_excess >> shift) + (KEY_UNIT * 66) + bonus
                best_held = pick(key << 8 | 255 - cells % SLOTS, is_unused & (held_left > 0))
                if (best_held > 0) & (best_held >> 8 >= best >> 8):
                    cell, is_copy = rank * SLOTS + 255 - (best_held & 255), 0
                    expert, donor = pick(held, cells == cell), pick(held_home, cells == cell)
                    available = pick(held_left, cells == cell)
                else:
                    use = tl.where(held == expert, 0, 1 + (held_left >> shift))
                    least = tl.min(tl.where(is_unused, use << 12 | cells, 2**31 - 1))
                    cell, is_copy = least & 4095, (least >> 12 > 0).to(tl.int32)

            amount = tl.minimum(available, room)
            held_left -= tl.where((held == expert) & (held_left > 0), amount, 0)
            held_excess -= tl.where(held_home == donor, amount, 0)
            held, quota = tl.where(cells == cell, expert, held), tl.where(cells == cell, amount, quota)
            left -= tl.where(experts == expert, amount, 0)
            top = tl.where(ranks == donor, pick(left, home == donor), top)
            excess -= tl.where(ranks == donor, amount, 0)
            sends -= tl.where(ranks == donor, is_copy, 0)
            worst = tl.max(excess)
            room, piece, copies = room - amount, tl.where(amount > 0, piece + 1, SLOTS), copies + is_copy
        lowest, spare_room = tl.min(tl.where(excess == CLOSED, 0, excess)), spare_room - room
    return worst <= 0, held, quota, left
