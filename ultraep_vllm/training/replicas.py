"""The slots in training: weights stream in for either pass, and gradients flow back to the homes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch

from ultraep_kernels.launch import Stream
from ultraep_kernels.reduce import reduce
from ultraep_kernels.stream import REPAIR_PROGRAMS, Fill, bind_stream
from ultraep_vllm.runtime.expert_map import ExpertMap, Rows
from ultraep_vllm.runtime.lane import Wait, lane_for, nothing
from ultraep_vllm.runtime.store import ExpertStore
from ultraep_vllm.training.weights import ExpertWeights


@dataclass(eq=False)
class Pass:
    """One microbatch in one layer, from its forward pass to the end of its backward pass."""

    layer: int
    sources: torch.Tensor  # int32 [ranks, slots]: the position that each slot copies
    gradients: dict[str, torch.Tensor] = field(default_factory=dict)  # float32 [standing rows, ...]
    reduced: Wait = nothing


class Replicas:
    """Two rules keep the peers' reads apart from the owners' writes.

    A rank pulls weights only after that layer's exchange of counts, which every owner enters after its optimizer step.
    It has finished pulling before it enters the `fence` that every owner passes before its next step.
    """

    def __init__(self, layers: Sequence[ExpertWeights], store: ExpertStore, timeout: int) -> None:
        self._layers, self._store, self._group, sizes = layers, store, store.group, store.map.rows
        self._rows = [self._move_into(store, layer) for layer in layers]
        # Two banks: one is written while the peers still add up the other. The one standing row is not used.
        only_slots = ExpertMap.linear(Rows(sizes.ranks, 1, sizes.slots, banks=2), 1, sizes.ranks, store.group.device)
        self._gradient_store = ExpertStore(only_slots, store.group, store.domain_size)
        slots = {
            name: rows.new_zeros(1 + 2 * sizes.slots, *rows.shape[1:], dtype=torch.float32)
            for name, rows in self._rows[0].items()
        }
        self._gradient_store.add_layer(list(slots.values()))
        self._gradient_store.connect(relay=False, timeout=timeout)
        self._gradient_slots = {name: rows[1:].unflatten(0, (2, sizes.slots)) for name, rows in slots.items()}
        self._slots_at = [
            dict(zip(slots, bank.slots_at.T.contiguous(), strict=True)) for (bank,) in self._gradient_store.addresses
        ]
        self._bank = 0
        self._lane = lane_for(store.group.device, None, store.group.rank, timeout)
        self._in_slots: torch.Tensor | None = None
        self._filled: Wait = nothing
        self._reduced: Wait = nothing

    @cached_property
    def _fills(self) -> list[Fill]:
        """The weights change between steps, so these never count on what a slot holds."""
        return [bind_stream(each, self._store.banks[0], rank=self._group.rank) for each in self._store.addresses[0]]

    def check_in_place(self, layer: int) -> None:
        for name, parameter in self._layers[layer].parameters.items():
            if parameter.data_ptr() != self._rows[layer][name].data_ptr():
                raise RuntimeError(
                    f"the experts of MoE layer {layer} have left the memory that the other ranks read: move or cast "
                    "the model before it is balanced, and load weights in place"
                )

    def fill(self, work: Pass) -> None:
        """Start to stream the replicas, unless the slots still hold them."""
        if self._in_slots is not work.sources:
            self._in_slots = work.sources
            self._filled = self._lane.submit(partial(self._fills[work.layer], work.sources, REPAIR_PROGRAMS))

    def weight(self, work: Pass, name: str, row: int) -> torch.Tensor:
        if row >= self._store.map.rows.standing:
            self.fill(work)
            self._filled()
        return self._rows[work.layer][name][row]

    def gradient(self, work: Pass, name: str, row: int) -> torch.Tensor:
        """Where a row's float32 gradient goes."""
        standing, rows = self._store.map.rows.standing, self._rows[work.layer][name]
        if name not in work.gradients:
            work.gradients[name] = torch.empty_like(rows[:standing], dtype=torch.float32)
        return work.gradients[name][row] if row < standing else self._gradient_slots[name][self._bank, row - standing]

    def start_reduce(self, work: Pass) -> None:
        """Every rank has written its replicas' gradients. The sums go on beside the next layer's backward pass."""
        # Once all ranks have done the previous sums and passed the fence, that bank is free to be written again.
        self._reduced()
        self.fence()
        gradients, slots_at, rank = dict(work.gradients), self._slots_at[self._bank], self._group.rank

        def add_up(stream: Stream) -> None:
            for name, gradient in gradients.items():
                reduce(work.sources, slots_at[name], out=gradient.flatten(1), rank=rank, stream=stream)

        work.reduced = self._reduced = self._lane.submit(add_up)
        self._bank ^= 1

    def fence(self) -> None:
        self._filled()
        self._group.fence()

    @staticmethod
    def _move_into(store: ExpertStore, layer: ExpertWeights) -> dict[str, torch.Tensor]:
        rows = {}
        for name, parameter in layer.parameters.items():
            rows[name] = torch.cat(
                [parameter.data, parameter.new_zeros(store.map.rows.per_rank - len(parameter), *parameter.shape[1:])]
            )
        store.add_layer(list(rows.values()))
        for name, parameter in layer.parameters.items():
            # Through DLPack the parameter's storage ends before the slots, so no checkpoint can hold a replica.
            parameter.data = torch.utils.dlpack.from_dlpack(rows[name][: len(parameter)])
        return rows
