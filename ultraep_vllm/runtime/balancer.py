"""One batch through one layer: count, plan, stream, reroute."""

from dataclasses import dataclass
from functools import partial

import torch

from ultraep_kernels.pairs import check_ids
from ultraep_kernels.planner import bind_plans
from ultraep_kernels.route_home import bind_route_home
from ultraep_kernels.stream import PREFETCH_PROGRAMS, REPAIR_PROGRAMS, bind_stream
from ultraep_vllm.runtime.config import BalancerConfig
from ultraep_vllm.runtime.group import Group
from ultraep_vllm.runtime.lane import Job, Lane, Wait, nothing
from ultraep_vllm.runtime.layout import Layout
from ultraep_vllm.runtime.recorder import HostMirror, Recorder
from ultraep_vllm.runtime.routing import AllReduce, Router
from ultraep_vllm.runtime.store import ExpertStore
from ultraep_vllm.runtime.tuning import Tuning


@dataclass(frozen=True)
class Spread:
    """A batch of which each rank sees only its own tokens."""

    tokens: int  # over all ranks; every rank must give the same number
    all_reduce: AllReduce


class Balancer:
    """On every rank, for each layer: `route`, dispatch, `wait_for_slots`, the experts, `release`. Then `finish`.

    Any layers may be left out, or see smaller batches, or run in a captured graph. The host keeps no record of what
    the slots hold: the planner counts on the prefetch, and the repair copies whatever the device finds missing.

    Each bank of slots has its own balancer; they share a recorder. Without a store a balancer only observes: it plans
    and records as if it balanced, and hands the ids back unchanged.
    """

    def __init__(
        self,
        layout: Layout,
        group: Group,
        store: ExpertStore | None,
        config: BalancerConfig,
        tuning: Tuning,
        *,
        recorder: Recorder,
        lane: Lane,
        bank: int,
        max_pairs: int,
    ) -> None:
        self.layout, self.group, self.store, self.config, self.tuning = layout, group, store, config, tuning
        self.recorder, self.bank, self._lane = recorder, bank, lane
        device, layers, backend = group.device, len(recorder.skipped), config.kernels
        self.router = router = Router(
            layout,
            tuning,
            rank=group.rank,
            device=device,
            layers=layers,
            max_pairs=max_pairs,
            bank=bank,
            backend=backend,
        )
        self._route_home = [
            bind_route_home(
                position, homes=layout.homes, slots=layout.rows - layout.homes, calls=calls, backend=backend
            )
            for position, calls in zip(router.positions, recorder.skipped, strict=True)
        ]
        self._repair: list[Job] = []
        self._prefetch: list[Job] = []
        for layer, addresses in enumerate(store.addresses[bank] if store else ()):
            assert store is not None
            fill = bind_stream(addresses, store.banks[bank], rank=group.rank, layer=layer, backend=backend)
            self._repair.append(partial(fill, router.plans.slot_expert[layer], REPAIR_PROGRAMS))
            if config.prefetch:
                self._prefetch.append(partial(fill, router.predicted.slot_expert[layer], PREFETCH_PROGRAMS))
        self._record = recorder.bind(router)
        self._predict = bind_plans(recorder.outlook, router.predicted, tuning.repair_cost, tuning.domain_size, backend)
        self._missed = HostMirror([store.banks[bank].missed]) if store else None
        self._room = torch.empty(max_pairs, dtype=torch.int64, device=device)
        self._physical_ids = self._room  # a view of the room, like the latest ids
        self._slots_filled: Wait = nothing
        self._is_planned = False  # of the layer in hand
        self._poisoned_for: int | None = None
        self.is_unrecorded = False  # whether a layer has been planned since the last `finish`

    def route(
        self, layer: int, ids: torch.Tensor, is_padding: torch.Tensor | None = None, spread: Spread | None = None
    ) -> torch.Tensor:
        """Physical ids for the router's `ids` [tokens, top_k]. They are valid until the next call.

        Without `spread`, every rank must give exactly the same ids if the batch is large enough to be planned.
        """
        if (ids.shape[0] if spread is None else spread.tokens) >= self.tuning.min_tokens:
            return self.route_by_plan(layer, ids, is_padding, None if spread is None else spread.all_reduce)
        if self.store is None:
            self.recorder.count_skipped(layer)
            return ids
        out = self._room_for(ids)
        self._route_home[layer](ids.contiguous(), out)
        return out

    def route_by_plan(
        self, layer: int, ids: torch.Tensor, is_padding: torch.Tensor | None = None, all_reduce: AllReduce | None = None
    ) -> torch.Tensor:
        """`route`, whatever the batch's size."""
        router, pairs = self.router, ids.contiguous()
        router.count(layer, pairs, is_padding, all_reduce)
        router.plan(layer)
        self.is_unrecorded = True
        if self.store is None:
            return ids
        if self.config.poison_slots and self._poisoned_for != layer:
            self._poison(layer)
        self._is_planned, self._poisoned_for = True, None
        self._slots_filled = self._lane.submit(self._repair[layer])
        out = self._room_for(pairs)
        router.reroute(layer, pairs, out)
        return out

    def wait_for_slots(self) -> None:
        """Call this as late as possible before an expert kernel reads a slot."""
        self._slots_filled()
        self._slots_filled = nothing

    def release(self, layer: int) -> None:
        """The layer's experts are done with the slots: start to fill them for the next layer."""
        if not self._is_planned:
            return
        self._is_planned = False
        self.wait_for_slots()
        if layer + 1 < len(self._prefetch):
            if self.config.poison_slots:
                self._poison(layer + 1)
            self._slots_filled = self._lane.submit(self._prefetch[layer + 1])

    def finish(self) -> None:
        """The forward pass is over: record it, and predict the next. Call this outside any graph."""
        self.wait_for_slots()
        self._poisoned_for = None
        if self.is_unrecorded:
            self.is_unrecorded = False
            self._record()
            if self.config.prefetch:
                self._predict()

    def forget(self) -> None:
        """Drop the counters and the history, such as those of warm-up batches. Every rank calls this."""
        self.finish()
        self.recorder.reset()
        self.router.predicted.slot_expert.fill_(-1)

    def late_peers(self) -> set[int]:
        """The ranks whose relaying this one has ever given up on. Never waits for the device."""
        return set(self._missed.read(wait=False)[0].nonzero()[0].tolist()) if self._missed else set()

    def _poison(self, layer: int) -> None:
        assert self.store is not None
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
