"""The all-to-all backends that the balancer works with, and how many physical experts each can take.

To support a new backend, add it to `BACKENDS`, with a function for its limits if it has any. The backend must treat
every physical expert alike, and send a token for id `i` to rank `i // num_local_experts`, which is how we number the
static experts and the slots. If its buffers grow with the number of experts, count that in worker/memory_footprint.py.
Then add it to docs/support.md and to tests/cuda_platform, where vLLM's own code for it runs on a simulated GPU.

The limits are those of DeepEP at dd758ca and of the FlashInfer that vLLM installs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ultraep_vllm.common.config import MAX_SLOTS
from ultraep_vllm.common.errors import BalancerError
from ultraep_vllm.core.layout import RankCapacity

ALL_GATHER = "allgather_reducescatter"
_RANKS_PER_NODE = 8  # DeepEP's high-throughput mode has one set of kernels up to so many ranks, and another beyond.


def _no_limit(capacity: RankCapacity) -> str | None:
    return None


def _deepep_high_throughput_limit(capacity: RankCapacity) -> str | None:
    if capacity.num_ranks <= _RANKS_PER_NODE and capacity.num_kernel_rows > 128:
        return "at most 128 experts a rank"
    if capacity.num_ranks > _RANKS_PER_NODE and capacity.num_kernel_rows * _RANKS_PER_NODE > 512:
        return "at most 512 experts a node"
    return None


def _deepep_v2_limit(capacity: RankCapacity) -> str | None:
    if capacity.num_kernel_rows > 256 or capacity.num_kernel_rows * capacity.num_ranks > 2048:
        return "at most 256 experts a rank and 2,048 in all"
    return None


def _multiple_of_four_limit(capacity: RankCapacity) -> str | None:
    if capacity.num_kernel_rows * capacity.num_ranks % 4 != 0:
        return "a multiple of 4 experts in all"
    return None


@dataclass(frozen=True)
class Backend:
    """What the balancer must know of an all-to-all backend."""

    # Returns the limit that a capacity breaks, as the words that follow "this backend takes", or None.
    broken_limit: Callable[[RankCapacity], str | None] = _no_limit
    default_slots: int | None = None  # None keeps the usual default.


# The keys are the values of `--all2all-backend`. Any other is refused at start.
BACKENDS = {
    ALL_GATHER: Backend(),
    "deepep_high_throughput": Backend(_deepep_high_throughput_limit),
    # Here each physical expert has room for all ranks' tokens, which takes about ten times its weights. This mode
    # serves decoding, where attention hides only one copy, so further slots would gain nothing.
    "deepep_low_latency": Backend(default_slots=1),
    "deepep_v2": Backend(_deepep_v2_limit),
    "flashinfer_nvlink_one_sided": Backend(),
    "flashinfer_nvlink_two_sided": Backend(_multiple_of_four_limit),
    "flashinfer_all2allv": Backend(_multiple_of_four_limit),
}


def with_default_slots(capacity: RankCapacity, backend: str | None) -> RankCapacity:
    """In this module, a `backend` of None means that the layers use no separate all-to-all."""
    num_slots = BACKENDS[backend].default_slots if backend in BACKENDS else None
    return capacity if num_slots is None else replace(capacity, num_slots=num_slots)


def fit_slots(capacity: RankCapacity, backend: str | None, kernel_name: str, *, may_change_slots: bool) -> RankCapacity:
    """Returns `capacity` with the nearest number of slots that both the backend and the expert kernel take."""
    broken_limit = _broken_limit(capacity, backend, kernel_name)
    allowed = [
        num_slots
        for num_slots in range(1, MAX_SLOTS + 1)
        if _broken_limit(replace(capacity, num_slots=num_slots), backend, kernel_name) is None
    ]
    # Of two numbers that are equally near, the larger wins.
    nearest = min(allowed, key=lambda num_slots: (abs(num_slots - capacity.num_slots), -num_slots), default=None)
    if nearest is None:
        fix = f"use more ranks, another --moe-backend, or --all2all-backend {ALL_GATHER}"
    elif may_change_slots or nearest == capacity.num_slots:
        return replace(capacity, num_slots=nearest)
    else:
        fix = f"set 'slots' to {nearest}"
    raise BalancerError(
        f"{broken_limit}, and with slots each of the {capacity.num_ranks} ranks has {capacity.num_kernel_rows}: {fix}"
    )


def _broken_limit(capacity: RankCapacity, backend: str | None, kernel_name: str) -> str | None:
    if backend in BACKENDS:
        limit = BACKENDS[backend].broken_limit(capacity)
        if limit:
            return f"{backend} takes {limit}"
    if kernel_name.startswith("TrtLlm"):
        limit = _multiple_of_four_limit(capacity)
        if limit:
            return f"{kernel_name} takes {limit}"
    return None
