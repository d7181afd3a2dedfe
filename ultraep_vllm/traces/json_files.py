"""SGLang's JSON dumps, lists of counts or of records, and replies with their routed experts."""

import base64
import io
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ultraep_vllm.traces.arrays import COUNT_NAMES, from_array, from_ids
from ultraep_vllm.traces.source import Hints, Source, TraceError
from ultraep_vllm.traces.tables import Table, is_header, role_of

BASE64_NPY = "k05VTVBZ"  # how a .npy file starts, in base64


def read_json(text: str, hints: Hints) -> Source:
    """One document, or several in a row, as in JSON Lines."""
    documents = list(_documents(text))
    if requests := [each for document in documents for each in _routed_experts(document, hints)]:
        return from_ids(requests, hints)
    first = documents[0]
    records = first if len(documents) == 1 and isinstance(first, list) and _are_objects(first) else documents
    if _are_objects(records) and (len(records) > 1 or records is first) and _says_its_place(records[0]):
        return _from_records(records, hints)
    if _are_objects(records) and len({record.get("rank") for record in records}) > 1:
        raise TraceError("its objects are of several ranks, and name no step: give each a 'step'")
    counts = [_counts(record) for record in records]
    array = _numbers(counts[0] if len(counts) == 1 and records is documents else counts)
    is_named = _are_objects(records)
    # Several objects with a list of counts each could be layers or steps.
    return from_array(array, hints, "layers,experts" if is_named and len(counts) == 1 else None, is_named=is_named)


def read_base64(encoded: list[str], hints: Hints) -> Source:
    return from_ids([_npy(each) for each in encoded], hints)


def _npy(encoded: str) -> NDArray[Any]:
    return np.load(io.BytesIO(base64.b64decode(encoded)), allow_pickle=False)  # type: ignore[no-any-return]


def _numbers(lists: Any) -> NDArray[Any]:
    try:
        return np.array(lists, np.float64)
    except (TypeError, ValueError):
        raise TraceError("its counts are not numbers in lists of equal length") from None


def _are_objects(values: list[Any]) -> bool:
    return bool(values) and all(isinstance(each, dict) for each in values)


def _says_its_place(record: dict[str, Any]) -> bool:
    return any(role_of(name) in ("step", "layer", "expert") and np.isscalar(value) for name, value in record.items())


def _from_records(records: list[dict[str, Any]], hints: Hints) -> Source:
    """As the rows of a table. A list of counts becomes a column for each expert, and a list of those several rows."""
    rows: list[tuple[int, dict[str, Any]]] = []
    for number, record in enumerate(records, 1):
        plain = {name: value for name, value in record.items() if not isinstance(value, list)}
        counts = _numbers(_counts(record)) if len(plain) < len(record) else np.zeros(0)
        for layer, row in enumerate(np.atleast_2d(counts).tolist()):
            place = {"layer": layer} if counts.ndim > 1 else {}
            rows.append((number, plain | place | {f"e{expert}": count for expert, count in enumerate(row)}))
    header = list(dict.fromkeys(name for _, row in rows for name in row))
    if not is_header(header):
        raise TraceError(f"its records have the fields {header}: give them step, layer, expert and count")
    return Table(header).read([(number, [str(row.get(name, "")) for name in header]) for number, row in rows], hints)


def _documents(text: str) -> Iterator[Any]:
    decoder, at = json.JSONDecoder(object_pairs_hook=_without_repeats), 0
    while at < len(text):
        if text[at].isspace():
            at += 1
        else:
            document, at = decoder.raw_decode(text, at)
            yield document


def _routed_experts(document: Any, hints: Hints) -> Iterator[NDArray[Any]]:
    if isinstance(document, str) and document.startswith(BASE64_NPY):
        yield _npy(document)
    elif isinstance(document, dict):
        for name, part in document.items():
            if name == "routed_experts" and part and isinstance(part, list) and isinstance(part[0], list):
                yield _numbers(part)
            elif name == "routed_experts" and part and isinstance(part, str) and not part.startswith(BASE64_NPY):
                yield _raw_ids(part, document.get("routed_experts_dtype", "int32"), hints)
            else:
                yield from _routed_experts(part, hints)
    elif isinstance(document, list) and document and isinstance(document[0], dict | str):
        for part in document:
            yield from _routed_experts(part, hints)


def _raw_ids(encoded: str, dtype: str, hints: Hints) -> NDArray[Any]:
    """SGLang sends them with no shape, and with the dense layers."""
    if (model := hints.model) is None:
        raise TraceError("SGLang's replies do not say their layers and top-k: give --model")
    ids, layers = np.frombuffer(base64.b64decode(encoded), dtype), model.layers + len(model.dense_layers)
    if len(ids) % (layers * model.top_k):
        raise TraceError(f"a reply's {len(ids):,} ids are not {layers} layers of top-{model.top_k}: check --model")
    return ids.reshape(-1, layers, model.top_k)


def _counts(document: Any) -> Any:
    if not isinstance(document, dict):
        return document
    names = [name for name in document if name.strip().lower() in COUNT_NAMES]
    if len(names) > 1:
        raise TraceError(f"the fields {names} could each be its counts: keep one")
    if not names:
        raise TraceError("expected SGLang's 'logical_count', or replies with 'routed_experts'")
    return document[names[0]]


def _without_repeats(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(document := dict(fields)) < len(fields):
        raise TraceError(f"an object has one of the fields {list(document)[:8]} twice: keep one")
    return document
