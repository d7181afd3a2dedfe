"""Split each logical expert's load between its home and its redundant experts, before the planner chooses replicas.

`count` puts all of an expert's load at its home. In sweep 0, each redundant expert takes the share that the forecast
gave it. In each later sweep, each redundant expert in turn shares load anew with a *partner*: its home or, in odd
sweeps, the same logical expert's previous redundant expert.

The two try to make their ranks' *pressure* equal. That is the rank's time after the prefetched replicas have taken
their expected part, plus a multiple of its whole domain's time. The domain weighs more, because replicas can mend a
difference within a domain, but not one between domains.

From here on, each static expert counts as an expert of its own.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from ultraep_kernels.remap.count import CountBuffers
from ultraep_kernels.support.backend import Backend, uses_triton
from ultraep_kernels.support.checks import check_table
from ultraep_kernels.support.device_functions import expert_time
from ultraep_kernels.support.jit import cached_njit
from ultraep_kernels.support.launch import KernelLauncher
from ultraep_kernels.support.triton_import import tl, triton

NUM_SWEEPS = 4  # After sweep 0.
DOMAIN_WEIGHT = 2  # The multiple of a domain's time in its ranks' pressure.
HINT_BITS = 16  # A hint is a fraction, in units of 2**-HINT_BITS.
WARP_SIZE = 32

# A Triton kernel can read a global only if it is a constexpr.
_NUM_SWEEPS = tl.constexpr(NUM_SWEEPS)
_DOMAIN_WEIGHT = tl.constexpr(DOMAIN_WEIGHT)
_HINT_BITS = tl.constexpr(HINT_BITS)
_RANKS_AT_ONCE = tl.constexpr(4)  # The kernel holds this many ranks' counts in registers.


def bind_split(
    redundant_to_home: torch.Tensor,
    hints: torch.Tensor,
    buffers: CountBuffers,
    read_cost: int,
    domain_size: int,
    backend: Backend | None = None,
) -> Callable[[int, bool], None]:
    """Returns `split(hint_index, is_distributed)`, which rewrites the counts and fills `buffers.redundant_load`.

    The counts are `buffers.summed` in a distributed batch, and otherwise `buffers.counts[0]`.
    The kernel's sums are int32, so past 2**27 token-expert pairs it splits less evenly than the CPU. No pair is lost.

    redundant_to_home: int32 [2, redundant], the static ids of the redundant experts, and under them those of their
        homes. The columns of one logical expert follow each other, and -1 pads the end.
    hints: int32 [any, redundant + ranks]. A call uses `hints[hint_index]`, which holds each redundant expert's share
        of its logical expert, and then the part of the whole load that replicas should add to each rank, net.
    """
    num_redundant = buffers.redundant_load.numel()
    device = buffers.counts.device
    check_table("redundant_to_home", redundant_to_home, (2, num_redundant), device)
    check_table("hints", hints, (len(hints), num_redundant + buffers.num_ranks), device)

    if not uses_triton(device, backend):
        own_counts = buffers.counts[:1].numpy()
        summed_counts = buffers.summed.numpy()
        hint_array = hints.numpy()
        redundant = redundant_to_home.numpy()
        redundant_load = buffers.redundant_load.numpy()

        def split_arrays(hint_index: int, is_distributed: bool) -> None:
            counts = summed_counts if is_distributed else own_counts
            hint = hint_array[hint_index]
            split_on_cpu(counts, hint, redundant, redundant_load, buffers.rank, read_cost, domain_size)

        return split_arrays

    launch = KernelLauncher(
        split_kernel,
        num_warps=1,
        redundant_to_home=redundant_to_home,
        hints=hints,
        redundant_load=buffers.redundant_load,
        rank=buffers.rank,
        read_cost=read_cost,
        NUM_REDUNDANT=num_redundant,
        NUM_RANKS=buffers.num_ranks,
        NUM_STATIC=buffers.num_global_static // buffers.num_ranks,
        DOMAIN_SIZE=domain_size,
        REDUNDANT_BLOCK=max(WARP_SIZE, triton.next_power_of_2(num_redundant)),
        RANK_BLOCK=max(WARP_SIZE, triton.next_power_of_2(buffers.num_ranks)),
    )

    def split(hint_index: int, is_distributed: bool) -> None:
        counts = buffers.summed if is_distributed else buffers.counts
        launch((1, 1, 1), None, counts, hint_index, int(is_distributed))

    return split


@cached_njit(nogil=True)
def split_on_cpu(
    counts: NDArray[np.int32],
    hint: NDArray[np.int32],
    redundant_to_home: NDArray[np.int32],
    redundant_load: NDArray[np.int32],
    rank: int,
    read_cost: int,
    domain_size: int,
) -> None:
    """Row 0 of `counts` is the load by static id. In a distributed batch, each rank's part of that load follows."""
    load = counts[0]
    unsplit_load = load.astype(np.int64)
    num_redundant = len(redundant_load)
    num_ranks = len(hint) - num_redundant
    num_static = len(load) // num_ranks
    used_columns = np.flatnonzero(redundant_to_home[0] >= 0)
    static_time = np.where(unsplit_load > 0, np.maximum(unsplit_load, read_cost), 0)
    rank_time = static_time.reshape(num_ranks, num_static).sum(1)
    domain_pressure = rank_time.reshape(-1, domain_size).sum(1) * DOMAIN_WEIGHT
    rank_time += (unsplit_load.sum() * hint[num_redundant:]) >> HINT_BITS

    for sweep in range(1 + NUM_SWEEPS):
        for column in used_columns:
            redundant = redundant_to_home[0, column]
            home = redundant_to_home[1, column]
            partner = home
            if sweep % 2 == 1 and column > 0 and redundant_to_home[1, column - 1] == home:
                partner = redundant_to_home[0, column - 1]
            own_rank = redundant // num_static
            partner_rank = partner // num_static
            own_domain = own_rank // domain_size
            partner_domain = partner_rank // domain_size
            shared_load = load[redundant] + load[partner]
            own_time = _expert_time(load[redundant], read_cost)
            partner_time = _expert_time(load[partner], read_cost)

            if sweep == 0:
                ideal_part = (unsplit_load[home] * hint[column]) >> HINT_BITS
            else:
                own_pressure = rank_time[own_rank] + domain_pressure[own_domain]
                partner_pressure = rank_time[partner_rank] + domain_pressure[partner_domain]
                gap = partner_pressure - own_pressure
                # Moving one unit of load changes each side's pressure by this much.
                weight = 1 if own_domain == partner_domain else 1 + DOMAIN_WEIGHT
                ideal_part = max(gap + weight * (shared_load + own_time - partner_time), 0) // (2 * weight)
            part = min(ideal_part, shared_load)
            # A static expert with any load takes a read, so each of the two gets no load or at least that much.
            if shared_load < 2 * read_cost or 2 * min(part, shared_load - part) <= read_cost:
                part = shared_load if 2 * part > shared_load else 0
            else:
                part = min(max(part, read_cost), shared_load - read_cost)

            load[redundant] = part
            load[partner] = shared_load - part
            own_change = _expert_time(part, read_cost) - own_time
            partner_change = _expert_time(shared_load - part, read_cost) - partner_time
            rank_time[own_rank] += own_change
            rank_time[partner_rank] += partner_change
            domain_pressure[own_domain] += own_change * DOMAIN_WEIGHT
            domain_pressure[partner_domain] += partner_change * DOMAIN_WEIGHT

    # The redundant experts take a logical expert's pairs in rank order, and the home takes the rest.
    for column in used_columns:
        redundant = redundant_to_home[0, column]
        home = redundant_to_home[1, column]
        still_wanted = load[redundant]
        for rank_counts in counts[1:]:
            rank_counts[redundant] = min(rank_counts[home], still_wanted)
            rank_counts[home] -= rank_counts[redundant]
            still_wanted -= rank_counts[redundant]
        redundant_load[column] = counts[1 + rank, redundant] if len(counts) > 1 else load[redundant]


