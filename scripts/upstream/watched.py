"""The code of another package that ours depends on beyond its public interface."""

import ast
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from scripts.upstream.source import Scope, Sources, names_in
from ultraep_vllm.cpu_platform.patch_points import PATCH_POINTS as CPU_PATCH_POINTS
from ultraep_vllm.plugin.patch_points import PATCH_POINTS as PLUGIN_PATCH_POINTS

PACKAGES = ("vllm", "transformers")
REVIEWED = Path(__file__).with_name("reviewed.json")
_ROOT = Path(__file__).parents[2]

# A new name in one of these may be a new way to copy or rewrite weights.
_LISTS_OF_NAMES = (
    "vllm.envs:",
    "vllm.engine.arg_utils:EngineArgs",
    "vllm.v1.engine.core:EngineCore",
    "vllm.v1.worker.gpu_worker:Worker",
)
_WEIGHT_TRANSFER = "vllm.distributed.weight_transfer"
_MOE = "vllm.model_executor.layers.fused_moe"
_MEGA_MOE = f"{_MOE}.deep_gemm_mega_moe:DeepGemmMegaMoEExperts"
_SHARED_EXPERTS = f"{_MOE}.runner.shared_experts:SharedExperts"
_EPLB_STATE = "vllm.distributed.eplb.eplb_state:EplbState"
_EXECUTOR = "vllm.v1.executor.multiproc_executor"
# The private names that the plugin uses without patching or overriding them. A test finds any that is missing here.
_PRIVATE = (
    "vllm.device_allocator.cumem:CuMemAllocator._trim",
    "vllm.distributed.device_communicators.custom_all_reduce:_group_can_attempt_mnnvl",
    f"{_MOE}.config:FusedMoEQuantConfig._a1",
    f"{_MOE}.config:FusedMoEQuantConfig._a2",
    f"{_MOE}.config:FusedMoEQuantConfig._w1",
    f"{_MOE}.config:FusedMoEQuantConfig._w2",
    f"{_MOE}.routed_experts:RoutedExperts._ensure_moe_quant_config_init",
    f"{_MOE}.routed_experts:_uses_global_input_scale",
    f"{_SHARED_EXPERTS}._determine_shared_experts_order",
    f"{_SHARED_EXPERTS}._layer",
    "vllm.model_executor.utils:_is_live",
    "vllm.model_executor.warmup.kernel_warmup:_outside_kv_cache_transient_window",
    "vllm.v1.engine.core_client:AsyncMPClient._call_utility_async",
    "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager._capture_descs",
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner._dummy_run",
    "vllm.v1.worker.gpu_worker:Worker._discardable_parameters",
    "vllm.v1.worker.workspace:WorkspaceManager._current_workspaces",
)
# The attributes that the plugin writes, or reads as vLLM's internals do. mypy checks only names and types.
_ATTRIBUTES = (
    "vllm.config.parallel:ParallelConfig.enable_ep_weight_filter",
    "vllm.config.parallel:ParallelConfig.worker_cls",
    "vllm.config.vllm:VllmConfig.additional_config",
    f"{_EPLB_STATE}.expert_rearrangement_step",
    f"{_EPLB_STATE}.expert_rearrangement_step_interval",
    f"{_EPLB_STATE}.model_state_cls",
    f"{_MEGA_MOE}.num_experts",
    f"{_MEGA_MOE}.num_local_experts",
    f"{_MOE}.config:FusedMoEConfig.num_experts",
    f"{_MOE}.runner.moe_runner:MoERunner._forward_entry",
    f"{_MOE}.runner.moe_runner:MoERunner._shared_experts",
    f"{_MOE}.config:FusedMoEConfig.num_local_experts",
    f"{_MOE}.config:FusedMoEParallelConfig.enable_eplb",
    f"{_MOE}.routed_experts:RoutedExperts.global_num_experts",
    f"{_MOE}.router.fused_moe_router:FusedMoERouter.eplb_state",
    "vllm.model_executor.models.interfaces:MixtureOfExperts.num_moe_layers",
    "vllm.v1.engine.core:EngineCoreProc.input_queue",
    "vllm.v1.engine.core_client:MPClient.core_engine",
    f"{_EXECUTOR}:FutureWrapper.futures_queue",
    f"{_EXECUTOR}:MultiprocExecutor.response_mqs",
    "vllm.v1.worker.gpu.eplb_utils:EPLBController.parallel_config",
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner.eplb",
)
# We neither patch nor override these, but we rely on the order or the details of what they do.
_RELIED_ON = (
    "vllm.config.kernel:MoEBackend",
    "vllm.config.parallel:All2AllBackend",
    "vllm.config.weight_transfer:WeightTransferConfig.backend",
    "vllm.device_allocator.cumem:CuMemAllocator.get_instance",
    "vllm.distributed.eplb.eplb_communicator:SymmMemEplbCommunicator.__init__",
    f"{_EPLB_STATE}.add_model",
    f"{_EPLB_STATE}.build_initial_global_physical_to_logical_map",
    f"{_MEGA_MOE}._create_weights",
    f"{_MOE}.prepare_finalize.naive_dp_ep:MoEPrepareAndFinalizeNaiveDPEPModular.prepare",
    f"{_MOE}.runner.moe_runner:MoERunner._apply_quant_method",
    f"{_SHARED_EXPERTS}._disable_shared_experts_overlap",
    "vllm.model_executor.model_loader:LoadFormats",
    "vllm.model_executor.models.llama4:Llama4Model.load_moe_expert_weights",
    "vllm.v1.engine.core:EngineCoreProc._process_input_queue",
    f"{_EXECUTOR}:MultiprocExecutor.collective_rpc",
    "vllm.v1.worker.gpu_worker:Worker._compile_or_warm_up_model",
    "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device",
    "vllm.v1.worker.worker_base:WorkerWrapperBase.init_worker",
    "transformers.trainer:Trainer._wrap_model",
    "transformers.trainer:Trainer._prepare_for_training",
    "transformers.trainer:Trainer._save",
    "transformers.trainer:Trainer.save_model",
)


