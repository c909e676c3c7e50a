"""Gathers what the page shows about some logs: their requests, and a section for each model and plan."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow.compute as pc

from sinks.analysis.histogram import Histogram, buckets_of
from sinks.analysis.identity import OPERATOR_COLUMNS, OperatorKey, settings_of
from sinks.analysis.report import charts, wording
from sinks.analysis.report.charts import TimeBins
from sinks.analysis.report.timeline import Example, Timeline, flame_of, timeline_of
from sinks.analysis.report.wording import with_short_names
from sinks.analysis.rows import Rows, Tally
from sinks.analysis.runs import COLUMNS, NOBODY, Columns, Numbers, PlacedEvents
from sinks.analysis.scan import Log
from sinks.analysis.summary.tables import Summary, summarize_with
from sinks.analysis.summary.totals import Kind, Series, SummaryTotals
from sinks.analysis.wording import time_of
from sinks.arrow.catalog import Catalog, Row
from sinks.arrow.reader import read_counter_batches

_BUCKETS_PER_EXAMPLE = 4
_MAX_SECTIONS = 8
_CHARTED_REQUESTS = 3
_MAX_SERIES = 1000
_SHOWN_SLACK = 1.25  # a caller waits a little longer than the events show
_MAX_COUNTERS = 24
_EXPLAINED_REQUESTS = 20


class _Runs:
    """When the successful runs of one model, plan and coldness happened, and a few of them whole."""

    def __init__(self) -> None:
        self.over_time = TimeBins()
        self.slowest: Example | None = None
        self.middling: dict[int, Example] = {}
        """The median run of each batch. Of those whose durations differ by a few percent, one is kept."""

    def add(self, events: PlacedEvents, rows: Numbers, starts_ns: Numbers) -> None:
        """Add the runs whose `invoke` events are at `rows`."""
        durations_ns = events.numbers("duration_ns")[rows]
        self.over_time.add(starts_ns, durations_ns)
        if not self.slowest or durations_ns.max() > self.slowest.duration_ns:
            self.slowest = Example.at(events.batch, int(rows[durations_ns.argmax()]))
        if (sampled := np.flatnonzero(~events.is_outlier[rows])).size:
            middle = sampled[durations_ns[sampled].argsort(kind="stable")[(len(sampled) - 1) // 2]]
            if (key := int(buckets_of(durations_ns)[middle]) // _BUCKETS_PER_EXAMPLE) not in self.middling:
                self.middling[key] = Example.at(events.batch, int(rows[middle]))

    def merge(self, other: _Runs) -> None:
        self.over_time.merge(other.over_time)
        self.slowest = max(filter(None, (self.slowest, other.slowest)), key=lambda run: run.duration_ns)
        self.middling = other.middling | self.middling


class _Examples(Tally):
    """The `_Runs` of each model's number, plan and coldness."""

    columns = (*COLUMNS, "start_ns", "thread", "detail")

    def __init__(self, log: Log) -> None:
        self._log = log
        self.runs: dict[tuple[int | None, str, bool], _Runs] = defaultdict(_Runs)

    def add(self, events: PlacedEvents) -> None:
        starts_ns = events.wall_ns(self._log.catalog)
        for (model, plan, is_cold), rows in events.successful_runs(self._log.models).items():
            self.runs[model.number, plan, is_cold].add(events, rows, starts_ns[rows])

    def merge(self, other: Self) -> None:
        for key, runs in other.runs.items():
            self.runs[key].merge(runs)


class _OverTime(Tally):
    """The latencies of requests by name, or of calls by model number, blockhood and coldness, over time."""

    def __init__(self, log: Log, table: str) -> None:
        self._log, self.table = log, table
        own = ("name",) if table == "requests" else ("model", "block", "cold")
        self.columns = ("source", "start_ns", "duration_ns", *own)
        self.bins: dict[Any, TimeBins] = defaultdict(TimeBins)

    def add(self, rows: Rows) -> None:
        if self.table == "requests":
            parts = rows.split("name")
        else:
            model, models = rows.models(self._log.models)
            parts = rows.split(
                (model, [each.number for each in models]), *map(rows.numbers, ("block", "cold"))
            )
        starts_ns, durations_ns = rows.wall_ns(self._log.catalog), rows.numbers("duration_ns")
        for key, own in parts:
            timed = own[starts_ns[own] != NOBODY]  # an older optap only counted some calls
            if timed.size and self._has_room(key):
                self.bins[key].add(starts_ns[timed], durations_ns[timed])

    def merge(self, other: _OverTime) -> None:
        for key in filter(self._has_room, other.bins):
            self.bins[key].merge(other.bins[key])

    def of_model(self, model: Row) -> TimeBins | None:
        """Return the bins of the calls that a model's figures are of."""
        is_block = not any((model["model"], False, is_cold) in self.bins for is_cold in (False, True))
        keys = [(model["model"], is_block, False)]
        keys += [(model["model"], is_block, True)] * (not model.get("is_first_left_out"))
        total = TimeBins()
        for bins in filter(None, map(self.bins.get, keys)):
            total.merge(bins)
        return total if len(total.counts) else None

    def _has_room(self, key: object) -> bool:
        return key in self.bins or len(self.bins) < _MAX_SERIES


