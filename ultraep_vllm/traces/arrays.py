"""Reads arrays whose file does not name their axes: `.npy`, `.npz`, bare JSON lists, and CSV without a header.

Such an array may hold counts, each token's expert ids, or a placement. The tests here tell those apart.
"""

import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from ultraep_vllm.traces.source import RawTrace, Recording, ShapeHints, TraceError, check_size

# These are the values of `--axes`.
COUNT_AXES = "steps,layers,experts"
ONE_STEP_AXES = "layers,experts"
ONE_LAYER_AXES = "steps,experts"
ID_AXES = "tokens,layers,top_k"
AXES_CHOICES = (COUNT_AXES, ONE_STEP_AXES, ONE_LAYER_AXES, ID_AXES)

COUNT_NAMES = ("logical_count", "load", "loads", "counts")  # An array under one of these names holds counts.

IDS_REFUSAL = (
    "it looks like each token's expert ids, and not like counts: write a row for each pick, under the header "
    f"step,layer,slot,expert, or save an array [{ID_AXES}]"
)

_MAX_TOP_K = 32  # A longer last axis is taken to be the experts.
_MAX_EXPERTS_PER_PICK = 64  # A real model of over 256 experts has at most this many for each that a token picks.
NUM_SAMPLED = 1024  # The test for expert ids looks at this much of the first axis.
MIN_ROWS_TO_JUDGE = 12  # Fewer rows of counts could look like expert ids by chance.
_MAX_PLACEMENT_SIZE = 2**24  # A larger array is no placement, and would be slow to test.
_MIN_PLACEMENT_EXPERTS = 4  # With fewer experts, small counts could look like a placement by chance.
_MAX_PHYSICAL_PER_LOGICAL = 1.6  # A real placement has fewer physical experts than this for each logical one.


def read_npy(path: Path, hints: ShapeHints) -> RawTrace:
    def map_file() -> NDArray[Any]:
        mapped: NDArray[Any] = np.load(path, mmap_mode="r", allow_pickle=False)
        return mapped

    def read_steps(steps: slice) -> NDArray[Any]:
        # The file is mapped again for each chunk, so that the pages already read do not stay in memory.
        return np.array(map_file()[steps])

    array = map_file()
    if _infer_axes(array, hints) != COUNT_AXES:
        return from_array(array, hints)
    return RawTrace(array.shape, read_steps)


def read_npz(path: Path, hints: ShapeHints) -> RawTrace:
    with open_npz(path) as arrays:
        count_names = [name for name in arrays if name.lower() in COUNT_NAMES]
        names = count_names or list(arrays)
        if len(names) != 1:
            raise TraceError(f"it holds the arrays {names}: save the counts alone, or under the name 'load'")
        return from_array(arrays[names[0]], hints, is_named_counts=bool(count_names))


def open_npz(path: Path) -> "NpzFile[Any]":
    """Open an archive, unless one of its arrays would unpack to more than the size limit."""
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                if np.lib.format.read_magic(member) == (1, 0):
                    shape, _, dtype = np.lib.format.read_array_header_1_0(member)
                else:
                    shape, _, dtype = np.lib.format.read_array_header_2_0(member)
            # The limit assumes items of 8 bytes, so a larger item counts as several.
            counts_per_item = math.ceil(dtype.itemsize / 8)
            check_size(math.prod(shape) * counts_per_item)
    arrays: NpzFile[Any] = np.load(path, allow_pickle=False)
    return arrays


def from_array(
    array: NDArray[Any], hints: ShapeHints, axes_if_2d: str | None = None, *, is_named_counts: bool = False
) -> RawTrace:
    """Read an array of one to three axes.

    axes_if_2d: what two axes mean in this kind of file, if that is known.
    is_named_counts: whether the file calls the array counts, so that it cannot be ids or a placement.
    """
    check_size(array.size)
    axes = _infer_axes(array, hints, axes_if_2d, is_named_counts=is_named_counts)
    if axes == ID_AXES:
        return from_expert_ids([array], hints)
    missing_axes = [index for index, name in enumerate(COUNT_AXES.split(",")) if name not in axes]
    return RawTrace.from_counts(np.expand_dims(array, missing_axes))


def from_expert_ids(requests: Sequence[NDArray[Any]], hints: ShapeHints) -> RawTrace:
    """Count expert ids. Each request's ids [tokens, layers, top_k] become one step. An id of -1 means no expert."""
    for ids in requests:
        if ids.ndim != 3 or not _has_only_integers(ids) or ids.shape[1:] != requests[0].shape[1:]:
            raise TraceError("its expert ids are not whole numbers of one shape [tokens, layers, top_k]")
    if any(_repeats_an_expert(ids) for ids in requests):
        raise TraceError("a token would pick one expert twice, so these are not ids [tokens, layers, top_k]")
    _, num_layers, top_k = requests[0].shape

    # vLLM fills a dense layer with zeros, and so also a token that is padding.
    is_moe_layer = np.any([ids.any((0, 2)) for ids in requests], 0)
    has_zero_experts = any(((ids == 0).sum(2) > 1)[ids.any(2)].any() for ids in requests)
    masks = []
    seen_ids: set[int] = set()
    for ids in requests:
        is_real = (ids >= 0) & is_moe_layer[:, None]
        if top_k != 1:
            is_real &= ids.any((1, 2) if has_zero_experts else 2, keepdims=True)
        masks.append(is_real)
        seen_ids.update(int(expert) for expert in np.unique(ids[is_real]))

    first_id, num_experts, notes = hints.expert_range(seen_ids, lists_idle_experts=False)
    if has_zero_experts:
        notes += ("Tokens repeat id 0, which vLLM gives to zero experts. Its kernel runs them, so they count as load.",)
    check_size(len(requests) * num_layers * num_experts)
    counts = np.zeros((len(requests), num_layers, num_experts), np.int64)
    for step, layer in np.ndindex(len(requests), num_layers):
        layer_ids = requests[step][:, layer][masks[step][:, layer]]
        counts[step, layer] = np.bincount(layer_ids.astype(np.int64) - first_id, minlength=num_experts)
    return RawTrace.from_counts(counts, recording=Recording(top_k=top_k), notes=notes, is_from_expert_ids=True)


