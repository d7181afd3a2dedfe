"""Counts in CSV: find the separator and the header. `tables.py` reads what is under them."""

import csv
import io
import re
from dataclasses import replace

import numpy as np

from ultraep_vllm.traces.arrays import from_array
from ultraep_vllm.traces.source import Hints, Source, TraceError
from ultraep_vllm.traces.tables import HEADERS, Line, Table, is_header

_SAMPLE = 20_000  # characters at the end, from which the separator is chosen


def read_csv(text: str, hints: Hints) -> Source:
    sample = text.rstrip()[-_SAMPLE:]
    separator = max("\t;,| ", key=lambda each: _fit(_split(sample, each)))
    lines = _split(text, separator)
    for at, (number, cells) in enumerate(lines):
        if is_header(cells):
            source = Table(cells, separator).read([line for line in lines[at + 1 :] if line[1] != cells], hints)
        elif len(cells) > 1 and all(map(_is_number, cells)):
            if at and len(above := lines[at - 1][1]) == len(cells):
                raise TraceError(f"it is not clear what the columns {above} above line {number} are: {HEADERS}")
            if any(sum(map(_is_number, row)) > max(1, len(cells) - 2) for _, row in lines[:at]):
                raise TraceError(f"a line before line {number} has both counts and text: mend it, or {HEADERS}")
            source = _without_header(lines[at:], separator, hints)
        else:
            continue
        return source if text.endswith(("\n", "\r")) else _checked_for_a_cut(source, lines[-1][0])
    raise TraceError(f"it is in no format that docs/replay.md lists. For CSV, {HEADERS}")


def _split(text: str, separator: str) -> list[Line]:
    lines, reader = [], csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            lines.append((reader.line_num, cells))
    return lines


def _fit(lines: list[Line]) -> int:
    """The numbers in lines that have several."""
    return sum(count for _, cells in lines if (count := sum(map(_is_number, cells))) > 1)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d[\d.,e+-]*(\s\d{3})*|nan|inf", cell.lower()))


def _without_header(lines: list[Line], separator: str, hints: Hints) -> Source:
    first, cells = lines[0]
    table = Table([f"e{expert}" for expert in range(len(cells))], separator)
    counts = np.array([table.numbers(line) for line in lines])
    if len(cells) > 2 and len(lines) > 1 and _counts_up(counts[0]):
        source = from_array(counts[1:], hints)
        return replace(source, notes=(*source.notes, f"Took line {first} for the experts' numbers."))
    is_index = len(lines) > 2 and (_counts_up(counts[:, 0]) or counts[:, 0].min() > 1e4 * counts[:, 1:].max())
    # In `step,layer,expert,count` the experts' column counts up again and again.
    experts = counts[: 1 + int(np.argmax(np.diff(counts[:, -2], append=-1) <= 0)), -2]
    if is_index or (len(cells) <= 5 and len(experts) > 2 and _counts_up(experts)):
        raise TraceError(f"a column looks like a time or an index, and not like counts: {HEADERS}")
    return from_array(counts, hints)


def _counts_up(values: np.ndarray) -> bool:
    return bool(values[0] in (0, 1) and (np.diff(values) == 1).all())


def _checked_for_a_cut(source: Source, line: int) -> Source:
    """A file with no last line break may end inside a number. All layers of a step have one total, so that shows."""
    totals = source.read(slice(-2, None)).sum(2)
    others = totals[-1, :-1] if totals.shape[1] > 1 else totals[:-1, 0]
    if not len(others) or np.ptp(others) or totals[-1, -1] >= others[0]:
        return source
    problem = f"line {line} has no line break, and its layer has {totals[-1, -1]:,.0f} pairs, not {others[0]:,.0f}"
    if totals.shape[1] > 2 or (totals.shape == (2, 2) and not np.ptp(totals[0])):
        raise TraceError(f"{problem}: it is cut short. If it is whole, end it with a line break")
    return replace(source, warnings=(*source.warnings, f"The file may be cut short: {problem}."))
