"""Fill one layer's ranks with experts, and even the ranks out by swaps.

The functions change these two arrays in place:

    layout  int64 [ranks, static]: each static expert's logical expert, or -1
    size    float64 [ranks, static, measures]: each static expert's `TIME` in a typical batch, its weighted `LOAD`,
            and from `FIRST_DEVIATION` on, its weighted deviation from that time in each of some other batches

They are plain loops, because numba takes seconds to compile each of numpy's larger functions.
"""

import numpy as np

from ultraep_kernels.support.jit import cached_njit
from ultraep_vllm.common.arrays import FloatArray, Int64Array
from ultraep_vllm.core.handicaps import handicap_shares

# These index the last axis of a size.
TIME = 0
LOAD = 1
FIRST_DEVIATION = 2

# A swap must move about this share of the mean rank's time. That is far less than two batches differ by.
_MIN_MOVED_SHARE = 1e-3


@cached_njit(nogil=True)
def fill_ranks(
    layout: Int64Array,
    size: FloatArray,
    num_rows: Int64Array,
    experts: Int64Array,
    preferred_rank: Int64Array,
    expert_size: FloatArray,
) -> None:
    """Add each of `experts` in turn to its preferred rank if that has room, and then the rest to the least busy ranks.

    num_rows: [ranks], how many static experts each rank may hold. Those that it already holds must come first.
    preferred_rank: [experts], or -1 for none.
    expert_size: [experts, measures].
    """
    num_ranks = len(layout)
    rank_size = _sum_by_rank(size)
    num_filled = np.zeros(num_ranks, np.int64)
    for rank in range(num_ranks):
        while num_filled[rank] < num_rows[rank] and layout[rank, num_filled[rank]] >= 0:
            num_filled[rank] += 1

    is_placed = np.zeros(len(preferred_rank), np.bool_)
    for is_any_rank_allowed in (False, True):
        for expert in experts:
            if is_placed[expert]:
                continue
            best_rank = -1
            for rank in range(num_ranks):
                is_allowed = is_any_rank_allowed or rank == preferred_rank[expert]
                if not is_allowed or num_filled[rank] >= num_rows[rank]:
                    continue
                if best_rank < 0 or rank_size[rank, TIME] < rank_size[best_rank, TIME]:
                    best_rank = rank
            if best_rank < 0:
                continue
            row = num_filled[best_rank]
            layout[best_rank, row] = expert
            for measure in range(size.shape[2]):
                size[best_rank, row, measure] = expert_size[expert, measure]
                rank_size[best_rank, measure] += expert_size[expert, measure]
            num_filled[best_rank] += 1
            is_placed[expert] = True


@cached_njit(nogil=True)
def even_out(layout: Int64Array, size: FloatArray, reach: Int64Array, speeds: FloatArray, max_swaps: int) -> int:
    """Make up to `max_swaps` swaps, each the best one for the busiest rank that has any. Returns how many were made.

    reach: [experts]. An expert stays within its block of this many consecutive ranks.

    No swap puts two copies of an expert on one rank.
    """
    num_ranks = len(layout)
    rank_size = _sum_by_rank(size)
    min_moved = 0.0
    for rank in range(num_ranks):
        min_moved += _MIN_MOVED_SHARE * rank_size[rank, TIME] / num_ranks
    handicaps = handicap_shares(speeds, num_ranks)
    for measure in range(size.shape[2]):
        total_size = rank_size[:, measure].sum()
        for rank in range(num_ranks):
            rank_size[rank, measure] += handicaps[rank] * total_size

    has_no_swap = np.zeros(num_ranks, np.bool_)
    num_swaps = 0
    while num_swaps < max_swaps:
        busiest = -1
        for rank in range(num_ranks):
            if not has_no_swap[rank] and (busiest < 0 or rank_size[rank, TIME] > rank_size[busiest, TIME]):
                busiest = rank
        if busiest < 0:
            break
        row, other_rank, other_row = _best_swap(layout, size, reach, rank_size, busiest, min_moved * min_moved)
        if other_rank < 0:
            has_no_swap[busiest] = True
            continue
        expert = layout[busiest, row]
        layout[busiest, row] = layout[other_rank, other_row]
        layout[other_rank, other_row] = expert
        for measure in range(size.shape[2]):
            given = size[busiest, row, measure]
            received = size[other_rank, other_row, measure]
            size[busiest, row, measure] = received
            size[other_rank, other_row, measure] = given
            rank_size[busiest, measure] += received - given
            rank_size[other_rank, measure] += given - received
        has_no_swap[other_rank] = False
        num_swaps += 1
    return num_swaps


@cached_njit()
def _best_swap(
    layout: Int64Array, size: FloatArray, reach: Int64Array, rank_size: FloatArray, rank: int, min_gain: float
) -> tuple[int, int, int]:
    """The swap of one of this rank's experts that most reduces the sum of the ranks' squared sizes.

    Returns this rank's row, the other rank, and that rank's row. All are -1 if no swap gains over `min_gain`.
    """
    num_ranks, num_static, num_measures = size.shape
    best_gain = min_gain
    best_swap = (-1, -1, -1)
    gap = np.zeros(num_measures)
    for other_rank in range(num_ranks):
        # A swap gains the most when it moves exactly half of each gap.
        max_gain = 0.0
        for measure in range(num_measures):
            gap[measure] = rank_size[rank, measure] - rank_size[other_rank, measure]
            max_gain += gap[measure] * gap[measure] / 4
        if gap[TIME] < 0 or max_gain <= best_gain:
            continue
        for row in range(num_static):
            for other_row in range(num_static):
                gain = 0.0
                for measure in range(num_measures):
                    moved = size[rank, row, measure] - size[other_rank, other_row, measure]
                    gain += moved * (gap[measure] - moved)
                if (
                    gain > best_gain
                    and _may_move(layout, reach, layout[rank, row], rank, other_rank)
                    and _may_move(layout, reach, layout[other_rank, other_row], other_rank, rank)
                ):
                    best_gain = gain
                    best_swap = (row, other_rank, other_row)
    return best_swap


@cached_njit()
def _may_move(layout: Int64Array, reach: Int64Array, expert: int, source_rank: int, target_rank: int) -> bool:
    is_in_reach = expert >= 0 and source_rank // reach[expert] == target_rank // reach[expert]
    is_on_target = False
    for row in range(layout.shape[1]):
        is_on_target |= layout[target_rank, row] == expert
    return bool(is_in_reach and not is_on_target)


@cached_njit()
def _sum_by_rank(size: FloatArray) -> FloatArray:
    """[ranks, measures]."""
    rank_size = np.zeros((len(size), size.shape[2]))
    for rank in range(len(size)):
        for row in range(size.shape[1]):
            for measure in range(size.shape[2]):
                rank_size[rank, measure] += size[rank, row, measure]
    return rank_size
