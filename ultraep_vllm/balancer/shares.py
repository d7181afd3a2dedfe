"""For one layer's expected load, choose the replicas to prefetch and each physical expert's share of the load.

Both choices lower the sum of the ranks' squared times. That has the same optimum as the busiest rank's time, but it
also improves with every small step, so a greedy search can follow it.

Every rank runs this code and must get the same bits, so it uses only + - * and /. The functions share these arrays:

    locations     int32 [experts, copies, 2]: the rank and row of each physical expert of a logical expert
    num_copies    [experts]: how many of those are filled
    row_load      [ranks, static + slots]: each physical expert's load
    rank_time     [ranks]
"""

import numpy as np

from ultraep_kernels.support.jit import cached_njit
from ultraep_vllm.balancer.chains import move_along_chains
from ultraep_vllm.common.arrays import FloatArray, Int32Array

# A sweep splits every expert's load anew. A few run between the choices of replicas, and more at the end.
_INTERMEDIATE_SWEEPS = 3
_FINAL_SWEEPS = 40
_CONVERGED = 1e-4  # The sweeps end when no rank's time changes by this share of the mean.
_MIN_MOVED = 1e-3  # A replica must move at least this share of the mean rank's time.
_LOAD_MARGIN = 1.3  # A physical expert's load may well be this many times the expected one.
_PREFER_HOT = 1e-3  # Between equal gains the hotter expert wins, because its replica also suits other batches.


@cached_njit(nogil=True)
def choose_replicas_and_shares(
    physical_to_logical: Int32Array,
    loads: FloatArray,
    read_cost: float,
    max_rounds: int,
    domain_size: int,
    handicaps: FloatArray,
    source: Int32Array,
) -> FloatArray:
    """Choose the replicas, and return each physical expert's expected load [ranks, static + slots].

    physical_to_logical: [ranks, static].
    loads: [samples, experts], all above 0. The replicas suit all samples, and the result is for the first.
    max_rounds: the most experts that a rank may receive or send.
    handicaps: [ranks], from `handicap_shares`.
    source: [ranks, slots], all -1. This function writes the static id that each slot should copy.
    """
    num_ranks, num_static = physical_to_logical.shape
    num_samples = len(loads)
    max_replicas = min(max_rounds, source.shape[1])
    locations, num_copies = _locate(physical_to_logical, num_ranks if max_rounds > 0 else 0)
    order = np.zeros(locations.shape[1], np.int64)  # This is scratch space for `_split_expert`.

    # Start from an even split over the static experts.
    row_load = np.zeros((num_samples, num_ranks, num_static + source.shape[1]))
    rank_time = np.zeros((num_samples, num_ranks))
    for sample in range(num_samples):
        for (rank, row), expert in np.ndenumerate(physical_to_logical):
            if expert >= 0:
                row_load[sample, rank, row] = loads[sample, expert] / num_copies[expert]
                rank_time[sample, rank] += _row_time(row_load[sample, rank, row], read_cost)
        total_time = rank_time[sample].sum()
        for rank in range(num_ranks):
            rank_time[sample, rank] += handicaps[rank] * total_time
    mean_time = rank_time[0].mean()

    # In each turn, the least loaded rank that has a free slot takes the replica that gains most.
    can_receive = np.full(num_ranks, max_replicas > 0)
    num_received = np.zeros(num_ranks, np.int64)
    num_sent = np.zeros(num_ranks, np.int64)
    turn = 0
    while can_receive.any():
        if turn % num_ranks == 0:
            for sample in range(num_samples):
                _sweep(
                    locations,
                    num_copies,
                    loads[sample],
                    row_load[sample],
                    rank_time[sample],
                    read_cost,
                    order,
                    _INTERMEDIATE_SWEEPS,
                    mean_time,
                )
        turn += 1
        receiver = np.argmin(np.where(can_receive, rank_time[0], np.inf))
        best_gain = num_samples * (_MIN_MOVED * mean_time) ** 2
        sender = -1
        sender_row = -1
        first_in_domain = receiver - receiver % domain_size
        for rank in range(first_in_domain, first_in_domain + domain_size):
            gain_bound = _gain(rank_time[:, rank], rank_time[:, receiver], rank_time[:, rank], 0.0)
            if num_sent[rank] >= max_rounds or gain_bound * (1 + _PREFER_HOT) <= best_gain:
                continue
            for row, expert in enumerate(physical_to_logical[rank]):
                if expert < 0:
                    continue
                gain = _gain(rank_time[:, rank], rank_time[:, receiver], row_load[:, rank, row], read_cost)
                gain *= 1 + _PREFER_HOT * row_load[0, rank, row] / rank_time[0, rank]
                if gain > best_gain and not _is_on_rank(locations[expert, : num_copies[expert]], receiver):
                    best_gain = gain
                    sender = rank
                    sender_row = row
        if sender < 0:
            can_receive[receiver] = False
            continue

        source[receiver, num_received[receiver]] = sender * num_static + sender_row
        num_sent[sender] += 1
        expert = physical_to_logical[sender, sender_row]
        locations[expert, num_copies[expert], 0] = receiver
        locations[expert, num_copies[expert], 1] = num_static + num_received[receiver]
        num_copies[expert] += 1
        num_received[receiver] += 1
        can_receive[receiver] = num_received[receiver] < max_replicas
        copies = locations[expert, : num_copies[expert]]
        for sample in range(num_samples):
            _split_expert(copies, loads[sample, expert], row_load[sample], rank_time[sample], read_cost, order)

    _sweep(locations, num_copies, loads[0], row_load[0], rank_time[0], read_cost, order, _FINAL_SWEEPS, mean_time)
    move_along_chains(physical_to_logical, locations, num_copies, row_load[0], rank_time[0], read_cost)
    _hedge_busiest_ranks(locations, num_copies, row_load[0], rank_time[0], read_cost)
    return np.asarray(row_load[0])


