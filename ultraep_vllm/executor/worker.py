"""The balancer's life in a vLLM worker: start once the model has loaded, and answer for the counters."""

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch
from vllm.distributed import get_ep_group, get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.models.utils import extract_layer_index

from ultraep_vllm.executor import calibration, timing, weights
from ultraep_vllm.executor.batch import batch_limits
from ultraep_vllm.executor.choice import Choice
from ultraep_vllm.executor.collectives import sum_counts
from ultraep_vllm.executor.conversion import follow_reloads
from ultraep_vllm.executor.engine import READ_METHOD
from ultraep_vllm.executor.experts import override_experts
from ultraep_vllm.executor.loading import Loading
from ultraep_vllm.executor.mover import Mover
from ultraep_vllm.executor.pauses import Pauses
from ultraep_vllm.executor.pools import PoolTrimmer
from ultraep_vllm.executor.seams import SEAMS
from ultraep_vllm.runtime import graphs
from ultraep_vllm.runtime.balancer import Observer
from ultraep_vllm.runtime.errors import BalancerError
from ultraep_vllm.runtime.group import Group
from ultraep_vllm.runtime.start import start_balancers, start_observers
from ultraep_vllm.runtime.tuning import ExpertShape
from ultraep_vllm.wire import encode

logger = init_logger("vllm.ultraep")


def attach(worker: Any, choice: Choice) -> None:
    """Call this once the worker has its device and its groups, and before it loads the model."""
    SEAMS.check(*(f"CUDAGraph.{method}" for method in graphs.HOOKS))  # the runtime patches these, and knows no table
    life = WorkerBalancer(worker, choice)
    SEAMS.set("+Worker.ultraep", life, on=worker)
    override_experts(worker.vllm_config, life.loading)
    SEAMS.wrap("BaseModelLoader.create_model", life.build_and_lay_out)
    SEAMS.wrap("Worker.load_model", life.load_and_start, on=worker)
    SEAMS.wrap("Worker.determine_available_memory", life.mover.leave_room, on=worker)
    SEAMS.wrap("Worker.compile_or_warm_up_model", life.warm_up_and_forget, on=worker)
    # Dummy batches come through here too, and so does the replay of a graph, which runs none of a layer's Python.
    SEAMS.wrap("GPUModelRunner.execute_model", life.run_and_finish, on=worker.model_runner)
    if choice.mode == "ultraep":
        follow_reloads()
    SEAMS.set(f"+Worker.{READ_METHOD}", life.report, on=worker)


