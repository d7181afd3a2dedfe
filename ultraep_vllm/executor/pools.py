"""vLLM's pools of memory that can sleep. They keep what is freed in them until the model has loaded."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from ultraep_vllm.executor.seams import SEAMS


def weights_pool(worker: Any) -> AbstractContextManager[None]:
    """What is allocated in this block sleeps with the weights. Without sleep mode it does nothing."""
    pool: AbstractContextManager[None] = SEAMS.get("Worker._maybe_get_memory_pool_context", on=worker)(tag="weights")
    return pool


class PoolTrimmer:
    """Without this, every expert would be held twice by the end of the load: in its pool, and in the store."""

    def __init__(self, worker: Any) -> None:
        self._worker, self._later_pools = worker, ExitStack()
        SEAMS.wrap("GPUModelRunner.load_model", self._load, on=worker.model_runner)

    def trim(self) -> None:
        if not self._worker.model_config.enable_cumem_allocator:
            return
        # torch would hand out a trimmed pool's blocks again, so the rest of the load gets a new one.
        self._later_pools.enter_context(weights_pool(self._worker))
        allocator = SEAMS.get("CuMemAllocator.get_instance")()
        for pool, _ in allocator.allocator_and_pools["weights"][:-1]:
            SEAMS.get("CuMemAllocator._trim", on=allocator)(pool)

    def _load(self, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self._later_pools:
            load(*args, **kwargs)
