"""The memory that the balancer adds on a rank, by its parts."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.v1.worker.workspace import current_workspace_manager

from ultraep_vllm.balancer.balancer import Balancer
from ultraep_vllm.plugin.layers.routed_experts import BalancedRoutedExperts
from ultraep_vllm.plugin.loading.load_hooks import LoadHooks


def added_bytes(loading: LoadHooks, balancers: Sequence[Balancer], eplb_buffer_bytes: int) -> dict[str, int]:
    """The bytes of each part, by its name in the log. Call this after the warm-up has grown vLLM's workspaces."""
    static_bytes = sum(weights.nbytes for layer in loading.layers for weights in layer.static_weights)
    has_slots = static_bytes > 0
    capacity = loading.layout_state.capacity
    shared_bytes = static_bytes // capacity.num_static * capacity.num_shared  # vLLM's own copy of these is freed.
    return {
        "slots": loading.store.nbytes - static_bytes - shared_bytes,
        "larger buffers in the all-to-all and the expert kernel": _batched_buffer_bytes(loading) if has_slots else 0,
        "EPLB's buffer": eplb_buffer_bytes,
        "tables": _table_bytes(balancers),
    }


def _batched_buffer_bytes(loading: LoadHooks) -> int:
    """The slots' share of the buffers in which DeepEP's low-latency mode gives each expert room for all tokens."""
    layer = loading.layers[0]
    if not isinstance(layer, BalancedRoutedExperts):
        return 0
    kernel = layer.quant_method.moe_kernel
    if kernel is None or not layer.moe_config.moe_parallel_config.use_deepep_ll_kernels:
        return 0
    all2all: Any = kernel.prepare_finalize  # The module of its class imports DeepEP, which may be missing.
    capacity = loading.layout_state.capacity

    workspaces = current_workspace_manager()._current_workspaces
    workspace_bytes = sum(workspace.nbytes for workspace in workspaces if workspace is not None)
    bytes_per_value = 1 if all2all.use_fp8_dispatch else 2
    bytes_per_expert = capacity.num_ranks * all2all.max_tokens_per_rank * layer.moe_config.hidden_dim * bytes_per_value
    # Each microbatch in flight gets a tensor for what its dispatch received.
    received_bytes = capacity.num_banks * capacity.num_local_experts * bytes_per_expert
    total_bytes: int = all2all.buffer.num_rdma_bytes + workspace_bytes + received_bytes
    return total_bytes * capacity.num_banks * capacity.num_slots // capacity.num_local_experts


def _table_bytes(balancers: Sequence[Balancer]) -> int:
    """The bytes of the balancers' own tensors. Views of one storage count once."""
    bytes_by_address = {}
    for balancer in balancers:
        remapper = balancer.remapper
        for owner in (balancer, remapper, remapper.forecasts, remapper.counters, remapper.count_buffers):
            for value in vars(owner).values():
                if isinstance(value, torch.Tensor):
                    storage = value.untyped_storage()
                    bytes_by_address[storage.data_ptr()] = storage.nbytes()
    return sum(bytes_by_address.values())
