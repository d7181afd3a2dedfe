"""Reads JSON: SGLang's dumps, lists of counts, lists of records, and completion replies with `routed_experts`."""

import base64
import io
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ultraep_vllm.common.arrays import FloatArray
from ultraep_vllm.traces.arrays import COUNT_NAMES, IDS_REFUSAL, ONE_STEP_AXES, from_array, from_expert_ids
from ultraep_vllm.traces.source import RawTrace, ShapeHints, TraceError
from ultraep_vllm.traces.tables import Line, TableReader, column_role, is_header

BASE64_NPY_PREFIX = "k05VTVBZ"  # Every .npy file starts with this, once it is encoded in base64.


def read_json(text: str, hints: ShapeHints) -> RawTrace:
    """Read one JSON document, or several in a row, as in JSON Lines."""
    documents = list(_parse_documents(text))
    warnings: set[str] = set()
    requests = [ids for document in documents for ids in _find_routed_experts(document, hints, warnings)]
    if requests:
        return replace(from_expert_ids(requests, hints), warnings=tuple(sorted(warnings)))

    # A single list of objects means the same as one object on each line.
    is_one_list_of_objects = len(documents) == 1 and isinstance(documents[0], list) and _are_objects(documents[0])
    items = documents[0] if is_one_list_of_objects else documents
    is_sequence = is_one_list_of_objects or len(items) > 1
    are_objects = _are_objects(items)
    if are_objects and is_sequence and _has_location(items[0]):
        return _read_records(items, hints)
    if are_objects and len({item.get("rank") for item in items}) > 1:
        raise TraceError("its objects are of several ranks, and name no step: give each a 'step'")

    counts = [_find_counts(item) for item in items]
    array = _to_array(counts if is_sequence else counts[0])
    # One object holds one step. Several objects with one list of counts each could be layers or steps.
    axes_if_2d = ONE_STEP_AXES if are_objects and len(items) == 1 else None
    return from_array(array, hints, axes_if_2d, is_named_counts=are_objects)


def read_base64(encoded_requests: list[str], hints: ShapeHints) -> RawTrace:
    """Read the `routed_experts` values of vLLM's replies, saved without the JSON around them."""
    return from_expert_ids([_decode_npy(encoded) for encoded in encoded_requests], hints)


def _parse_documents(text: str) -> Iterator[Any]:
    decoder = json.JSONDecoder(object_pairs_hook=_dict_without_duplicates)
    offset = 0
    while offset < len(text):
        if text[offset].isspace():
            offset += 1
        else:
            document, offset = decoder.raw_decode(text, offset)
            yield document


def _dict_without_duplicates(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """By default, the JSON decoder would silently keep only the last of two fields with one name."""
    document = dict(fields)
    if len(document) < len(fields):
        raise TraceError(f"an object has one of the fields {list(document)[:8]} twice: keep one")
    return document


def _find_routed_experts(document: Any, hints: ShapeHints, warnings: set[str]) -> Iterator[NDArray[Any]]:
    """Search a document at any depth, and yield each request's expert ids [tokens, layers, top_k]."""
    if isinstance(document, str) and document.startswith(BASE64_NPY_PREFIX):
        yield _decode_npy(document)
    elif isinstance(document, dict):
        requests = []
        for name, value in document.items():
            has_ids = name == "routed_experts" and bool(value)
            if has_ids and isinstance(value, list) and isinstance(value[0], list):
                requests.append(_to_array(value))
            elif has_ids and isinstance(value, str) and not value.startswith(BASE64_NPY_PREFIX):
                requests.append(_decode_sglang_ids(value, document.get("routed_experts_dtype", "int32"), hints))
            else:
                requests += _find_routed_experts(value, hints, warnings)
        yield from _without_cached_tokens(requests, document, warnings) if requests else ()
    elif isinstance(document, list) and document and isinstance(document[0], dict | str):
        for item in document:
            yield from _find_routed_experts(item, hints, warnings)


def _without_cached_tokens(
    requests: list[NDArray[Any]], reply: dict[str, Any], warnings: set[str]
) -> list[NDArray[Any]]:
    """A reply also has the ids of the tokens that the prefix cache served, though no expert ran for them."""
    usage = reply.get("usage") or reply  # SGLang keeps its counts of tokens beside the ids.
    num_cached = (usage.get("prompt_tokens_details") or usage).get("cached_tokens") or usage.get("num_cached_tokens")
    if not num_cached:
        return requests
    if len(requests) > 1:
        warnings.add("A reply has several choices, so its `cached_tokens` were counted, though no expert ran for them.")
        return requests
    warnings.add("Left out the replies' `cached_tokens`, for which no expert ran.")
    # A request can ask for its ids without the prompt's start. The last generated token never has any.
    num_absent = max(usage.get("prompt_tokens", 0) + usage.get("completion_tokens", 0) - 1 - len(requests[0]), 0)
    return [requests[0][int(max(num_cached - num_absent, 0)) :]]


def _decode_npy(encoded: str) -> NDArray[Any]:
    array: NDArray[Any] = np.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False)
    return array


