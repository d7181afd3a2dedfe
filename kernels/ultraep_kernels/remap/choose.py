"""Remap a batch so small that its time is weight reads, and count its load, in one launch that replaces the lookup's.

All of an active expert's pairs go to one of its copies, which `copy_search` chooses from the whole batch. Ranks whose
ids differ could thus drop or double an expert for other tokens. So all ranks must give either exactly the same ids, or
the sum of their marks, from `mark.py`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ultraep_kernels.remap.copy_search import ID_RANGE, RANK_RANGE, search, search_on_cpu
from ultraep_kernels.remap.lookup import NUM_WARPS, TILE, look_up_pairs, lookup_on_cpu, table_width
from ultraep_kernels.remap.mark import MARK_DTYPE
from ultraep_kernels.remap.pairs import is_real_token, read_homes
from ultraep_kernels.support.backend import Backend, uses_triton
from ultraep_kernels.support.checks import check_rank, check_table
from ultraep_kernels.support.jit import cached_njit
from ultraep_kernels.support.launch import KernelLauncher
from ultraep_kernels.support.triton_import import tl, triton

MAX_CHOSEN_PAIRS = 4096
_WARP_SIZE = 32
_MARK_TILE = tl.constexpr(512)  # A program reads this many of the batch's ids or marks at once.


class ChoiceInputs(NamedTuple):
    """What the host tells the kernel. All are int32, and may change in place between launches."""

    logical_to_home: torch.Tensor  # [layers, experts]
    redundant_to_home: torch.Tensor  # [layers, 2, redundant], each layer's as for `bind_split`.
    read_times: torch.Tensor  # [ranks]: the time of one read, from `READ_TIME` at full speed to 8 times that.
    tables: torch.Tensor  # [any, width], as for `bind_lookup`.
    is_worthwhile: torch.Tensor  # [any], with the same gaps as the tables. Where it is 0, a call only looks up.


def bind_choose(
    inputs: ChoiceInputs,
    loads: torch.Tensor,
    *,
    num_static: int,
    num_local_experts: int,
    rank: int,
    backend: Backend | None = None,
) -> Callable[..., None]:
    """Returns `choose(ids, is_padding, out, table_index, layer, is_distributed, marks)`, which fills `out`.

    loads: int32 [layers, ranks, static + slots]. A call adds to `loads[layer]`, as the lookup does.
    ids, is_padding, out: as for `bind_lookup`, with at most `MAX_CHOSEN_PAIRS` pairs. `out` must not overlap `ids`.
        Padding is no load, but it does make an expert active. The tables must use no slot.
    marks: the sum of all ranks' marks. If it is left out, `ids` say which experts are active. An expert that it lacks
        stays at home: in the warm-up before a capture, vLLM's custom all-reduce returns uninitialized memory.
    """
    num_layers, num_ranks, table_rows = loads.shape
    num_experts = inputs.logical_to_home.shape[1]
    num_global_static = num_ranks * num_static
    num_redundant = num_global_static - num_experts
    device = loads.device
    if num_redundant < 1 or num_static > table_rows or num_global_static > ID_RANGE or num_ranks > RANK_RANGE:
        raise ValueError(f"cannot choose among {num_ranks} x {num_static} static experts for {num_experts} experts")
    check_rank(rank, num_ranks)
    check_table("loads", loads, (num_layers, num_ranks, table_rows), device)
    check_table("logical_to_home", inputs.logical_to_home, (num_layers, num_experts), device)
    check_table("redundant_to_home", inputs.redundant_to_home, (num_layers, 2, num_redundant), device)
    check_table("read_times", inputs.read_times, (num_ranks,), device)
    check_table("a table", inputs.tables[0], (table_width(num_experts, num_ranks * table_rows),), device)
    if inputs.is_worthwhile.stride() != inputs.tables.stride()[:1]:
        raise ValueError("is_worthwhile must have an entry beside each table")
    no_marks = loads.new_zeros(0, dtype=MARK_DTYPE)

    if not uses_triton(device, backend):
        logical_to_home, redundant_to_home, read_times, tables, is_worthwhile = (tensor.numpy() for tensor in inputs)
        load_array = loads.numpy()

        def choose_arrays(
            ids: torch.Tensor,
            is_padding: torch.Tensor,
            out: torch.Tensor,
            table_index: int,
            layer: int,
            is_distributed: bool = False,
            marks: torch.Tensor = no_marks,
        ) -> None:
            _check_size(ids)
            batch = (ids.numpy(), is_padding.numpy(), out.numpy())
            counting = (load_array[layer], is_distributed, rank, num_static)
            if is_worthwhile[table_index]:
                layout = (logical_to_home[layer], redundant_to_home[layer])
                choose_on_cpu(*batch, marks.numpy(), *layout, read_times, *counting, num_local_experts)
            else:
                lookup_on_cpu(*batch, tables[table_index], *counting, 0, num_local_experts)

        return choose_arrays

    holders = loads.new_empty(MAX_CHOSEN_PAIRS // TILE, num_global_static)
    launch = KernelLauncher(
        choose_kernel,
        NUM_WARPS,
        **inputs._asdict(),
        table_stride=inputs.tables.stride(0),
        loads=loads,
        all_holders=holders,
        rank=rank,
        NUM_EXPERTS=num_experts,
        NUM_RANKS=num_ranks,
        NUM_STATIC=num_static,
        TABLE_ROWS=table_rows,
        NUM_LOCAL_EXPERTS=num_local_experts,
        TARGET_BLOCK=max(_WARP_SIZE, triton.next_power_of_2(2 * num_redundant)),
        RANK_BLOCK=triton.next_power_of_2(num_ranks),
        STATIC_BLOCK=triton.next_power_of_2(num_static),
        TILE=TILE,
    )

    def choose(
        ids: torch.Tensor,
        is_padding: torch.Tensor,
        out: torch.Tensor,
        table_index: int,
        layer: int,
        is_distributed: bool = False,
        marks: torch.Tensor = no_marks,
    ) -> None:
        _check_size(ids)
        num_tokens, top_k = ids.shape
        num_pairs = num_tokens * top_k
        grid = (max(-(-num_pairs // TILE), 1), 1, 1)
        sizes = (is_padding.numel(), marks.numel(), num_pairs, max(top_k, 1))
        launch(grid, None, ids, is_padding, marks, out, *sizes, table_index, layer, int(is_distributed))

    return choose


def _check_size(ids: torch.Tensor) -> None:
    if ids.numel() > MAX_CHOSEN_PAIRS:
        raise ValueError(f"copies are chosen for at most {MAX_CHOSEN_PAIRS} pairs, got {ids.numel()}: use the lookup")


@cached_njit(nogil=True)
def choose_on_cpu(
    ids: NDArray[np.integer],
    is_padding: NDArray[np.bool_],
    out: NDArray[np.integer],
    marks: NDArray[np.float32],
    logical_to_home: NDArray[np.int32],
    redundant_to_home: NDArray[np.int32],
    read_times: NDArray[np.int32],
    load: NDArray[np.int32],
    is_distributed: bool,
    rank: int,
    num_static: int,
    num_local_experts: int,
) -> None:
    holders = np.full(len(read_times) * num_static, -1, np.int32)
    active_experts = np.flatnonzero(marks) if len(marks) else ids.ravel().astype(np.int64)
    for expert in active_experts:
        if 0 <= expert < len(logical_to_home):
            holders[logical_to_home[expert]] = logical_to_home[expert]
    search_on_cpu(holders, redundant_to_home, read_times)
    for (token, choice), expert in np.ndenumerate(ids):
        if not 0 <= expert < len(logical_to_home):
            out[token, choice] = -1
            continue
        home = logical_to_home[expert]
        holding_rank, row = divmod(holders[home] if holders[home] >= 0 else home, num_static)
        out[token, choice] = holding_rank * num_local_experts + row
        if (is_distributed or holding_rank == rank) and not (token < len(is_padding) and is_padding[token]):
            load[holding_rank, row] += 1


@triton.jit(
    do_not_specialize=[
        "ids",
        "is_padding",
        "marks",
        "out",
        "mask_length",
        "num_marks",
        "num_pairs",
        "top_k",
        "table_index",
        "layer",
        "is_distributed",
        *ChoiceInputs._fields,
        "table_stride",
        "loads",
        "rank",
    ]
)
def choose_kernel(
    ids: tl.tensor,
    is_padding: tl.tensor,
    marks: tl.tensor,
    out: tl.tensor,
    mask_length: tl.tensor,
    num_marks: tl.tensor,
    num_pairs: tl.tensor,
    top_k: tl.tensor,
    table_index: tl.tensor,
    layer: tl.tensor,
    is_distributed: tl.tensor,  # 1 or 0.
    logical_to_home: tl.tensor,
    redundant_to_home: tl.tensor,
    read_times: tl.tensor,
    tables: tl.tensor,
    is_worthwhile: tl.tensor,
    table_stride: tl.tensor,
    loads: tl.tensor,
    all_holders: tl.tensor,
    rank: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    NUM_RANKS: tl.constexpr,
    NUM_STATIC: tl.constexpr,
    TABLE_ROWS: tl.constexpr,  # A rank's static experts and one bank of slots.
    NUM_LOCAL_EXPERTS: tl.constexpr,  # A rank's static experts and all its banks.
    TARGET_BLOCK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    STATIC_BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each program remaps one tile. It makes the whole batch's choice for itself, so that none waits for another."""
    pairs = tl.program_id(0) * TILE + tl.arange(0, TILE)
    token = pairs // top_k
    logical_id = tl.load(ids + pairs, mask=pairs < num_pairs, other=-1)
    is_valid = (logical_id >= 0) & (logical_id < NUM_EXPERTS)
    expert = tl.where(is_valid, logical_id, 0).to(tl.int32)

    if tl.load(is_worthwhile + table_index * table_stride) != 0:
        NUM_REDUNDANT: tl.constexpr = NUM_RANKS * NUM_STATIC - NUM_EXPERTS
        homes = logical_to_home + layer * NUM_EXPERTS
        holders = all_holders + tl.program_id(0) * NUM_RANKS * NUM_STATIC
        home = tl.load(homes + expert)
        start_at_homes(holders, ids, marks, homes, num_pairs, num_marks, NUM_EXPERTS, NUM_RANKS * NUM_STATIC)
        search(
            holders,
            redundant_to_home + layer * 2 * NUM_REDUNDANT,
            read_times,
            NUM_REDUNDANT,
            NUM_RANKS,
            NUM_STATIC,
            TARGET_BLOCK,
            RANK_BLOCK,
            STATIC_BLOCK,
        )
        tl.debug_barrier()
        holder = tl.load(holders + home, mask=is_valid, other=0)
        holder = tl.where(holder >= 0, holder, home)
        chosen = holder // NUM_STATIC * TABLE_ROWS + holder % NUM_STATIC
    else:
        table = tables + table_index * table_stride
        chosen = look_up_pairs(table, token, expert, rank * is_distributed, NUM_EXPERTS, NUM_RANKS * TABLE_ROWS)

    holding_rank = chosen // TABLE_ROWS
    physical_id = holding_rank * NUM_LOCAL_EXPERTS + chosen % TABLE_ROWS
    tl.store(out + pairs, tl.where(is_valid, physical_id, -1), mask=pairs < num_pairs)
    is_ours_to_count = (is_distributed != 0) | (holding_rank == rank)
    is_counted = is_valid & is_ours_to_count & is_real_token(is_padding, mask_length, token)
    tl.atomic_add(loads + layer * NUM_RANKS * TABLE_ROWS + chosen, 1, mask=is_counted, sem="relaxed")


