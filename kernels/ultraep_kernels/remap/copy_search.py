"""Choose one static expert for each active logical expert of a batch, so that the ranks read equally many weights.

Every active expert starts at its home. In each *move*, the busiest rank hands one expert to another of its copies, on
the rank that is then least busy. A *level* move only passes the peak on to that rank, which moves next, so a run of
them is a depth-first search for a rank with room. The search ends when the busiest rank has no move.

Both implementations work on `holders`, int32 [static ids]. At an active expert's home it has the static id of the
chosen copy, and everywhere else -1. A *target* is an entry of `redundant_to_home`, which lists all copies of the
replicated experts.
"""

import numpy as np
from numpy.typing import NDArray

from ultraep_kernels.support.jit import cached_njit
from ultraep_kernels.support.triton_import import tl, triton

READ_TIME = 64  # One read on a rank of full speed.
MAX_MOVES = 48
MAX_LEVEL_MOVES = 6  # In a row.

# Each choice is the maximum of keys, which pack all that is needed of the winner. These are the fields' sizes.
RANK_RANGE = 2**8
ID_RANGE = 2**12
MAX_GAIN = 2**6 - 1

# A Triton kernel can read a global only if it is a constexpr.
_READ_TIME = tl.constexpr(READ_TIME)
_MAX_MOVES = tl.constexpr(MAX_MOVES)
_MAX_LEVEL_MOVES = tl.constexpr(MAX_LEVEL_MOVES)
_RANK_RANGE = tl.constexpr(RANK_RANGE)
_ID_RANGE = tl.constexpr(ID_RANGE)
_MAX_GAIN = tl.constexpr(MAX_GAIN)


@cached_njit(nogil=True)
def search_on_cpu(
    holders: NDArray[np.int32], redundant_to_home: NDArray[np.int32], read_times: NDArray[np.int32]
) -> int:
    """Move the experts in `holders` from their homes. Returns the number of moves."""
    num_static = len(holders) // len(read_times)
    rank_time = np.zeros(len(read_times), np.int64)
    for holder in holders:
        if holder >= 0:
            rank_time[holder // num_static] += read_times[holder // num_static]

    # These two are about the current run of level moves.
    was_taken = np.zeros(redundant_to_home.shape, np.bool_)
    has_moved = np.zeros(redundant_to_home.shape, np.bool_)
    num_level_moves = 0
    receiver = -1
    for num_moves in range(MAX_MOVES):
        peak_key = 0
        for target in redundant_to_home.flat:
            if target >= 0:
                rank = target // num_static
                peak_key = max(peak_key, (2 * rank_time[rank] + (rank == receiver)) * RANK_RANGE + rank)
        sender = peak_key % RANK_RANGE

        move_key = -1
        for (side, column), target in np.ndenumerate(redundant_to_home):
            home = redundant_to_home[1, column]
            if target < 0 or holders[home] // num_static != sender:
                continue
            room = rank_time[sender] - rank_time[target // num_static] - read_times[target // num_static]
            if room > 0 or (room == 0 and not was_taken[side, column] and num_level_moves < MAX_LEVEL_MOVES):
                gain = min((room + READ_TIME - 1) // READ_TIME, MAX_GAIN)
                # An expert that has just moved goes last, because it leads back.
                preference = 2 * gain + (not has_moved[side, column])
                move_key = max(move_key, (preference * ID_RANGE + target) * ID_RANGE + home)
        if move_key < 0:
            return num_moves

        moved_home = move_key % ID_RANGE
        new_holder = move_key // ID_RANGE % ID_RANGE
        is_level = move_key < 2 * ID_RANGE * ID_RANGE
        receiver = new_holder // num_static
        holders[moved_home] = new_holder
        rank_time[sender] -= read_times[sender]
        rank_time[receiver] += read_times[receiver]
        num_level_moves = num_level_moves + 1 if is_level else 0
        for (side, column), target in np.ndenumerate(redundant_to_home):
            was_taken[side, column] = is_level and (was_taken[side, column] or target == new_holder)
            has_moved[side, column] = is_level and (
                has_moved[side, column] or redundant_to_home[1, column] == moved_home
            )
    return MAX_MOVES


@triton.jit
def search(
    holders: tl.tensor,
    redundant_to_home: tl.tensor,
    read_times: tl.tensor,
    NUM_REDUNDANT: tl.constexpr,
    NUM_RANKS: tl.constexpr,
    NUM_STATIC: tl.constexpr,
    TARGET_BLOCK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    STATIC_BLOCK: tl.constexpr,
) -> None:
    """`search_on_cpu`. Each target keeps its own rank's time in a register, so a move touches no memory."""
    entries = tl.arange(0, TARGET_BLOCK)
    targets = tl.load(redundant_to_home + entries, mask=entries < 2 * NUM_REDUNDANT, other=-1)
    is_target = targets >= 0
    homes = tl.load(redundant_to_home + NUM_REDUNDANT + entries % NUM_REDUNDANT, mask=is_target, other=0)
    target_rank = tl.maximum(targets, 0) // NUM_STATIC
    read_time = tl.load(read_times + target_rank)
    holder = tl.load(holders + homes, mask=is_target, other=-1)

    ranks = tl.arange(0, RANK_BLOCK)[:, None]
    rows = tl.arange(0, STATIC_BLOCK)[None, :]
    by_rank = tl.load(holders + ranks * NUM_STATIC + rows, mask=(ranks < NUM_RANKS) & (rows < NUM_STATIC), other=-1)
    num_reads = tl.sum((by_rank >= 0).to(tl.int32), 1)
    rank_time = tl.gather(num_reads, target_rank, 0) * read_time

    was_taken = entries < 0
    has_moved = entries < 0
    num_level_moves = 0
    receiver = -1
    moves_left = _MAX_MOVES
    while moves_left > 0:
        peak_keys = (2 * rank_time + (target_rank == receiver).to(tl.int32)) * _RANK_RANGE + target_rank
        peak_key = tl.max(tl.where(is_target, peak_keys, 0), 0)
        sender = peak_key & (_RANK_RANGE - 1)

        room = peak_key // (2 * _RANK_RANGE) - rank_time - read_time
        is_on_sender = (holder >= sender * NUM_STATIC) & (holder < (sender + 1) * NUM_STATIC)
        may_move = is_on_sender & ((room > 0) | ((room == 0) & ~was_taken & (num_level_moves < _MAX_LEVEL_MOVES)))
        gain = tl.minimum((room + _READ_TIME - 1) // _READ_TIME, _MAX_GAIN)
        preference = 2 * gain + (~has_moved).to(tl.int32)
        move_key = tl.max(tl.where(may_move, (preference * _ID_RANGE + targets) * _ID_RANGE + homes, -1), 0)
        if move_key < 0:
            moves_left = 0
        else:
            is_moved = is_target & (homes == (move_key & (_ID_RANGE - 1)))
            new_holder = (move_key // _ID_RANGE) & (_ID_RANGE - 1)
            is_level = move_key < 2 * _ID_RANGE * _ID_RANGE
            receiver = new_holder // NUM_STATIC
            holder = tl.where(is_moved, new_holder, holder)
            rank_time -= tl.where(target_rank == sender, read_time, 0)
            rank_time += tl.where(target_rank == receiver, read_time, 0)
            num_level_moves = tl.where(is_level, num_level_moves + 1, 0)
            was_taken = is_level & (was_taken | (targets == new_holder))
            has_moved = is_level & (has_moved | is_moved)
            moves_left -= 1
    # Every thread must have read the holders before any thread overwrites them.
    tl.debug_barrier()
    tl.store(holders + homes, holder, mask=is_target)
