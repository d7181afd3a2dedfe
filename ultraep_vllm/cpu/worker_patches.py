"""Puts torch code where vLLM's CPU model runner expects compiled kernels. Only workers need it."""

import inspect
from typing import Any

import torch
from vllm import _cpu_ops
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers import vocab_parallel_embedding
from vllm.model_executor.layers.fused_moe.oracle import unquantized as moe_oracle
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker import utils as worker_utils

from ultraep_vllm.cpu import batch_ops, matmul, memory, sampling_ops
from ultraep_vllm.cpu.experts import TorchExperts
from ultraep_vllm.cpu.seams import replace

_vllm_expert_classes = moe_oracle.backend_to_kernel_cls


def install() -> None:
    for module in (batch_ops, sampling_ops):
        for name, operation in inspect.getmembers(module, inspect.isfunction):
            if name.endswith("_cpu"):
                replace(_cpu_ops, name, operation)
    for user in (layer_utils, vocab_parallel_embedding):
        replace(user, "dispatch_cpu_unquantized_gemm", _choose_linear)
    replace(moe_oracle, "backend_to_kernel_cls", _expert_classes)
    replace(MoERunner, "_select_forward", _opaque_forward)
    replace(worker_utils, "_allocate_kv_cache_buffer", memory.untouched_zeros)
    # An empty CUDA_VISIBLE_DEVICES makes vLLM believe that Triton has a device.
    replace(topk_topp_sampler, "HAS_TRITON", False)


def _choose_linear(layer: torch.nn.Module, remove_weight: bool) -> None:
    layer.cpu_linear = matmul.linear  # type: ignore[assignment]


def _opaque_forward(runner: MoERunner) -> Any:
    """As on a GPU, a layer's experts are one operation that torch.compile does not trace into."""
    return torch.ops.vllm.moe_forward if runner.shared_experts is None else torch.ops.vllm.moe_forward_shared


def _expert_classes(backend: moe_oracle.UnquantizedMoeBackend) -> list[Any]:
    return [TorchExperts] if backend == moe_oracle.UnquantizedMoeBackend.CPU else _vllm_expert_classes(backend)
