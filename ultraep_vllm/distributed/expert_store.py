"""Keep every layer's expert weights in memory that the other ranks of the domain can read.

vLLM's expert kernel needs a weight tensor's rows at consecutive addresses: the static experts, and then the replica
slots. Only one layer uses its slots at a time, so virtual memory maps the same slots behind every layer's tensor:

    layer 0's w13:   [ static experts of layer 0 | slots ]
    layer 1's w13:   [ static experts of layer 1 | slots ]    <- The same physical memory as in layer 0.

Small tensors, such as scales, are packed into one segment for each layer, and keep slots of their own. Under
Waterfill, the shared expert's rows come before the static experts.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ultraep_kernels.weight_copy import SlotBank, WeightAddresses
from ultraep_vllm.common.arrays import Int32Array
from ultraep_vllm.common.errors import BalancerError
from ultraep_vllm.core.layout import LayoutState
from ultraep_vllm.distributed.group import ExpertParallelGroup
from ultraep_vllm.distributed.memory.segment import round_up
from ultraep_vllm.distributed.memory.shared import SharedMemory

_ALIGNMENT = 256  # CUDA's own allocator aligns to this many bytes, so expert kernels may assume it.
_NAN_BYTE = 0xFF  # A value made of these bytes is NaN in every float format that has a NaN.


class _Location(NamedTuple):
    """A position in a rank's shared memory. It means the same on every rank."""

    segment: int
    offset: int


@dataclass(frozen=True)
class _TensorLocation:
    """Where the rows of one weight tensor are."""

    static: _Location
    slots: _Location  # The slots of the first bank. Those of the other banks follow.
    row_bytes: int


class _Allocation(NamedTuple):
    """The shared memory of one weight tensor."""

    location: _TensorLocation
    memory: torch.Tensor  # uint8 [rows * row bytes]


