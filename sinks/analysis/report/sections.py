"""Gathers what the page shows about one set of logs, with a section for each model and plan."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sinks.analysis.histogram import Histogram, Histograms, buckets_of
from sinks.analysis.identity import OPERATOR_COLUMNS, OperatorKey, settings_of
from sinks.analysis.report import charts, wording
from sinks.analysis.report.charts import TimeBins
from sinks.analysis.report.timeline import Example, Timeline, flame_of, timeline_of
from sinks.analysis.report.wording import with_short_names
from sinks.analysis.runs import NOBODY, Numbers, PlacedEvents
from sinks.analysis.scan import Log
from sinks.analysis.summary.tables import Summary, summary_of
from sinks.analysis.summary.totals import Kind, Series, SummaryTotals
from sinks.arrow.catalog import Catalog, Row
from sinks.arrow.reader import read_counter_batches

_BUCKETS_PER_EXAMPLE = 4


_MAX_SECTIONS = 8
_MAX_COUNTERS = 24
_EXPLAINED_REQUESTS = 20


class _Runs:
    """When the successful runs of one model, plan and coldness happened, and a few of them whole."""

    def __init__(self) -> None:
        self.over_time = TimeBins()
        self.slowest: Example | None = None
        self.middling: dict[int, Example] = {}
        """The median run of each batch. Of those whose durations differ by a few percent, one is kept."""

    def add(self, batch: pa.RecordBatch, rows: Numbers, starts_ns: Numbers) -> None:
        """Add the runs whose `invoke` events are at `rows`."""
        durations_ns = batch["duration_ns"].to_numpy()[rows]
        self.over_time.add(starts_ns, durations_ns)
        if not self.slowest or durations_ns.max() > self.slowest.duration_ns:
            self.slowest = Example.at(batch, int(rows[durations_ns.argmax()]))
        middle = durations_ns.argsort(kind="stable")[(len(rows) - 1) // 2]
        if (key := int(buckets_of(durations_ns)[middle]) // _BUCKETS_PER_EXAMPLE) not in self.middling:
            self.middling[key] = Example.at(batch, int(rows[middle]))

    def merge(self, other: _Runs) -> None:
        self.over_time.merge(other.over_time)
        self.slowest = max(filter(None, (self.slowest, other.slowest)), key=lambda run: run.duration_ns)
        self.middling = other.middling | self.middling


class Study(SummaryTotals):
    """The tally of a report: a summary's, and when runs happened, examples, and where slow runs lost time."""

    def __init__(self, log: Log, sums_amounts: bool) -> None:
        super().__init__(log, slowest=_EXPLAINED_REQUESTS, sums_amounts=sums_amounts)
        self.columns = (*self.columns, "thread")
        self.details: dict[tuple[int | None, str, bool], _Runs] = defaultdict(_Runs)
        self.by_latency = Histograms[Series]()
        """Each series' time, in the buckets of its runs' latencies, since p95 is known only at the end."""

    def add(self, events: PlacedEvents) -> Numbers:
        number, starts_ns = super().add(events), self.log.wall_times_ns(events.batch, "start_ns")
        for (model, plan, is_cold), rows in events.successful_runs(self.log.models).items():
            self.details[model.number, plan, is_cold].add(events.batch, rows, starts_ns[rows])
        rows = np.flatnonzero((number != NOBODY) & events.is_invoke[events.owner])
        own_numbers = np.array(list(map(self.by_latency.number, self.histograms.keys)), np.int64)
        latencies_ns = events.numbers("duration_ns")[events.owner[rows]]
        self.by_latency.count(own_numbers[number[rows]], latencies_ns, events.self_ns[rows])
        return number

    def compact(self) -> None:
        super().compact()
        self.by_latency.compact()

    def merge(self, other: Self) -> None:
        super().merge(other)
        self.by_latency.merge(other.by_latency)
        for key, runs in other.details.items():
            self.details[key].merge(runs)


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


def describe(study: Study) -> Described:
    summary = summary_of(study)
    plans = Counter(summary.sections["model"].to_pylist())
    overview = [
        row
        | {"title": wording.title_of(row), "how": wording.plan_in_words(row["plan"])}
        | {"has_other_plans": plans[row["model"]] > 1}
        for row in summary.sections.to_pylist()
    ]
    overview.sort(key=lambda row: -(row["count"] or 0) * (row["mean_ns"] or 0))
    sections = [_section(row, study, summary) for row in overview[:_MAX_SECTIONS]]
    titles = {row["model"]: row["name"] for row in overview if row["model"] is not None}
    requests = [
        row | {"title": titles.get(row["model"], ""), "attributes": dict(row["attributes"] or ())}
        for row in summary.slowest.to_pylist()
    ]
    counters: list[tuple[str, charts.Chart]] = []
    rest = []
    for (name, unit), bins in sorted(_binned_counters(study.log).items()):
        low, high = bins.lows.min(), bins.highs.max()
        if low < high and len(bins.counts) > 2 and len(counters) < _MAX_COUNTERS:
            counters.append((name, charts.counter_over_time(bins, unit)))
        else:
            rest.append(
                {"name": name, "unit": unit, "low": low, "high": high, "count": int(bins.counts.sum())}
            )
    return Described(summary, study.log.catalog, overview, sections, requests, counters, rest)


