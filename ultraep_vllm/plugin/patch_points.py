"""Every name that the plugin monkeypatches, why it must, and what would make the patch needless.

Overrides are not listed: they carry `@override`, and mypy checks them against each supported release. Neither are the
attributes of typed vLLM objects. `scripts/upstream` watches the source of all three kinds.
"""

from ultraep_vllm.vllm_compat.patching import PatchPoints, Reason

_ENGINE_ARGS = "vllm.engine.arg_utils:EngineArgs"
_ENGINE = "vllm.v1.engine.core"
_FUTURE = "vllm.v1.executor.multiproc_executor:FutureWrapper"
_LOADER = "vllm.model_executor.model_loader"
_MOE = "vllm.model_executor.layers.fused_moe"
_QUANTIZATION = "vllm.model_executor.layers.quantization"
_COMMUNICATOR = "vllm.distributed.device_communicators.base_device_communicator:DeviceCommunicatorBase"

# The changes to vLLM that would each remove several patches.
_PLUGIN_FLAGS = "plugins can add engine arguments"
_ENGINE_CLASS = "plugins can subclass EngineCore, as they can the worker"
_POLLABLE_RPC = "an engine can poll an RPC with a timeout, and lose no answer"
_GRAPH_HOOKS = "vLLM tells plugins of every capture and replay of a CUDA graph"
_RELOAD_HOOKS = "a layer can take part in its own reload"
_KERNEL_FILTER = "a layer can say which kernels it accepts"
_DECLARED = "FusedMoEMethodBase declares the attribute, so that mypy can check it"
_OVERLAP_PROFILE = "vLLM can report the time between two MoE layers in which the links are idle"
_KERNEL_HOOKS = "a modular kernel calls its layer between dispatch and compute"

_IN_EVERY_PROCESS = {
    f"{_ENGINE_ARGS}.__init__": Reason("to take our keywords", until=_PLUGIN_FLAGS),
    f"{_ENGINE_ARGS}.add_cli_args": Reason("to add our flags", until=_PLUGIN_FLAGS),
    f"{_ENGINE_ARGS}.additional_config": Reason("to carry the flags' values", until=_PLUGIN_FLAGS),
    f"{_ENGINE_ARGS}.create_engine_config": Reason(
        "to refuse setups that cannot be balanced, and to name our worker class",
        until="general plugins can check and update the config, as platforms can",
    ),
    "argparse:ArgumentParser.parse_known_args": Reason(
        "to move the flags' values into additional_config", until=_PLUGIN_FLAGS
    ),
    "argparse:ArgumentParser.error": Reason(
        "to say why an unsupported vLLM does not know our flag", until=_PLUGIN_FLAGS
    ),
}

_IN_THE_API_SERVER = {
    "vllm.plugins:load_endpoint_plugins": Reason(
        "to add our routes", until="an endpoint plugin can load without being named in VLLM_PLUGINS"
    ),
    "starlette.routing:Router.lifespan_context": Reason(
        "to poll the engine while the server runs", until="we use an endpoint plugin's own start and stop"
    ),
    "vllm.engine.protocol:EngineClient.do_log_stats": Reason(
        "to log our line after vLLM's", until="a stat logger plugin no longer turns statistics on for everyone"
    ),
}

_IN_THE_ENGINE = {
    "vllm.v1.executor.abstract:Executor.__init__": Reason(
        "to check 'port' and the worker class just before the workers start", until=_ENGINE_CLASS
    ),
    f"{_ENGINE}:+EngineCore.ultraep_report": Reason("to pass the workers' reports on", until=_ENGINE_CLASS),
    f"{_ENGINE}:+EngineCore.ultraep_fetcher": Reason("to keep the requests for reports", until=_ENGINE_CLASS),
    f"{_ENGINE}:EngineCore._initialize_kv_caches": Reason("to start the server on 'port'", until=_ENGINE_CLASS),
    f"{_ENGINE}:EngineCoreProc._handle_client_request": Reason("to serve requests for reports", until=_ENGINE_CLASS),
    f"{_ENGINE}:EngineCore.collective_rpc": Reason("to refuse unsafe weight updates and saves", until=_ENGINE_CLASS),
    f"{_ENGINE}:EngineCore.save_sharded_state": Reason("to refuse to save the slots", until=_ENGINE_CLASS),
    "vllm.v1.worker.worker_base:+WorkerWrapperBase.ultraep_call": Reason(
        "to tell a worker whether its engine is paused, in an RPC that may name a method of the wrapper",
        until="a worker knows whether its engine is paused",
    ),
    f"{_FUTURE}.response_ready": Reason("to see without waiting whether all workers answered", until=_POLLABLE_RPC),
    f"{_FUTURE}.get_response": Reason("to wait for a stopped worker no longer than a step would", until=_POLLABLE_RPC),
}

