"""Even out the ranks by chains of whole moves, where no single move gains.

Where most experts take one read each, a rank with one read too many may share experts only with ranks that are just
right. Each of those must then pass another expert on, until one reaches a rank with room.
"""

import numpy as np

from ultraep_kernels.support.jit import cached_njit
from ultraep_vllm.common.arrays import FloatArray, Int32Array
from ultraep_vllm.placement.estimate import expected_time

_MAX_FAILED_SEARCHES = 8
_MIN_GAIN = 1e-3  # As a share of a squared read.


@cached_njit(nogil=True)
def move_along_chains(
    logical: Int32Array,
    locations: Int32Array,
    num_copies: Int32Array,
    row_load: FloatArray,
    rank_time: FloatArray,
    read_cost: float,
) -> None:
    """Lower the sum of the ranks' squared times. The arrays are as in `shares.py`, and `logical` is [ranks, static]."""
    has_failed = np.zeros(len(rank_time), np.bool_)
    num_failed = 0
    while num_failed < _MAX_FAILED_SEARCHES:
        busiest = -1
        threshold = rank_time.mean() + read_cost / 4
        for rank, time in enumerate(rank_time):
            if time > threshold and not has_failed[rank]:
                busiest = rank
                threshold = time
        if busiest < 0 or read_cost == 0:
            return
        if not _move_along_best_chain(busiest, logical, locations, num_copies, row_load, rank_time, read_cost):
            has_failed[busiest] = True
            num_failed += 1


@cached_njit(inline="always")
def _move_along_best_chain(
    first: int,
    logical: Int32Array,
    locations: Int32Array,
    num_copies: Int32Array,
    row_load: FloatArray,
    rank_time: FloatArray,
    read_cost: float,
) -> bool:
    """A breadth-first search from one rank. Returns whether a chain gained."""
    num_ranks = len(rank_time)
    # These describe the best chain that ends on each rank.
    gain = np.full(num_ranks, -np.inf)
    added_time = np.zeros(num_ranks)
    last_move = np.zeros((num_ranks, 3), np.int64)  # The sender, its row, and the receiver's row.
    is_searched = np.zeros(num_ranks, np.bool_)
    queue = np.full(num_ranks, first)
    queue_end = 1
    gain[first] = 0
    for index in range(num_ranks):
        if index == queue_end:
            break
        sender = queue[index]
        is_searched[sender] = True
        sender_time = rank_time[sender] + added_time[sender]
        for row, expert in enumerate(logical[sender]):
            load = row_load[sender, row]
            has_just_received = sender != first and row == last_move[sender, 2]
            if load == 0 or has_just_received:
                continue
            removed = expected_time(load, read_cost)
            for copy in range(num_copies[expert]):
                receiver = locations[expert, copy, 0]
                receiver_row = locations[expert, copy, 1]
                if is_searched[receiver]:
                    continue
                held = row_load[receiver, receiver_row]
                added = expected_time(held + load, read_cost) - expected_time(held, read_cost)
                new_gain = gain[sender] + removed * (2 * sender_time - removed)
                new_gain -= added * (2 * rank_time[receiver] + added)
                if gain[receiver] == -np.inf:
                    queue[queue_end] = receiver
                    queue_end += 1
                if new_gain > gain[receiver]:
                    gain[receiver] = new_gain
                    added_time[receiver] = added
                    last_move[receiver, 0] = sender
                    last_move[receiver, 1] = row
                    last_move[receiver, 2] = receiver_row

    receiver = gain.argmax()
    if gain[receiver] <= _MIN_GAIN * read_cost * read_cost:
        return False
    while receiver != first:
        sender, row, receiver_row = last_move[receiver]
        rank_time[receiver] += added_time[receiver]
        rank_time[sender] -= expected_time(row_load[sender, row], read_cost)
        row_load[receiver, receiver_row] += row_load[sender, row]
        row_load[sender, row] = 0
        receiver = sender
    return True
