"""Brings up vLLM's EPLB, which moves the static experts, or finds out why it cannot.

With `--enable-eplb` vLLM brings it up itself. Otherwise we do, once the model is loaded and its memory is known. vLLM's
configuration then never says that EPLB is on, so the model is built as without it, on the same kernels.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_ep_group, get_world_group, init_model_parallel_group
from vllm.logger import init_logger
from vllm.model_executor.models.interfaces import get_mixture_of_experts_model
from vllm.platforms import current_platform
from vllm.v1.worker.extensible_kv_cache import measure_kv_cache_bytes
from vllm.v1.worker.gpu_worker import Worker

from ultraep_vllm.balancer.recorder import LoadRecorder
from ultraep_vllm.common.errors import BalancerError
from ultraep_vllm.common.report import RebalanceStatus
from ultraep_vllm.distributed.group import ExpertParallelGroup
from ultraep_vllm.plugin.config import PluginConfig
from ultraep_vllm.plugin.eplb.communicator import best_communicator, measure_move_seconds
from ultraep_vllm.plugin.eplb.rearrangement import BalancedEplbController, BalancedEplbModelState, BalancedEplbState
from ultraep_vllm.plugin.layers.routed_experts import BalancedRoutedExperts, moe_runner_of
from ultraep_vllm.plugin.loading.load_hooks import LoadHooks
from ultraep_vllm.plugin.loading.memory_pools import WeightPools
from ultraep_vllm.plugin.patch_points import PATCH_POINTS

logger = init_logger("vllm.ultraep")

# vLLM pads unlike layers into groups and keeps a block spare, so a context takes more than the sum of its layers.
_CONTEXT_MARGIN = 1.25


class EplbDriver:
    """Decides whether experts will move and by whose policy, and connects vLLM's EPLB to the balancer.

    Every rank of every pipeline stage calls the public methods, in the order in which they stand here. Up to `start`,
    each may find an obstacle, and then all ranks give up together: `policy_name` becomes "none".
    """

    def __init__(
        self,
        worker: Worker,
        plugin_config: PluginConfig,
        loading: LoadHooks,
        group: ExpertParallelGroup,
        pools: WeightPools,
    ) -> None:
        self._worker = worker
        self._plugin_config = plugin_config
        self._loading = loading
        self._group = group
        self._pools = pools
        self._world = ExpertParallelGroup(get_world_group().cpu_group, group.device)
        self._has_eplb_flag = worker.parallel_config.enable_eplb
        self._is_connected = False
        self.policy_name = plugin_config.policy_name(worker.parallel_config)
        self.move_seconds: float | None = None  # The time for every rank to receive one expert, if it was measured.

        # The runner's own controller has no state until the model loads, so it can still be replaced.
        for ours in (BalancedEplbController, BalancedEplbState, BalancedEplbModelState):
            PATCH_POINTS.check_overrides(ours, ours.__bases__[0])
        replaced = worker.model_runner.eplb
        self.controller = BalancedEplbController(replaced.parallel_config, replaced.device)
        worker.model_runner.eplb = self.controller

        eplb_config = worker.parallel_config.eplb_config
        self.communicator = eplb_config.communicator
        if self.policy_name != "none" and (self.communicator is None or plugin_config.is_eplb_communicator_unset):
            self.communicator = best_communicator(worker.model_config, group, loading.domain_size)
            if self._has_eplb_flag:
                eplb_config.communicator = self.communicator

    @property
    def buffer_bytes(self) -> int:
        """The size of EPLB's buffer, which receives one layer's static experts at a time."""
        if self.policy_name == "none" or not self._loading.store.tensors:
            return 0
        num_static = self._loading.layout_state.capacity.num_static
        return sum(tensor[:num_static].nbytes for tensor in self._loading.store.tensors[0])

    @property
    def status(self) -> RebalanceStatus:
        state = self.controller.state
        return state.status if isinstance(state, BalancedEplbState) else RebalanceStatus()

    def set_observing(self, is_observing: bool) -> None:
        if isinstance(self.controller.state, BalancedEplbState):
            self.controller.state.is_observing = is_observing

    def after_model_built(self, model: torch.nn.Module) -> None:
        """Check that EPLB can move this model's experts. Its weights are not yet loaded."""
        if self._plugin_config.mode == "observe":
            moe_model = get_mixture_of_experts_model(model)
            if moe_model is not None:
                # Under pipeline parallelism some models count the layers of all stages.
                moe_model.num_moe_layers = len(moe_model.moe_layers)
            elif self._has_eplb_flag:
                # Stock vLLM passes over such a model too, so its flag is no reason to stop.
                obstacle = f"vLLM's EPLB does not support {type(model).__name__}, and mode observe moves nothing"
                self._give_up_if_any([obstacle], despite_flag=True)
            return
        if self.policy_name != "none":
            self._give_up_if_any(list(self._obstacles()))
        for layer in self._loading.layers:
            if isinstance(layer, BalancedRoutedExperts):
                # The balancer maps the ids, so the router must not.
                moe_runner_of(layer, self._worker.vllm_config).router.eplb_state = None
        self.controller.balanced_layers = self._loading
        self.controller.uses_our_policy = self.policy_name == "ultraep"

    def after_weights_loaded(self, recorder: LoadRecorder) -> None:
        self._recorder = recorder
        if self.policy_name != "none":
            layer_shapes = {tuple(tensor.shape for tensor in layer) for layer in self._loading.store.tensors}
            obstacle = "EPLB's one buffer cannot hold layers whose experts differ in size"
            self._give_up_if_any([obstacle] if len(layer_shapes) > 1 else [])
        state = self.controller.state
        if self._has_eplb_flag and state is not None and state.model_states:
            self._connect()

    def reserve_buffer(self, kv_cache_bytes: int) -> int:
        """Returns the bytes for the KV cache. EPLB's buffer comes out of them, unless the user fixed their number."""
        if self.policy_name == "none" or self._has_eplb_flag or not current_platform.is_cuda():
            return kv_cache_bytes
        buffer_bytes = self.buffer_bytes
        obstacles = []
        if buffer_bytes > self._spare_bytes(kv_cache_bytes):
            size = f"{buffer_bytes / 2**20:,.0f} MiB"
            obstacles.append(f"EPLB's buffer of {size} does not fit beside the KV cache (lower --max-model-len)")
        if self._give_up_if_any(obstacles):
            return kv_cache_bytes
        # vLLM is about to note how much memory its warm-up may fill with KV blocks, so the buffer must exist by then.
        self.start()
        if self._worker.cache_config.kv_cache_memory_bytes:
            return kv_cache_bytes
        return kv_cache_bytes - buffer_bytes

    def start(self) -> None:
        """Bring up EPLB, unless it is up already or no expert is to move."""
        if self.policy_name == "none" or self._is_connected:
            return
        # The buffer must sleep with the weights, and vLLM's groups take their timeouts from the current config.
        with self._pools.open(), set_current_vllm_config(self._worker.vllm_config):
            self._enable_without_flag()
        self._connect()

    def _obstacles(self) -> Iterator[str]:
        num_experts = self._loading.layout_state.num_experts
        capacity = self._loading.layout_state.capacity
        # vLLM's own policies fill every row.
        if self.policy_name == "vllm" and num_experts + capacity.num_redundant < capacity.num_global_static:
            yield f"vLLM's policy cannot divide {num_experts} experts among {capacity.num_ranks} ranks"

        # An early stage of such a pipeline takes EPLB's step after a dummy batch, but not after a real one.
        is_pipeline = self._worker.parallel_config.pipeline_parallel_size > 1
        if is_pipeline and self._worker.model_config.runner_type == "pooling":
            yield "vLLM's EPLB does not keep step in a pipeline of a pooling model"

    def _give_up_if_any(self, own_obstacles: list[str], *, despite_flag: bool = False) -> bool:
        """A collective that returns whether any rank has an obstacle. It raises if the user asked for moves."""
        obstacles = [obstacle for of_rank in self._world.gather(own_obstacles) for obstacle in of_rank]
        if not obstacles:
            return False
        obstacle = obstacles[0]
        if self._plugin_config.balancer.rehome:
            raise BalancerError(f"'rehome' is true, but {obstacle}: drop that setting")
        if self._has_eplb_flag and not despite_flag:
            raise BalancerError(f"--enable-eplb cannot run beside the balancer, because {obstacle}: drop that flag")
        if self._world.rank == 0:
            logger.warning("UltraEP leaves each expert at its home, because %s. Batches are still balanced.", obstacle)
        self.policy_name = "none"
        return True

    def _spare_bytes(self, kv_cache_bytes: int) -> float:
        """What is left beside the KV cache of one full context. `kv_cache_bytes` is vLLM's estimate for the cache."""
        worker = self._worker
        config = worker.vllm_config
        free_bytes = current_platform.free_device_memory()
        if config.cache_config.kv_cache_memory_bytes:
            return (free_bytes - kv_cache_bytes) / 2  # The graphs are still to be captured, so they get half.
        if config.cache_config.enable_extensible_kv_cache:
            # vLLM sizes this cache again after the warm-up, and then keeps a margin of 1 GiB or more.
            bytes_after_warm_up = measure_kv_cache_bytes(
                init_free_memory=worker.init_free_memory,
                free_memory=free_bytes,
                committed_bytes=0,
                requested_memory=worker.requested_memory,
                transient_peak_bytes=worker.peak_activation_memory,
            )
            kv_cache_bytes = min(kv_cache_bytes, bytes_after_warm_up)
        layer_configs = worker.get_kv_cache_layer_configs().values()
        context_bytes = sum(layer.max_memory_usage_bytes(config) for layer in layer_configs)
        return float(kv_cache_bytes - _CONTEXT_MARGIN * context_bytes)

    def _enable_without_flag(self) -> None:
        """Do what vLLM does under `--enable-eplb`, with a copy of the config that only the controller sees."""
        parallel = copy.copy(self._worker.parallel_config)
        parallel.enable_eplb = True
        # Our policy has its own history, so it needs no window of vLLM's.
        window_size = 1 if self.policy_name == "ultraep" else parallel.eplb_config.window_size
        parallel.eplb_config = replace(parallel.eplb_config, communicator=self.communicator, window_size=window_size)
        current_platform.check_and_update_eplb_config(parallel)

        ep_group = get_ep_group()
        eplb_group = init_model_parallel_group(
            ep_group.group_ranks,
            get_world_group().local_rank,
            str(ep_group.torch_distributed_backend),
            group_name="eplb",
            use_device_communicator=parallel.eplb_config.communicator == "pynccl",
        )
        PATCH_POINTS.set("_EPLB", eplb_group)

        self.controller.parallel_config = parallel
        self.controller.prepare_load()
        is_registered = self.controller.maybe_register_model(self._worker.get_model(), self._worker.model_config)
        self.controller.maybe_start_async_loop(is_registered)

    def _connect(self) -> None:
        state = self.controller.state
        assert isinstance(state, BalancedEplbState)
        loading = self._loading
        self._is_connected = True
        static_to_logical = state.target.physical_to_logical_map
        is_observing = self._plugin_config.mode == "observe"
        if is_observing:
            our_layout = loading.layout_state.layout.static_to_logical
            if not np.array_equal(static_to_logical.cpu().numpy(), our_layout):
                raise BalancerError("this model loads its experts in a layout of its own: drop --moe-balancer")
            # vLLM's router then maps the ids before the layer sees them. MegaMoE maps them later, inside the layer.
            for layer, layer_map in zip(loading.layers, static_to_logical, strict=True):
                layer.static_to_logical = None if layer.includes_all2all else layer_map
        vllm_reads_load = self.policy_name == "vllm" or state.parallel_config.eplb_config.log_balancedness
        state.connect(
            loading.store,
            self._recorder,
            feeds_load=vllm_reads_load and not is_observing,
            moves_experts=self.policy_name != "none",
        )

        if self.policy_name == "ultraep":
            if self._group.rank == 0:
                logger.info("UltraEP: preparing to move experts over %s.", self.communicator)
            if self._plugin_config.balancer.copy_cost is None:
                self.move_seconds = measure_move_seconds(state.target, self._group)
            state.start_checks(self.move_seconds)
