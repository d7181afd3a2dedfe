"""The long view of the load, from which a layout is chosen."""

import math
from dataclasses import dataclass

import numpy as np

from ultraep_vllm.report import Counts, Floats

_KEPT = 0.9973  # of the history at each step, so that it halves in 256


@dataclass(frozen=True)
class Traffic:
    load: Floats  # [layers, experts]: the pairs of a typical batch. A layer that has had no load is all zero.
    batches: float  # how many such batches the history amounts to


class History:
    """Every pair counts alike, whether of a prefill or of decoding. Older steps fade."""

    def __init__(self, layers: int, experts: int) -> None:
        self._load, self._pairs, self._squares = np.zeros((layers, experts)), 0.0, 0.0

    def add(self, load: Counts, steps: int = 1) -> None:
        """`load` [layers, experts] is the sum over so many steps."""
        # Products round alike on every host; powers may not.
        kept, pairs = math.prod([_KEPT] * steps), float(load.sum(1).max())
        self._load = self._load * kept + load
        self._pairs, self._squares = self._pairs * kept + pairs, self._squares * kept + pairs**2 / steps

    @property
    def traffic(self) -> Traffic:
        typical = self._squares / (self._pairs or 1)  # the size of the batch that the average pair is in
        total = self._load.sum(1, keepdims=True)
        return Traffic(self._load * typical / np.where(total > 0, total, 1), self._pairs / (typical or 1))
