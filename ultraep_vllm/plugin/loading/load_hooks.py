"""Takes charge of a model's MoE layers as vLLM builds and loads them. On every rank, in this order:

    register               vLLM builds a layer, with rows for its static experts only
    after_model_built      the ranks agree on the number of slots, and on the first layout
    weight_processing.py   vLLM has loaded a layer. It gets its slots, and vLLM converts it for the kernel
    _share                 that layer's tensors move into the store, where the other ranks can read them
    after_weights_loaded   every layer must be in the store by now
    move_into_layout       experts go from where vLLM's loader put them to where the layout has them

A reload repeats the third step and the last. A MegaMoE layer gets its slots and is shared before it loads.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.distributed import get_ep_group
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.models.utils import extract_layer_index

from ultraep_vllm.balancer.startup import find_domain_size
from ultraep_vllm.common.arrays import Int32Array
from ultraep_vllm.common.errors import BalancerError
from ultraep_vllm.core.layout import Layout, LayoutState, RankCapacity, linear_homes
from ultraep_vllm.distributed.domains import PeerAccess
from ultraep_vllm.distributed.expert_store import ExpertStore
from ultraep_vllm.distributed.group import ExpertParallelGroup
from ultraep_vllm.distributed.relayout import move_static_experts
from ultraep_vllm.plugin.config import PluginConfig
from ultraep_vllm.plugin.layers import all2all
from ultraep_vllm.plugin.layers.balanced_layer import BalancedLayer
from ultraep_vllm.plugin.layers.kernel_choice import KernelChooser
from ultraep_vllm.plugin.layers.mega_moe import BalancedMegaExperts
from ultraep_vllm.plugin.layers.routed_experts import BalancedRoutedExperts
from ultraep_vllm.plugin.loading import first_layout
from ultraep_vllm.plugin.loading.expert_tensors import find_expert_tensors
from ultraep_vllm.plugin.loading.memory_pools import WeightPools
from ultraep_vllm.plugin.loading.placement import placed_home_ranks
from ultraep_vllm.plugin.loading.saved_history import HistoryKeeper
from ultraep_vllm.plugin.loading.shared_expert_rows import fuse_shared_experts
from ultraep_vllm.plugin.loading.weight_processing import SharedWeightProcessingHook, WeightProcessingHook
from ultraep_vllm.vllm_compat import releases

logger = init_logger("vllm.ultraep")


class LoadHooks:
    """Knows this rank's MoE layers, their layout and their shared memory. Making one runs collectives."""

    # `_fix_layout` sets these, once the model is built.
    layout_state: LayoutState
    store: ExpertStore  # The memory in which the ranks read each other's experts. In mode `observe` it stays empty.
    _loader_layout: Int32Array  # [ranks, static]: the logical expert that vLLM's loaders put in each row, or -1.
    history: HistoryKeeper | None = None
    first_layout_origin: Literal["linear", "placement", "history"] = "linear"

    def __init__(
        self, config: VllmConfig, plugin_config: PluginConfig, group: ExpertParallelGroup, pools: WeightPools
    ) -> None:
        self._config = config
        self._settings = plugin_config.balancer
        self._is_balancing = plugin_config.mode == "ultraep"
        self._may_move_experts = plugin_config.policy_name(config.parallel_config) != "none"
        self._starts_observing = plugin_config.starts_observing
        self._group = group
        self.kernels = KernelChooser(config, plugin_config, group)
        self._pools = pools
        self.domain_size = find_domain_size(
            group, self._settings, needs_copies=self._is_balancing, log_access=self._warn_of_missing_access
        )
        self.layers: list[BalancedLayer] = []  # A draft model's layers are not among them.
        # This is called before any write to the store. Once the model serves, `SleepAndReload` pauses the readers here.
        self.before_write: Callable[[], None] = lambda: None
        self._has_layout = False
        self._processing_hooks: list[WeightProcessingHook] = []
        self._layers_in_loader_layout: set[int] = set()
        self._shared_addresses: dict[tuple[BalancedLayer, str], int] = {}  # By layer and parameter name.

    @property
    def kernel_chooser(self) -> KernelChooser | None:
        return self.kernels if self._is_balancing and not self._has_layout else None

    @property
    def layer_numbers(self) -> list[int]:
        return [extract_layer_index(layer.layer_name) for layer in self.layers]

    @property
    def is_awaiting_weights(self) -> bool:
        return any(hook.is_awaiting_weights for hook in self._processing_hooks)

    def register(self, layer: BalancedLayer) -> None:
        """Each layer calls this at the end of its `__init__`."""
        if self._has_layout:
            self._register_draft_layer(layer)
            return
        self._check_can_balance(layer)
        layer_index = len(self.layers)
        self.layers.append(layer)
        if not self._is_balancing:
            return
        layer.rows_for_expert = partial(self._rows_for_expert, layer_index)
        if isinstance(layer, BalancedRoutedExperts):
            hook = SharedWeightProcessingHook(
                layer,
                get_capacity=self._fix_layout,
                share=lambda: self._share(layer, find_expert_tensors(layer, self._group)),
                before_write=partial(self._before_layer_write, layer_index),
            )
            self._processing_hooks.append(hook)

    def after_model_built(self) -> None:
        """Fix the layout now, so that a bad one stops the start before the weights load."""
        capacity = self._fix_layout()
        if not self._is_balancing:
            return
        for layer in self.layers:
            if isinstance(layer, BalancedMegaExperts) and not layer.static_weights:
                layer.add_slots(capacity, partial(self._share, layer))
                if (self.layout_state.layout.physical_to_logical != self._loader_layout).any():
                    self._disable_weight_filter()

    def after_weights_loaded(self, model: torch.nn.Module) -> None:
        self._fix_layout()
        self._check_every_layer_is_hooked(model)
        self._check_weights_are_still_shared()

    def move_into_layout(self) -> None:
        """Bring the newly loaded layers into the current layout. Every rank calls this."""
        self._group.require_same(
            self._layers_in_loader_layout, "got new weights for different layers: send all ranks the same"
        )
        for layer_index in sorted(self._layers_in_loader_layout):
            wanted = self.layout_state.layout.physical_to_logical[layer_index]
            move_static_experts(
                self.store.tensors[layer_index], self._loader_layout, wanted, get_ep_group().device_group
            )
        self._layers_in_loader_layout.clear()
        if any(isinstance(layer, BalancedMegaExperts) for layer in self.layers):
            self._disable_weight_filter()

    # The layout.

    def _fix_layout(self) -> RankCapacity:
        """The first call runs collectives, and any layer that is built after it is a draft model's.

        Not every loader goes through `create_model`, so each later step that needs the layout calls this too.
        """
        if self._has_layout:
            return self.layout_state.capacity
        if not self.layers:
            raise _not_hooked("any MoE layer")
        num_layers = len(self.layers)
        moe = self.layers[0].moe_config
        num_experts = moe.num_logical_experts
        capacity = self._choose_capacity()
        self._group.require_same((capacity, self.layer_numbers), "have different models: give all the same")
        self._loader_layout = first_layout.loader_layout(capacity, num_experts, moe.num_experts - num_experts)
        if self._settings.history:
            folder = self._settings.history if isinstance(self._settings.history, str) else None
            self.history = HistoryKeeper(self._config, folder, self._group, self.layer_numbers, num_experts)

        layout = Layout.from_physical_to_logical(self._first_layout(capacity, num_experts))
        self._group.require_same(
            layout.physical_to_logical.tobytes(), "have different placement files: give all the same"
        )
        self.layout_state = LayoutState(capacity, layout, self._group.device)
        # Every gain is over stock vLLM, so that of a placement file counts too.
        self.layout_state.unbalanced_rank = linear_homes(num_layers, num_experts, capacity.num_ranks)
        self.store = ExpertStore(self.layout_state, self._group, self.domain_size)
        self._has_layout = True
        return capacity

    def _first_layout(self, capacity: RankCapacity, num_experts: int) -> Int32Array:
        home_ranks = linear_homes(len(self.layers), num_experts, capacity.num_ranks)
        if path := releases.initial_placement(self._config.parallel_config.eplb_config):
            self.first_layout_origin = "placement"
            return first_layout.from_initial_placement(path, self.layer_numbers, num_experts, capacity)
        if self._settings.placement is not None:
            self.first_layout_origin = "placement"
            home_ranks = placed_home_ranks(self._settings.placement, self._config, home_ranks)
            return first_layout.from_home_ranks(home_ranks, capacity)

        if self.layers[0].moe_config.num_experts > num_experts:
            linear = np.tile(self._loader_layout, (len(self.layers), 1, 1))
        else:
            linear = first_layout.from_home_ranks(home_ranks, capacity)
        history = self.history and self.history.found
        if not history or not self._may_move_experts or self._starts_observing:
            return linear
        self.first_layout_origin = "history"
        # One rank chooses for all, because hosts need not round alike in all of this.
        chosen = None
        if self._group.rank == 0:
            group_size = self.kernels.router_group_size
            chosen = first_layout.from_history(history, linear, capacity, self.domain_size, group_size)
        return np.asarray(self._group.gather(chosen)[0])

    def _choose_capacity(self) -> RankCapacity:
        parallel = self._config.parallel_config
        first_layer = self.layers[0]
        moe = first_layer.moe_config
        # A model without support for EPLB builds no rows for redundant experts, so they are added as the slots are.
        num_asked_redundant = parallel.eplb_config.num_redundant_experts if self._is_balancing else 0
        num_redundant = moe.num_experts - moe.num_logical_experts or num_asked_redundant or 0
        if num_redundant and (moe.num_logical_experts + num_redundant) % self._group.size:
            raise BalancerError(
                f"{moe.num_logical_experts} experts and {num_redundant} redundant ones do not divide among "
                f"{self._group.size} ranks: change num_redundant_experts"
            )
        capacity = RankCapacity.for_experts(
            moe.num_logical_experts,
            self._group.size,
            self._settings.slots,
            num_banks=max(parallel.num_ubatches, 1),
            num_redundant=num_redundant,
        )
        if self.kernels.is_layout_only:
            return replace(capacity, num_slots=1)  # The balancer needs a slot for its self-check and its timings.
        if self._settings.waterfill:
            capacity = replace(capacity, num_shared=fuse_shared_experts(self.layers, self._config))
        has_separate_all2all = moe.moe_parallel_config.use_all2all_kernels and not first_layer.includes_all2all
        backend = parallel.all2all_backend if has_separate_all2all else None
        may_change_slots = self._settings.slots is None
        if may_change_slots:
            capacity = all2all.with_default_slots(capacity, backend)
        for kernel_name in sorted({layer.kernel_name for layer in self.layers}):  # Layers may differ in quantization.
            capacity = all2all.fit_slots(capacity, backend, kernel_name, may_change_slots=may_change_slots)
        return capacity

    def _register_draft_layer(self, layer: BalancedLayer) -> None:
        """A draft model sees few tokens, so it is not balanced.

        If it shares the target model's all-to-all buffer, it needs as many physical experts, so it gets idle slots.
        """
        moe = layer.moe_config
        if isinstance(layer, BalancedMegaExperts):
            # In this layer, vLLM's EPLB would map the ids after we have.
            needs_slots = not self._config.parallel_config.enable_eplb
        else:
            is_all_gather = moe.moe_parallel_config.use_ag_rs_all2all_kernels
            needs_slots = moe.moe_parallel_config.use_all2all_kernels and not is_all_gather
        is_used_row = self._loader_layout >= 0
        if not self._is_balancing or not needs_slots or moe.num_experts != is_used_row.sum():
            return

        capacity = replace(self.layout_state.capacity, num_shared=0)
        ranks, rows = np.nonzero(is_used_row)
        physical_ids = ranks * capacity.num_local_experts + rows
        layer.static_to_physical = torch.tensor([*physical_ids, -1], device=self._group.device)
        layer.rows_for_expert = partial(self._own_rows, self._loader_layout)
        if isinstance(layer, BalancedMegaExperts):
            layer.add_slots(capacity)
        elif isinstance(layer, BalancedRoutedExperts):
            WeightProcessingHook(layer, get_capacity=lambda: capacity)  # The hook attaches itself to the layer.

    # The weights.

    def _share(self, layer: BalancedLayer, tensors: Sequence[torch.Tensor]) -> None:
        """Move a layer's tensors into the store. Only one layer at a time is in memory twice."""
        layer_index = self.layers.index(layer)
        if layer_index != len(self.store.tensors):
            raise BalancerError(f"{layer.layer_name} was loaded twice or out of turn: use --load-format auto")
        self.store.add_layer(tensors)
        num_static = self.layout_state.capacity.num_static
        layer.static_weights = [tensor[:num_static] for tensor in self.store.tensors[layer_index]]
        for name, parameter in layer.named_parameters(recurse=False):
            if any(parameter is tensor for tensor in tensors):
                self._shared_addresses[layer, name] = parameter.data_ptr()
        self._pools.release_freed_memory()

    def _before_layer_write(self, layer_index: int, is_newly_loaded: bool) -> None:
        self.before_write()
        if is_newly_loaded:
            self._layers_in_loader_layout.add(layer_index)

    def _rows_for_expert(self, layer_index: int, expert: int) -> list[int]:
        """A layer asks this just before it writes an expert's new weights into the store."""
        self.before_write()
        self._fix_layout()
        if layer_index in self._layers_in_loader_layout:
            return self._own_rows(self._loader_layout, expert)
        return self._own_rows(self.layout_state.layout.physical_to_logical[layer_index], expert)

    def _own_rows(self, physical_to_logical: Int32Array, expert: int) -> list[int]:
        """This rank's rows that hold `expert`, in one layer's layout [ranks, static]."""
        rows: list[int] = np.flatnonzero(physical_to_logical[self._group.rank] == expert).tolist()
        return rows

    def _disable_weight_filter(self) -> None:
        """vLLM's filter would skip the experts that this rank holds now, but did not hold in the linear layout."""
        self._config.parallel_config.enable_ep_weight_filter = False

    # The checks.

    def _check_can_balance(self, layer: BalancedLayer) -> None:
        moe = layer.moe_config
        if moe.ep_size != self._group.size or moe.ep_rank != self._group.rank:
            raise BalancerError(f"{layer.layer_name} is not spread over the expert-parallel group: drop --moe-balancer")
        if isinstance(layer, BalancedRoutedExperts) and layer.expert_map_manager.num_fused_shared_experts:
            raise BalancerError("AITER's fusion of the shared experts cannot be balanced: use 'waterfill' in its place")
        if self.layers and moe.num_experts != self.layers[0].moe_config.num_experts:
            raise BalancerError("the model's layers differ in their number of experts: drop --moe-balancer")

    def _check_every_layer_is_hooked(self, model: torch.nn.Module) -> None:
        found: dict[str, torch.nn.Module] = {
            name: module for name, module in model.named_modules() if isinstance(module, RoutedExperts)
        }
        hooked = self.layers[: len(self.store.tensors)] if self._is_balancing else self.layers
        missed = [f"{name} ({type(layer).__name__})" for name, layer in found.items() if layer not in hooked]
        if missed:
            raise _not_hooked(f"{len(missed)} of {len(found)} MoE layers, such as {missed[0]}")

    def _check_weights_are_still_shared(self) -> None:
        """Replicas arrive in the store. A kernel that reads a copy of the store would find its slots empty."""
        with self._group.together():
            for (layer, name), address in self._shared_addresses.items():
                parameter = getattr(layer, name, None)
                if parameter is None or parameter.data_ptr() != address:
                    raise BalancerError(
                        f"self-check failed: {layer.layer_name}.{name} was moved after the balancer shared it, so "
                        "replicas would not reach its kernel. This model or loader is not supported yet: drop "
                        "--moe-balancer"
                    )

    def _warn_of_missing_access(self, access: PeerAccess) -> None:
        if access.missing and self._group.rank == 0:
            logger.warning("UltraEP: %s.", access.warning)


def _not_hooked(what: str) -> BalancerError:
    return BalancerError(
        f"self-check failed: the balancer could not hook {what}. This model, or a pipeline stage without experts, is "
        "not supported yet: drop --moe-backend if you gave one, or else --moe-balancer"
    )
