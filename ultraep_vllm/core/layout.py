"""Which logical expert each physical expert holds.

A rank's weight tensors have one row for each of its physical experts: first the static experts, which change only in
a rearrangement, and then the replica slots, which can change in every batch. Three kinds of id name an expert:

    logical id   what the model's router returns
    static id    rank * num_static + row, for a static expert. It is the physical id that vLLM's EPLB knows
    physical id  rank * num_local_experts + row, for a static expert or a slot. vLLM's kernels get this one

A logical expert has one or more static experts. The first is its *home*, and the others are *redundant*.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from ultraep_kernels.planner.entry import MAX_RANKS
from ultraep_kernels.remap.count import MAX_STATIC_EXPERTS
from ultraep_vllm.common.arrays import FloatArray, Int32Array, Int64Array, sum_into
from ultraep_vllm.common.errors import BalancerError
from ultraep_vllm.core.homes import find_all_homes, find_homes, find_redundant


@dataclass(frozen=True)
class RankCapacity:
    """How many physical experts of each kind a rank has room for."""

    num_ranks: int
    num_static: int  # On each rank, in each layer.
    num_slots: int  # On each rank, in each bank. All layers share them.
    num_banks: int = 1  # A bank is one microbatch's set of slots. Dual-batch overlap needs two.
    num_redundant: int = 0  # Over all ranks. They are included in `num_global_static`.
    # Under Waterfill, the shared expert takes this many rows before all others. No id of the balancer's counts them.
    num_shared: int = 0

    @classmethod
    def for_experts(
        cls, num_experts: int, num_ranks: int, num_slots: int | None = None, num_banks: int = 1, num_redundant: int = 0
    ) -> Self:
        num_static = -(-(num_experts + num_redundant) // num_ranks)
        max_ranks = min(num_experts, MAX_RANKS)
        if num_ranks > max_ranks or num_ranks * num_static > MAX_STATIC_EXPERTS:
            raise BalancerError(
                f"{num_experts} experts cannot be spread over {num_ranks} ranks: use at most {max_ranks} ranks, "
                f"and with more than {MAX_STATIC_EXPERTS} experts run without the balancer"
            )
        if num_slots is None:
            num_slots = default_slots(num_static)
        return cls(num_ranks, num_static, num_slots, num_banks, num_redundant)

    @property
    def num_local_experts(self) -> int:
        """The physical experts on one rank, slots included."""
        return self.num_static + self.num_banks * self.num_slots

    @property
    def num_kernel_rows(self) -> int:
        """The rows that vLLM's kernel and all-to-all see on one rank."""
        return self.num_shared + self.num_local_experts

    @property
    def num_global_static(self) -> int:
        return self.num_ranks * self.num_static

    def first_slot(self, bank: int) -> int:
        """The row at which a bank's slots begin."""
        return self.num_static + bank * self.num_slots


