"""Waterfill: a layer's shared expert runs as further experts of the routed kernel, on the ranks that have room.

loading/shared_expert_rows.py   takes the shared expert from vLLM's runner, and cuts its weights into rows
worker/waterfill_check.py       checks the rows against vLLM's own module, and then frees that
here                            gives each token those rows on one rank, after the balancer has remapped it
"""

import torch

from ultraep_kernels.remap.waterfill import bind_waterfill, even_shares
from ultraep_kernels.support.backend import Backend
from ultraep_vllm.core.layout import RankCapacity


class Waterfill:
    """One for each layer.

    module: vLLM's shared expert, with `gate`.
    gate: gives the logit of the shared expert's weight, if the model has one.
    scale: the weight that makes up for vLLM's scaling of the routed experts' output.
    loaded: by the name of each of the layer's tensors, the module's tensor into which the checkpoint loads.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        gate: torch.nn.Module | None,
        scale: float,
        loaded: dict[str, torch.Tensor],
        num_rows: int,
    ) -> None:
        self.module = module
        self.gate = gate
        self.scale = scale
        self.num_rows = num_rows
        self._loaded = loaded

    def take_rows(self, name: str) -> torch.Tensor:
        return cut_into_rows(name, self._loaded.pop(name), self.num_rows)

    def bind(
        self, capacity: RankCapacity, rank: int, top_k: int, device: torch.device, backend: Backend | None
    ) -> None:
        self._even_shares = even_shares(capacity.num_ranks, device)
        self._choose_ranks = bind_waterfill(
            capacity.num_ranks,
            device,
            rank=rank,
            top_k=top_k,
            num_local=capacity.num_local_experts,
            num_shared=capacity.num_shared,
            backend=backend,
        )

    def add_shared_expert(
        self, x: torch.Tensor, topk_weights: torch.Tensor, physical_ids: torch.Tensor, rank_shares: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The weights and the ids for the dispatch, both [tokens, top_k + the shared expert's rows]."""
        all_weights = torch.nn.functional.pad(topk_weights, (0, self.num_rows), value=self.scale)
        if self.gate is not None:
            all_weights[:, -self.num_rows :] *= self.gate(x)[0].sigmoid()
        rank_shares = self._even_shares if rank_shares is None else rank_shares
        return all_weights, self._choose_ranks(physical_ids.contiguous(), rank_shares)


def cut_into_rows(name: str, tensor: torch.Tensor, num_rows: int) -> torch.Tensor:
    """A wide expert is the sum of narrow ones, each with a part of its intermediate size. Block scales cut alike."""
    if name.startswith("w13_"):
        # The gate's projection comes first, and then the up projection.
        return torch.unflatten(tensor, 0, (2, num_rows, -1)).transpose(0, 1).flatten(1, 2).contiguous()
    return torch.unflatten(tensor, 1, (num_rows, -1)).transpose(0, 1).contiguous()
