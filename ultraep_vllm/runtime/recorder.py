"""Counters that stay on the device, and a way to read them that never waits for a step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ultraep_kernels.backend import Backend
from ultraep_kernels.record import FIELDS, IMBALANCE_UNIT, Ledger, bind_record
from ultraep_vllm.runtime.layout import Layout
from ultraep_vllm.runtime.routing import Router

RECENT_BYTES = 4 * 2**20  # small enough that a GPU copies it to the host in about 0.2 ms
_FEWEST_BATCHES, _MOST_BATCHES = 8, 256

Reading = dict[str, NDArray[Any]]


class HostMirror:
    """Host copies of device tensors, taken in stream order so that they show whole steps."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        self._on_gpu = tensors[0].is_cuda
        self._staging = [tensor.cpu().pin_memory() for tensor in tensors] if self._on_gpu else tensors
        self._latest = [tensor.numpy().copy() if self._on_gpu else tensor.numpy() for tensor in self._staging]
        self._copied: torch.cuda.Event | None = None

    def read(self, *, wait: bool) -> list[NDArray[Any]]:
        """On a GPU, unless `wait` is set, this returns the copy that the previous call started."""
        if not self._on_gpu:
            return self._latest
        if not wait and self._copied is not None:
            if not self._copied.query():
                return self._latest
            self._keep()
        for staged, tensor in zip(self._staging, self._tensors, strict=True):
            staged.copy_(tensor, non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event()
        if wait:
            self._copied.synchronize()
            self._keep()
        return self._latest

    def _keep(self) -> None:
        for latest, staged in zip(self._latest, self._staging, strict=True):
            np.copyto(latest, staged.numpy())


class Recorder:
    def __init__(self, layout: Layout, layers: int, device: torch.device, backend: Backend | None) -> None:
        batch_bytes = 4 * layers * (layout.positions + 3 * layout.ranks * layout.slots)
        self.capacity = min(max(RECENT_BYTES // batch_bytes, _FEWEST_BATCHES), _MOST_BATCHES)
        self._layout = layout
        self._layer, self._position = np.arange(layers)[:, None], layout.position_table(layers)
        self._expert = np.full((layers, layout.positions + 1), -1, np.int32)  # the last column keeps -1 as -1
        self._expert[self._layer, self._position] = np.arange(layout.experts)
        self._backend = backend
        self._ledger = ledger = Ledger((layers, layout.ranks, layout.homes, layout.slots), self.capacity + 1, device)
        self.outlook = ledger.outlook
        self.skipped = ledger.sums.new_zeros(layers, 1)  # each layer's batches that were too small to plan
        self._mirror = HostMirror([ledger.sums, ledger.recent, ledger.progress, self.skipped])

    def bind(self, router: Router) -> Callable[[], None]:
        """Returns a function that records, as one batch, the layers that `router` has planned since its last call."""
        return bind_record(router.load, router.plans, router.predicted.slot_expert, self._ledger, self._backend)

    def count_skipped(self, layer: int) -> None:
        """For a balancer that launches no kernel to count it. Only the first layer's count is reported."""
        if layer == 0:
            with torch.inference_mode():
                self.skipped[0].add_(1)

    @torch.inference_mode()
    def reset(self) -> None:
        for tensor in (self._ledger.sums, self._ledger.progress, self._ledger.history, self.skipped):
            tensor.zero_()

    @torch.inference_mode()
    def read(self, since: int, *, wait: bool) -> Reading:
        """The totals, and the batches from number `since` on that are still kept. Call it between two steps.

        Experts go by their ids here. Totals have a first axis of layers; `recent_*` have batches, then layers.
        """
        layout = self._layout
        sums, recent, progress, skipped = self._mirror.read(wait=wait)
        fields, load, shed, borrowed = np.split(sums, np.cumsum([len(FIELDS), layout.positions, layout.positions]), 1)
        reading: Reading = dict(zip(FIELDS, fields.T, strict=True))
        for name in ("imbalance_before", "imbalance_planned"):
            reading[name] = reading[name] / IMBALANCE_UNIT

        end = int(progress[0])
        first = min(max(since, end - self.capacity, 0), end)
        rows = recent[:, np.arange(first, end) % recent.shape[1]].swapaxes(0, 1)
        tables = rows[..., layout.positions :].reshape(*rows.shape[:2], 3, layout.ranks, layout.slots)
        layer, position = self._layer, self._position
        reading |= {
            "expert_load": load[layer, position],
            "shed": shed[layer, position],
            "borrowed": borrowed,
            "skipped_small": skipped[0],
            "first": np.array([first]),
            "recent_load": rows[:, layer, position],
            "recent_slot_expert": self._expert[layer[..., None], tables[:, :, 0]],
            "recent_slot_quota": tables[:, :, 1],
            "recent_resident": self._expert[layer[..., None], tables[:, :, 2]],
        }
        return {name: array.copy(order="C") for name, array in reading.items()}
