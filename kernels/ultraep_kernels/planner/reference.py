"""The planner in plain Python, to be read. The twin and the kernel give exactly its results, much faster.

A plan's time is its busiest rank's load plus `copy_cost` for each *round*: the most copies that one rank receives or
sends. An *attempt* tries to bring every rank's load, its *level*, down to a *ceiling*. A rank above the ceiling has an
*excess*, and one below has *room*. A *strategy* is one way to attempt: a limit on rounds, and a style of choosing.

With a `read_cost`, a row with any load takes at least that long. Every "load" below is then a time, and no move leaves
a row with less than one read, so a move saves its donor exactly what it costs its taker.
"""

from copy import deepcopy
from dataclasses import dataclass, field
from itertools import product

from ultraep_kernels.planner import search

Table = list[list[int]]  # [ranks][slots]


@dataclass
class Draft:
    """One domain's plan in the making. Its ranks are numbered from 0."""

    unit: int  # of every load here: 1 unless loads are huge
    read: int
    home: list[int]  # [experts]
    left: list[int]  # [experts]: the load that is still at home
    level: list[int]  # [ranks]
    expert: Table  # at first the residents; -1 for none
    quota: Table
    sent: list[int]  # [ranks]: the copies that each sends
    copies: list[tuple[int, int]] = field(default_factory=list)  # the expert and the taker of each

    def move(self, rank: int, slot: int, amount: int) -> None:
        """Move load from an expert's home to its replica in this slot, or back if `amount` is negative."""
        expert = self.expert[rank][slot]
        self.left[expert] -= amount
        self.level[self.home[expert]] -= amount
        self.quota[rank][slot] += amount
        self.level[rank] += amount

    def portion(self, held: int, room: int, least: int) -> int:
        """The most that a row can give to this room: all that it holds, or at least `least` while it keeps a read."""
        part = min(room, held - self.read)
        return held if held <= room else part if part >= least else 0

    def copy(self, rank: int, slot: int, expert: int) -> None:
        self.expert[rank][slot] = expert
        self.copies.append((expert, rank))
        self.sent = [0] * len(self.sent)
        for copied in dict(self.copies):
            takers = [taker for other, taker in self.copies if other == copied]
            home = [self.home[copied]]
            for sender in home + takers if len(takers) >= search.RELAYED_TAKERS else home * len(takers):
                self.sent[sender] += 1

    def rounds(self) -> int:
        takers = [taker for _, taker in self.copies]
        return max([*self.sent, *map(takers.count, takers)])

    def drop_unused(self) -> None:
        for rank, slot in slots_of(self):
            if self.quota[rank][slot] == 0:
                self.expert[rank][slot] = -1


