"""Recent loads as a safetensors file. docs/api.md gives the format."""

from collections.abc import Sequence

import numpy as np
from safetensors.numpy import save

from ultraep_vllm.report import Batches, Report

FORMAT = "ultraep-trace"
VERSION = 1
SETTINGS = ("model", "ranks", "top_k", "slots", "copy_cost", "expert_bytes", "prefetch")


def encode_trace(report: Report, batches: Sequence[Batches], numbers: Sequence[int]) -> bytes:
    setup, home = report.setup, report.home.astype(np.int32)
    tensors = {
        "load": np.concatenate([batch.load(setup.experts) for batch in batches], dtype=np.int32),
        "batches": np.array(numbers, np.int64),
        "layers": np.array(setup.layers, np.int32),
        "home": home[0] if (home == home[0]).all() else home,
    }
    metadata = {"format": FORMAT, "version": VERSION, "domain_size": setup.ranks // setup.domains}
    metadata |= {name: getattr(setup, name) for name in SETTINGS}
    return save(tensors, {name: str(value) for name, value in metadata.items()})