class WorkerBalancer:
    def __init__(self, worker: Any, choice: Choice) -> None:
        self._worker, self._choice = worker, choice
        self._group = Group(get_ep_group().cpu_group, worker.device, sum_counts)
        self.banks: list[Observer] = []
        _, largest_batch = batch_limits(worker.vllm_config)
        if (choice.config.min_tokens or 0) > largest_batch:
            raise BalancerError(
                f"'min_tokens' is {choice.config.min_tokens:,}, but a batch has at most {largest_batch:,} tokens, so "
                "none would be balanced: lower it, or raise --max-num-batched-tokens"
            )
        self.loading = Loading(worker.vllm_config, choice, self._group, PoolTrimmer(worker).trim)
        self.mover = Mover(worker, choice, self.loading)

    def build_and_lay_out(self, build: Callable[..., torch.nn.Module], *args: Any, **kwargs: Any) -> torch.nn.Module:
        is_draft, model = bool(self.loading.layers), build(*args, **kwargs)
        self.loading.lay_out()
        if not is_draft:
            self.mover.adopt(model)
        return model

    def load_and_start(self, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        load(*args, **kwargs)
        vllm_config, config, loading = self._worker.vllm_config, self._choice.config, self.loading
        loading.check_every_layer_is_hooked(self._worker.get_model())
        loading.check_weights_are_still_shared()
        max_tokens, _ = batch_limits(vllm_config)
        if self._choice.mode == "observe":
            shape = self._measured_shape()
            self.banks = start_observers(loading.map, self._group, shape, config, max_tokens, loading.domain_size)
        else:
            loading.settle()
            weights.keep_tuned_configs(loading.map.rows)
            shape = self._measured_shape()
            self.banks = start_balancers(loading.store, shape, config, max_tokens)
            self.pauses = Pauses(self._worker, loading, config.timeout)
        for number, layer in enumerate(loading.layers):
            layer.bind(self.banks, number)
        self._recorder = self.banks[0].router.recorder
        self.mover.loaded(self._recorder)
        if config.copy_cost is None:
            calibration.measure_plan(vllm_config, loading.layers[0], self.banks, self._group)
        name = str(vllm_config.model_config.served_model_name)
        numbers = [extract_layer_index(layer.layer_name) for layer in loading.layers]
        given = json.dumps(
            {name: value for name, value in asdict(config).items() if name in config.overridden}, default=str
        )
        self._setup = replace(
            self._recorder.setup(name, self._choice.mode, shape, numbers, config.overridden), given=given
        )

    def _announce(self) -> None:
        setup, (_, largest_batch) = self._setup, batch_limits(self._worker.vllm_config)
        logger.info(
            f"UltraEP self-check passed. Mode {setup.mode}: {len(self.loading.layers)} MoE layers, {setup.ranks} ranks "
            f"in domains of {self.loading.domain_size}, {setup.slots} slots a rank, copy cost {setup.copy_cost}, "
            f"batches of {setup.min_tokens} tokens or more are planned"
            + ("." if setup.always_plans else " where that pays.")
        )
        if setup.min_tokens > largest_batch and self.mover.name != "none":
            logger.info(
                "UltraEP balances by moving experts alone: plans pay from %d tokens, and a batch has at most %d.",
                *(setup.min_tokens, largest_batch),
            )
        elif setup.min_tokens > largest_batch:
            logger.warning(
                "UltraEP will plan no batch: on this machine that pays from %d tokens, and a batch has at most %d. "
                "Raise --max-num-batched-tokens, or set 'min_tokens' in --moe-balancer-config.",
                *(setup.min_tokens, largest_batch),
            )

    def _measured_shape(self) -> ExpertShape:
        """The shape of the layer with the most work, and its kernel's time unless the settings make that needless."""
        config, experts = self._choice.config, self.loading.map
        shapes = {layer: weights.expert_shape(layer) for layer in self.loading.layers}
        layer = max(shapes, key=lambda layer: (shapes[layer].top_k, shapes[layer].nbytes))
        if config.copy_cost is not None and config.min_tokens is not None:
            return shapes[layer]
        ids_of: list[range] = []
        for rank, held in enumerate(experts.layout.expert[0]):
            first = sum(map(len, ids_of)) if self._choice.mode == "observe" else rank * experts.rows.per_rank
            ids_of.append(range(first, first + int((held >= 0).sum())))
        measured = timing.load_seconds(layer, self._worker.vllm_config, self._group, ids_of)
        # A rank whose time was too short to measure takes the others' figure.
        return replace(shapes[layer], load_seconds=min(filter(None, self._group.gather(measured)), default=None))

    def run_and_finish(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        for balancer in self.banks:
            balancer.finish()
        return result

    def warm_up_and_forget(self, warm_up: Callable[[], Any]) -> Any:
        self.mover.warm_up()
        self._setup = replace(self._setup, mover=self.mover.name)
        if self._choice.config.copy_cost is None:  # before the graphs are captured, as each keeps its route
            calibration.measure_window(self._worker.model_runner, self.loading.layers, self.banks, self._group)
            if self._choice.config.min_tokens is None:
                calibration.bring_in_reach(self._worker.vllm_config, self.loading.layers, self.banks)
            costs, least = self._recorder.tuning.costs, self._recorder.tuning.min_tokens
            self._setup = replace(
                self._setup, min_tokens=least, window=costs.window, window_per_load=costs.window_per_load
            )
        if self._group.rank == 0:
            self._announce()
        result = warm_up()
        for balancer in self.banks:
            balancer.router.forget()
        return result

    def report(self, since: int, is_idle: bool) -> bytes | None:
        """All ranks of a pipeline stage hold the same counters, so one answers. A busy GPU is never waited for."""
        for bank in self.loading.store.banks if is_idle else ():
            for peer in set(bank.missed.nonzero()[:, 0].tolist()):
                logger.warning_once("UltraEP: rank %d did not relay a replica in time, so its home sent it.", peer)
        if get_tp_group().rank_in_group != 0:
            return None
        return encode(self._recorder.report(self._setup, since, wait=is_idle or self._group.device.type == "cpu"))
