"""Let the kernel choose a small batch's copies only while all ranks' routers give the same ids.

Tensor-parallel ranks each run the router, and rounding may decide a near tie differently. No collective may be added
to a layer, so the ranks compare checksums afterwards. See docs/development/decoding.md.
"""

import logging
from collections.abc import Sequence

import torch

from ultraep_vllm.balancer.ledger import CountedBatch

logger = logging.getLogger("vllm.ultraep")

MIN_AGREED_STEPS = 32


class IdAgreement:
    """All ranks see the same checksums in the same step, so they all set `is_allowed` alike."""

    def __init__(self, is_allowed: torch.Tensor, *, logs: bool) -> None:
        """is_allowed: the kernel's flag, an int32 scalar on the device."""
        self._is_allowed = is_allowed.zero_()
        self._logs = logs
        self._num_agreed_steps = 0
        self._has_differed = False

    def compare(self, recorded: Sequence[CountedBatch]) -> None:
        for batches in recorded:
            if self._has_differed or not any(batches.checksums):
                continue
            if len(set(batches.checksums)) > 1:
                self._stop()
            elif self._num_agreed_steps < MIN_AGREED_STEPS:
                self._num_agreed_steps += batches.num_steps
                self._is_allowed.fill_(self._num_agreed_steps >= MIN_AGREED_STEPS)

    def _stop(self) -> None:
        self._has_differed = True
        self._is_allowed.zero_()
        if self._logs:
            logger.warning(
                "UltraEP: the ranks' routers chose different experts for the same tokens. Until a restart, small "
                "batches use the lookup table, which is safe from that but evens out decoding less well."
            )
