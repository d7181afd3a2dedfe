"""Add one batch, with all its layers, to counters that stay on the device."""

from collections.abc import Callable
from functools import partial

import numba
import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from ultraep_kernels.arrival import is_last_to_arrive
from ultraep_kernels.backend import Backend, uses_triton
from ultraep_kernels.checks import check_table
from ultraep_kernels.launch import Launch
from ultraep_kernels.planner.search import RELAYED_ROUNDS
from ultraep_kernels.tables import Plan

# A ledger's sums start with these. Then come each position's load and shed load, and each rank's borrowed load.
FIELDS = (
    "batches",
    "imbalance_before",
    "imbalance_planned",
    "busiest_before",
    "busiest_planned",
    "left_alone",
    "copies",
    "prefetches",
    "copy_rounds",
)
IMBALANCE_UNIT = 2**20  # imbalances are summed in fixed point
WARPS = 8


class Ledger:
    """Every layer's counters. `shape` is layers, ranks, homes and slots."""

    def __init__(self, shape: tuple[int, int, int, int], capacity: int, device: torch.device | str) -> None:
        layers, ranks, homes, slots = shape
        positions, zeros = ranks * homes, partial(torch.zeros, device=device)
        self.sums = zeros(layers, len(FIELDS) + 2 * positions + ranks, dtype=torch.int64)
        # Batch n is in row n % capacity: its load, slot_expert, slot_quota, and what was prefetched. The row of the
        # next batch holds nothing of use.
        self.recent = zeros(layers, capacity, positions + 3 * ranks * slots, dtype=torch.int32)
        self.progress = zeros(3, dtype=torch.int64)  # the batches; the programs done; whether any layer had load
        self.history = zeros(layers, positions, dtype=torch.int32)  # a moving average of the load
        # The load to prefetch for: the history, or none if the layer or the one before it had no load in this batch.
        self.outlook = zeros(layers, positions, dtype=torch.int32)


