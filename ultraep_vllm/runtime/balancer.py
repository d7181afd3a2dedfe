"""One batch through one layer: count, plan, stream, reroute."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from ultraep_kernels import Plan, plan
from ultraep_kernels.count import Tally, count
from ultraep_kernels.planner import scratch_for
from ultraep_kernels.reroute import reroute, route_home
from ultraep_kernels.share import share
from ultraep_kernels.stream import stream
from ultraep_vllm.runtime.config import BalancerConfig
from ultraep_vllm.runtime.group import Group
from ultraep_vllm.runtime.lane import Lane, Wait, nothing
from ultraep_vllm.runtime.layout import Layout
from ultraep_vllm.runtime.recorder import HostMirror, Recorder
from ultraep_vllm.runtime.store import ExpertStore
from ultraep_vllm.runtime.tuning import Tuning


@dataclass(frozen=True)
class Spread:
    """A batch of which each rank sees only its own tokens."""

    tokens: int  # over all ranks; every rank must give the same number
    all_gather: Callable[[torch.Tensor], torch.Tensor]  # each rank's [1, n] to [ranks, n]


class Balancer:
    """For each layer in turn, on every rank: `route`, dispatch, `wait_for_slots`, run the experts, `release`.

    Each bank of slots has its own balancer; they share a recorder and a lane. Without a store a balancer only observes:
    it plans and records as if it balanced, and hands the ids back unchanged.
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
        device, layers = group.device, len(recorder.history)
        self.layout, self.group, self.store, self.config, self.tuning = layout, group, store, config, tuning
        self.recorder, self.bank, self._lane, self._backend = recorder, bank, lane, config.kernels
        self.plan, self._own_part, empty, *self._predicted = (
            Plan.empty(layout.ranks, layout.slots, device) for _ in range(3 + layers)
        )
        self._no_replicas = empty.slot_expert
        self._positions = [torch.tensor(row, device=device) for row in layout.position_table(layers)]
        self._tally = Tally.empty(layout.positions, max_pairs, device)
        self._summed_load = torch.zeros_like(self._tally.load)
        self._physical_ids = torch.empty(max_pairs, dtype=torch.int64, device=device)
        self._repair, self._predict = self._planner(), self._planner()  # they run on different streams
        self._relay = store.relays[bank] if store and store.relays else None
        self._late = HostMirror([self._relay.late]) if self._relay else None
        self._prefetched_layer: int | None = None
        self._balancing = False
        self._slots_filled: Wait = nothing
        self._recorded: Wait = nothing

    def route(
        self, layer: int, ids: torch.Tensor, is_padding: torch.Tensor | None = None, spread: Spread | None = None
    ) -> torch.Tensor:
        """Physical ids for the router's `ids` [tokens, top_k]. They are valid until the next call.

        Without `spread`, every rank must give the same ids: the whole batch's.
        """
        if (len(ids) if spread is None else spread.tokens) < self.tuning.min_tokens:
            return self._skip(layer, ids)
        tally, position, backend = self._tally, self._positions[layer], self._backend
        resident = self._predicted[layer].slot_expert if self._prefetched_layer == layer else self._no_replicas
        self._balancing, self._prefetched_layer = True, None
        self._recorded()  # the previous layer's record reads the load and the plan

        count(ids, position, out=tally, is_padding=is_padding, backend=backend)
        counts = None if spread is None else spread.all_gather(tally.load[None])
        load = tally.load if counts is None else torch.sum(counts, 0, dtype=torch.int32, out=self._summed_load)
        self._repair(load, copy_cost=self.tuning.repair_cost, resident=resident, out=self.plan)
        if self.store is not None:
            self._slots_filled = self._lane.submit(partial(self._stream, layer, self.plan.slot_expert, resident))
            ids = self._reroute(ids, position, is_padding, counts)
        self._recorded = self._lane.submit(partial(self._record_and_predict, layer, load, resident))
        return ids

    def wait_for_slots(self) -> None:
        """Call this as late as possible before an expert kernel reads a slot."""
        self._slots_filled()
        self._slots_filled = nothing

    def release(self, layer: int) -> None:
        """The layer's experts are done with the slots: start to fill them for the next layer."""
        if not self._balancing:
            return
        self._balancing = False
        self.wait_for_slots()
        following = layer + 1
        # A captured graph must end with its side stream joined, and a replay knows nothing of work left running.
        if self.config.prefetch and following < len(self._predicted) and not self._lane.is_capturing():
            self._prefetched_layer = following
            if self.store is not None:
                wanted = self._predicted[following].slot_expert
                self._lane.submit(partial(self._stream, following, wanted, self._no_replicas))
        else:
            self._recorded()
            self._recorded = nothing

    def drain(self) -> None:
        """Order the caller's next work after everything on the lane."""
        self._lane.submit(nothing)()
        self._slots_filled = self._recorded = nothing

    def forget(self) -> None:
        """Drop the counters and the history, such as those of warm-up batches. Every rank calls this."""
        self.drain()
        self._prefetched_layer = None
        self.recorder.reset()
        for predicted in self._predicted:
            predicted.slot_expert.fill_(-1)

    def late_peers(self) -> set[int]:
        """The ranks whose relaying this one has ever given up on. Never waits for the device."""
        return set(self._late.read(wait=False)[0].nonzero()[0].tolist()) if self._late else set()

    def _planner(self) -> Callable[..., Plan]:
        ranks, slots, domain_size = self.layout.ranks, self.layout.slots, self.tuning.domain_size
        scratch = scratch_for(ranks, slots, domain_size, self.group.device)
        return partial(plan, ranks=ranks, slots=slots, domain_size=domain_size, scratch=scratch, backend=self._backend)

    def _skip(self, layer: int, ids: torch.Tensor) -> torch.Tensor:
        if layer == 0:
            self.recorder.count_skipped()
        if self.store is None:
            return ids
        out, homes = self._room_for(ids), self.layout.homes
        route_home(
            ids, self._positions[layer], homes=homes, slots=self.layout.rows - homes, out=out, backend=self._backend
        )
        return out

    def _reroute(
        self, ids: torch.Tensor, position: torch.Tensor, is_padding: torch.Tensor | None, counts: torch.Tensor | None
    ) -> torch.Tensor:
        out, part, backend = self._room_for(ids), self.plan, self._backend
        if counts is not None:
            part = self._own_part
            share(counts, self.plan, rank=self.group.rank, out=part, backend=backend)
        bank = self.bank, self.layout.banks
        reroute(ids, position, self._tally, part, out=out, is_padding=is_padding, bank=bank, backend=backend)
        return out

    def _stream(self, layer: int, wanted: torch.Tensor, resident: torch.Tensor) -> None:
        assert self.store is not None
        if self.config.poison_slots and resident is self._no_replicas:
            self.store.poison(layer, self.bank)
        addresses = self.store.addresses[self.bank][layer]
        stream(wanted, resident, addresses, rank=self.group.rank, relay=self._relay, backend=self._backend)

    def _record_and_predict(self, layer: int, load: torch.Tensor, resident: torch.Tensor) -> None:
        self.recorder.record(layer, load, self.plan, resident)
        if self.config.prefetch and layer > 0:  # nothing runs ahead of a batch's first layer
            self._predict(self.recorder.history[layer], copy_cost=self.tuning.repair_cost, out=self._predicted[layer])

    def _room_for(self, ids: torch.Tensor) -> torch.Tensor:
        if ids.numel() > len(self._physical_ids):
            raise ValueError(f"a batch of {ids.numel():,} pairs is past the {len(self._physical_ids):,} set at start")
        return self._physical_ids.view(ids.dtype)[: ids.numel()].view(ids.shape)
