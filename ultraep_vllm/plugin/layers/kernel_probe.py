"""Times two expert kernels before the model is built, each on a throwaway layer with random weights.

The weights of the real layers are converted for one kernel as they load, so the choice cannot wait for them.
"""

import copy
import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.utils.flashinfer import autotune

from ultraep_vllm.balancer.tuning import REPEATS, time_once, typical_time
from ultraep_vllm.common.report import KernelTiming
from ultraep_vllm.distributed.group import ExpertParallelGroup
from ultraep_vllm.plugin.layers.batch import made_up_batch

logger = init_logger("vllm.ultraep")

ChooseMethod = Callable[[RoutedExperts], FusedMoEMethodBase]

_DECODE_TOKENS = 32  # These two are over all ranks.
_PREFILL_TOKENS = 8192
_UNIT_EXPONENT = 127  # A scale of one byte is an exponent with this bias.


class LayerArguments(NamedTuple):
    """The arguments of `RoutedExperts.__init__`."""

    layer_name: str
    params_dtype: torch.dtype
    moe_config: FusedMoEConfig
    quant_config: QuantizationConfig | None
    keywords: dict[str, Any]


class _ProbeRoutedExperts(RoutedExperts):
    """The class name must contain "RoutedExperts", by which compressed-tensors finds the layers to quantize."""

    def __init__(self, arguments: LayerArguments, choose_method: ChooseMethod) -> None:
        object.__setattr__(self, "_choose_method", choose_method)
        layer_name, params_dtype, moe_config, quant_config, keywords = arguments
        # A method rounds the sizes in its config up.
        super().__init__(layer_name, params_dtype, copy.copy(moe_config), quant_config, **keywords)

    @override
    def _get_quant_method(self, *args: Any, **kwargs: Any) -> FusedMoEMethodBase:
        return self._choose_method(self)  # type: ignore[no-any-return, operator]


def time_kernels(
    config: VllmConfig, group: ExpertParallelGroup, arguments: LayerArguments, *choosers: ChooseMethod
) -> tuple[KernelTiming, ...]:
    """The times at a decode size and at a prefill size, or none if a kernel fails. Every rank gets the same.

    choosers: they give vLLM's method, and then the one that could replace it.
    """
    moe = arguments.moe_config
    num_senders = moe.dp_size * moe.sp_size
    max_own_tokens = config.scheduler_config.max_num_batched_tokens // moe.sp_size
    sizes = [max(1, min(tokens // num_senders, max_own_tokens)) for tokens in (_DECODE_TOKENS, _PREFILL_TOKENS)]
    own_seconds = None
    try:
        own_seconds = [_seconds(config, _loaded(arguments, choose, group.device), sizes, group) for choose in choosers]
    except Exception as error:  # The start does not need the times, because vLLM's own kernel can stay.
        logger.warning("UltraEP could not time the expert kernels, so it keeps vLLM's: %r", error)
    gc.collect()  # A layer refers to itself through its weights' loaders, and the model needs its memory.
    all_seconds = group.gather(own_seconds)
    if None in all_seconds:
        return ()
    slowest = torch.tensor(all_seconds, dtype=torch.float64, device="cpu").amax(0).T.tolist()
    return tuple(KernelTiming(size * num_senders, *seconds) for size, seconds in zip(sizes, slowest, strict=True))


def _loaded(arguments: LayerArguments, choose_method: ChooseMethod, device: torch.device) -> RoutedExperts:
    layer = _ProbeRoutedExperts(arguments, choose_method)
    generator = torch.Generator(device).manual_seed(0)  # The global generator is the sampler's.
    if layer.e_score_correction_bias is not None:
        # The model's own is not loaded yet.
        layer.e_score_correction_bias = torch.nn.Parameter(torch.zeros_like(layer.e_score_correction_bias), False)
    for name, parameter in layer.named_parameters(recurse=False):
        if "scale" in name:
            parameter.data.fill_(1 if parameter.is_floating_point() else _UNIT_EXPONENT)
        elif "weight" in name and "shape" not in name and "idx" not in name:
            noise = torch.rand(parameter.shape, dtype=torch.bfloat16, device=device, generator=generator)
            parameter.data.copy_(noise.sub_(0.5).div_(16) if parameter.is_floating_point() else noise.mul_(127))
    with torch.device("cpu"):  # vLLM converts weights outside the block in which it builds them.
        layer.quant_method.process_weights_after_loading(layer)
        RoutedExperts._ensure_moe_quant_config_init(layer)
    return layer


@torch.inference_mode()
def _seconds(config: VllmConfig, layer: RoutedExperts, sizes: list[int], group: ExpertParallelGroup) -> list[float]:
    moe = layer.moe_config
    device = group.device
    generator = torch.Generator(device).manual_seed(0)
    run_layer = _with_routing(layer)
    seconds = []
    for num_tokens in sizes:
        x = torch.randn(num_tokens, moe.hidden_dim, dtype=moe.in_dtype, device=device, generator=generator)
        logits = torch.randn(num_tokens, moe.num_logical_experts, device=device, generator=generator)
        logits = logits.to(moe.router_logits_dtype or moe.in_dtype)
        with torch.device("cpu"), made_up_batch(config, moe, num_tokens):
            with _tuning(config, num_tokens * moe.dp_size * moe.sp_size):
                run_layer(x, logits)
            times = [time_once(device, lambda: run_layer(x, logits)) for _ in range(1 + REPEATS)]  # noqa: B023
        seconds.append(typical_time(times, device))
    return seconds


def _with_routing(layer: RoutedExperts) -> Callable[[torch.Tensor, torch.Tensor], object]:
    if layer.quant_method.is_monolithic:
        return layer.forward_monolithic
    router = create_fused_moe_router(
        top_k=layer.top_k,
        global_num_experts=layer.global_num_experts,
        renormalize=layer.renormalize,
        use_grouped_topk=layer.use_grouped_topk,
        num_expert_group=layer.num_expert_group,
        topk_group=layer.topk_group,
        scoring_func=layer.scoring_func,
        routed_scaling_factor=layer.routed_scaling_factor,
        e_score_correction_bias=layer.e_score_correction_bias,
        custom_routing_function=layer.custom_routing_function,
    )
    ids_dtype = layer.quant_method.topk_indices_dtype
    return lambda x, logits: layer.forward_modular(x, *router.select_experts(x, logits, ids_dtype))


@contextmanager
def _tuning(config: VllmConfig, num_tokens: int) -> Iterator[None]:
    """FlashInfer's kernels can be much slower until they are tuned, as vLLM's warm-up will do."""
    with ExitStack() as stack:
        if config.kernel_config.enable_flashinfer_autotune:
            stack.enter_context(autotune(tune_mode=True, tuning_buckets=(num_tokens,)))
        yield
