"""Step 2: try each strategy at each ceiling side by side. The last program to finish bisects over their verdicts.

The int32 scratch memory holds, in this order:

    counters    for each domain, its programs that are done; then the domains that are done, and padding
    summaries   for each domain, see `layer.py`
    programs    for each program of each domain, its `Draft` and then its result (see `results.py`)

The counters come first, so that a launch with other strategies finds them in the same place, at zero.
"""

from ultraep_kernels.planner import search
from ultraep_kernels.planner.gpu import shape
from ultraep_kernels.planner.gpu.bisection import Task, bisect_own_ceilings
from ultraep_kernels.planner.gpu.domain import (
    domain_experts,
    read_domain,
)
from ultraep_kernels.planner.gpu.layer import (
    SUMMARY_SIZE,
    first_option_within,
    in_layer_units,
    quickest_layer,
    write_summary,
)
from ultraep_kernels.planner.gpu.results import bisect, read_field, write_plan
from ultraep_kernels.planner.gpu.vectors import first_of, pick
from ultraep_kernels.support.device_functions import is_last_to_arrive
from ultraep_kernels.support.triton_import import tl, triton


@triton.jit(
    do_not_specialize=[
        "layer_load",
        "layer_resident",
        "handicaps",
        "out_expert",
        "out_quota",
        "out_load",
        "scratch",
        "copy_cost",
        "read_cost",
    ]
)
def plan_kernel(
    layer_load: tl.tensor,
    layer_resident: tl.tensor,
    handicaps: tl.tensor,
    out_expert: tl.tensor,
    out_quota: tl.tensor,
    out_load: tl.tensor,
    scratch: tl.tensor,
    copy_cost: tl.tensor,
    read_cost: tl.tensor,
    SHAPE: tl.constexpr,
    GRID: tl.constexpr,
    FREE_COPIES: tl.constexpr,
    WHOLE_LAYER: tl.constexpr,
    CONSTANTS_HASH: tl.constexpr,  # Without this unused argument, Triton's cache would miss an edit to a constant.
) -> None:
    """The grid is [programs of a domain, domains]. `bind_plan` describes the tensors."""
    program = tl.program_id(0)
    domain_index = tl.program_id(1)
    first_rank = domain_index * SHAPE.domain_size if SHAPE.num_domains > 1 else tl.full([], 0, tl.int32)
    summaries = scratch + 2 * tl.num_programs(1)
    drafts = summaries + tl.num_programs(1) * SUMMARY_SIZE
    DOMAIN_MEMORY: tl.constexpr = GRID.domain_programs * SHAPE.program_size
    results = drafts + domain_index * DOMAIN_MEMORY + SHAPE.draft_size

    if out_load is not None:
        _copy_load(layer_load, out_load, first_rank, program == 0, SHAPE)
    domain = read_domain(layer_load, first_rank, read_cost, SHAPE)
    result = results + program * SHAPE.program_size
    task = _task_of(program, GRID)
    busiest = bisect_own_ceilings(
        result, task, domain, layer_resident, handicaps, copy_cost, SHAPE, FREE_COPIES, WHOLE_LAYER, GRID.max_attempts
    )

    if is_last_to_arrive(scratch + domain_index, GRID.domain_programs):
        # These vectors have an entry for each strategy.
        first_program, num_programs = _programs_by_strategy(GRID)
        verdicts, programs = bisect(results, first_program, num_programs, SHAPE, GRID.max_strategy_programs)
        if WHOLE_LAYER:
            rounds = read_field(results, programs, shape.ROUNDS, verdicts != search.FAILED, 0, SHAPE)
            own_summary = summaries + domain_index * SUMMARY_SIZE
            busiest = in_layer_units(busiest, domain.unit_shift)
            write_summary(own_summary, verdicts, rounds, programs, busiest, GRID.num_strategies)
            if is_last_to_arrive(scratch + SHAPE.num_domains, SHAPE.num_domains):
                layer_ceiling, layer_rounds = quickest_layer(summaries, copy_cost)
                for index in range(SHAPE.num_domains):
                    winner = first_option_within(summaries + index * SUMMARY_SIZE, layer_ceiling, layer_rounds)
                    its_results = drafts + index * DOMAIN_MEMORY + SHAPE.draft_size
                    write_plan(its_results, winner, index * SHAPE.domain_size, out_expert, out_quota, SHAPE)
        else:
            least_time = tl.min(verdicts)
            beats_no_balancing = least_time < search.TOO_SLOW
            winner = tl.where(beats_no_balancing, first_of(programs, verdicts == least_time), -1)
            write_plan(results, winner, first_rank, out_expert, out_quota, SHAPE)


@triton.jit
def _copy_load(
    layer_load: tl.tensor, out_load: tl.tensor, first_rank: tl.tensor, is_copier: tl.tensor, SHAPE: tl.constexpr
) -> None:
    if is_copier:
        for start in range(0, SHAPE.domain_experts, SHAPE.expert_block):
            experts, is_expert = domain_experts(first_rank, start, SHAPE)
            tl.store(out_load + experts, tl.load(layer_load + experts, mask=is_expert), mask=is_expert)


@triton.jit
def _programs_by_strategy(GRID: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For each strategy of the launch, its first program and its number of programs. The other lanes have none."""
    strategies = GRID.first_strategy + tl.arange(0, search.WARP_SIZE)
    num_programs = tl.where(strategies == 0, GRID.programs_without_copies, GRID.programs_with_copies)
    num_programs = tl.where(strategies < GRID.first_strategy + GRID.num_strategies, num_programs, 0)
    num_earlier = strategies - max(GRID.first_strategy, 1)
    first_program = GRID.programs_without_copies + num_earlier * GRID.programs_with_copies
    return tl.where(strategies == 0, 0, first_program), num_programs


@triton.jit
def _task_of(program: tl.tensor, GRID: tl.constexpr) -> Task:
    first_program, num_programs = _programs_by_strategy(GRID)
    is_own = (first_program <= program) & (program < first_program + num_programs)
    strategy = GRID.first_strategy + pick(tl.arange(0, search.WARP_SIZE), is_own)
    num_ceilings = search.NUM_CEILINGS // pick(num_programs, is_own)
    return Task(strategy, pick(program - first_program, is_own) * num_ceilings, num_ceilings)
