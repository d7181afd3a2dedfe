"""The counts that the kernels leave on the device, and their way to the host."""

from collections import deque
from typing import Any, NamedTuple, Self

import torch

from ultraep_kernels.support.jit import cached_njit
from ultraep_vllm.common.arrays import Int32Array
from ultraep_vllm.core.layout import LayoutState
from ultraep_vllm.distributed.group import AllReduce

_TIMED_LAYER_STRIDE = 8  # Timing a layer takes two launches.


class Download:
    """A buffer on the host for one tensor, and the copy into it, which is queued in stream order."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        with torch.inference_mode(False):  # A trainer may evaluate first, and then use the buffer again to train.
            self._copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        self._array = self._copy.numpy()
        self.address = self._copy.data_ptr()
        self._copied = torch.cuda.Event(blocking=True) if tensor.is_cuda else None
        self.is_in_use = False  # The reader clears this, so that the buffer can take another copy.

    def start(self) -> Self:
        self.is_in_use = True
        self._copy.copy_(self._tensor, non_blocking=True)
        if self._copied is not None:
            self._copied.record()
        return self

    def is_done(self) -> bool:
        return self._copied is None or self._copied.query()

    def wait(self) -> Int32Array:
        """This waits for the device, so call it in another thread than the step's."""
        if self._copied is not None:
            self._copied.synchronize()
        return self._array


class _DownloadPool:
    """Allocating a buffer takes a step longer than copying into it. The downloads must be read in order."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._downloads = deque[Download]()

    def start(self) -> Download:
        is_oldest_free = bool(self._downloads) and not self._downloads[0].is_in_use
        self._downloads.append(self._downloads.popleft() if is_oldest_free else Download(self._tensor))
        return self._downloads[-1].start()


class Counts(NamedTuple):
    """The int32 parts of one buffer, so that one copy takes them all to the host."""

    load: Any  # [layers, static ids]: the load of all ranks in the planned layers.
    source: Any  # [layers, ranks, slots]: the static id that each slot copies under the plan, or -1.
    quota: Any  # [layers, ranks, slots]: the load that each slot takes under the plan.
    table_pairs: Any  # [layers, ranks, static + slots]: the load that all ranks have remapped by the table.
    ticks: Any  # [ranks, 1 + timed layers]: each rank's time for the step, and for its experts in those layers.
    wanted_intervals: Any  # [ranks]: the number of batches that each rank's host needs for one forecast.


def split_counts(buffer: Any, num_layers: int, num_ranks: int, num_static: int, num_slots: int) -> Counts:
    """The parts of a tensor or an array."""
    load_end = num_layers * num_ranks * num_static
    source_end = load_end + num_layers * num_ranks * num_slots
    quota_end = source_end + num_layers * num_ranks * num_slots
    pairs_end = quota_end + num_layers * num_ranks * (num_static + num_slots)
    return Counts(
        buffer[:load_end].reshape(num_layers, num_ranks * num_static),
        buffer[load_end:source_end].reshape(num_layers, num_ranks, num_slots),
        buffer[source_end:quota_end].reshape(num_layers, num_ranks, num_slots),
        buffer[quota_end:pairs_end].reshape(num_layers, num_ranks, num_static + num_slots),
        buffer[pairs_end:-num_ranks].reshape(num_ranks, -1),
        buffer[-num_ranks:],
    )


def timed_layers(num_layers: int) -> range:
    """The layers whose experts are timed in a large batch. In a small one, only the first of these is."""
    return range(min(num_layers, _TIMED_LAYER_STRIDE) // 2, num_layers, _TIMED_LAYER_STRIDE)


compiled_split_counts = cached_njit()(split_counts)


class DeviceCounters:
    """One remapper's counts.

    pairs: int32 [2, layers, ranks, static + slots], the load that this rank has remapped by the table. Index 0 sums
        the small batches that are not yet recorded, and index 1 is the current large batch.
    own_ticks: int32 [2, 1 + timed layers], this rank's row of `Counts.ticks` for the same batches.
    """

    def __init__(self, state: LayoutState, rank: int, all_reduce: AllReduce | None) -> None:
        """`all_reduce` sums over the ranks between steps. It is None if that is not needed."""
        capacity = state.capacity
        num_ranks = capacity.num_ranks
        shape = (state.num_layers, num_ranks, capacity.num_static + capacity.num_slots)
        num_pairs = shape[0] * shape[1] * shape[2]
        num_ticks = num_ranks * (1 + len(timed_layers(state.num_layers)))
        num_in_plans = state.num_layers * num_ranks * (capacity.num_static + 2 * capacity.num_slots)
        self._all_reduce = all_reduce or _copy
        self._buffer = state.logical_to_home.new_zeros(num_in_plans + num_pairs + num_ticks + num_ranks)
        self.counts = split_counts(self._buffer, state.num_layers, num_ranks, capacity.num_static, capacity.num_slots)
        self.counts.source.fill_(-1)
        self._summed = self._buffer[num_in_plans:]

        # One all-reduce carries a batch's pairs, its ticks and the wanted intervals.
        local = self._buffer.new_zeros(2, len(self._summed))
        self.pairs = local[:, :num_pairs].unflatten(1, shape)
        self.own_ticks = local[:, num_pairs:-num_ranks].unflatten(1, (num_ranks, -1))[:, rank]
        self._small, self._large = local.unbind()
        self._small_counts, self._large_counts = local[:, :-num_ranks].unbind()
        self._own_wanted_interval = self._large[num_pairs + num_ticks + rank]
        self._downloads = _DownloadPool(self._buffer)

    def clear(self) -> None:
        self._small_counts.zero_()
        self._large_counts.zero_()

    def want_interval(self, num_batches: int) -> None:
        """Tell the other ranks this with every large batch from now on."""
        self._own_wanted_interval.fill_(num_batches)

    def take_large_batch(self) -> Download:
        """A collective. It gives the buffer of `split_counts`, and starts counting from zero."""
        self._all_reduce(self._large, self._summed)
        self._large_counts.zero_()
        return self._downloads.start()

    def take_small_batches(self) -> Download:
        """A collective. As `take_large_batch`, but only `table_pairs` and `ticks` are about these batches."""
        self._all_reduce(self._small, self._summed)
        self._small_counts.zero_()
        return self._downloads.start()


def _copy(local: torch.Tensor, total: torch.Tensor) -> None:
    total.copy_(local)
