"""Start the balancer in each worker, and carry its counters through the engine without holding up a step."""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ultraep_vllm.executor import port
from ultraep_vllm.executor.choice import Choice
from ultraep_vllm.executor.seams import SEAMS
from ultraep_vllm.runtime.errors import BalancerError

READ_METHOD = "ultraep_report"
WEIGHT_UPDATES = ("reload_weights", "reset_weights", "start_weight_update")


def install() -> None:
    SEAMS.check("EngineCore.collective_rpc")  # this imports the engine, and the end of that import calls here again
    _install_once()


@functools.cache
def _install_once() -> None:
    SEAMS.check("VllmConfig.additional_config", "WorkerWrapperBase.vllm_config")
    SEAMS.wrap("WorkerWrapperBase.init_device", _init_worker)
    SEAMS.set(f"+EngineCore.{READ_METHOD}", _report)
    SEAMS.wrap("EngineCore.collective_rpc", _update_only_when_safe)
    port.install()


def _init_worker(original: Callable[..., None], wrapper: Any) -> None:
    original(wrapper)
    choice = Choice.read(wrapper.vllm_config.additional_config)
    if choice is not None and choice.mode != "none":
        from ultraep_vllm.executor.worker import attach

        attach(wrapper.worker, choice)


def _update_only_when_safe(call: Callable[..., Any], engine: Any, method: object, *args: Any, **kwargs: Any) -> Any:
    """Refuse here: when several workers fail a call, vLLM reads one error and leaves the rest to fail the next call."""
    config = engine.vllm_config
    choice = Choice.read(config.additional_config) if method in WEIGHT_UPDATES else None
    if choice is not None and choice.mode == "ultraep":
        if "weights" in engine.model_executor.sleeping_tags:
            raise BalancerError(f"the experts are asleep: call wake_up, with the tag 'weights', before {method}")
        # Or one engine could be in a step, reading the experts of another that is already overwriting them.
        if config.parallel_config.data_parallel_size > 1 and not engine.is_scheduler_paused():
            raise BalancerError(f"data-parallel engines must stand still for {method}: POST /pause, or sleep, first")
    return call(engine, method, *args, **kwargs)


def _report(engine: Any, since: int) -> Any:
    """Each worker's answer, or a future of them: the request joins the workers' queue between two steps."""
    if not engine.has_work():
        return engine.model_executor.collective_rpc(READ_METHOD, args=(since, True))
    answer: Future[Any] = engine.model_executor.collective_rpc(READ_METHOD, args=(since, False), non_block=True)

    # Answers are read in order, so the next step's brings this one in. If no step follows, the idle engine reads it.
    def collect(_: object) -> None:
        answer.result()

    def withdraw(_: object) -> None:
        if collect in engine._idle_state_callbacks:
            engine._idle_state_callbacks.remove(collect)

    engine._idle_state_callbacks.append(collect)
    answer.add_done_callback(withdraw)
    return answer
