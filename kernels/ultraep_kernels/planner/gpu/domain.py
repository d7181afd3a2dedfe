"""Step 1: read one domain's problem into a program's draft."""

from typing import NamedTuple

from ultraep_kernels.planner import search
from ultraep_kernels.planner.gpu.vectors import divide, shift_to_fit
from ultraep_kernels.support.device_functions import expert_time
from ultraep_kernels.support.triton_import import tl, triton


class Domain(NamedTuple):
    """One domain's problem. Every load in a draft is in units of 2**unit_shift."""

    layer_load: tl.tensor
    first_rank: tl.tensor
    read_cost: tl.tensor  # In the layer's units.
    unit_shift: tl.tensor


class Draft(NamedTuple):
    """The tables of one program. Each has only the domain's entries, but is indexed by the whole layer's numbers."""

    home_load: tl.tensor  # [experts]: the load that is still at home.
    num_receivers: tl.tensor  # [experts]: the ranks that get a copy.
    resident: tl.tensor  # [slots]: -1 if the slot has no resident that a plan may use.
    slot_expert: tl.tensor  # [slots]: it has a meaning only if the slot has a quota.
    slot_quota: tl.tensor  # [slots]
    excess: tl.tensor  # [ranks]
    height_key: tl.tensor  # [ranks]: for an attempt without copies.
    first_edge: tl.tensor  # [ranks + 1]: where each rank's edges begin.
    workspace: tl.tensor  # It is indexed from 0, and holds the edges or the open ranks.


@triton.jit
def draft_at(memory: tl.tensor, first_rank: tl.tensor, SHAPE: tl.constexpr) -> Draft:
    """`Shape.workspace_offset` counts these tables."""
    expert_tables = memory - first_expert(first_rank, SHAPE)
    slot_tables = memory + 2 * SHAPE.domain_experts - first_rank * SHAPE.num_slots
    rank_tables = memory + 2 * SHAPE.domain_experts + 3 * SHAPE.domain_slots - first_rank
    return Draft(
        expert_tables,
        expert_tables + SHAPE.domain_experts,
        slot_tables,
        slot_tables + SHAPE.domain_slots,
        slot_tables + 2 * SHAPE.domain_slots,
        rank_tables,
        rank_tables + SHAPE.domain_size,
        rank_tables + 2 * SHAPE.domain_size,
        memory + SHAPE.workspace_offset,
    )


@triton.jit
def read_domain(layer_load: tl.tensor, first_rank: tl.tensor, read_cost: tl.tensor, SHAPE: tl.constexpr) -> Domain:
    upper_sum = tl.full([], 0, tl.int32)
    lower_sum = tl.full([], 0, tl.int32)
    for start in range(0, SHAPE.domain_experts, SHAPE.expert_block):
        experts, is_expert = domain_experts(first_rank, start, SHAPE)
        time = expert_time(tl.load(layer_load + experts, mask=is_expert, other=0), read_cost)
        upper_sum += tl.sum(time >> search.HALF_BITS)
        lower_sum += tl.sum(time & ((1 << search.HALF_BITS) - 1))
    unit_shift = shift_to_fit((upper_sum.to(tl.int64) << search.HALF_BITS) + lower_sum, search.LOAD_BITS)
    return Domain(layer_load, first_rank, read_cost, unit_shift)


