"""A summary, as the terminal shows it: findings first, and by default no more than one screen for a model."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from rich.console import Console

import sinks
from optap.cli.section_tables import LAYER_ROWS, print_breakdown, print_layers
from optap.cli.tables import WIDE_COLUMNS, Row, microseconds, operator_type, percent, print_rows, say_wrapped
from sinks.analysis.facts import Shapes

_INDENT = "   "
_QUANTILES = "median_ns", "p95_ns", "p99_ns"
_TABLES = "operators", "types", "kernels", "scopes", "layers"


def print_summary(
    summary: sinks.Summary,
    console: Console,
    top: int | None = None,
    *,
    show_all: bool = False,
    by_layer: bool = False,
) -> None:
    """With `top`, a longer table has only that many rows: those with the most time.

    Groups are compared in one table, and the slowest requests take the place of the tables of operators,
    unless `top` or `show_all` asks for those.
    """
    sections = summary.sections.to_pylist()
    if not sections:
        say_wrapped(console, "There are no observed runs.")
    for finding in summary.findings:
        say_wrapped(console, finding)
    tables = {name: _by_section(getattr(summary, name).to_pylist()) for name in _TABLES}
    is_detailed, is_cut = bool(show_all or top), False
    for _, found in itertools.groupby(sections, lambda section: (section["model"], section["plan"])):
        groups = list(found)
        if len(groups) > 1:
            _print_heading(console, groups, "")
            _print_groups(console, groups, tables["types"])
        for section in groups if len(groups) == 1 or is_detailed or by_layer else ():
            own = {name: rows[section["section"]] for name, rows in tables.items()}
            _print_heading(console, [section], section["group"])
            if not by_layer or show_all:
                _print_latency(console, section)
            if by_layer or (show_all and own["layers"]):
                print_layers(console, own["layers"], top or (None if show_all else LAYER_ROWS))
            if show_all or (not by_layer and (top or not summary.slowest.num_rows)):
                is_cut |= print_breakdown(console, section, own, top, show_all=show_all)
    if summary.slowest.num_rows:
        _print_slowest(console, summary.slowest.to_pylist(), sections)
    is_cut &= not is_detailed
    if summary.dropped_runs or summary.notes or is_cut:
        console.print()
    if summary.dropped_runs:
        say_wrapped(
            console, f"{summary.dropped_runs:,} more runs were dropped: the writer failed or fell behind."
        )
    for note in summary.notes:
        say_wrapped(console, note, "bold")
    if is_cut:
        say_wrapped(
            console, "`optap summary` shows more with --all, --top N, --by layer or --slowest N.", "dim"
        )


def _by_section(rows: list[Row]) -> dict[int, list[Row]]:
    found = defaultdict(list)
    for row in rows:
        found[row["section"]].append(row)
    return found


def _print_heading(console: Console, sections: Sequence[Row], group: str) -> None:
    section = sections[0]
    warm, cold, failed = (
        sum(row[f"{state}_runs"] for row in sections) for state in ("warm", "cold", "failed")
    )
    name = section["name"] if section["model"] is None else f"{section['name']} (model {section['model']})"
    plan = f", {section['plan']} plan" if section["plan"] else ""
    plan += f", {group}" * bool(group)
    unused = sum(row["cold_runs"] for row in sections if row["warm_runs"])
    left_out = [f"{count:,} {state}" for state, count in (("cold", unused), ("failed", failed)) if count]
    runs = f"{warm:,} warm runs" if warm or not cold else f"{cold:,} cold runs"
    console.print()
    say_wrapped(
        console, f"{name}{plan}: {runs}" + f"; {' and '.join(left_out)} left out" * bool(left_out), "bold"
    )
    if cold and not warm:
        is_twin = section["plan"].startswith(("stepwise", "tapped", "kernels"))
        advice = "Sample in bursts: Every(400, burst=4)." if is_twin else "Observe more runs."
        say_wrapped(console, f"No run was warm, so these times are too high. {advice}")


def _print_latency(console: Console, section: Row) -> None:
    if section["count"]:
        rows = [["observed", f"{section['count']:,}", *_times(section), ""]]
        if felt_ns := section["felt_median_ns"]:
            rows.append(["with observers' hooks", "", microseconds(felt_ns), "", "", ""])
        if section["unobserved_count"]:
            ratio = (felt_ns or section["median_ns"]) / max(1, section["unobserved_median_ns"])
            rows[-1][-1] = f"{ratio:.2f} x"
            rows.append(["unobserved", f"{section['unobserved_count']:,}", *_times(section, "unobserved_")])
        compared = ">of unobserved" if section["unobserved_count"] else ">"
        print_rows(console, ["Latency (µs)", ">runs", ">median", ">p95", ">p99", compared], rows)
    if failed := section["unobserved_failed_runs"]:
        say_wrapped(console, f"{failed:,} of the unobserved runs failed, and are not in these times.")


def _times(row: Row, prefix: str = "") -> list[str]:
    return [microseconds(row[prefix + quantile]) for quantile in _QUANTILES]


def _print_slowest(console: Console, requests: Sequence[Row], sections: Sequence[Row]) -> None:
    names = {section["model"]: section["name"] for section in sections if section["model"] is not None}
    console.print()
    say_wrapped(console, "Slowest requests (times of day in UTC)", "bold")
    for rank, row in enumerate(requests, 1):
        run = f"run {row['run']}" + (f" of {names[row['model']]}" if row["model"] in names else "")
        state = " (failed)" if row["failed"] else " (cold)" * row["cold"]
        began = row["time"][:23].replace("T", " ")
        say_wrapped(
            console, f"{rank}. {microseconds(row['duration_ns'])} µs: {run}{state} at {began}", "bold"
        )
        facts = [f"pid {row['pid']} on {row['host']}"] if row["host"] is not None else []
        facts += [f"inputs {Shapes.of(row['input_shapes']).text}"] if row["input_shapes"] else []
        facts += [f"{name}={value}" for name, value in row["attributes"]]
        facts += [f"trace {row['trace_id']}"] if row["trace_id"] else []
        say_wrapped(console, "; ".join(facts), indent=_INDENT)
        say_wrapped(console, row["cause"], indent=_INDENT)


def _print_groups(console: Console, sections: Sequence[Row], types: Mapping[int, list[Row]]) -> None:
    """Print a row for each group of one model and plan. `types` are those of each section."""
    total_ns = max(1, sum(map(_total_ns, sections)))
    rows = []
    for section in sections:
        times = [microseconds(section[name]) for name in ("median_ns", "p95_ns", "p99_ns")]
        is_cold = section["cold_runs"] and not section["warm_runs"]
        own = types[section["section"]]
        name, share = section["group"] + " (cold)" * bool(is_cold), percent(_total_ns(section) / total_ns)
        costliest = f"{operator_type(own[0])} {percent(own[0]['share'])}" if own else ""
        rows.append(
            [name, f"{section['count'] or 0:,}", *times, share, section["failed_runs"] or "", costliest]
        )
    headings = ["Latency (µs)", ">runs", ">median", ">p95", ">p99", ">of time", ">failed", "<costliest type"]
    shown = [at for at in range(len(headings)) if any(row[at] for row in rows)]
    if console.width < WIDE_COLUMNS:
        shown = [at for at in shown if at < len(headings) - 1]
    print_rows(console, [headings[at] for at in shown], ([row[at] for at in shown] for row in rows))


def _total_ns(section: Row) -> int:
    return int((section["mean_ns"] or 0) * (section["count"] or 0))
