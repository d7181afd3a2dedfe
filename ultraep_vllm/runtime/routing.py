"""The routing step of serving, training and replay: count, plan, reroute. Its kernels are checked and bound once."""

from concurrent.futures import Future

import numpy as np
import torch

from ultraep_kernels import Plan
from ultraep_kernels.backend import Backend
from ultraep_kernels.count import Tally, bind_count
from ultraep_kernels.pairs import check_ids, check_padding
from ultraep_kernels.planner import bind_plan, scratch_for
from ultraep_kernels.reroute import bind_reroute
from ultraep_vllm.runtime.expert_map import upload
from ultraep_vllm.runtime.group import AllReduce
from ultraep_vllm.runtime.recorder import Recorded, Recorder, Routed


class Router:
    """For each layer of a batch: `count`, `plan` and `reroute`. Then `finish`.

    load: int32 [layers, positions], of all ranks' tokens.
    source, quota: int32 [layers, ranks, slots]: the position that each slot copies, or -1, and the load that it takes.
    predicted: like `source`: what to prefetch. The planner takes those replicas to be in place.
    is_planned: for each layer that has run since the last `finish`, whether it was planned.
    """

    def __init__(
        self, recorder: Recorder, *, rank: int = 0, bank: int = 0, max_pairs: int = 0, backend: Backend | None = None
    ) -> None:
        self.recorder, experts, tuning = recorder, recorder.map, recorder.tuning
        rows, device = experts.rows, experts.position.device
        self.tally = tally = Tally(rows.positions, rank, rows.ranks, max_pairs, device)
        self.load = tally.counts.new_zeros(experts.layers, rows.positions)
        self._slots = tally.counts.new_full((3, experts.layers, rows.ranks, rows.slots), -1)
        self.source, self.quota, self.predicted = self._slots
        settings = tuning.costs.planner_copy, tuning.domain_size
        scratch = scratch_for(rows.ranks, rows.slots, tuning.domain_size, device)
        self._count, self._plan, self._reroute = [], [], []
        for position, load, source, quota, predicted in zip(experts.position, self.load, *self._slots, strict=True):
            plan = Plan(source, quota)  # to the planner, each standing row is an expert
            self._count.append(bind_count(position, tally, backend))
            self._plan.append(bind_plan(len(load), plan, *settings, predicted, scratch, out_load=load, backend=backend))
            self._reroute.append(bind_reroute(position, tally, source, quota, (bank, rows.banks), backend))
        self._device, self._counted = tally.counts.device, (tally.counts[0], tally.summed[0])
        self._no_padding = self._is_padding = tally.counts.new_zeros(0, dtype=torch.bool)
        self._is_spread = False
        self.is_planned: dict[int, bool] = {}
        self._latest: Future[Recorded] | None = None

    def count(self, layer: int, ids: torch.Tensor, is_padding: torch.Tensor | None, add_up: AllReduce | None) -> None:
        """With `add_up`, each rank gives its own tokens. Without, all must give the same ids: the whole batch's.

        ids: contiguous int32 or int64 [tokens, top_k]. An id of -1 is not load.
        is_padding: bool [tokens]. A marked token is not load.
        """
        check_ids(ids, self._device)
        if is_padding is not None:
            check_padding(is_padding, self._device)
        self._is_padding, self._is_spread = self._no_padding if is_padding is None else is_padding, add_up is not None
        self._count[layer](ids, self._is_padding)
        if add_up is not None:
            add_up(self.tally.counts, self.tally.summed)

    def plan(self, layer: int, load: torch.Tensor | None = None) -> None:
        """For the pairs that were counted last, or for `load`: int32 [positions]."""
        self._plan[layer](self._counted[self._is_spread] if load is None else load)
        self.is_planned[layer] = True

    def reroute(self, layer: int, ids: torch.Tensor, out: torch.Tensor) -> None:
        """Write the physical ids of the pairs that were counted last to `out`, which is like `ids`."""
        self._reroute[layer](ids, self._is_padding, out, self._is_spread)

    def finish(self) -> Future[Recorded] | None:
        """Hand the batch to the recorder, and take up the prediction that it made from the batch before.

        The host runs ahead of the device, so it could not have this batch's prediction without leaving the device idle.
        """
        layers, self.is_planned = self.is_planned, {}
        self.recorder.skipped_small += layers.get(0) is False
        if not any(layers.values()):
            return None
        layout, planned = self.recorder.map.layout, np.array([layers.get(n, False) for n in range(len(self.load))])
        load, slots = (table.to("cpu", non_blocking=True, copy=True) for table in (self.load, self._slots))
        copied = (
            torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True)) if self.load.is_cuda else None
        )

        def fetch() -> Routed:
            if copied is not None:
                copied.synchronize()
            loads = load.numpy() * planned[:, None]
            source, quota, predicted = np.where(loads.any(1)[:, None, None], slots.numpy(), -1)
            predicted[~np.append(False, planned[:-1])] = -1  # only a planned layer starts the next one's prefetch
            return Routed(layout, loads, source, quota.clip(0), predicted)

        earlier, self._latest = self._latest, self.recorder.submit(fetch)
        if earlier is not None:
            is_current = earlier.result().layout.version == layout.version
            upload(np.where(is_current[:, None, None], earlier.result().predicted, -1), self.predicted)
        return self._latest

    def forget(self) -> None:
        """Drop the counters and the history, such as those of warm-up batches."""
        self.is_planned, self._latest = {}, None
        self.recorder.reset()
        self.predicted.fill_(-1)