@triton.jit
def read_loads(domain: Domain, draft: Draft, SHAPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Put all load at home. Returns each rank's load, and the load of its hottest expert.

    The loop runs over the ranks or over one rank's experts, whichever are fewer, and its loads are independent.
    """
    ranks, is_rank = domain_ranks(domain.first_rank, SHAPE)
    rank_load = tl.zeros_like(ranks)
    hottest_load = tl.zeros_like(ranks)
    if SHAPE.rank_experts <= SHAPE.domain_size:
        first = first_expert(ranks, SHAPE)
        count = SHAPE.rank_experts if SHAPE.is_even else first_expert(ranks + 1, SHAPE) - first
        for index in tl.range(SHAPE.rank_experts, loop_unroll_factor=search.LOADS_IN_FLIGHT):
            load = _put_at_home(domain, draft, first + index, is_rank & (index < count))
            rank_load += load
            hottest_load = tl.maximum(hottest_load, load)
    else:
        for index in tl.range(SHAPE.domain_size, loop_unroll_factor=search.LOADS_IN_FLIGHT):
            rank = domain.first_rank + index
            experts, is_expert = own_experts(rank, SHAPE)
            loads = _put_at_home(domain, draft, experts, is_expert)
            rank_load = tl.where(ranks == rank, tl.sum(loads), rank_load)
            hottest_load = tl.where(ranks == rank, tl.max(loads), hottest_load)
    return rank_load, hottest_load


@triton.jit
def with_handicaps(rank_load: tl.tensor, handicaps: tl.tensor, first_rank: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    ranks, is_rank = domain_ranks(first_rank, SHAPE)
    handicap = tl.load(handicaps + ranks, mask=is_rank, other=0)
    return rank_load + (tl.sum(rank_load).to(tl.int64) * handicap >> search.HANDICAP_BITS).to(tl.int32)


@triton.jit
def _put_at_home(domain: Domain, draft: Draft, experts: tl.tensor, is_expert: tl.tensor) -> tl.tensor:
    load = tl.load(domain.layer_load + experts, mask=is_expert, other=0)
    load = expert_time(load, domain.read_cost) >> domain.unit_shift
    tl.store(draft.home_load + experts, load, mask=is_expert)
    return load


@triton.jit
def read_residents(layer_resident: tl.tensor, first_rank: tl.tensor, draft: Draft, SHAPE: tl.constexpr) -> tl.tensor:
    """Put the residents in their slots, with no quota. Returns whether a plan may use any."""
    highest = -1
    for start in range(0, SHAPE.domain_slots, SHAPE.slot_block):
        slots, is_slot = domain_slots(first_rank, start, SHAPE)
        resident = tl.full([SHAPE.slot_block], -1, tl.int32)
        if layer_resident is not None:
            holder = divide(slots, SHAPE.num_slots)
            expert = tl.load(layer_resident + slots, mask=is_slot, other=-1)
            # A resident counts once on a rank, and only if its home is another rank of the domain.
            is_usable = expert >= first_expert(first_rank, SHAPE)
            is_usable &= expert < first_expert(first_rank + SHAPE.domain_size, SHAPE)
            is_usable &= home_of(expert, SHAPE) != holder
            for index in range(SHAPE.num_slots - 1):
                earlier = holder * SHAPE.num_slots + index
                is_usable &= expert != tl.load(layer_resident + earlier, mask=is_slot & (earlier < slots), other=-1)
            resident = tl.where(is_usable, expert, -1)
            highest = tl.maximum(highest, tl.max(resident))
        tl.store(draft.resident + slots, resident, mask=is_slot)
        tl.store(draft.slot_expert + slots, resident, mask=is_slot)
        tl.store(draft.slot_quota + slots, 0, mask=is_slot)
    return highest >= 0


@triton.jit
def first_expert(rank: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    if SHAPE.is_even:
        expert = rank * SHAPE.rank_experts
    else:
        expert = divide(rank * SHAPE.num_experts + SHAPE.num_ranks - 1, SHAPE.num_ranks)
    return expert


@triton.jit
def home_of(expert: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    return divide(expert, SHAPE.rank_experts) if SHAPE.is_even else divide(expert * SHAPE.num_ranks, SHAPE.num_experts)


# Each of these returns a vector of numbers, and the mask of those that exist.


@triton.jit
def domain_ranks(first_rank: tl.tensor, SHAPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    indices = tl.arange(0, SHAPE.rank_block)
    return first_rank + indices, indices < SHAPE.domain_size


@triton.jit
def domain_experts(first_rank: tl.tensor, start: tl.tensor, SHAPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    first = first_expert(first_rank, SHAPE)
    indices = start + tl.arange(0, SHAPE.expert_block)
    return first + indices, indices < first_expert(first_rank + SHAPE.domain_size, SHAPE) - first


@triton.jit
def domain_slots(first_rank: tl.tensor, start: tl.tensor, SHAPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    indices = start + tl.arange(0, SHAPE.slot_block)
    return first_rank * SHAPE.num_slots + indices, indices < SHAPE.domain_slots


@triton.jit
def own_experts(rank: tl.tensor, SHAPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    first = first_expert(rank, SHAPE)
    count = SHAPE.rank_experts if SHAPE.is_even else first_expert(rank + 1, SHAPE) - first
    indices = tl.arange(0, SHAPE.rank_expert_block)
    return first + indices, indices < count


@triton.jit
def own_slots(rank: tl.tensor, SHAPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    indices = tl.arange(0, search.WARP_SIZE)
    return rank * SHAPE.num_slots + indices, indices < SHAPE.num_slots
