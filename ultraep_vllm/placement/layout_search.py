"""Search for a layout under which all ranks take equally long.

The search places the copies of the replicated experts first, fills the ranks with the other experts, and then evens
them out by swaps. One layer's layout is int64 [ranks, static]: each static expert's logical expert, or -1.
"""

from typing import NamedTuple

import numpy as np

from ultraep_kernels.support.jit import cached_njit
from ultraep_vllm.common.arrays import FloatArray, Int32Array, Int64Array
from ultraep_vllm.common.settings import ResolvedSettings
from ultraep_vllm.core.history import LoadSummary
from ultraep_vllm.placement.estimate import expected_time, static_expert_times
from ultraep_vllm.placement.redundant_experts import choose_num_copies, copies_to_keep, place_new_copies
from ultraep_vllm.placement.summation import pairwise_sum
from ultraep_vllm.placement.swaps import FIRST_DEVIATION, LOAD, TIME, even_out, fill_ranks
from ultraep_vllm.placement.variation import kept_by_layer, varied_loads

# Ranks with even times can have uneven loads, which would hold up a larger batch. Load counts this much against time.
_LOAD_WEIGHT = 0.3
# Loads vary, so an expert whose mean load is just under the read cost takes longer than one whose load is far under it.
# Where the history does not show how they vary, an expert's time is averaged over these multiples of its load.
_LOAD_SCALES = (0.7, 1.0, 1.3)


class LayoutSearch(NamedTuple):
    """One layer's layout, which swaps improve in place."""

    layout: Int64Array  # [ranks, static]
    size: FloatArray  # [ranks, static, measures], as in `swaps.py`.
    reach: Int64Array  # [experts]: each expert stays within its block of this many consecutive ranks.


def choose_layout(summary: LoadSummary, settings: ResolvedSettings) -> Int32Array:
    """The best layout [layers, ranks, static] for this load, however many experts would have to move.

    If the static experts do not divide over the ranks, the last ranks have -1 in their last row.
    """
    if settings.num_redundant < 0:
        raise ValueError(f"the number of redundant experts must be 0 or more, got {settings.num_redundant}")
    num_experts = summary.load.shape[1]
    min_rows, remainder = divmod(num_experts + settings.num_redundant, settings.num_ranks)
    num_rows = np.full(settings.num_ranks, min_rows)
    num_rows[:remainder] += 1
    empty_layout = np.full((settings.num_ranks, num_rows.max()), -1)
    read_cost = float(settings.costs.read)
    layouts = []
    for load, kept in zip(np.array(summary.load, np.float64, order="C"), kept_by_layer(summary), strict=True):
        other_loads = varied_loads(load, kept)
        search = search_with_new_copies(load, other_loads, empty_layout, num_rows, read_cost, settings.domain_size)
        total_swaps = 0
        while num_swaps := even_out(*search, settings.speeds, swaps_in_next_stage(total_swaps)):
            total_swaps += num_swaps
        layouts.append(search.layout)
    return np.array(layouts, np.int32)


@cached_njit(inline="always")
def swaps_in_next_stage(total_swaps: int) -> int:
    """A search stops to be judged after 0, 1, 2, 4, 7, 11 ... swaps, because the first swaps gain the most."""
    return total_swaps // 2 + 1


@cached_njit()
def search_from_current(
    load: FloatArray,
    other_loads: FloatArray,
    current: Int64Array,
    read_cost: float,
    domain_size: int,
    speeds: FloatArray,
) -> LayoutSearch:
    """Start from the current layout as it is. The copies of a replicated expert stay in their domains."""
    num_ranks, num_static = current.shape
    num_experts = len(load)
    num_copies = _count(current, num_experts)
    expert_size = _expert_size(load, other_loads, num_copies, np.full(num_experts, 1), read_cost)
    time_in_one_batch = np.zeros((1, num_experts))
    reach = np.full(num_experts, num_ranks)
    for expert in range(num_experts):
        time_in_one_batch[0, expert] = expert_size[expert, TIME]
        if num_copies[expert] > 1:
            reach[expert] = domain_size

    static_time = static_expert_times(current, time_in_one_batch, read_cost, speeds)
    size = np.zeros((num_ranks, num_static, expert_size.shape[1]))
    for rank in range(num_ranks):
        for row in range(num_static):
            expert = current[rank, row]
            if expert >= 0:
                share = static_time[0, rank, row] / expert_size[expert, TIME] if static_time[0, rank, row] else 0.0
                _write_size(size[rank, row], expert_size[expert], share)
    return LayoutSearch(current.copy(), size, reach)


