"""Plan a microbatch, and remember the plan for a recomputed forward pass."""

from collections import deque

import torch
import torch.distributed as dist

from ultraep_kernels import Plan
from ultraep_vllm.runtime.layout import Layout
from ultraep_vllm.runtime.recorder import Recorder
from ultraep_vllm.runtime.routing import Router
from ultraep_vllm.runtime.tuning import Tuning

_USUAL_PAIRS = 2**16  # sizes the count's scratch; any batch works


class TrainingRouter:
    """A plan depends on the loads alone, never on history or timing, so that a run can be repeated bit for bit."""

    def __init__(
        self,
        layout: Layout,
        tuning: Tuning,
        group: dist.ProcessGroup,
        device: torch.device,
        layers: int,
        in_flight: int,
    ) -> None:
        self._group = group
        self._router = Router(layout, tuning, rank=group.rank(), device=device, layers=layers, max_pairs=_USUAL_PAIRS)
        self.recorder = Recorder(layout, layers, device, None)
        self._record, self._unrecorded = self.recorder.bind(self._router), set[int]()
        self._recent = [deque[tuple[torch.Tensor, Plan]](maxlen=in_flight) for _ in range(layers)]

    def route(self, layer: int, ids: torch.Tensor, *, balance: bool) -> tuple[Plan, torch.Tensor]:
        """The plan for all ranks' tokens, and the physical ids of this rank's."""
        router, ids = self._router, ids.long().contiguous()
        if layer in self._unrecorded:  # the last pass ended before the last layer
            self._record_pass()
        router.count(layer, ids, None, self._all_reduce)
        table = router.plans.of_layer(layer)
        # Only a recomputation runs a forward pass from inside a backward pass.
        if torch._C._current_graph_task_id() >= 0:
            planned = self._earlier_plan(layer, router.tally.summed)
        else:
            router.plan(layer)
            planned = Plan(torch.full_like(table.slot_expert, -1), torch.zeros_like(table.slot_quota))
            if balance:
                _copy(table, planned)
            self._recent[layer].append((router.tally.summed.clone(), planned))
            self._unrecorded.add(layer)
        _copy(planned, table)
        physical = torch.empty_like(ids)
        router.reroute(layer, ids, physical)
        if len(self._recent) - 1 in self._unrecorded:
            self._record_pass()
        return planned, physical

    def _all_reduce(self, counts: torch.Tensor, summed: torch.Tensor) -> None:
        dist.all_reduce(summed.copy_(counts), group=self._group)

    def _record_pass(self) -> None:
        self._unrecorded.clear()
        self._record()

    def _earlier_plan(self, layer: int, counts: torch.Tensor) -> Plan:
        for theirs, planned in reversed(self._recent[layer]):
            if torch.equal(theirs, counts):
                return planned
        raise RuntimeError(
            f"MoE layer {layer} is recomputed with a routing that none of its last {self._recent[layer].maxlen} "
            "microbatches had. Too many are in flight (raise max_in_flight), or the router is not deterministic"
        )


def _copy(source: Plan, target: Plan) -> None:
    target.slot_expert.copy_(source.slot_expert)
    target.slot_quota.copy_(source.slot_quota)
