"""Which expert each row holds. docs/architecture.md defines the words."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from ultraep_kernels.count import MAX_POSITIONS
from ultraep_kernels.planner.entry import MAX_RANKS
from ultraep_vllm.report import Counts, Floats, Table, sum_into
from ultraep_vllm.runtime.errors import BalancerError


@dataclass(frozen=True)
class Rows:
    """Every rank has `standing` rows of each layer's own, and then `banks` banks of `slots`, which the layers share.

    A standing row's *position* is `rank * standing + row`. Any row's *physical id* is `rank * per_rank + row`.
    """

    ranks: int
    standing: int
    slots: int
    banks: int = 1  # one for each batch that is in flight at a time
    redundant: int = 0  # over all ranks: the standing rows of a layer that hold an expert's second or later copy

    @classmethod
    def for_experts(
        cls, experts: int, ranks: int, slots: int | None = None, banks: int = 1, redundant: int = 0
    ) -> Self:
        standing = -(-(experts + redundant) // ranks)
        if not ranks <= min(experts, MAX_RANKS) or ranks * standing > MAX_POSITIONS:
            raise BalancerError(
                f"{experts} experts cannot be spread over {ranks} ranks: use at most {min(experts, MAX_RANKS)} ranks, "
                f"and with more than {MAX_POSITIONS} experts run without the balancer"
            )
        return cls(ranks, standing, default_slots(standing) if slots is None else slots, banks, redundant)

    @property
    def per_rank(self) -> int:
        return self.standing + self.banks * self.slots

    @property
    def positions(self) -> int:
        return self.ranks * self.standing

    def first_slot(self, bank: int) -> int:
        return self.standing + bank * self.slots


@dataclass(frozen=True)
class Layout:
    """Which experts stand where, at one time. An expert may have several standing rows; the first is its home."""

    expert: Table  # [layers, ranks, standing]; -1 for an unused row
    position: Table  # [layers, experts]: that of each expert's home row
    version: Counts  # [layers]: how often each has changed

    @classmethod
    def of(cls, expert: NDArray[np.integer], version: Counts | None = None) -> Self:
        found = [np.unique(np.append(layer, -1), return_index=True) for layer in expert]
        if any(not np.array_equal(ids, np.arange(-1, expert.max() + 1)) for ids, _ in found):
            raise ValueError("a layout must hold every expert, from 0 up, in every layer")
        position = np.array([first[1:] for _, first in found], np.int32)
        return cls(expert.astype(np.int32), position, np.zeros(len(expert), np.int64) if version is None else version)

    @classmethod
    def of_homes(cls, home: NDArray[np.integer], ranks: int) -> Self:
        """`home` [layers, experts] gives each expert's rank. A rank's experts stand in rising order."""
        held = [[np.flatnonzero(layer == rank) for rank in range(ranks)] for layer in home]
        standing = max(len(experts) for layer in held for experts in layer)
        return cls.of(np.array([[[*each, *[-1] * (standing - len(each))] for each in layer] for layer in held]))

    @property
    def home(self) -> Counts:
        """[layers, experts]: each expert's rank."""
        return np.asarray(self.position // self.expert.shape[2], np.int64)

    @cached_property
    def even_share(self) -> Floats:
        """[layers, ranks, standing]: each row's part of its expert, if all its standing rows took the same."""
        expert = self.expert.reshape(len(self.expert), -1)
        copies = sum_into(self.position.shape[1], expert, np.ones_like(expert))
        return np.reshape((expert >= 0) / np.take_along_axis(copies, expert, 1), self.expert.shape)

    @cached_property
    def links(self) -> Table:
        """[layers, 2, positions - experts]: each later standing row's position, then its home row's; -1 pads."""
        layers, experts = self.position.shape
        links = np.full((layers, 2, self.expert[0].size - experts), -1, np.int32)
        for table, expert, home in zip(links, self.expert.reshape(layers, -1), self.position, strict=True):
            at = np.argsort(expert, kind="stable")
            at = at[(expert[at] >= 0) & (home[expert[at]] != at)]
            table[:, : len(at)] = at, home[expert[at]]
        return links

    def evenly(self, load: NDArray[np.integer] | Floats) -> Floats:
        """Each row's part [layers, ranks, standing] of `load` [layers, experts], split by `even_share`."""
        return np.asarray(load[np.arange(len(load))[:, None, None], self.expert] * self.even_share)

    def held(self, source: Table) -> Table:
        """Each row's expert [layers, ranks, standing + slots], if the slots copy the positions `source`, or -1."""
        replica = self.expert.reshape(len(source), -1)[np.arange(len(source))[:, None, None], source]
        return np.concatenate([self.expert, np.where(source >= 0, replica, -1)], 2, dtype=np.int32)

    def by_position(self, load: NDArray[np.integer]) -> Table:
        """`load` [layers, experts] on the home rows: [layers, positions]."""
        placed = np.zeros_like(self.expert).reshape(len(load), -1)
        np.put_along_axis(placed, self.position, load, 1)
        return placed


class ExpertMap:
    """The present layout, and its tables on the device. Those are updated in place, so captured graphs follow them."""

    def __init__(self, rows: Rows, layout: Layout, device: torch.device) -> None:
        self.rows, self.layout = rows, layout
        self.layers, self.experts = layout.position.shape
        # Each expert's rank with no balancing: as loaded, but for redundant experts, which shift the others.
        self.unbalanced = linear_homes(self.layers, self.experts, rows.ranks) if rows.redundant else layout.home
        self.position = torch.tensor(layout.position, device=device)
        self.links = torch.tensor(layout.links, device=device)
        self.followers: list[Callable[[Layout], None]] = []  # each is given the old layout once a new one stands

    @classmethod
    def linear(cls, rows: Rows, layers: int, experts: int, device: torch.device) -> Self:
        return cls(rows, Layout.of_homes(linear_homes(layers, experts, rows.ranks), rows.ranks), device)

    def publish(self, expert: NDArray[np.integer]) -> None:
        """From the next step on, the rows hold `expert` [layers, ranks, standing]. See `ExpertStore.rewriting`."""
        if expert.shape != self.layout.expert.shape or expert.max() + 1 != self.experts:
            raise ValueError(f"a new layout must have {self.experts} experts in the shape {self.layout.expert.shape}")
        old = self.layout
        self.layout = Layout.of(expert, old.version + (expert != old.expert).any((1, 2)))
        upload(self.layout.position, self.position)
        upload(self.layout.links, self.links)
        for follow in self.followers:
            follow(old)


def linear_homes(layers: int, experts: int, ranks: int) -> Counts:
    """vLLM's default, [layers, experts]: consecutive experts share a rank, and the first ranks take the remainder."""
    if experts < ranks:
        raise ValueError(f"{experts} experts cannot be spread over {ranks} ranks: use at most {experts} ranks")
    shares = experts // ranks + (np.arange(ranks) < experts % ranks)
    return np.tile(np.repeat(np.arange(ranks), shares), (layers, 1))


def default_slots(standing: int) -> int:
    """More experts on a rank are each a smaller part of its load, so it takes more of them to even it out."""
    return 2 if standing <= 8 else 4 if standing <= 32 else 8


def upload(table: NDArray[np.integer], target: torch.Tensor) -> None:
    """Copy in stream order, without waiting for the device."""
    source = torch.from_numpy(table)
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)