@cached_njit()
def search_with_new_copies(
    load: FloatArray,
    other_loads: FloatArray,
    current: Int64Array,
    num_rows: Int64Array,
    read_cost: float,
    domain_size: int,
) -> LayoutSearch:
    """Start from the redundant experts that `load` calls for. Other experts keep their ranks where they can.

    other_loads: from `varied_loads`. The ranks should be even under each of these too.
    num_rows: [ranks], how many static experts each rank is to hold.
    """
    num_ranks, num_static = current.shape
    num_experts = len(load)
    hottest_first = _hottest_first(load)

    # 1. Choose the experts to replicate, and the ranks of their copies.
    # If no load is worth splitting, any one of an expert's copies takes its read, however hot the expert is.
    takes_turns = load[hottest_first[0]] < read_cost
    worth = load.copy()
    if takes_turns:
        for expert in range(num_experts):
            worth[expert] = expected_time(load[expert], read_cost)
    num_copies = choose_num_copies(worth, _count(current, num_experts), num_rows.sum(), num_ranks)
    num_busy = num_copies.copy() if takes_turns else _num_busy_copies(load, num_copies, read_cost)
    replicated = _with_copies_between(hottest_first, num_copies, 2, num_ranks)
    copy_to_rank = copies_to_keep(current, num_rows, replicated, num_copies, domain_size)
    place_new_copies(copy_to_rank, num_rows, replicated, load, num_copies, num_busy, domain_size, takes_turns)

    # 2. Put those copies into the first rows of their ranks. Some copies may have found no room.
    for index, expert in enumerate(replicated):
        num_copies[expert] = max(_count(copy_to_rank[index : index + 1], num_ranks).sum(), 1)
        num_busy[expert] = min(num_busy[expert], num_copies[expert])
    expert_size = _expert_size(load, other_loads, num_copies, num_busy, read_cost)
    if takes_turns:
        for expert in replicated:
            expert_size[expert, TIME] = worth[expert] / num_copies[expert]
    layout = np.full((num_ranks, num_static), -1)
    size = np.zeros((num_ranks, num_static, expert_size.shape[1]))
    next_row = np.zeros(num_ranks, np.int64)
    for index, expert in enumerate(replicated):
        for copy, rank in enumerate(copy_to_rank[index]):
            if rank >= 0:
                row = next_row[rank]
                next_row[rank] += 1
                layout[rank, row] = expert
                _write_size(size[rank, row], expert_size[expert], 1.0 if copy < num_busy[expert] else 0.0)

    # 3. Fill the remaining rows with the other experts.
    unplaced = _with_copies_between(hottest_first, _count(layout, num_experts), 0, 0)
    fill_ranks(layout, size, num_rows, unplaced, _rank_of_each_expert(current, num_experts), expert_size)
    _fill_spare_rows(layout, num_rows, hottest_first)

    # A swap could disconnect ranks. So a replicated expert moves only if it has an idle copy, and only in a domain.
    reach = np.full(num_experts, num_ranks)
    for expert, num_held in enumerate(_count(layout, num_experts)):
        if num_held > 1:
            reach[expert] = domain_size if num_busy[expert] < num_copies[expert] else 1
    return LayoutSearch(layout, size, reach)


@cached_njit()
def _hottest_first(load: FloatArray) -> Int64Array:
    """A stable sort. numba's own would take seconds to compile."""
    order = np.full(len(load), 0)
    for expert in range(len(load)):
        place = expert
        while place > 0 and load[order[place - 1]] < load[expert]:
            order[place] = order[place - 1]
            place -= 1
        order[place] = expert
    return order


