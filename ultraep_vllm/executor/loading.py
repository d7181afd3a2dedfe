"""Take charge of a model's MoE layers as vLLM builds and loads them."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ultraep_vllm.executor import all2all, weights
from ultraep_vllm.executor.choice import Choice
from ultraep_vllm.executor.experts import BalancedRoutedExperts
from ultraep_vllm.executor.placement import placed_homes
from ultraep_vllm.executor.seams import SEAMS
from ultraep_vllm.executor.tensors import expert_tensors
from ultraep_vllm.runtime.domains import Access
from ultraep_vllm.runtime.errors import BalancerError
from ultraep_vllm.runtime.expert_map import ExpertMap, Layout, Rows, linear_homes
from ultraep_vllm.runtime.group import Group
from ultraep_vllm.runtime.start import find_domain_size
from ultraep_vllm.runtime.store import ExpertStore

logger = init_logger("vllm.ultraep")


class Loading:
    def __init__(self, config: VllmConfig, choice: Choice, group: Group) -> None:
        self._config, self._choice, self._group = config, choice, group
        self.domain_size = find_domain_size(group, choice.config, moves=choice.mode == "ultraep", tell=self._warn)
        self.layers: list[BalancedRoutedExperts] = []
        self._is_built = False
        self._addresses: dict[tuple[BalancedRoutedExperts, str], int] = {}  # of the parameters that are in the store

    def adopt(self, layer: BalancedRoutedExperts) -> None:
        if self._is_built:  # a draft model's layer: it sees few tokens, and its batches are not the target's
            return
        config, method = layer.moe_config, layer.quant_method
        if (config.ep_size, config.ep_rank) != (self._group.size, self._group.rank):
            raise BalancerError(f"{layer.layer_name} is not spread over the expert-parallel group: drop --moe-balancer")
        if layer.expert_map_manager.num_fused_shared_experts:
            raise BalancerError(
                "shared experts that are fused into the routed ones cannot be balanced: turn that fusion off"
            )
        if self.layers and config.num_experts != self.layers[0].moe_config.num_experts:
            raise BalancerError("the model's layers differ in their number of experts: drop --moe-balancer")
        if self._choice.mode == "ultraep":
            if method.uses_meta_device:
                raise BalancerError(
                    "experts that are quantized while they load cannot be balanced: use a checkpoint that is already "
                    "quantized, or drop --quantization"
                )
            SEAMS.wrap("FusedMoEMethodBase.process_weights_after_loading", self._share, on=method)
        self.layers.append(layer)

    @cached_property
    def map(self) -> ExpertMap:
        """The rows and the first layout. Every rank asks once the model is built; later layers are left alone."""
        self._is_built = True
        if not self.layers:
            raise _not_hooked("any MoE layer")
        settings, parallel, moe = self._choice.config, self._config.parallel_config, self.layers[0].moe_config
        experts, banks = moe.num_logical_experts, max(parallel.num_ubatches, 1)
        rows = Rows.for_experts(experts, self._group.size, settings.slots, banks, moe.num_experts - experts)
        backend = parallel.all2all_backend if moe.moe_parallel_config.use_all2all_kernels else None
        # Layers can be quantized differently. A method that has no choice of kernel names none.
        kernels = {SEAMS.optional("experts_cls", on=layer.quant_method) for layer in self.layers}
        for kernel in sorted(each.__name__ if each else "" for each in kernels):
            rows = all2all.fitted(rows, backend, kernel, may_change_slots=settings.slots is None)
        home = linear_homes(len(self.layers), experts, rows.ranks)
        if settings.placement is not None:
            home = placed_homes(settings.placement, self._config, home)
        self._group.require_same((rows, home.tolist()), "have different models or placement files: give all the same")
        if not rows.redundant:
            return ExpertMap(rows, Layout.of_homes(home, rows.ranks), self._group.device)
        loaded = SEAMS.get("EplbState.build_initial_global_physical_to_logical_map")(experts, rows.redundant)
        layout = Layout.of(np.tile(np.reshape(loaded, (rows.ranks, -1)), (len(self.layers), 1, 1)))
        return ExpertMap(rows, layout, self._group.device)

    @cached_property
    def store(self) -> ExpertStore:
        """The memory in which ranks read each other's rows. In mode `observe` it stays empty."""
        return ExpertStore(self.map, self._group, self.domain_size)

    def check_every_layer_is_hooked(self, model: torch.nn.Module) -> None:
        found = {name: module for name, module in model.named_modules() if isinstance(module, RoutedExperts)}
        shared = self.layers if self._choice.mode == "observe" else self.layers[: len(self.store.tensors)]
        missed = [f"{name} ({type(layer).__name__})" for name, layer in found.items() if layer not in shared]
        if missed:
            raise _not_hooked(f"{len(missed)} of {len(found)} MoE layers, such as {missed[0]}")

    def check_weights_are_still_shared(self) -> None:
        """Replicas arrive in the store. A kernel that reads a copy of it would find its slots empty."""
        with self._group.together():
            for (layer, name), address in self._addresses.items():
                if (parameter := getattr(layer, name, None)) is None or parameter.data_ptr() != address:
                    raise BalancerError(
                        f"self-check failed: {layer.layer_name}.{name} was moved after the balancer shared it, so "
                        "replicas would not reach its kernel. This model or loader is not supported yet: drop "
                        "--moe-balancer"
                    )

    def _warn(self, access: Access) -> None:
        if access.missing and self._group.rank == 0:
            logger.warning("UltraEP: %s.", access.warning)

    def _share(self, process: Callable[[RoutedExperts], None], layer: BalancedRoutedExperts) -> None:
        """Add a loaded layer's slots and move its rows into the store. Only one layer is ever held twice."""
        number = self.layers.index(layer)
        if number != len(self.store.tensors):
            raise BalancerError(f"{layer.layer_name} was loaded twice or out of turn: use --load-format auto")
        if self._choice.config.placement is not None:
            weights.move_homes(layer, self.map.layout.home[number])
        weights.add_slots(layer, self.map.rows)
        with weights.equal_activation_scales(layer):
            process(layer)
        self.store.add_layer(tensors := expert_tensors(layer, self._group))
        layer.standing_rows = [rows[: self.map.rows.standing] for rows in self.store.tensors[number]]
        for name, parameter in layer.named_parameters(recurse=False):
            if any(parameter is tensor for tensor in tensors):
                self._addresses[layer, name] = parameter.data_ptr()


def _not_hooked(what: str) -> BalancerError:
    return BalancerError(
        f"self-check failed: the balancer could not hook {what}. This model, or a pipeline stage without experts, is "
        "not supported yet: drop --moe-balancer"
    )