_WHILE_LOADING = {
    f"{_LOADER}.base_loader:BaseModelLoader.create_model": Reason(
        "to fix the layout", until="the model runner has a hook between building a model and loading its weights"
    ),
    f"{_MOE}.deep_gemm_mega_moe:DeepGemmMegaMoEExperts.__init__": Reason(
        "to put our subclass in its place", until="it is a PluggableLayer, as RoutedExperts is"
    ),
    f"{_MOE}.modular_kernel:FusedMoEExperts.is_supported_config": Reason(
        "to pass over kernels that cannot take our ids", until=_KERNEL_FILTER
    ),
    f"{_MOE}.experts.trtllm_bf16_moe:TrtLlmBf16ExpertsModular._supports_parallel_config": Reason(
        "to keep TRT-LLM's kernel, in the form that takes ids", until=_KERNEL_FILTER
    ),
    f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase.process_weights_after_loading": Reason(
        "to add the slots before it, and share the weights after it",
        until="RoutedExperts can reserve rows, and choose the memory of its processed weights",
    ),
    f"{_MOE}.fused_moe:_moe_config_shape": Reason(
        "to keep the tile sizes that were tuned without slots", until="the lookup leaves reserved rows out"
    ),
    # Only some objects have these, so they are read with a default. The table keeps a rename from going unseen.
    f"{_QUANTIZATION}.fp8:num_experts": Reason("to count the slots in the method's own count", until=_DECLARED),
    f"{_QUANTIZATION}.mxfp4:num_experts": Reason("to count the slots in the method's own count", until=_DECLARED),
    f"{_MOE}.unquantized_fused_moe_method:experts_cls": Reason("to learn which kernel was chosen", until=_DECLARED),
    f"{_QUANTIZATION}.fp8:experts_cls": Reason("to learn which kernel was chosen", until=_DECLARED),
    f"{_QUANTIZATION}.utils.flashinfer_fp4_moe:localized_shards": Reason(
        "to refuse weights that are split between a GPU's dies", until="RoutedExperts declares the attribute"
    ),
}

_FOR_NEW_WEIGHTS = {
    f"{_LOADER}.reload.direct:direct_reload_refusal": Reason("to get the layerwise reload", until=_RELOAD_HOOKS),
    f"{_LOADER}.reload.layerwise:restore_layer_on_meta": Reason(
        "to take a layer's slots away while it loads again", until=_RELOAD_HOOKS
    ),
    f"{_LOADER}.reload.layerwise:_place_kernel_tensors": Reason(
        "to give the slots back to a layer that got no new weights", until=_RELOAD_HOOKS
    ),
    # Every model has this method, and gpt-oss's stands for them all.
    "vllm.model_executor.models.gpt_oss:GptOssForCausalLM.load_weights": Reason(
        "to write new weights where each expert is now", until="all loaders hand every expert to weight_loader"
    ),
}

_FOR_EPLB = {
    "vllm.distributed.parallel_state:_EPLB": Reason(
        "to give EPLB its group without --enable-eplb", until="EPLB can be started after the model has loaded"
    ),
    "vllm.distributed.eplb.eplb_state:rearrange_expert_weights_inplace": Reason(
        "to pause the readers while all layers are overwritten", until="it is a method of EplbModelState"
    ),
    "vllm.distributed.eplb.async_worker:EplbPolicyProcess": Reason(
        "to start no process for a policy that only returns a tensor", until="a policy can decline its process"
    ),
}

_FOR_CALIBRATION = {
    "vllm.v1.worker.gpu_worker:kernel_warmup": Reason(
        "to time the expert kernel after it is tuned and before any graph is captured", until="it is a worker's method"
    ),
    f"{_COMMUNICATOR}.all_reduce": Reason("to see when the links are busy", until=_OVERLAP_PROFILE),
    f"{_COMMUNICATOR}.all_gather": Reason("to see when the links are busy", until=_OVERLAP_PROFILE),
    f"{_COMMUNICATOR}.reduce_scatter": Reason("to see when the links are busy", until=_OVERLAP_PROFILE),
    "flashinfer.comm:allreduce_fusion": Reason("to see a fused all-reduce and norm", until=_OVERLAP_PROFILE),
}

_IN_EACH_BATCH = {
    f"{_MOE}.modular_kernel:FusedMoEPrepareAndFinalizeModular.prepare": Reason(
        "to remap the ids after an all-gather", until=_KERNEL_HOOKS
    ),
    f"{_MOE}.modular_kernel:FusedMoEExpertsModular.apply": Reason(
        "to wait until the slots are filled, and to time the kernel", until=_KERNEL_HOOKS
    ),
    f"{_MOE}.modular_kernel:FusedMoEExpertsMonolithic.apply": Reason(
        "to give the router's logits in the layout's order", until="a monolithic kernel takes a map of the experts"
    ),
    f"{_MOE}.runner.shared_experts:SharedExperts.forward": Reason(
        "to run the shared expert beside a plan", until="RoutedExperts can choose when the shared expert runs"
    ),
    # balancer/cuda_graphs.py patches these three.
    "torch.cuda:CUDAGraph.capture_begin": Reason("to finish the copies before a capture", until=_GRAPH_HOOKS),
    "torch.cuda:CUDAGraph.capture_end": Reason("to note the route of each layer in the graph", until=_GRAPH_HOOKS),
    "torch.cuda:CUDAGraph.replay": Reason(
        "to record those layers, whose Python a replay skips, and to prefetch after them", until=_GRAPH_HOOKS
    ),
}

PATCH_POINTS = PatchPoints(
    "--moe-balancer",
    _IN_EVERY_PROCESS
    | _IN_THE_API_SERVER
    | _IN_THE_ENGINE
    | _WHILE_LOADING
    | _FOR_NEW_WEIGHTS
    | _FOR_EPLB
    | _FOR_CALIBRATION
    | _IN_EACH_BATCH,
)
