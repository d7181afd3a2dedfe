"""Adds a layer's slots just before vLLM's `process_weights_after_loading`: at start, and on each reload.

While a layer awaits its weights it is as vLLM built it, so any loader can fill it. vLLM then converts it for the kernel
with the slots in place, as if they were further experts.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from typing_extensions import override
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts, _uses_global_input_scale

from ultraep_vllm.common.errors import BalancerError
from ultraep_vllm.core.layout import RankCapacity
from ultraep_vllm.distributed.expert_store import as_byte_rows
from ultraep_vllm.plugin.layers.balanced_layer import EXPERT_WEIGHT_PREFIXES
from ultraep_vllm.plugin.layers.routed_experts import BalancedRoutedExperts
from ultraep_vllm.plugin.loading.expert_tensors import TensorKey, reachable_tensors
from ultraep_vllm.plugin.patch_points import PATCH_POINTS

ProcessWeights = Callable[[RoutedExperts], None]


class WeightProcessingHook:
    """Gives one layer its slots, and becomes its `slot_switch`. A draft model's layer needs no more than this.

    The capacity is not yet known when the layer is built, so `get_capacity` is called only later.
    """

    def __init__(self, layer: BalancedRoutedExperts, get_capacity: Callable[[], RankCapacity]) -> None:
        self._layer = layer
        self._get_capacity = get_capacity
        self._num_experts_as_built = layer.moe_config.num_experts
        self._num_local_experts_as_built = layer.moe_config.num_local_experts
        self.is_awaiting_weights = True
        PATCH_POINTS.wrap("FusedMoEMethodBase.process_weights_after_loading", self._process, on=layer.quant_method)
        layer.slot_switch = self

    def hide_slots(self) -> None:
        _set_num_experts(self._layer, self._num_experts_as_built, self._num_local_experts_as_built)
        self.is_awaiting_weights = True

    def show_slots(self) -> None:
        capacity = self._get_capacity()
        _set_num_experts(self._layer, capacity.num_ranks * capacity.num_kernel_rows, capacity.num_kernel_rows)
        self.is_awaiting_weights = False

    def _process(self, process_weights: ProcessWeights, layer: BalancedRoutedExperts) -> None:
        if self.is_awaiting_weights:
            _append_slot_rows(layer, self._get_capacity())
            self.show_slots()
        process_weights(layer)


class SharedWeightProcessingHook(WeightProcessingHook):
    """The hook of a balanced layer, which also moves the processed weights into the store.

    Peers and CUDA graphs know the addresses of the first load, so later weights are copied to those addresses.

    before_write: is told whether the layer has just been loaded, and so is in the loader's layout.
    """

    def __init__(
        self,
        layer: BalancedRoutedExperts,
        get_capacity: Callable[[], RankCapacity],
        share: Callable[[], None],
        before_write: Callable[[bool], None],
    ) -> None:
        super().__init__(layer, get_capacity)
        self._share = share
        self._before_write = before_write
        self._first_tensors: dict[TensorKey, torch.Tensor] = {}

    @override
    def hide_slots(self) -> None:
        self._before_write(False)
        super().hide_slots()

    @override
    def _process(self, process_weights: ProcessWeights, layer: BalancedRoutedExperts) -> None:
        is_newly_loaded = self.is_awaiting_weights
        self._before_write(is_newly_loaded)
        with _equal_activation_scales(layer):
            super()._process(process_weights, layer)
        if self._first_tensors:
            self._copy_to_first_addresses()
            layer.hook_kernel()
            return
        # A method that quantizes while loading processes the layers in any order. vLLM then goes through them again.
        if is_newly_loaded and layer.quant_method.uses_meta_device:
            return
        self._share()
        self._first_tensors = {key: tensor.data for key, tensor in reachable_tensors(layer).items()}
        self._first_kernel = layer.quant_method.moe_kernel  # This keeps alive the workspace that graphs use.

    def _copy_to_first_addresses(self) -> None:
        for key, new in reachable_tensors(self._layer).items():
            first = self._first_tensors.get(key)
            if first is not None and first.shape == new.shape and first.dtype == new.dtype:
                # torch refuses to write to an expanded tensor, so only one index of an expanded axis is written.
                distinct = tuple(slice(None) if stride else slice(1) for stride in first.stride())
                first[distinct].copy_(new.data[distinct])
                new.data = first
            elif new.shape[:1] == (self._layer.local_num_experts,):
                raise BalancerError(
                    f"the new weights give {self._layer.layer_name} another form of {key.name!r} than the first did: "
                    "restart the server with them"
                )


def _append_slot_rows(layer: BalancedRoutedExperts, capacity: RankCapacity) -> None:
    for name, tensor in _loaded_expert_tensors(layer).items():
        static_rows = as_byte_rows(tensor)
        # The new rows repeat the first, so that what vLLM derives from all rows, such as a largest scale, is unchanged.
        new_rows = static_rows[:1].expand(capacity.num_local_experts - len(static_rows), -1)
        shared_rows = [as_byte_rows(layer.waterfill.take_rows(name))] if layer.waterfill else []
        all_rows = torch.cat([*shared_rows, static_rows, new_rows])
        tensor.data = all_rows.view(tensor.dtype).view(capacity.num_kernel_rows, *tensor.shape[1:])


def _loaded_expert_tensors(layer: RoutedExperts) -> dict[str, torch.Tensor]:
    """The checkpoint's per-expert tensors. They are found by name, since a first dimension can match by chance."""
    tensors: dict[str, torch.Tensor] = {}
    for name, tensor in layer.named_parameters(recurse=False):
        if not name.startswith(EXPERT_WEIGHT_PREFIXES) or tensor.numel() == 0:
            continue
        if _uses_global_input_scale(layer.quant_method, name):  # Such a scale covers the experts of all ranks.
            continue
        if tensor.shape[:1] != (layer.local_num_experts,) or not tensor.is_contiguous():
            raise BalancerError(
                f"{layer.layer_name}.{name} has shape {tuple(tensor.shape)}, not one row for each of "
                f"{layer.local_num_experts} experts: use another checkpoint, or --moe-balancer observe"
            )
        tensors[name] = tensor
    return tensors


