"""Measures a plan, an agreement and the prefetch overlap time in the loaded model. Every rank calls these functions."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed import get_tp_group
from vllm.platforms import current_platform
from vllm.utils.math_utils import cdiv
from vllm.v1.worker.ubatching import dbo_current_ubatch_id

from ultraep_vllm.balancer import agreement
from ultraep_vllm.balancer.balancer import Balancer
from ultraep_vllm.balancer.calibration import (
    OverlapStopwatch,
    TimedPass,
    apply_settings,
    calibrate_agreement,
    calibrate_kernel_prefetch,
    calibrate_overlap_time,
    calibrate_plan,
)
from ultraep_vllm.balancer.replica_slots import ReplicaSlots
from ultraep_vllm.balancer.sm_reservation import SmReservation
from ultraep_vllm.balancer.tuning import in_proportion, neighbour_sources
from ultraep_vllm.core.cost_model import reachable_min_tokens
from ultraep_vllm.distributed.group import ExpertParallelGroup
from ultraep_vllm.plugin.layers.balanced_layer import BalancedLayer
from ultraep_vllm.plugin.layers.batch import batch_limits
from ultraep_vllm.plugin.layers.collectives import sum_marks
from ultraep_vllm.plugin.patch_points import PATCH_POINTS
from ultraep_vllm.plugin.worker.graph_prefetch import make_sm_reservation, max_full_graph_tokens

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

_MAX_CPU_TOKENS = 128  # This is about a second's work, in a small model.
_SMALL_BATCH_DIVISOR = 4  # The two batch sizes must be far enough apart to give a slope.
_NUM_ROUNDS = 2  # The first round may compile kernels.


@torch.inference_mode()
def measure_plan_time(
    config: VllmConfig, layer: BalancedLayer, balancers: Sequence[Balancer], group: ExpertParallelGroup
) -> None:
    """Time the smallest batch that may be planned. Only near that size does a plan's own time decide the route."""
    min_tokens = balancers[0].remapper.recorder.settings.min_tokens
    num_tokens = min(cdiv(min_tokens, layer.moe_config.dp_size), config.scheduler_config.max_num_batched_tokens)
    weights = torch.zeros(num_tokens, layer.moe_config.experts_per_token, dtype=torch.float32, device=group.device)

    def plan(topk_ids: torch.Tensor) -> None:
        layer.plan_only(topk_ids, weights[: len(topk_ids)])

    is_captured = _prefill_graph_mode(config, num_tokens) != CUDAGraphMode.NONE
    calibrate_plan(balancers, group, plan, num_tokens, is_captured=is_captured)