def plan(
    load: list[int],
    *,
    ranks: int,
    slots: int,
    copy_cost: int = 0,
    resident: Table | None = None,
    domain_size: int | None = None,
    read_cost: int | None = None,
) -> tuple[Table, Table]:
    """`ultraep_kernels.plan` on lists. Returns each slot's expert (-1 for none) and each slot's quota."""
    size, resident = domain_size or ranks, resident or [[-1] * slots] * ranks
    starts = []
    for first in range(0, ranks, size):
        home = [expert * ranks // len(load) - first for expert in range(len(load))]
        starts.append(read_domain(load, home, resident[first : first + size], read_cost or 0))
    best = [quickest(start, copy_cost) for start in starts] if read_cost is None else quickest_layer(starts, copy_cost)
    slot_expert: Table = []
    slot_quota: Table = []
    for draft in best:
        slot_expert += draft.expert
        for held, times in zip(draft.expert, draft.quota, strict=True):  # a cold expert's time is more than its load
            slot_quota.append([t and min(t * draft.unit, load[e]) for e, t in zip(held, times, strict=True)])
    return slot_expert, slot_quota


def read_domain(load: list[int], home: list[int], resident: Table, read_cost: int = 0) -> Draft:
    """Step 1. Start with all load at home."""
    ranks = range(len(resident))
    own = [max(pairs, read_cost) if pairs > 0 and rank in ranks else 0 for pairs, rank in zip(load, home, strict=True)]
    unit = unit_to_fit(sum(own), search.LOAD_BITS)
    draft = Draft(unit, read_cost // unit, home, [amount // unit for amount in own], [], [], [], [0] * len(ranks))
    for rank, held in enumerate(resident):
        draft.level.append(sum(amount for expert, amount in enumerate(draft.left) if home[expert] == rank))
        # A resident counts once, and only if its home is another rank of the domain.
        usable = [expert for expert in range(len(load)) if home[expert] in ranks and home[expert] != rank]
        draft.expert.append([e if e in usable and e not in held[:slot] else -1 for slot, e in enumerate(held)])
        draft.quota.append([0] * len(held))
    return draft


def quickest(start: Draft, copy_cost: int) -> Draft:
    """Step 2. Keep the first strategy with the least time."""
    busiest, cost, strategies = max(start.level), divide_up(copy_cost, start.unit), strategies_of(start)
    # A plan must beat no balancing. If copies are free, a tie will do and rounds need no limit.
    best, time_to_beat = start, busiest if cost else busiest + 1
    for rounds, style in strategies if cost else strategies[-search.STYLES :]:
        for ceiling, draft in bisect(start, rounds, style, limits_sends=rounds < search.RELAYED_ROUNDS):
            if ceiling + rounds * cost < time_to_beat:
                best, time_to_beat = draft, ceiling + rounds * cost
    best.drop_unused()
    if cost == 0 and best is not start:
        fill_spares(best, unit_to_fit(busiest, search.KEY_BITS))
    return best


def bisect(start: Draft, rounds: int, style: int, limits_sends: bool) -> list[tuple[int, Draft]]:
    """The lowest ceiling that a bisection finds for one strategy, with its plan; or nothing."""
    mean, busiest, found = divide_up(sum(start.level), len(start.level)), max(start.level), []
    low, high, probe = 0, search.CEILINGS, 0  # the lowest ceiling goes first, because it often fits
    while low < high:
        draft, ceiling = deepcopy(start), mean + (busiest - mean) * probe**2 // search.CEILINGS**2
        if close_ranks(draft, ceiling, rounds, style, limits_sends) if rounds else flow(draft, ceiling):
            high, found = probe, [(ceiling, draft)]
        else:
            low = probe + 1
        probe = (low + high) // 2
    return found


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
                away, left = draft.quota[rank][slot], draft.left[expert]
                taker, most, there = (draft.home[expert], away, left) if rank == donor else (rank, left, away)
                least = 0 if there else draft.read
                gain = draft.portion(most, ceiling - level[taker], least)  # what fits in the taker's room
                if most > 0:  # the lowest taker wins, then the largest gain; a taker with no room must pass it all on
                    amount = max(min(gain or most, level[donor] - ceiling), least)
                    amount = most if most - amount < draft.read else amount
                    pushes.append(((-height[taker], max(gain // unit, min(gain, 1))), rank, slot, taker, amount))
        if level[donor] <= ceiling or not pushes:
            break
        _, rank, slot, taker, amount = max(pushes, key=lambda push: push[0])
        draft.move(rank, slot, -amount if rank == donor else amount)
        height[donor] = min(height[taker] + 1, search.MAX_HEIGHT)
    return max(level) <= ceiling


def close_ranks(draft: Draft, ceiling: int, rounds: int, style: int, limits_sends: bool = True) -> bool:
    """Step 4. An attempt with copies: close the coldest open rank, fill it from the open ones, and repeat.

    A donor may fall below the ceiling, and is then filled in its turn. Returns whether every rank fits.
    """
    home, left, level, unit = draft.home, draft.left, draft.level, unit_to_fit(max(draft.level), search.KEY_BITS)
    slots, open_ranks = len(draft.expert[0]), list(range(len(level)))
    most_sent = rounds if limits_sends else len(level) * slots + 1
    while max(level) > ceiling and min(level[rank] for rank in open_ranks) < ceiling:
        rank = min(open_ranks, key=lambda rank: level[rank])
        open_ranks.remove(rank)
        held, unused, received = draft.expert[rank], list(range(slots)), 0
        while unused and level[rank] < ceiling < max(level):
            # 4a. The offers are the rank's residents, then a copy of each open rank's hottest expert.
            offers = [(held[slot], False) for slot in unused if held[slot] >= 0 and home[held[slot]] in open_ranks]
            for donor in open_ranks:
                own = [expert for expert in range(len(home)) if home[expert] == donor]
                if own and draft.sent[donor] < most_sent and received < rounds:
                    offers.append((max(own, key=lambda expert: left[expert]), True))
            room = ceiling - level[rank]
            quotas = {expert: draft.portion(left[expert], room, draft.read) for expert, _ in offers}
            offers = [(expert, is_copy) for expert, is_copy in offers if quotas[expert] > 0]
            if not offers:
                break

            # 4b. Take the first offer with the best tier and score. `search.py` gives the reason for each.
            is_final, worths = len(unused) == 1 or received == rounds - 1, []
            weight = search.LARGEST_WEIGHT if style == search.LARGEST_FIRST else search.FINAL_WEIGHT * is_final
            for expert, is_copy in offers:
                quota, excess = quotas[expert], level[home[expert]] - ceiling
                tier, score = search.ORDINARY_TIER, weight * (quota // unit) + excess // unit
                if is_copy and draft.sent[home[expert]] == most_sent - 1:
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
                draft.copy(rank, slot, expert)
                received += 1
            unused.remove(slot)
            draft.move(rank, slot, quotas[expert])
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


def quickest_layer(starts: list[Draft], copy_cost: int) -> list[Draft]:
    """Step 6. With a `read_cost`, the layer waits for its highest ceiling and for the most rounds of any domain."""
    options = []  # for each domain, the ceiling, rounds and plan of moving nothing, and then of each strategy
    for start in starts:
        found, strategies = [(max(start.level), 0, start)], strategies_of(start)
        for limit, style in strategies:
            for ceiling, draft in bisect(start, limit, style, limits_sends=limit < strategies[-1][0]):
                found.append((ceiling, max(draft.rounds(), min(limit, 1)), draft))
        options.append([(min(level * start.unit, search.LONGEST), rounds, draft) for level, rounds, draft in found])

    def reach(paid: int) -> int:
        return max(min(ceiling for ceiling, rounds, _ in found if rounds <= paid) for found in options)

    paid = min(range(search.ROUNDS), key=lambda rounds: reach(rounds) + rounds * copy_cost)
    target = reach(paid)
    best = [next(draft for ceiling, rounds, draft in own if ceiling <= target and rounds <= paid) for own in options]
    for draft in best:
        draft.drop_unused()
    return best


def strategies_of(draft: Draft) -> list[tuple[int, int]]:
    return [(0, 0), *product(search.round_limits(len(draft.expert[0])), range(search.STYLES))]


def slots_of(draft: Draft) -> list[tuple[int, int]]:
    return [(rank, slot) for rank, held in enumerate(draft.expert) for slot in range(len(held))]


def unit_to_fit(load: int, bits: int) -> int:
    """The least power of two in whose units `load` has at most `bits` bits."""
    return 1 << max(load.bit_length() - bits, 0)


def divide_up(amount: int, divisor: int) -> int:
    return -(-amount // divisor)
