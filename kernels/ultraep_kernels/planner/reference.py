"""The planner in plain Python, to be read. The twin and the kernel give exactly its results, much faster.

A plan's time is its busiest rank's load plus `copy_cost` for each *round*: the most copies that one rank receives or
sends. An *attempt* tries to bring every rank's load, its *level*, down to a *ceiling*. A rank above the ceiling has an
*excess*, and one below has *room*. A *strategy* is one way to attempt: a limit on rounds, and a style of choosing.
"""

from copy import deepcopy
from dataclasses import dataclass
from itertools import product

from ultraep_kernels.planner import search

Table = list[list[int]]  # [ranks][slots]


@dataclass
class Draft:
    """One domain's plan in the making. Its ranks are numbered from 0."""

    home: list[int]  # [experts]
    left: list[int]  # [experts]: the load that is still at home
    level: list[int]  # [ranks]
    expert: Table  # at first the residents; -1 for none
    quota: Table

    def move(self, rank: int, slot: int, amount: int) -> None:
        """Move load from an expert's home to its replica in this slot, or back if `amount` is negative."""
        expert = self.expert[rank][slot]
        self.left[expert] -= amount
        self.level[self.home[expert]] -= amount
        self.quota[rank][slot] += amount
        self.level[rank] += amount


def plan(
    load: list[int],
    *,
    ranks: int,
    slots: int,
    copy_cost: int = 0,
    resident: Table | None = None,
    domain_size: int | None = None,
) -> tuple[Table, Table]:
    """`ultraep_kernels.plan` on lists. Returns each slot's expert (-1 for none) and each slot's quota."""
    size, resident = domain_size or ranks, resident or [[-1] * slots] * ranks
    slot_expert: Table = []
    slot_quota: Table = []
    for first in range(0, ranks, size):
        home = [expert * ranks // len(load) - first for expert in range(len(load))]
        start, unit = read_domain(load, home, resident[first : first + size])
        best = quickest(start, divide_up(copy_cost, unit))
        slot_expert += best.expert
        slot_quota += [[quota * unit for quota in quotas] for quotas in best.quota]
    return slot_expert, slot_quota


def read_domain(load: list[int], home: list[int], resident: Table) -> tuple[Draft, int]:
    """Step 1. Start with all load at home. Returns that draft and its unit of load: 1 unless loads are huge."""
    ranks = range(len(resident))
    own = [max(amount, 0) if rank in ranks else 0 for amount, rank in zip(load, home, strict=True)]
    unit = unit_to_fit(sum(own), search.LOAD_BITS)
    draft = Draft(home, [amount // unit for amount in own], [], [], [])
    for rank, held in enumerate(resident):
        draft.level.append(sum(amount for expert, amount in enumerate(draft.left) if home[expert] == rank))
        # A resident counts once, and only if its home is another rank of the domain.
        usable = [expert for expert in range(len(load)) if home[expert] in ranks and home[expert] != rank]
        draft.expert.append([e if e in usable and e not in held[:slot] else -1 for slot, e in enumerate(held)])
        draft.quota.append([0] * len(held))
    return draft, unit


def quickest(start: Draft, copy_cost: int) -> Draft:
    """Step 2. Bisect each strategy's ceilings, and keep the first plan with the least time."""
    mean, busiest = divide_up(sum(start.level), len(start.level)), max(start.level)
    strategies = [(0, 0), *product(search.round_limits(len(start.expert[0])), range(search.STYLES))]
    # A plan must beat no balancing. If copies are free, a tie will do and rounds need no limit.
    best, time_to_beat = start, busiest if copy_cost else busiest + 1
    for rounds, style in strategies if copy_cost else strategies[-search.STYLES :]:
        low, high, probe = 0, search.CEILINGS, 0  # the lowest ceiling goes first, because it often fits
        while low < high:
            draft, ceiling = deepcopy(start), mean + (busiest - mean) * probe**2 // search.CEILINGS**2
            fits = close_ranks(draft, ceiling, rounds, style) if rounds else flow(draft, ceiling)
            if fits and ceiling + rounds * copy_cost < time_to_beat:
                best, time_to_beat = draft, ceiling + rounds * copy_cost
            low, high = (low, probe) if fits else (probe + 1, high)
            probe = (low + high) // 2
    for rank, slot in slots_of(best):
        if best.quota[rank][slot] == 0:
            best.expert[rank][slot] = -1
    if copy_cost == 0 and best is not start:
        fill_spares(best, unit_to_fit(busiest, search.KEY_BITS))
    return best


def flow(draft: Draft, ceiling: int) -> bool:
    """Step 3. An attempt with no copy: push and relabel between homes and their residents. Returns whether it fits."""
    level, unit = draft.level, unit_to_fit(max(draft.level), search.GAIN_BITS)
    height = [0] * len(level)  # an estimate of how many pushes each rank is away from room
    for _ in range(len(level) + search.EXTRA_PUSHES):
        # The busiest rank can push to a replica of one of its experts, or back to the home of a replica that it holds.
        donor, pushes = level.index(max(level)), []
        for rank, slot in slots_of(draft):
            expert = draft.expert[rank][slot]
            if expert >= 0 and donor in (rank, draft.home[expert]):
                is_back = rank == donor
                taker, most = (draft.home[expert], draft.quota[rank][slot]) if is_back else (rank, draft.left[expert])
                gain = max(min(most, ceiling - level[taker]), 0)  # what fits in the taker's room
                if most > 0:  # the lowest taker wins, then the largest gain; a taker with no room must pass it all on
                    pushes.append(((-height[taker], max(gain // unit, min(gain, 1))), rank, slot, taker, gain or most))
        if level[donor] <= ceiling or not pushes:
            break
        _, rank, slot, taker, most = max(pushes, key=lambda push: push[0])
        amount = min(most, level[donor] - ceiling)
        draft.move(rank, slot, -amount if rank == donor else amount)
        height[donor] = min(height[taker] + 1, search.MAX_HEIGHT)
    return max(level) <= ceiling


def close_ranks(draft: Draft, ceiling: int, rounds: int, style: int) -> bool:
    """Step 4. An attempt with copies: close the coldest open rank, fill it from the open ones, and repeat.

    A donor may fall below the ceiling, and is then filled in its turn. Returns whether every rank fits.
    """
    home, left, level, unit = draft.home, draft.left, draft.level, unit_to_fit(max(draft.level), search.KEY_BITS)
    slots, open_ranks = len(draft.expert[0]), list(range(len(level)))
    sent = [0] * len(level)
    most_sent = rounds if rounds < search.RELAYED_ROUNDS else len(level) * slots  # with relay, more than can be sent
    while max(level) > ceiling and min(level[rank] for rank in open_ranks) < ceiling:
        rank = min(open_ranks, key=lambda rank: level[rank])
        open_ranks.remove(rank)
        held, unused, received = draft.expert[rank], list(range(slots)), 0
        while unused and level[rank] < ceiling < max(level):
            # 4a. The offers are the rank's residents, then a copy of each open rank's hottest expert.
            offers = [(held[slot], False) for slot in unused if held[slot] >= 0 and home[held[slot]] in open_ranks]
            for donor in open_ranks:
                own = [expert for expert in range(len(home)) if home[expert] == donor]
                if own and sent[donor] < most_sent and received < rounds:
                    offers.append((max(own, key=lambda expert: left[expert]), True))
            offers = [(expert, is_copy) for expert, is_copy in offers if left[expert] > 0]
            if not offers:
                break

            # 4b. Take the first offer with the best tier and score. `search.py` gives the reason for each.
            room, is_final, worths = ceiling - level[rank], len(unused) == 1 or received == rounds - 1, []
            weight = search.LARGEST_WEIGHT if style == search.LARGEST_FIRST else search.FINAL_WEIGHT * is_final
            for expert, is_copy in offers:
                quota, excess = min(left[expert], room), level[home[expert]] - ceiling
                tier, score = search.ORDINARY_TIER, weight * (quota // unit) + excess // unit
                if is_copy and sent[home[expert]] == most_sent - 1:
                    if quota < excess:
                        tier = search.STRANDING_TIER
                    if max(level) - ceiling > room:
                        score = search.POOLING_WEIGHT * (quota // unit) - excess // unit
                elif not is_copy and style == search.LARGEST_FIRST:
                    score += room // unit  # a resident saves a copy, so it may be a little smaller
                elif not is_copy and excess > 0 and quota // unit * len(unused) * search.SHARE_DIVISOR >= room // unit:
                    tier = search.RESIDENT_TIER
                worths.append((tier, score))
            expert, _ = offers[worths.index(max(worths))]

            # 4c. A resident keeps its slot. A copy replaces the resident that has the least load to offer.
            offered = {s: left[held[s]] // unit if held[s] >= 0 and home[held[s]] in open_ranks else 0 for s in unused}
            slot = held.index(expert) if expert in held else min(unused, key=lambda slot: offered[slot])
            if held[slot] != expert:
                held[slot] = expert
                sent[home[expert]] += 1
                received += 1
            unused.remove(slot)
            draft.move(rank, slot, min(left[expert], room))
    return max(level) <= ceiling


def fill_spares(draft: Draft, unit: int) -> None:
    """Step 5. If copies are free, put hot experts in the empty slots: a later plan can use them without a copy."""
    claim = [min(left, 1) + left // unit for left in draft.left]
    for rank, slot in slots_of(draft):
        held = draft.expert[rank]
        allowed = [e for e in range(len(claim)) if claim[e] > 0 and draft.home[e] != rank and e not in held]
        if held[slot] < 0 and allowed:
            held[slot] = max(allowed, key=lambda expert: claim[expert])
            claim[held[slot]] = divide_up(claim[held[slot]], search.SPARE_DIVISOR)


def slots_of(draft: Draft) -> list[tuple[int, int]]:
    return [(rank, slot) for rank, held in enumerate(draft.expert) for slot in range(len(held))]


def unit_to_fit(load: int, bits: int) -> int:
    """The least power of two in whose units `load` has at most `bits` bits."""
    return 1 << max(load.bit_length() - bits, 0)


def divide_up(amount: int, divisor: int) -> int:
    return -(-amount // divisor)
