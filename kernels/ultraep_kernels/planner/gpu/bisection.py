"""A program's part of step 2: bisect its own ceilings for one strategy. It has one unless programs run short."""

from typing import NamedTuple

from ultraep_kernels.planner import search
from ultraep_kernels.planner.gpu import shape
from ultraep_kernels.planner.gpu.domain import (
    Domain,
    Draft,
    domain_ranks,
    draft_at,
    read_loads,
    read_residents,
    with_handicaps,
)
from ultraep_kernels.planner.gpu.layer import in_layer_units
from ultraep_kernels.planner.gpu.offers import Rules
from ultraep_kernels.planner.gpu.results import plan_table, save_plan
from ultraep_kernels.planner.gpu.rounds import count_rounds
from ultraep_kernels.planner.gpu.spare_slots import fill_spare_slots
from ultraep_kernels.planner.gpu.vectors import shift_to_fit
from ultraep_kernels.planner.gpu.with_copies import attempt_with_copies
from ultraep_kernels.planner.gpu.without_copies import attempt_without_copies
from ultraep_kernels.support.triton_import import tl, triton


class Task(NamedTuple):
    """A program's strategy, and the numbers of its ceilings."""

    strategy: tl.tensor
    lowest: tl.tensor
    num_ceilings: tl.tensor


@triton.jit
def bisect_own_ceilings(
    result: tl.tensor,
    task: Task,
    domain: Domain,
    layer_resident: tl.tensor,
    handicaps: tl.tensor,
    copy_cost: tl.tensor,
    SHAPE: tl.constexpr,
    FREE_COPIES: tl.constexpr,
    WHOLE_LAYER: tl.constexpr,
    MAX_PROBES: tl.constexpr,
) -> tl.tensor:
    """Write the program's result. Returns the busiest rank's load before any move."""
    draft = draft_at(result - SHAPE.draft_size, domain.first_rank, SHAPE)
    low = task.lowest
    probe = task.lowest
    high = task.lowest + task.num_ceilings
    busiest = 0
    verdict = tl.full([], search.FAILED, tl.int32)
    # Addresses that were hoisted out of this loop would spill registers.
    for _ in tl.range(MAX_PROBES, disable_licm=True):
        if low < high:
            tl.debug_barrier()
            rank_load, hottest_load = read_loads(domain, draft, SHAPE)
            if handicaps is not None:
                rank_load = with_handicaps(rank_load, handicaps, domain.first_rank, SHAPE)
            has_residents = read_residents(layer_resident, domain.first_rank, draft, SHAPE)
            tl.debug_barrier()
            mean = tl.cdiv(tl.sum(rank_load), SHAPE.domain_size)
            busiest = tl.max(rank_load)
            ceiling = mean + ((busiest - mean).to(tl.int64) * (probe * probe) // search.NUM_CEILINGS**2).to(tl.int32)

            fits = False
            if task.strategy == 0:
                if layer_resident is not None and not FREE_COPIES:
                    fits = attempt_without_copies(domain, draft, rank_load, ceiling, SHAPE)
            else:
                fits = _attempt_strategy(
                    task.strategy,
                    domain,
                    draft,
                    rank_load,
                    hottest_load,
                    ceiling,
                    has_residents,
                    SHAPE,
                    FREE_COPIES,
                    WHOLE_LAYER,
                )

            if fits:
                tl.debug_barrier()
                save_plan(result, domain, draft, SHAPE)
                if WHOLE_LAYER:
                    num_rounds = count_rounds(draft, domain.first_rank, SHAPE)
                    tl.store(result + shape.ROUNDS, tl.maximum(num_rounds, tl.minimum(task.strategy, 1)))
                    verdict = in_layer_units(ceiling, domain.unit_shift)
                elif FREE_COPIES:
                    plan = plan_table(result, domain.first_rank, SHAPE)
                    fill_spare_slots(plan, domain, draft, has_residents, shift_to_fit(busiest, search.KEY_BITS), SHAPE)
                    verdict = ceiling
                else:
                    round_cost = -(-copy_cost >> domain.unit_shift)  # The two signs make the shift round up.
                    time = ceiling + _round_limit(task.strategy, SHAPE).to(tl.int64) * round_cost
                    verdict = tl.where(time < busiest, time, search.TOO_SLOW).to(tl.int32)
            low = tl.where(fits, low, probe + 1)
            high = tl.where(fits, probe, high)
            probe = (low + high) // 2
    tl.store(result + shape.LOWEST_FITS, (high == task.lowest).to(tl.int32))
    tl.store(result + shape.VERDICT, verdict)
    return busiest


@triton.jit
def _round_limit(strategy: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """The strategy's entry in `search.round_limits`, or 0 for strategy 0."""
    limit_number = tl.cdiv(strategy, search.NUM_STYLES)
    return tl.minimum(limit_number + tl.maximum(limit_number - search.DENSE_ROUNDS, 0), SHAPE.highest_round_limit)


@triton.jit
def _attempt_strategy(
    strategy: tl.tensor,
    domain: Domain,
    draft: Draft,
    rank_load: tl.tensor,
    hottest_load: tl.tensor,
    ceiling: tl.tensor,
    has_residents: tl.tensor,
    SHAPE: tl.constexpr,
    FREE_COPIES: tl.constexpr,
    WHOLE_LAYER: tl.constexpr,
) -> tl.tensor:
    """Turn a strategy with copies into its rules, and attempt the ceiling. Returns whether every rank fits."""
    round_limit = _round_limit(strategy, SHAPE)
    # Only the strategies below this limit on rounds limit the sends too.
    UNLIMITED_FROM: tl.constexpr = SHAPE.highest_round_limit if WHOLE_LAYER else search.RELAYED_ROUNDS
    NO_LIMIT: tl.constexpr = SHAPE.domain_slots + 1
    max_sent = NO_LIMIT if FREE_COPIES else tl.where(round_limit < UNLIMITED_FROM, round_limit, NO_LIMIT)
    is_largest_first = (strategy - 1) % search.NUM_STYLES == search.LARGEST_FIRST
    read_cost = domain.read_cost >> domain.unit_shift
    key_shift = shift_to_fit(tl.max(rank_load), search.KEY_BITS)
    _, is_rank = domain_ranks(domain.first_rank, SHAPE)
    return attempt_with_copies(
        draft=draft,
        first_rank=domain.first_rank,
        excess=tl.where(is_rank, rank_load - ceiling, 0),
        hottest_load=hottest_load,
        spare_room=ceiling.to(tl.int64) * SHAPE.domain_size - tl.sum(rank_load),
        has_residents=has_residents,
        rules=Rules(round_limit, max_sent, is_largest_first, read_cost, tl.maximum(read_cost, 1), key_shift),
        SHAPE=SHAPE,
        LIMITS_SENDS=not FREE_COPIES,
        CAN_RELAY=UNLIMITED_FROM > search.RELAYED_RECEIVERS,
    )
