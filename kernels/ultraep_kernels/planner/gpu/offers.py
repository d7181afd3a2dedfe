"""Steps 4a to 4c: the best offer for a rank's next slot, and the slot that it takes.

An offer's key is its tier and score, packed above an index. The key 0 means that there is no offer.
"""

from typing import NamedTuple

from ultraep_kernels.planner import search
from ultraep_kernels.planner.gpu.vectors import movable_load, pack, pick, unpack_index
from ultraep_kernels.support.triton_import import tl, triton

# Each weight is multiplied by this, which saves shifting every score above its index.
SCORE_UNIT = tl.constexpr(1 << search.RANK_BITS)
LOWEST_RESIDENT_TIER_KEY = tl.constexpr(search.RESIDENT_TIER << search.TIER_SHIFT << search.RANK_BITS)
CLOSED = tl.constexpr(-1)  # This stands for a closed rank's load on offer.


class Rules(NamedTuple):
    """What stays the same throughout an attempt."""

    round_limit: tl.tensor
    max_sent: tl.tensor
    is_largest_first: tl.tensor
    read_cost: tl.tensor
    min_quota: tl.tensor
    key_shift: tl.tensor  # A load is shifted right by this to fit in a key.


class OpenRanks(NamedTuple):
    """A closed rank has an excess of 0, so it is neither the busiest nor the coldest."""

    rank: tl.tensor
    excess: tl.tensor
    load_on_offer: tl.tensor  # The load of the rank's hottest expert, or 0 if the rank may send no more.
    sends_left: tl.tensor


@triton.jit
def quota_weight(rules: Rules, is_final: tl.tensor) -> tl.tensor:
    early_weight = tl.where(rules.is_largest_first, search.LARGEST_WEIGHT * SCORE_UNIT, 0)
    final_weight = tl.where(rules.is_largest_first, search.LARGEST_WEIGHT, search.FINAL_WEIGHT) * SCORE_UNIT
    return tl.where(is_final, final_weight, early_weight)


@triton.jit
def best_copy(
    donors: OpenRanks,
    room: tl.tensor,
    max_excess: tl.tensor,
    weight: tl.tensor,
    rules: Rules,
    LIMITS_SENDS: tl.constexpr,
) -> tl.tensor:
    """The best key among the donors' hottest experts. Its index is the donor."""
    quota = movable_load(donors.load_on_offer, room, rules.read_cost)
    key = pack(search.ORDINARY_TIER << search.TIER_SHIFT, donors.rank, search.RANK_BITS)
    excess_weight = SCORE_UNIT
    if LIMITS_SENDS:
        is_last_send = donors.sends_left <= 1
        stranding_key = pack(search.STRANDING_TIER << search.TIER_SHIFT, donors.rank, search.RANK_BITS)
        key = tl.where(is_last_send & (quota < donors.excess), stranding_key, key)
        is_pooling = is_last_send & (max_excess > room)
        weight = tl.where(is_pooling, search.POOLING_WEIGHT * SCORE_UNIT, weight)
        excess_weight = tl.where(is_pooling, -SCORE_UNIT, SCORE_UNIT)
    key += weight * (quota >> rules.key_shift) + excess_weight * (donors.excess >> rules.key_shift)
    return pick(key, quota >= rules.min_quota)


@triton.jit
def best_resident(
    quota: tl.tensor,  # [slots of one rank]: what each resident could take.
    home_excess: tl.tensor,
    room: tl.tensor,
    num_unused: tl.tensor,
    weight: tl.tensor,
    rules: Rules,
) -> tl.tensor:
    """The best key among a rank's residents. Its index is that of the slot on its rank."""
    rounded_quota = quota >> rules.key_shift
    rounded_room = room >> rules.key_shift
    if rules.is_largest_first:
        bonus = rounded_room + tl.zeros_like(quota)
    else:
        TIER_BONUS: tl.constexpr = (search.RESIDENT_TIER - search.ORDINARY_TIER) << search.TIER_SHIFT
        is_worth_slot = rounded_quota * num_unused * search.SHARE_DIVISOR >= rounded_room
        bonus = tl.where((home_excess > 0) & is_worth_slot, TIER_BONUS, 0)
    key = pack(search.ORDINARY_TIER << search.TIER_SHIFT, tl.arange(0, search.WARP_SIZE), search.RANK_BITS)
    key += weight * rounded_quota + SCORE_UNIT * ((home_excess >> rules.key_shift) + bonus)
    return pick(key, quota >= rules.min_quota)


@triton.jit
def slot_for_copy(
    holds_expert: tl.tensor, resident_load: tl.tensor, is_unused: tl.tensor, rules: Rules
) -> tuple[tl.tensor, tl.tensor]:
    """The index of the slot that already holds the expert, or else of the one whose resident has the least to offer.

    Also returns the number of copies that this takes, which is 0 or 1.
    """
    NO_LOSS: tl.constexpr = 1 << search.KEY_BITS
    score = tl.where(holds_expert, NO_LOSS + 1, NO_LOSS - (resident_load >> rules.key_shift))
    key = pick(pack(score, tl.arange(0, search.WARP_SIZE), search.RANK_BITS), is_unused)
    return unpack_index(key, search.RANK_BITS), (key < (NO_LOSS + 1) * SCORE_UNIT).to(tl.int32)