def _section(overview: Row, study: Study, summary: Summary) -> Row:
    section: Row = overview | {"properties": settings_of(overview["properties"])}
    for name in ("operators", "types", "kernels", "scopes", "layers", "sizes"):
        section[name] = getattr(summary, name).filter(pc.field("section") == section["section"]).to_pylist()
    for name in ("operators", "kernels"):
        section[name] = with_short_names(section[name])
    section["cost"] = wording.cost_of_observing(section)
    section |= {"flame": None, "over_time": None, "by_size": None, "slow": []}
    key = section["model"], section["plan"], not section["warm_runs"]
    if section["count"] and (runs := study.details.get(key)) and runs.slowest:
        times = {
            series: histogram
            for series, histogram in study.by_latency.by_key().items()
            if (series.owner.number, series.plan, series.is_cold) == key and not series.is_failed
        }
        latency = Histogram.total([times[series] for series in times if series.kind == Kind.RUN])
        typical = min(runs.middling.values(), key=lambda run: abs(run.duration_ns - section["median_ns"]))
        parts = {
            tuple(row[column] for column in OPERATOR_COLUMNS): row
            | {"usual_ns": row["median_ns"] * row["count"] / section["count"]}
            for row in section["operators"] or section["kernels"]
        }
        section["over_time"] = charts.latency_over_time(runs.over_time)
        section["distribution"] = charts.distribution(latency)
        if len(section["sizes"]) > 1:
            section["by_size"] = charts.latency_by_size(section["sizes"])
        if section["layers"]:
            section["flame"] = flame_of(section, section["layers"], section["operators"])
        section["typical"] = timeline_of(typical, parts, study.log)
        section["slowest"] = timeline_of(runs.slowest, parts, study.log)
        section["cause"] = _cause(section["slowest"], summary)
        section |= _slow_runs(section, latency, times, parts)
    for name in ("operators", "types", "kernels", "scopes"):
        section[name].sort(key=lambda row: -row["mean_ns"] * row["count"])
    section["layers"] = [row for row in section["layers"] if row["per_run_ns"]]
    return section


def _cause(timeline: Timeline, summary: Summary) -> str:
    """Return the cause of the request, if it is among the slowest and the timeline shows all of it."""
    is_same = (pc.field("source") == timeline.run["source"]) & (pc.field("run") == timeline.run["run"])
    is_same &= pc.field("duration_ns") <= timeline.axis.high
    return next(iter(summary.slowest.filter(is_same)["cause"].to_pylist()), "")


def _slow_runs(
    section: Row, latency: Histogram, times: Mapping[Series, Histogram], parts: Mapping[OperatorKey, Row]
) -> Row:
    """Count the runs above p95, and list the operators whose mean time is higher there than in the others."""
    is_slow = latency.sums_ns // latency.counts > section["p95_ns"]
    slow_runs, other_runs = int(latency.counts[is_slow].sum()), int(latency.counts[~is_slow].sum())
    # Where there are both, kernels lie inside operators and would count twice.
    kind = Kind.OPERATOR if section["operators"] else Kind.KERNEL
    totals_ns: Counter[OperatorKey] = Counter()
    for series, histogram in times.items():
        if series.kind == kind:
            key = series.model.number, series.subgraph, series.position, series.phase, series.type
            totals_ns[key] += int(
                histogram.sums_ns[np.isin(histogram.buckets, latency.buckets[is_slow])].sum()
            )
    rows = []
    for key, operator in parts.items() if slow_runs and other_runs else ():
        slow_ns = totals_ns[key] / slow_runs
        other_ns = max(0, operator["mean_ns"] * operator["count"] - totals_ns[key]) / other_runs
        if slow_ns > other_ns:
            means = {"other_ns": other_ns, "slow_ns": slow_ns, "excess_ns": slow_ns - other_ns}
            rows.append(operator | means | {"ratio": slow_ns / other_ns if other_ns else None})
    return {"slow_runs": slow_runs, "slow": sorted(rows, key=lambda row: -row["excess_ns"])}


def _binned_counters(log: Log) -> dict[tuple[str, str], TimeBins]:
    """Bin the finite values of each counter, keyed by (name, units), with all sources together."""
    counters: dict[tuple[str, str], TimeBins] = defaultdict(TimeBins)
    for batch in read_counter_batches(log.paths):
        batch = batch.filter(pc.is_finite(batch["value"]))
        readings = pa.table(batch).append_column("wall_ns", [log.wall_times_ns(batch, "time_ns")])
        groups = readings.group_by(["name", "units"], use_threads=False)
        series = groups.aggregate([("wall_ns", "list"), ("value", "list")])
        for at, key in enumerate(series.select(["name", "units"]).to_pylist()):
            times_ns, values = (
                np.asarray(series[name][at].values) for name in ("wall_ns_list", "value_list")
            )
            counters[key["name"], key["units"]].add(times_ns, values)
    return counters
