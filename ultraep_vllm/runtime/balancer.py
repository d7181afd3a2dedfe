"""One batch through one layer: by the table, or by count, plan, stream and reroute."""

from dataclasses import dataclass
from functools import partial

import torch

from ultraep_kernels.pairs import check_ids
from ultraep_kernels.stream import PREFETCH_PROGRAMS, REPAIR_PROGRAMS, bind_stream
from ultraep_vllm.runtime.config import BalancerConfig
from ultraep_vllm.runtime.forecast import Route
from ultraep_vllm.runtime.group import AllReduce
from ultraep_vllm.runtime.lane import Wait, lane_for, nothing
from ultraep_vllm.runtime.routing import Router
from ultraep_vllm.runtime.store import ExpertStore


@dataclass(frozen=True)
class Spread:
    """A batch of which each rank sees only its own tokens."""

    tokens: int  # over all ranks; every rank must give the same number
    add_up: AllReduce


class Observer:
    """Mode `observe`: it plans and records as if it balanced, and hands the ids back unchanged.

    On every rank, for each layer: `route`, dispatch, `wait_for_slots`, the experts, `release`. Then `finish`.
    """

    def __init__(self, router: Router) -> None:
        self.router = router

    def route_for(self, layer: int, tokens: int) -> Route:
        """What `route` will do with a batch of so many tokens over all ranks."""
        return self.router.forecasts.route(layer, tokens)

    def route(
        self, layer: int, ids: torch.Tensor, is_padding: torch.Tensor | None = None, spread: Spread | None = None
    ) -> torch.Tensor:
        """The ids for the expert kernels, from the router's `ids` [tokens, top_k]. They are valid until the next call.

        Without `spread`, every rank must give exactly the same ids if the layer is planned.
        """
        if self.router.choose(layer, ids.shape[0] if spread is None else spread.tokens).is_planned:
            return self.route_by_plan(layer, ids.contiguous(), is_padding, None if spread is None else spread.add_up)
        return self._route_by_table(layer, ids, is_padding, spread is not None)

    def route_by_plan(
        self, layer: int, ids: torch.Tensor, is_padding: torch.Tensor | None = None, add_up: AllReduce | None = None
    ) -> torch.Tensor:
        """`route`, once the router has chosen a plan."""
        self.router.count(layer, ids, is_padding, add_up)
        self.router.plan(layer)
        return ids

    def wait_for_slots(self) -> None:
        """Call this as late as possible before an expert kernel reads a slot."""

    def release(self, layer: int) -> None:
        """The layer's experts are done with the slots."""

    def finish(self) -> None:
        """The forward pass is over. Call this outside any graph."""
        self.router.finish()

    def _route_by_table(
        self, layer: int, ids: torch.Tensor, is_padding: torch.Tensor | None, is_spread: bool
    ) -> torch.Tensor:
        return ids


class Balancer(Observer):
    """Mode `ultraep`, for one bank of slots: it streams the replicas, and gives physical ids.

    Any layers may be left out, or see smaller batches, or run in a captured graph. The host keeps no record of what
    the slots hold: the plan and the table count on the prefetch, and the repair copies what the device finds missing.
    """

    def __init__(
        self, router: Router, store: ExpertStore, config: BalancerConfig, *, bank: int, max_pairs: int
    ) -> None:
        super().__init__(router)
        self.store, self.bank, self._poisons, self._prefetches = store, bank, config.poison_slots, config.prefetch
        group, backend = store.group, config.kernels
        self._lane = lane_for(group.device, backend, group.rank, config.timeout)
        self._fill = [
            bind_stream(addresses, store.banks[bank], rank=group.rank, layer=layer, backend=backend)
            for layer, addresses in enumerate(store.addresses[bank])
        ]
        self._planned, self._forecast = router.source.unbind(), [each.unbind() for each in router.forecasts.source]
        self._first = torch.empty_like(router.source[0])
        self._room = torch.empty(max_pairs, dtype=torch.int64, device=group.device)
        self._physical_ids = self._room  # a view of the room, like the latest ids
        self._slots_filled: Wait = nothing
        self._poisoned_for: int | None = None
        store.readers.append(self.wait_for_slots)

    def route_by_plan(
        self, layer: int, ids: torch.Tensor, is_padding: torch.Tensor | None = None, add_up: AllReduce | None = None
    ) -> torch.Tensor:
        out = self._room_for(super().route_by_plan(layer, ids, is_padding, add_up))
        self._repair(layer, self._planned[layer])
        self.router.reroute(layer, ids, out)
        return out

    def wait_for_slots(self) -> None:
        self._slots_filled()
        self._slots_filled = nothing

    def release(self, layer: int) -> None:
        """Start to fill the slots for the next layer."""
        self.wait_for_slots()
        size, is_large, _ = self.router.routes[layer]
        if is_large and self._prefetches and layer + 1 < len(self._fill):
            self._prefetch(layer + 1, self._forecast[size][layer + 1])

    def finish(self) -> None:
        """After a large batch, fill the slots for the next one's first layer, while this one's tokens are sampled."""
        self.wait_for_slots()
        if self.router.finish() and self._prefetches:
            # The forecasts may change while this copy runs.
            self._prefetch(0, self._first.copy_(self._forecast[self.router.first_size][0]))

    def _route_by_table(
        self, layer: int, ids: torch.Tensor, is_padding: torch.Tensor | None, is_spread: bool
    ) -> torch.Tensor:
        out, (size, is_large, _) = self._room_for(ids), self.router.routes[layer]
        if is_large and self._prefetches:
            self._repair(layer, self._forecast[size][layer])
        self.router.look_up(layer, ids.contiguous(), is_padding, out, is_spread)
        return out

    def _prefetch(self, layer: int, wanted: torch.Tensor) -> None:
        if self._poisons:
            self._poison(layer)
        self._slots_filled = self._lane.submit(partial(self._fill[layer], wanted, PREFETCH_PROGRAMS))

    def _repair(self, layer: int, wanted: torch.Tensor) -> None:
        if self._poisons and self._poisoned_for != layer:
            self._poison(layer)
        self._slots_filled = self._lane.submit(partial(self._fill[layer], wanted, REPAIR_PROGRAMS))
        self._poisoned_for = None

    def _poison(self, layer: int) -> None:
        self.wait_for_slots()
        self.store.poison(layer, self.bank)
        self._poisoned_for = layer

    def _room_for(self, ids: torch.Tensor) -> torch.Tensor:
        out = self._physical_ids
        if out.shape != ids.shape or out.dtype != ids.dtype:  # only a batch's first layer pays for this
            check_ids(ids, out.device)
            if ids.numel() > len(self._room):
                raise ValueError(f"a batch of {ids.numel():,} pairs is past the {len(self._room):,} set at start")
            out = self._physical_ids = self._room.view(ids.dtype)[: ids.numel()].view(ids.shape)
        return out
