"""Chooses each layer's expert kernel, so that the balancer never makes a server slower by changing it.

Most of vLLM's kernels take expert ids, and simply stay. A *monolithic* one routes by itself. It can follow a layout
(see self_routing.py), but cannot use replicas. There are then three outcomes:

    both forms   the same kernel has a form that takes ids. Only the batches that use replicas run that one
    layout only  vLLM's kernel runs every batch
    swap         the next kernel in vLLM's order that takes ids runs every batch
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, cast

import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts, FusedMoEExpertsMonolithic
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ultraep_vllm.common.errors import BalancerError
from ultraep_vllm.common.report import KernelChoice, KernelTiming
from ultraep_vllm.distributed.group import ExpertParallelGroup
from ultraep_vllm.plugin.config import PluginConfig, server_role
from ultraep_vllm.plugin.layers import kernel_probe
from ultraep_vllm.plugin.layers.kernel_probe import ChooseMethod, LayerArguments
from ultraep_vllm.plugin.patch_points import PATCH_POINTS
from ultraep_vllm.vllm_compat import releases

logger = init_logger("vllm.ultraep")

_KERNELS_WITH_OPAQUE_SCALES = ("FlashInferCuteDSLExperts",)
# Assumed: the share of a layer's time that a swap wins back, beyond what vLLM's kernel reaches with its own layout.
_DECODE_GAIN = 0.01
_PREFILL_GAIN = 0.04
_PREFILL_GAIN_WITH_GROUPS = 0.15  # A layout that must keep the router's groups evens the ranks much less.


class ChosenKernel(NamedTuple):
    method: FusedMoEMethodBase
    choice: KernelChoice | None = None  # It is None if vLLM's kernel takes ids.
    form_with_ids: type[FusedMoEExperts] | None = None  # The other form of a monolithic kernel that stays.


class KernelChooser:
    """One for each rank. All ranks build the same layers in the same order, and so time the kernels together.

    Attributes:
        is_layout_only: whether any layer cannot use replicas.
        router_group_size: as in `ResolvedSettings`.
    """

    def __init__(self, config: VllmConfig, plugin_config: PluginConfig, group: ExpertParallelGroup) -> None:
        self._config = config
        self._plugin_config = plugin_config
        self._setting = plugin_config.balancer.expert_kernel
        self._group = group
        self._timings_by_kernel: dict[str, tuple[KernelTiming, ...]] = {}
        self.is_layout_only = False
        self.router_group_size: int | None = None

    def choose(self, layer: RoutedExperts, arguments: LayerArguments, choose_stock: ChooseMethod) -> ChosenKernel:
        """`layer` is being built from `arguments`. `choose_stock` is vLLM's choice of a quantization method."""
        stock_method = choose_stock(layer)
        stock = kernel_class_of(stock_method)
        if stock is None or why_unusable(stock) is None:
            return ChosenKernel(stock_method)

        def choose_usable(of_layer: RoutedExperts) -> FusedMoEMethodBase:
            with _only_usable_kernels(stock):
                return choose_stock(of_layer)

        try:
            usable_method = choose_usable(layer)
            usable = kernel_class_of(usable_method)
        except (ValueError, NotImplementedError):
            usable = None
        if why_unusable(usable):
            usable = None
        # vLLM defines the forms of one kernel, which share their weights, in one module.
        form_with_ids = usable if usable and usable.__module__ == stock.__module__ else None

        obstacle = self._obstacle_to_keeping(stock, layer, has_both_forms=form_with_ids is not None)
        timings: tuple[KernelTiming, ...] = ()
        if obstacle:
            if usable is None or self._setting == "vllm":
                raise self._refusal(stock, obstacle, layer.moe_config)
            keeps_stock = False
            reason = f"it {obstacle}"
        elif usable is None or self._setting == "vllm":
            keeps_stock = True
            reason = "'expert_kernel' is 'vllm'" if usable else "no kernel that takes ids fits the flags"
        elif form_with_ids and not _router_group_size(layer):
            keeps_stock = True
            reason = "both forms share their weights"
        else:
            timings = self._timings(stock, arguments, choose_stock, choose_usable)
            keeps_stock = not self._swap_pays(timings, layer, has_both_forms=form_with_ids is not None)
            reason = f"balancing {'cannot' if keeps_stock else 'can'} win back a swap to {usable.__name__}"
            reason = reason if timings else "the kernels could not be timed"

        if keeps_stock:
            self.is_layout_only |= form_with_ids is None
            self.router_group_size = self.router_group_size or _router_group_size(layer)
            with_replicas = form_with_ids.__name__ if form_with_ids else None
            choice = KernelChoice(stock.__name__, stock.__name__, with_replicas, reason, timings)
            chosen = ChosenKernel(stock_method, choice, form_with_ids)
        else:
            assert usable is not None
            choice = KernelChoice(stock.__name__, usable.__name__, usable.__name__, reason, timings)
            chosen = ChosenKernel(usable_method, choice)
        logger.info_once("UltraEP %s", _describe(choice))
        return chosen

    def _obstacle_to_keeping(
        self, stock: type[FusedMoEExperts], layer: RoutedExperts, has_both_forms: bool
    ) -> str | None:
        """Why vLLM's kernel cannot stay, as words that follow its name."""
        moe = layer.moe_config
        settings = self._plugin_config.balancer
        parallel = self._config.parallel_config
        if not stock.is_monolithic():
            return why_unusable(stock)
        is_layout_given = settings.placement or releases.initial_placement(parallel.eplb_config)
        ignores_groups = is_layout_given or self._plugin_config.policy_name(parallel) == "vllm"
        # One kernel defines this as a method of its instances, though it reads nothing of them.
        reports_its_choice = cast(FusedMoEExpertsMonolithic, object.__new__(stock)).supports_routing_replay_capture()
        obstacles = {
            "'expert_kernel' is 'balancer'": self._setting == "balancer",
            "'route' is 'plan'": settings.route == "plan" and not has_both_forms,
            "there are redundant experts": parallel.eplb_config.num_redundant_experts,
            "the experts do not divide among the ranks": moe.num_logical_experts % self._group.size,
            "the layout would break up the router's groups": ignores_groups and _router_group_size(layer),
            "its router looks experts up by token": layer.hash_indices_table is not None,
            # That model's runner changes the kernel's object between calls, which a view of it would not see.
            "the model hooks into it": self._config.model_config.hf_text_config.model_type.startswith("muse_spark"),
            "the routed experts are to be returned": self._config.aux_output_config.enable_return_routed_experts,
            "does not tell which experts it chose": not reports_its_choice,
        }
        return next((f"routes by itself, and {words}" for words, holds in obstacles.items() if holds), None)

    def _timings(
        self, stock: type[FusedMoEExperts], arguments: LayerArguments, *choosers: ChooseMethod
    ) -> tuple[KernelTiming, ...]:
        if torch.get_default_device().type == "meta":
            return ()
        if stock.__name__ not in self._timings_by_kernel:
            logger.info_once("UltraEP: timing %s, and the kernel that could replace it.", stock.__name__)
            timings = kernel_probe.time_kernels(self._config, self._group, arguments, *choosers)
            self._timings_by_kernel[stock.__name__] = timings
        return self._timings_by_kernel[stock.__name__]

    def _swap_pays(self, timings: tuple[KernelTiming, ...], layer: RoutedExperts, has_both_forms: bool) -> bool:
        if not timings:
            return False
        decode, prefill = timings
        prefill_gain = _PREFILL_GAIN_WITH_GROUPS if _router_group_size(layer) else _PREFILL_GAIN
        pays_in_decode = decode.balancer_seconds * (1 - _DECODE_GAIN) <= decode.vllm_seconds
        # With both forms, a prefill runs the one that takes ids either way.
        pays_in_prefill = has_both_forms or prefill.balancer_seconds * (1 - prefill_gain) <= prefill.vllm_seconds
        role = server_role(self._config)
        return (pays_in_decode or role == "prefill") and (pays_in_prefill or role == "decode")

    def _refusal(self, stock: type[FusedMoEExperts], obstacle: str, config: FusedMoEConfig) -> BalancerError:
        if self._setting == "vllm":
            return BalancerError(f"the expert kernel {stock.__name__} {obstacle}: drop 'expert_kernel'")
        return refusal(stock.__name__, obstacle, config)


