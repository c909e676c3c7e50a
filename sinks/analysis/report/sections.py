"""Gathers what the page shows about one set of logs, with a section for each model and plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow.compute as pc

from sinks.analysis.identity import OPERATOR_COLUMNS, Models, OperatorKey, settings_of
from sinks.analysis.report import charts, wording
from sinks.analysis.report.counters import bin_counters
from sinks.analysis.report.flame import flame_of
from sinks.analysis.report.names import with_short_names
from sinks.analysis.report.study import Study, study_runs
from sinks.analysis.report.timeline import Timeline, timeline_of
from sinks.analysis.selection import Selection
from sinks.analysis.summary.tables import Summary, summarize
from sinks.arrow.catalog import Catalog, Row
from sinks.arrow.reader import Logs, read_catalog

_MAX_SECTIONS = 8
_MAX_COUNTERS = 24
_EXPLAINED_REQUESTS = 20


@dataclass(frozen=True)
class Described:
    summary: Summary
    catalog: Catalog
    overview: list[Row]
    """Every section of the summary, the one with the most time first."""
    sections: list[Row]
    """The first of those, with their tables and charts."""
    requests: list[Row]
    """The slowest requests."""
    counters: list[tuple[str, charts.Chart]]
    steady_counters: list[Row]
    """The counters that get no chart, as they never moved, were hardly read or are too many."""


def describe(logs: Logs, select: Selection) -> Described:
    summary = summarize(logs, select=select, slowest=_EXPLAINED_REQUESTS)
    catalog = read_catalog(logs, counts=False)
    models = Models(catalog)
    plans = Counter(summary.sections["model"].to_pylist())
    overview = [
        row
        | {"title": wording.title_of(row), "how": wording.plan_in_words(row["plan"])}
        | {"has_other_plans": plans[row["model"]] > 1}
        for row in summary.sections.to_pylist()
    ]
    overview.sort(key=lambda row: -(row["count"] or 0) * (row["mean_ns"] or 0))
    studies = study_runs(logs, select, catalog, models, overview[:_MAX_SECTIONS])
    sections = [_section(study, summary, catalog, models) for study in studies]
    titles = {row["model"]: row["name"] for row in overview if row["model"] is not None}
    requests = [
        row | {"title": titles.get(row["model"], ""), "attributes": dict(row["attributes"] or ())}
        for row in summary.slowest.to_pylist()
    ]
    counters: list[tuple[str, charts.Chart]] = []
    rest = []
    for (name, unit), bins in sorted(bin_counters(logs, catalog).items()):
        low, high = bins.lows.min(), bins.highs.max()
        if low < high and len(bins.counts) > 2 and len(counters) < _MAX_COUNTERS:
            counters.append((name, charts.counter_over_time(bins, unit)))
        else:
            rest.append(
                {"name": name, "unit": unit, "low": low, "high": high, "count": int(bins.counts.sum())}
            )
    return Described(summary, catalog, overview, sections, requests, counters, rest)


def _section(study: Study, summary: Summary, catalog: Catalog, models: Models) -> Row:
    section: Row = study.section | {"properties": settings_of(study.section["properties"])}
    for name in ("operators", "types", "kernels", "scopes", "layers", "sizes"):
        section[name] = getattr(summary, name).filter(pc.field("section") == section["section"]).to_pylist()
    for name in ("operators", "kernels"):
        section[name] = with_short_names(section[name])
    section["cost"] = wording.cost_of_observing(section)
    section |= {"flame": None, "over_time": None, "by_size": None, "slow": []}
    if study.latency and study.typical and study.slowest:
        parts = {
            tuple(row[column] for column in OPERATOR_COLUMNS): row
            | {"usual_ns": row["median_ns"] * row["count"] / section["count"]}
            for row in section["operators"] or section["kernels"]
        }
        section["over_time"] = charts.latency_over_time(study.over_time)
        section["distribution"] = charts.distribution(study.latency)
        if len(section["sizes"]) > 1:
            section["by_size"] = charts.latency_by_size(section["sizes"])
        if section["layers"]:
            section["flame"] = flame_of(section, section["layers"], section["operators"])
        section["typical"] = timeline_of(study.typical, parts, catalog, models)
        section["slowest"] = timeline_of(study.slowest, parts, catalog, models)
        section["cause"] = _cause(section["slowest"], summary)
        section |= {"slow_runs": study.slow_runs, "slow": _slow_run_rows(study, parts)}
    for name in ("operators", "types", "kernels", "scopes"):
        section[name].sort(key=lambda row: -row["mean_ns"] * row["count"])
    section["layers"] = [row for row in section["layers"] if row["per_run_ns"]]
    return section


def _cause(timeline: Timeline, summary: Summary) -> str:
    """Return the cause of the request, if it is among the slowest and the timeline shows all of it."""
    is_same = (pc.field("source") == timeline.run["source"]) & (pc.field("run") == timeline.run["run"])
    is_same &= pc.field("duration_ns") <= timeline.axis.high
    return next(iter(summary.slowest.filter(is_same)["cause"].to_pylist()), "")


def _slow_run_rows(study: Study, parts: Mapping[OperatorKey, Row]) -> list[Row]:
    """Return each operator's mean time in slow runs and in the others, if it is higher there."""
    other_runs = study.section["count"] - study.slow_runs
    rows = []
    for key, operator in parts.items() if study.slow_runs and other_runs else ():
        total_ns = study.slow_operators_ns[key]
        slow_ns = total_ns / study.slow_runs
        other_ns = max(0, operator["mean_ns"] * operator["count"] - total_ns) / other_runs
        if slow_ns > other_ns:
            times = {"other_ns": other_ns, "slow_ns": slow_ns, "excess_ns": slow_ns - other_ns}
            rows.append(operator | times | {"ratio": slow_ns / other_ns if other_ns else None})
    return sorted(rows, key=lambda row: -row["excess_ns"])
