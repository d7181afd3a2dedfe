"""Step 5: if copies are free, put hot experts in a plan's empty slots."""

from ultraep_kernels.planner import search
from ultraep_kernels.planner.gpu.domain import (
    Domain,
    Draft,
    domain_experts,
    domain_ranks,
    domain_slots,
    home_of,
    own_experts,
    own_slots,
    read_loads,
)
from ultraep_kernels.planner.gpu.vectors import add_to, first_of, pack, pick, unpack_index
from ultraep_kernels.support.triton_import import tl, triton


@triton.jit
def fill_spare_slots(
    plan_expert: tl.tensor,  # [slots]: -1 marks an empty slot.
    domain: Domain,
    draft: Draft,
    has_residents: tl.tensor,
    key_shift: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """Each rank goes through the other ranks' experts by falling priority, and skips those that it already holds."""
    ranks, _ = domain_ranks(domain.first_rank, SHAPE)
    if has_residents:
        _restore_home_loads(domain, draft, SHAPE)
    expert_keys, best_keys = _prioritize(domain, draft, key_shift, SHAPE)
    for index in range(SHAPE.domain_size):
        rank = domain.first_rank + index
        slots, is_slot = own_slots(rank, SHAPE)
        held = tl.load(plan_expert + slots, mask=is_slot, other=search.INT_MAX)
        slot = first_of(slots, held < 0)
        next_keys = tl.where(ranks == rank, 0, best_keys)
        key = tl.max(next_keys)
        while (slot < search.INT_MAX) & (key > 0):
            expert = unpack_index(key, search.INDEX_BITS)
            home = home_of(expert, SHAPE)
            experts, is_expert = own_experts(home, SHAPE)
            keys = tl.load(expert_keys + experts, mask=is_expert, other=0)
            if pick(1, held == expert) == 0:
                held = tl.where(slots == slot, expert, held)
                slot = first_of(slots, held < 0)
                priority = tl.cdiv(key >> search.INDEX_BITS, search.SPARE_DIVISOR)
                keys = tl.where(keys == key, pack(priority, expert, search.INDEX_BITS), keys)
                tl.store(expert_keys + experts, keys, mask=is_expert)
                best_keys = tl.where(ranks == home, tl.max(keys), best_keys)
            next_keys = tl.where(ranks == home, pick(keys, keys < key), next_keys)
            key = tl.max(next_keys)
        tl.store(plan_expert + slots, held, mask=is_slot)


@triton.jit
def _restore_home_loads(domain: Domain, draft: Draft, SHAPE: tl.constexpr) -> None:
    """In a domain with residents, closing a rank erases its load at home."""
    read_loads(domain, draft, SHAPE)
    tl.debug_barrier()
    for start in range(0, SHAPE.domain_slots, SHAPE.slot_block):
        slots, is_slot = domain_slots(domain.first_rank, start, SHAPE)
        expert = tl.load(draft.slot_expert + slots, mask=is_slot)
        quota = tl.load(draft.slot_quota + slots, mask=is_slot, other=0)
        add_to(draft.home_load + expert, -quota, quota > 0)
    tl.debug_barrier()


@triton.jit
def _prioritize(domain: Domain, draft: Draft, key_shift: tl.tensor, SHAPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns a table with each expert's key, and each rank's best key. The draft's tables are reused for them."""
    ranks, is_rank = domain_ranks(domain.first_rank, SHAPE)
    expert_keys = draft.home_load
    best_keys = draft.excess
    tl.store(best_keys + ranks, 0, mask=is_rank)
    for start in range(0, SHAPE.domain_experts, SHAPE.expert_block):
        experts, is_expert = domain_experts(domain.first_rank, start, SHAPE)
        load = tl.load(draft.home_load + experts, mask=is_expert, other=0)
        keys = tl.where(load > 0, pack(1 + (load >> key_shift), experts, search.INDEX_BITS), 0)
        tl.debug_barrier()
        tl.store(expert_keys + experts, keys, mask=is_expert)
        tl.atomic_max(best_keys + home_of(experts, SHAPE), keys, mask=is_expert, sem="relaxed", scope="cta")
    tl.debug_barrier()
    return expert_keys, tl.load(best_keys + ranks, mask=is_rank, other=0)
