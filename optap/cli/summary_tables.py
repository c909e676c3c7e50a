"""A summary, as the terminal shows it: advice first, and by default no more than one screen for a model."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from rich.console import Console

import sinks
from optap.cli.section_tables import LAYER_ROWS, print_breakdown, print_layers
from optap.cli.tables import WIDE_COLUMNS, Row, microseconds, operator_type, percent, print_rows, say_wrapped
from sinks.analysis.wording import advice_lines, duration
from sinks.text import counted

_INDENT = "   "
_QUANTILES = "median_ns", "p95_ns", "p99_ns"
_TABLES = "operators", "types", "kernels", "scopes", "layers"
_SCREEN_ROWS = 8
_COSTS_SHOWN = 3
_Column = tuple[str, Callable[[Row], object]]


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
    sections, models = summary.sections.to_pylist(), summary.models.to_pylist()
    if not (sections or models or summary.requests.num_rows):
        say_wrapped(console, "There are no observed runs.")
    for heading, *lines in advice_lines(summary.advice.to_pylist()):
        say_wrapped(console, heading, "bold")
        for line in lines:
            say_wrapped(console, line, indent=_INDENT)
        console.print()
    for finding in summary.findings:
        say_wrapped(console, finding)
    tables = {name: _by_section(getattr(summary, name).to_pylist()) for name in _TABLES}
    is_detailed, limit = bool(show_all or top), top or (None if show_all else _SCREEN_ROWS)
    is_cut = _print_requests(console, summary.requests.to_pylist(), limit)
    is_cut |= _print_models(console, models, sections, tables["types"], limit)
    called = {model["model"] for model in models}
    for _, found in itertools.groupby(sections, lambda section: (section["model"], section["plan"])):
        groups = list(found)
        has_calls = groups[0]["model"] in called and groups[0]["plan"] != "training"
        if len(groups) > 1 and not has_calls:
            _print_heading(console, groups, "")
            _print_groups(console, groups)
        is_shown = len(groups) == 1 and not (summary.slowest.num_rows and has_calls)
        for section in groups if is_shown or is_detailed or by_layer else ():
            own = {name: rows[section["section"]] for name, rows in tables.items()}
            _print_heading(console, [section], section["group"])
            if show_all or not (by_layer or has_calls):
                _print_latency(console, section)
            if by_layer or (show_all and own["layers"]):
                print_layers(console, own["layers"], top or (None if show_all else LAYER_ROWS))
            if show_all or (not by_layer and (top or not summary.slowest.num_rows)):
                is_cut |= print_breakdown(console, section, own, top, show_all=show_all)
    if summary.slowest.num_rows:
        _print_slowest(console, summary.slowest.to_pylist(), [*sections, *models])
    is_cut &= not is_detailed
    if summary.dropped_runs or summary.notes or is_cut:
        console.print()
    if summary.dropped_runs:
        say_wrapped(
            console,
            f"{summary.dropped_runs:,} more runs lost their events: the writer failed or fell behind.",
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


def _print_requests(console: Console, requests: list[Row], limit: int | None) -> bool:
    """Return whether any were left out."""
    columns: list[_Column] = [
        (">count", lambda row: f"{row['count']:,}"),
        *_latency_columns(console, "per_s"),
        (">in models", lambda row: percent(row["model_share"]) if row["calls"] else ""),
    ]
    return _print_latencies(console, "Requests", requests, columns, limit)


def _print_models(
    console: Console,
    models: list[Row],
    sections: list[Row],
    types: Mapping[int, list[Row]],
    limit: int | None,
) -> bool:
    """Return whether any were left out. `types` are those of each section."""
    columns: list[_Column] = [(">calls", lambda row: f"{row['calls']:,}")]
    columns += _latency_columns(console, "calls_per_s")
    is_split = any(model["group"] for model in models)
    if is_split and console.width >= WIDE_COLUMNS:
        costliest = {
            (section["model"], section["group"]): f"{operator_type(own[0])} {percent(own[0]['share'])}"
            for section in sorted(sections, key=lambda section: section["count"] or 0)
            if (own := types[section["section"]])
        }
        columns.append(("<costliest type", lambda row: costliest.get((row["model"], row["group"]), "")))
    is_cut = _print_latencies(console, "Models", models, columns, limit)
    for model in (
        [] if is_split else sorted(models, key=lambda row: -row["total_ns"])[: limit and _COSTS_SHOWN]
    ):
        say_wrapped(console, model["cost_text"])
    return is_cut


def _latency_columns(console: Console, rate: str) -> list[_Column]:
    def time(name: str) -> _Column:
        return f">{name}", lambda row: duration(row[f"{name}_ns"])

    columns = [time("median"), time("p99"), time("max")]
    if console.width >= WIDE_COLUMNS:
        columns.insert(1, time("p95"))
        columns.append((">per s", lambda row: f"{row[rate]:,.1f}" if row[rate] else ""))
    return [*columns, (">failed", lambda row: f"{row['failed']:,}" * bool(row["failed"]))]


def _print_latencies(
    console: Console, title: str, rows: list[Row], columns: list[_Column], limit: int | None
) -> bool:
    """Print all groups of the `limit` names with the most time, and return whether any were left out."""
    totals_ns: dict[str, int] = defaultdict(int)
    for row in rows:
        totals_ns[row["name"]] += row["total_ns"]
    names = sorted(totals_ns, key=lambda name: -totals_ns[name])[:limit]
    if shown := [row for row in rows if row["name"] in names]:
        columns = [(title, lambda row: row["name"]), ("<group", _group), *columns]
        filled = [(heading, cell) for heading, cell in columns if any(map(cell, shown))]
        console.print()
        cells = ([cell(row) for _, cell in filled] for row in shown)
        print_rows(console, [heading for heading, _ in filled], cells)
    if len(names) < len(totals_ns):
        say_wrapped(console, f"{len(totals_ns) - len(names):,} of {len(totals_ns):,} left out.")
    return len(names) < len(totals_ns)


def _group(row: Row) -> str:
    """A request's own name need not stand in its row twice."""
    return str(row["group"].removeprefix(f"request={row['name']}").removeprefix(", "))


