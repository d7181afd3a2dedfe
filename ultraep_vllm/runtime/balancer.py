"""One batch through one layer: count, plan, stream, reroute."""

from dataclasses import dataclass
from functools import partial

import torch

from ultraep_kernels.pairs import check_ids
from ultraep_kernels.route_home import bind_route_home
from ultraep_kernels.stream import PREFETCH_PROGRAMS, REPAIR_PROGRAMS, bind_stream
from ultraep_vllm.runtime.config import BalancerConfig
from ultraep_vllm.runtime.group import AllReduce
from ultraep_vllm.runtime.lane import Job, Wait, lane_for, nothing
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

    def __init__(self, router: Router, min_tokens: int) -> None:
        self.router, self.min_tokens = router, min_tokens

    def route(
        self, layer: int, ids: torch.Tensor, is_padding: torch.Tensor | None = None, spread: Spread | None = None
    ) -> torch.Tensor:
        """The ids for the expert kernels, from the router's `ids` [tokens, top_k]. They are valid until the next call.

        Without `spread`, every rank must give exactly the same ids if the batch is large enough to be planned.
        """
        if (ids.shape[0] if spread is None else spread.tokens) >= self.min_tokens:
            return self.route_by_plan(layer, ids.contiguous(), is_padding, None if spread is None else spread.add_up)
        self.router.is_planned[layer] = False
        return self._route_home(layer, ids)

    def route_by_plan(
        self, layer: int, ids: torch.Tensor, is_padding: torch.Tensor | None = None, add_up: AllReduce | None = None
    ) -> torch.Tensor:
        """`route`, whatever the batch's size."""
        self.router.count(layer, ids, is_padding, add_up)
        self.router.plan(layer)
        return ids

    def wait_for_slots(self) -> None:
        """Call this as late as possible before an expert kernel reads a slot."""

    def release(self, layer: int) -> None:
        """The layer's experts are done with the slots."""

    def finish(self) -> None:
        """The forward pass is over. Call this outside any graph."""
        self.wait_for_slots()
        self.router.finish()

    def _route_home(self, layer: int, ids: torch.Tensor) -> torch.Tensor:
        return ids


class Balancer(Observer):
    """Mode `ultraep`, for one bank of slots: it streams the replicas, and gives physical ids.

    Any layers may be left out, or see smaller batches, or run in a captured graph. The host keeps no record of what
    the slots hold: the planner counts on the prefetch, and the repair copies whatever the device finds missing.
    """

    def __init__(
        self, router: Router, min_tokens: int, store: ExpertStore, config: BalancerConfig, *, bank: int, max_pairs: int
    ) -> None:
        super().__init__(router, min_tokens)
        self.store, self.bank, self._poisons = store, bank, config.poison_slots
        group, rows, backend = store.group, store.map.rows, config.kernels
        self._lane = lane_for(group.device, backend, group.rank, config.timeout)
        self._to_home = [bind_route_home(each, rows.standing, rows.per_rank, backend) for each in store.map.position]
        self._repair: list[Job] = []
        self._prefetch: list[Job] = []
        for layer, addresses in enumerate(store.addresses[bank]):
            fill = bind_stream(addresses, store.banks[bank], rank=group.rank, layer=layer, backend=backend)
            self._repair.append(partial(fill, router.source[layer], REPAIR_PROGRAMS))
            self._prefetch += [partial(fill, router.predicted[layer], PREFETCH_PROGRAMS)] * config.prefetch
        self._room = torch.empty(max_pairs, dtype=torch.int64, device=group.device)
        self._physical_ids = self._room  # a view of the room, like the latest ids
        self._slots_filled: Wait = nothing
        self._poisoned_for: int | None = None
        store.readers.append(self.wait_for_slots)

    def route_by_plan(
        self, layer: int, ids: torch.Tensor, is_padding: torch.Tensor | None = None, add_up: AllReduce | None = None
    ) -> torch.Tensor:
        out = self._room_for(super().route_by_plan(layer, ids, is_padding, add_up))
        if self._poisons and self._poisoned_for != layer:
            self._poison(layer)
        self._slots_filled, self._poisoned_for = self._lane.submit(self._repair[layer]), None
        self.router.reroute(layer, ids, out)
        return out

    def wait_for_slots(self) -> None:
        self._slots_filled()
        self._slots_filled = nothing

    def release(self, layer: int) -> None:
        """Start to fill the slots for the next layer."""
        self.wait_for_slots()
        if self.router.is_planned[layer] and layer + 1 < len(self._prefetch):
            if self._poisons:
                self._poison(layer + 1)
            self._slots_filled = self._lane.submit(self._prefetch[layer + 1])

    def _route_home(self, layer: int, ids: torch.Tensor) -> torch.Tensor:
        out = self._room_for(ids)
        self._to_home[layer](ids.contiguous(), out)
        return out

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
