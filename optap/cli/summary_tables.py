"""A summary, as the terminal shows it."""

from __future__ import annotations

from rich.console import Console

import sinks
from optap.cli.tables import (
    Row,
    microseconds,
    operator_type,
    percent,
    place_columns,
    place_heading,
    print_table,
    say,
)

_TOP = 10
_WIDE_COLUMNS = 100
_QUANTILES = "median_ns", "p95_ns", "p99_ns"
_TIME_HEADINGS = ">median", ">p95", ">p99"


def print_summary(summary: sinks.Summary, console: Console, top: int | None = None) -> None:
    """With `top`, a longer table has only that many rows: those with the most time."""
    if not summary.sections.num_rows:
        say(console, "There are no observed runs.")
    tables = [t.to_pylist() for t in (summary.operators, summary.types, summary.kernels, summary.scopes)]
    for section in summary.sections.to_pylist():
        operators, types, kernels, scopes = (
            [row for row in rows if row["section"] == section["section"]] for rows in tables
        )
        if section["section"]:
            console.print()
        _print_latency(console, section)
        if operators:
            if top is None or len(operators) <= top:
                _print_operators(console, "Run order", operators, section)
            _print_operators(console, "Top by time", _by_time(operators)[: top or _TOP], None)
            _say_left_out(console, operators, top)
            _print_types(console, _kept(types, top), section)
            _say_left_out(console, types, top)
        if kernels:
            _print_operators(console, "Delegate kernels", _kept(kernels, top), None if operators else section)
            _say_left_out(console, kernels, top)
        if scopes:
            rows = [[row["name"], f"{row['count']:,}", *_times(row)] for row in _kept(scopes, top)]
            print_table(console, "Scopes (µs)", ["name", ">count", *_TIME_HEADINGS], rows)
            _say_left_out(console, scopes, top)
    if summary.slowest.num_rows:
        rows = [_slow_run(row) for row in summary.slowest.to_pylist()]
        print_table(
            console, "Slowest runs (µs)", [">run", "host", "began (UTC)", ">took", "", "above usual"], rows
        )
    if summary.dropped_runs:
        console.print()
        say(console, f"{summary.dropped_runs:,} more runs were dropped: the writer failed or fell behind.")
    for note in summary.notes:
        console.print()
        say(console, note, "bold")


def _by_time(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -row["mean_ns"] * row["count"])


def _kept(rows: list[Row], top: int | None) -> list[Row]:
    return rows if top is None or len(rows) <= top else _by_time(rows)[:top]


def _say_left_out(console: Console, rows: list[Row], top: int | None) -> None:
    if top is not None and (rest := _by_time(rows)[top:]):
        share = sum(row.get("share") or 0 for row in rest)
        time = f", with {percent(share)} of the time" if share else ""
        say(console, f"{len(rest):,} of {len(rows):,} rows left out{time}.")


def _slow_run(row: Row) -> list[object]:
    causes = ", ".join(
        f"{c['index']} {operator_type(c)} +{microseconds(c['excess_ns'])}" for c in row["causes"][:2]
    )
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
        is_twin = section["plan"].startswith(("stepwise", "tapped", "kernels"))
        advice = "Sample in bursts: Every(400, burst=4)." if is_twin else "Observe more runs."
        say(console, f"No run was warm, so these times are too high. {advice}")
    if section["count"]:
        rows = [["observed", f"{section['count']:,}", *_times(section), ""]]
        if felt_ns := section["felt_median_ns"]:
            rows.append(["with observers' hooks", "", microseconds(felt_ns), "", "", ""])
        if section["unobserved_count"]:
            ratio = (felt_ns or section["median_ns"]) / max(1, section["unobserved_median_ns"])
            rows[-1][-1] = f"{ratio:.2f} x unobserved"
            rows.append(
                ["unobserved", f"{section['unobserved_count']:,}", *_times(section, "unobserved_"), ""]
            )
        else:
            rows.append(["unobserved", "0", "", "", "", "nothing to compare with"])
        print_table(console, "Latency (µs)", ["", ">runs", *_TIME_HEADINGS, ""], rows)
    if failed := section["unobserved_failed_runs"]:
        say(console, f"{failed:,} of the unobserved runs failed, and are not in these times.")


def _print_operators(console: Console, title: str, operators: list[Row], section: Row | None) -> None:
    """With a `section`, the last rows are the rest of its mean run."""
    place = place_columns(operators)
    is_wide = console.width >= _WIDE_COLUMNS
    texts = ["backend"] * (is_wide or len({row["backend"] for row in operators}) > 1) + ["name"] * is_wide
    rows = [
        [
            ":".join(str(row[key]) for key in place),
            operator_type(row),
            *_part(row),
            *(row[t] for t in texts),
        ]
        for row in operators
    ]
    rows += _rest(section) if section else []
    headings = [place_heading(place), "type", *_TIME_HEADINGS, ">per run", ">share", *texts]
    print_table(console, f"{title} (µs)", headings, rows)


def _print_types(console: Console, types: list[Row], section: Row) -> None:
    rows = [[row["operators"], operator_type(row), *_part(row)] for row in types]
    rows += _rest(section)
    print_table(
        console, "By operator type (µs)", [">ops", "type", *_TIME_HEADINGS, ">per run", ">share"], rows
    )


def _rest(section: Row) -> list[list[str]]:
    """Return the rows for the part of a mean run that no operator was billed for."""
    if section["unattributed_ns"] is None:
        return []
    rounding_ns = section["rounding_ns"]
    rest_ns = section["unattributed_ns"] - rounding_ns
    parts = [("lost to whole µs, about", rounding_ns)] * bool(rounding_ns)
    parts.append(("unattributed" if rest_ns >= 0 else "unattributed, less overlap", rest_ns))
    mean_ns = max(1, section["mean_ns"])
    return [["", label, "", "", "", microseconds(ns), percent(ns / mean_ns)] for label, ns in parts]


def _times(row: Row, prefix: str = "") -> list[str]:
    return [microseconds(row[prefix + quantile]) for quantile in _QUANTILES]


def _part(row: Row) -> list[str]:
    return [*_times(row), microseconds(row["per_run_ns"]), percent(row["share"])]