@cached_njit(nogil=True)
def _locate(physical_to_logical: Int32Array, room_for_replicas: int) -> tuple[Int32Array, Int32Array]:
    """`locations` and `num_copies` of the static experts."""
    num_copies = np.bincount(physical_to_logical.ravel() + 1)[1:]
    locations = np.zeros((len(num_copies), num_copies.max() + room_for_replicas, 2), np.int32)
    num_copies[:] = 0
    for (rank, row), expert in np.ndenumerate(physical_to_logical):
        if expert >= 0:
            locations[expert, num_copies[expert], 0] = rank
            locations[expert, num_copies[expert], 1] = row
            num_copies[expert] += 1
    return locations, num_copies  # type: ignore[return-value]


@cached_njit(nogil=True, inline="always")
def _row_time(load: float, read_cost: float) -> float:
    """The expected time of a physical expert whose mean load is `load`.

    It reads its weights if any token comes. The chance of that is 1 - exp(-load), here by the series of exp.
    """
    if load >= read_cost:
        return load
    return max(load, read_cost - read_cost / (1 + load * (1 + load * (0.5 + load / 6))))


@cached_njit(nogil=True)
def _sweep(
    locations: Int32Array,
    num_copies: Int32Array,
    load: FloatArray,
    row_load: FloatArray,
    rank_time: FloatArray,
    read_cost: float,
    order: Int32Array,
    max_sweeps: int,
    mean_time: float,
) -> None:
    """Split anew the load of every expert that has several copies, until the ranks' times stop changing."""
    replicated_experts = np.flatnonzero(num_copies > 1)
    for _ in range(max_sweeps):
        before = rank_time.copy()
        for expert in replicated_experts:
            _split_expert(locations[expert, : num_copies[expert]], load[expert], row_load, rank_time, read_cost, order)
        if np.abs(rank_time - before).max() < _CONVERGED * mean_time:
            return