def _decode_sglang_ids(encoded: str, dtype: str, hints: ShapeHints) -> NDArray[Any]:
    """SGLang sends the ids as raw bytes with no shape, and includes the dense layers."""
    model = hints.model
    if model is None:
        raise TraceError("SGLang's replies do not say their layers and top-k: give --model")
    ids = np.frombuffer(base64.b64decode(encoded), dtype)
    num_layers = model.num_moe_layers + len(model.dense_layers)
    if len(ids) % (num_layers * model.top_k):
        raise TraceError(f"a reply's {len(ids):,} ids are not {num_layers} layers of top-{model.top_k}: check --model")
    return ids.reshape(-1, num_layers, model.top_k)


def _read_records(records: list[dict[str, Any]], hints: ShapeHints) -> RawTrace:
    """Read objects as the rows of a table.

    A list of counts becomes one column for each expert, and a list of such lists becomes one row for each layer.
    """
    numbered_rows: list[tuple[int, dict[str, Any]]] = []
    for number, record in enumerate(records, 1):
        scalar_fields = {name: value for name, value in record.items() if not isinstance(value, list)}
        if len(scalar_fields) == len(record):
            numbered_rows.append((number, scalar_fields))
            continue
        counts = _to_array(_find_counts(record))
        for layer, layer_counts in enumerate(np.atleast_2d(counts).tolist()):
            row = dict(scalar_fields)
            if counts.ndim > 1:
                row["layer"] = layer
            for expert, count in enumerate(layer_counts):
                row[f"e{expert}"] = count
            numbered_rows.append((number, row))

    header = list(dict.fromkeys(name for _, row in numbered_rows for name in row))
    if not is_header(header):
        raise TraceError(f"its records have the fields {header}: give them step, layer, expert and count")
    lines = [Line(number, [str(row.get(name, "")) for name in header]) for number, row in numbered_rows]
    return TableReader(header).read(lines, hints)


def _find_counts(document: Any) -> Any:
    """The field of an object that holds its counts. Any other document is taken to be the counts themselves."""
    if not isinstance(document, dict):
        return document
    names = [name for name in document if name.strip().lower() in COUNT_NAMES]
    if len(names) > 1:
        raise TraceError(f"the fields {names} could each be its counts: keep one")
    if not names and any(column_role(name) == "expert" for name in document):
        raise TraceError(IDS_REFUSAL)
    if not names:
        raise TraceError("expected SGLang's 'logical_count', or replies with 'routed_experts'")
    return document[names[0]]


def _to_array(nested_lists: Any) -> FloatArray:
    try:
        return np.array(nested_lists, np.float64)
    except (TypeError, ValueError):
        raise TraceError("its counts are not numbers in lists of equal length") from None


def _are_objects(values: list[Any]) -> bool:
    return bool(values) and all(isinstance(value, dict) for value in values)


def _has_location(record: dict[str, Any]) -> bool:
    """Whether an object says which step, layer or expert it describes."""
    return any(
        column_role(name) in ("step", "layer", "expert") and np.isscalar(value) for name, value in record.items()
    )
