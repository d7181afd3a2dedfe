"""Waterfill: a layer's shared expert runs as further experts of the routed kernel, on the ranks that have room.

loading/shared_expert_rows.py   takes the shared expert from vLLM's runner, and cuts its weights into rows
worker/waterfill_check.py       checks the rows against vLLM's own module, and then frees that
here                            gives each token those rows on one rank, after the balancer has remapped it
"""

import numpy as np
import torch

from ultraep_kernels.remap.waterfill import SHARE_BITS, bind_waterfill
from ultraep_kernels.support.backend import Backend
from ultraep_vllm.balancer.balancer import Balancer
from ultraep_vllm.common.arrays import FloatArray
from ultraep_vllm.core.layout import RankCapacity, upload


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
        self._rank_speed: tuple[float, ...] = ()

    def take_rows(self, name: str) -> torch.Tensor:
        return cut_into_rows(name, self._loaded.pop(name), self.num_rows)

    def bind(
        self, capacity: RankCapacity, rank: int, top_k: int, device: torch.device, backend: Backend | None
    ) -> None:
        self._rank_shares = torch.zeros(capacity.num_ranks, dtype=torch.int32, device=device)
        self._no_corrections = torch.zeros_like(self._rank_shares)
        self._share_by(np.ones(capacity.num_ranks))
        self._choose_ranks = bind_waterfill(
            self._rank_shares,
            rank=rank,
            top_k=top_k,
            num_local=capacity.num_local_experts,
            num_shared=capacity.num_shared,
            backend=backend,
        )

    def add_shared_expert(
        self,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        physical_ids: torch.Tensor,
        balancer: Balancer | None,
        layer: int,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The weights and the ids for the dispatch, both [tokens, top_k + the shared expert's rows]."""
        if balancer and (settings := balancer.remapper.recorder.settings).rank_speed != self._rank_speed:
            self._rank_speed = settings.rank_speed
            self._share_by(settings.speeds)
        all_weights = torch.nn.functional.pad(topk_weights, (0, self.num_rows), value=self.scale)
        if self.gate is not None:
            all_weights[:, -self.num_rows :] *= self.gate(x)[0].sigmoid()
        corrections = balancer.waterfill_corrections(layer) if balancer else self._no_corrections
        return all_weights, self._choose_ranks(physical_ids.contiguous(), corrections)

    def _share_by(self, speeds: FloatArray) -> None:
        upload(np.array(speeds / speeds.sum() * 2**SHARE_BITS, np.int32), self._rank_shares)


def cut_into_rows(name: str, tensor: torch.Tensor, num_rows: int) -> torch.Tensor:
    """A wide expert is the sum of narrow ones, each with a part of its intermediate size. Block scales cut alike."""
    if name.startswith("w13_"):
        # The gate's projection comes first, and then the up projection.
        return torch.unflatten(tensor, 0, (2, num_rows, -1)).transpose(0, 1).flatten(1, 2).contiguous()
    return torch.unflatten(tensor, 1, (num_rows, -1)).transpose(0, 1).contiguous()
