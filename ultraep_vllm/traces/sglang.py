"""The `.pt` files of SGLang's expert distribution recorder."""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ultraep_vllm.traces.arrays import from_array
from ultraep_vllm.traces.source import MAX_EXPERTS, Hints, Row, Source, TraceError, check_counts, check_size

_BARE = "is a bare tensor"


def read_sglang(paths: Sequence[Path], hints: Hints) -> Source:
    """Dumps of totals follow one another. Dumps of single passes, one for each rank, add up."""
    dumps = [_load(path) for path in paths]
    if all("logical_count" in dump for dump in dumps):
        tensors = [dump["logical_count"] for dump in dumps]
        check_size(sum(tensor.numel() for tensor in tensors))
        tensors = list({(each.shape, _numpy(each).tobytes()): each for each in tensors}.values())
        notes = (f"Counted {len(tensors)} of {len(dumps)} dumps: the others repeat them.",) * (
            len(tensors) < len(dumps)
        )
        joined = tensors[0] if len(tensors) == 1 else torch.cat([t if t.ndim == 3 else t[None] for t in tensors])
        source = from_array(_numpy(joined), hints, if_flat="layers,experts", is_named=all(map(_is_named, dumps)))
        return replace(source, notes=source.notes + notes)
    if all("records" in dump and "last_physical_to_logical_map" in dump for dump in dumps):
        alone = ("Read one rank's dump; give the folder for all ranks'.",) if len(dumps) == 1 else ()
        return Source.of_ranks(map(_passes, dumps), notes=alone)
    raise TraceError("expected SGLang's 'logical_count', or its 'records', and one kind only in a folder")


def _load(path: Path) -> dict[str, Any]:
    try:
        # This reader rebuilds tensors and plain containers, and calls nothing that the file names.
        dump = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise TraceError("it holds Python objects, and loading them could run code: save only tensors") from None
    return dump if isinstance(dump, dict) else {"logical_count": dump, _BARE: True}


def _is_named(dump: dict[str, Any]) -> bool:
    return _BARE not in dump


def _passes(dump: dict[str, Any]) -> Iterator[Row]:
    logical = _numpy(dump["last_physical_to_logical_map"])
    if not 0 <= logical.min() <= logical.max() < MAX_EXPERTS:
        raise TraceError(f"its physical-to-logical map names experts outside 0 to {MAX_EXPERTS - 1}")
    for number, record in enumerate(dump["records"]):
        physical = _numpy(record["global_physical_count"])
        check_counts(physical, f"record {number}")
        for layer, (experts, counts) in enumerate(zip(logical, physical, strict=True)):
            yield record.get("forward_pass_id", number), layer, np.bincount(experts, counts, logical.max() + 1)


def _numpy(tensor: torch.Tensor) -> NDArray[Any]:
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True)
