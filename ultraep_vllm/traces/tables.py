"""Reads rows under named columns, from CSV or from JSON records. A table has one of three forms:

long    one row for each expert's count      step,layer,expert,count
wide    one column for each expert's count   step,layer,e0,e1,...
pairs   one row for each token-expert pair   step,token,layer,k,expert
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ultraep_vllm.traces.arrays import IDS_REFUSAL, NUM_SAMPLED, could_be_ids, from_array
from ultraep_vllm.traces.source import LayerCounts, RawTrace, ShapeHints, TraceError

HEADER_ADVICE = "give it the header step,layer,expert,count or step,layer,e0,e1,..."

# A column's role is a key of `_ROLE_PATTERNS`, or in a wide table the id of the expert whose counts it holds.
Role = str | int

# These patterns match a column's name in lower case, with all punctuation removed.
_ID_SUFFIX = "s?(id|idx|index|no|num|number)?"
_ROLE_PATTERNS = {
    "step": f"(step|batch|microbatch|iter|iteration|forwardpass){_ID_SUFFIX}",
    "layer": f"(moe)?layer{_ID_SUFFIX}",
    "rank": f"(ep|dp|tp)?(rank|gpu){_ID_SUFFIX}",
    "expert": f"(logical|routed|selected|chosen|topk)?expert({_ID_SUFFIX}|ids|indices)|topk(ids|indices)",
    "count": "(num|logical)?(counts?|loads?|tokens|tokencounts?|pairs?|hits)|numtoken",
    # The last two are not read. They show that each row is one token-expert pair.
    "top_k_index": "(slot|k|topk|pick|choice)(id|idx|index)?",
    "pair_detail": "(token|position)(id|idx|index)?|(gate|router|routing)?(weight|score|prob)",
}
_LOCATION_ROLES = ("step", "layer", "rank")


class Line(NamedTuple):
    number: int  # From 1, for error messages.
    cells: list[str]


class _Location(NamedTuple):
    step: int
    layer: int
    rank: int


class _Entry(NamedTuple):
    line_number: int
    location: _Location
    expert: int
    load: float


def column_role(name: str) -> Role | None:
    """What a column of this name holds, or None if the name is unknown."""
    expert_match = re.fullmatch(r"((e|ep|exp|expert)[ _#.-]*)?(\d+)", name.lower())
    if expert_match:
        return int(expert_match[3])
    plain_name = re.sub(r"[\W_]", "", name.lower())
    for role, pattern in _ROLE_PATTERNS.items():
        if re.fullmatch(pattern, plain_name):
            return role
    return None


def is_header(cells: Sequence[str]) -> bool:
    roles = [column_role(cell) for cell in cells]
    expert_ids = [role for role in roles if isinstance(role, int)]
    if not expert_ids:
        known_roles = set(roles) - {None}
        return "expert" in known_roles and len(known_roles) > 1
    if len(expert_ids) == 1:
        return False
    # A row of counts also looks like a row of expert ids, so a wide table's header needs one more sign.
    if "step" in roles or "layer" in roles:
        return True
    if expert_ids == list(range(len(expert_ids))) and len(expert_ids) < len(cells):
        return True
    expert_names = [cell for cell, role in zip(cells, roles, strict=True) if isinstance(role, int)]
    return not any(name.isdigit() for name in expert_names)


class TableReader:
    """Reads the lines under one header."""

    def __init__(self, header: Sequence[str], separator: str = ",") -> None:
        self._header = header
        self._separator = separator
        self._role_to_column: dict[Role, int] = {}
        for column, name in enumerate(header):
            role = column_role(name)
            if role is None:
                continue
            if role in self._role_to_column and role != "pair_detail":
                first_name = header[self._role_to_column[role]]
                raise TraceError(f"the columns {first_name!r} and {name!r} say the same: keep one")
            self._role_to_column[role] = column

        self._wide_expert_ids = [role for role in self._role_to_column if isinstance(role, int)]
        self._is_wide = bool(self._wide_expert_ids)
        value_roles: Sequence[Role] = self._wide_expert_ids if self._is_wide else ("expert", "count")
        self._used_role_to_column = {
            role: self._role_to_column[role]
            for role in (*_LOCATION_ROLES, *value_roles)
            if role in self._role_to_column
        }
        used_columns = set(self._used_role_to_column.values())
        self._unused_names = [
            name or "the unnamed one" for column, name in enumerate(header) if column not in used_columns
        ]
        # A wide table with no step, layer or rank is just an array, whose rows could be steps or layers.
        self._is_bare_array = self._is_wide and not any(role in self._role_to_column for role in _LOCATION_ROLES)

    def read(self, lines: Sequence[Line], hints: ShapeHints) -> RawTrace:
        if self._is_wide and max(self._wide_expert_ids) <= len(self._wide_expert_ids):
            # The experts' columns are the last that `parse_line` gives.
            sample = np.array([self.parse_line(line)[-len(self._wide_expert_ids) :] for line in lines[:NUM_SAMPLED]])
            if could_be_ids(sample, hints, has_row_per_token="pair_detail" in self._role_to_column):
                raise TraceError(IDS_REFUSAL)
        loads_by_location = self._sum_loads(lines)
        seen_ids = {expert for loads in loads_by_location.values() for expert in loads}
        id_hints = hints
        if self._is_wide and not hints.num_experts and len(seen_ids) == max(seen_ids, default=0):
            # The columns are numbered from 1 to n, so there are n experts.
            id_hints = replace(hints, num_experts=len(seen_ids))
        first_id, num_experts, notes = id_hints.expert_range(seen_ids)

        rows_by_rank: defaultdict[int, list[LayerCounts]] = defaultdict(list)
        for location, loads in loads_by_location.items():
            expert_ids = np.array(list(loads)) - first_id
            counts = np.bincount(expert_ids, weights=list(loads.values()), minlength=num_experts)
            rows_by_rank[location.rank].append(LayerCounts(location.step, location.layer, counts))
        if self._is_bare_array:
            trace = from_array(np.array([row.counts for row in rows_by_rank[0]]), hints)
        else:
            trace = RawTrace.from_ranks(rows_by_rank.values())
        if self._unused_names:
            notes += (f"Did not use the columns {self._unused_names}.",)
        return trace.with_notes(*notes)

    def parse_line(self, line: Line) -> list[float]:
        """The numbers in the columns that are used."""
        mismatch = f"line {line.number} has {len(line.cells)} values, not {len(self._header)}"
        if len(line.cells) > len(self._header):
            raise TraceError(f"{mismatch}: is there a separator in a number?")
        if len(line.cells) <= max(self._used_role_to_column.values()):
            raise TraceError(f"{mismatch}: is the file cut short, or is {line.cells[0]!r} the start of a note?")
        return [
            self._parse_cell(line.cells[column], role, line.number)
            for role, column in self._used_role_to_column.items()
        ]

    def _sum_loads(self, lines: Sequence[Line]) -> dict[_Location, dict[int, float]]:
        """Each expert's load at each location."""
        if self._is_bare_array and len(self._unused_names) > 1:
            raise TraceError(f"it is not clear what the columns {self._unused_names} are: {HEADER_ADVICE}")
        has_row_per_pair = not self._is_wide and "count" not in self._role_to_column
        has_repeats = False
        loads_by_location: defaultdict[_Location, dict[int, float]] = defaultdict(dict)
        for line_number, location, expert, load in self._entries(lines):
            loads = loads_by_location[location]
            if expert in loads:
                if not has_row_per_pair:
                    fix = f"rename one of {self._unused_names} to" if self._unused_names else "add a column"
                    raise TraceError(
                        f"line {line_number} repeats an earlier line's step, layer and expert: {fix} 'step'"
                    )
                has_repeats = True
            loads[expert] = loads.get(expert, 0) + load
        if not loads_by_location:
            raise TraceError("it holds no counts")
        if has_row_per_pair:
            self._check_rows_are_pairs(has_repeats)
        return loads_by_location

    def _check_rows_are_pairs(self, has_repeats: bool) -> None:
        """Refuse a table whose counts could be hiding in an unknown column, or in one named 'weight'."""
        looks_like_pairs = has_repeats or "top_k_index" in self._role_to_column
        knows_all_columns = all(column_role(name) for name in self._header if name)
        if not (looks_like_pairs and knows_all_columns):
            raise TraceError(f"no column is named 'count': rename the one that has the counts, of {list(self._header)}")

    def _entries(self, lines: Sequence[Line]) -> Iterator[_Entry]:
        for line in lines:
            values = dict(zip(self._used_role_to_column, self.parse_line(line), strict=True))
            step = line.number if self._is_bare_array else int(values.get("step", 0))
            location = _Location(step, int(values.get("layer", 0)), int(values.get("rank", 0)))
            if self._is_wide:
                for expert in self._wide_expert_ids:
                    yield _Entry(line.number, location, expert, values[expert])
            else:
                yield _Entry(line.number, location, int(values["expert"]), values.get("count", 1))

    def _parse_cell(self, cell: str, role: Role, line_number: int) -> float:
        text = cell
        is_index = isinstance(role, str) and role != "count"
        if role == "expert" and re.fullmatch(r"[\[(].*|-?\d+([\s;|]+-?\d+|,\s*-?[1-9]\d*)+.*", cell):
            raise TraceError(f"line {line_number} has {cell!r}, so {IDS_REFUSAL}")
        if is_index:
            # An index may have its role's name or initial in front, as in "layer_3" or "L3".
            text = re.sub(rf"(?i)^({role}|{str(role)[0]})[ _]?(?=\d+$)", "", text)
        if not text.isdigit():
            text = self._normalise_number(text, line_number)
        try:
            value = float(text)
        except ValueError:
            raise TraceError(f"line {line_number} has {cell!r} where a number belongs") from None
        if not 0 <= value < np.inf:
            raise TraceError(f"line {line_number} has {cell!r}; no count may be negative, NaN or infinite")
        if is_index and not value.is_integer():
            raise TraceError(f"line {line_number} has {cell!r} where a whole number belongs")
        return value

    def _normalise_number(self, cell: str, line_number: int) -> str:
        """Remove a spreadsheet's thousands separators, and turn a decimal comma into a point."""
        # Spaces and apostrophes can only separate thousands, as in 1 234 or 1'234.
        text = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}(\D|$))", "", cell)
        # Unless commas separate the cells, the locale is unknown, so 1.234 and 1,234 are ambiguous.
        if self._separator != "," and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
            raise TraceError(
                f"line {line_number} has {cell!r}, a fraction or a thousand and more: save it without thousands marks"
            )
        # This is the English form, as in 1,234,567.8.
        if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", text):
            return text.replace(",", "")
        # This is the German form, as in 1.234.567 or 1.234,5.
        if re.fullmatch(r"\d{1,3}((\.\d{3}){2,}|(\.\d{3})+,\d*)", text):
            text = text.replace(".", "")
        return text.replace(",", ".")