@cached_njit(nogil=True)
def _expert_time(load: int, read_cost: int) -> int:
    return max(load, read_cost) if load > 0 else 0


@triton.jit(
    do_not_specialize=[
        "counts",
        "hint_index",
        "is_distributed",
        "redundant_to_home",
        "hints",
        "redundant_load",
        "rank",
        "read_cost",
    ]
)
def split_kernel(
    counts: tl.tensor,
    hint_index: tl.tensor,
    is_distributed: tl.tensor,
    redundant_to_home: tl.tensor,
    hints: tl.tensor,
    redundant_load: tl.tensor,
    rank: tl.tensor,
    read_cost: tl.tensor,
    NUM_REDUNDANT: tl.constexpr,
    NUM_RANKS: tl.constexpr,
    NUM_STATIC: tl.constexpr,
    DOMAIN_SIZE: tl.constexpr,
    REDUNDANT_BLOCK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
) -> None:
    """One warp, which keeps its vectors over the ranks and over the redundant experts in registers."""
    ranks = tl.arange(0, RANK_BLOCK)
    columns = tl.arange(0, REDUNDANT_BLOCK)
    hint = hints + hint_index * (NUM_REDUNDANT + NUM_RANKS)
    rank_time = tl.zeros_like(ranks)
    rank_load = tl.zeros_like(ranks)
    for row in tl.range(NUM_STATIC, loop_unroll_factor=8):
        load = tl.load(counts + ranks * NUM_STATIC + row, mask=ranks < NUM_RANKS, other=0)
        rank_time += expert_time(load, read_cost)
        rank_load += load
    total_load = tl.sum(rank_load, 0)
    rank_hint = tl.load(hint + NUM_REDUNDANT + ranks, mask=ranks < NUM_RANKS, other=0)
    pressure = rank_time + hinted_part(total_load, rank_hint)
    for domain in range(NUM_RANKS // DOMAIN_SIZE):
        in_domain = ranks // DOMAIN_SIZE == domain
        domain_time = tl.sum(tl.where(in_domain, rank_time, 0), 0)
        pressure += tl.where(in_domain, domain_time * _DOMAIN_WEIGHT, 0)

    # These vectors have an entry for each redundant expert.
    redundant_ids = tl.load(redundant_to_home + columns, mask=columns < NUM_REDUNDANT, other=-1)
    is_used = redundant_ids >= 0
    home_ids = tl.load(redundant_to_home + NUM_REDUNDANT + columns, mask=is_used, other=-1)
    unsplit_load = tl.load(counts + home_ids, mask=is_used, other=0)
    split_load = tl.zeros_like(unsplit_load)
    home_load = unsplit_load
    num_used = tl.sum(is_used.to(tl.int32), 0)
    for sweep in range(1 + _NUM_SWEEPS):
        for column in range(num_used):
            redundant = tl.load(redundant_to_home + column)
            home = tl.load(redundant_to_home + NUM_REDUNDANT + column)
            previous = tl.maximum(column - 1, 0)
            may_pair_up = (sweep % 2 == 1) & (column > 0)
            partner_is_previous = may_pair_up & (tl.load(redundant_to_home + NUM_REDUNDANT + previous) == home)
            own_rank = redundant // NUM_STATIC
            partner_rank = tl.where(partner_is_previous, tl.load(redundant_to_home + previous), home) // NUM_STATIC
            # A sum over a vector with one entry left in it reads that entry.
            own_load = tl.sum(tl.where(columns == column, split_load, 0), 0)
            previous_entry = tl.where(columns == previous, split_load, 0)
            home_entry = tl.where(columns == column, home_load, 0)
            partner_load = tl.sum(tl.where(partner_is_previous, previous_entry, home_entry), 0)
            gap = tl.sum(tl.where(ranks == partner_rank, pressure, 0) - tl.where(ranks == own_rank, pressure, 0), 0)
            shared_load = own_load + partner_load
            # Moving one unit of load changes each side's pressure by this much.
            weight = tl.where(own_rank // DOMAIN_SIZE == partner_rank // DOMAIN_SIZE, 1, 1 + _DOMAIN_WEIGHT)
            own_time = expert_time(own_load, read_cost)
            partner_time = expert_time(partner_load, read_cost)
            even_part = tl.maximum(gap + weight * (shared_load + own_time - partner_time), 0) // (2 * weight)
            forecast_part = hinted_part(tl.load(counts + home), tl.load(hint + column))
            part = tl.minimum(tl.where(sweep > 0, even_part, forecast_part), shared_load)

            # A static expert with any load takes a read, so each of the two gets no load or at least that much.
            one_takes_all = (shared_load < 2 * read_cost) | (2 * tl.minimum(part, shared_load - part) <= read_cost)
            clamped_part = tl.minimum(tl.maximum(part, read_cost), shared_load - read_cost)
            part = tl.where(one_takes_all, tl.where(2 * part > shared_load, shared_load, 0), clamped_part)

            partner_part = shared_load - part
            split_load = tl.where(partner_is_previous & (columns == previous), partner_part, split_load)
            split_load = tl.where(columns == column, part, split_load)
            home_load = tl.where((home_ids == home) & ~partner_is_previous, partner_part, home_load)
            own_change = expert_time(part, read_cost) - own_time
            pressure += own_change * pressure_per_unit(ranks, own_rank, DOMAIN_SIZE)
            partner_change = expert_time(partner_part, read_cost) - partner_time
            pressure += partner_change * pressure_per_unit(ranks, partner_rank, DOMAIN_SIZE)
    # Every thread must have read the counts before any thread overwrites them.
    tl.debug_barrier()
    tl.store(counts + redundant_ids, split_load, mask=is_used)
    tl.store(counts + home_ids, home_load, mask=is_used)

    load_from_this_rank = split_load
    if is_distributed != 0:
        # A logical expert's pairs are numbered in rank order. Each redundant expert takes a range of those numbers,
        # and the home takes the last range. A rank's part of either is the overlap with the rank's own range.
        has_previous = is_used & (columns > 0)
        previous_home = tl.load(redundant_to_home + NUM_REDUNDANT + columns - 1, mask=has_previous)
        has_same_home = has_previous & (home_ids == previous_home)
        load_before = tl.cumsum(split_load, 0) - split_load
        range_start = load_before - tl.associative_scan(tl.where(has_same_home, 0, load_before), 0, larger)
        load_from_this_rank = tl.zeros_like(split_load)
        earlier_ranks_load = tl.zeros_like(split_load)
        for first_rank in range(0, NUM_RANKS, _RANKS_AT_ONCE):
            rank_block = first_rank + tl.arange(0, _RANKS_AT_ONCE)[:, None]
            rank_counts = counts + (1 + rank_block) * NUM_RANKS * NUM_STATIC
            mask = (rank_block < NUM_RANKS) & is_used[None, :]
            rank_pairs = tl.load(rank_counts + home_ids[None, :], mask=mask, other=0)
            rank_end = earlier_ranks_load[None, :] + tl.cumsum(rank_pairs, 0)
            overlap_end = tl.minimum(rank_end, (range_start + split_load)[None, :])
            rank_start = rank_end - rank_pairs
            to_redundant = tl.maximum(overlap_end - tl.maximum(rank_start, range_start[None, :]), 0)
            to_home = tl.maximum(rank_end - tl.maximum(rank_start, (unsplit_load - home_load)[None, :]), 0)
            tl.debug_barrier()
            tl.store(rank_counts + redundant_ids[None, :], to_redundant, mask=mask)
            tl.store(rank_counts + home_ids[None, :], to_home, mask=mask)
            load_from_this_rank += tl.sum(tl.where(rank_block == rank, to_redundant, 0), 0)
            earlier_ranks_load += tl.sum(rank_pairs, 0)
    tl.store(redundant_load + columns, load_from_this_rank, mask=is_used)


@triton.jit
def hinted_part(load: tl.tensor, hint: tl.tensor) -> tl.tensor:
    return ((load.to(tl.int64) * hint) >> _HINT_BITS).to(tl.int32)


@triton.jit
def pressure_per_unit(ranks: tl.tensor, rank: tl.tensor, DOMAIN_SIZE: tl.constexpr) -> tl.tensor:
    """What one more unit of time on `rank` adds to each rank's pressure."""
    return (ranks == rank).to(tl.int32) + tl.where(ranks // DOMAIN_SIZE == rank // DOMAIN_SIZE, _DOMAIN_WEIGHT, 0)


@triton.jit
def larger(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right)
