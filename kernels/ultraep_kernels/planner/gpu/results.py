"""A program's result, which it writes after its draft for the last program of the launch to read.

A result is loaded with ".cg", which bypasses the multiprocessor's own cache, because another program wrote it.
"""

from ultraep_kernels.planner import search
from ultraep_kernels.planner.gpu import shape
from ultraep_kernels.planner.gpu.domain import Domain, Draft, domain_slots
from ultraep_kernels.support.triton_import import tl, triton


@triton.jit
def plan_table(result: tl.tensor, first_rank: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """A result's experts, indexed by the whole layer's slots. Its quotas come `SHAPE.domain_slots` later."""
    return result + shape.PLAN - first_rank * SHAPE.num_slots


@triton.jit
def save_plan(result: tl.tensor, domain: Domain, draft: Draft, SHAPE: tl.constexpr) -> None:
    """Keep the draft's plan, in the layer's units and without its unused residents."""
    plan = plan_table(result, domain.first_rank, SHAPE)
    for start in range(0, SHAPE.domain_slots, SHAPE.slot_block):
        slots, is_slot = domain_slots(domain.first_rank, start, SHAPE)
        time = tl.load(draft.slot_quota + slots, mask=is_slot, other=0) << domain.unit_shift
        expert = tl.load(draft.slot_expert + slots, mask=time > 0, other=-1)
        # A cold expert's time is more than its load, and its quota is only the load.
        load = tl.load(domain.layer_load + expert, mask=time > 0, other=0)
        tl.store(plan + slots, expert, mask=is_slot)
        tl.store(plan + SHAPE.domain_slots + slots, tl.minimum(time, load), mask=is_slot)


@triton.jit
def bisect(
    results: tl.tensor,
    first_program: tl.tensor,  # [strategies]
    num_programs: tl.tensor,  # [strategies]: 0 for one that does not exist.
    SHAPE: tl.constexpr,
    MAX_PROGRAMS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For each strategy, the verdict at which its bisection ends, and the program that gave it.

    The first probes of a bisection are the programs' lowest ceilings. The rest all belong to one program, which is the
    last whose lowest ceiling did not fit, and which has made them itself.
    """
    low = tl.zeros_like(num_programs)
    probe = tl.zeros_like(num_programs)
    high = num_programs
    for _ in tl.static_range(MAX_PROGRAMS.bit_length()):
        lowest_fits = read_field(results, first_program + probe, shape.LOWEST_FITS, low < high, 0, SHAPE) != 0
        low = tl.where(lowest_fits, low, probe + 1)
        high = tl.where(lowest_fits, probe, high)
        probe = (low + high) >> 1

    program = first_program + high
    verdict = read_field(results, program, shape.VERDICT, high < num_programs, search.FAILED, SHAPE)
    lower_verdict = read_field(results, program - 1, shape.VERDICT, high > 0, search.FAILED, SHAPE)
    lower_fits = lower_verdict != search.FAILED
    return tl.where(lower_fits, lower_verdict, verdict), tl.where(lower_fits, program - 1, program)


@triton.jit
def read_field(
    results: tl.tensor,
    programs: tl.tensor,
    FIELD: tl.constexpr,
    mask: tl.tensor,
    OTHER: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tensor:
    return tl.load(results + FIELD + programs * SHAPE.program_size, mask=mask, other=OTHER, cache_modifier=".cg")


@triton.jit
def write_plan(
    results: tl.tensor,
    program: tl.tensor,
    first_rank: tl.tensor,
    out_expert: tl.tensor,
    out_quota: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Give the domain this program's plan, or an empty plan for program -1."""
    plan = plan_table(results + program * SHAPE.program_size, first_rank, SHAPE)
    for start in range(0, SHAPE.domain_slots, SHAPE.slot_block):
        slots, is_slot = domain_slots(first_rank, start, SHAPE)
        is_planned = is_slot & (program >= 0)
        expert = tl.load(plan + slots, mask=is_planned, other=-1, cache_modifier=".cg")
        quota = tl.load(plan + SHAPE.domain_slots + slots, mask=is_planned, other=0, cache_modifier=".cg")
        tl.store(out_expert + slots, expert, mask=is_slot)
        tl.store(out_quota + slots, quota, mask=is_slot)
