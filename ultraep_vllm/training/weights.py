"""One layer's experts, and which of them a rank owns."""

from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class ExpertWeights:
    """This rank's experts of one layer, along the first axis. An expert is `down(activation(up(x)))`."""

    up: torch.Tensor  # [experts, inner, hidden]; gate and up together, for a gated expert
    down: torch.Tensor  # [experts, hidden, width of the activation's result]
    activation: Callable[[torch.Tensor], torch.Tensor]
    up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    transposed: bool = False  # the matrices are [experts, inputs, outputs]

    @property
    def parameters(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}


def own_experts(experts: int, rank: int, ranks: int) -> slice:
    """The experts that are at home on a rank. They are split as `torch.chunk` and DTensor split."""
    share = -(-experts // ranks)
    if share * (ranks - 1) >= experts:
        raise ValueError(f"{experts} experts in shares of {share} leave one of {ranks} ranks none: use fewer ranks")
    return slice(rank * share, min((rank + 1) * share, experts))