def _print_heading(console: Console, sections: Sequence[Row], group: str) -> None:
    section = sections[0]
    warm, cold, failed = (
        sum(row[f"{state}_runs"] for row in sections) for state in ("warm", "cold", "failed")
    )
    name = section["name"] if section["model"] is None else f"{section['name']} (model {section['model']})"
    plan = f", {section['plan']} plan" if section["plan"] else ""
    plan += f", {group}" * bool(group)
    unused = sum(row["cold_runs"] for row in sections if row["warm_runs"])
    slow = sum(row["outlier_runs"] for row in sections if row["warm_runs"] > row["outlier_runs"])
    counts = {"cold": unused, "failed": failed, "slow": slow}
    left_out = [f"{count:,} {state}" for state, count in counts.items() if count]
    runs = f"{warm - slow:,} warm runs" if warm or not cold else f"{cold:,} cold runs"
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
    from sinks.analysis.facts import Shapes  # it needs pyarrow, which listing the commands must not load

    names = {section["model"]: section["name"] for section in sections if section["model"] is not None}
    console.print()
    say_wrapped(console, "Slowest requests (times of day in UTC)", "bold")
    for rank, row in enumerate(requests, 1):
        run = "a call" if row["run"] is None else f"run {row['run']}"
        run = row["name"] or run + (f" of {names[row['model']]}" if row["model"] in names else "")
        state = " (failed)" if row["failed"] else " (cold)" * row["cold"]
        began = row["time"][:23].replace("T", " ")
        say_wrapped(console, f"{rank}. {duration(row['duration_ns'])}: {run}{state} at {began}", "bold")
        facts = [f"pid {row['pid']} on {row['host']}"] if row["host"] is not None else []
        facts += [f"inputs {Shapes.of(row['input_shapes']).text}"] if row["input_shapes"] else []
        facts += [f"{name}={value}" for name, value in row["attributes"]]
        facts += [f"trace {row['trace_id']}"] if row["trace_id"] else []
        say_wrapped(console, "; ".join(facts), indent=_INDENT)
        if row["name"] is not None:
            parts = [
                f"{duration(part['duration_ns'])} in {counted(part['calls'], 'call')} of {part['name']}"
                for part in row["models"]
            ]
            parts.append(f"{duration(row['outside_ns'])} outside the models")
            say_wrapped(console, "; ".join(parts), indent=_INDENT)
        say_wrapped(console, row["cause"], indent=_INDENT)


def _print_groups(console: Console, sections: Sequence[Row]) -> None:
    """Print a row for each group of runs that are in no row of the models, such as training steps."""
    rows = [[row["group"], f"{row['count'] or 0:,}", *_times(row)] for row in sections]
    print_rows(console, ["Latency (µs)", ">runs", ">median", ">p95", ">p99"], rows)
