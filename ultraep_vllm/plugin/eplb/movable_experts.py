"""Describes the balanced layers to vLLM's EPLB, in place of the model.

EPLB passes over a model whose class lacks the attributes of `MixtureOfExperts`, and refuses a quantization that has not
declared `supports_eplb`. Neither binds us: the balancer maps the ids, and EPLB moves the store's rows as plain bytes.
"""

import torch
from typing_extensions import override
from vllm.model_executor.models.interfaces import MixtureOfExperts, get_mixture_of_experts_model

from ultraep_vllm.plugin.loading.load_hooks import LoadHooks


class MovableExperts(torch.nn.Module, MixtureOfExperts):
    """Make it once the weights are in the store."""

    def __init__(self, model: torch.nn.Module, loading: LoadHooks) -> None:
        super().__init__()
        self._layout_state = loading.layout_state
        capacity = self._layout_state.capacity
        num_experts = self._layout_state.num_experts
        self.expert_weights = [layer.static_weights for layer in loading.layers]
        self.moe_layers = ()  # EPLB would give their routers its maps.
        self.num_moe_layers = len(loading.layers)
        self.num_logical_experts = num_experts
        self.num_routed_experts = num_experts
        self.num_shared_experts = 0
        self.num_physical_experts = capacity.num_global_static
        self.num_local_physical_experts = capacity.num_static
        self.num_redundant_experts = capacity.num_global_static - num_experts  # This counts any unused rows.
        # Only vLLM's own policies read this.
        self.num_expert_groups = getattr(get_mixture_of_experts_model(model), "num_expert_groups", 1)

    def initial_physical_to_logical_map(self) -> torch.Tensor:
        """From 0.36, vLLM asks for this under `initial_placement`. It takes no unused rows, so those get expert 0."""
        return torch.tensor(self._layout_state.layout.static_to_logical, device="cpu").clamp(min=0)

    @override
    def set_eplb_state(
        self, expert_load_view: torch.Tensor, logical_to_physical_map: torch.Tensor, logical_replica_count: torch.Tensor
    ) -> None:
        """The balancer has its own maps and counts."""

    @override
    def update_physical_experts_metadata(self, num_physical_experts: int, num_local_physical_experts: int) -> None:
        raise NotImplementedError("the balancer refuses elastic expert parallelism at start")
