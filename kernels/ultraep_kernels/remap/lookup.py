"""Remap a batch by a lookup table, and count its load, in one launch. A batch that is not planned needs nothing else.

The table gives each physical expert a share of its logical expert's load. A token-expert pair chooses among them by a
hash of its token's index and its expert, and by nothing else in the batch. So ranks that hold the same tokens need not
agree on their ids.

A table is one int32 vector, in three parts:

    [experts]   each logical expert's first entry. An expert's entries follow each other
    [physical]  each entry's limit. A pair takes the first entry whose limit is above its hash
    [physical]  each entry's physical expert, numbered as if there were one bank: rank * (static + slots) + row
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from ultraep_kernels.remap.pairs import is_real_token
from ultraep_kernels.support.backend import Backend, uses_triton
from ultraep_kernels.support.checks import check_rank, check_table
from ultraep_kernels.support.jit import cached_njit
from ultraep_kernels.support.launch import KernelLauncher
from ultraep_kernels.support.triton_import import tl, triton

NUM_WARPS = 4
TILE = 128  # A program takes this many pairs, one for each thread.

# The hash is a sum of multiples of these steps, modulo HASH_RANGE.
HASH_RANGE = 2**16
TOKEN_STEP = 40503  # This is the golden section of the range, which spreads any run of tokens evenly.
EXPERT_STEP = 27145
RANK_STEP = 47975  # In a distributed batch, this keeps the ranks' first tokens from all choosing alike.
TOKEN_MASK = 2**15 - 1  # The token's index is cut short, so that the sum fits in int32.

# A Triton kernel can read a global only if it is a constexpr.
_HASH_RANGE = tl.constexpr(HASH_RANGE)
_TOKEN_STEP = tl.constexpr(TOKEN_STEP)
_EXPERT_STEP = tl.constexpr(EXPERT_STEP)
_RANK_STEP = tl.constexpr(RANK_STEP)
_TOKEN_MASK = tl.constexpr(TOKEN_MASK)


def table_width(num_experts: int, num_physical: int) -> int:
    return num_experts + 2 * num_physical


@cached_njit(nogil=True)
def pack_tables(
    physical_to_logical: NDArray[np.int32], expected_load: NDArray[np.float64], num_experts: int
) -> NDArray[np.int32]:
    """A lookup table for each layer. Both arrays are [layers, ranks * (static + slots)].

    Every logical expert needs a physical expert with some expected load. One with none gets no entry.
    """
    num_layers, num_physical = physical_to_logical.shape
    tables = np.zeros((num_layers, num_experts + 2 * num_physical), np.int32)
    for layer, table in enumerate(tables):
        used = np.flatnonzero(expected_load[layer] > 0)
        total_load = np.zeros(num_experts)
        num_entries = np.zeros(num_experts, np.int64)
        for physical in used:
            expert = physical_to_logical[layer, physical]
            total_load[expert] += expected_load[layer, physical]
            num_entries[expert] += 1

        next_entry = np.cumsum(num_entries) - num_entries
        table[:num_experts] = next_entry
        load_so_far = np.zeros(num_experts)
        for physical in used:
            expert = physical_to_logical[layer, physical]
            load_so_far[expert] += expected_load[layer, physical]
            table[num_experts + next_entry[expert]] = round(load_so_far[expert] / total_load[expert] * HASH_RANGE)
            table[num_experts + num_physical + next_entry[expert]] = physical
            next_entry[expert] += 1
    return tables


def bind_lookup(
    tables: torch.Tensor,
    loads: torch.Tensor,
    *,
    num_experts: int,
    num_static: int,
    rank: int,
    bank: tuple[int, int] = (0, 1),
    backend: Backend | None = None,
) -> Callable[..., None]:
    """Returns `lookup(ids, is_padding, out, table_index, load_index, is_distributed, is_planned=0)`, which fills `out`.

    tables: int32 [any, width], from `pack_tables`, with any gap between the rows. A call uses `tables[table_index]`.
    loads: int32 [any, ranks, static + slots]. A call adds to `loads[load_index]`, so that its sum over the ranks is
        the batch's load. A distributed batch counts this rank's tokens, and any other batch this rank's experts.
    ids, is_padding, out, bank: as for `bind_reroute`.
    is_planned: an int32 scalar on the device. If it is 1, a plan remaps the batch, so nothing is written or counted.
    """
    num_loads, num_ranks, table_rows = loads.shape
    bank_index, num_banks = bank
    check_table("loads", loads, (num_loads, num_ranks, table_rows), tables.device)
    check_table("a table", tables[0], (table_width(num_experts, num_ranks * table_rows),), tables.device)
    check_rank(rank, num_ranks)
    if not 1 <= num_static <= table_rows or not 0 <= bank_index < num_banks:
        raise ValueError(
            f"need 1 to {table_rows} static experts, and a bank's index and count, got {num_static} and {bank}"
        )
    num_slots = table_rows - num_static
    bank_offset = bank_index * num_slots
    num_local_experts = num_static + num_banks * num_slots
    never = tables.new_zeros(())

    if not uses_triton(tables.device, backend):
        table_views = list(tables.numpy())
        load_views = list(loads.numpy())

        def lookup_arrays(
            ids: torch.Tensor,
            is_padding: torch.Tensor,
            out: torch.Tensor,
            table_index: int,
            load_index: int,
            is_distributed: bool,
            is_planned: torch.Tensor = never,
        ) -> None:
            if is_planned is never or not is_planned:
                lookup_on_cpu(
                    ids.numpy(),
                    is_padding.numpy(),
                    out.numpy(),
                    table_views[table_index],
                    load_views[load_index],
                    is_distributed,
                    rank,
                    num_static,
                    bank_offset,
                    num_local_experts,
                )

        return lookup_arrays

    launch = KernelLauncher(
        lookup_kernel,
        NUM_WARPS,
        tables=tables,
        table_stride=tables.stride(0),
        loads=loads,
        num_experts=num_experts,
        rank=rank,
        bank_offset=bank_offset,
        NUM_RANKS=num_ranks,
        NUM_STATIC=num_static,
        TABLE_ROWS=table_rows,
        NUM_LOCAL_EXPERTS=num_local_experts,
        TILE=TILE,
    )

    def lookup(
        ids: torch.Tensor,
        is_padding: torch.Tensor,
        out: torch.Tensor,
        table_index: int,
        load_index: int,
        is_distributed: bool,
        is_planned: torch.Tensor = never,
    ) -> None:
        num_tokens, top_k = ids.shape
        num_pairs = num_tokens * top_k
        num_programs = -(-num_pairs // TILE) if num_pairs > 0 else 1
        divisor = top_k if top_k > 0 else 1
        launch(
            (num_programs, 1, 1),
            None,
            ids,
            is_padding,
            out,
            is_planned,
            is_padding.numel(),
            num_pairs,
            divisor,
            table_index,
            load_index,
            int(is_distributed),
        )

    return lookup


@cached_njit(nogil=True)
def lookup_on_cpu(
    ids: NDArray[np.integer],
    is_padding: NDArray[np.bool_],
    out: NDArray[np.integer],
    table: NDArray[np.int32],
    load: NDArray[np.int32],
    is_distributed: bool,
    rank: int,
    num_static: int,
    bank_offset: int,
    num_local_experts: int,
) -> None:
    num_physical = load.size
    num_experts = len(table) - 2 * num_physical
    rank_hash = rank * RANK_STEP if is_distributed else 0
    for (token, choice), expert in np.ndenumerate(ids):
        if not 0 <= expert < num_experts:
            out[token, choice] = -1
            continue
        pair_hash = ((token & TOKEN_MASK) * TOKEN_STEP + expert * EXPERT_STEP + rank_hash) % HASH_RANGE
        entry = num_experts + table[expert]
        while pair_hash >= table[entry]:
            entry += 1
        holder, row = divmod(table[entry + num_physical], load.shape[1])
        row_offset = bank_offset if row >= num_static else 0
        out[token, choice] = holder * num_local_experts + row + row_offset
        if (is_distributed or holder == rank) and not (token < len(is_padding) and is_padding[token]):
            load[holder, row] += 1


@triton.jit(
    do_not_specialize=[
        "ids",
        "is_padding",
        "out",
        "is_planned",
        "mask_length",
        "num_pairs",
        "top_k",
        "table_index",
        "load_index",
        "is_distributed",
        "tables",
        "table_stride",
        "loads",
        "num_experts",
        "rank",
        "bank_offset",
    ]
)
def lookup_kernel(
    ids: tl.tensor,
    is_padding: tl.tensor,
    out: tl.tensor,
    is_planned: tl.tensor,
    mask_length: tl.tensor,
    num_pairs: tl.tensor,
    top_k: tl.tensor,
    table_index: tl.tensor,
    load_index: tl.tensor,
    is_distributed: tl.tensor,  # 1 or 0.
    tables: tl.tensor,
    table_stride: tl.tensor,
    loads: tl.tensor,
    num_experts: tl.tensor,
    rank: tl.tensor,
    bank_offset: tl.tensor,  # The slots of the earlier banks.
    NUM_RANKS: tl.constexpr,
    NUM_STATIC: tl.constexpr,
    TABLE_ROWS: tl.constexpr,  # A rank's static experts and one bank of slots.
    NUM_LOCAL_EXPERTS: tl.constexpr,  # A rank's static experts and all its banks.
    TILE: tl.constexpr,
) -> None:
    pairs = tl.program_id(0) * TILE + tl.arange(0, TILE)
    logical_id = tl.load(ids + pairs, mask=pairs < num_pairs, other=-1)
    # Only the writes depend on the flag, so that reading it does not delay a decode step's lookup.
    is_written = (pairs < num_pairs) & (tl.load(is_planned) == 0)
    token = pairs // top_k
    is_valid = (logical_id >= 0) & (logical_id < num_experts)
    expert = tl.where(is_valid, logical_id, 0).to(tl.int32)
    table = tables + table_index * table_stride
    chosen = look_up_pairs(table, token, expert, rank * is_distributed, num_experts, NUM_RANKS * TABLE_ROWS)

    holder = chosen // TABLE_ROWS
    row = chosen % TABLE_ROWS
    physical_id = holder * NUM_LOCAL_EXPERTS + row + tl.where(row >= NUM_STATIC, bank_offset, 0)
    tl.store(out + pairs, tl.where(is_valid, physical_id, -1), mask=is_written)
    is_ours_to_count = (is_distributed != 0) | (holder == rank)
    is_counted = is_written & is_valid & is_ours_to_count & is_real_token(is_padding, mask_length, token)
    tl.atomic_add(loads + load_index * NUM_RANKS * TABLE_ROWS + chosen, 1, mask=is_counted, sem="relaxed")


@triton.jit
def look_up_pairs(
    table: tl.tensor,
    token: tl.tensor,
    expert: tl.tensor,
    hashed_rank: tl.tensor,  # It is 0 unless the batch is distributed.
    num_experts: tl.tensor,
    NUM_PHYSICAL: tl.constexpr,
) -> tl.tensor:
    """Each pair's physical expert, as the table numbers it."""
    pair_hash = (token & _TOKEN_MASK) * _TOKEN_STEP + expert * _EXPERT_STEP + hashed_rank * _RANK_STEP
    pair_hash %= _HASH_RANGE
    entry = num_experts + tl.load(table + expert)
    # Each pair steps to its next entry until the entry's limit is above its hash.
    step = (pair_hash >= tl.load(table + entry)).to(tl.int32)
    while tl.max(step, 0) > 0:
        entry += step
        step = (pair_hash >= tl.load(table + entry)).to(tl.int32)
    return tl.load(table + entry + NUM_PHYSICAL)
