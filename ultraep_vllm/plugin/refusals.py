"""Refuses, before any weight is loaded, the setups in which balancing would not work."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import get_args, get_type_hints

from vllm import envs
from vllm.config import VllmConfig, WeightTransferConfig
from vllm.config.kernel import FLASHINFER_MOE_EP_BACKENDS
from vllm.engine.arg_utils import EngineArgs
from vllm.logger import init_logger
from vllm.model_executor.model_loader import LoadFormats
from vllm.platforms import current_platform

from ultraep_vllm.common.errors import BalancerError
from ultraep_vllm.plugin.config import PluginConfig
from ultraep_vllm.plugin.layers import all2all
from ultraep_vllm.vllm_compat import releases

logger = init_logger("vllm.ultraep")

# Only these of vLLM's loaders and transfer backends are known to leave the slots and the layout alone.
# One that a new release adds is therefore refused until it has been reviewed.
_SAFE_LOAD_FORMATS = (
    "auto",
    "dummy",
    "fastsafetensors",
    "hf",
    "instanttensor",
    "mistral",
    "npcache",
    "pt",
    "runai_streamer",
    "runai_streamer_sharded",
    "safetensors",
    "sharded_state",
    "tensorizer",
)
_SAFE_TRANSFER_BACKENDS = ("nccl", "ipc", "sparse_nccl")


def check(config: VllmConfig, plugin_config: PluginConfig) -> None:
    """Raise one error that lists every problem, each with its fix."""
    problems = list(_problems(config, plugin_config))
    if problems:
        raise BalancerError(f"--moe-balancer {plugin_config.mode} cannot start: " + "; and ".join(problems))
    if envs.VLLM_USE_RUST_FRONTEND and plugin_config.balancer.port is None:
        logger.warning_once(
            "The Rust front end has none of UltraEP's routes or metrics. To see them, add --moe-balancer-config.port."
        )
    if plugin_config.balancer.placement is not None:
        from ultraep_vllm.plugin.loading.placement import read_placement

        read_placement(
            plugin_config.balancer.placement,
            config,
            num_ranks=num_expert_parallel_ranks(config),
            num_experts=config.model_config.get_num_experts(),
        )


@contextmanager
def explaining_dense_models(engine_args: EngineArgs) -> Iterator[None]:
    """vLLM refuses expert parallelism for a dense model before `check` sees its config, and names no fix."""
    try:
        yield
    except ValueError as error:
        if "Number of experts in the model must be greater than 0" not in str(error):
            raise
        raise BalancerError(f"--moe-balancer cannot start: {_dense_model_problem(engine_args.model)}") from None


def num_expert_parallel_ranks(config: VllmConfig) -> int:
    parallel = config.parallel_config
    return parallel.tensor_parallel_size * parallel.data_parallel_size


def _problems(config: VllmConfig, plugin_config: PluginConfig) -> Iterator[str]:
    if not config.model_config.is_moe:
        yield _dense_model_problem(config.model_config.model)
        return
    yield from _deployment_problems(config)
    if plugin_config.mode == "observe":
        yield from _contradictions_of_observing(config, plugin_config)
    else:
        yield from _contradictions_of_balancing(config, plugin_config)
    yield from _environment_problems(config, plugin_config)

    is_flag_used = _flags_that_no_mode_supports(config)
    if plugin_config.mode == "ultraep":
        yield from _weight_update_problems(config)
        is_flag_used |= _flags_that_move_weights(config)
    for flag, is_used in is_flag_used.items():
        if is_used:
            yield f"{flag} does not work with it (drop that flag, or --moe-balancer)"


def _dense_model_problem(model: str) -> str:
    return (
        f"{model} is a dense model, with no experts to balance "
        "(serve a Mixture-of-Experts model, or drop --moe-balancer and --enable-expert-parallel)"
    )


def _deployment_problems(config: VllmConfig) -> Iterator[str]:
    parallel = config.parallel_config
    if num_expert_parallel_ranks(config) < 2:
        yield "one rank has no other to share load with (use -tp 2 or -dp 2, or more)"
    if not parallel.enable_expert_parallel:
        yield "the experts are not spread over ranks (add --enable-expert-parallel)"
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        yield f"{current_platform.device_name} is not supported yet (use NVIDIA GPUs or a CPU)"
    if parallel.distributed_executor_backend not in ("mp", "uni", "ray"):
        yield (
            f"the {parallel.distributed_executor_backend} executor is not supported yet "
            "(use --distributed-executor-backend mp or ray)"
        )
    if parallel.all2all_backend not in all2all.BACKENDS:
        supported = ", ".join(all2all.BACKENDS)
        yield f"{parallel.all2all_backend} is not supported (give --all2all-backend one of {supported})"
    if config.kernel_config.moe_backend in FLASHINFER_MOE_EP_BACKENDS:
        yield f"{config.kernel_config.moe_backend} keeps the experts where we cannot reach them (drop --moe-backend)"


def _contradictions_of_observing(config: VllmConfig, plugin_config: PluginConfig) -> Iterator[str]:
    settings = plugin_config.balancer
    if settings.placement is not None or releases.initial_placement(config.parallel_config.eplb_config):
        yield "it moves no expert, so it cannot apply a placement (use --moe-balancer ultraep)"
    if settings.route == "table":
        yield "it plans every large batch, so 'route' cannot be 'table' (use --moe-balancer ultraep)"
    if settings.rehome is True:
        yield "it moves no expert, so 'rehome' cannot be true (use --moe-balancer ultraep)"
    if settings.waterfill or settings.expert_kernel == "balancer":
        yield "it runs vLLM's own layers, so drop 'waterfill' and 'expert_kernel' (or use --moe-balancer ultraep)"


def _contradictions_of_balancing(config: VllmConfig, plugin_config: PluginConfig) -> Iterator[str]:
    rehome = plugin_config.balancer.rehome  # None means that the user did not say.
    has_placement = plugin_config.balancer.placement is not None
    has_eplb = config.parallel_config.enable_eplb
    eplb_rebalances = releases.eplb_rebalances(config.parallel_config.eplb_config)
    if has_placement and releases.initial_placement(config.parallel_config.eplb_config):
        yield "a 'placement' and EPLB's initial_placement both give the first layout (drop one)"
    if rehome is False and has_eplb and eplb_rebalances:
        yield "'rehome' is false, and --enable-eplb moves the homes (drop one)"
    if rehome is True and not eplb_rebalances:
        yield "'rehome' is true, and EPLB's rebalance is false (drop one)"
    if plugin_config.balancer.waterfill:
        yield from _waterfill_problems(config)


def _waterfill_problems(config: VllmConfig) -> Iterator[str]:
    parallel = config.parallel_config
    if parallel.data_parallel_size == 1 or parallel.all2all_backend != "deepep_high_throughput":
        yield "'waterfill' needs an all-to-all (use -dp 2 or more with --all2all-backend deepep_high_throughput)"
    if config.model_config.enable_sleep_mode or config.weight_transfer_config:
        yield "under 'waterfill' the experts can neither sleep nor get new weights (drop 'waterfill')"


def _environment_problems(config: VllmConfig, plugin_config: PluginConfig) -> Iterator[str]:
    if releases.uses_kimi_hybrid_schedule(envs):
        yield "Kimi K3's hybrid schedule would bypass it (unset VLLM_KIMI_K3_HYBRID_EP_MOE)"
    if plugin_config.balancer.port is not None and not envs.VLLM_ENABLE_V1_MULTIPROCESSING:
        yield "an engine in the caller's process cannot answer on 'port' (unset VLLM_ENABLE_V1_MULTIPROCESSING)"
    if envs.VLLM_PLUGINS is not None and "ultraep" not in envs.VLLM_PLUGINS:
        yield "the workers would not load it (add ultraep to VLLM_PLUGINS)"


def _weight_update_problems(config: VllmConfig) -> Iterator[str]:
    if config.weight_transfer_config:
        backend = config.weight_transfer_config.backend
        if backend in _builtin_transfer_backends() and backend not in _SAFE_TRANSFER_BACKENDS:
            yield f"the weight transfer backend {backend} would bypass it (use nccl, ipc or sparse_nccl)"
    if releases.shares_model(config):
        yield "--model-share-config would copy slots and moved experts between engines (drop that flag)"
    if envs.VLLM_RELOAD_MODE == "direct":
        yield "a direct reload writes to fixed rows (unset VLLM_RELOAD_MODE)"


def _builtin_transfer_backends() -> set[str]:
    """A backend that a user registers is left out. It is expected to go through the model's `load_weights`."""
    literal, _ = get_args(get_type_hints(WeightTransferConfig)["backend"])
    return {*get_args(literal), "modelexpress", "connex"}  # vLLM registers these two without listing them.


