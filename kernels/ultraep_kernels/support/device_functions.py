"""Triton functions that several kernels call."""

from ultraep_kernels.support.triton_import import tl, triton


@triton.jit
def is_last_to_arrive(num_arrived: tl.tensor, num_programs: tl.tensor) -> tl.tensor:
    """Whether this program is the last of its launch to get here. That one can finish up, which saves a second launch.

    The last program sees all that the others wrote before they arrived.
    num_arrived: points to a counter, which is 0 between launches.
    """
    # One thread arrives for the whole program, so the other threads' stores must be done.
    tl.debug_barrier()
    is_last = tl.atomic_add(num_arrived, 1, sem="acq_rel") == num_programs - 1
    tl.store(num_arrived, 0, mask=is_last)
    return is_last


@triton.jit
def expert_time(load: tl.tensor, read_cost: tl.tensor) -> tl.tensor:
    """A physical expert with any load takes at least as long as reading its weights."""
    return tl.where(load > 0, tl.maximum(load, read_cost), 0)