def _infer_axes(
    array: NDArray[Any], hints: ShapeHints, axes_if_2d: str | None = None, *, is_named_counts: bool = False
) -> str:
    """The names of the array's axes, joined by commas. An ambiguous array is refused."""
    shape = list(array.shape)
    if array.dtype.kind not in "iuf":
        raise TraceError(f"it holds values of type {array.dtype}, not numbers")
    if not 1 <= array.ndim <= 3:
        raise TraceError(f"its shape {shape} is not [steps, layers, experts]")
    if not is_named_counts and _is_placement(array):
        raise TraceError("it says where the experts stand, and has no loads: give the counts of tokens")
    if hints.axes is not None and len(hints.axes.split(",")) != array.ndim:
        raise TraceError(f"its shape {shape} does not have the axes {hints.axes}")
    # With both options given, an array of ids has too few columns, and is refused for that.
    is_settled = is_named_counts or hints.axes == ID_AXES or bool(hints.axes and hints.num_experts and array.ndim == 3)
    if not is_settled and array.ndim == 3 and could_be_ids(array, hints):
        raise TraceError(f"its shape {shape} can be counts or vLLM's expert ids: give --axes {ID_AXES} for ids")
    if not is_settled and array.ndim == 2 and len(array) >= MIN_ROWS_TO_JUDGE and could_be_ids(array, hints):
        raise TraceError(f"its shape {shape} looks like one layer's expert ids: save them as [{ID_AXES}]")
    if hints.axes is None and axes_if_2d is None and array.ndim == 2 and len(array) > 1:
        raise TraceError(
            f"the rows of its shape {shape} can be layers or steps: "
            f"give --axes {ONE_STEP_AXES} or --axes {ONE_LAYER_AXES}"
        )
    return hints.axes or ("experts", axes_if_2d or ONE_STEP_AXES, COUNT_AXES)[array.ndim - 1]


def could_be_ids(array: NDArray[Any], hints: ShapeHints, *, has_row_per_token: bool = False) -> bool:
    """Whether each row along the last axis could be the experts that one token picked in one layer."""
    top_k = array.shape[-1]
    if not 1 <= top_k <= _MAX_TOP_K or top_k == hints.num_experts or array.size == 0:
        return False
    rows = np.array(array[:NUM_SAMPLED]).reshape(-1, top_k)
    id_limit = hints.num_experts or max(256, _MAX_EXPERTS_PER_PICK * top_k)
    if not _has_only_integers(rows) or rows.min() < -1 or rows.max() > id_limit or _repeats_an_expert(rows):
        return False
    if has_row_per_token:
        return True
    if not rows.any(0).all():
        return False  # A column of zeros is an idle expert's.
    # Counts add up to tokens times top-k. So a step's layers have one total, and all totals have a common divisor.
    totals = rows.sum(1, dtype=np.int64)
    totals = totals[totals > 0]
    has_enough_rows = len(totals) >= MIN_ROWS_TO_JUDGE
    if 2 * (np.diff(totals) == 0).sum() >= max(len(totals), 1) or (has_enough_rows and np.gcd.reduce(totals) > 1):
        return False
    # vLLM writes ids in these two dtypes. And counts would have had as many columns as the user's number of experts.
    if rows.dtype in (np.uint8, np.uint16) or hints.num_experts:
        return True
    # Otherwise it takes enough rows to judge, and ids would spread down to near 0.
    return bool(has_enough_rows and 4 * rows.min() < rows.max())


def _repeats_an_expert(ids: NDArray[Any]) -> bool:
    """Whether any row holds an id twice. -1 means no expert, and 0 also stands for padding or a zero expert."""
    rows = np.sort(ids)
    return bool(((rows[..., 1:] == rows[..., :-1]) & (rows[..., 1:] > 0)).any())


def _has_only_integers(array: NDArray[Any]) -> bool:
    if array.dtype.kind == "f":
        return bool((np.trunc(array) == array).all())
    return array.dtype.kind in "iu"


def _is_placement(array: NDArray[Any]) -> bool:
    """Whether the array says which rank holds each expert, as a mask or as a physical-to-logical map."""
    if array.ndim < 2 or len(array) < 2 or not 0 < array.size <= _MAX_PLACEMENT_SIZE:
        return False
    if array.ndim == 3:
        # A mask [ranks, layers, experts] puts each expert on exactly one rank.
        return bool(array.max() == 1 and np.isin(array, (0, 1)).all() and (array.sum(0) == 1).all())
    # A map [layers, physical experts] names every logical expert in every layer.
    num_logical = array.max() + 1
    num_physical = array.shape[1]
    if not _MIN_PLACEMENT_EXPERTS <= num_logical <= num_physical < _MAX_PHYSICAL_PER_LOGICAL * num_logical:
        return False
    return all(np.array_equal(np.unique(layer), np.arange(num_logical)) for layer in array)
