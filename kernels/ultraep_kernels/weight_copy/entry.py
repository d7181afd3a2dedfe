"""The weight copy's entry point. It checks the arguments, and calls the Triton kernel or the CPU implementation."""

from collections.abc import Callable

import numpy as np
import torch

from ultraep_kernels.support.backend import Backend, compiled_for, uses_triton
from ultraep_kernels.support.checks import check_rank, check_table
from ultraep_kernels.support.launch import KernelLauncher, Stream
from ultraep_kernels.support.triton_import import triton
from ultraep_kernels.weight_copy.cpu import copy_weights_on_cpu
from ultraep_kernels.weight_copy.gpu import weight_copy_kernel
from ultraep_kernels.weight_copy.state import MAX_PROGRAMS, TILE_BYTES, SlotBank, WeightAddresses

NUM_WARPS = 16
MAX_WARP_SIZE = 64  # AMD's.
# A matrix product cannot share a multiprocessor with a program, so a prefetch takes few. 16 keep 1 MiB in flight,
# which is 370 GB/s for a latency of 2.8 us. `make gpu-check` sweeps the number.
PREFETCH_PROGRAMS = 16
ON_DEMAND_PROGRAMS = 64  # An on-demand copy has the GPU almost to itself.

WeightCopy = Callable[[torch.Tensor, int, Stream], None]


def bind_weight_copy(
    addresses: WeightAddresses,
    bank: SlotBank,
    *,
    rank: int,
    layer: int | None = None,
    is_prefetch: bool = False,
    spins: int = 256,
    tile_bytes: int = TILE_BYTES,
    backend: Backend | None = None,
) -> WeightCopy:
    """Returns `fill(wanted, num_programs, stream)`, which copies static expert `wanted[rank, s]` into slot s.

    wanted: int32 [ranks, slots] of static ids. -1 leaves a slot as it is. It must not change until the copy is done.
    num_programs: 1 to MAX_PROGRAMS. To relay, this and `tile_bytes` must be the same on all ranks.
    layer: a slot that already holds the wanted expert of this layer is not filled again. With None, every slot is.
    is_prefetch: copy as `state.py` describes a prefetch. A slot with -1 then counts as empty.
    spins: how often a relay polls a peer's flag before it reads from the home. On a CPU, it sleeps between polls.
    """
    num_ranks, num_tensors = addresses.static_at.shape
    num_slots = bank.held.shape[1]
    num_static = addresses.num_static
    device = addresses.static_at.device
    check_table("the bank's table", bank.held, (num_ranks, num_slots), device)
    check_rank(rank, num_ranks)
    if not 1 <= spins < 2**31 or not 16 <= tile_bytes <= TILE_BYTES or tile_bytes.bit_count() != 1:
        raise ValueError(f"need 1 or more spins and tiles of 16, 32, ... {TILE_BYTES} bytes, got {spins}, {tile_bytes}")
    first_key = -1 if layer is None else addresses.first_key(layer)

    if not uses_triton(device, backend):
        static_addresses = addresses.static_at.numpy()
        slot_addresses = addresses.slots_at.numpy()
        row_bytes = addresses.row_bytes_on_device.numpy()
        held = bank.held.numpy()
        progress = bank.progress.numpy()
        flags = np.empty(0, np.int64) if bank.flags is None else bank.flags.numpy()
        missed = bank.missed.numpy()
        return lambda wanted, num_programs, stream: copy_weights_on_cpu(
            wanted.numpy(),
            static_addresses,
            slot_addresses,
            row_bytes,
            held,
            progress,
            flags,
            missed,
            first_key,
            is_prefetch,
            num_static,
            rank,
            spins,
            tile_bytes,
        )

    launch = KernelLauncher(
        weight_copy_kernel,
        NUM_WARPS,
        static_at=addresses.static_at,
        slots_at=addresses.slots_at,
        row_bytes=addresses.row_bytes_on_device,
        held=bank.held,
        progress=bank.progress,
        flags=bank.flags,
        missed=bank.missed,
        first_key=first_key,
        is_prefetch=int(is_prefetch),
        rank=rank,
        spins=spins,
        NUM_RANKS=num_ranks,
        NUM_STATIC=num_static,
        NUM_SLOTS=num_slots,
        NUM_TENSORS=num_tensors,
        TILE_BYTES=tile_bytes,
        # With fewer entries than threads, each warp would read the flags for itself, and the warps could disagree.
        ENTRY_BLOCK=max(triton.next_power_of_2(num_ranks * num_slots), MAX_WARP_SIZE * NUM_WARPS),
        USE_PTX=compiled_for() == "cuda",
    )

    def fill(wanted: torch.Tensor, num_programs: int, stream: Stream) -> None:
        assert 1 <= num_programs <= MAX_PROGRAMS
        launch((num_programs, 1, 1), stream, wanted)

    return fill
