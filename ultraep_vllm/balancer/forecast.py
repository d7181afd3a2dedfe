"""A forecast says which replicas to prefetch, how the lookup table shares out the load, and whether to plan.

It is one int32 array with a row for each layer, so it reaches the device in one copy. A row has these parts:

    is_planned    1 if the layer gets a plan, and 0 if it uses the table
    chooses       1 if it pays to choose a small batch's copies for that batch, and 0 if it should use the table
    source        [ranks, slots]: the static ids to prefetch, or -1
    hints         where the split kernel starts its search. See `bind_split`
    corrections   [ranks]: what Waterfill adds to the ranks' shares of the load. See `bind_waterfill`
    table         the lookup table. It gives correct results for any load, and balances the expected one
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch

from ultraep_kernels.remap.lookup import HASH_RANGE, pack_tables, table_width
from ultraep_kernels.remap.split import DOMAIN_WEIGHT, HINT_BITS
from ultraep_kernels.remap.waterfill import SHARE_BITS
from ultraep_kernels.support.jit import cached_njit
from ultraep_vllm.common.arrays import FloatArray, Int32Array, Int64Array
from ultraep_vllm.core.addresses import address_of
from ultraep_vllm.core.homes import count_copies, find_redundant
from ultraep_vllm.core.layout import LayoutState
from ultraep_vllm.placement.estimate import expected_time

IS_PLANNED = 0
CHOOSES_COPIES = 1
# The source, the hints and the table start at multiples of 16 bytes. Triton would compile anew for another alignment.
_ALIGNMENT = 4
SOURCE_START = _ALIGNMENT


class RowFormat(NamedTuple):
    """The sizes of a layer, and where the parts of its row are."""

    num_experts: int
    num_ranks: int
    num_static: int
    num_slots: int
    source_end: int
    hints_start: int
    hints_end: int
    corrections_end: int  # They start at `hints_end`.
    table_start: int
    table_end: int
    width: int

    @classmethod
    def of(cls, state: LayoutState) -> Self:
        capacity = state.capacity
        num_ranks = capacity.num_ranks
        source_end = SOURCE_START + num_ranks * capacity.num_slots
        hints_start = _aligned(source_end)
        hints_end = hints_start + capacity.num_global_static - state.num_experts + num_ranks
        corrections_end = hints_end + num_ranks
        table_start = _aligned(corrections_end)
        table_end = table_start + table_width(state.num_experts, num_ranks * (capacity.num_static + capacity.num_slots))
        sizes = (state.num_experts, num_ranks, capacity.num_static, capacity.num_slots)
        parts = (source_end, hints_start, hints_end, corrections_end, table_start, table_end)
        return cls(*sizes, *parts, _aligned(table_end))


@dataclass(frozen=True)
class Forecast:
    """A row holds only while its layer has the `version` that it was made for. Later, `reset_row`'s applies."""

    row_format: RowFormat
    tensor: torch.Tensor  # int32 [layers, width] on the host. It is pinned if the tables are on a GPU.
    rows: Int32Array  # The same memory.
    version: Int64Array  # [layers], as in `Layout`.

    @classmethod
    def allocate(cls, row_format: RowFormat, version: Int64Array, device: torch.device) -> Self:
        shape = (len(version), row_format.width)
        tensor = torch.empty(shape, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        return cls(row_format, tensor, tensor.numpy(), version.copy())

    @classmethod
    def without_history(cls, state: LayoutState) -> Self:
        forecast = cls.allocate(RowFormat.of(state), state.layout.version, state.device)
        forecast.rows.fill(0)
        for row, physical_to_logical in zip(forecast.rows, state.layout.physical_to_logical, strict=True):
            reset_row(row, forecast.row_format, physical_to_logical)
        return forecast

    def update_from(self, without_history: "Forecast") -> None:
        """Take its rows for the layers whose experts have moved. Nothing else may be reading this forecast."""
        _copy_moved_rows(self.rows, self.version, without_history.rows, without_history.version)

    def copy(self, device: torch.device) -> Self:
        forecast = self.allocate(self.row_format, self.version, device)
        forecast.rows[:] = self.rows
        return forecast

    @cached_property
    def source(self) -> Int32Array:
        """[layers, ranks, slots]."""
        row_format = self.row_format
        return self.rows[:, SOURCE_START : row_format.source_end].reshape(len(self.rows), row_format.num_ranks, -1)

    @property
    def waterfill_corrections(self) -> Int32Array:
        """[layers, ranks]."""
        return self.rows[:, self.row_format.hints_end : self.row_format.corrections_end]

    @cached_property
    def addresses(self) -> tuple[int, int]:
        return address_of(self.rows), address_of(self.version)

    @property
    def share(self) -> FloatArray:
        """[layers, ranks, static + slots]: each physical expert's share of its logical expert's load."""
        return np.stack([shares_in(row, self.row_format) for row in self.rows])


def _aligned(index: int) -> int:
    return -(-index // _ALIGNMENT) * _ALIGNMENT


@cached_njit(inline="always")
def source_in(row: Int32Array, row_format: RowFormat) -> Int32Array:
    return row[SOURCE_START : row_format.source_end].reshape(row_format.num_ranks, row_format.num_slots)


@cached_njit(nogil=True)
def shares_in(row: Int32Array, row_format: RowFormat) -> FloatArray:
    """[ranks, static + slots]: the share of its logical expert's load that the row's table gives each of these."""
    num_experts = row_format.num_experts
    share = np.zeros(row_format.num_ranks * (row_format.num_static + row_format.num_slots))
    table = row[row_format.table_start : row_format.table_end]
    for expert in range(num_experts):
        entry = num_experts + table[expert]
        limit = 0
        while limit < HASH_RANGE:
            share[table[entry + len(share)]] = (table[entry] - limit) / HASH_RANGE
            limit = table[entry]
            entry += 1
    return share.reshape(row_format.num_ranks, -1)


@cached_njit(nogil=True)
def with_replicas(physical_to_logical: Int32Array, source: Int32Array) -> Int32Array:
    """`Layout.with_replicas` for one layer."""
    num_ranks, num_static = physical_to_logical.shape
    logical = np.full((num_ranks, num_static + source.shape[1]), -1, np.int32)
    for rank in range(num_ranks):
        for row in range(num_static):
            logical[rank, row] = physical_to_logical[rank, row]
        for slot, static_id in enumerate(source[rank]):
            if static_id >= 0:
                logical[rank, num_static + slot] = physical_to_logical.ravel()[static_id]
    return logical


@cached_njit(nogil=True)
def write_row(row: Int32Array, row_format: RowFormat, physical_to_logical: Int32Array, expected: FloatArray) -> None:
    """Write the table and the hints of a row that has its source, and clear its corrections.

    physical_to_logical: [ranks, static].
    expected: [ranks, static + slots], each physical expert's expected load.
    """
    logical = with_replicas(physical_to_logical, source_in(row, row_format))
    table = pack_tables(logical.reshape(1, -1), expected.reshape(1, -1), row_format.num_experts)[0]
    for index, value in enumerate(table):
        row[row_format.table_start + index] = value

    num_ranks, num_static = physical_to_logical.shape
    source = source_in(row, row_format)
    expert_load = np.zeros(row_format.num_experts)
    static_load = np.zeros(num_ranks * num_static)  # With that of its replicas.
    net_gain = np.zeros(num_ranks)  # The load that a rank's replicas take, less what it gives away.
    for rank, column in np.ndindex(expected.shape):
        if logical[rank, column] >= 0:
            load = expected[rank, column]
            static_id = rank * num_static + column if column < num_static else source[rank, column - num_static]
            expert_load[logical[rank, column]] += load
            static_load[static_id] += load
            if column >= num_static:
                net_gain[rank] += load
                net_gain[static_id // num_static] -= load

    static_to_logical = physical_to_logical.ravel()
    redundant = find_redundant(static_to_logical, row_format.num_experts)[0]
    hints = row[row_format.hints_start : row_format.hints_end]
    for index, static_id in enumerate(redundant):
        share = static_load[static_id] / expert_load[static_to_logical[static_id]] if static_id >= 0 else 0.0
        hints[index] = round(share * 2**HINT_BITS)
    layer_load = expert_load.sum()
    for rank in range(num_ranks):
        hints[len(redundant) + rank] = round(net_gain[rank] / layer_load * 2**HINT_BITS)
        row[row_format.hints_end + rank] = 0


@cached_njit(nogil=True)
def add_handicaps_to_hints(row: Int32Array, row_format: RowFormat, handicaps: FloatArray, domain_size: int) -> None:
    """Make the split kernel count each handicap as load of its rank and of its domain."""
    for rank in range(row_format.num_ranks):
        first_in_domain = rank - rank % domain_size
        pressure = handicaps[rank] + DOMAIN_WEIGHT * handicaps[first_in_domain : first_in_domain + domain_size].sum()
        row[row_format.hints_end - row_format.num_ranks + rank] += round(pressure * 2**HINT_BITS)


@cached_njit(nogil=True)
def write_waterfill_corrections(
    row: Int32Array,
    row_format: RowFormat,
    expected: FloatArray,
    waterfill_per_load: float,
    read_cost: float,
    speeds: FloatArray,
) -> None:
    """Make Waterfill even out time, though it counts load. An expert with little load still takes a whole read."""
    time_beyond_load = np.zeros(row_format.num_ranks)
    for (rank, _), load in np.ndenumerate(expected):
        time_beyond_load[rank] += expected_time(load, read_cost) - load
    total_load = expected.sum() * (1 + waterfill_per_load)
    for rank, speed in enumerate(speeds):
        fair_part = time_beyond_load.sum() * speed / speeds.sum()
        row[row_format.hints_end + rank] = round((fair_part - time_beyond_load[rank]) / total_load * 2**SHARE_BITS)


@cached_njit()
def reset_row(row: Int32Array, row_format: RowFormat, physical_to_logical: Int32Array) -> None:
    """Make a row prefetch nothing, and split each logical expert's load evenly. The layer keeps its route."""
    source_in(row, row_format).fill(-1)
    num_copies = count_copies(physical_to_logical.ravel(), row_format.num_experts)
    expected = np.zeros((row_format.num_ranks, row_format.num_static + row_format.num_slots))
    for rank, column in np.ndindex(physical_to_logical.shape):
        if physical_to_logical[rank, column] >= 0:
            expected[rank, column] = 1 / num_copies[physical_to_logical[rank, column]]
    write_row(row, row_format, physical_to_logical, expected)


@cached_njit()
def _copy_moved_rows(rows: Int32Array, version: Int64Array, new_rows: Int32Array, new_version: Int64Array) -> None:
    """Each layer keeps its route."""
    for layer in range(len(rows)):
        if version[layer] != new_version[layer]:
            for index in range(SOURCE_START, rows.shape[1]):
                rows[layer, index] = new_rows[layer, index]
            version[layer] = new_version[layer]