class ExpertStore:
    """One rank's expert weights and replica slots. Call `add_layer` as each layer is loaded, and then `connect`."""

    def __init__(self, layout_state: LayoutState, group: ExpertParallelGroup, domain_size: int | None = None) -> None:
        self.layout_state = layout_state
        self.group = group
        self.domain_size = group.size if domain_size is None else domain_size
        # For each layer, its weight tensors as uint8 [rows, row bytes].
        self.tensors: list[list[torch.Tensor]] = []
        # `connect` fills these two with what the copy kernel needs. `addresses` is indexed by [bank][layer].
        self.addresses: list[list[WeightAddresses]] = []
        self.banks: list[SlotBank] = []
        # Each `ReplicaSlots` adds its `wait` here, which waits for its copies on the side stream.
        self.copy_waits: list[Callable[[], None]] = []

        self._capacity = layout_state.capacity
        self._memory = SharedMemory(group, self.domain)
        self._locations: list[list[_TensorLocation]] = []  # For each tensor in `tensors`.
        # Tensors share a segment of slots if they have the same index in their layers, and the same row bytes.
        self._slot_segments: dict[tuple[int, int], int] = {}
        self._relay_flags: list[torch.Tensor] = []  # This rank's, for each bank.
        # While the store sleeps, this holds each tensor's static experts and their copy on the host.
        self._saved: list[tuple[torch.Tensor, torch.Tensor]] | None = None

    @property
    def nbytes(self) -> int:
        """The physical memory that the store takes on this rank, padding included."""
        return sum(self._memory.sizes)

    @property
    def domain(self) -> range:
        """The ranks whose memory this rank reads, itself included."""
        first_rank = self.group.rank - self.group.rank % self.domain_size
        return range(first_rank, first_rank + self.domain_size)

    def neighbours(self, distance: int) -> torch.Tensor:
        """int64 [ranks]: for each rank, the rank `distance` after it in its domain, wrapping round at the end."""
        ranks_by_domain = torch.arange(self.group.size).view(-1, self.domain_size)
        return ranks_by_domain.roll(-distance, 1).view(-1)

    def add_layer(self, tensors: Sequence[torch.Tensor]) -> None:
        """Move a layer's tensors, each [local experts, ...], into the store. The slots' contents are not kept.

        The tensors are changed in place, so whoever holds one of them now sees the shared memory.
        """
        # Tensors that are views of the same memory are stored, and later copied, only once.
        aliases: dict[tuple[int, int], list[torch.Tensor]] = {}
        for tensor in tensors:
            key = (tensor.data_ptr(), self._checked_row_bytes(tensor))
            aliases.setdefault(key, []).append(tensor)

        allocations = self._allocate_layer([row_bytes for _, row_bytes in aliases])
        capacity = self._capacity
        stored_tensors = [allocation.memory.view(capacity.num_kernel_rows, -1) for allocation in allocations]
        self._locations.append([allocation.location for allocation in allocations])
        self.tensors.append([stored[capacity.num_shared :] for stored in stored_tensors])

        num_kept = capacity.num_shared + capacity.num_static
        for views, stored in zip(aliases.values(), stored_tensors, strict=True):
            stored[:num_kept].copy_(as_byte_rows(views[0])[:num_kept])
            for tensor in views:
                tensor.data = stored.view(-1).view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
        self._memory.allocator.trim()

    def connect(self, *, relay: bool, timeout: float) -> None:
        """Map the weights of every rank in the domain. Every rank calls this, after it has added the same layers.

        relay: whether a rank may copy an expert from another rank's slot, to spare the link of the expert's home.
        """
        capacity = self._capacity
        self.group.require_same((capacity, self._locations), "hold different experts: give all the same flags")

        flag_segments = []
        if relay:
            flag_bytes = SlotBank.flag_bytes(capacity.num_slots)
            flag_segments = [self._memory.create(flag_bytes) for _ in range(capacity.num_banks)]
        self._relay_flags = [self._memory.view(segment).zero_() for segment in flag_segments]
        synchronize(self.group.device)  # Peers may read this memory as soon as it is shared.
        # The addresses of ranks outside the domain are null. No plan copies from such a rank.
        segment_addresses = self._memory.share(timeout)

        self.addresses = []
        self.banks = []
        for bank in range(capacity.num_banks):
            self.addresses.append([self._weight_addresses(segment_addresses, layer, bank) for layer in self._locations])
            flag_addresses = None
            if relay:
                flag_addresses = self._address_table(segment_addresses, [_Location(flag_segments[bank], 0)]).view(-1)
            self.banks.append(SlotBank(capacity.num_ranks, capacity.num_slots, self.group.device, flag_addresses))

    @contextmanager
    def rewriting(self, physical_to_logical: Int32Array, first_layer: int = 0) -> Iterator[None]:
        """In this block, the caller overwrites its static experts to match a new layout, as `publish` takes it.

        Every rank calls this between the same two steps. The new layout is published when the block ends.
        """
        # No rank may overwrite a static expert while another rank still copies from it.
        self.finish_copies()
        self.group.fence()
        yield
        self.layout_state.publish(physical_to_logical, first_layer)
        self._forget_slot_contents()
        # No rank may copy a static expert before its owner has written it.
        self.group.fence()

    def finish_copies(self) -> None:
        """Make this rank's next work wait for the copies that it has started."""
        for wait in self.copy_waits:
            wait()

    def sleep(self, discarded: Collection[int] = ()) -> None:
        """Save the static experts on the host, and free the shared memory.

        discarded: the `data_ptr()` of each tensor that need not be saved, as in vLLM's sleep level 2.
        """
        if self._saved is not None:
            return
        self.finish_copies()
        saved = []
        for stored in self._all_tensors():
            static_rows = stored[: self._capacity.num_static]
            if static_rows.data_ptr() not in discarded:
                saved.append((static_rows, static_rows.to("cpu", copy=True)))
        self._saved = saved
        synchronize(self.group.device)
        self._memory.drop()

    def wake(self) -> None:
        """Restore the saved weights. Every tensor keeps its address, so captured CUDA graphs stay valid.

        This is no collective. The other ranks can read the new memory only after `reconnect`.
        """
        if self._saved is None:
            return
        self._memory.renew()
        for tensor in self._relay_flags + self._all_tensors():
            tensor.zero_()
        for static_rows, host_copy in self._saved:
            static_rows.copy_(host_copy)
        self._saved = None
        self._forget_slot_contents()
        synchronize(self.group.device)
        self._memory.allocator.trim()

    def reconnect(self, timeout: float) -> None:
        """Map the other ranks' weights again. Every rank calls this before its first copy after a sleep."""
        is_awake = self._saved is None
        self.group.require_same(
            (is_awake, self._memory.is_shared), "did not both sleep and wake: send every such call to all ranks"
        )
        if not self._memory.is_shared:
            self._memory.share(timeout)

    def poison(self, layer: int, bank: int = 0) -> None:
        """Fill a bank's slots with NaN, so that a missing copy shows in the results."""
        if self.banks:  # There are none before `connect`.
            self.banks[bank].forget()
        first_slot = self._capacity.first_slot(bank)
        for stored in self.tensors[layer]:
            stored.narrow(0, first_slot, self._capacity.num_slots).fill_(_NAN_BYTE)

    def _all_tensors(self) -> list[torch.Tensor]:
        return [stored for layer in self.tensors for stored in layer]

    def _forget_slot_contents(self) -> None:
        """Make the copy kernel treat every slot as empty."""
        for bank in self.banks:
            bank.forget()

    def _checked_row_bytes(self, tensor: torch.Tensor) -> int:
        """The bytes of one expert. The copy kernel moves raw bytes, so a row may be transposed, but not padded."""
        num_rows = self._capacity.num_kernel_rows
        row = tensor[0]
        row_span = 1 + sum((size - 1) * stride for size, stride in zip(row.shape, row.stride(), strict=True))
        is_dense = row_span == row.numel() and tensor.stride(0) == row.numel()
        if len(tensor) != num_rows or not is_dense:
            raise BalancerError(
                f"an expert tensor of shape {tuple(tensor.shape)} and strides {tensor.stride()} is not {num_rows} "
                "experts laid end to end, so it cannot travel between ranks: choose another --moe-backend"
            )
        return row.nbytes

    def _allocate_layer(self, all_row_bytes: Sequence[int]) -> list[_Allocation]:
        """Memory for each tensor of one layer, from the bytes of each tensor's rows."""
        allocations = {}
        small_tensors = {}
        for index, row_bytes in enumerate(all_row_bytes):
            if self._can_share_slots(row_bytes):
                allocations[index] = self._allocate_with_shared_slots(index, row_bytes)
            else:
                small_tensors[index] = row_bytes
        if small_tensors:
            allocations.update(self._allocate_packed(small_tensors))
        return [allocations[index] for index in range(len(all_row_bytes))]

    def _can_share_slots(self, row_bytes: int) -> bool:
        capacity = self._capacity
        # Sharing costs up to a granule of padding in each layer, so it saves nothing unless the slots are larger.
        is_large = capacity.num_banks * capacity.num_slots * row_bytes >= self._memory.allocator.granule
        # The static experts end at the end of their segment, so their size decides how the tensor is aligned.
        is_aligned = (capacity.num_shared + capacity.num_static) * row_bytes % _ALIGNMENT == 0
        return is_large and is_aligned

    def _allocate_with_shared_slots(self, index: int, row_bytes: int) -> _Allocation:
        """A new segment for the static experts, with the slots that all layers share mapped right behind it."""
        capacity = self._capacity
        shared_bytes = capacity.num_shared * row_bytes
        static_bytes = shared_bytes + capacity.num_static * row_bytes
        slot_bytes = capacity.num_banks * capacity.num_slots * row_bytes
        if (index, row_bytes) not in self._slot_segments:
            self._slot_segments[index, row_bytes] = self._memory.create(slot_bytes)
        slot_segment = self._slot_segments[index, row_bytes]
        static_segment = self._memory.create(static_bytes)

        # The padding comes first, so that the static experts end exactly where the slots begin.
        start = self._memory.sizes[static_segment] - static_bytes
        memory = self._memory.view(static_segment, slot_segment)[start : start + static_bytes + slot_bytes]
        location = _TensorLocation(
            _Location(static_segment, start + shared_bytes), _Location(slot_segment, 0), row_bytes
        )
        return _Allocation(location, memory)

    def _allocate_packed(self, index_to_row_bytes: dict[int, int]) -> dict[int, _Allocation]:
        """One segment for all of a layer's small tensors, each with slots of its own."""
        num_rows = self._capacity.num_kernel_rows
        total_bytes = sum(round_up(num_rows * row_bytes, _ALIGNMENT) for row_bytes in index_to_row_bytes.values())
        segment = self._memory.create(total_bytes)
        memory = self._memory.view(segment).zero_()

        allocations = {}
        start = 0
        for index, row_bytes in index_to_row_bytes.items():
            tensor_bytes = num_rows * row_bytes
            static_start = start + self._capacity.num_shared * row_bytes
            slots_start = static_start + self._capacity.num_static * row_bytes
            location = _TensorLocation(_Location(segment, static_start), _Location(segment, slots_start), row_bytes)
            allocations[index] = _Allocation(location, memory[start : start + tensor_bytes])
            start += round_up(tensor_bytes, _ALIGNMENT)
        return allocations

    def _weight_addresses(
        self, segment_addresses: torch.Tensor, layer: Sequence[_TensorLocation], bank: int
    ) -> WeightAddresses:
        """Where the copy kernel finds every rank's static experts of one layer, and every rank's slots of one bank."""
        slot_locations = []
        for tensor in layer:
            bank_offset = bank * self._capacity.num_slots * tensor.row_bytes
            slot_locations.append(_Location(tensor.slots.segment, tensor.slots.offset + bank_offset))
        static_table = self._address_table(segment_addresses, [tensor.static for tensor in layer])
        slot_table = self._address_table(segment_addresses, slot_locations)
        row_bytes = tuple(tensor.row_bytes for tensor in layer)
        return WeightAddresses(static_table, slot_table, row_bytes, self._capacity.num_static)

    def _address_table(self, segment_addresses: torch.Tensor, locations: Sequence[_Location]) -> torch.Tensor:
        """int64 [ranks, locations], on the device: the address in this process of each location on each rank."""
        columns = [segment_addresses[:, location.segment] + location.offset for location in locations]
        return torch.stack(columns, 1).to(self.group.device)


def as_byte_rows(tensor: torch.Tensor) -> torch.Tensor:
    """The memory of a tensor whose rows lie end to end, as uint8 [rows, row bytes]."""
    flat = tensor.data.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).view(len(tensor), -1)


def synchronize(device: torch.device) -> None:
    """Block the host until the device is idle. A CPU has no queue of work to wait for."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