def watched_source(package: str, folder: Path) -> dict[str, str]:
    """The source of each watched name, in the release of `package` that is in `folder`."""
    sources = Sources(folder, _ROOT)
    listed = [*PLUGIN_PATCH_POINTS.table, *CPU_PATCH_POINTS.table]
    # A name that we add has no source. A class that is listed as a base counts by the methods that we override.
    patched = [entry for entry in listed if ":+" not in entry and not _is_class(sources, entry)]
    entries = {*patched, *_overrides(sources), *_PRIVATE, *_ATTRIBUTES, *_RELIED_ON}
    watched = {entry: sources.text_of(entry) for entry in sorted(entries) if entry.startswith(f"{package}.")}
    if package == "vllm":
        for title, names in _lists_of_names(sources):
            watched[f"names in {title}"] = "".join(f"{name}\n" for name in sorted(names))
    return watched


def digest(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()[:12]


def unreviewed(package: str, folder: Path) -> list[str]:
    """The watched names whose source is in no release that has been reviewed."""
    reviewed = json.loads(REVIEWED.read_text())[package]["digests"]
    watched = watched_source(package, folder)
    return [name for name, source in watched.items() if digest(source) not in reviewed.get(name, "").split()]


def _class_of(sources: Sources, entry: str) -> Scope | None:
    module_name, _, name = entry.partition(":")
    module = sources.module(module_name)
    return sources.find_class(module, name) if module and name else module


def _is_class(sources: Sources, entry: str) -> bool:
    return _class_of(sources, entry) is not None


def _classes_in(sources: Sources, package: str) -> Iterator[tuple[Scope, ast.ClassDef]]:
    for module in sources.modules_in(package):
        for node in module.node.body:
            if isinstance(node, ast.ClassDef):
                yield Scope(module.module, node), node


def _overrides(sources: Sources) -> Iterator[str]:
    """An entry for each method that one of our classes overrides."""
    for ours, node in _classes_in(sources, "ultraep_vllm"):
        for base in sources.bases(ours):
            assert isinstance(base.node, ast.ClassDef)
            for name in names_in(node):
                if sources.find(base, name):
                    yield f"{base.module}:{base.node.name}.{name}"


def _lists_of_names(sources: Sources) -> Iterator[tuple[str, list[str]]]:
    for entry in _LISTS_OF_NAMES:
        scope = _class_of(sources, entry)
        yield entry.removesuffix(":"), names_in(scope.node) if scope else []
    settings = [
        f"{node.name}.{field.target.id}"
        for _, node in _classes_in(sources, "vllm.config")
        for field in node.body
        if isinstance(field, ast.AnnAssign) and isinstance(field.target, ast.Name)
    ]
    yield "vllm.config", settings
    yield _WEIGHT_TRANSFER, [scope.module for scope in sources.modules_in(_WEIGHT_TRANSFER)]
