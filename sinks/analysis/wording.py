"""How results are written: figures and names as they stand in sentences, and whole results as JSON."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import pyarrow as pa

__all__ = [
    "advice_lines",
    "duration",
    "microseconds",
    "operator_type",
    "percent",
    "place_columns",
    "place_heading",
    "shortened",
]

Row = dict[str, Any]
_Item = TypeVar("_Item")
_Key = TypeVar("_Key")

_GAP = "…"
_WORD = re.compile(r"\d{1,20}[\W_]?|[^\W\d_]{1,12}[\W_]?|.", re.DOTALL)
_MAX_ROUNDS = 8
_MAX_ADVICE = 3


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    """Return the items that have each key, in their order. Any other key gives an empty list."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def duration(duration_ns: float) -> str:
    """Return a time to about three digits, in the unit that suits it. It may be negative."""
    if duration_ns <= 0:
        return f"-{duration(-duration_ns)}" if duration_ns else "0"
    unit, unit_ns = ("s", 1e9) if duration_ns >= 1e9 else ("ms", 1e6) if duration_ns >= 1e6 else ("µs", 1e3)
    value = duration_ns / unit_ns
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def microseconds(duration_ns: float | None) -> str:
    return "" if duration_ns is None else f"{duration_ns / 1000:,.1f}"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def operator_type(row: Row) -> str:
    return str(row["type"] if row["phase"] in ("", "forward") else f"{row['type']} {row['phase']}")


def place_columns(operators: Sequence[Row]) -> list[str]:
    """Those that it takes to tell these operators apart."""
    return [key for key in ("model", "subgraph") if len({row[key] for row in operators}) > 1] + ["index"]


def place_heading(columns: Sequence[str]) -> str:
    return ">" + ":".join([*columns[:-1], "#"])


def times(ratio: float) -> str:
    return f"{ratio:,.{0 if ratio >= 10 else 1}f} times"


def part(share: float) -> str:
    return "under 1%" if share < 0.005 else f"{share:.0%}"


def time_of(row: Row) -> float:
    """Return what a summary's operators, types and scopes are ranked by: their time in a typical run."""
    return float(row["mean_ns"] * row["count"] if row.get("per_run_ns") is None else row["per_run_ns"])


def subject_of(section: Row) -> str:
    return "the program" if section["model"] is None else str(section["name"])


def operator(index: int, type: str, phase: str) -> str:
    """An operator that has no place in the model's file has a negative index, which would only puzzle."""
    return type + f" {phase}" * (phase not in ("", "forward")) + f" #{index}" * (index >= 0)


def advice_lines(rows: list[Row]) -> list[list[str]]:
    """Return the lines of each piece of advice that a summary opens with. The first line is its heading."""
    pieces = []
    for number, row in enumerate(rows[:_MAX_ADVICE], 1):
        lines = [f"Advice {number} ({row['kind']}): {row['cause']}", f"Evidence: {row['evidence']}"]
        if row["file"]:
            line, function = f":{row['line']}" * bool(row["line"]), f", in {row['function']}"
            lines.append(f"Where: {row['file']}{line}{function * bool(row['function'])}")
        lines.append(f"Change: {row['cure']}")
        if row["gain"]:
            lines.append(f"Estimated gain: about {times(row['gain'])} as fast.")
        pieces.append(lines)
    return pieces


def shortened(names: Iterable[str], width: int) -> dict[str, str]:
    """Map each name to at most `width` characters, with "…" where words are left out.

    A name keeps the words in which it differs from names that would look the same, and then as much of its
    end as fits. Numbers are kept or left out whole.
    """
    short = {name: name for name in names}
    words = {name: _WORD.findall(name) for name in short if len(name) > width}
    needed: dict[str, list[int]] = {name: [] for name in words}
    unsettled = list(words)
    for _ in range(_MAX_ROUNDS):
        short |= {name: _fitted(words[name], needed[name], width) for name in unsettled}
        unsettled = []
        for group in (group for group in grouped(words, short.get).values() if len(group) > 1):
            columns = zip_longest(*(words[name] for name in group))
            first_difference = next(at for at, found in enumerate(columns) if len(set(found)) > 1)
            for name in group:
                needed[name].append(min(first_difference, len(words[name]) - 1))
            unsettled += group
    return short


def _fitted(words: list[str], needed: list[int], width: int) -> str:
    kept: set[int] = set()

    def keep(at: int) -> bool:
        if fits := len(_joined(words, kept | {at})) <= width:
            kept.add(at)
        return fits

    for at in needed:
        keep(at)
    keep(len(words) - 1)
    for at in needed:
        if at and words[at][0].isdigit():  # a number means little without the word before it
            keep(at - 1)
    essential, start = set(kept), len(words)
    while start and keep(start - 1):
        start -= 1
    # The end reads best from the start of a part of the path, unless that gives up much of the room.
    for at in range(start, len(words)) if start else ():
        if len("".join(words[start:at])) > width // 2:
            break
        if words[at - 1].endswith(("/", ";")):
            kept.difference_update(set(range(start, at)) - essential)
            break
    return _joined(words, kept)


def _joined(words: list[str], kept: set[int]) -> str:
    text, following = "", 0
    for at in sorted(kept):
        text += _GAP * (at > following) + words[at]
        following = at + 1
    return text + _GAP * (following < len(words))


class Result:
    """Adds `to_json` to a dataclass whose fields are Arrow tables and plain values."""

    def to_json(self) -> str:
        import pyarrow as pa  # every command imports this module, and most need no Arrow

        fields = {k: _rows(v) if isinstance(v, pa.Table) else v for k, v in vars(self).items()}
        return json.dumps(fields, indent=1, allow_nan=False)


def _rows(table: pa.Table) -> list[dict[str, object]]:
    """Arrow gives a map as a list of pairs, and JSON should have an object."""
    import pyarrow as pa

    maps = [field.name for field in table.schema if pa.types.is_map(field.type)]
    return [row | {name: dict(row[name] or ()) for name in maps} for row in table.to_pylist()]
