"""Measure a plan's time and the window of a prefetch in the loaded model. Every rank calls these."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.platforms import current_platform
from vllm.v1.worker.ubatching import dbo_current_ubatch_id

from ultraep_vllm.executor.batch import tokens_of_all_ranks
from ultraep_vllm.executor.experts import BalancedRoutedExperts
from ultraep_vllm.executor.seams import SEAMS
from ultraep_vllm.runtime.balancer import Observer
from ultraep_vllm.runtime.calibration import Gaps, adopt, calibrate_plan, calibrate_window
from ultraep_vllm.runtime.group import Group

_MOST_CPU_TOKENS = 128  # about a second's work, in a small model


@torch.inference_mode()
def measure_plan(config: VllmConfig, layer: BalancedRoutedExperts, banks: Sequence[Observer], group: Group) -> None:
    """At the smallest size that may be planned, because a plan's own time decides the route only near there."""
    moe, least = layer.moe_config, banks[0].router.recorder.tuning.min_tokens
    tokens = min(-(-least // moe.dp_size), config.scheduler_config.max_num_batched_tokens)
    weights = torch.zeros(tokens, moe.experts_per_token, dtype=torch.float32, device=group.device)
    is_captured = _graph_mode(config, tokens) != CUDAGraphMode.NONE
    calibrate_plan(banks, group, lambda ids: layer.plan_only(ids, weights[: len(ids)]), tokens, is_captured=is_captured)


def measure_window(
    runner: Any, layers: Sequence[BalancedRoutedExperts], banks: Sequence[Observer], group: Group
) -> None:
    """From vLLM's made-up batches, with attention. Their prompts are short, so a real window is no shorter."""
    config, tuning = runner.vllm_config, banks[0].router.recorder.tuning
    if len(layers) < 2 or not tuning.overlap:
        return
    largest, is_cpu = config.scheduler_config.max_num_batched_tokens, current_platform.is_cpu()
    # One line serves all sizes, so it is that of the way in which most of the planned ones run.
    middle = (min(tuning.min_tokens // layers[0].moe_config.dp_size, largest) + largest) // 2
    is_cut = _graph_mode(config, middle) == CUDAGraphMode.PIECEWISE
    large, passes = min(largest, _MOST_CPU_TOKENS) if is_cpu else largest, []
    for tokens in (large, -(-large // 4)) * 2:  # twice, as the first time may compile
        with _unplanned(banks), _watched(layers, gaps := Gaps(group.device), is_cut=is_cut) as sizes:
            SEAMS.get("GPUModelRunner._dummy_run", on=runner)(tokens, **{} if is_cpu else {"skip_eplb": True})
        passes.append((sizes[0], gaps.seconds()[: len(layers) - 1]))
    calibrate_window(banks, group, passes)


def _graph_mode(config: VllmConfig, tokens: int) -> CUDAGraphMode:
    """How one engine will run a prefill of this size."""
    compilation = config.compilation_config
    if config.model_config.enforce_eager or tokens > max(compilation.prefill_cudagraph_capture_token_sizes or [0]):
        return CUDAGraphMode.NONE
    return compilation.cudagraph_mode.mixed_mode()


@contextmanager
def _unplanned(banks: Sequence[Observer]) -> Iterator[None]:
    """So that no copy of the balancer's runs in a gap."""
    tuning = banks[0].router.recorder.tuning
    adopt(banks, replace(tuning, min_tokens=sys.maxsize))
    yield
    adopt(banks, tuning)


@contextmanager
def _watched(layers: Sequence[BalancedRoutedExperts], gaps: Gaps, *, is_cut: bool) -> Iterator[list[int]]:
    """Mark the first microbatch's gaps, and list each layer's tokens. In pieces, a prefetch must end with its own."""
    sizes: list[int] = []

    def experts(run: Callable[..., Any], x: Any, topk_weights: Any, topk_ids: Any, *args: Any, **kwargs: Any) -> Any:
        if dbo_current_ubatch_id():
            return run(x, topk_weights, topk_ids, *args, **kwargs)
        gaps.close()
        output = run(x, topk_weights, topk_ids, *args, **kwargs)
        sizes.append(tokens_of_all_ranks(topk_ids, layers[0].moe_config))
        gaps.open()
        return output

    def end_of_piece(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = run(*args, **kwargs)
        if not dbo_current_ubatch_id():
            gaps.close()
        return output

    with ExitStack() as stack:
        for layer in layers:
            SEAMS.wrap("RoutedExperts.forward_modular", experts, on=layer)
            stack.callback(delattr, layer, "forward_modular")
        if is_cut:
            stack.callback(SEAMS.set, "CUDAGraphWrapper.__call__", SEAMS.get("CUDAGraphWrapper.__call__"))
            stack.callback(
                SEAMS.set, "BreakableCUDAGraphCapture.current", SEAMS.get("BreakableCUDAGraphCapture.current")
            )
            SEAMS.wrap("CUDAGraphWrapper.__call__", end_of_piece)
            SEAMS.wrap("BreakableCUDAGraphCapture.current", end_of_piece)
        yield sizes
