"""The kernels that route one batch through one layer, checked and bound once."""

from collections.abc import Callable

import torch

from ultraep_kernels import Plan
from ultraep_kernels.backend import Backend
from ultraep_kernels.count import Tally, bind_count
from ultraep_kernels.pairs import check_ids, check_padding
from ultraep_kernels.planner import bind_plan, scratch_for
from ultraep_kernels.reroute import bind_reroute
from ultraep_vllm.runtime.layout import Layout
from ultraep_vllm.runtime.tuning import Tuning

# Sets its second argument to the sum of its first over all ranks.
AllReduce = Callable[[torch.Tensor, torch.Tensor], object]


class Router:
    """For a layer, call `count`, `plan` and `reroute` in turn. Its load and plan stay until it is planned again.

    load: int32 [layers, positions], of all ranks' tokens.
    plans: one for each layer.
    predicted: one for each layer. The planner takes their replicas to be in place already.
    """

    def __init__(
        self,
        layout: Layout,
        tuning: Tuning,
        *,
        rank: int,
        device: torch.device,
        layers: int,
        max_pairs: int,
        bank: int = 0,
        backend: Backend | None = None,
    ) -> None:
        self.positions = torch.tensor(layout.position_table(layers), device=device)
        self.tally = tally = Tally(layout.positions, rank, layout.ranks, max_pairs, device)
        self.load = tally.counts.new_zeros(layers, layout.positions)
        self.plans, self.predicted = (Plan.empty(layout.ranks, layout.slots, device, layers) for _ in range(2))
        scratch = scratch_for(layout.ranks, layout.slots, tuning.domain_size, device)
        self._count, self._plan, self._reroute = [], [], []
        for layer, position in enumerate(self.positions):
            plan, resident = self.plans.of_layer(layer), self.predicted.slot_expert[layer]
            settings = tuning.repair_cost, tuning.domain_size, resident, scratch
            self._count.append(bind_count(position, tally, backend))
            self._plan.append(bind_plan(layout.positions, plan, *settings, out_load=self.load[layer], backend=backend))
            self._reroute.append(bind_reroute(position, tally, plan, bank=(bank, layout.banks), backend=backend))
        self._device = tally.counts.device
        self._loads = tally.counts[0], tally.summed[0]
        self._no_padding = self._is_padding = tally.counts.new_zeros(0, dtype=torch.bool)
        self._is_spread = False

    def count(
        self, layer: int, ids: torch.Tensor, is_padding: torch.Tensor | None, all_reduce: AllReduce | None
    ) -> None:
        """With `all_reduce`, each rank gives its own tokens. Without, all must give the same ids: the whole batch's.

        ids: contiguous int32 or int64 [tokens, top_k]. An id of -1 is not load.
        is_padding: bool [tokens]. A marked token is not load.
        """
        check_ids(ids, self._device)
        if is_padding is not None:
            check_padding(is_padding, self._device)
        self._is_padding = self._no_padding if is_padding is None else is_padding
        self._is_spread = all_reduce is not None
        self._count[layer](ids, self._is_padding)
        if all_reduce is not None:
            all_reduce(self.tally.counts, self.tally.summed)

    def plan(self, layer: int) -> None:
        self._plan[layer](self._loads[self._is_spread])

    def reroute(self, layer: int, ids: torch.Tensor, out: torch.Tensor) -> None:
        """Write the physical ids of the pairs that were counted last to `out`, which is like `ids`."""
        self._reroute[layer](ids, self._is_padding, out, self._is_spread)