@dataclass(frozen=True)
class Described:
    summary: Summary
    catalog: Catalog
    models: list[Row]
    """The figures of each model's calls, the one with the most time first."""
    sections: list[Row]
    """Those of the costliest models, with their tables and charts. A model's first one has its `calls`."""
    hidden_sections: int
    request_charts: list[tuple[str, charts.Chart, charts.Chart]]
    """For the costliest names, the latency over time and its distribution."""
    slowest: list[Row]
    counters: list[tuple[str, charts.Chart]]
    steady_counters: list[Row]
    """The counters that get no chart, as they never moved, were hardly read or are too many."""


def describe(log: Log, *makers: Callable[[Log], Tally]) -> tuple[Described, list[Any]]:
    """Read a log for the page. The `makers` get their tallies filled in the same pass."""
    over_time = (partial(_OverTime, table=table) for table in ("calls", "requests"))
    summary, tallies = summarize_with(log, _Examples, *over_time, *makers, slowest=_EXPLAINED_REQUESTS)
    events, calls, requests, examples, calls_over_time, requests_over_time, *others = tallies
    models = sorted(calls.rows(), key=lambda row: -row["total_ns"])
    for model in models:
        model["title"] = "Whole requests" if model["model"] is None else model["name"]
    overview = _overview(summary, models)
    sections = [_section(row, events, examples, summary) for row in overview[:_MAX_SECTIONS]]
    for section in sections:
        if model := section["calls"]:
            bins, latency = calls_over_time.of_model(model), calls.latency(model["model"])
            section["over_time"] = bins and charts.latency_over_time(bins)
            section |= {"distribution": charts.distribution(latency), "sizes": model["sizes"]}
        elif any(model["model"] == section["model"] for model in models):
            section["distribution"] = None  # the model's first section has the charts
        section["by_size"] = charts.latency_by_size(section["sizes"]) if section["sizes"][1:] else None
    request_charts = [
        (
            name,
            charts.latency_over_time(bins, "request"),
            charts.distribution(requests.latency(name), "request"),
        )
        for name in summary.requests["name"].to_pylist()[:_CHARTED_REQUESTS]
        if (bins := requests_over_time.bins.get((name,)))
    ]
    titles = {row["model"]: row["name"] for row in overview if row["model"] is not None}
    slowest = [
        row
        | {"title": row["name"] or titles.get(row["model"], ""), "attributes": dict(row["attributes"] or ())}
        for row in summary.slowest.to_pylist()
    ]
    hidden = len(overview) - len(sections)
    return Described(
        summary, log.catalog, models, sections, hidden, request_charts, slowest, *_counters(log)
    ), others


def _overview(summary: Summary, models: list[Row]) -> list[Row]:
    """Return the sections in the order of the page. A model that has only calls gets an empty one."""
    rows: list[Row] = summary.sections.to_pylist()
    with_events = {row["model"] for row in rows}
    for model in models:
        if model["model"] not in with_events:
            own = {name: model[name] for name in ("model", "name", "hash")}
            own |= {"section": len(rows), "plan": "", "properties": "{}"}
            own |= {"warm_runs": 0, "cold_runs": 0, "failed_runs": 0}
            rows.append(dict.fromkeys(summary.sections.column_names) | own)
    plans, unplaced = Counter(row["model"] for row in rows), {model["model"]: model for model in models}
    ranks = {number: rank for rank, number in enumerate(unplaced)}
    rows.sort(key=lambda row: (ranks.get(row["model"], -1), -(row["count"] or 0) * (row["mean_ns"] or 0)))
    for row in rows:
        row |= {"calls": unplaced.pop(row["model"], None), "has_other_plans": plans[row["model"]] > 1}
        row |= {"title": wording.title_of(row), "how": wording.plan_in_words(row["plan"])}
    return rows


def _counters(log: Log) -> tuple[list[tuple[str, charts.Chart]], list[Row]]:
    counters: list[tuple[str, charts.Chart]] = []
    rest = []
    for (name, unit), bins in sorted(_binned_counters(log).items()):
        low, high = bins.lows.min(), bins.highs.max()
        if low < high and len(bins.counts) > 2 and len(counters) < _MAX_COUNTERS:
            counters.append((name, charts.counter_over_time(bins, unit)))
        else:
            rest.append(
                {"name": name, "unit": unit, "low": low, "high": high, "count": int(bins.counts.sum())}
            )
    return counters, rest


