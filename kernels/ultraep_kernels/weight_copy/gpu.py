"""The weight copy in Triton.

A *chunk* is one program's part of a stripe. A program exchanges chunks only with the program of the same number on
each peer. An *entry* is a slot's index over all ranks: rank * NUM_SLOTS + slot.
"""

from ultraep_kernels.support.device_functions import is_last_to_arrive
from ultraep_kernels.support.triton_import import tl, triton
from ultraep_kernels.weight_copy import state

MAX_PROGRAMS = tl.constexpr(state.MAX_PROGRAMS)
MIN_REPLICAS = tl.constexpr(state.MIN_REPLICAS)
NO_EPOCH = tl.constexpr(state.NO_EPOCH)


@triton.jit(do_not_specialize=["wanted", "static_at", "slots_at", "first_key", "is_prefetch", "rank", "spins"])
def weight_copy_kernel(
    wanted: tl.tensor,
    static_at: tl.tensor,
    slots_at: tl.tensor,
    row_bytes: tl.tensor,
    held: tl.tensor,
    progress: tl.tensor,
    flags: tl.tensor,
    missed: tl.tensor,
    first_key: tl.tensor,  # The key in `held` of this layer's static id 0, or -1 to copy whatever the slots hold.
    is_prefetch: tl.tensor,  # 0 or 1. It is no constant, so that both kinds of copy share one compiled kernel.
    rank: tl.tensor,
    spins: tl.tensor,
    NUM_RANKS: tl.constexpr,
    NUM_STATIC: tl.constexpr,
    NUM_SLOTS: tl.constexpr,
    NUM_TENSORS: tl.constexpr,
    TILE_BYTES: tl.constexpr,
    ENTRY_BLOCK: tl.constexpr,
    USE_PTX: tl.constexpr,
) -> None:
    """`bind_weight_copy`, `WeightAddresses` and `SlotBank` describe the tensors."""
    program = tl.program_id(0)
    is_on_demand = is_prefetch == 0
    epoch = tl.where(is_on_demand, tl.load(progress) + 1, NO_EPOCH)
    entries = tl.arange(0, ENTRY_BLOCK)
    wanted_ids = tl.load(wanted + entries, mask=entries < NUM_RANKS * NUM_SLOTS, other=-1)
    is_valid = (wanted_ids >= 0) & (wanted_ids < NUM_RANKS * NUM_STATIC)
    key = tl.where(first_key >= 0, first_key + wanted_ids, -1)
    is_stale = (key < 0) | (key != tl.load(held + entries, mask=is_valid & is_on_demand, other=-1))
    missing = tl.where(is_valid & is_stale, wanted_ids, -1)
    targets = slots_at + rank * NUM_TENSORS

    # This has one bit for each of this rank's slots to fill. With none, the program leaves at once.
    fill_bits = tl.sum(tl.where((entries // NUM_SLOTS == rank) & (missing >= 0), 1 << (entries % NUM_SLOTS), 0))
    if fill_bits != 0:
        if flags is not None:
            # A peer that reads one byte of the new contents must also see that the old ones are gone.
            own_flags = tl.load(flags + rank).to(tl.pointer_type(tl.int64))
            tl.atomic_xchg(own_flags, epoch, sem="relaxed", scope="sys")
            fence(own_flags, USE_PTX)

        # Read from the homes: this rank's stripe of each relayed expert, and all of any other expert.
        for slot in range(NUM_SLOTS):
            if (fill_bits >> slot) & 1 != 0:
                static_id = tl.load(wanted + rank * NUM_SLOTS + slot)
                stripe = tl.zeros([], tl.int32)
                num_stripes = tl.full([], 1, tl.int32)
                if flags is not None:
                    num_replicas = tl.sum((missing == static_id).to(tl.int32))
                    num_stripes = tl.where(is_on_demand & (num_replicas >= MIN_REPLICAS), num_replicas, 1)
                    is_earlier_replica = (missing == static_id) & (entries < rank * NUM_SLOTS + slot)
                    stripe = tl.sum(is_earlier_replica.to(tl.int32)) % num_stripes
                home = static_id // NUM_STATIC
                row = static_id % NUM_STATIC
                sources = static_at + home * NUM_TENSORS
                copy_chunk(targets, slot, sources, row, row_bytes, stripe, num_stripes, NUM_TENSORS, TILE_BYTES)
                if flags is not None:  # noqa: SIM102  (The compiler decides this condition, and the GPU the next.)
                    if num_stripes > 1:
                        # A peer that sees the flag must also see every thread's stores.
                        fence(own_flags, USE_PTX)
                        ready_flag = own_flags + 1 + slot * MAX_PROGRAMS + program
                        tl.atomic_xchg(ready_flag, epoch, sem="relaxed", scope="sys")

        # Read the other stripes of each relayed expert from the peers.
        if flags is not None:
            for slot in range(NUM_SLOTS):
                if (fill_bits >> slot) & 1 != 0:
                    static_id = tl.load(wanted + rank * NUM_SLOTS + slot)
                    if is_on_demand & (tl.sum((missing == static_id).to(tl.int32)) >= MIN_REPLICAS):
                        relay(
                            is_replica=missing == static_id,
                            slot=slot,
                            home_sources=static_at + static_id // NUM_STATIC * NUM_TENSORS,
                            home_row=static_id % NUM_STATIC,
                            slots_at=slots_at,
                            row_bytes=row_bytes,
                            flags=flags,
                            missed=missed,
                            epoch=epoch,
                            rank=rank,
                            spins=spins,
                            NUM_SLOTS=NUM_SLOTS,
                            NUM_TENSORS=NUM_TENSORS,
                            TILE_BYTES=TILE_BYTES,
                            USE_PTX=USE_PTX,
                        )

    # Every program reads `held` and the epoch, so only the last one may change them.
    if is_last_to_arrive(progress + 1, tl.num_programs(0)):
        is_changed = tl.where(is_on_demand, missing >= 0, entries < NUM_RANKS * NUM_SLOTS)
        tl.store(held + entries, tl.where(missing >= 0, key, -1), mask=is_changed)
        tl.store(progress, epoch, mask=is_on_demand)


@triton.jit
def relay(
    is_replica: tl.tensor,  # For each entry, whether it is a new replica of this slot's expert.
    slot: tl.tensor,
    home_sources: tl.tensor,
    home_row: tl.tensor,
    slots_at: tl.tensor,
    row_bytes: tl.tensor,
    flags: tl.tensor,
    missed: tl.tensor,
    epoch: tl.tensor,
    rank: tl.tensor,
    spins: tl.tensor,
    NUM_SLOTS: tl.constexpr,
    NUM_TENSORS: tl.constexpr,
    TILE_BYTES: tl.constexpr,
    USE_PTX: tl.constexpr,
) -> None:
    """Fill the other stripes of a slot from the other new replicas of its expert, or else from its home."""
    entries = tl.arange(0, is_replica.shape[0])
    targets = slots_at + rank * NUM_TENSORS
    own_flags = tl.load(flags + rank).to(tl.pointer_type(tl.int64))
    num_stripes = tl.sum(is_replica.to(tl.int32))
    entry_to_stripe = tl.cumsum(is_replica.to(tl.int32), 0) - 1
    own_stripe = tl.sum(tl.where(entries == rank * NUM_SLOTS + slot, entry_to_stripe, 0))
    is_peer = is_replica & (entry_to_stripe != own_stripe)
    writing_flags = tl.load(flags + entries // NUM_SLOTS, mask=is_peer, other=0).to(tl.pointer_type(tl.int64))
    ready_flags = writing_flags + 1 + entries % NUM_SLOTS * MAX_PROGRAMS + tl.program_id(0)

    is_late = is_peer
    while (spins > 0) & (tl.max(is_late.to(tl.int32)) > 0):
        is_late &= tl.load(ready_flags, mask=is_late, other=0, volatile=True) < epoch
        spins -= 1
    is_usable = tl.load(writing_flags, mask=is_peer & ~is_late, other=0, volatile=True) == epoch
    # No load of a peer's chunk may come before the load of its flag.
    fence(own_flags, USE_PTX)

    # Each replica starts at its neighbour, so that they do not all read from one peer at once.
    for step in range(1, num_stripes):
        stripe = (own_stripe + step) % num_stripes
        entry = tl.max(tl.where(is_usable & (entry_to_stripe == stripe), entries, -1))
        if entry >= 0:
            peer_sources = slots_at + entry // NUM_SLOTS * NUM_TENSORS
            peer_slot = entry % NUM_SLOTS
            copy_chunk(targets, slot, peer_sources, peer_slot, row_bytes, stripe, num_stripes, NUM_TENSORS, TILE_BYTES)

    # The flags are read again after every load of the chunks. An earlier read could miss an overwrite.
    fence(own_flags, USE_PTX)
    is_missed = is_peer & (tl.load(writing_flags, mask=is_usable, other=0, volatile=True) != epoch)
    tl.atomic_add(missed + entries // NUM_SLOTS, 1, mask=is_missed, sem="relaxed")
    stripe = tl.max(tl.where(is_missed, entry_to_stripe, -1))
    while stripe >= 0:
        copy_chunk(targets, slot, home_sources, home_row, row_bytes, stripe, num_stripes, NUM_TENSORS, TILE_BYTES)
        stripe = tl.max(tl.where(is_missed & (entry_to_stripe < stripe), entry_to_stripe, -1))


@triton.jit
def copy_chunk(
    targets: tl.tensor,  # [tensors]: the address of this rank's first slot.
    slot: tl.tensor,
    sources: tl.tensor,  # [tensors]: the address of the source's first row.
    row: tl.tensor,
    row_bytes: tl.tensor,
    stripe: tl.tensor,
    num_stripes: tl.tensor,
    NUM_TENSORS: tl.constexpr,
    TILE_BYTES: tl.constexpr,
) -> None:
    """Copy this program's part of a stripe from a row into a slot. Tile t is in stripe t % num_stripes."""
    num_programs = tl.num_programs(0)
    for tensor in range(NUM_TENSORS):
        # The programs rotate with the stripe and the tensor, so that short tensors fall to different programs.
        first_tile = stripe + num_stripes * ((tl.program_id(0) + stripe + tensor) % num_programs)
        num_bytes = tl.load(row_bytes + tensor)
        source = tl.load(sources + tensor) + row * num_bytes
        target = tl.load(targets + tensor) + slot * num_bytes
        is_aligned = (target | source | num_bytes) % 16 == 0
        first_byte = first_tile.to(tl.int64) * TILE_BYTES
        step = (num_stripes * num_programs).to(tl.int64) * TILE_BYTES
        for start in range(first_byte, num_bytes, step):
            length = tl.minimum(num_bytes - start, TILE_BYTES).to(tl.int32)
            copy_tile(target + start, source + start, length, is_aligned, TILE_BYTES)


@triton.jit
def copy_tile(
    target: tl.tensor, source: tl.tensor, length: tl.tensor, is_aligned: tl.tensor, TILE_BYTES: tl.constexpr
) -> None:
    """Copy `length` bytes. The loads bypass the multiprocessor's cache, which could hold a slot's earlier contents."""
    if is_aligned:
        # The hints must follow the casts. Otherwise the accesses are 32 bits wide, not 128.
        source_words = tl.multiple_of(source.to(tl.pointer_type(tl.int32)), 16)
        target_words = tl.multiple_of(target.to(tl.pointer_type(tl.int32)), 16)
        words = tl.arange(0, TILE_BYTES // 4)
        in_bounds = words < length // 16 * 4  # In this form, the compiler sees that words come in fours.
        tl.store(
            target_words + words, tl.load(source_words + words, mask=in_bounds, cache_modifier=".cg"), mask=in_bounds
        )
    else:
        source_bytes = source.to(tl.pointer_type(tl.int8))
        target_bytes = target.to(tl.pointer_type(tl.int8))
        for start in range(0, length, TILE_BYTES // 16):
            offsets = start + tl.arange(0, TILE_BYTES // 16)
            loaded = tl.load(source_bytes + offsets, mask=offsets < length, cache_modifier=".cg")
            tl.store(target_bytes + offsets, loaded, mask=offsets < length)


@triton.jit
def fence(own_flag: tl.tensor, USE_PTX: tl.constexpr) -> None:
    """Order all of this program's earlier accesses before its later ones, as seen from every device."""
    tl.debug_barrier()
    if USE_PTX:
        tl.inline_asm_elementwise("fence.acq_rel.sys; mov.u32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)
    else:
        # Triton has no fence of its own. Peers' flags are read-only, so the atomic goes to this rank's memory.
        tl.atomic_or(own_flag, 0, sem="acq_rel", scope="sys")
    tl.debug_barrier()
