"""Time a layer's own expert kernel. A quantized one is several times as quick as a plain matrix product."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ultraep_vllm.executor.seams import SEAMS
from ultraep_vllm.runtime.group import Group
from ultraep_vllm.runtime.tuning import REPEATS, seconds_once, typical

# A busy rank's load: enough that arithmetic decides its time, and not the reading of weights.
_PAIRS = {"cuda": 8192, "cpu": 256}


@torch.inference_mode()
def load_seconds(layer: RoutedExperts, config: VllmConfig, group: Group, ids_of: Sequence[range]) -> float | None:
    """The time that one more pair takes on this rank, or None if it is too short to tell. Every rank calls this.

    The even ranks get all of a batch, and then the odd ones. What a kernel spends on each token of the batch, wherever
    its experts are, drops out of the difference.

    ids_of: for each rank, the ids under which the kernel knows its home experts.
    """
    moe, top_k = layer.moe_config, layer.moe_config.experts_per_token
    senders = moe.dp_size * moe.sp_size
    wanted = -(-_PAIRS[group.device.type] * (group.size // 2) // (top_k * senders))
    tokens = max(1, min(wanted, config.scheduler_config.max_num_batched_tokens // moe.sp_size))
    results = []
    for parity in (0, 1):
        # Take the busy ranks' first rows, then their second, and so on, until a token can have distinct experts.
        places = sorted(
            (rank % 2 != parity, row, each) for rank, ids in enumerate(ids_of) for row, each in enumerate(ids)
        )
        chosen = torch.tensor([each for *_, each in places[: max(top_k, len(ids_of[parity::2]))]])
        ids = chosen[torch.arange(tokens * top_k) % len(chosen)].view(tokens, top_k)
        own = ids_of[group.rank]
        pairs = int(((ids >= own.start) & (ids < own.stop)).sum()) * senders
        results.append((pairs, _kernel_seconds(layer, config, ids, group.device)))
    (few, short), (many, long) = sorted(results)
    return (long - short) / (many - few) if many > few and long > short else None


def _kernel_seconds(layer: RoutedExperts, config: VllmConfig, ids: torch.Tensor, device: torch.device) -> float:
    """The whole layer runs, with its dispatch and combine, so that the kernel gets its input in the form it needs."""
    moe, method, times = layer.moe_config, layer.quant_method, list[float]()
    assert method.moe_kernel is not None
    kernel = method.moe_kernel.fused_experts

    def timed(apply: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        results: list[Any] = []
        times.append(seconds_once(device, lambda: results.append(apply(*args, **kwargs))))
        return results[0]

    generator = torch.Generator(device).manual_seed(0)  # the global one is the sampler's
    x = torch.randn(len(ids), moe.hidden_dim, dtype=moe.in_dtype, device=device, generator=generator)
    ids = ids.to(device, method.topk_indices_dtype or torch.int32)
    weights, tokens = torch.full_like(ids, 1 / ids.shape[1], dtype=torch.float32), len(ids) * moe.sp_size
    sizes = torch.full((config.parallel_config.data_parallel_size,), tokens, dtype=torch.int32, device="cpu")
    with ExitStack() as stack:
        stack.enter_context(set_forward_context(None, config, tokens, sizes))
        if ranks := get_forward_context().dp_metadata:
            stack.enter_context(ranks.sp_local_sizes(moe.sp_size))
        SEAMS.wrap("FusedMoEExpertsModular.apply", timed, on=kernel)
        stack.callback(delattr, kernel, "apply")
        SEAMS.get("RoutedExperts._ensure_moe_quant_config_init", on=layer)()
        for _ in range(1 + REPEATS):
            layer.forward_modular(x.clone(), weights.clone(), ids.clone())
    return typical(times, device) if times else 0.0  # vLLM skips the kernel on a rank that receives no token