def _section(overview: Row, events: SummaryTotals, examples: _Examples, summary: Summary) -> Row:
    section: Row = overview | {"properties": settings_of(overview["properties"])}
    for name in ("operators", "types", "kernels", "scopes", "layers", "sizes"):
        section[name] = getattr(summary, name).filter(pc.field("section") == section["section"]).to_pylist()
    for name in ("operators", "kernels"):
        section[name] = with_short_names(section[name])
    section |= {"flame": None, "over_time": None, "distribution": None, "slowest": None, "slow": []}
    key = section["model"], section["plan"], not section["warm_runs"]
    if section["count"] and (runs := examples.runs.get(key)) and runs.slowest:
        times = {
            series: histogram
            for series, histogram in events.time_by_latency.by_key.items()
            if (series.owner.number, series.plan, series.is_cold) == key and not series.is_failed
        }
        latency = Histogram.total([times[series] for series in times if series.kind == Kind.RUN])
        middling = runs.middling.values() or [runs.slowest]
        typical = min(middling, key=lambda run: abs(run.duration_ns - section["median_ns"]))
        parts = {
            tuple(row[column] for column in OPERATOR_COLUMNS): row
            | {"usual_ns": row["median_ns"] * row["count"] / section["count"]}
            for row in section["operators"] or section["kernels"]
        }
        section["over_time"] = charts.latency_over_time(runs.over_time)
        section["distribution"] = charts.distribution(latency)
        if section["layers"]:
            section["flame"] = flame_of(section, section["layers"], section["operators"])
        section["typical"] = timeline_of(typical, parts, events.log)
        section["slowest"] = timeline_of(runs.slowest, parts, events.log)
        section["cause"] = _cause(section["slowest"], summary)
        section |= _slow_runs(section, latency, times, parts)
    for name in ("operators", "types", "kernels", "scopes"):
        section[name].sort(key=time_of, reverse=True)
    section["layers"] = [row for row in section["layers"] if row["per_run_ns"]]
    return section


def _cause(timeline: Timeline, summary: Summary) -> str:
    """Return the cause of the request, if it is among the slowest and the timeline shows all of it."""
    is_same = (pc.field("source") == timeline.run["source"]) & (pc.field("run") == timeline.run["run"])
    is_same &= pc.field("duration_ns") <= round(_SHOWN_SLACK * timeline.axis.high)
    return next(iter(summary.slowest.filter(is_same)["cause"].to_pylist()), "")


def _slow_runs(
    section: Row, latency: Histogram, times: Mapping[Series, Histogram], parts: Mapping[OperatorKey, Row]
) -> Row:
    """Count the runs above p95, and list the operators whose mean time is higher there than in the others."""
    is_slow = latency.sums_ns // latency.counts > section["p95_ns"]
    slow_runs, other_runs = int(latency.counts[is_slow].sum()), int(latency.counts[~is_slow].sum())
    # Where there are both, kernels lie inside operators and would count twice.
    kind = Kind.OPERATOR if section["operators"] else Kind.KERNEL
    slow_totals_ns, other_totals_ns = Counter[OperatorKey](), Counter[OperatorKey]()
    for series, histogram in times.items():
        if series.kind == kind:
            key = series.model.number, series.subgraph, series.position, series.phase, series.type
            is_in_slow_run = np.isin(histogram.buckets, latency.buckets[is_slow])
            slow_totals_ns[key] += int(histogram.sums_ns[is_in_slow_run].sum())
            other_totals_ns[key] += int(histogram.sums_ns[~is_in_slow_run].sum())
    rows = []
    for key, operator in parts.items() if slow_runs and other_runs else ():
        slow_ns, other_ns = slow_totals_ns[key] / slow_runs, other_totals_ns[key] / other_runs
        if slow_ns > other_ns:
            means = {"other_ns": other_ns, "slow_ns": slow_ns, "excess_ns": slow_ns - other_ns}
            rows.append(operator | means | {"ratio": slow_ns / other_ns if other_ns else None})
    return {"runs_above_p95": slow_runs, "slow": sorted(rows, key=lambda row: -row["excess_ns"])}


def _binned_counters(log: Log) -> dict[tuple[str, str], TimeBins]:
    """Bin the finite values of each counter, keyed by (name, units), with all sources together."""
    counters: dict[tuple[str, str], TimeBins] = defaultdict(TimeBins)
    for batch in read_counter_batches(log.paths):
        readings = Columns(batch.filter(pc.is_finite(batch["value"])))
        times_ns, values = readings.wall_ns(log.catalog, "time_ns"), readings.numbers("value")
        for (name, units), own in readings.split("name", "units"):
            counters[name, units].add(times_ns[own], values[own])
    return counters
