"""Fill one layer's ranks with experts, and even them out by swaps. `time` [ranks, standing] is what each row takes."""

import numpy as np
from numba import njit

from ultraep_vllm.placement.packing import Floats, Indices, Mask

_EVEN_ENOUGH = 1e-3  # of the mean rank's time: far less than the difference between two batches


@njit(cache=True, nogil=True)
def fill(layout: Indices, time: Floats, present: Indices, room: Indices, expert_time: Floats) -> None:
    """Give a row to each expert that has none, heaviest first: on its `present` rank, or else on the lightest."""
    taken, level = (layout >= 0).sum(1), time.sum(1)
    home = np.full(len(expert_time), -1)
    for (rank, _), expert in np.ndenumerate(present):
        if expert >= 0:
            home[expert] = rank
    is_placed = np.bincount(layout.ravel() + 1, minlength=len(expert_time) + 1)[1:] > 0
    heaviest_first = np.argsort(-expert_time, kind="mergesort")
    for may_move in (False, True):
        for expert in heaviest_first[~is_placed[heaviest_first]]:
            rank = np.where(taken < room, level, np.inf).argmin() if may_move else home[expert]
            if rank >= 0 and taken[rank] < room[rank]:
                layout[rank, taken[rank]], time[rank, taken[rank]] = expert, expert_time[expert]
                is_placed[expert] = True
                taken[rank] += 1
                level[rank] += expert_time[expert]
    # Rows are left over only where a rank holds most of the experts.
    for rank in range(len(layout)):
        for row in range(taken[rank], room[rank]):
            held = np.bincount(layout[rank, :row], minlength=len(expert_time))
            layout[rank, row] = heaviest_first[held[heaviest_first].argmin()]


@njit(cache=True, nogil=True)
def even_out(layout: Indices, time: Floats, may_move: Mask, swaps: int) -> int:
    """Make up to so many swaps of experts that `may_move`, each the best for the busiest rank that has one.

    Returns how many were made. None puts two copies of an expert on one rank.
    """
    level = time.sum(1)
    is_stuck, least_gain, made = np.zeros(len(level), np.bool_), (_EVEN_ENOUGH * level.mean()) ** 2, 0
    while made < swaps and not is_stuck.all():
        heavy = np.where(is_stuck, -np.inf, level).argmax()
        given, light, taken = _best_swap(layout, time, may_move, level, heavy, least_gain)
        if given < 0:
            is_stuck[heavy] = True
            continue
        moved = time[heavy, given] - time[light, taken]
        level[heavy] -= moved
        level[light] += moved
        layout[heavy, given], layout[light, taken] = layout[light, taken], layout[heavy, given]
        time[heavy, given], time[light, taken] = time[light, taken], time[heavy, given]
        is_stuck[light] = False
        made += 1
    return made


@njit(cache=True)
def _best_swap(
    layout: Indices, time: Floats, may_move: Mask, level: Floats, heavy: int, best_gain: float
) -> tuple[int, int, int]:
    """The row to give, the other rank and its row, that most reduce the sum of the squared levels; or -1."""
    best = -1, -1, -1
    for light in np.argsort(level, kind="mergesort"):
        gap = level[heavy] - level[light]
        if gap <= 0 or gap * gap / 4 <= best_gain:
            break
        for given in range(layout.shape[1]):
            for taken in range(layout.shape[1]):
                moved = time[heavy, given] - time[light, taken]
                if moved * (gap - moved) <= best_gain:
                    continue
                one, other = layout[heavy, given], layout[light, taken]
                if min(one, other) < 0 or not (may_move[one] and may_move[other]):
                    continue
                if one not in layout[light] and other not in layout[heavy]:
                    best_gain, best = moved * (gap - moved), (given, light, taken)
    return best