def kernel_class_of(method: FusedMoEMethodBase) -> type[FusedMoEExperts] | None:
    """Returns None for a quantization method that has no choice of kernel."""
    kernel_class: type[FusedMoEExperts] | None = PATCH_POINTS.optional("experts_cls", on=method)
    return kernel_class


def why_unusable(kernel_class: type[FusedMoEExperts] | None) -> str | None:
    """What keeps a kernel from using replicas, as words that follow its name, or None."""
    if kernel_class is None:
        return None
    if kernel_class.is_monolithic():
        return "routes by itself"
    if kernel_class.__name__ in _KERNELS_WITH_OPAQUE_SCALES:
        return "keeps scales that have no row for each expert"
    return None


def refusal(kernel_name: str, reason: str, config: FusedMoEConfig) -> BalancerError:
    fix = "use --moe-balancer observe" if config.moe_backend == "auto" else "drop --moe-backend, so that it is chosen"
    return BalancerError(f"the expert kernel {kernel_name} {reason}, and so cannot be balanced: {fix}")


def _router_group_size(layer: RoutedExperts) -> int | None:
    """It is None unless the router first picks some of its groups."""
    num_groups = layer.num_expert_group or 1
    return layer.moe_config.num_logical_experts // num_groups if (layer.topk_group or 1) < num_groups else None


def _describe(choice: KernelChoice) -> str:
    if choice.without_replicas != choice.vllm:
        outcome = f"runs {choice.without_replicas} in place of vLLM's {choice.vllm}"
    elif choice.with_replicas:
        outcome = f"keeps vLLM's {choice.vllm}, and runs {choice.with_replicas} in the batches that use replicas"
    else:
        outcome = f"keeps vLLM's {choice.vllm}, and balances by the layout alone"
    times = [
        f" At {timing.tokens:,} tokens, vLLM's kernel takes {timing.vllm_seconds * 1e6:,.0f} us a layer, and the other "
        f"{timing.balancer_seconds * 1e6:,.0f} us."
        for timing in choice.timings
    ]
    return f"{outcome}, because {choice.reason}.{''.join(times)}"


def _only_usable_kernels(stock: type[FusedMoEExperts]) -> ExitStack:
    patches = ExitStack()
    patches.enter_context(PATCH_POINTS.wrapped("FusedMoEExperts.is_supported_config", _is_supported_and_usable))
    if stock.__name__ == "TrtLlmBf16ExpertsMonolithic":
        # vLLM offers the modular form of this kernel only where the monolithic form cannot run.
        patches.enter_context(
            PATCH_POINTS.wrapped("TrtLlmBf16ExpertsModular._supports_parallel_config", lambda *_: True)
        )
    return patches


def _is_supported_and_usable(
    is_supported_config: Callable[..., tuple[bool, str | None]],
    kernel_class: type[FusedMoEExperts],
    *args: Any,
    **kwargs: Any,
) -> tuple[bool, str | None]:
    if reason := why_unusable(kernel_class):
        return False, f"it {reason}"
    return is_supported_config(kernel_class, *args, **kwargs)