@dataclass(frozen=True)
class Layout:
    """The static experts of every layer and rank, at one time."""

    # This is the map of vLLM's EPLB, which knows no slots. `with_replicas` adds those.
    physical_to_logical: Int32Array  # [layers, ranks, static]. An unused row holds -1.
    num_experts: int
    version: Int64Array  # [layers]: how often each layer has changed.

    @classmethod
    def from_physical_to_logical(cls, physical_to_logical: NDArray[np.integer]) -> Self:
        num_experts = int(physical_to_logical.max()) + 1
        version = np.zeros(len(physical_to_logical), np.int64)
        layout = cls(np.array(physical_to_logical, np.int32, order="C"), num_experts, version)
        find_all_homes(layout.static_to_logical, num_experts)  # This raises if an expert is missing.
        return layout

    @classmethod
    def from_home_ranks(cls, home_rank: NDArray[np.integer], num_ranks: int) -> Self:
        """A layout with no redundant experts, from each expert's rank [layers, experts]. Each rank's ids ascend."""
        num_static = max(np.bincount(layer).max() for layer in home_rank)
        physical_to_logical = np.full((len(home_rank), num_ranks, num_static), -1)
        for layer, rank in np.ndindex(len(home_rank), num_ranks):
            experts = np.flatnonzero(home_rank[layer] == rank)
            physical_to_logical[layer, rank, : len(experts)] = experts
        return cls.from_physical_to_logical(physical_to_logical)

    @property
    def num_static(self) -> int:
        return int(self.physical_to_logical.shape[2])

    @cached_property
    def logical_to_home(self) -> Int32Array:
        """[layers, experts]: the static id of each logical expert's home."""
        return np.asarray(find_all_homes(self.static_to_logical, self.num_experts))

    @property
    def static_to_logical(self) -> Int32Array:
        """`physical_to_logical`, indexed by [layer, static id]."""
        return self.physical_to_logical.reshape(len(self.physical_to_logical), -1)

    @property
    def home_rank(self) -> Int64Array:
        """[layers, experts]."""
        return np.asarray(self.logical_to_home // self.num_static, np.int64)

    @cached_property
    def even_share(self) -> FloatArray:
        """[layers, ranks, static]: each static expert's share of its logical expert's load, under an even split."""
        logical = self.static_to_logical
        num_copies = sum_into(self.num_experts, logical, np.ones_like(logical))
        share = (logical >= 0) / np.take_along_axis(num_copies, logical, 1)
        return np.reshape(share, self.physical_to_logical.shape)

    @cached_property
    def redundant_to_home(self) -> Int32Array:
        """[layers, 2, n]: each layer's `find_redundant`."""
        return np.stack([find_redundant(layer, self.num_experts) for layer in self.static_to_logical])

    def split_evenly(self, load: NDArray[np.integer] | FloatArray) -> FloatArray:
        """Each static expert's part [layers, ranks, static] of `load` [layers, experts], by `even_share`."""
        layers = np.arange(len(load))[:, None, None]
        return np.asarray(load[layers, self.physical_to_logical] * self.even_share)

    def with_replicas(self, source: Int32Array) -> Int32Array:
        """`physical_to_logical` with the slots appended: [layers, ranks, static + slots].

        source: [layers, ranks, slots], the static id that each slot copies, or -1.
        """
        layers = np.arange(len(source))[:, None, None]
        in_slots = np.where(source >= 0, self.static_to_logical[layers, source], -1)
        return np.concatenate([self.physical_to_logical, in_slots], 2, dtype=np.int32)

    def load_by_static_id(self, load: NDArray[np.integer]) -> Int32Array:
        """`load` [layers, experts], with all of each expert's at its home: [layers, static ids]."""
        placed = np.zeros_like(self.static_to_logical)
        np.put_along_axis(placed, self.logical_to_home, load, 1)
        return placed


class LayoutState:
    """The current layout, and its tables on the device. The tables change in place, so CUDA graphs see the changes."""

    def __init__(self, capacity: RankCapacity, layout: Layout, device: torch.device) -> None:
        self.capacity = capacity
        self.layout = layout
        self.num_layers, self.num_experts = layout.logical_to_home.shape
        # This is the baseline for every reported gain. Redundant experts shift the homes, so then it is vLLM's default.
        self.unbalanced_rank = layout.home_rank
        if capacity.num_redundant:
            self.unbalanced_rank = linear_homes(self.num_layers, self.num_experts, capacity.num_ranks)
        self.logical_to_home = torch.tensor(layout.logical_to_home, device=device)
        self.redundant_to_home = torch.tensor(layout.redundant_to_home, device=device)
        find_homes(layout.static_to_logical[0], self.num_experts)  # numba compiles this now, and not in a step.
        # Indexing a tensor takes microseconds, so the views for each layer are made once.
        self._layer_tables = list(zip(self.logical_to_home, self.redundant_to_home, strict=True))
        # `publish` calls each listener with the old layout and the changed layers, once the new one is in place. The
        # listeners are the `_on_new_layout` of `LoadRecorder`, `ExpertRemapper` and `SelfRouting`.
        self.listeners: list[Callable[[Layout, list[int]], None]] = []

    @classmethod
    def linear(cls, capacity: RankCapacity, num_layers: int, num_experts: int, device: torch.device) -> Self:
        home_rank = linear_homes(num_layers, num_experts, capacity.num_ranks)
        return cls(capacity, Layout.from_home_ranks(home_rank, capacity.num_ranks), device)

    @property
    def device(self) -> torch.device:
        return self.logical_to_home.device

    def publish(self, physical_to_logical: NDArray[np.integer], first_layer: int = 0) -> None:
        """Use a new layout from the next step on. `ExpertStore.rewriting` calls this once the weights have moved.

        physical_to_logical: [layers, ranks, static] for the layers from `first_layer` on. vLLM's asynchronous EPLB
            gives one layer in each step, so only the changed layers' tables are made anew.
        """
        old = self.layout
        shape = old.physical_to_logical.shape
        if physical_to_logical.shape[1:] != shape[1:] or first_layer + len(physical_to_logical) > self.num_layers:
            raise ValueError(f"a new layout must have {self.num_experts} experts in the shape {shape}")
        new = Layout(old.physical_to_logical.copy(), self.num_experts, old.version.copy())
        new.physical_to_logical[first_layer : first_layer + len(physical_to_logical)] = physical_to_logical
        static_to_logical = new.static_to_logical
        changed_homes = {
            layer: find_homes(static_to_logical[layer], self.num_experts)
            for layer in range(first_layer, first_layer + len(physical_to_logical))
            if static_to_logical[layer].tobytes() != old.physical_to_logical[layer].tobytes()
        }

        for layer, homes in changed_homes.items():
            new.version[layer] += 1
            homes_on_device, redundant_on_device = self._layer_tables[layer]
            upload(homes, homes_on_device)
            if self.capacity.num_redundant:
                upload(find_redundant(static_to_logical[layer], self.num_experts), redundant_on_device)
        self.layout = new
        for listener in self.listeners:
            listener(old, list(changed_homes))


def linear_homes(num_layers: int, num_experts: int, num_ranks: int) -> Int64Array:
    """Each expert's rank [layers, experts] under vLLM's "linear" placement. The first ranks take the remainder."""
    if num_experts < num_ranks:
        raise ValueError(
            f"{num_experts} experts cannot be spread over {num_ranks} ranks: use at most {num_experts} ranks"
        )
    experts_on_rank = num_experts // num_ranks + (np.arange(num_ranks) < num_experts % num_ranks)
    return np.tile(np.repeat(np.arange(num_ranks), experts_on_rank), (num_layers, 1))


def default_slots(num_static: int) -> int:
    """With more experts on a rank, each is a smaller part of its load, so balancing needs more replicas."""
    if num_static <= 8:
        return 2
    return 4 if num_static <= 32 else 8


def upload(table: NDArray[np.integer], target: torch.Tensor) -> None:
    """Copy a table to the device in stream order, without a host sync."""
    source = torch.from_numpy(table)
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)
