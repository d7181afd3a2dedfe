"""The file in which a server keeps its load history for its next start. docs/placement.md gives the format."""

import codecs
from pathlib import Path
from typing import Annotated, Self

import msgspec
import numpy as np

from ultraep_vllm.common.files import write_atomically
from ultraep_vllm.core.history import NUM_KEPT_BATCHES, LoadSummary

FORMAT = "ultraep-history"
VERSION = 1
_MAX_BYTES = 16 << 20
_KEPT_DTYPE = np.dtype("<u4")
_Amount = Annotated[float, msgspec.Meta(ge=0, le=2**40)]


class _Header(msgspec.Struct):
    format: str
    version: int


class SavedHistory(_Header):
    """It says nothing of ranks, so it serves any number of them."""

    model: str
    role: str
    layers: list[int]  # Each MoE layer's number in the model.
    read_cost: _Amount  # As in `Costs`. A layout needs it before the new server has measured its own.
    batches: _Amount
    load: list[list[_Amount]]  # [layers, experts]: a typical batch's token-expert pairs.
    # [batches, layers, experts]. A list this long would hold the GIL while it is built, and delay a step.
    kept_batches: bytes = b""

    @classmethod
    def of(cls, summary: LoadSummary, model: str, role: str, layers: list[int], read_cost: float) -> Self:
        load = summary.load.round(4).tolist()
        kept_batches = np.array(summary.kept_batches, _KEPT_DTYPE).tobytes()
        return cls(FORMAT, VERSION, model, role, layers, float(read_cost), summary.batches, load, kept_batches)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Raises OSError, or ValueError if the file is damaged or of another kind."""
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it is not a plain file of at most {_MAX_BYTES >> 20} MiB")
        content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        try:
            header = msgspec.json.decode(content, type=_Header)
            if (header.format, header.version) != (FORMAT, VERSION):
                raise ValueError(f"it is not version {VERSION} of {FORMAT}")
            return msgspec.json.decode(content, type=cls)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"it is damaged ({error})") from None

    def check_fits(self, model: str, role: str, layers: list[int], num_experts: int) -> None:
        if (self.model, self.role) != (model, role):
            raise ValueError("it is for another model or role")
        if self.layers != layers or [len(layer) for layer in self.load] != [num_experts] * len(layers):
            raise ValueError(f"it does not have this model's {len(layers)} MoE layers of {num_experts} experts")
        batch_bytes = len(layers) * num_experts * _KEPT_DTYPE.itemsize
        if len(self.kept_batches) not in range(0, (NUM_KEPT_BATCHES + 1) * batch_bytes, batch_bytes):
            raise ValueError(f"its kept_batches are not up to {NUM_KEPT_BATCHES} whole batches")
        if not self.batches or not self.summary.load.any():
            raise ValueError("it holds no load")

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, msgspec.json.encode(self))

    @property
    def summary(self) -> LoadSummary:
        load = np.array(self.load)
        kept_batches = np.frombuffer(self.kept_batches, _KEPT_DTYPE).reshape(-1, *load.shape).astype(np.int64)
        return LoadSummary(load, self.batches, tuple(kept_batches))
