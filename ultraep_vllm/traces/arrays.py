"""Arrays whose file does not name their axes: `.npy`, `.npz`, bare JSON lists and CSV without a header."""

import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ultraep_vllm.traces.source import MAX_EXPERTS, Hints, Recording, Source, TraceError, check_size

COUNTS, IDS = "steps,layers,experts", "tokens,layers,top_k"
AXES = (COUNTS, "layers,experts", "steps,experts", IDS)
COUNT_NAMES = ("logical_count", "load", "loads", "counts")
_MOST_TOP_K, _SAMPLE, _TELLING_ROWS = 32, 1024, 12


def read_npy(path: Path, hints: Hints) -> Source:
    def mapped() -> NDArray[Any]:
        return np.load(path, mmap_mode="r", allow_pickle=False)  # type: ignore[no-any-return]

    if axes_of(mapped(), hints) != COUNTS:
        return from_array(mapped(), hints)
    # Mapped anew for each piece, so that the pages already read do not stay in memory.
    return Source(mapped().shape, lambda steps: np.array(mapped()[steps]), warnings=_doubts(mapped(), hints))


def read_npz(path: Path, hints: Hints) -> Source:
    with open_npz(path) as arrays:
        names = [name for name in arrays if name.lower() in COUNT_NAMES] or list(arrays)
        if len(names) != 1:
            raise TraceError(f"it holds the arrays {names}: save the counts alone, or under the name 'load'")
        return from_array(arrays[names[0]], hints, is_named=names[0].lower() in COUNT_NAMES)


