"""The life of a worker, in the order in which vLLM calls it.

`BalancedWorker` and `BalancedModelRunner` are mixins, which go on top of the classes that vLLM would have used. They
keep their state in attributes named `ultraep*`, so that nothing clashes with a user's worker class or extension.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from typing_extensions import override
from vllm.platforms import current_platform
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.worker_base import CompilationTimes

from ultraep_vllm.common.errors import BalancerError
from ultraep_vllm.common.settings import ControlMode
from ultraep_vllm.common.wire import Bytes
from ultraep_vllm.plugin.loading.memory_pools import WEIGHTS_TAG, WeightPools
from ultraep_vllm.plugin.patch_points import PATCH_POINTS
from ultraep_vllm.plugin.worker.worker_balancer import WorkerBalancer

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner as _ModelRunner
else:
    _ModelRunner = object  # The CPU's runner has the same `execute_model`, but is no GPUModelRunner.


class BalancedWorker(Worker):
    """A worker that balances its MoE layers. Methods whose arguments it does not read pass them on untouched."""

    ultraep: WorkerBalancer
    ultraep_pools: WeightPools

    # The start.

    @override
    def init_device(self) -> None:
        open_pool = partial(super()._maybe_get_memory_pool_context, tag=WEIGHTS_TAG)
        self.ultraep_pools = WeightPools(open_pool, uses_pools=self.model_config.enable_cumem_allocator)
        super().init_device()
        # The balancer needs the device and the groups, and must hook the MoE layers before the model is built.
        self.ultraep = WorkerBalancer(self, self.ultraep_pools)
        _make_balanced(self.model_runner, self.ultraep)

    @override
    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[Any]:
        if tag == WEIGHTS_TAG:
            return self.ultraep_pools.open()
        return super()._maybe_get_memory_pool_context(tag=tag)

    @override
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)  # `LoadHooks` adds the slots and shares the weights meanwhile.
        self.ultraep.start()

    @override
    def determine_available_memory(self) -> int:
        kv_cache_bytes = super().determine_available_memory()
        return self.ultraep.eplb.reserve_buffer(kv_cache_bytes)

    @override
    def compile_or_warm_up_model(self) -> CompilationTimes:
        self.ultraep.eplb.start()
        times: CompilationTimes
        # The costs decide which kernels a CUDA graph holds, so the costs must be final by then.
        if current_platform.is_cuda():
            with PATCH_POINTS.wrapped("kernel_warmup", self.ultraep.tune_kernels_and_calibrate):
                times = super().compile_or_warm_up_model()
        else:
            self.ultraep.calibrate()
            times = super().compile_or_warm_up_model()
        self.ultraep.begin_serving()
        return times

    # Serving. Batches go through `BalancedModelRunner`, below.

    def ultraep_report(self, since: int, new_mode: ControlMode | None = None) -> Bytes | None:
        """The engine calls this by its name, `REPORT_METHOD`."""
        return self.ultraep.report(since, new_mode)

    @override
    def shutdown(self) -> None:
        if hasattr(self, "ultraep"):  # A start that fails early has none.
            self.ultraep.shutdown()
        super().shutdown()

    # Sleep and new weights. In mode `observe` no peer reads this rank's weights, so there is nothing to pause.

    @override
    def sleep(self, level: int = 1) -> None:
        if self.ultraep.sleep_and_reload:
            self.ultraep.sleep_and_reload.sleep(level)
        super().sleep(level)

    @override
    def wake_up(self, tags: list[str] | None = None) -> None:
        super().wake_up(tags)
        if self.ultraep.sleep_and_reload and (tags is None or WEIGHTS_TAG in tags):
            self.ultraep.sleep_and_reload.wake_up()

    @override
    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        self.ultraep.before_weight_update()
        return super().reload_weights(*args, **kwargs)

    @override
    def reset_weights(self, *args: Any, **kwargs: Any) -> None:
        self.ultraep.before_weight_update()
        return super().reset_weights(*args, **kwargs)

    @override
    def start_weight_update(self, *args: Any, **kwargs: Any) -> None:
        self.ultraep.before_weight_update()
        return super().start_weight_update(*args, **kwargs)


class BalancedModelRunner(_ModelRunner):
    """A model runner that tells the balancer where each batch begins and ends.

    The worker's own `execute_model` would miss dummy batches, and the layers would miss the replay of a CUDA graph,
    which runs none of their Python.
    """

    ultraep: WorkerBalancer

    @override
    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        num_tokens = scheduler_output.total_num_scheduled_tokens
        self.ultraep.begin_batch(num_tokens)
        output = super().execute_model(scheduler_output, *args, **kwargs)
        self.ultraep.end_batch(num_tokens)
        return output


def balanced_worker_class(base: type) -> type:
    """Returns a subclass of `base`, in which the methods of `BalancedWorker` come first."""
    if not issubclass(base, Worker):
        raise BalancerError(
            f"--moe-balancer needs {base.__name__} to be a subclass of vLLM's Worker: drop --worker-cls"
        )
    PATCH_POINTS.check_overrides(BalancedWorker, base)
    return type(f"Balanced{base.__name__}", (BalancedWorker, base), {})


def _make_balanced(runner: _ModelRunner, balancer: WorkerBalancer) -> None:
    """Change the class of a runner that is already built, because not all workers use `_make_model_runner`."""
    base = type(runner)
    PATCH_POINTS.check_overrides(BalancedModelRunner, base)
    runner.__class__ = type(f"Balanced{base.__name__}", (BalancedModelRunner, base), {})
    cast(BalancedModelRunner, runner).ultraep = balancer
