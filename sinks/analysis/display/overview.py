"""Lays out a summary: advice first, and by default no more than one screen for a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from sinks.analysis.display.breakdown import COUNT, LAYER_ROWS, QUANTILES, add_breakdown, add_layers
from sinks.analysis.display.layout import WIDE_COLUMNS, Column, Layout
from sinks.analysis.facts import Shapes
from sinks.analysis.wording import Row, advice_lines, duration, grouped, operator_type, percent
from sinks.text import counted

__all__ = ["lay_out"]

_INDENT = "   "
_TABLES = "operators", "types", "kernels", "scopes", "layers"
_SCREEN_ROWS = 8
_COSTS_SHOWN = 3
_RUNS: list[Column] = [("Latency (µs)", "group", str), (">runs", "count", "{:,}".format), *QUANTILES]
_GENERATION: list[Column] = [
    ("Generation", "name", str),
    (">first token", "first_token_ns", duration),
    (">tokens/s", "tokens_per_second", "{:,.1f}".format),
]


def lay_out(
    summary: Mapping[str, Any],
    width: int,
    top: int | None = None,
    *,
    show_all: bool = False,
    by_layer: bool = False,
) -> Layout:
    """`summary` has the fields of a `Summary`. With `top`, a table has that many rows: the costliest.

    Groups are compared in one table, and the slowest requests take the place of the tables of operators,
    unless `top` or `show_all` asks for those.
    """
    layout, is_detailed = Layout(width), bool(show_all or top)
    sections, models, requests, slowest = (
        summary[name].to_pylist() for name in ("sections", "models", "requests", "slowest")
    )
    if not (sections or models or requests):
        layout.say("There are no observed runs.")
    for heading, *lines in advice_lines(summary["advice"].to_pylist()):
        layout.say(heading, "bold")
        for line in lines:
            layout.say(line, indent=_INDENT)
        layout.gap()
    for finding in summary["findings"]:
        layout.say(finding)
    tables = {name: grouped(summary[name].to_pylist(), lambda row: row["section"]) for name in _TABLES}
    limit = top or (None if show_all else _SCREEN_ROWS)
    _add_requests(layout, requests, limit)
    if is_detailed and summary["generation"].num_rows:
        layout.gap()
        layout.table(_GENERATION, summary["generation"].to_pylist())
    _add_models(layout, models, sections, tables["types"], limit)
    called = {model["model"] for model in models}
    for (model, plan), groups in grouped(sections, lambda row: (row["model"], row["plan"])).items():
        has_calls = model in called and plan != "training"
        if len(groups) > 1 and not has_calls:  # they are in no row of the models, as training steps are not
            _add_heading(layout, groups, "")
            layout.table(_RUNS, [row | {"count": row["count"] or 0} for row in groups])
        is_shown = len(groups) == 1 and not (slowest and has_calls)
        for section in groups if is_shown or is_detailed or by_layer else ():
            own = {name: rows[section["section"]] for name, rows in tables.items()}
            _add_heading(layout, [section], section["group"])
            if show_all or not (by_layer or has_calls):
                _add_latency(layout, section)
            if by_layer or (show_all and own["layers"]):
                add_layers(layout, own["layers"], top or (None if show_all else LAYER_ROWS))
            if show_all or (not by_layer and (top or not slowest)):
                add_breakdown(layout, section, own, top, show_all=show_all)
    if slowest:
        _add_slowest(layout, slowest, [*sections, *models])
    has_more = layout.is_cut and not is_detailed
    if summary["dropped_runs"] or summary["notes"] or has_more:
        layout.gap()
    if dropped := summary["dropped_runs"]:
        layout.say(f"{dropped:,} more runs lost their events: the writer failed or fell behind.")
    for note in summary["notes"]:
        layout.say(note, "bold")
    if has_more:
        layout.say("`optap summary` shows more with --all, --top N, --by layer or --slowest N.", "dim")
    return layout


def _add_requests(layout: Layout, requests: list[Row], limit: int | None) -> None:
    rows = [row if row["calls"] else row | {"model_share": None} for row in requests]
    columns = [COUNT, *_latency_columns(layout, "per_s"), (">in models", "model_share", percent)]
    _add_latencies(layout, "Requests", rows, columns, limit)


def _add_models(
    layout: Layout, models: list[Row], sections: list[Row], types: Mapping[int, list[Row]], limit: int | None
) -> None:
    """`types` are those of each section."""
    columns: list[Column] = [(">calls", "calls", "{:,}".format), *_latency_columns(layout, "calls_per_s")]
    is_split = any(model["group"] for model in models)
    if is_split and layout.width >= WIDE_COLUMNS:
        costliest = {
            (section["model"], section["group"]): f"{operator_type(own[0])} {percent(own[0]['share'])}"
            for section in sorted(sections, key=lambda section: section["count"] or 0)
            if (own := types[section["section"]])
        }
        models = [row | {"costliest": costliest.get((row["model"], row["group"]))} for row in models]
        columns.append(("<costliest type", "costliest", str))
    _add_latencies(layout, "Models", models, columns, limit)
    if not is_split:
        for model in sorted(models, key=lambda row: -row["total_ns"])[: limit and _COSTS_SHOWN]:
            layout.say(model["cost_text"])


def _latency_columns(layout: Layout, rate: str) -> list[Column]:
    columns: list[Column] = [(f">{name}", f"{name}_ns", duration) for name in ("median", "p99", "max")]
    if layout.width >= WIDE_COLUMNS:
        columns.insert(1, (">p95", "p95_ns", duration))
        columns.append((">per s", rate, "{:,.1f}".format))
    return [*columns, (">failed", "failed", lambda count: f"{count:,}" if count else "")]


def _add_latencies(
    layout: Layout, title: str, rows: list[Row], columns: list[Column], limit: int | None
) -> None:
    """Add all groups of the `limit` names with the most time."""
    totals_ns: Counter[str] = Counter()
    for row in rows:
        totals_ns[row["name"]] += row["total_ns"]
    names = dict(totals_ns.most_common(limit))
    # A request's own name need not stand in its row twice.
    shown = [
        row | {"group": row["group"].removeprefix(f"request={row['name']}").removeprefix(", ")}
        for row in rows
        if row["name"] in names
    ]
    if shown:
        layout.gap()
        layout.table([(title, "name", str), ("<group", "group", str), *columns], shown)
    if left_out := len(totals_ns) - len(names):
        layout.is_cut = True
        layout.say(f"{left_out:,} of {len(totals_ns):,} left out.")


def _add_heading(layout: Layout, sections: Sequence[Row], group: str) -> None:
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
    runs = counted(warm - slow, "warm run") if warm or not cold else counted(cold, "cold run")
    layout.gap()
    layout.say(f"{name}{plan}: {runs}" + f"; {' and '.join(left_out)} left out" * bool(left_out), "bold")
    if cold and not warm:
        is_twin = section["plan"].startswith(("stepwise", "tapped", "kernels"))
        advice = "Sample in bursts: Every(400, burst=4)." if is_twin else "Observe more runs."
        layout.say(f"No run was warm, so these times are too high. {advice}")


def _add_latency(layout: Layout, section: Row) -> None:
    if section["count"]:
        rows: list[Row] = [section | {"group": "observed"}]
        if section["felt_median_ns"]:
            rows.append({"group": "with observers' hooks", "median_ns": section["felt_median_ns"]})
        if section["unobserved_count"]:
            rows[-1]["ratio"] = rows[-1]["median_ns"] / max(1, section["unobserved_median_ns"])
            rows.append(
                {"group": "unobserved"} | {key: section[f"unobserved_{key}"] for _, key, _ in _RUNS[1:]}
            )
        layout.table([*_RUNS, (">of unobserved", "ratio", "{:.2f} x".format)], rows)
    if failed := section["unobserved_failed_runs"]:
        layout.say(f"{failed:,} of the unobserved runs failed, and are not in these times.")


def _add_slowest(layout: Layout, requests: Sequence[Row], sections: Sequence[Row]) -> None:
    names = {section["model"]: section["name"] for section in sections if section["model"] is not None}
    layout.gap()
    layout.say("Slowest requests (times of day in UTC)", "bold")
    for rank, row in enumerate(requests, 1):
        run = "a call" if row["run"] is None else f"run {row['run']}"
        run = row["name"] or run + (f" of {names[row['model']]}" if row["model"] in names else "")
        state = " (failed)" if row["failed"] else " (cold)" * row["cold"]
        began = row["time"][:23].replace("T", " ")
        layout.say(f"{rank}. {duration(row['duration_ns'])}: {run}{state} at {began}", "bold")
        facts = [f"pid {row['pid']} on {row['host']}"] if row["host"] is not None else []
        facts += [f"inputs {Shapes.of(row['input_shapes']).text}"] if row["input_shapes"] else []
        facts += [f"{name}={value}" for name, value in row["attributes"]]
        facts += [f"trace {row['trace_id']}"] if row["trace_id"] else []
        layout.say("; ".join(facts), indent=_INDENT)
        if row["name"] is not None:
            parts = [
                f"{duration(part['duration_ns'])} in {counted(part['calls'], 'call')} of {part['name']}"
                for part in row["models"]
            ]
            parts.append(f"{duration(row['outside_ns'])} outside the models")
            layout.say("; ".join(parts), indent=_INDENT)
        layout.say(row["cause"], indent=_INDENT)
