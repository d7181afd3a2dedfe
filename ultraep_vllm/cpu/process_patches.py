"""Changes that every process of vLLM gets, most of them to how the processes find and wait for each other."""

from functools import partialmethod
from types import ModuleType, SimpleNamespace
from typing import Any

from ultraep_vllm.cpu.loopback import LoopbackStore
from ultraep_vllm.cpu.seams import ImportPatcher, replace
from ultraep_vllm.cpu.segment import Segment

# vLLM spins for a second before it sleeps. Beside a GPU that is free; here it takes a core from a rank.
_SPIN_SECONDS = 0.002
# A sleeping reader looks at its queue this often, in case a wake-up was dropped.
_RECHECK_MILLISECONDS = 100


def _listen_on_loopback(module: ModuleType) -> None:
    replace(module, "TCPStore", LoopbackStore)


def _share_anonymously(module: ModuleType) -> None:
    replace(module, "shared_memory", SimpleNamespace(SharedMemory=Segment))


def _patch_message_queue(module: ModuleType) -> None:
    _share_anonymously(module)
    # Segments take no room in /dev/shm, which is only 64 MiB in a default container.
    replace(module, "check_shm_free_space", lambda *args, **kwargs: None)
    replace(module, "SHM_READER_RECHECK_INTERVAL_MS", _RECHECK_MILLISECONDS)
    initialize = module.SpinCondition.__init__
    replace(module.SpinCondition, "__init__", partialmethod(initialize, busy_loop_s=_SPIN_SECONDS))


def _patch_engine_core(module: ModuleType) -> None:
    replace(module, "_INPUT_SPIN_DURATION_S", _SPIN_SECONDS)


def _schedule_in_step_by_default(module: ModuleType) -> None:
    # Scheduling ahead takes a core from a rank. vLLM turns it on before it asks the platform, which then cannot tell
    # whether the user did.
    finish = module.VllmConfig.__post_init__

    def choose_and_finish(config: Any) -> None:
        config.scheduler_config.async_scheduling = bool(config.scheduler_config.async_scheduling)
        finish(config)

    replace(module.VllmConfig, "__post_init__", choose_and_finish)


def _skip_kernel_pass(module: ModuleType) -> None:
    # This pass of Inductor's only spares copies around vLLM's compiled kernels, and fails where there are none.
    replace(module.FixFunctionalizationPass, "__call__", lambda self, graph: None)


def _allow_fork(module: ModuleType) -> None:
    # Merely asking whether there is a GPU marks a process as unfit to fork from.
    replace(module, "cuda_is_in_bad_fork", lambda: False)


def _patch_model_registry(module: ModuleType) -> None:
    # vLLM inspects a model class in a fresh interpreter only to keep CUDA out of this one.
    replace(module, "_run_in_subprocess", lambda inspect: inspect())


install = ImportPatcher(
    {
        "torch.distributed.rendezvous": _listen_on_loopback,
        "vllm.compilation.passes.utility.fix_functionalization": _skip_kernel_pass,
        "vllm.config.vllm": _schedule_in_step_by_default,
        "vllm.distributed.utils": _listen_on_loopback,
        "vllm.distributed.parallel_state": _share_anonymously,
        "vllm.distributed.device_communicators.shm_broadcast": _patch_message_queue,
        "vllm.distributed.device_communicators.shm_tensor_arena": _share_anonymously,
        "vllm.model_executor.models.registry": _patch_model_registry,
        "vllm.utils.system_utils": _allow_fork,
        "vllm.v1.engine.core": _patch_engine_core,
    }
).install
