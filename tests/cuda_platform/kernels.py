"""The expert kernel that the newest vLLM picks by itself, for each GPU, form of checkpoint and parallel setup."""

from testbed.cuda_platform.choice import VLLM_REFUSES

SETUPS = {
    "tp": ("-ep", "-tp", 2),
    "gather": ("-ep", "-dp", 2, "--all2all-backend", "allgather_reducescatter"),
    "ht": ("-ep", "-dp", 2, "--all2all-backend", "deepep_high_throughput"),
    "ll": ("-ep", "-dp", 2, "--all2all-backend", "deepep_low_latency"),
    "v2": ("-ep", "-dp", 2, "--all2all-backend", "deepep_v2"),
    "one-sided": ("-ep", "-dp", 2, "--all2all-backend", "flashinfer_nvlink_one_sided"),
    "two-sided": ("-ep", "-dp", 2, "--all2all-backend", "flashinfer_nvlink_two_sided"),
}
BALANCED = ("--moe-balancer", "ultraep")
SWAPPING = (*BALANCED, "--moe-balancer-config.expert_kernel", "balancer")
KEEPING = (*BALANCED, "--moe-balancer-config.expert_kernel", "vllm")

# Checkpoints, and then setups. A pair is vLLM's kernel and the one that can replace it; one name is both.
_KERNELS = {
    "sm_90": {
        "bf16": {
            "tp, gather": "FlashInferCuteDSLSm90Experts",
            "ht, v2, one-sided, two-sided": "TritonExperts",
            "ll": "BatchedTritonExperts",
        },
        "fp8 block": {
            "tp, gather, ht, one-sided, two-sided": "FlashInferExperts",
            "ll": "BatchedDeepGemmExperts",
            "v2": "TritonOrDeepGemmExperts",
        },
        "fp8 static, fp8 modelopt": {
            "tp, gather, ht, two-sided": "FlashInferExperts",
            "ll": "BatchedTritonExperts",
            "v2": "TritonExperts",
            "one-sided": VLLM_REFUSES,
        },
        "fp8 channel": {
            "tp, gather": "TritonOrCutlassExperts",
            "ht, v2, two-sided": "TritonExperts",
            "ll": "CutlassBatchedExpertsFp8",
            "one-sided": VLLM_REFUSES,
        },
        "mxfp8, nvfp4, nvfp4 ct": {
            "tp, gather, ht, v2, one-sided, two-sided": "HummingGroupedExperts",
            "ll": VLLM_REFUSES,
        },
        "mxfp4, int4 ct, awq, gptq int4, gptq int8": {
            "tp, gather, ht, v2, one-sided, two-sided": "HummingGroupedExperts",
            "ll": "BatchedMarlinExperts",
        },
        "mxfp4 ct": {
            "tp, gather, ht, one-sided, two-sided": "FlashInferExperts",
            "ll": "BatchedMarlinExperts",
            "v2": "HummingGroupedExperts",
        },
        "gpt-oss": {
            "tp": ("OAITritonMxfp4ExpertsMonolithic", "OAITritonExperts"),
            "gather, ht, one-sided, two-sided": "OAITritonExperts",
            "ll": "BatchedMarlinExperts",
            "v2": "HummingGroupedExperts",
        },
        "int8 ct": {"tp, gather, ht, v2, two-sided": "TritonExperts", "ll, one-sided": VLLM_REFUSES},
    },
    "sm_100": {
        "bf16": {
            "tp, gather": ("TrtLlmBf16ExpertsMonolithic", "TrtLlmBf16ExpertsModular"),
            "ht": "TritonExperts",
            "ll": "BatchedTritonExperts",
            "v2, one-sided, two-sided": "TrtLlmBf16ExpertsModular",
        },
        "fp8 block": {
            "tp, gather": ("TrtLlmFp8ExpertsMonolithic", "TrtLlmFp8ExpertsModular"),
            "ht": "TritonOrDeepGemmExperts",
            "ll": "BatchedDeepGemmExperts",
            "v2, one-sided, two-sided": "TrtLlmFp8ExpertsModular",
        },
        "fp8 static, fp8 modelopt": {
            "tp, gather": ("TrtLlmFp8ExpertsMonolithic", "FlashInferExperts"),
            "ht, two-sided": "FlashInferExperts",
            "ll": "BatchedTritonExperts",
            "v2": "TritonExperts",
            "one-sided": VLLM_REFUSES,
        },
        "fp8 channel": {
            "tp, gather": "TritonOrCutlassExperts",
            "ht, v2, two-sided": "TritonExperts",
            "ll": "CutlassBatchedExpertsFp8",
            "one-sided": VLLM_REFUSES,
        },
        "mxfp8": {
            "tp, gather": ("TrtLlmFp8ExpertsMonolithic", "TrtLlmFp8ExpertsModular"),
            "ht": "DeepGemmExperts",
            "ll": "FlashInferCuteDSLBatchedExperts",
            "v2, one-sided, two-sided": "TrtLlmFp8ExpertsModular",
        },
        "nvfp4, nvfp4 ct": {
            "tp": ("TrtLlmNvFp4ExpertsMonolithic", "TrtLlmNvFp4ExpertsModular"),
            "gather, ht, v2, one-sided, two-sided": "TrtLlmNvFp4ExpertsModular",
            "ll": "FlashInferCuteDSLBatchedExperts",
        },
        "mxfp4": {
            "tp": ("TrtLlmMxfp4ExpertsMonolithic", "TrtLlmMxfp4Mxfp8ExpertsModular"),
            "gather, ht, v2, one-sided, two-sided": "TrtLlmMxfp4Mxfp8ExpertsModular",
            "ll": "BatchedMarlinExperts",
        },
        "mxfp4 ct, gpt-oss": {
            "tp": ("TrtLlmMxfp4ExpertsMonolithic", "TrtLlmMxfp4ExpertsModular"),
            "gather, ht, v2, one-sided, two-sided": "TrtLlmMxfp4ExpertsModular",
            "ll": "BatchedMarlinExperts",
        },
        "int4 ct": {
            "tp, gather, ht, one-sided": "MarlinExperts",
            "ll": "BatchedMarlinExperts",
            "v2": "TritonWNA16Experts",
            "two-sided": "HummingGroupedExperts",
        },
        "int8 ct": {"tp, gather, ht, v2, two-sided": "TritonExperts", "ll, one-sided": VLLM_REFUSES},
        "awq, gptq int4, gptq int8": {
            "tp, gather, ht, one-sided": "MarlinExperts",
            "ll": "BatchedMarlinExperts",
            "v2, two-sided": "HummingGroupedExperts",
        },
    },
}


def expected_kernels(gpu, setup):
    """For each quantization: the kernel without the balancer, and with `SWAPPING`."""
    return {
        quantization: kernels if isinstance(kernels, tuple) else (kernels, kernels)
        for quantizations, row in _KERNELS[gpu].items()
        for quantization in quantizations.split(", ")
        for setups, kernels in row.items()
        if setup in setups.split(", ")
    }
