"""Results as terminal tables. Every cell is plain text, whatever a model calls its operators."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sinks.text import printable

if TYPE_CHECKING:
    from sinks.analysis.summary import Summary

Row = dict[str, Any]

_TOP = 10
_WIDE_COLUMNS = 100
_QUANTILES = "median_ns", "p95_ns", "p99_ns"
_TIME_HEADINGS = ">median", ">p95", ">p99"


def terminal() -> Console:
    """Text that goes to a pipe is not squeezed into 80 columns. What the encoding lacks is escaped."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 140)
    return console


def say(console: Console, text: str, style: str = "") -> None:
    console.print(Text(printable(text), style), soft_wrap=True)


def print_table(
    console: Console, title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    """A heading that starts with > is set to the right. The name column gives way when space is short."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    cells = [[Text(printable(str(cell)), no_wrap=True, overflow="ellipsis") for cell in row] for row in rows]
    for heading in headings:
        is_name = heading == "name"
        justify = "right" if heading.startswith(">") else "left"
        table.add_column(heading.lstrip(">"), justify=justify, no_wrap=not is_name, max_width=48)  # type: ignore[arg-type]
    for row in cells:
        table.add_row(*row)
    console.print()
    say(console, title, "bold")
    console.print(table)


def microseconds(duration_ns: float | None) -> str:
    return "" if duration_ns is None else f"{duration_ns / 1000:,.1f}"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def print_summary(summary: Summary, console: Console) -> None:
    if not summary.sections.num_rows:
        say(console, "There are no observed runs.")
    for section in summary.sections.to_pylist():
        tables = {
            name: [row for row in getattr(summary, name).to_pylist() if row["section"] == section["section"]]
            for name in ("operators", "types", "kernels", "scopes")
        }
        if section["section"]:
            console.print()
        _print_latency(console, section)
        if operators := tables["operators"]:
            _print_operators(console, "Run order", operators, section)
            slowest = sorted(operators, key=lambda row: -row["mean_ns"] * row["count"])[:_TOP]
            _print_operators(console, "Top by time", slowest, None)
            _print_types(console, tables["types"], section)
        if tables["kernels"]:
            _print_operators(console, "Delegate kernels", tables["kernels"], None if operators else section)
        if tables["scopes"]:
            rows = [[row["name"], f"{row['count']:,}", *_times(row)] for row in tables["scopes"]]
            print_table(console, "Scopes (µs)", ["name", ">count", *_TIME_HEADINGS], rows)
    if summary.slowest.num_rows:
        rows = [_slow_run(row) for row in summary.slowest.to_pylist()]
        print_table(
            console, "Slowest runs (µs)", [">run", "host", "began (UTC)", ">took", "", "above usual"], rows
        )
    if summary.dropped_runs:
        console.print()
        say(console, f"{summary.dropped_runs:,} more runs were dropped: the writer failed or fell behind.")


def _slow_run(row: Row) -> list[object]:
    causes = ", ".join(f"{c['index']} {_label(c)} +{microseconds(c['excess_ns'])}" for c in row["causes"][:2])
    state = "failed" if row["failed"] else "cold" * row["cold"]
    return [row["run"], row["host"], row["time"][:19], microseconds(row["duration_ns"]), state, causes]


def _print_latency(console: Console, section: Row) -> None:
    warm, cold, failed = (section[f"{state}_runs"] for state in ("warm", "cold", "failed"))
    name = section["name"] if section["model"] is None else f"{section['name']} (model {section['model']})"
    plan = f", {section['plan']} plan" if section["plan"] else ""
    plan += f", {section['group']}" * bool(section["group"])
    left_out = [
        f"{count:,} {state}" for state, count in (("cold", cold * bool(warm)), ("failed", failed)) if count
    ]
    runs = f"{warm:,} warm runs" if warm or not cold else f"{cold:,} cold runs"
    say(console, f"{name}{plan}: {runs}" + f"; {' and '.join(left_out)} left out" * bool(left_out), "bold")
    if cold and not warm:
        say(console, "No run was warm, so these times are too high. Sample in bursts: Every(400, burst=4).")
    if section["count"]:
        rows = [["observed", f"{section['count']:,}", *_times(section), ""]]
        if section["unobserved_count"]:
            rows.append(
                ["unobserved", f"{section['unobserved_count']:,}", *_times(section, "unobserved_"), ""]
            )
            rows[0][-1] = f"{section['median_ns'] / max(1, section['unobserved_median_ns']):.2f} x unobserved"
        else:
            rows.append(["unobserved", "0", "", "", "", "nothing to compare with"])
        print_table(console, "Latency (µs)", ["", ">runs", *_TIME_HEADINGS, ""], rows)


def _print_operators(console: Console, title: str, operators: list[Row], section: Row | None) -> None:
    """With a `section`, the last row is the rest of its mean run."""
    place = [key for key in ("model", "subgraph") if len({row[key] for row in operators}) > 1]
    is_wide = console.width >= _WIDE_COLUMNS
    texts = ["backend"] * (is_wide or len({row["backend"] for row in operators}) > 1) + ["name"] * is_wide
    rows = [
        [
            ":".join(str(row[key]) for key in (*place, "index")),
            _label(row),
            *_part(row),
            *(row[t] for t in texts),
        ]
        for row in operators
    ]
    if section and (rest := _rest(section)):
        rows.append(["", *rest])
    headings = [">" + ":".join([*place, "#"]), "type", *_TIME_HEADINGS, ">per run", ">share", *texts]
    print_table(console, f"{title} (µs)", headings, rows)


def _print_types(console: Console, types: list[Row], section: Row) -> None:
    rows = [[row["operators"], _label(row), *_part(row)] for row in types]
    if rest := _rest(section):
        rows.append(["", *rest])
    print_table(
        console, "By operator type (µs)", [">ops", "type", *_TIME_HEADINGS, ">per run", ">share"], rows
    )


def _rest(section: Row) -> list[str]:
    rest_ns = section["unattributed_ns"]
    if rest_ns is None:
        return []
    label = "unattributed" if rest_ns >= 0 else "unattributed, less overlap"
    return [label, "", "", "", microseconds(rest_ns), percent(rest_ns / max(1, section["mean_ns"]))]


def _label(row: Row) -> str:
    return str(row["type"] if row["phase"] in ("", "forward") else f"{row['type']} {row['phase']}")


def _times(row: Row, prefix: str = "") -> list[str]:
    return [microseconds(row[prefix + quantile]) for quantile in _QUANTILES]


def _part(row: Row) -> list[str]:
    return [*_times(row), microseconds(row["per_run_ns"]), percent(row["share"])]