def _flags_that_no_mode_supports(config: VllmConfig) -> dict[str, bool]:
    """Each flag, and whether it is in use."""
    parallel = config.parallel_config
    return {
        "--enable-elastic-ep": parallel.enable_elastic_ep,
        "--enable-fault-tolerance": parallel.enable_fault_tolerance,
        "--ubatch-size above 2": parallel.num_ubatches > 2,
        "--dbo-schedule all-reduce-overlap": parallel.use_ubatching and parallel.dbo_schedule == "all-reduce-overlap",
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--expert-placement-strategy round_robin": parallel.expert_placement_strategy != "linear",
        "--enable-lora": config.lora_config is not None,
        "--kernel-config.monokernel": config.kernel_config.monokernel,
    }


def _flags_that_move_weights(config: VllmConfig) -> dict[str, bool]:
    """Each flag that would change or move a rank's experts while its peers read them, and whether it is in use."""
    model = config.model_config
    offload = config.offload_config
    load_format = config.load_config.load_format
    unreviewed_load_formats = set(get_args(LoadFormats)) - set(_SAFE_LOAD_FORMATS)
    return {
        f"--sleep-mode-backend {model.sleep_mode_backend}": model.sleep_mode_backend != "cumem",
        "--checkpoint-prepare-on-startup": model.checkpoint_prepare_on_startup,
        "--cpu-offload-gb": offload.uva.cpu_offload_gb > 0,
        "--offload-group-size": offload.prefetch.offload_group_size > 0,
        f"--load-format {load_format}": load_format in unreviewed_load_formats,
    }
