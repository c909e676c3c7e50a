"""`optap diff`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

import sinks
from instrument import UsageError
from optap.cli.options import JsonOption
from optap.cli.tables import Row, print_table, say, say_notes, terminal
from sinks.analysis.wording import microseconds, operator_type, place_columns, place_heading
from sinks.text import printable

_SLOWER, _CANNOT_TELL = 1, 3
_HEADLINES = {
    "slower": "Slower.",
    "faster": "Faster. No regression.",
    "unchanged": "No regression.",
    "allowed": "Within the limit.",
    "unknown": "Cannot tell.",
}

_Table = tuple[str, list[str], list[list[str]]]
"""A title, the headings and the rows."""


def diff(
    before: Annotated[str, typer.Argument(help="The earlier log's folder or URI.", show_default=False)],
    after: Annotated[str, typer.Argument(help="The later log's folder or URI.", show_default=False)],
    as_json: JsonOption = False,
    min_effect: Annotated[float, typer.Option(help="The smallest change to report; 0.1 is 10%.")] = 0.10,
    max_slowdown: Annotated[
        float | None,
        typer.Option(
            help="Fail only if the median latency, as measured, grew by more than this. "
            "Below 1 it is a fraction and from 1 on a ratio: 0.1 and 1.1 both allow 10%."
        ),
    ] = None,
    strict: Annotated[
        bool, typer.Option(help="Exit with 3 if it cannot tell; --no-strict lets that pass.")
    ] = True,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")] = False,
    top: Annotated[int, typer.Option(min=1, help="How many operators or requests each table shows.")] = 10,
) -> None:
    """Say whether a model or a request became slower, and which operators did. Exits with 1 if so."""
    if as_json and markdown:
        raise UsageError("--json and --markdown are two forms of the same answer; give only one")
    result = sinks.diff(before, after, min_effect=min_effect, max_slowdown=max_slowdown)
    if as_json:
        print(result.to_json())
    elif markdown:
        terminal().file.write("\n\n".join(_markdown_blocks(result, top)) + "\n")
    else:
        _print_diff(result, top)
    if result.verdict == "slower":
        raise typer.Exit(_SLOWER)
    if strict and result.verdict == "unknown":
        raise typer.Exit(_CANNOT_TELL)


def _print_diff(result: sinks.Diff, top: int) -> None:
    console = terminal()
    say(console, _HEADLINES[result.verdict], "bold")
    for finding in result.findings:
        say(console, finding)
    for table in _tables(result, top):
        print_table(console, *table)
    say_notes(console, result.notes)


def _markdown_blocks(result: sinks.Diff, top: int) -> Iterator[str]:
    yield f"### optap diff: {_HEADLINES[result.verdict]}"
    yield "\n".join(f"- {_escaped(finding)}" for finding in result.findings)
    for title, headings, rows in _tables(result, top):
        yield f"**{title}**"
        rule = ["--:" if heading.startswith(">") else "---" for heading in headings]
        lines = [[h.lstrip(">") for h in headings], rule, *([*map(_escaped, row)] for row in rows)]
        yield "\n".join(f"| {' | '.join(line)} |" for line in lines)
    yield from map(_escaped, result.notes)


def _escaped(text: str) -> str:
    """Keep a name from becoming markup. An empty comment breaks up what would be a mention or a link."""
    text = re.sub(r"[\\`*_\[\]|~$!#]|^[-+](?= )", r"\\\g<0>", printable(text))
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"@|#|:(?=\S)|www(?=\.)", r"\g<0><!---->", text)


def _tables(result: sinks.Diff, top: int) -> Iterator[_Table]:
    headings = [">before", ">after", ">ratio", ">95% interval", ">machine", "verdict", "name"]
    if requests := result.requests.to_pylist():
        cut = f", the first {top} of {len(requests):,}" * (len(requests) > top)
        yield f"Requests (median µs{cut})", headings, [_whole_run(row) for row in requests[:top]]
    if runs := result.runs.to_pylist():
        yield "Whole runs (median µs)", headings, [_whole_run(row) for row in runs]
    operators, unmatched = result.operators.to_pylist(), result.unmatched.to_pylist()
    keys = place_columns(operators + unmatched)
    place = [place_heading(keys), "type"]
    slower, faster = result.regressions.to_pylist(), result.improvements.to_pylist()
    named = {tuple(row.values()) for row in slower + faster}
    others = [row for row in operators if tuple(row.values()) not in named]
    others.sort(key=lambda row: -abs(row["raw_change_per_run_ns"]))
    for title, rows in (
        ("Slower operators", slower),
        ("Faster operators", faster),
        ("Operators with no clear change", others),
    ):
        if cells := [[*_place(row, keys), *_change(row), row["name"]] for row in rows[:top]]:
            headings = [*place, ">before", ">after", ">ratio", ">per run", ">corrected", "name"]
            yield _title(title, rows, top), headings, cells
    unmatched.sort(key=lambda row: -row["per_run_ns"])
    if unmatched:
        cells = [[*_place(r, keys), r["side"], microseconds(r["per_run_ns"]), r["name"]] for r in unmatched]
        yield _title("Unmatched operators", unmatched, top), [*place, "only", ">per run", "name"], cells[:top]


def _title(title: str, rows: Sequence[Row], top: int) -> str:
    return f"{title} (µs{f', the top {top} of {len(rows):,}' if len(rows) > top else ''})"


def _whole_run(row: Row) -> list[str]:
    interval = f"{row['ratio_low']:.2f} to {row['ratio_high']:.2f}"
    machine = f"{row['machine_ratio']:.2f}" if row["machine_ratio"] else "unknown"
    return [*_medians(row), f"{row['ratio']:.2f}", interval, machine, row["verdict"], row["name"]]


def _place(row: Row, keys: list[str]) -> list[str]:
    return [":".join(str(row[key]) for key in keys), operator_type(row)]


def _medians(row: Row) -> list[str]:
    return [microseconds(row["before_median_ns"]), microseconds(row["after_median_ns"])]


def _change(row: Row) -> list[str]:
    per_run = f"{row['raw_change_per_run_ns'] / 1000:+,.1f}"
    return [*_medians(row), f"{row['raw_ratio']:.2f}", per_run, f"{row['ratio']:.2f}"]