@cached_njit(nogil=True, inline="always")
def _split_expert(
    copies: Int32Array, load: float, row_load: FloatArray, rank_time: FloatArray, read_cost: float, order: Int32Array
) -> None:
    """Split one expert's load over its `copies` [n, 2] by water-filling. A copy gets no load, or at least a read's."""
    for index in range(len(copies)):
        rank = copies[index, 0]
        row = copies[index, 1]
        rank_time[rank] -= _row_time(row_load[rank, row], read_cost)
        row_load[rank, row] = 0

    # An insertion sort puts the copies in order of their ranks' times.
    for index in range(len(copies)):
        place = index
        while place > 0 and rank_time[copies[order[place - 1], 0]] > rank_time[copies[index, 0]]:
            order[place] = order[place - 1]
            place -= 1
        order[place] = index

    # Another copy is used if it would get more than half a read's worth. `total_time` is that of the used ranks.
    num_used = 1
    total_time = load + rank_time[copies[order[0], 0]]
    while num_used < len(copies) and load >= (num_used + 1) * read_cost:
        next_time = rank_time[copies[order[num_used], 0]]
        if (total_time + next_time) / (num_used + 1) - next_time <= read_cost / 2:
            break
        num_used += 1
        total_time += next_time

    # The busiest rank goes first, so that the least loaded one takes whatever is left.
    for index in range(num_used - 1, -1, -1):
        rank = copies[order[index], 0]
        row = copies[order[index], 1]
        row_load[rank, row] = max(total_time / (index + 1) - rank_time[rank], read_cost) if index > 0 else load
        load -= row_load[rank, row]
        total_time = total_time - row_load[rank, row] - rank_time[rank]
    for index in range(num_used):
        rank = copies[order[index], 0]
        row = copies[order[index], 1]
        rank_time[rank] += _row_time(row_load[rank, row], read_cost)


@cached_njit(nogil=True)
def _hedge_busiest_ranks(
    locations: Int32Array, num_copies: Int32Array, row_load: FloatArray, rank_time: FloatArray, read_cost: float
) -> None:
    """Halve a load with an underused copy, where a load above the forecast would make its rank the busiest.

    Such a split leaves a copy with less than a read's worth of load, so `_split_expert` never makes it.
    """
    for expert in np.flatnonzero(num_copies > 1):
        copies = locations[expert, : num_copies[expert]]
        for rank, row in copies:
            for other_rank, other_row in copies:
                load = row_load[rank, row]
                other_load = row_load[other_rank, other_row]
                half = (load + other_load) / 2
                time_saved = _row_time(load, read_cost) - _row_time(half, read_cost)
                time_added = _row_time(half, read_cost) - _row_time(other_load, read_cost)
                worst_case = rank_time[rank] + _row_time(load * _LOAD_MARGIN, read_cost) - _row_time(load, read_cost)
                could_be_busiest = rank_time.max() < worst_case + read_cost
                other_has_room = rank_time[other_rank] + time_added < min(worst_case, rank_time.max() + 1)
                if other_load < read_cost < load * _LOAD_MARGIN and could_be_busiest and other_has_room:
                    row_load[rank, row] = half
                    row_load[other_rank, other_row] = half
                    rank_time[rank] -= time_saved
                    rank_time[other_rank] += time_added


@cached_njit(nogil=True, inline="always")
def _gain(sender_time: FloatArray, receiver_time: FloatArray, load: FloatArray, read_cost: float) -> float:
    """Half the drop in squared times if the receiver could take all or part of `load`. The arrays are by sample."""
    gain = 0.0
    for sample in range(len(load)):
        gap = sender_time[sample] - receiver_time[sample]
        whole = max(load[sample], read_cost)
        part = min(max(gap / 2, read_cost), whole - read_cost) if whole >= 2 * read_cost else whole
        gain += max(whole * (gap - whole), part * (gap - part), 0.0)
    return gain


@cached_njit(nogil=True, inline="always")
def _is_on_rank(copies: Int32Array, rank: int) -> bool:
    return bool((copies[:, 0] == rank).any())
