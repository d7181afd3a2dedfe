"""Every name of vLLM's that the executor patches, adds or overrides, that is private, or that few objects have."""

from ultraep_vllm.patching import Seams

_MODELS = "vllm.model_executor"
_MOE, _QUANTIZATION = f"{_MODELS}.layers.fused_moe", f"{_MODELS}.layers.quantization"
_EPLB, _CONTROLLER = "vllm.distributed.eplb", "vllm.v1.worker.gpu.eplb_utils:EPLBController"
_TABLE = {
    # In every process, with or without the flag.
    "vllm.engine.arg_utils:EngineArgs.__init__": "to take our keywords",
    "vllm.engine.arg_utils:EngineArgs.add_cli_args": "to add our flags",
    "vllm.engine.arg_utils:EngineArgs.additional_config": "to carry the flags' values",
    "vllm.engine.arg_utils:EngineArgs.create_engine_config": "to refuse setups that cannot be balanced",
    "argparse:ArgumentParser.parse_known_args": "to move the flags' values into additional_config",
    "argparse:ArgumentParser.error": "to say why our flag is unknown, only in a vLLM that cannot take it",
    "vllm.config.vllm:VllmConfig.additional_config": "to find the flags' values in a worker",
    "vllm.v1.worker.worker_base:WorkerWrapperBase.vllm_config": "likewise",
    "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device": "to attach to a worker before it loads the model",
    "vllm.v1.engine.core:+EngineCore.ultraep_report": "to pass the workers' counters on",
    "vllm.v1.executor.abstract:Executor.__init__": "to find 'port' taken before the weights load",
    "vllm.v1.engine.core:EngineCore._initialize_kv_caches": "to start the server on 'port'",
    "vllm.v1.engine.core:EngineCoreProc.input_queue": "to queue that server's requests",
    "vllm.v1.engine.core:EngineCoreProc._handle_client_request": "to answer them",
    # In the API server.
    "vllm.plugins:load_endpoint_plugins": "to add our routes without VLLM_PLUGINS",
    "starlette.routing:Router.lifespan_context": "to poll the engine while the server runs",
    "vllm.engine.protocol:EngineClient.do_log_stats": "to log our line after vLLM's",
    "vllm.v1.engine.core_client:AsyncMPClient._call_utility_async": "to ask one engine, and not all",
    "vllm.v1.engine.core_client:MPClient.core_engine": "to name that engine",
    "vllm.v1.engine.core:EngineCore._idle_state_callbacks": "to collect the counters when no step follows",
    # In a worker.
    "vllm.v1.worker.gpu_worker:+Worker.ultraep": "to let a worker extension find the balancer",
    "vllm.v1.worker.gpu_worker:+Worker.ultraep_report": "to answer for the counters",
    "vllm.v1.worker.gpu_worker:Worker.load_model": "to start the balancer once the weights are there",
    "vllm.v1.worker.gpu_worker:Worker.compile_or_warm_up_model": "to forget the warm-up's batches",
    "vllm.v1.worker.gpu_worker:Worker.reload_weights": "refused: other ranks read these weights",
    "vllm.v1.worker.gpu_worker:Worker.reset_weights": "likewise",
    "vllm.v1.worker.gpu_worker:Worker.save_sharded_state": "refused: it would save the slots too",
    "vllm.v1.worker.gpu_worker:Worker.save_tensorized_model": "likewise",
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner.execute_model": "to end each batch, in the CPU's runner too",
    "torch.cuda:CUDAGraph.capture_begin": "to finish copies before a capture (runtime/graphs.py)",
    "torch.cuda:CUDAGraph.capture_end": "to note which layers a graph plans",
    "torch.cuda:CUDAGraph.replay": "to count those layers, whose Python a replay skips",
    # While the model loads.
    f"{_MODELS}.model_loader.base_loader:BaseModelLoader.create_model": "to fix the layout before weights load",
    f"{_MOE}.config:FusedMoEConfig.require_decomposed_backend": "to get a kernel that takes our ids",
    f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase.process_weights_after_loading": "to add slots and share rows",
    f"{_MOE}.config:FusedMoEParallelConfig.enable_eplb": "to get the same activation scales on all ranks",
    f"{_MOE}.config:FusedMoEConfig.num_experts": "to count the rows of all ranks, slots included",
    f"{_MOE}.routed_experts:RoutedExperts.global_num_experts": "likewise",
    f"{_MOE}.config:FusedMoEConfig.num_local_experts": "to count this rank's rows, slots included",
    f"{_QUANTIZATION}.fp8:num_experts": "likewise, where a quantization method keeps its own count",
    f"{_QUANTIZATION}.mxfp4:num_experts": "likewise",
    f"{_MOE}.unquantized_fused_moe_method:experts_cls": "to fit the number of slots to the kernel",
    f"{_QUANTIZATION}.fp8:experts_cls": "likewise",
    f"{_MOE}.routed_experts:_uses_global_input_scale": "to leave alone scales that cover all ranks' experts",
    f"{_MODELS}.utils:_is_live": "to skip tensors that no kernel reads",
    f"{_QUANTIZATION}.utils.flashinfer_fp4_moe:localized_shards": "to refuse weights that are split between dies",
    f"{_MOE}.config:FusedMoEQuantConfig._w1": "to find the scales that a replica needs",
    f"{_MOE}.config:FusedMoEQuantConfig._w2": "likewise",
    f"{_MOE}.config:FusedMoEQuantConfig._a1": "likewise",
    f"{_MOE}.config:FusedMoEQuantConfig._a2": "likewise",
    f"{_MOE}.routed_experts:RoutedExperts._ensure_moe_quant_config_init": "to time a layer before its first batch",
    # To bring up vLLM's EPLB.
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner.eplb": "to reach its controller, in the CPU's runner too",
    "vllm.v1.worker.gpu_worker:Worker.determine_available_memory": "to leave room for its buffer",
    "vllm.distributed.parallel_state:_EPLB": "to give it its group, without --enable-eplb",
    f"{_CONTROLLER}.parallel_config": "to turn it on, likewise",
    f"{_MODELS}.models.interfaces:MixtureOfExperts.num_moe_layers": "to count only this pipeline stage's layers",
    f"{_MOE}.router.fused_moe_router:FusedMoERouter.eplb_state": "to turn its mapping of ids off",
    f"{_MOE}.routed_experts:RoutedExperts.get_expert_weights": "to show it the standing rows and not the slots",
    f"{_EPLB}.eplb_state:EplbState.build_initial_global_physical_to_logical_map": "to know the first layout",
    # While it runs.
    f"{_EPLB}.eplb_state:rearrange_expert_weights_inplace": "to pause the readers while all layers are overwritten",
    f"{_EPLB}.eplb_state:EplbModelState._move_to_workspace": "likewise, for one layer",
    f"{_EPLB}.eplb_state:EplbState.rearrange": "to count rearrangements, and to start none that changes nothing",
    f"{_EPLB}.eplb_state:EplbState.step": "to give it the load, and the layout once that is chosen",
    # Under our policy.
    f"{_EPLB}.policy:AbstractEplbPolicy": "to hand it our layout",
    f"{_CONTROLLER}.maybe_register_model": "to put our policy in place",
    f"{_EPLB}.async_worker:EplbPolicyProcess": "ours needs no process of its own",
    f"{_EPLB}.eplb_state:EplbState.expert_rearrangement_step": "to look sooner than vLLM would",
    f"{_EPLB}.eplb_state:EplbState.expert_rearrangement_step_interval": "and more often",
    f"{_EPLB}.eplb_state:EplbState._allreduce_list": "to skip a sum of loads that ours does not read",
    # To time the window at start.
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner._dummy_run": "to run a made-up batch, in the CPU's runner too",
    "vllm.compilation.cuda_graph:CUDAGraphWrapper.__call__": "to see where a compiled piece ends",
    "vllm.compilation.breakable_cudagraph:BreakableCUDAGraphCapture.current": "to see where a segment would end",
    # In each batch.
    f"{_MOE}.routed_experts:RoutedExperts.forward_modular": "to send each pair to its home or a replica",
    f"{_MOE}.modular_kernel:FusedMoEPrepareAndFinalizeModular.prepare": "to do so after an all-gather",
    f"{_MOE}.modular_kernel:FusedMoEExpertsModular.apply": "to wait until the slots are filled, and to time it",
    f"{_MOE}.fused_moe:_moe_config_shape": "to keep the tile sizes that were tuned without slots",
}
SEAMS = Seams("--moe-balancer", _TABLE)
