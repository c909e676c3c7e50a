"""`optap diff`."""

from __future__ import annotations

from typing import Annotated

import typer
from rich.console import Console

import sinks
from optap.cli.options import JsonOption
from optap.cli.tables import (
    Row,
    microseconds,
    operator_type,
    place_columns,
    place_heading,
    print_table,
    say,
    terminal,
)


def diff(
    before: Annotated[str, typer.Argument(help="The earlier log's folder or URI.", show_default=False)],
    after: Annotated[str, typer.Argument(help="The later log's folder or URI.", show_default=False)],
    as_json: JsonOption = False,
    min_effect: Annotated[float, typer.Option(help="The smallest change to report; 0.1 is 10%.")] = 0.10,
) -> None:
    """Name the operators that became slower or faster. Exits with 1 if any became slower."""
    result = sinks.diff(before, after, min_effect=min_effect)
    if as_json:
        print(result.to_json())
    else:
        _print_diff(result, terminal())
    if result.regressions.num_rows:
        raise typer.Exit(1)


def _print_diff(result: sinks.Diff, console: Console) -> None:
    say(console, _verdict(result), "bold")
    for note in result.notes:
        say(console, note)
    keys = place_columns(result.operators.to_pylist() + result.unmatched.to_pylist())
    headings = [place_heading(keys), "type"]
    for title, table in (("Slower", result.regressions), ("Faster", result.improvements)):
        if rows := [[*_place(row, keys), *_change(row), row["name"]] for row in table.to_pylist()]:
            columns = [*headings, ">before", ">after", ">ratio", ">per run", ">p", "name"]
            print_table(console, f"{title} (µs)", columns, rows)
    if unmatched := result.unmatched.to_pylist():
        rows = [[*_place(r, keys), r["side"], microseconds(r["median_ns"]), r["name"]] for r in unmatched]
        print_table(console, "Unmatched (µs)", [*headings, "only", ">median", "name"], rows)


def _verdict(result: sinks.Diff) -> str:
    compared = result.operators.num_rows
    if slower := result.regressions.num_rows:
        return f"{slower:,} of {compared:,} operators became slower."
    if result.is_conclusive:
        return f"No regression in {compared:,} operators."
    return "Cannot tell whether anything became slower."


def _place(row: Row, keys: list[str]) -> list[str]:
    return [":".join(str(row[key]) for key in keys), operator_type(row)]


def _change(row: Row) -> list[str]:
    medians = microseconds(row["before_median_ns"]), microseconds(row["after_median_ns"])
    return [
        *medians,
        f"{row['ratio']:.2f}",
        f"{row['lost_per_run_ns'] / 1000:+,.1f}",
        f"{row['p_value']:.0e}",
    ]
