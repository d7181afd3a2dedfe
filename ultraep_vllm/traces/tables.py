"""Rows under named columns: a count a row, a pick a row, or a column for each expert."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ultraep_vllm.traces.arrays import from_array
from ultraep_vllm.traces.source import Hints, Row, Source, TraceError

Line = tuple[int, list[str]]
HEADERS = "give it the header step,layer,expert,count or step,layer,e0,e1,..."
_ID = "s?(id|idx|index|no|num|number)?"
_ROLES = {
    "step": f"(step|batch|microbatch|iter|iteration|forwardpass){_ID}",
    "layer": f"(moe)?layer{_ID}",
    "rank": f"(ep|dp|tp)?(rank|gpu){_ID}",
    "expert": f"(logical)?expert{_ID}",
    "count": "(num|logical)?(counts?|loads?|tokens|tokencounts?|pairs?|hits)|numtoken",
    "slot": "(slot|k|topk|pick|choice)(id|idx|index)?",
    "pick": "(token|position)(id|idx|index)?|(gate|router|routing)?(weight|score|prob)",
}


def role_of(name: str) -> str | int | None:
    """What a column holds. A number is that of the expert whose counts it has."""
    if expert := re.fullmatch(r"((e|ep|exp|expert)[ _#.-]*)?(\d+)", name.lower()):
        return int(expert[3])
    plain = re.sub(r"[\W_]", "", name.lower())
    return next((role for role, form in _ROLES.items() if re.fullmatch(form, plain)), None)


def is_header(cells: Sequence[str]) -> bool:
    roles = [role_of(cell) for cell in cells]
    experts = [(cell, role) for cell, role in zip(cells, roles, strict=True) if isinstance(role, int)]
    if len(experts) < 2:
        return "expert" in roles and not experts and len(set(roles) - {None}) > 1
    is_numbered = [role for _, role in experts] == list(range(len(experts))) and len(experts) < len(cells)
    return is_numbered or bool({"step", "layer"} & set(roles)) or not any(cell.isdigit() for cell, _ in experts)


class Table:
    def __init__(self, header: Sequence[str], separator: str = ",") -> None:
        self._header, self._separator = header, separator
        self._column: dict[str | int, int] = {}
        for column, name in enumerate(header):
            if (role := role_of(name)) in self._column and role != "pick":
                raise TraceError(f"the columns {header[self._column[role]]!r} and {name!r} say the same: keep one")
            if role is not None:
                self._column[role] = column
        self._experts = [role for role in self._column if isinstance(role, int)]
        read = ("step", "layer", "rank", *(self._experts or ("expert", "count")))
        self._read = {role: self._column[role] for role in read if role in self._column}
        self._others = [name or "the unnamed one" for at, name in enumerate(header) if at not in self._read.values()]

    def read(self, lines: Sequence[Line], hints: Hints) -> Source:
        found = self._counts(lines)
        named = {expert for counts in found.values() for expert in counts}
        is_whole = len(self._experts) > 0 and len(named) == max(named, default=0)  # the columns 1 to n
        first, experts, notes = (replace(hints, experts=hints.experts or len(named)) if is_whole else hints).ids(named)
        by_rank = defaultdict[int, list[Row]](list)
        for (step, layer, rank), counts in found.items():
            by_rank[rank].append((step, layer, np.bincount(np.array([*counts]) - first, [*counts.values()], experts)))
        if self._has_places:
            source = Source.of_ranks(by_rank.values())
        else:
            source = from_array(np.array([counts for *_, counts in by_rank[0]]), hints)
        notes += (f"Did not use the columns {self._others}.",) * bool(self._others)
        return replace(source, notes=source.notes + notes)

    def numbers(self, line: Line) -> list[float]:
        """Those of the columns that are read."""
        number, cells = line
        if len(cells) > len(self._header):
            raise TraceError(
                f"line {number} has {len(cells)} values, not {len(self._header)}: is there a separator in a number?"
            )
        if len(cells) <= max(self._read.values()):
            raise TraceError(f"line {number} has {len(cells)} values, not {len(self._header)}: is the file cut short?")
        return [self._number(cells[column], role, number) for role, column in self._read.items()]

    @property
    def _has_places(self) -> bool:
        """Otherwise the rows follow one another, as an array's do."""
        return not self._experts or bool({"step", "layer", "rank"} & set(self._read))

    def _counts(self, lines: Sequence[Line]) -> dict[tuple[int, ...], dict[int, float]]:
        found = defaultdict[tuple[int, ...], dict[int, float]](dict)
        is_picks, has_repeats = "count" not in self._read and not self._experts, False
        if not self._has_places and len(self._others) > 1:
            raise TraceError(f"it is not clear what the columns {self._others} are: {HEADERS}")
        for number, place, expert, count in self._entries(lines):
            if expert in found[place] and not is_picks:
                hint = f"rename one of {self._others} to" if self._others else "add a column"
                raise TraceError(f"line {number} repeats an earlier line's step, layer and expert: {hint} 'step'")
            has_repeats |= expert in found[place]
            found[place][expert] = found[place].get(expert, 0) + count
        if not found:
            raise TraceError("it holds no counts")
        # A column that we do not know may have the counts. So may 'weight', unless the rows are clearly picks.
        is_clear = (has_repeats or "slot" in self._column) and all(role_of(name) for name in self._header if name)
        if is_picks and not is_clear:
            raise TraceError(f"no column is named 'count': rename the one that has the counts, of {list(self._header)}")
        return found

    def _entries(self, lines: Sequence[Line]) -> Iterator[tuple[int, tuple[int, ...], int, float]]:
        for line in lines:
            values = dict(zip(self._read, self.numbers(line), strict=True))
            place = tuple(int(values.get(role, 0)) for role in ("step", "layer", "rank"))
            place = place if self._has_places else (line[0], 0, 0)
            if not self._experts:
                yield line[0], place, int(values["expert"]), values.get("count", 1)
            yield from ((line[0], place, expert, values[expert]) for expert in self._experts)

    def _number(self, cell: str, role: str | int, line: int) -> float:
        is_index = isinstance(role, str) and role != "count"
        text = re.sub(rf"(?i)^({role}|{str(role)[0]})[ _]?(?=\d+$)", "", cell) if is_index else cell  # as in "layer_3"
        text = text if text.isdigit() else self._plain(text, line)
        try:
            value = float(text)
        except ValueError:
            raise TraceError(f"line {line} has {cell!r} where a number belongs") from None
        if not 0 <= value < np.inf:
            raise TraceError(f"line {line} has {cell!r}; no count may be negative, NaN or infinite")
        if is_index and not value.is_integer():
            raise TraceError(f"line {line} has {cell!r} where a whole number belongs")
        return value

    def _plain(self, cell: str, line: int) -> str:
        """Without marks between thousands, and with a decimal point."""
        text = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}(\D|$))", "", cell)
        if self._separator != "," and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
            raise TraceError(
                f"line {line} has {cell!r}, a fraction or a thousand and more: save it without thousands marks"
            )
        if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", text):
            return text.replace(",", "")
        if re.fullmatch(r"\d{1,3}((\.\d{3}){2,}|(\.\d{3})+,\d*)", text):
            text = text.replace(".", "")
        return text.replace(",", ".")
