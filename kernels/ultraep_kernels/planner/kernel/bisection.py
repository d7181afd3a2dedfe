"""Attempt every row at every ceiling side by side. The last program to finish reads the bisection off the verdicts."""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl

from ultraep_kernels.arrival import is_last_to_arrive
from ultraep_kernels.launch import Launch
from ultraep_kernels.planner import search
from ultraep_kernels.planner.kernel.closing import close_ranks
from ultraep_kernels.planner.kernel.domain import first_expert, read_ranks, read_residents, shift_to_fit
from ultraep_kernels.planner.kernel.flow import flow
from ultraep_kernels.planner.kernel.spares import fill_spares
from ultraep_kernels.tables import Plan

CEILINGS = tl.constexpr(search.CEILINGS)
PROBES = tl.constexpr(search.PROBES)
STYLES = tl.constexpr(search.STYLES)
RELAYED_ROUNDS = tl.constexpr(search.RELAYED_ROUNDS)
LOAD_BITS = tl.constexpr(search.LOAD_BITS)
KEY_BITS = tl.constexpr(search.KEY_BITS)
GAIN_BITS = tl.constexpr(search.GAIN_BITS)
FAILED = tl.constexpr(2**31 - 1)  # a verdict is otherwise the attempt's time...
TOO_SLOW = tl.constexpr(2**31 - 2)  # ...or this, if it fits but gains nothing

_ENTRIES_PER_WARP = 512  # of the longest vector; more would spill


def scratch_size(ranks: int, slots: int, domain_size: int, layers: int = 1, programs: int = search.CEILINGS) -> int:
    """For each domain, the programs that are done, and each program's verdict and two tables."""
    return layers * ranks // domain_size * (1 + search.row_count(slots) * programs * (1 + 2 * domain_size * slots))