@cached_njit(inline="always")
def _with_copies_between(experts: Int64Array, num_copies: Int64Array, least: int, most: int) -> Int64Array:
    """Those of `experts` that have so many copies, in the same order."""
    chosen = np.full(len(experts), 0)
    num_chosen = 0
    for expert in experts:
        if least <= num_copies[expert] <= most:
            chosen[num_chosen] = expert
            num_chosen += 1
    return chosen[:num_chosen]


@cached_njit()
def _num_busy_copies(load: FloatArray, num_copies: Int64Array, read_cost: float) -> Int64Array:
    """The lookup table splits an expert's load only into parts that are worth a read. Its other copies are idle."""
    num_busy = num_copies.copy()
    if read_cost > 0:
        for expert in range(len(load)):
            num_busy[expert] = int(min(max(load[expert] // read_cost, 1.0), num_copies[expert]))
    return num_busy


@cached_njit()
def _expert_size(
    load: FloatArray, other_loads: FloatArray, num_copies: Int64Array, num_busy: Int64Array, read_cost: float
) -> FloatArray:
    """[experts, measures]: the times of each of an expert's busy copies, and the load of each of its copies."""
    size = np.zeros((len(load), FIRST_DEVIATION + len(other_loads)))
    expert_time = np.zeros(len(load))
    for expert in range(len(load)):
        if len(other_loads):
            _write_varied_times(size[expert], other_loads[:, expert], num_busy[expert], read_cost)
        else:
            for scale in _LOAD_SCALES:
                size[expert, TIME] += expected_time(scale * (load[expert] / num_busy[expert]), read_cost)
            size[expert, TIME] /= len(_LOAD_SCALES)
        expert_time[expert] = size[expert, TIME] * num_busy[expert]
    total_load = pairwise_sum(load)
    load_weight = _LOAD_WEIGHT * pairwise_sum(expert_time) / total_load if total_load else 0.0
    for expert in range(len(load)):
        size[expert, LOAD] = load[expert] / num_copies[expert] * load_weight
    return size


@cached_njit(inline="always")
def _write_varied_times(size: FloatArray, loads: FloatArray, num_busy: int, read_cost: float) -> None:
    """The deviations' squares add up to their variance, so that swaps lower the mean square of a rank's time."""
    for load in loads:
        size[TIME] += expected_time(load / num_busy, read_cost) / len(loads)
    for index, load in enumerate(loads):
        size[FIRST_DEVIATION + index] = (expected_time(load / num_busy, read_cost) - size[TIME]) / np.sqrt(len(loads))


@cached_njit(inline="always")
def _write_size(size: FloatArray, expert_size: FloatArray, share_of_time: float) -> None:
    """One copy's size. It has its part of the load even while it takes none of the time."""
    for measure in range(len(size)):
        size[measure] = expert_size[measure] * (1.0 if measure == LOAD else share_of_time)


@cached_njit()
def _rank_of_each_expert(layout: Int64Array, num_experts: int) -> Int64Array:
    """[experts]: the last rank that holds each expert, or -1."""
    expert_to_rank = np.full(num_experts, -1)
    for rank in range(len(layout)):
        for expert in layout[rank]:
            if expert >= 0:
                expert_to_rank[expert] = rank
    return expert_to_rank


@cached_njit()
def _fill_spare_rows(layout: Int64Array, num_rows: Int64Array, hottest_first: Int64Array) -> None:
    """Give each row that is still empty the hottest of the experts that its rank has the fewest copies of.

    Rows are left over only where a rank holds most of the experts.
    """
    for rank in range(len(layout)):
        for row in range(num_rows[rank]):
            if layout[rank, row] < 0:
                copies_on_rank = _count(layout[rank : rank + 1], len(hottest_first))
                chosen = hottest_first[0]
                for expert in hottest_first:
                    if copies_on_rank[expert] < copies_on_rank[chosen]:
                        chosen = expert
                layout[rank, row] = chosen


@cached_njit()
def _count(ids: Int64Array, num_ids: int) -> Int64Array:
    """How often each id occurs. An id of -1 is left out."""
    counts = np.zeros(num_ids, np.int64)
    for one_id in ids.flat:
        if one_id >= 0:
            counts[one_id] += 1
    return counts
