"""Reads counts from CSV. This file finds the separator and the header, and tables.py reads the rows under them."""

import csv
import io
import re
from dataclasses import replace

import numpy as np

from ultraep_vllm.common.arrays import FloatArray
from ultraep_vllm.traces.arrays import IDS_REFUSAL, MIN_ROWS_TO_JUDGE, could_be_ids, from_array
from ultraep_vllm.traces.source import RawTrace, ShapeHints, TraceError
from ultraep_vllm.traces.tables import HEADER_ADVICE, Line, TableReader, is_header

# A spreadsheet's error, such as #REF! or #N/A, and a label such as #3 are cells of a row, and start no comment.
COMMENT = re.compile(r"^[ \t]*#(?!\d|N/A|[A-Z/0]+[!?])[^\r\n]*", re.MULTILINE)

_SEPARATORS = "\t;|, "  # The earlier one wins a tie, since a cell is likelier to hold a later one.
_SAMPLE_LENGTH = 20_000  # The separator is chosen from this many characters at each end.
_TIMESTAMP_RATIO = 1e4  # A first column that is this many times larger than all the others holds timestamps.
_MAX_INDEX_COLUMNS = 4  # A row may start with a step, a token or a rank, a layer and an expert.


def read_csv(text: str, hints: ShapeHints) -> RawTrace:
    separator = _find_separator(text)
    lines = _split(text, separator)
    trace = _read_lines(lines, separator, hints)
    if text.endswith(("\n", "\r")) or COMMENT.match(lines[-1].cells[0]):
        return trace
    return _check_truncation(trace, lines[-1].number)


def _find_separator(text: str) -> str:
    """A separator must be in the last rows. Of several, it is the one that makes a header of an early line."""
    last_rows = "".join(COMMENT.sub("", text).rstrip()[-_SAMPLE_LENGTH:].splitlines()[-2:])
    candidates = [separator for separator in _SEPARATORS if separator in last_rows] or [","]
    start = text[:_SAMPLE_LENGTH]
    return max(candidates, key=lambda separator: any(is_header(line.cells) for line in _split(start, separator)))


def _read_lines(lines: list[Line], separator: str, hints: ShapeHints) -> RawTrace:
    """Skip any title and comments, and read from the first header or row of numbers. A header may be a comment."""
    for index, line in enumerate(lines):
        has_header = is_header(line.cells)
        if has_header or (len(line.cells) > 1 and all(_is_number(cell) for cell in line.cells)):
            rows = [row for row in lines[index:] if not COMMENT.match(row.cells[0])]
            if not has_header:
                return _read_without_header(rows, lines[:index], separator, hints)
            header = line.cells[1:] if (separator, line.cells[0]) == (" ", "#") else line.cells
            # Files that were concatenated repeat the header.
            return TableReader(header, separator).read([row for row in rows if row.cells != line.cells], hints)
    raise TraceError(f"it is in no format that docs/replay.md lists. For CSV, {HEADER_ADVICE}")


def _check_skipped_lines(skipped: list[Line], first_row: Line) -> None:
    """Refuse a file whose skipped lines look like an unknown header, or like damaged rows of counts."""
    num_columns = len(first_row.cells)
    if skipped and len(skipped[-1].cells) == num_columns:
        raise TraceError(
            f"it is not clear what the columns {skipped[-1].cells} above line {first_row.number} are: {HEADER_ADVICE}"
        )
    if any(sum(map(_is_number, line.cells)) > max(1, num_columns - 2) for line in skipped):
        raise TraceError(f"a line before line {first_row.number} has both counts and text: mend it, or {HEADER_ADVICE}")


def _split(text: str, separator: str) -> list[Line]:
    """The lines that are not empty, without the empty cells that spreadsheets leave at their ends."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    lines = []
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            lines.append(Line(reader.line_num, cells))
    return lines


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d[\d.,e+-]*(\s\d{3})*|nan|inf", cell.lower()))


def _read_without_header(lines: list[Line], skipped: list[Line], separator: str, hints: ShapeHints) -> RawTrace:
    """Read rows of numbers, with one column for each expert."""
    num_columns = len(lines[0].cells)
    reader = TableReader([f"e{expert}" for expert in range(num_columns)], separator)
    table = np.array([reader.parse_line(line) for line in lines])
    indices = [column for column in range(min(num_columns - 1, _MAX_INDEX_COLUMNS)) if _is_index(table[:, column])]
    # A column of layers may be constant, and so not be seen as an index.
    for first_id_column in {column + offset for column in indices[-1:] for offset in (1, 2)}:
        if first_id_column < num_columns - 1 and could_be_ids(table[:, first_id_column:], hints):
            raise TraceError(IDS_REFUSAL)
    _check_skipped_lines(skipped, lines[0])
    if num_columns > 2 and len(lines) > 1 and table[0, 0] in (0, 1) and (np.diff(table[0]) == 1).all():
        return from_array(table[1:], hints).with_notes(f"Took line {lines[0].number} for the experts' numbers.")
    if indices or (len(table) > 2 and table[:, 0].min() > _TIMESTAMP_RATIO * table[:, 1:].max()):
        raise TraceError(f"a column looks like a time or an index, and not like counts: {HEADER_ADVICE}")
    return from_array(table, hints)


def _is_index(column: FloatArray) -> bool:
    """Whether the values count up by one, maybe with repeats, and maybe start again after the highest."""
    rises = np.diff(column)
    starts_again = (column[:-1] == column.max()) & (column[1:] == column[0])
    # A few small counts can do so by chance. So can counts of only 0 and 1, but those do not alternate.
    if len(column) < MIN_ROWS_TO_JUDGE:
        is_distinctive = np.ptp(column) > 1 and column[0] <= 1
    else:
        is_distinctive = np.ptp(column) > 1 or rises.all()
    return bool(is_distinctive and (np.isin(rises, (0, 1)) | starts_again).all())


def _check_truncation(trace: RawTrace, last_line_number: int) -> RawTrace:
    """Refuse or warn about a file with no final line break, if it seems to end in the middle of a number.

    All layers of a step have the same total, so a shortened last number makes the last layer's total too small.
    """
    totals = trace.read_steps(slice(-2, None)).sum(2)  # [the last two steps, layers]
    num_layers = totals.shape[1]
    last_total = totals[-1, -1]
    # With only one layer, the step before is all that there is to compare with.
    other_totals = totals[-1, :-1] if num_layers > 1 else totals[:-1, 0]
    if len(other_totals) == 0 or np.ptp(other_totals) != 0 or last_total >= other_totals[0]:
        return trace
    problem = (
        f"line {last_line_number} has no line break, "
        f"and its layer has {last_total:,.0f} pairs, not {other_totals[0]:,.0f}"
    )
    # The file is refused only if two other layers show that its totals are meant to be equal.
    previous_step_has_equal_totals = totals.shape == (2, 2) and np.ptp(totals[0]) == 0
    if num_layers > 2 or previous_step_has_equal_totals:
        raise TraceError(f"{problem}: it is cut short. If it is whole, end it with a line break")
    return replace(trace, warnings=(*trace.warnings, f"The file may be cut short: {problem}."))
