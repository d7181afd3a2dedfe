"""The balancer's state in one worker, and the steps that `BalancedWorker` takes with it."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from vllm.distributed import get_ep_group, get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.warmup import kernel_warmup
from vllm.platforms import current_platform
from vllm.v1.worker.gpu_worker import Worker

from ultraep_vllm.balancer.balancer import Balancer
from ultraep_vllm.balancer.calibration import apply_settings, calibrate_pair_time
from ultraep_vllm.balancer.counters import Download
from ultraep_vllm.balancer.startup import start_balancers, start_observers
from ultraep_vllm.balancer.steps import Steps
from ultraep_vllm.balancer.tuning import ExpertShape
from ultraep_vllm.common.errors import BalancerError
from ultraep_vllm.common.report import ServerInfo
from ultraep_vllm.common.settings import ControlMode
from ultraep_vllm.common.wire import Bytes
from ultraep_vllm.distributed.group import ExpertParallelGroup
from ultraep_vllm.placement.rebalance_policy import FIRST_CHECK_STEP
from ultraep_vllm.plugin.config import PluginConfig
from ultraep_vllm.plugin.eplb.driver import EplbDriver
from ultraep_vllm.plugin.layers.any_kernel import install_routed_experts
from ultraep_vllm.plugin.layers.batch import batch_limits
from ultraep_vllm.plugin.layers.collectives import sum_counts
from ultraep_vllm.plugin.layers.mega_moe import install_mega_moe
from ultraep_vllm.plugin.layers.self_routing import running_both_forms
from ultraep_vllm.plugin.loading.live_weights import hook_load_weights
from ultraep_vllm.plugin.loading.load_hooks import LoadHooks
from ultraep_vllm.plugin.loading.memory_pools import WeightPools
from ultraep_vllm.plugin.loading.weight_processing import hook_layerwise_reload, keep_tuned_configs
from ultraep_vllm.plugin.patch_points import PATCH_POINTS
from ultraep_vllm.plugin.worker import calibration, graph_prefetch, kernel_timing, memory_footprint, startup_log
from ultraep_vllm.plugin.worker.control import ModeRequests
from ultraep_vllm.plugin.worker.reports import ReportSource, WorkerStatus
from ultraep_vllm.plugin.worker.shared_expert_calibration import hide_plans_behind_shared_expert
from ultraep_vllm.plugin.worker.sleep_and_reload import SleepAndReload
from ultraep_vllm.plugin.worker.waterfill_check import start_waterfill

logger = init_logger("vllm.ultraep")


class WorkerBalancer:
    """Everything that the plugin keeps in a worker, as `worker.ultraep`.

    The methods up to `begin_serving` run once and in this order, on every rank. Most of them run collectives.
    """

    def __init__(self, worker: Worker, pools: WeightPools) -> None:
        plugin_config = PluginConfig.read(worker.vllm_config.additional_config)
        assert plugin_config is not None
        assert worker.device is not None
        self._worker = worker
        self._mode = plugin_config.mode
        self._config = plugin_config.balancer
        self._limits = batch_limits(worker.vllm_config)
        self._first_mode: ControlMode = "observe" if plugin_config.starts_observing else "ultraep"
        self._steps: Steps | None = None  # From `begin_serving` on.
        self.group = ExpertParallelGroup(get_ep_group().cpu_group, worker.device, sum_counts)
        self.balancers: list[Balancer] = []  # One for each microbatch, from `start` on.
        self.sleep_and_reload: SleepAndReload | None = None  # From `start` on, and only in mode `ultraep`.

        PATCH_POINTS.check("CUDAGraph.capture_begin", "CUDAGraph.capture_end", "CUDAGraph.replay")
        self._check_min_tokens()
        self.loading = LoadHooks(worker.vllm_config, plugin_config, self.group, pools)
        self.eplb = EplbDriver(worker, plugin_config, self.loading, self.group, pools)
        install_routed_experts(worker.vllm_config, self.loading)
        install_mega_moe()
        PATCH_POINTS.wrap("BaseModelLoader.create_model", self._create_model)
        if self._mode == "ultraep":
            hook_layerwise_reload()

    def _create_model(self, create_model: Callable[..., torch.nn.Module], *args: Any, **kwargs: Any) -> torch.nn.Module:
        """Fix the layout between building the model and loading its weights. A draft model is built second."""
        is_draft = bool(self.loading.layers)
        model = create_model(*args, **kwargs)
        self.loading.after_model_built()
        if not is_draft:
            self.eplb.after_model_built(model)
        return model

    def start(self) -> None:
        """The weights are loaded. Make the balancers, run their self-check, and give them to the layers."""
        loading = self.loading
        loading.after_weights_loaded(self._worker.get_model())
        if self._mode == "ultraep":
            loading.move_into_layout()
            keep_tuned_configs(loading.layout_state.capacity)
        if self._config.waterfill:
            start_waterfill(loading.layers, self._worker.vllm_config, loading.store, self._config.kernels)
        # The kernel is timed again once vLLM has tuned it. This first run also grows vLLM's workspace to what the
        # timing needs, before the KV cache is sized.
        self._expert_shape = self._measure_expert_shape()

        max_tokens = self._limits.max_padded_tokens
        if self._mode == "observe":
            self.balancers = start_observers(
                loading.layout_state,
                self.group,
                self._expert_shape,
                self._config,
                max_tokens,
                loading.domain_size,
                self._log_stage,
            )
        else:
            config = self._config
            if loading.kernels.is_layout_only:
                config = replace(config, route="table", prefetch=False)  # No batch then gets a replica.
            self.balancers = start_balancers(loading.store, self._expert_shape, config, max_tokens, self._log_stage)
            recorder = self.balancers[0].remapper.recorder
            settings = replace(
                recorder.settings,
                router_group_size=loading.kernels.router_group_size,
                has_gathered_ids=all(layer.has_gathered_ids for layer in loading.layers),
                waterfill_per_load=recorder.layout_state.capacity.num_shared / recorder.settings.top_k,
            )
            apply_settings(self.balancers, settings)
            self.sleep_and_reload = SleepAndReload(self._worker, loading, self.eplb.controller, self._config)
            hook_load_weights(self._worker, loading, self.sleep_and_reload.check_may_write)
        for balancer in self.balancers:
            if balancer.slots:
                balancer.slots.is_piecewise = graph_prefetch.is_capturing_piecewise
        for layer_index, layer in enumerate(loading.layers):
            layer.bind(self.balancers, layer_index)
        self._recorder = self.balancers[0].remapper.recorder
        self.eplb.after_weights_loaded(self._recorder)

    def tune_kernels_and_calibrate(self, tune_kernels: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """On a GPU this wraps vLLM's tuning of its kernels, which comes just before it captures CUDA graphs."""
        with running_both_forms():
            tune_kernels(*args, **kwargs)
        # vLLM keeps the warm-up's peak of memory free for good, and no batch will need as much as the timing does.
        with kernel_warmup._outside_kv_cache_transient_window(self._worker):
            if pair_seconds := self._measure_expert_shape().pair_seconds:
                calibrate_pair_time(self.balancers, pair_seconds)
            self.calibrate()

    def calibrate(self) -> None:
        """Measure the costs that depend on the whole model. A given `copy_cost` stands for all but the overlap time."""
        config = self._config
        if config.copy_cost is None or config.overlap is None:
            self._calibrate_large_batches()
        # This comes last, because it depends on `min_tokens`.
        layers = self.loading.layers
        calibration.start_agreements(self._worker.vllm_config, layers, self.balancers, self.group, config.copy_cost)

    def _calibrate_large_batches(self) -> None:
        config = self._config
        is_copy_cost_given = config.copy_cost is not None
        vllm_config = self._worker.vllm_config
        runner = self._worker.model_runner
        layers = self.loading.layers
        if not is_copy_cost_given:
            self._log_stage("timing a plan")
            calibration.measure_plan_time(vllm_config, layers[0], self.balancers, self.group)
            hide_plans_behind_shared_expert(runner, layers, self.balancers, self.group, config)
        self._log_stage("timing the window in which a prefetch is hidden")
        if config.overlap is None and current_platform.is_cuda():
            calibration.measure_kernel_prefetch(runner, layers, self.balancers, self.group)
        calibration.measure_overlap_time(runner, layers, self.balancers, self.group)
        if not is_copy_cost_given and config.min_tokens is None:
            calibration.lower_min_tokens(vllm_config, layers, self.balancers)

    def begin_serving(self) -> None:
        """Forget the warm-up's batches, and log what was set up."""
        for balancer in self.balancers:
            balancer.remapper.reset()
        history = self.loading.history
        if history and history.found:
            # The saved history counts for only so many batches, so that new traffic soon outweighs it.
            num_batches = min(history.found.batches, FIRST_CHECK_STEP)
            self._recorder.start_from(replace(history.found.summary, batches=num_batches))
        self._steps = Steps(self.balancers, self._first_mode)
        self.eplb.set_observing(self._first_mode == "observe")
        has_engines = self._config.control and self._worker.parallel_config.data_parallel_size > 1
        self._mode_requests = ModeRequests(self.group, self._switch_mode, has_engines)
        added_bytes = memory_footprint.added_bytes(self.loading, self.balancers, self.eplb.buffer_bytes)
        self.info = self._server_info(memory_bytes=sum(added_bytes.values()))
        self._reports = ReportSource(self._recorder, WorkerStatus(self.info, self.eplb.status))
        if self.group.rank == 0:
            startup_log.log_setup(self.info, self._limits.max_microbatch_tokens_all_ranks)
            if history and self.info.first_layout == "history":
                self._log_stage(f"the layout comes from the saved load history, {history.path}")
            startup_log.log_memory(added_bytes)
            startup_log.log_costs(self.info, self.eplb.communicator, self.eplb.move_seconds)

    def begin_batch(self, num_tokens: int) -> None:
        if self.sleep_and_reload and self.sleep_and_reload.is_paused and num_tokens:
            self.sleep_and_reload.resume()
        if self._steps and num_tokens:
            self._mode_requests.begin_step()
            self._steps.begin()

    def end_batch(self, num_tokens: int) -> None:
        if self._steps:
            self._steps.end()
            self._mode_requests.end_step()
            if self.loading.history:
                self.loading.history.end_step(self._recorder)
            return
        if num_tokens:
            self._check_the_balancer_ran(num_tokens)
        for balancer in self.balancers:
            balancer.end_batch()

    def before_weight_update(self) -> None:
        if self.sleep_and_reload:
            self.sleep_and_reload.pause_to_write()

    def shutdown(self) -> None:
        if self._steps and self.loading.history:
            self.loading.history.close(self._recorder)

    def report(self, since: int, new_mode: ControlMode | None = None) -> Bytes | None:
        """All ranks of a pipeline stage hold the same counters, so only one answers. This never waits for a GPU."""
        assert self._steps is not None
        if new_mode and self._config.control:
            self._mode_requests.add(new_mode)
        if self.loading.history:
            self.loading.history.save_if_due(self._recorder)  # An idle server has no steps, but is still polled.
        if self.info.settings.costs.relay:
            for bank in self.loading.store.banks:
                self._recorder.run_in_background(partial(_warn_of_late_relays, Download(bank.missed).start()))
        if get_tp_group().rank_in_group != 0:
            return None
        mode = self._mode_requests.pending or self._steps.mode
        self.info = replace(self.info, mode=mode, settings=self._recorder.settings)
        self._reports.status = WorkerStatus(self.info, self.eplb.status, self._steps.is_stopped)
        return self._reports.answer(since, wait=self.group.device.type == "cpu")

    def _switch_mode(self, mode: ControlMode) -> None:
        assert self._steps is not None
        self._steps.switch_mode(mode)
        self.eplb.set_observing(mode == "observe")
        self._log_stage(f"every rank is now in mode {mode}")

    def _check_min_tokens(self) -> None:
        min_tokens = self._config.min_tokens
        max_tokens = self._limits.max_microbatch_tokens_all_ranks
        if min_tokens is not None and min_tokens > max_tokens:
            raise BalancerError(
                f"'min_tokens' is {min_tokens:,}, but a batch has at most {max_tokens:,} tokens, so "
                "none would be balanced: lower it, or raise --max-num-batched-tokens"
            )

    def _check_the_balancer_ran(self, num_tokens: int) -> None:
        """Some models launch an expert kernel themselves at some sizes, on ids that ignore the slots and the layout."""
        if self.balancers and not any(balancer.remapper.routes for balancer in self.balancers):
            raise BalancerError(
                f"self-check failed: a batch of {num_tokens} tokens bypassed the balancer in every MoE layer. Drop the "
                "flags and variables that choose this model's own expert kernels, or else --moe-balancer"
            )

    def _measure_expert_shape(self) -> ExpertShape:
        """The shape of the layer with the most work, with its kernel's time unless the settings make that needless."""
        shapes = {layer: kernel_timing.expert_shape(layer) for layer in self.loading.layers}
        busiest = max(shapes, key=lambda layer: (shapes[layer].top_k, shapes[layer].nbytes))
        if self._config.copy_cost is not None and self._config.min_tokens is not None:
            return shapes[busiest]
        self._log_stage(f"timing the expert kernel, {busiest.kernel_name}")
        ids_by_rank = kernel_timing.static_expert_ids(self.loading.layout_state, has_slots=self._mode != "observe")
        own_seconds = kernel_timing.seconds_per_pair(busiest, self._worker.vllm_config, self.group, ids_by_rank)
        # A rank whose time was too short to measure takes the others' figure.
        measured = [seconds for seconds in self.group.gather(own_seconds) if seconds]
        shape = replace(shapes[busiest], pair_seconds=min(measured, default=None))
        if self._config.copy_cost is not None or self.balancers:
            return shape
        own_seconds = kernel_timing.seconds_per_added_expert(busiest, self._worker.vllm_config, self.group, ids_by_rank)
        measured = [seconds for seconds in self.group.gather(own_seconds) if seconds is not None]
        return replace(shape, added_expert_seconds=min(measured, default=0))

    def _server_info(self, memory_bytes: int) -> ServerInfo:
        config = self._config
        given = {name: value for name, value in asdict(config).items() if name in config.overridden}
        return ServerInfo(
            model=str(self._worker.model_config.served_model_name),
            mode=self._first_mode,
            device=self.group.device.type,
            settings=self._recorder.settings,
            num_experts=self._recorder.layout_state.num_experts,
            layers=self.loading.layer_numbers,
            expert_bytes=self._expert_shape.nbytes,
            overridden=config.overridden,
            given=json.dumps(given),
            mover=self.eplb.policy_name,
            timeout=config.timeout,
            memory_bytes=memory_bytes,
            expert_kernels=list(dict.fromkeys(layer.kernel_choice for layer in self.loading.layers)),
            first_layout=self.loading.first_layout_origin,
            waterfill=config.waterfill,
        )

    def _log_stage(self, stage: str) -> None:
        if self.group.rank == 0:
            logger.info("UltraEP: %s.", stage)


def _warn_of_late_relays(missed_by_peer: Download) -> None:
    for peer in missed_by_peer.wait().nonzero()[0].tolist():
        logger.warning_once("UltraEP: rank %d did not relay a replica in time, so its home sent it.", peer)