def measure_kernel_prefetch(
    runner: "GPUModelRunner", layers: Sequence[BalancedLayer], balancers: Sequence[Balancer], group: ExpertParallelGroup
) -> None:
    """Time the prefetch of a full graph beside the model's own kernels, and reserve SMs for it only if it pays."""
    config = runner.vllm_config
    settings = balancers[0].remapper.recorder.settings
    num_tokens = max_full_graph_tokens(runner)
    # `lower_min_tokens` goes no lower than half of the largest batch.
    lowest_min_tokens = min(settings.min_tokens, batch_limits(config).max_microbatch_tokens_all_ranks // 2)
    may_be_large = num_tokens * config.parallel_config.data_parallel_size >= max(lowest_min_tokens, 1)
    if len(layers) < 2 or not settings.costs.overlap or not may_be_large:
        return

    def time_passes(slots: ReplicaSlots | None) -> list[TimedPass]:
        return [_time_gaps(runner, layers, balancers, group, num_tokens, slots) for _ in range(_NUM_ROUNDS)]

    def use_reservation(reservation: SmReservation) -> None:
        for balancer in balancers:
            if balancer.slots:
                balancer.slots.reservation = reservation

    use_reservation(make_sm_reservation(config))
    plain = time_passes(None)
    # Mode `observe` has no slots to copy into, and so counts on no overlap in full graphs.
    with_prefetch = time_passes(balancers[0].slots) if balancers[0].slots else []
    if not calibrate_kernel_prefetch(balancers, group, plain, with_prefetch):
        use_reservation(SmReservation())


def measure_overlap_time(
    runner: "GPUModelRunner", layers: Sequence[BalancedLayer], balancers: Sequence[Balancer], group: ExpertParallelGroup
) -> None:
    """Time the gaps between MoE layers in vLLM's dummy batches. The prompts are short, so real gaps are no less."""
    if len(layers) < 2 or not balancers[0].remapper.recorder.settings.costs.overlap:
        return
    max_tokens = runner.vllm_config.scheduler_config.max_num_batched_tokens
    large_batch = min(max_tokens, _MAX_CPU_TOKENS) if current_platform.is_cpu() else max_tokens
    small_batch = cdiv(large_batch, _SMALL_BATCH_DIVISOR)
    batches = (large_batch, small_batch) * _NUM_ROUNDS
    passes = [_time_gaps(runner, layers, balancers, group, num_tokens) for num_tokens in batches]
    calibrate_overlap_time(balancers, group, passes)


def lower_min_tokens(config: VllmConfig, layers: Sequence[BalancedLayer], balancers: Sequence[Balancer]) -> None:
    """Lower a `min_tokens` that few batches would reach, as far as smaller batches can still gain."""
    recorder = balancers[0].remapper.recorder
    settings = recorder.settings
    costs = settings.costs
    if settings.route == "plan":
        # Every large batch is then planned, so one that only a prefetch could help would pay for a plan.
        costs = replace(costs, window=0, window_per_load=0)
    min_tokens = reachable_min_tokens(
        costs,
        recorder.layout_state.capacity.num_ranks,
        recorder.layout_state.num_experts,
        settings.top_k,
        batch_limits(config).max_microbatch_tokens_all_ranks,
    )
    apply_settings(balancers, replace(settings, min_tokens=min_tokens))
    if config.parallel_config.use_ubatching:
        for layer in layers:
            layer.large_only_as_microbatch = range(min_tokens, settings.min_tokens)


@torch.inference_mode()
def start_agreements(
    config: VllmConfig,
    layers: Sequence[BalancedLayer],
    balancers: Sequence[Balancer],
    group: ExpertParallelGroup,
    copy_cost: int | None,
) -> None:
    """Let small batches choose their copies without gathered ids, at the sizes where that repays a collective."""
    recorder = balancers[0].remapper.recorder
    if not agreement.could_gain_by_agreement(recorder.settings):
        return
    is_distributed = any(layer.remaps_own_tokens for layer in layers)
    for balancer in balancers:
        balancer.remapper.sum_marks = partial(sum_marks, is_distributed=is_distributed)
    if copy_cost is None:
        has_graphs = not config.model_config.enforce_eager and bool(config.compilation_config.cudagraph_mode)
        calibrate_agreement(balancers, group, is_captured=has_graphs)
        return
    seconds = agreement.ALL_TO_ALL_SECONDS if is_distributed else agreement.TENSOR_PARALLEL_SECONDS
    cost = in_proportion(seconds, copy_cost)
    apply_settings(balancers, agreement.with_agreement(recorder.settings, cost, recorder.layout_state.num_experts))


def _prefill_graph_mode(config: VllmConfig, num_tokens: int) -> CUDAGraphMode:
    """How one engine will run a prefill of this size."""
    compilation = config.compilation_config
    max_captured_tokens = max(compilation.prefill_cudagraph_capture_token_sizes or [0])
    if config.model_config.enforce_eager or num_tokens > max_captured_tokens:
        return CUDAGraphMode.NONE
    return compilation.cudagraph_mode.mixed_mode()


@contextmanager
def _without_copies(balancers: Sequence[Balancer]) -> Iterator[None]:
    """Treat every batch as small, so that none of the balancer's own copies runs in a gap."""
    settings = balancers[0].remapper.recorder.settings
    apply_settings(balancers, replace(settings, min_tokens=sys.maxsize))
    yield
    apply_settings(balancers, settings)


def _time_gaps(
    runner: "GPUModelRunner",
    layers: Sequence[BalancedLayer],
    balancers: Sequence[Balancer],
    group: ExpertParallelGroup,
    num_tokens: int,
    prefetch_into: ReplicaSlots | None = None,
) -> TimedPass:
    """Run one dummy batch, and time the gaps between its MoE layers."""
    marker = _GapMarker(OverlapStopwatch(group.device), prefetch_into)
    with _without_copies(balancers), _marking_gaps(layers, marker):
        if current_platform.is_cpu():
            runner._dummy_run(num_tokens)
        else:
            runner._dummy_run(num_tokens, skip_eplb=True)
    return marker.num_tokens_by_layer[0], marker.gaps.seconds()[: len(layers) - 1]


class _GapMarker:
    """A `LayerListener` that marks the gaps between the MoE layers of the first microbatch.

    With `prefetch_into`, each gap also includes the copy kernel's prefetch of one expert, and the wait for it.
    """

    def __init__(self, gaps: OverlapStopwatch, prefetch_into: ReplicaSlots | None) -> None:
        self.gaps = gaps
        self.num_tokens_by_layer: list[int] = []
        self._slots = prefetch_into
        if prefetch_into:
            self._sources = neighbour_sources(prefetch_into.store)

    def on_shared_expert(self) -> None:
        """Its time is promised to a plan's copies, which use the same links as a prefetch."""
        if dbo_current_ubatch_id() == 0:
            self.gaps.close()

    def on_layer_begin(self, num_tokens: int) -> None:
        if dbo_current_ubatch_id() == 0:
            if self._slots:
                self._slots.wait()
            self.gaps.close()
            self.num_tokens_by_layer.append(num_tokens)

    def on_layer_end(self) -> None:
        if dbo_current_ubatch_id() == 0:
            self.gaps.open()
            next_layer = len(self.num_tokens_by_layer)
            if self._slots and next_layer < len(self._slots.store.tensors):
                self._slots.prefetch_by_kernel(next_layer, self._sources)

    def run_collective(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A collective and a copy share the same links, so the collective's time cannot hide a prefetch."""
        if dbo_current_ubatch_id() != 0:
            return collective(*args, **kwargs)
        with self.gaps.paused():
            return collective(*args, **kwargs)


@contextmanager
def _marking_gaps(layers: Sequence[BalancedLayer], marker: _GapMarker) -> Iterator[None]:
    for layer in layers:
        layer.listener = marker
    with ExitStack() as patches:
        if communicator := get_tp_group().device_communicator:
            for collective in ("all_reduce", "all_gather", "reduce_scatter"):
                name = f"DeviceCommunicatorBase.{collective}"
                patches.enter_context(PATCH_POINTS.wrapped(name, marker.run_collective, on=communicator))
        if "flashinfer.comm" in sys.modules:
            patches.enter_context(PATCH_POINTS.wrapped("allreduce_fusion", marker.run_collective))
        yield
    for layer in layers:
        layer.listener = None
