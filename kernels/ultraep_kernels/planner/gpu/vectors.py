"""Helpers on vectors, which all the steps share."""

from ultraep_kernels.planner import search
from ultraep_kernels.support.triton_import import tl, triton


@triton.jit
def pick(table: tl.tensor, is_chosen: tl.tensor) -> tl.tensor:
    """The largest of the chosen entries, or 0 if there is none or it is negative."""
    return tl.max(tl.where(is_chosen, table, 0))


@triton.jit
def first_of(index: tl.tensor, is_chosen: tl.tensor) -> tl.tensor:
    """The lowest of the chosen indices, or INT_MAX if there is none."""
    return tl.min(tl.where(is_chosen, index, search.INT_MAX))


@triton.jit
def pack(key: tl.tensor, index: tl.tensor, INDEX_BITS: tl.constexpr) -> tl.tensor:
    """One maximum over the results finds the largest key and its lowest index."""
    return (key << INDEX_BITS) + ((1 << INDEX_BITS) - 1 - index)


@triton.jit
def unpack_index(packed: tl.tensor, INDEX_BITS: tl.constexpr) -> tl.tensor:
    return ~packed & ((1 << INDEX_BITS) - 1)


@triton.jit
def divide(index: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    """The index is not negative, and unsigned division takes fewer instructions."""
    return (index.to(tl.uint32) // DIVISOR).to(tl.int32)


@triton.jit
def shift_to_fit(value: tl.tensor, NUM_BITS: tl.constexpr) -> tl.tensor:
    """The least shift to the right after which `value` has at most NUM_BITS bits. Each lane tries one shift."""
    shifts = tl.arange(0, search.WARP_SIZE)
    is_too_small = (value >> NUM_BITS >> shifts) != 0
    return tl.sum(is_too_small.to(tl.int32))


@triton.jit
def movable_load(load: tl.tensor, room: tl.tensor, read_cost: tl.tensor) -> tl.tensor:
    """How much of a physical expert's load can move into `room`: all of it, or a part that leaves it a read.

    The caller must check that a part is large enough to move.
    """
    return tl.where(load <= room, load, tl.minimum(room, load - read_cost))


@triton.jit
def add_to(counters: tl.tensor, amount: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Add to counters in the program's own memory, which several lanes may share. Returns their earlier values."""
    return tl.atomic_add(counters, amount, mask=mask, sem="relaxed", scope="cta")
