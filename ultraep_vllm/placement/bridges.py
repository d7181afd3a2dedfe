"""Spend one layer's redundant rows on bridges: hot experts with copies on several ranks, between which load can shift.

The compiled functions share a file because numba's cache follows only that file.
"""

import numpy as np
from numba import njit

from ultraep_vllm.placement.packing import Floats, Indices


@njit(cache=True, nogil=True)
def count_copies(load: Floats, held: Indices, rows: int, ranks: int, loyalty: float) -> Indices:
    """Each further row goes to the most load per copy. That counts `loyalty` times for a copy that is already `held`."""
    copies = np.ones(len(load), np.int64)
    claim = load * np.where(held > 1, loyalty, 1)
    for _ in range(min(rows, ranks * len(load)) - len(load)):
        expert = claim.argmax()
        copies[expert] += 1
        claim[expert] = load[expert] / copies[expert] * (loyalty if held[expert] > copies[expert] else 1)
        if copies[expert] == ranks:
            claim[expert] = -1
    return copies


@njit(cache=True, nogil=True)
def place_bridges(present: Indices, room: Indices, load: Floats, copies: Indices, domain_size: int) -> Indices:
    """[ranks, standing]: the experts that have several `copies`, and -1 elsewhere. Rank r can take `room[r]` of them.

    They join all domains, and then all ranks, into one network, so that an excess anywhere can drain to anywhere else.
    A copy stays where `present` has it, unless it crowds its rank or its domain.
    """
    ranks, domains = len(present), len(present) // domain_size
    layout, taken = np.full(present.shape, -1), np.zeros(ranks, np.int64)
    rank_load, between = np.zeros(ranks), np.zeros((domains, domains))
    rank_network, domain_network = np.arange(ranks), np.arange(domains)
    hottest_first = np.argsort(-load, kind="mergesort")
    bridges = hottest_first[copies[hottest_first] > 1]
    holds = _staying(present, room, bridges, copies, domain_size)
    reserved = holds.sum(0)
    # Whole bridges come first, so that the new ones see which ranks are still apart.
    for expert in bridges[np.argsort(holds.sum(1)[bridges] < copies[bridges], kind="mergesort")]:
        share, staying = load[expert] / copies[expert], np.flatnonzero(holds[expert])
        in_domain, first = np.zeros(domains), -1
        for copy in range(copies[expert]):
            best, least = -1, (np.inf, np.inf, np.inf, np.inf, np.inf, np.inf)
            if copy < len(staying):
                best = staying[copy]
                reserved[best] -= 1
            else:
                for rank in range(ranks):
                    domain, count = rank // domain_size, taken[rank] + reserved[rank]
                    if holds[expert, rank] or count == room[rank]:
                        continue
                    key = (
                        in_domain[domain],
                        1.0 * (first >= 0 and domain_network[domain] == domain_network[first // domain_size]),
                        1.0 * (first >= 0 and rank_network[rank] == rank_network[first]),
                        1.0 * count,
                        between[domain, first // domain_size if first >= 0 else domain],
                        rank_load[rank],
                    )
                    if key < least:
                        best, least = rank, key
            if best < 0:
                break
            domain, first = best // domain_size, best if first < 0 else first
            layout[best, taken[best]], holds[expert, best] = expert, True
            taken[best] += 1
            rank_load[best] += share
            in_domain[domain] += 1
            for other in np.flatnonzero(in_domain):
                between[domain, other] += share
                between[other, domain] = between[domain, other]
            _join(rank_network, best, first)
            _join(domain_network, domain, first // domain_size)
    return layout


@njit(cache=True)
def _staying(present: Indices, room: Indices, bridges: Indices, copies: Indices, domain_size: int) -> Indices:
    """[experts, ranks]: 1 for the copies of `bridges` that need not move."""
    ranks = len(present)
    holds, free = np.zeros((len(copies), ranks), np.int64), np.minimum(room, -(-copies[bridges].sum() // ranks))
    for expert in bridges:
        most_in_domain = -(-copies[expert] * domain_size // ranks)
        for rank in np.nonzero(present == expert)[0]:
            first = rank - rank % domain_size
            is_wanted = holds[expert].sum() < copies[expert] and not holds[expert, rank]
            if is_wanted and free[rank] and holds[expert, first : first + domain_size].sum() < most_in_domain:
                holds[expert, rank] = 1
                free[rank] -= 1
    return holds


@njit(cache=True)
def _join(network: Indices, one: int, other: int) -> None:
    old, new = network[one], network[other]
    for member in range(len(network)):
        if network[member] == old:
            network[member] = new
