"""Refuse, in the engine, the calls that would spoil the weights or save wrong ones.

A worker must not refuse them: when several fail a call, vLLM reads one error and leaves the rest to fail the next call.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ultraep_vllm.executor.choice import Choice
from ultraep_vllm.executor.seams import SEAMS
from ultraep_vllm.runtime.errors import BalancerError

WEIGHT_UPDATES = ("reload_weights", "reset_weights", "start_weight_update")
_SAVES = ("save_sharded_state", "save_tensorized_model")


def install() -> None:
    SEAMS.wrap("EngineCore.collective_rpc", _call_if_safe)
    SEAMS.wrap("EngineCore.save_sharded_state", _save_if_safe)


def _call_if_safe(
    call: Callable[..., Any],
    engine: Any,
    method: object,
    timeout: float | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    if method in _SAVES and _is_balancing(engine):
        raise _cannot_save(method)
    if method in WEIGHT_UPDATES and _is_balancing(engine):
        _check_update(engine, method, (kwargs or {}).get("is_checkpoint_format", args[2] if len(args) > 2 else True))
    return call(engine, method, timeout, args, kwargs)


def _save_if_safe(save: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
    if _is_balancing(engine):
        raise _cannot_save("save_sharded_state")
    save(engine, *args, **kwargs)


def _is_balancing(engine: Any) -> bool:
    choice = Choice.read(engine.vllm_config.additional_config)
    return choice is not None and choice.mode == "ultraep"


def _cannot_save(method: object) -> BalancerError:
    return BalancerError(
        f"{method} does not work under --moe-balancer ultraep, whose ranks hold slots and moved experts: "
        "save from a server without the balancer"
    )


def _check_update(engine: Any, method: object, is_checkpoint_format: bool) -> None:
    model = engine.vllm_config.model_config
    if not is_checkpoint_format:
        raise BalancerError("weights in a kernel's format do not say whose rows they are: send a checkpoint's")
    if model.hf_text_config.model_type == "gpt_oss" and model.quantization is None:
        # Its loader copies into the placeholders of a reload, and vLLM then only warns.
        raise BalancerError("vLLM would keep unquantized gpt-oss's old experts: restart with the new weights")
    if "weights" in engine.model_executor.sleeping_tags:
        raise BalancerError(f"the experts are asleep: call wake_up, with the tag 'weights', before {method}")
    # Or one engine could be in a step, reading the experts of another that is already overwriting them.
    if engine.vllm_config.parallel_config.data_parallel_size > 1 and not engine.is_scheduler_paused():
        raise BalancerError(f"data-parallel engines must stand still for {method}: POST /pause, or sleep, first")