@triton.jit
def start_at_homes(
    holders: tl.tensor,
    ids: tl.tensor,
    marks: tl.tensor,
    logical_to_home: tl.tensor,
    num_pairs: tl.tensor,
    num_marks: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    NUM_GLOBAL_STATIC: tl.constexpr,
) -> None:
    """Put each active expert at its home."""
    tile = tl.arange(0, _MARK_TILE)
    for start in range(0, NUM_GLOBAL_STATIC, _MARK_TILE):
        tl.store(holders + start + tile, -1, mask=start + tile < NUM_GLOBAL_STATIC)
    tl.debug_barrier()
    if num_marks > 0:
        for start in range(0, NUM_EXPERTS, _MARK_TILE):
            is_expert = start + tile < NUM_EXPERTS
            marked_home = tl.load(logical_to_home + start + tile, mask=is_expert, other=0)
            is_marked = tl.load(marks + start + tile, mask=is_expert, other=0.0) != 0
            tl.store(holders + marked_home, marked_home, mask=is_marked)
    else:
        for start in range(0, num_pairs, _MARK_TILE):
            home = read_homes(ids, logical_to_home, start + tile, num_pairs, NUM_EXPERTS)
            tl.store(holders + home, home, mask=home >= 0)
    tl.debug_barrier()
