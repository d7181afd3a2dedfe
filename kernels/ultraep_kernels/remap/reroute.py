"""Remap a batch to fit its plan: turn logical expert ids into physical ones, so that each replica gets its quota.

A logical expert's token-expert pairs are numbered in the order of `ids`, and are handed out in that order:

1. Its redundant experts come first, and each takes as many as `split` gave it. Its home takes the rest.
2. Each of those static experts numbers its own pairs anew. Its replicas come first, in the order of the plan, and each
   takes its quota. The static expert takes the rest.

In a distributed batch, step 2 differs. A rank that holds the static expert or a replica of it *keeps* as many of its
own pairs as its quota allows, so that they need not travel. All ranks' other pairs are numbered in rank order, and fill
what is left of the quotas.

An *entry* is a slot's index in the plan: rank * num_slots + slot.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from ultraep_kernels.remap.count import NUM_WARPS, TILE, CountBuffers
from ultraep_kernels.remap.pairs import is_real_token, read_homes
from ultraep_kernels.support.backend import Backend, uses_triton
from ultraep_kernels.support.checks import check_table
from ultraep_kernels.support.jit import cached_njit
from ultraep_kernels.support.launch import KernelLauncher
from ultraep_kernels.support.triton_import import tl, triton

COUNTS_AT_ONCE = 4096  # A program holds this many counts in registers while it adds up rows of them.
NOT_LOAD = tl.constexpr(-2)  # As a static id, this matches no slot, not even an empty one.


def bind_reroute(
    logical_to_home: torch.Tensor,
    buffers: CountBuffers,
    slot_source: torch.Tensor,
    slot_quota: torch.Tensor,
    bank: tuple[int, int] = (0, 1),
    backend: Backend | None = None,
    redundant_to_home: torch.Tensor | None = None,
) -> Callable[..., None]:
    """Returns `reroute(ids, is_padding, out, is_distributed, is_planned=1)`, which writes physical ids to `out`.

    ids, is_padding, logical_to_home: as given to `count`, which filled `buffers`.
    is_planned: as given to `count`. If it is 0, nothing is written.
    slot_source, slot_quota: int32 [ranks, slots], the static id that each slot copies (or -1) and the load it takes.
        They are the plan for these ids or, in a distributed batch, for the load in `buffers.summed`.
    out: has the shape and dtype of `ids`, and may be `ids`. An invalid id gives -1. Padding goes to the homes.
    bank: the index of the bank of slots that the plan is for, and the number of banks.
    redundant_to_home: as given to `split`, if that ran.
    """
    buffers.check_homes(logical_to_home)
    device = logical_to_home.device
    num_ranks = buffers.num_ranks
    num_slots = slot_source.shape[-1]
    num_redundant = len(buffers.redundant_load)
    if redundant_to_home is None:
        redundant_to_home = logical_to_home.new_zeros(2, 0)
    check_table("redundant_to_home", redundant_to_home, (2, num_redundant), device)
    check_table("slot_source", slot_source, (num_ranks, num_slots), device)
    check_table("slot_quota", slot_quota, (num_ranks, num_slots), device)
    bank_index, num_banks = bank
    if not 0 <= bank_index < num_banks:
        raise ValueError(f"bank must be an index and a count above it, got {bank}")
    num_static = buffers.num_global_static // num_ranks
    first_slot = num_static + bank_index * num_slots
    num_local_experts = num_static + num_banks * num_slots
    always = logical_to_home.new_ones(())

    if not uses_triton(device, backend):
        homes = logical_to_home.numpy()
        redundant = redundant_to_home.numpy()
        redundant_load = buffers.redundant_load.numpy()
        summed = buffers.summed.numpy()
        sources = slot_source.numpy()
        quotas = slot_quota.numpy()

        def reroute_arrays(
            ids: torch.Tensor,
            is_padding: torch.Tensor,
            out: torch.Tensor,
            is_distributed: bool,
            is_planned: torch.Tensor = always,
        ) -> None:
            if is_planned is always or is_planned:
                reroute_on_cpu(
                    ids.numpy(),
                    is_padding.numpy(),
                    out.numpy(),
                    is_distributed,
                    homes,
                    redundant,
                    redundant_load,
                    summed,
                    sources,
                    quotas,
                    buffers.rank,
                    first_slot,
                    num_local_experts,
                )

        return reroute_arrays

    launch = KernelLauncher(
        reroute_kernel,
        NUM_WARPS,
        logical_to_home=logical_to_home,
        redundant_to_home=redundant_to_home,
        redundant_load=buffers.redundant_load,
        program_load=buffers.program_load,
        summed=buffers.summed,
        slot_source=slot_source,
        slot_quota=slot_quota,
        num_experts=len(logical_to_home),
        rank=buffers.rank,
        first_slot=first_slot,
        NUM_REDUNDANT=num_redundant,
        NUM_RANKS=num_ranks,
        NUM_STATIC=num_static,
        NUM_SLOTS=num_slots,
        NUM_LOCAL_EXPERTS=num_local_experts,
        NUM_BINS=buffers.num_bins,
        ROWS_AT_ONCE=COUNTS_AT_ONCE // buffers.num_bins,
        TILE=TILE,
    )

    def reroute(
        ids: torch.Tensor,
        is_padding: torch.Tensor,
        out: torch.Tensor,
        is_distributed: bool,
        is_planned: torch.Tensor = always,
    ) -> None:
        num_tokens, top_k = ids.shape
        num_pairs = num_tokens * top_k
        grid, pairs_per_program = buffers.divide_pairs(num_pairs)
        divisor = top_k if top_k > 0 else 1
        mask_length = is_padding.numel()
        launch(
            grid,
            None,
            ids,
            is_padding,
            out,
            is_planned,
            mask_length,
            num_pairs,
            divisor,
            pairs_per_program,
            int(is_distributed),
        )

    return reroute


@cached_njit(nogil=True)
def reroute_on_cpu(
    ids: NDArray[np.integer],
    is_padding: NDArray[np.bool_],
    out: NDArray[np.integer],
    is_distributed: bool,
    logical_to_home: NDArray[np.int32],
    redundant_to_home: NDArray[np.int32],
    redundant_load: NDArray[np.int32],
    summed: NDArray[np.int32],
    slot_source: NDArray[np.int32],
    slot_quota: NDArray[np.int32],
    rank: int,
    first_slot: int,
    num_local_experts: int,
) -> None:
    num_ranks, num_slots = slot_source.shape
    num_entries = num_ranks * num_slots
    num_global_static = summed.shape[1]
    num_static = num_global_static // num_ranks
    num_redundant = len(redundant_load)
    static_ids = np.arange(num_global_static)
    static_to_physical = static_ids // num_static * num_local_experts + static_ids % num_static
    # Only in a distributed batch does a rank keep pairs. With counts of zero, none does.
    counts = summed.copy() if is_distributed else np.zeros_like(summed)
    static_quota = counts[0]
    load_by_rank = counts[1:]

    # These three are indexed by static id.
    num_to_keep = np.zeros(num_global_static, np.int64)
    keeper_id = static_to_physical.copy()  # The physical expert that takes the kept pairs.
    next_number = load_by_rank[:rank].sum(0)  # The number of this rank's next pair that is not kept.
    # Each static expert's replicas form a linked list of entries, in the order of the plan.
    first_entry = np.full(num_global_static, -1)
    next_entry = np.full(num_entries, -1)
    open_quota = np.zeros(num_entries, np.int64)  # What is left of a quota after the kept pairs.
    for entry in range(num_entries - 1, -1, -1):
        holder, slot = divmod(entry, num_slots)
        static_id = slot_source[holder, slot]
        quota = slot_quota[holder, slot]
        if static_id >= 0:
            num_kept = min(load_by_rank[holder, static_id], quota)
            next_entry[entry] = first_entry[static_id]
            first_entry[static_id] = entry
            open_quota[entry] = quota - num_kept
            if is_distributed:
                static_quota[static_id] -= quota
            if holder < rank:
                next_number[static_id] -= num_kept
            elif holder == rank:
                num_to_keep[static_id] = num_kept
                keeper_id[static_id] = rank * num_local_experts + first_slot + slot
    for static_id in range(num_global_static):
        holder = static_id // num_static
        num_kept = min(load_by_rank[holder, static_id], static_quota[static_id])
        if holder < rank:
            next_number[static_id] -= num_kept
        elif holder == rank:
            num_to_keep[static_id] += num_kept

    # For each home, this is the column of `redundant_to_home` that takes its next pair.
    next_column = np.full(num_global_static, num_redundant)
    redundant_room = redundant_load.copy()
    for column in np.flatnonzero(redundant_to_home[0] >= 0)[::-1]:
        next_column[redundant_to_home[1, column]] = column

    for (token, choice), expert in np.ndenumerate(ids):
        if not 0 <= expert < len(logical_to_home):
            out[token, choice] = -1
            continue
        static_id = logical_to_home[expert]
        out[token, choice] = static_to_physical[static_id]
        if token < len(is_padding) and is_padding[token]:
            continue

        # 1. Choose the static expert. A redundant expert is nobody's home, so choosing one ends the loop.
        while next_column[static_id] < num_redundant and redundant_to_home[1, next_column[static_id]] == static_id:
            column = next_column[static_id]
            if redundant_room[column] > 0:
                redundant_room[column] -= 1
                static_id = redundant_to_home[0, column]
                out[token, choice] = static_to_physical[static_id]
            else:
                next_column[static_id] += 1

        # 2. Keep the pair on this rank, or give it to the first replica that is not full.
        if num_to_keep[static_id] > 0:
            num_to_keep[static_id] -= 1
            out[token, choice] = keeper_id[static_id]
            continue
        entry = first_entry[static_id]
        while entry >= 0 and next_number[static_id] >= open_quota[entry]:
            next_number[static_id] -= open_quota[entry]
            entry = next_entry[entry]
            first_entry[static_id] = entry
        next_number[static_id] += 1
        if entry >= 0:
            out[token, choice] = entry // num_slots * num_local_experts + first_slot + entry % num_slots


@triton.jit(
    do_not_specialize=[
        "ids",
        "is_padding",
        "out",
        "is_planned",
        "mask_length",
        "num_pairs",
        "top_k",
        "pairs_per_program",
        "is_distributed",
        "logical_to_home",
        "redundant_to_home",
        "redundant_load",
        "summed",
        "slot_source",
        "slot_quota",
        "num_experts",
        "rank",
        "first_slot",
    ]
)
def reroute_kernel(
    ids: tl.tensor,
    is_padding: tl.tensor,
    out: tl.tensor,
    is_planned: tl.tensor,
    mask_length: tl.tensor,
    num_pairs: tl.tensor,
    top_k: tl.tensor,
    pairs_per_program: tl.tensor,
    is_distributed: tl.tensor,  # 1 or 0.
    logical_to_home: tl.tensor,
    redundant_to_home: tl.tensor,
    redundant_load: tl.tensor,
    program_load: tl.tensor,
    summed: tl.tensor,
    slot_source: tl.tensor,
    slot_quota: tl.tensor,
    num_experts: tl.tensor,
    rank: tl.tensor,
    first_slot: tl.tensor,
    NUM_REDUNDANT: tl.constexpr,
    NUM_RANKS: tl.constexpr,
    NUM_STATIC: tl.constexpr,
    NUM_SLOTS: tl.constexpr,
    NUM_LOCAL_EXPERTS: tl.constexpr,
    NUM_BINS: tl.constexpr,
    ROWS_AT_ONCE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each program takes the same pairs as in `count_kernel`, whose counts tell it where its numbering starts."""
    NUM_GLOBAL_STATIC: tl.constexpr = NUM_RANKS * NUM_STATIC
    if tl.load(is_planned) == 0:
        return
    program = tl.program_id(0)
    lanes = tl.arange(0, TILE)
    load_by_rank = summed + NUM_GLOBAL_STATIC
    load_so_far = sum_rows(program_load, program, NUM_BINS, NUM_BINS, ROWS_AT_ONCE)
    earlier_ranks_load = sum_rows(load_by_rank, rank * is_distributed, NUM_GLOBAL_STATIC, NUM_BINS, ROWS_AT_ONCE)

    for start in range(program * pairs_per_program, (program + 1) * pairs_per_program, TILE):
        home = read_homes(ids, logical_to_home, start + lanes, num_pairs, num_experts)
        is_valid = home >= 0
        is_load = is_valid & is_real_token(is_padding, mask_length, (start + lanes) // top_k)
        # `match_id` is for comparisons. `static_id` is always in range, so it is safe as an index.
        match_id = tl.where(is_load, home, NOT_LOAD)
        static_id = tl.maximum(home, 0)
        is_same_and_earlier = (match_id[:, None] == match_id[None, :]) & (lanes[:, None] < lanes[None, :])
        number = tl.gather(load_so_far, static_id, 0) + tl.sum(is_same_and_earlier.to(tl.int32), 0)
        load_so_far += tl.histogram(static_id, NUM_BINS, mask=is_load)

        # 1. Choose the static expert.
        if NUM_REDUNDANT > 0:
            for column in tl.range(NUM_REDUNDANT, loop_unroll_factor=4):
                matches = match_id == tl.load(redundant_to_home + NUM_REDUNDANT + column)
                part = tl.load(redundant_load + column)
                match_id = tl.where(matches & (number < part), tl.load(redundant_to_home + column), match_id)
                number -= tl.where(matches & (number >= part), part, 0)
            static_id = tl.where(is_load, match_id, static_id)
        physical_id = tl.where(is_valid, static_id // NUM_STATIC * NUM_LOCAL_EXPERTS + static_id % NUM_STATIC, -1)

        # 2. Choose the replica, if any. A pair's number is negative once it has its place.
        chosen_entry = tl.full([TILE], -1, tl.int32)
        if is_distributed != 0:
            static_quota = tl.load(summed + static_id)
            first_number = tl.gather(earlier_ranks_load, static_id, 0)  # That of this rank's first pair not kept.
            num_to_keep = tl.zeros_like(static_id)
            keeper_entry = chosen_entry
            for entry in tl.range(NUM_RANKS * NUM_SLOTS, loop_unroll_factor=4):
                holder = entry // NUM_SLOTS
                matches = match_id == tl.load(slot_source + entry)
                quota = tl.where(matches, tl.load(slot_quota + entry), 0)
                holder_load = tl.load(load_by_rank + holder * NUM_GLOBAL_STATIC + static_id, mask=matches, other=0)
                num_kept = tl.minimum(holder_load, quota)
                static_quota -= quota
                first_number -= tl.where(holder < rank, num_kept, 0)
                num_to_keep += tl.where(holder == rank, num_kept, 0)
                keeper_entry = tl.where(matches & (holder == rank), entry, keeper_entry)
            static_rank = static_id // NUM_STATIC
            num_kept = tl.minimum(tl.load(load_by_rank + static_rank * NUM_GLOBAL_STATIC + static_id), static_quota)
            first_number -= tl.where(static_rank < rank, num_kept, 0)
            num_to_keep += tl.where(static_rank == rank, num_kept, 0)
            chosen_entry = tl.where(number < num_to_keep, keeper_entry, chosen_entry)
            number = tl.where(number < num_to_keep, -1, number - num_to_keep + first_number)

            for entry in tl.range(NUM_RANKS * NUM_SLOTS, loop_unroll_factor=4):
                matches = (match_id == tl.load(slot_source + entry)) & (number >= 0)
                holder = entry // NUM_SLOTS
                holder_load = tl.load(load_by_rank + holder * NUM_GLOBAL_STATIC + static_id, mask=matches, other=0)
                open_quota = tl.maximum(tl.load(slot_quota + entry) - holder_load, 0)
                number -= tl.where(matches, open_quota, 0)
                chosen_entry = tl.where(matches & (number < 0), entry, chosen_entry)
        else:
            for entry in tl.range(NUM_RANKS * NUM_SLOTS, loop_unroll_factor=16):
                matches = (match_id == tl.load(slot_source + entry)) & (number >= 0)
                number -= tl.where(matches, tl.load(slot_quota + entry), 0)
                chosen_entry = tl.where(matches & (number < 0), entry, chosen_entry)
        replica_id = chosen_entry // NUM_SLOTS * NUM_LOCAL_EXPERTS + first_slot + chosen_entry % NUM_SLOTS
        physical_id = tl.where(chosen_entry >= 0, replica_id, physical_id)
        tl.store(out + start + lanes, physical_id, mask=start + lanes < num_pairs)


@triton.jit
def sum_rows(
    table: tl.tensor, num_rows: tl.tensor, WIDTH: tl.constexpr, NUM_BINS: tl.constexpr, ROWS_AT_ONCE: tl.constexpr
) -> tl.tensor:
    """The sum of a table's first rows, padded with zeros to NUM_BINS."""
    columns = tl.arange(0, NUM_BINS)[None, :]
    sums = tl.zeros([ROWS_AT_ONCE, NUM_BINS], tl.int32)
    for first_row in range(0, num_rows, ROWS_AT_ONCE):
        rows = first_row + tl.arange(0, ROWS_AT_ONCE)[:, None]
        sums += tl.load(table + rows * WIDTH + columns, mask=(rows < num_rows) & (columns < WIDTH), other=0)
    return tl.sum(sums, 0)
