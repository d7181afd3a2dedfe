"""Sleep, wake-up and new weights. Each rank pauses by itself, and all resume together before their next step.

vLLM sends such calls to each data-parallel engine separately, so no rank may wait for another inside one.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from vllm import envs
from vllm.distributed import get_ep_group
from vllm.logger import init_logger
from vllm.v1.worker.gpu_worker import Worker

from ultraep_vllm.common.config import BalancerConfig
from ultraep_vllm.common.errors import BalancerError
from ultraep_vllm.plugin.engine.rpc_guard import WriteRefusedError
from ultraep_vllm.plugin.eplb.rearrangement import BalancedEplbController
from ultraep_vllm.plugin.loading.load_hooks import LoadHooks

logger = init_logger("vllm.ultraep")

_DISCARDING_SLEEP_LEVEL = 2  # At this level vLLM drops the weights. At level 1 it keeps them in host memory.
_POLL_SECONDS = 0.001


class SleepAndReload:
    """Keeps copies and rearrangements away from weights that sleep or change. Make it once the store is connected."""

    def __init__(
        self, worker: Worker, loading: LoadHooks, eplb: BalancedEplbController, config: BalancerConfig
    ) -> None:
        self._worker = worker
        self._loading = loading
        self._store = loading.store
        self._eplb = eplb
        # A stopped rank must show no later than it would in vLLM.
        vllm_timeouts = (
            envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS,
            worker.parallel_config.distributed_timeout_seconds,
            worker.parallel_config.cpu_distributed_timeout_seconds,
        )
        self._timeout = min([config.timeout] + [seconds for seconds in vllm_timeouts if seconds])
        self.is_paused = False
        self._is_asleep = False
        self._is_engine_paused: bool | None = None  # It is known only during a call that came through the engine.

        loading.before_write = self.pause_to_write
        if worker.model_config.enable_sleep_mode or worker.vllm_config.weight_transfer_config:
            # NCCL takes memory for the connections of its first all-to-all, which new weights will need. That memory
            # must be gone before the KV cache is sized.
            received, sent = torch.zeros(2, self._store.group.size, device=worker.device)
            dist.all_to_all_single(received, sent, group=get_ep_group().device_group)

    @contextmanager
    def called_by_engine(self, is_engine_paused: bool) -> Iterator[None]:
        """`engine/rpc_guard.py` runs each of the engine's RPCs inside this block."""
        self._is_engine_paused = is_engine_paused
        try:
            yield
        finally:
            self._is_engine_paused = None

    def check_may_write(self) -> None:
        if self._store.layout_state.capacity.num_shared:
            raise WriteRefusedError("under 'waterfill' the shared experts cannot get new weights: restart the server")
        if self._is_asleep:
            raise WriteRefusedError("the experts are asleep: call wake_up, with the tag 'weights', before new weights")
        # Another engine could be in a step, reading the experts that this one is about to overwrite.
        is_idle = self.is_paused if self._is_engine_paused is None else self._is_engine_paused
        if self._worker.parallel_config.data_parallel_size > 1 and not is_idle:
            raise WriteRefusedError(
                "data-parallel engines must stand still for new weights: POST /pause, or sleep, first, and send the "
                "weights through the engine's collective_rpc"
            )

    def pause_to_write(self) -> None:
        self.check_may_write()
        self._pause()

    def sleep(self, level: int) -> None:
        """Free the store, which is outside vLLM's pools. No more of it is saved than vLLM would save."""
        if self._store.layout_state.capacity.num_shared:
            raise WriteRefusedError("under 'waterfill' the experts cannot sleep: drop that setting")
        self._pause()
        model = self._worker.get_model()
        discarded_storages: set[int] = set()
        if level == _DISCARDING_SLEEP_LEVEL:
            discarded_storages = self._worker._discardable_parameters(model)
        discarded_addresses = {
            parameter.data_ptr()
            for parameter in model.parameters()
            if parameter.untyped_storage().data_ptr() in discarded_storages
        }
        self._store.sleep(discarded_addresses)
        self._is_asleep = True
        if self._store.group.rank == 0:
            freed_gib = self._store.nbytes / 2**30
            logger.info("UltraEP freed its %.2f GiB of experts. vLLM's figure leaves them out.", freed_gib)

    def wake_up(self) -> None:
        self._store.wake()
        self._is_asleep = False

    def resume(self) -> None:
        """Every rank calls this, between the same two steps."""
        store = self._store
        if self._is_asleep or self._loading.is_awaiting_weights:
            raise BalancerError("a batch came while the experts were asleep or being updated: pause generation first")
        try:
            dist.monitored_barrier(store.group.control, timedelta(seconds=self._timeout))
        except RuntimeError as error:
            raise BalancerError(
                f"this rank slept or got new weights, and another has not joined it in {self._timeout} s: send every "
                "such call to all ranks, or raise 'timeout' and vLLM's own timeouts"
            ) from error
        store.reconnect(self._timeout)
        if self._eplb.state:
            self._eplb.state.drain_async()  # EPLB's buffer may hold old weights.
        with store.rewriting(store.layout_state.layout.physical_to_logical):
            self._loading.move_into_layout()
        self.is_paused = False
        self._eplb.is_paused = False

    def _pause(self) -> None:
        if self.is_paused:
            return
        self._store.finish_copies()
        deadline = time.monotonic() + self._timeout
        while self._eplb.is_reading_weights():
            if time.monotonic() > deadline:
                raise BalancerError(f"EPLB did not finish moving a layer in {self._timeout} s: a rank may have stopped")
            time.sleep(_POLL_SECONDS)
        self.is_paused = True
        self._eplb.is_paused = True
