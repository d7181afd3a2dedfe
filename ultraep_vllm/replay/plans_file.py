"""The file of `--plans`, with the balancer's choices for every step and layer. docs/replay.md gives the format."""

import io
from pathlib import Path

import numpy as np

from ultraep_vllm.common.files import write_atomically
from ultraep_vllm.common.report import BatchRecords

MAX_BYTES = 1 << 30  # The arrays stay in memory until the replay ends.


class PlansFile:
    """Collects the batches' records in order, and then writes them."""

    def __init__(self, num_steps: int, num_layers: int, num_ranks: int, num_static: int, num_slots: int) -> None:
        num_local_experts = num_static + num_slots
        step_bytes = np.dtype(np.int32).itemsize * num_layers * num_ranks * (2 * num_local_experts + num_slots)
        if num_steps * step_bytes > MAX_BYTES:
            raise ValueError(
                f"the plans of {num_steps:,} steps are past the limit of {MAX_BYTES >> 20:,} MiB: "
                f"keep at most {MAX_BYTES // step_bytes:,} steps, or leave out --plans"
            )
        by_rank = (num_steps, num_layers, num_ranks)
        self._expert = np.empty((*by_rank, num_local_experts), np.int32)
        self._pairs = np.empty((*by_rank, num_local_experts), np.int32)
        self._prefetched = np.empty((*by_rank, num_slots), np.int32)
        self._is_planned = np.empty((num_steps, num_layers), bool)
        self._num_added = 0

    def add(self, batches: BatchRecords) -> None:
        steps = slice(self._num_added, self._num_added + len(batches))
        self._expert[steps] = batches.expert
        self._pairs[steps] = batches.pairs
        self._prefetched[steps] = batches.prefetched
        self._is_planned[steps] = batches.is_planned
        self._num_added += len(batches)

    def save(self, path: Path) -> None:
        archive = io.BytesIO()
        np.savez_compressed(
            archive, expert=self._expert, pairs=self._pairs, prefetched=self._prefetched, planned=self._is_planned
        )
        write_atomically(path, archive.getvalue())
