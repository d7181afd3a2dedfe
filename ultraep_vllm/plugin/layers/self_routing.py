"""Makes a monolithic expert kernel, which takes the router's logits and not ids, follow the layout.

The kernel takes column n of the logits for the score of its n-th expert. So it gets the logits and the router's bias in
the order of the static experts, and views of the weights without the slots. It writes out the ids that it chose, and
those are counted as the load.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig, FusedMoEQuantDesc
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts, FusedMoEKernel
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ultraep_kernels.remap.lookup import bind_lookup, pack_tables
from ultraep_vllm.balancer.remapper import ExpertRemapper
from ultraep_vllm.core.layout import Layout, RankCapacity, upload


class SelfRouting:
    """One for each layer. Call `use` with the layer's kernel, and again after a reload."""

    runs_both_forms: ClassVar[bool] = False

    def __init__(self, layer: RoutedExperts, layer_index: int, remapper: ExpertRemapper) -> None:
        state = remapper.recorder.layout_state
        capacity = state.capacity
        rank = layer.moe_config.ep_rank
        self._layout_state = state
        self._layer_index = layer_index
        self._static_to_logical = torch.zeros(state.num_experts, dtype=torch.int32, device=state.device)
        self._logical_bias = layer.e_score_correction_bias
        self._bias = None if self._logical_bias is None else self._logical_bias.data.clone()
        rows = torch.arange(state.num_experts, dtype=torch.int32, device=state.device) - rank * capacity.num_static
        self._static_to_own_row = rows.where((rows >= 0) & (rows < capacity.num_static), -1)
        self._follow_layout()
        state.listeners.append(self._on_new_layout)

        self._top_k = layer.top_k
        self._no_padding = torch.zeros(0, dtype=torch.bool, device=state.device)
        identity = torch.tensor(_table_of_static_ids(capacity), device=state.device)
        self._count_kernels = [  # For small batches, and for large ones.
            bind_lookup(
                identity,
                pairs,
                num_experts=capacity.num_global_static,
                num_static=capacity.num_static,
                rank=rank,
                backend=remapper.backend,
            )
            for pairs in remapper.counters.pairs
        ]

    def use(self, experts: FusedMoEExperts) -> None:
        """`experts` was made with the slots in place, and must not be wrapped yet."""
        self._experts: Any = copy.copy(experts)
        # A kernel without its own count of the rows finds them through `expert_map`, and so passes over the slots.
        self._counts_rows = hasattr(experts, "local_num_experts")
        if self._counts_rows:
            num_static = self._layout_state.capacity.num_static
            vars(self._experts).update(self._without_slots(vars(experts)), local_num_experts=num_static)

    def apply(self, *, router_logits: torch.Tensor, **arguments: Any) -> tuple[Any, torch.Tensor]:
        """As the kernel's `apply`. Returns its output, and the static ids [tokens, top_k] that it chose."""
        static_ids = router_logits.new_empty((len(router_logits), self._top_k), dtype=torch.int16)
        if self._counts_rows:
            arguments["w1"], arguments["w2"] = (self._without_slots(arguments[name]) for name in ("w1", "w2"))
        if arguments["e_score_correction_bias"] is not None:
            arguments["e_score_correction_bias"] = self._bias
        arguments["global_num_experts"] = self._layout_state.num_experts
        arguments["expert_map"] = self._static_to_own_row
        arguments["routing_replay_out"] = static_ids
        static_logits = router_logits.index_select(1, self._static_to_logical)
        return self._experts.apply(router_logits=static_logits, **arguments), static_ids

    def count(self, static_ids: torch.Tensor, is_padding: torch.Tensor | None, is_large: bool) -> None:
        is_padding = self._no_padding if is_padding is None else is_padding
        self._count_kernels[is_large](static_ids, is_padding, static_ids, 0, self._layer_index, False)

    def _on_new_layout(self, old: Layout, layers: list[int]) -> None:
        # After new weights, which may include a new bias, the same layout is published again.
        if self._layer_index in layers or not layers:
            self._follow_layout()

    def _follow_layout(self) -> None:
        upload(self._layout_state.layout.static_to_logical[self._layer_index], self._static_to_logical)
        if self._logical_bias is not None:
            torch.index_select(self._logical_bias.data, 0, self._static_to_logical, out=self._bias)

    def _without_slots(self, value: Any) -> Any:
        """`value`, with each of its per-expert tensors cut to the static experts. Nothing is changed in place."""
        capacity = self._layout_state.capacity
        if isinstance(value, torch.Tensor):
            return value.data[: capacity.num_static] if value.shape[:1] == (capacity.num_local_experts,) else value
        if isinstance(value, dict):
            return {name: self._without_slots(item) for name, item in value.items()}
        if isinstance(value, FusedMoEQuantConfig | FusedMoEQuantDesc):
            view = copy.copy(value)
            vars(view).update(self._without_slots(vars(value)))
            return view
        return value


@contextmanager
def running_both_forms() -> Iterator[None]:
    """vLLM tunes a kernel for all sizes on one large batch. In this block, every batch therefore runs both forms."""
    SelfRouting.runs_both_forms = True
    try:
        yield
    finally:
        SelfRouting.runs_both_forms = False


def make_form_with_ids(monolithic: FusedMoEExperts, form: type[FusedMoEExperts]) -> FusedMoEKernel:
    """The modular form of a kernel, on the very tensors of its monolithic form, slots included."""
    prepare_finalize = maybe_make_prepare_finalize(
        monolithic.moe_config, monolithic.quant_config, allow_new_interface=True
    )
    assert prepare_finalize is not None
    experts = form(moe_config=monolithic.moe_config, quant_config=monolithic.quant_config)
    vars(experts).update(vars(monolithic))
    return FusedMoEKernel(prepare_finalize, experts)


def _table_of_static_ids(capacity: RankCapacity) -> np.ndarray:
    """A lookup table that takes each static id for a logical one. It serves only to count."""
    static_ids = np.arange(capacity.num_global_static, dtype=np.int32).reshape(capacity.num_ranks, -1)
    physical_to_static = np.pad(static_ids, [(0, 0), (0, capacity.num_slots)], constant_values=-1).reshape(1, -1)
    return np.asarray(pack_tables(physical_to_static, (physical_to_static >= 0) * 1.0, capacity.num_global_static))
