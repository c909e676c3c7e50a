"""A summary in short, as text for `print` and as HTML for a notebook. The command prints more."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

from sinks.analysis.wording import advice_lines, duration, operator, shortened
from sinks.arrow.catalog import Row
from sinks.text import counted, printable

_MAX_ROWS, _MAX_SECTIONS = 10, 6
_NAME_CHARACTERS = 48
_NOTHING = "No model ran."

_Column = tuple[str, str, Callable[[Any], str]]
"""A heading, the key in a row, and what writes the value. A column that `str` writes is text."""

_COUNT, _SHARE = "{:,}".format, "{:.1%}".format
_GROUP: _Column = "group", "group", str
_TIMES: list[_Column] = [
    ("failed", "failed", _COUNT),
    ("median", "median_ns", duration),
    ("p99", "p99_ns", duration),
    ("max", "max_ns", duration),
]
_PART: list[_Column] = [("per run", "per_run_ns", duration), ("share", "share", _SHARE)]
_OVERVIEWS: dict[str, list[_Column]] = {
    "requests": [("count", "count", _COUNT), *_TIMES, ("in models", "model_share", _SHARE)],
    "generation": [
        ("first token", "first_token_ns", duration),
        ("tokens/s", "tokens_per_second", "{:,.1f}".format),
    ],
    "models": [("calls", "calls", _COUNT), *_TIMES],
}


class _Table(NamedTuple):
    title: str
    is_text: list[bool]
    lines: list[list[str]]
    """The headings, and then the rows."""


def as_text(summary: Mapping[str, Any]) -> str:
    """`summary` has the fields of a `Summary`."""
    blocks = [*("\n   ".join(lines) for lines in _advice(summary)), "\n".join(_findings(summary))]
    for table in _tables(summary):
        widths = [max(map(len, column)) for column in zip(*table.lines, strict=True)]
        fits = [str.ljust if is_text else str.rjust for is_text in table.is_text]
        lines = [
            "  ".join(fit(cell, width) for fit, cell, width in zip(fits, line, widths, strict=True)).rstrip()
            for line in table.lines
        ]
        blocks.append("\n".join([table.title, *lines]))
    return "\n\n".join(filter(None, [*blocks, "\n".join(_warnings(summary))]))


def as_html(summary: Mapping[str, Any]) -> str:
    """Return plain elements, which take the notebook's own style."""
    parts = [
        f"<p><b>{escape(heading)}</b><br>{'<br>'.join(map(escape, rest))}</p>"
        for heading, *rest in _advice(summary)
    ]
    parts += ["<ul>", *(f"<li>{escape(finding)}</li>" for finding in _findings(summary)), "</ul>"]
    for table in _tables(summary):
        parts.append(f"<p><b>{escape(table.title)}</b></p><table>")
        for number, line in enumerate(table.lines):
            tag = "td" if number else "th"
            cells = (
                f'<{tag} style="text-align:{"left" if is_text else "right"}">{escape(cell)}</{tag}>'
                for cell, is_text in zip(line, table.is_text, strict=True)
            )
            parts.append(f"<tr>{''.join(cells)}</tr>")
        parts.append("</table>")
    parts += [f"<p>{escape(warning)}</p>" for warning in _warnings(summary)]
    return "\n".join(['<div class="tex2jax_ignore mathjax_ignore">', *parts, "</div>"])  # "$" stays text


def _advice(summary: Mapping[str, Any]) -> list[list[str]]:
    return [list(map(printable, lines)) for lines in advice_lines(summary["advice"].to_pylist())]


def _findings(summary: Mapping[str, Any]) -> list[str]:
    return list(map(printable, summary["findings"] or [_NOTHING] * (not summary["sections"].num_rows)))


def _warnings(summary: Mapping[str, Any]) -> list[str]:
    dropped = summary["dropped_runs"]
    lost = f"The operator times of {counted(dropped, 'run')} are missing: the writer failed or fell behind."
    return list(map(printable, [*[lost] * bool(dropped), *summary["notes"]]))


def _tables(summary: Mapping[str, Any]) -> Iterator[_Table]:
    for name, columns in _OVERVIEWS.items():
        rows = summary[name].to_pylist()
        yield from _table(name.capitalize(), rows, [("name", "name", str), _GROUP, *columns])
    sections = sorted(
        summary["sections"].to_pylist(), key=lambda row: -(row["count"] or 0) * (row["mean_ns"] or 0)
    )
    parts = {name: summary[name].to_pylist() for name in ("operators", "kernels")}
    for section in sections[:_MAX_SECTIONS]:
        own = ([row for row in rows if row["section"] == section["section"]] for rows in parts.values())
        rows = sorted(next(filter(None, own), []), key=lambda row: -row["per_run_ns"])
        rows = [row | {"operator": operator(row["index"], row["type"], row["phase"])} for row in rows]
        runs = counted(section["count"] or 0, "run" if section["warm_runs"] else "cold run")
        subject = ", ".join(filter(None, (section["name"], section["plan"], section["group"], runs)))
        columns = [("operator", "operator", str), *_PART, ("name", "name", str)]
        yield from _table(f"Operators of {subject}", rows, columns)
    columns = [("took", "duration_ns", duration), ("request", "name", str), ("cause", "cause", str)]
    yield from _table("Slowest", summary["slowest"].to_pylist(), columns, summary["slowest"].num_rows)


def _table(
    title: str, rows: Sequence[Row], columns: list[_Column], most: int = _MAX_ROWS
) -> Iterator[_Table]:
    """Yield the table, without the columns that are empty, unless it has no rows."""
    title += f" (the first {most} of {len(rows):,})" * (len(rows) > most)
    short = shortened((row.get("name") or "" for row in rows[:most]), _NAME_CHARACTERS)
    rows = [row | {"name": short[row.get("name") or ""]} for row in rows[:most]]
    columns = [column for column in columns if any(row.get(column[1]) for row in rows)]
    lines = [[heading for heading, _, _ in columns]]
    for row in rows:
        lines.append(
            ["" if row.get(key) is None else printable(write(row[key])) for _, key, write in columns]
        )
    if columns:
        yield _Table(printable(title), [write is str for _, _, write in columns], lines)