def open_npz(path: Path) -> Any:
    """Refuses an archive that would unpack past the limit."""
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                is_first = np.lib.format.read_magic(member) == (1, 0)
                read: Any = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
                shape, _, dtype = read(member)
                check_size(math.prod(shape) * -(-dtype.itemsize // 8))  # a larger item counts as several
    return np.load(path, allow_pickle=False)


def from_array(array: NDArray[Any], hints: Hints, if_flat: str | None = None, *, is_named: bool = False) -> Source:
    """`if_flat` is what two axes mean in this kind of file, where that is known. `is_named`: it calls them counts."""
    check_size(array.size)
    axes = axes_of(array, hints, if_flat, is_named=is_named)
    if axes == IDS:
        return from_ids([array], hints)
    counts = np.expand_dims(array, [n for n, axis in enumerate(COUNTS.split(",")) if axis not in axes])
    return Source.of(counts, warnings=() if is_named else _doubts(counts, hints))


def axes_of(array: NDArray[Any], hints: Hints, if_flat: str | None = None, *, is_named: bool = False) -> str:
    shape = list(array.shape)
    if array.dtype.kind not in "iuf":
        raise TraceError(f"it holds values of type {array.dtype}, not numbers")
    if not 1 <= array.ndim <= 3:
        raise TraceError(f"its shape {shape} is not [steps, layers, experts]")
    if not is_named and _is_placement(array):
        raise TraceError("it says where the experts stand, and has no loads: give the counts of tokens")
    if hints.axes is not None:
        if hints.axes.count(",") + 1 != array.ndim:
            raise TraceError(f"its shape {shape} does not have the axes {hints.axes}")
        return hints.axes
    if not is_named and array.ndim == 3 and _could_be_ids(array, hints):
        as_counts = "" if hints.experts else f", or --axes {COUNTS} for counts of {shape[2]} experts"
        raise TraceError(f"its shape {shape} can be counts or vLLM's expert ids: give --axes {IDS} for ids{as_counts}")
    if not is_named and array.ndim == 2 and len(array) >= _TELLING_ROWS and _could_be_ids(array[:, None], hints):
        raise TraceError(f"its shape {shape} looks like one layer's expert ids: save them as [{IDS}]")
    if array.ndim == 2 and if_flat is None and len(array) > 1:
        raise TraceError(
            f"the rows of its shape {shape} can be layers or steps: give --axes {AXES[1]} or --axes {AXES[2]}"
        )
    return ("experts", if_flat or AXES[1], COUNTS)[array.ndim - 1]


def from_ids(requests: Sequence[NDArray[Any]], hints: Hints) -> Source:
    """Each request's ids [tokens, layers, top_k] are one step."""
    if any(ids.ndim != 3 or not _is_whole(ids) or ids.shape[1:] != requests[0].shape[1:] for ids in requests):
        raise TraceError("its expert ids are not whole numbers of one shape [tokens, layers, top_k]")
    _, layers, top_k = requests[0].shape
    # vLLM fills a dense layer with zeros. No token picks an expert twice, so a row of several zeros is filler.
    is_routed = np.any([ids.any((0, 2)) for ids in requests], 0)[:, None]
    is_pick = [(ids >= 0) & is_routed & (ids.any(2, keepdims=True) | (top_k == 1)) for ids in requests]
    if any(_has_repeats(ids) for ids in requests):
        raise TraceError("a token would pick one expert twice, so these are not ids [tokens, layers, top_k]")
    seen = {int(each) for ids, mask in zip(requests, is_pick, strict=True) for each in np.unique(ids[mask])}
    first, experts, notes = hints.ids(seen, lists_idle=False)
    check_size(len(requests) * layers * experts)
    counts = np.zeros((len(requests), layers, experts), np.int64)
    for step, layer in np.ndindex(len(requests), layers):
        picks = requests[step][:, layer][is_pick[step][:, layer]]
        counts[step, layer] = np.bincount(picks.astype(np.int64) - first, minlength=experts)
    return Source.of(counts, recording=Recording(top_k=top_k), notes=notes, is_of_ids=True)


def _doubts(counts: NDArray[Any], hints: Hints) -> tuple[str, ...]:
    is_doubtful = math.prod(counts.shape[:2]) >= _TELLING_ROWS and _could_be_ids(counts, hints)
    return (
        "No row has a number twice and their sums differ, as in expert ids, but they were read as counts.",
    ) * is_doubtful


def _could_be_ids(array: NDArray[Any], hints: Hints) -> bool:
    """In counts, every layer of a step has the same sum. In ids, no row holds a number twice."""
    if not 1 <= array.shape[2] <= _MOST_TOP_K or array.shape[2] == hints.experts or not array.size:
        return False
    rows = np.array(array[:_SAMPLE])
    if not _is_whole(rows) or not -1 <= rows.min() <= rows.max() < MAX_EXPERTS or _has_repeats(rows):
        return False
    sums = rows.sum(2).reshape(-1, rows.shape[1] if rows.shape[1] > 1 else len(rows))
    if ((sums == sums.max(1, keepdims=True)) | (sums == 0)).all() and (sums > 0).sum(1).max() > 1:
        return False
    # vLLM writes ids in these two types. In others, a few rows or numbers far from 0 are no sign of ids.
    is_telling = sums.size >= _TELLING_ROWS and 4 * rows.min() < rows.max()
    return bool(rows.dtype in (np.uint8, np.uint16) or hints.experts or is_telling)


def _has_repeats(ids: NDArray[Any]) -> bool:
    """-1 is no expert, and a row of zeros is filler."""
    rows = np.sort(ids)
    return bool(((rows[..., 1:] == rows[..., :-1]) & (rows[..., 1:] >= 0) & (rows[..., -1:] > 0)).any())


def _is_whole(array: NDArray[Any]) -> bool:
    return array.dtype.kind in "iu" or (array.dtype.kind == "f" and bool((np.trunc(array) == array).all()))


def _is_placement(array: NDArray[Any]) -> bool:
    """A mask [ranks, layers, experts] with one rank for each expert, or each layer's experts in the order of rows."""
    if array.ndim < 2 or len(array) < 2 or not 0 < array.size <= 2**24:
        return False
    if array.ndim == 3:
        return bool(array.max() == 1 and np.isin(array, (0, 1)).all() and (array.sum(0) == 1).all())
    experts = array.max() + 1
    is_map = 4 <= experts <= array.shape[1] < 1.6 * experts
    return bool(is_map and all(np.array_equal(np.unique(row), np.arange(experts)) for row in array))
