"""Choose one layer's redundant experts, and the ranks that hold them.

A *replicated* expert is a logical expert with static copies on several ranks. The lookup table or a plan can shift
its load between those ranks at no cost, even between domains. So the copies are placed to connect as many domains
and ranks as they can: an excess on one rank can then drain to any other.
"""

import numpy as np

from ultraep_kernels.support.jit import cached_njit
from ultraep_vllm.common.arrays import FloatArray, Int64Array

# Moving weights has a cost, so an existing copy gives way only to one that would take this many times its load.
_EXISTING_COPY_BONUS = 1.5


@cached_njit()
def choose_num_copies(load: FloatArray, current_copies: Int64Array, total_copies: int, num_ranks: int) -> Int64Array:
    """Each expert's number of copies [experts]. Each redundant one goes to the expert with the most load per copy.

    current_copies: [experts], the number of copies that each expert has now.
    total_copies: the static experts of all ranks.
    """
    num_copies = np.full(len(load), 1)
    for _ in range(total_copies - len(load)):
        winner = -1
        best_claim = -1.0
        best_first_claim = -1.0
        for expert in range(len(load)):
            claim = _claim(load[expert], num_copies[expert], current_copies[expert])
            if claim < best_claim or num_copies[expert] == num_ranks:
                continue
            # In a tie, the expert wins whose claim to a second copy was the stronger.
            first_claim = _claim(load[expert], 1, current_copies[expert])
            if claim > best_claim or first_claim > best_first_claim:
                winner = expert
                best_claim = claim
                best_first_claim = first_claim
        if winner >= 0:
            num_copies[winner] += 1
    return num_copies


@cached_njit(inline="always")
def _claim(load: float, copies_so_far: int, current_copies: int) -> float:
    """The strength of an expert's claim to one more copy."""
    bonus = _EXISTING_COPY_BONUS if current_copies > copies_so_far else 1.0
    return load / copies_so_far * bonus


@cached_njit(nogil=True)
def copies_to_keep(
    current: Int64Array, num_rows: Int64Array, replicated: Int64Array, num_copies: Int64Array, domain_size: int
) -> Int64Array:
    """The existing copies that need not move, because they crowd neither their rank nor their domain.

    current: [ranks, static], the layout now.
    num_rows: [ranks], how many static experts each rank may hold.
    replicated: the logical experts that are to have several copies.
    num_copies: [experts].

    Returns [replicated, ranks]: for each replicated expert, the ranks of its kept copies, padded with -1.
    """
    num_ranks, num_static = current.shape
    total_copies = 0
    for expert in replicated:
        total_copies += num_copies[expert]

    copy_to_rank = np.full((len(replicated), num_ranks), -1)
    kept_on_rank = np.zeros(num_ranks, np.int64)
    for index, expert in enumerate(replicated):
        num_kept = 0
        kept_in_domain = 0
        for rank in range(num_ranks):
            if rank % domain_size == 0:
                kept_in_domain = 0
            is_on_rank = False
            for row in range(num_static):
                is_on_rank |= current[rank, row] == expert
            # A rank keeps no more than its share of all copies, and a domain no more than its share of this expert's.
            rank_has_room = kept_on_rank[rank] < num_rows[rank] and kept_on_rank[rank] * num_ranks < total_copies
            domain_has_room = kept_in_domain * num_ranks < num_copies[expert] * domain_size
            if is_on_rank and rank_has_room and domain_has_room and num_kept < num_copies[expert]:
                copy_to_rank[index, num_kept] = rank
                num_kept += 1
                kept_in_domain += 1
                kept_on_rank[rank] += 1
    return copy_to_rank


@cached_njit(nogil=True)
def place_new_copies(
    copy_to_rank: Int64Array,
    num_rows: Int64Array,
    replicated: Int64Array,
    load: FloatArray,
    num_copies: Int64Array,
    num_busy: Int64Array,
    domain_size: int,
    takes_turns: bool,
) -> None:
    """Give a rank to each copy that has none, as far as there is room.

    copy_to_rank: [replicated, ranks], from `copies_to_keep`. It is completed in place.
    num_rows: [ranks], how many static experts each rank may hold.
    load, num_copies, num_busy: [experts]. An expert's first `num_busy` copies will get load. The others are idle.
    takes_turns: whether each copy passes on a read at most. It then matters more to join new pairs of ranks.
    """
    num_ranks = len(num_rows)
    num_free = num_rows.copy()
    num_domains = num_ranks // domain_size
    copies_on_rank = np.zeros((num_ranks, 2))  # The busy copies, and the idle ones.
    rank_load = np.zeros(num_ranks)
    shared_load = np.zeros((num_domains, num_domains))  # The load of the copies that connect two domains.
    num_shared = np.zeros((num_ranks, num_ranks))  # The number of copies that connect two ranks.
    # Ranks that copies connect have the same component number, and so do domains.
    rank_component = np.arange(num_ranks)
    domain_component = np.arange(num_domains)

    # The first pass only counts the kept copies, so that the second sees which ranks are still unconnected.
    for is_placing in (False, True):
        for index, expert in enumerate(replicated):
            ranks = copy_to_rank[index]
            copies_in_domain = np.zeros(num_domains)
            has_copy = np.zeros(num_ranks, np.bool_)
            for copy in range(num_copies[expert]):
                busy_or_idle = 0 if copy < num_busy[expert] else 1
                is_kept = ranks[copy] >= 0
                if is_placing and not is_kept:
                    best_key = (np.inf, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
                    for rank in range(num_ranks):
                        if num_free[rank] == 0 or has_copy[rank]:
                            continue
                        domain = rank // domain_size
                        is_domain_connected = False
                        is_rank_connected = False
                        load_between_domains = 0.0
                        if copy > 0:
                            first_domain = ranks[0] // domain_size
                            is_domain_connected = domain_component[domain] == domain_component[first_domain]
                            is_rank_connected = rank_component[rank] == rank_component[ranks[0]]
                            load_between_domains = shared_load[domain, first_domain]
                        # The least key wins. Its first three parts connect new domains and ranks, and the others
                        # spread the copies evenly.
                        key = (
                            copies_in_domain[domain],
                            1.0 if is_domain_connected else 0.0,
                            1.0 if is_rank_connected else 0.0,
                            copies_on_rank[rank, 0] + copies_on_rank[rank, 1],
                            copies_on_rank[rank, busy_or_idle],
                            load_between_domains,
                            num_shared[rank, ranks[0]] if copy > 0 and takes_turns else 0.0,
                            rank_load[rank],
                        )
                        if key < best_key:
                            best_key = key
                            ranks[copy] = rank

                rank = ranks[copy]
                if rank < 0:
                    break
                domain = rank // domain_size
                has_copy[rank] = True
                copies_in_domain[domain] += 1
                if is_placing and is_kept:
                    continue  # The first pass has counted this copy.

                num_free[rank] -= 1
                copy_load = load[expert] / num_copies[expert]
                copies_on_rank[rank, busy_or_idle] += 1
                rank_load[rank] += copy_load
                if copy > 0:
                    first_domain = ranks[0] // domain_size
                    shared_load[domain, first_domain] += copy_load
                    shared_load[first_domain, domain] = shared_load[domain, first_domain]
                    num_shared[rank, ranks[0]] += 1
                    num_shared[ranks[0], rank] += 1
                    _connect(rank_component, rank, ranks[0])
                    _connect(domain_component, domain, first_domain)


@cached_njit()
def _connect(component: Int64Array, one: int, other: int) -> None:
    old_number = component[one]
    new_number = component[other]
    for member in range(len(component)):
        if component[member] == old_number:
            component[member] = new_number