def _set_num_experts(layer: RoutedExperts, num_global: int, num_local: int) -> None:
    """Tell vLLM how many physical experts the layer has, over all ranks and on this one."""
    layer.moe_config.num_experts = num_global
    layer.global_num_experts = num_global
    layer.moe_config.num_local_experts = num_local
    for owner in (layer, layer.quant_method):
        if PATCH_POINTS.optional("num_experts", on=owner) is not None:
            PATCH_POINTS.set("num_experts", num_local, on=owner)
    layer.update_expert_map()


@contextmanager
def _equal_activation_scales(layer: RoutedExperts) -> Iterator[None]:
    """vLLM gives static activation scales one value over all ranks only if it believes that EPLB is on."""
    parallel = layer.moe_config.moe_parallel_config
    was_enabled = parallel.enable_eplb
    # Other layers must not believe it, because MXFP4 would then refuse a kernel that routes by itself.
    parallel.enable_eplb = any(name.endswith("_scale") and "input" in name for name in dict(layer.named_parameters()))
    try:
        yield
    finally:
        parallel.enable_eplb = was_enabled


def keep_tuned_configs(capacity: RankCapacity) -> None:
    """vLLM looks up its Triton tile sizes by the number of experts. Give it the number without the slots."""

    def shape_without_slots(config_shape: Callable[..., tuple[int, int]], *args: Any) -> tuple[int, int]:
        num_experts, width = config_shape(*args)
        if num_experts == capacity.num_kernel_rows:
            num_experts = capacity.num_static
        return num_experts, width

    PATCH_POINTS.wrap("_moe_config_shape", shape_without_slots)


@functools.cache
def hook_layerwise_reload() -> None:
    """vLLM's layerwise reload restores a layer as built, loads it, processes it, and puts the old tensors back."""
    PATCH_POINTS.wrap("restore_layer_on_meta", _restore_without_slots)
    PATCH_POINTS.wrap("_place_kernel_tensors", _put_back_with_slots)
    # vLLM falls back to the layerwise reload if this function names an obstacle to the direct one.
    PATCH_POINTS.wrap("direct_reload_refusal", lambda original, config: "--moe-balancer ultraep")


def _restore_without_slots(restore: Callable[..., None], layer: torch.nn.Module, info: object) -> None:
    if isinstance(layer, BalancedRoutedExperts) and layer.slot_switch:
        layer.slot_switch.hide_slots()
    restore(layer, info)


def _put_back_with_slots(put_back: Callable[..., None], layer: torch.nn.Module, info: object) -> None:
    if isinstance(layer, BalancedRoutedExperts) and layer.slot_switch and layer.slot_switch.is_awaiting_weights:
        layer.slot_switch.show_slots()  # The update had nothing for this layer.
    put_back(layer, info)