def bind_kernel(
    experts: int,
    copy_cost: int,
    resident: torch.Tensor | None,
    domain_size: int,
    out: Plan,
    out_load: torch.Tensor | None,
    scratch: torch.Tensor,
    programs: int,
) -> Callable[[torch.Tensor], None]:
    """`programs` share each row: one for every ceiling is the quickest, and one that bisects is the least work."""
    ranks, slots = out.slot_expert.shape[-2:]
    rows = search.row_count(slots)
    first_row = rows - search.STYLES if copy_cost == 0 else int(resident is None)
    # Only a reduction over a whole warp is one instruction.
    expert_block, rank_block, cell_block = (
        max(32, triton.next_power_of_2(size))
        for size in (-(-experts * domain_size // ranks), domain_size, domain_size * slots)
    )
    launch = Launch(
        plan_kernel,
        max(1, max(expert_block, 2 * cell_block) // _ENTRIES_PER_WARP),
        resident=resident,
        slot_expert=out.slot_expert,
        slot_quota=out.slot_quota,
        out_load=out_load,
        scratch=scratch,
        copy_cost=copy_cost,
        first_row=first_row,
        EXPERTS=experts,
        RANKS=ranks,
        DOMAIN=domain_size,
        SLOTS=slots,
        EXPERT_BLOCK=expert_block,
        RANK_BLOCK=rank_block,
        CELL_BLOCK=cell_block,
        SPARES=copy_cost == 0,
        PROGRAMS=programs,
    )
    return partial(launch, (programs, rows - first_row, out.slot_expert.numel() // (domain_size * slots)), None)


@triton.jit(
    do_not_specialize=[
        "loads",
        "resident",
        "slot_expert",
        "slot_quota",
        "out_load",
        "scratch",
        "copy_cost",
        "first_row",
    ]
)
def plan_kernel(
    loads: tl.tensor,
    resident: tl.tensor,
    slot_expert: tl.tensor,
    slot_quota: tl.tensor,
    out_load: tl.tensor,
    scratch: tl.tensor,
    copy_cost: tl.tensor,
    first_row: tl.tensor,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
    DOMAIN: tl.constexpr,
    SLOTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    CELL_BLOCK: tl.constexpr,
    SPARES: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    """The grid is the programs of a row, the rows, and the domains of all layers."""
    CELLS: tl.constexpr = DOMAIN * SLOTS
    domain, programs = tl.program_id(2), PROGRAMS * tl.num_programs(1)
    row, first_rank = first_row + tl.program_id(1), domain * DOMAIN % RANKS
    loads += domain * DOMAIN // RANKS * EXPERTS
    # The counters come first, so that they stay zero whatever the grid of the next launch is.
    verdicts = scratch + tl.num_programs(2) + domain * programs * (1 + 2 * CELLS)
    program = tl.program_id(1) * PROGRAMS + tl.program_id(0)
    offset = first_expert(first_rank, EXPERTS, RANKS)
    expert, cell = offset + tl.arange(0, EXPERT_BLOCK), tl.arange(0, CELL_BLOCK)
    home = expert * RANKS // EXPERTS - first_rank
    load = tl.load(loads + expert, mask=home < DOMAIN, other=0)
    if out_load is not None:  # done first, because keeping its addresses through the attempt would spill registers
        tl.store(out_load + expert, load, mask=(home < DOMAIN) & (program == 0))
    load = tl.maximum(load, 0)
    unit_shift = shift_to_fit((tl.sum(load >> 16).to(tl.int64) << 16) + tl.sum(load & 65535), LOAD_BITS)
    load >>= unit_shift
    level, top = read_ranks(loads, first_rank, unit_shift, EXPERTS, RANKS, DOMAIN, RANK_BLOCK)
    mean, busiest = (tl.sum(level) + DOMAIN - 1) // DOMAIN, tl.max(level)
    key_shift = shift_to_fit(busiest, KEY_BITS)

    held, held_home = tl.full([CELL_BLOCK], -1, tl.int32), tl.full([CELL_BLOCK], -1, tl.int32)
    held_load, held_level = tl.zeros_like(cell), tl.zeros_like(cell)
    if resident is not None:
        held, held_home = read_residents(resident, first_rank, EXPERTS, RANKS, DOMAIN, SLOTS, CELL_BLOCK)
        held_load = tl.maximum(tl.load(loads + offset + held, mask=held >= 0, other=0), 0) >> unit_shift
        held_level = tl.gather(level, tl.maximum(held_home, 0), 0)

    limit = (row + STYLES - 1) // STYLES
    rounds = tl.minimum(tl.maximum(limit, 2 * limit - 4), max(SLOTS, RELAYED_ROUNDS))
    copy_time = rounds.to(tl.int64) * -(-copy_cost >> unit_shift)
    low, probe, verdict = tl.program_id(0), tl.program_id(0), tl.full([], FAILED, tl.int32)
    high = low + CEILINGS // PROGRAMS
    while low < high:
        ceiling = mean + ((busiest - mean).to(tl.int64) * (probe * probe) // (CEILINGS * CEILINGS)).to(tl.int32)
        fits, chosen, quota, left = busiest < 0, held, tl.zeros_like(cell), load
        if row > 0:
            fits, chosen, quota, left = close_ranks(
                load,
                home,
                level - ceiling,
                top,
                held,
                held_home,
                held_load,
                held_level - ceiling,
                rounds,
                (row - 1) % STYLES,
                key_shift,
                DOMAIN,
                SLOTS,
                resident is not None,
            )
        elif resident is not None and not SPARES:
            holder_level = tl.where(cell < DOMAIN * SLOTS, tl.gather(level, cell // SLOTS % RANK_BLOCK, 0), 0)
            gain_shift = shift_to_fit(busiest, GAIN_BITS)
            fits, quota = flow(
                held, held_home, held_load, held_level - ceiling, holder_level - ceiling, gain_shift, DOMAIN, SLOTS
            )

        if fits:
            chosen = tl.where(quota > 0, chosen, -1)
            if SPARES:
                chosen = fill_spares(chosen, left, home, key_shift, DOMAIN, SLOTS)
            tables = verdicts + programs + program * (2 * CELLS) + cell
            tl.store(tables, tl.where(chosen >= 0, chosen + offset, -1), mask=cell < CELLS)
            tl.store(tables + CELLS, quota << unit_shift, mask=cell < CELLS)
            verdict = tl.where((ceiling + copy_time < busiest) | SPARES, ceiling + copy_time, TOO_SLOW).to(tl.int32)
        low, high = tl.where(fits, low, probe + 1), tl.where(fits, probe, high)
        probe = (low + high) // 2
    tl.store(verdicts + program, verdict)

    if is_last_to_arrive(scratch + domain, programs):
        winner, is_planned = choose(verdicts, tl.num_programs(1), PROGRAMS)
        won, is_cell = verdicts + programs + winner * (2 * CELLS) + cell, cell < CELLS
        experts = tl.load(won, mask=is_cell & is_planned, other=-1, cache_modifier=".cg")
        quotas = tl.load(won + CELLS, mask=is_cell & is_planned, other=0, cache_modifier=".cg")
        tl.store(slot_expert + domain * CELLS + cell, experts, mask=is_cell)
        tl.store(slot_quota + domain * CELLS + cell, quotas, mask=is_cell)


@triton.jit
def choose(verdicts: tl.tensor, rows: tl.tensor, PROGRAMS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Bisect each row's verdicts. Returns the program with the quickest plan, and whether that plan gains anything."""
    row = tl.arange(0, 32)
    low, probe, high = tl.zeros_like(row), tl.zeros_like(row), tl.where(row < rows, PROGRAMS, 0)
    time = tl.full([32], FAILED, tl.int32)
    for _ in tl.static_range(PROBES if PROGRAMS > 1 else 1):
        verdict = tl.load(verdicts + row * PROGRAMS + probe, mask=low < high, other=FAILED, cache_modifier=".cg")
        fits = verdict != FAILED
        time, low, high = tl.where(fits, verdict, time), tl.where(fits, low, probe + 1), tl.where(fits, probe, high)
        probe = (low + high) // 2
    least = tl.min(time)
    return tl.min(tl.where(time == least, row * PROGRAMS + high, FAILED)), least < TOO_SLOW
