"""GPU memory shared between processes, through the CUDA driver's virtual memory API.

Plain CUDA IPC handles and torch's symmetric memory cannot map one allocation behind many others, which is how every
layer's tensor ends in the same slots.
"""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace

import torch
from cuda.bindings import driver

from ultraep_vllm.runtime.driver import call
from ultraep_vllm.runtime.memory.segment import Mapping, Segment, round_up

_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_call = partial(
    call,
    fix="The GPUs of a domain need peer access (see `nvidia-smi topo -p2p r`), and each process must be able to open "
    "all of them",
)


class CudaAllocator:
    def __init__(self, device: torch.device) -> None:
        self._device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        torch.cuda.synchronize(self._device)  # creates the context that the driver calls need
        self._properties, self._access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.requestedHandleTypes = _DESCRIPTOR
        for location in (self._properties.location, self._access.location):
            location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, self._device.index
        # Not every driver grants read-only access to a peer, so every mapping is writable.
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        smallest = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.granule: int = _call(driver.cuMemGetAllocationGranularity, self._properties, smallest)

    def create(self, nbytes: int) -> Segment:
        nbytes = round_up(nbytes, self.granule)
        handle = _call(driver.cuMemCreate, nbytes, self._properties, 0)
        try:
            return Segment(int(_call(driver.cuMemExportToShareableHandle, handle, _DESCRIPTOR, 0)), nbytes)
        finally:
            _call(driver.cuMemRelease, handle)  # the descriptor keeps the memory

    def map(self, segments: Sequence[Segment], *, writable: bool) -> Mapping:
        nbytes, device = sum(segment.nbytes for segment in segments), self._device
        start, mapped = int(_call(driver.cuMemAddressReserve, nbytes, 0, 0, 0)), list[tuple[int, int]]()

        def unmap() -> None:
            torch.cuda.synchronize(device)
            for place in mapped:
                _call(driver.cuMemUnmap, *place)
            _call(driver.cuMemAddressFree, start, nbytes)

        mapping = Mapping(start, nbytes, unmap)
        for segment in segments:
            place = start + sum(size for _, size in mapped), segment.nbytes
            handle = _call(driver.cuMemImportFromShareableHandle, segment.descriptor, _DESCRIPTOR)
            try:
                _call(driver.cuMemMap, *place, 0, handle, 0)
            finally:
                _call(driver.cuMemRelease, handle)  # the mapping keeps the memory
            mapped.append(place)
        _call(driver.cuMemSetAccess, start, nbytes, [self._access], 1)
        return mapping

    def view(self, mapping: Mapping) -> torch.Tensor:
        interface = {"shape": (mapping.nbytes,), "typestr": "|u1", "data": (mapping.address, False), "version": 2}
        # Without a device, torch would copy the memory to its default one.
        return torch.as_tensor(
            SimpleNamespace(__cuda_array_interface__=interface, mapping=mapping), device=self._device
        )

    def trim(self) -> None:
        torch.cuda.empty_cache()
