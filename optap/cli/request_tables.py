"""The slowest requests, and groups of requests side by side, as the terminal shows them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rich.console import Console

from optap.cli.tables import Row, microseconds, operator_type, percent, print_rows, say_wrapped
from sinks.analysis.shapes import Shapes

_INDENT = "   "
_WIDE_COLUMNS = 100


def print_slowest(console: Console, requests: Sequence[Row], sections: Sequence[Row]) -> None:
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


def print_groups(console: Console, sections: Sequence[Row], types: Mapping[int, list[Row]]) -> None:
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
    if console.width < _WIDE_COLUMNS:
        shown = [at for at in shown if at < len(headings) - 1]
    print_rows(console, [headings[at] for at in shown], ([row[at] for at in shown] for row in rows))


def _total_ns(section: Row) -> int:
    return int((section["mean_ns"] or 0) * (section["count"] or 0))