def bind_record(
    load: torch.Tensor, plans: Plan, predicted: torch.Tensor, ledger: Ledger, backend: Backend | None = None
) -> Callable[[], None]:
    """Returns `record()`, which adds one batch to the ledger and then clears `load`.

    load: int32 [layers, positions]. A layer with no load is not counted, nor is a batch with none.
    plans: each layer's.
    predicted: int32 [layers, ranks, slots], what was prefetched for each layer if the one before it had load.
    """
    (layers, ranks, slots), positions = predicted.shape, load.shape[-1]
    check_table("load", load, tuple(ledger.history.shape), ledger.sums.device)
    tables = {"slot_expert": plans.slot_expert, "slot_quota": plans.slot_quota, "predicted": predicted}
    for name, table in tables.items():
        check_table(name, table, (len(load), ranks, slots), load.device)
    tables |= vars(ledger)
    if not uses_triton(load.device, backend):
        return partial(record_twin, load.numpy(), **{name: table.numpy() for name, table in tables.items()})
    launch = Launch(
        record_kernel,
        WARPS,
        **tables,
        capacity=ledger.recent.shape[1],
        RANKS=ranks,
        HOMES=positions // ranks,
        SLOTS=slots,
        RANK_BLOCK=triton.next_power_of_2(ranks),
        HOME_BLOCK=triton.next_power_of_2(positions // ranks),
        SLOT_BLOCK=triton.next_power_of_2(slots),
        FIELD_COUNT=len(FIELDS),
        UNIT=IMBALANCE_UNIT,
        RELAYED_ROUNDS=RELAYED_ROUNDS,
    )
    return partial(launch, (layers, 1, 1), None, load)


@numba.njit(nogil=True, cache=True)
def record_twin(
    loads: NDArray[np.int32],
    slot_expert: NDArray[np.int32],
    slot_quota: NDArray[np.int32],
    predicted: NDArray[np.int32],
    sums: NDArray[np.int64],
    recent: NDArray[np.int32],
    progress: NDArray[np.int64],
    history: NDArray[np.int32],
    outlook: NDArray[np.int32],
) -> None:
    nothing = np.full_like(predicted[0], -1)
    for layer, load in enumerate(loads):
        tables = nothing, np.zeros_like(nothing), nothing
        outlook[layer] = 0
        if load.any():
            is_prefetched = layer > 0 and loads[layer - 1].any()
            tables = slot_expert[layer], slot_quota[layer], predicted[layer] if is_prefetched else nothing
            _add_layer(load, *tables, sums[layer])
            history[layer] = (history[layer].astype(np.int64) + load + 1) // 2
            outlook[layer] = history[layer] * is_prefetched
        row = np.concatenate((load, tables[0].ravel(), tables[1].ravel(), tables[2].ravel()))
        recent[layer, progress[0] % recent.shape[1]] = row
    progress[0] += loads.any()
    loads[:] = 0


@numba.njit(nogil=True, cache=True)
def _add_layer(
    load: NDArray[np.int32],
    slot_expert: NDArray[np.int32],
    slot_quota: NDArray[np.int32],
    resident: NDArray[np.int32],
    sums: NDArray[np.int64],
) -> None:
    ranks, slots = resident.shape
    positions, homes = len(load), len(load) // ranks
    before = np.zeros(ranks, np.int64)
    for position in range(positions):
        before[position // homes] += load[position]
    total = before.sum()
    loads, shed, borrowed = len(FIELDS), len(FIELDS) + positions, len(FIELDS) + 2 * positions  # offsets in `sums`
    after, sent, received = before.copy(), np.zeros(ranks, np.int64), np.zeros(ranks, np.int64)
    moved = prefetches = 0
    for rank in range(ranks):
        for slot in range(slots):
            position, quota = slot_expert[rank, slot], slot_quota[rank, slot]
            prefetches += resident[rank, slot] >= 0
            if position >= 0:
                moved += quota
                after[rank] += quota
                after[position // homes] -= quota
                sums[shed + position] += quota
                sums[borrowed + rank] += quota
                if position != resident[rank, slot]:
                    sent[position // homes] += 1
                    received[rank] += 1
    sums[loads:shed] += load
    sums[0] += 1
    sums[1] += before.max() * ranks * IMBALANCE_UNIT // total
    sums[2] += after.max() * ranks * IMBALANCE_UNIT // total
    sums[3] += before.max()
    sums[4] += after.max()
    sums[5] += moved == 0
    sums[6] += received.sum()
    sums[7] += prefetches
    sums[8] += max(min(sent.max(), RELAYED_ROUNDS), received.max())


@triton.jit(do_not_specialize=["loads", "capacity"])
def record_kernel(
    loads: tl.tensor,
    slot_expert: tl.tensor,
    slot_quota: tl.tensor,
    predicted: tl.tensor,
    sums: tl.tensor,
    recent: tl.tensor,
    progress: tl.tensor,
    history: tl.tensor,
    outlook: tl.tensor,
    capacity: tl.tensor,
    RANKS: tl.constexpr,
    HOMES: tl.constexpr,
    SLOTS: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    HOME_BLOCK: tl.constexpr,
    SLOT_BLOCK: tl.constexpr,
    FIELD_COUNT: tl.constexpr,
    UNIT: tl.constexpr,
    RELAYED_ROUNDS: tl.constexpr,
) -> None:
    """One program for each layer."""
    POSITIONS: tl.constexpr = RANKS * HOMES
    CELLS: tl.constexpr = RANKS * SLOTS
    layer, batches, rank = tl.program_id(0), tl.load(progress), tl.arange(0, RANK_BLOCK)
    position = rank[:, None] * HOMES + tl.arange(0, HOME_BLOCK)[None, :]
    is_position = (rank[:, None] < RANKS) & (tl.arange(0, HOME_BLOCK)[None, :] < HOMES)
    own = layer * POSITIONS + position
    load = tl.load(loads + own, mask=is_position, other=0)
    before = tl.sum(load, 1)
    total = tl.sum(before, 0).to(tl.int64)
    is_prefetched = (total > 0) & (
        tl.max(tl.load(loads + own - POSITIONS, mask=is_position & (layer > 0), other=0)) > 0
    )

    cell = rank[:, None] * SLOTS + tl.arange(0, SLOT_BLOCK)[None, :]
    is_cell = (rank[:, None] < RANKS) & (tl.arange(0, SLOT_BLOCK)[None, :] < SLOTS)
    expert = tl.load(slot_expert + layer * CELLS + cell, mask=is_cell & (total > 0), other=-1)
    quota = tl.load(slot_quota + layer * CELLS + cell, mask=is_cell & (total > 0), other=0)
    resident = tl.load(predicted + layer * CELLS + cell, mask=is_cell & is_prefetched, other=-1)
    row = recent + (layer * capacity + batches % capacity) * (POSITIONS + 3 * CELLS)
    tl.store(row + position, load, mask=is_position)
    tl.store(row + POSITIONS + cell, expert, mask=is_cell)
    tl.store(row + POSITIONS + CELLS + cell, quota, mask=is_cell)
    tl.store(row + POSITIONS + 2 * CELLS + cell, resident, mask=is_cell)

    sums += layer * (FIELD_COUNT + 2 * POSITIONS + RANKS)
    average = ((tl.load(history + own, mask=is_position, other=0).to(tl.int64) + load + 1) // 2).to(tl.int32)
    shed_earlier = tl.load(sums + FIELD_COUNT + POSITIONS + position, mask=is_position, other=0)
    tl.debug_barrier()  # every thread has read these two before any changes them
    tl.store(outlook + own, tl.where(is_prefetched, average, 0), mask=is_position)
    if total > 0:
        tl.store(history + own, average, mask=is_position)
        tl.store(progress + 2, 1)
        copied = (expert >= 0) & (expert != resident)
        borrowed = tl.sum(quota, 1)
        received = tl.sum(copied.to(tl.int32), 1)
        # Integer additions commute, so the order of these atomics decides nothing.
        tl.atomic_add(sums + FIELD_COUNT + POSITIONS + expert, quota.to(tl.int64), mask=expert >= 0)
        tl.debug_barrier()
        shed = tl.load(sums + FIELD_COUNT + POSITIONS + position, mask=is_position, other=0, volatile=True)
        busiest_before = tl.max(before, 0).to(tl.int64)
        busiest_after = tl.max(before + borrowed - tl.sum((shed - shed_earlier).to(tl.int32), 1), 0).to(tl.int64)
        sender = tl.reshape(tl.where(copied, expert // HOMES, 0), (RANK_BLOCK * SLOT_BLOCK,))
        sent = tl.histogram(sender, max(RANK_BLOCK, 64), mask=tl.reshape(copied, (RANK_BLOCK * SLOT_BLOCK,)))
        tl.atomic_add(sums + FIELD_COUNT + position, load.to(tl.int64), mask=is_position, sem="relaxed")
        tl.atomic_add(
            sums + FIELD_COUNT + 2 * POSITIONS + rank, borrowed.to(tl.int64), mask=rank < RANKS, sem="relaxed"
        )

        field = tl.arange(0, 16)
        added = (field == 0).to(tl.int64)
        added = tl.where(field == 1, busiest_before * RANKS * UNIT // total, added)
        added = tl.where(field == 2, busiest_after * RANKS * UNIT // total, added)
        added = tl.where(field == 3, busiest_before, added)
        added = tl.where(field == 4, busiest_after, added)
        added = tl.where(field == 5, (tl.sum(borrowed, 0) == 0).to(tl.int64), added)
        added = tl.where(field == 6, tl.sum(received, 0), added)
        added = tl.where(field == 7, tl.sum((resident >= 0).to(tl.int32)), added)
        rounds = tl.maximum(tl.minimum(tl.max(sent, 0), RELAYED_ROUNDS), tl.max(received, 0))
        added = tl.where(field == 8, rounds, added)
        tl.atomic_add(sums + field, added, mask=field < FIELD_COUNT, sem="relaxed")

    if is_last_to_arrive(progress + 1, tl.num_programs(0)):
        tl.store(progress, batches + tl.atomic_xchg(progress + 2, 0, sem="relaxed"))
        for each in range(tl.num_programs(0)):
            tl.store(loads + each * POSITIONS + position, 0, mask=is_position)
