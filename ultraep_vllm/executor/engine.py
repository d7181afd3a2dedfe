"""Start the balancer in each worker, and carry its counters through the engine without holding up a step."""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ultraep_vllm.executor import calls, port
from ultraep_vllm.executor.choice import Choice
from ultraep_vllm.executor.seams import SEAMS

READ_METHOD = "ultraep_report"


def install() -> None:
    SEAMS.check("EngineCore.collective_rpc")  # this imports the engine, and the end of that import calls here again
    _install_once()


@functools.cache
def _install_once() -> None:
    SEAMS.check("VllmConfig.additional_config", "WorkerWrapperBase.vllm_config")
    SEAMS.wrap("WorkerWrapperBase.init_device", _init_worker)
    SEAMS.set(f"+EngineCore.{READ_METHOD}", _report)
    calls.install()
    port.install()


def _init_worker(original: Callable[..., None], wrapper: Any) -> None:
    original(wrapper)
    choice = Choice.read(wrapper.vllm_config.additional_config)
    if choice is not None and choice.mode != "none":
        from ultraep_vllm.executor.worker import attach

        attach(wrapper.worker, choice)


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
