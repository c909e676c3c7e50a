"""Gathers what the page shows about one set of logs, with a section for each model and plan."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sinks.analysis.facts import invoke_rows, request_numbers
from sinks.analysis.histogram import Histogram, buckets_of
from sinks.analysis.identity import OPERATOR_COLUMNS, Models, OperatorKey, settings_of
from sinks.analysis.report import charts, wording
from sinks.analysis.report.charts import TimeBins, wall_times_ns
from sinks.analysis.report.timeline import Example, Timeline, flame_of, timeline_of
from sinks.analysis.report.wording import with_short_names
from sinks.analysis.runs import COLUMNS, Numbers, PlacedEvents
from sinks.analysis.selection import Selection, Sieve
from sinks.analysis.summary.tables import Summary, summarize
from sinks.arrow.catalog import Catalog, Row
from sinks.arrow.reader import Logs, read_catalog, read_counter_batches, read_event_batches
from sinks.arrow.schema import OPERATOR_KEY

_COLUMNS = tuple(dict.fromkeys((*COLUMNS, "start_ns", "thread", "detail")))


_MAX_SECTIONS = 8
_MAX_COUNTERS = 24
_EXPLAINED_REQUESTS = 20


def bin_counters(logs: Logs, catalog: Catalog) -> dict[tuple[str, str], TimeBins]:
    """Bin the finite values of each counter, keyed by (name, units), with all sources together."""
    counters: dict[tuple[str, str], TimeBins] = defaultdict(TimeBins)
    for batch in read_counter_batches(logs):
        batch = batch.filter(pc.is_finite(batch["value"]))
        readings = pa.table(batch).append_column("wall_ns", [wall_times_ns(batch, "time_ns", catalog)])
        groups = readings.group_by(["name", "units"], use_threads=False)
        series = groups.aggregate([("wall_ns", "list"), ("value", "list")])
        for at, key in enumerate(series.select(["name", "units"]).to_pylist()):
            times_ns, values = (
                np.asarray(series[name][at].values) for name in ("wall_ns_list", "value_list")
            )
            counters[key["name"], key["units"]].add(times_ns, values)
    return counters


class Study:
    """Details of the runs in one section of a summary. Its size does not grow with their number."""

    def __init__(self, section: Row, catalog: Catalog, models: Models) -> None:
        self.section = section
        self.over_time = TimeBins()
        self.latency: Histogram | None = None
        self.typical: Example | None = None
        self.slowest: Example | None = None
        self.slow_runs = 0
        """How many runs took longer than the 95th percentile."""
        self.slow_operators_ns: Counter[OperatorKey] = Counter()
        """Each operator's total time in those runs."""
        self._catalog, self._models = catalog, models

    def add(self, batch: pa.RecordBatch, rows: Numbers) -> None:
        """Add the runs whose `invoke` events are at `rows`. They must be successful and of this section."""
        if self.section["warm_runs"]:
            rows = rows[~batch["cold"].take(rows).fill_null(False).to_numpy(zero_copy_only=False)]
        if not rows.size:
            return
        invokes = batch.select(["source", "start_ns", "duration_ns"]).take(rows)
        durations_ns = invokes["duration_ns"].to_numpy()
        self.over_time.add(wall_times_ns(invokes, "start_ns", self._catalog), durations_ns)
        latency = Histogram.combined(buckets_of(durations_ns), np.ones_like(durations_ns), durations_ns)
        self.latency = self.latency + latency if self.latency else latency
        median_ns = self.section["median_ns"]
        slowest, typical = (
            Example(int(durations_ns[at]), batch, int(rows[at]))
            for at in (durations_ns.argmax(), np.abs(durations_ns - median_ns).argmin())
        )
        self.slowest = max(self.slowest or slowest, slowest, key=lambda run: run.duration_ns)
        self.typical = min(self.typical or typical, typical, key=lambda run: abs(run.duration_ns - median_ns))
        if (slow := rows[durations_ns > self.section["p95_ns"]]).size:
            self._add_slow_runs(batch, slow)

    def _add_slow_runs(self, batch: pa.RecordBatch, rows: Numbers) -> None:
        self.slow_runs += len(rows)
        # Placing events is the costly step, so it is done for the slow runs alone.
        request = request_numbers(batch)
        kept = np.flatnonzero(np.isin(request, request[rows], kind="table"))
        events = PlacedEvents(batch.take(kept))
        is_inside = np.isin(kept[events.owner], rows)
        is_part = is_inside & events.is_operator
        if not is_part.any():  # where there are both, kernels lie inside operators and would count twice
            is_part = is_inside & events.is_kernel
        parts = pa.table(events.batch.select(OPERATOR_KEY)).append_column("ns", pa.array(events.self_ns))
        sums = parts.filter(is_part).group_by(OPERATOR_KEY, use_threads=False).aggregate([("ns", "sum")])
        for row in sums.to_pylist():
            self.slow_operators_ns[self._models.operator_of(row)] += row["ns_sum"]


def study_runs(
    logs: Logs, select: Selection, catalog: Catalog, models: Models, sections: Sequence[Row]
) -> list[Study]:
    """Return a study for each section, made in one pass over the events."""
    studies = [Study(section, catalog, models) for section in sections]
    timed = {(s.section["model"], s.section["plan"]): s for s in studies if s.section["count"]}
    batches = read_event_batches(logs, _COLUMNS) if timed else ()
    for batch in map(Sieve(select, catalog, models).whole_runs, batches):
        for key, rows in _successful_runs(batch, models).items():
            if key in timed:
                timed[key].add(batch, np.concatenate(rows))
    return studies


def _successful_runs(batch: pa.RecordBatch, models: Models) -> dict[tuple[int | None, str], list[Numbers]]:
    """Return the rows of the `invoke` events that have no error, by model and plan."""
    rows, key = invoke_rows(batch), ["source", "model", "plan"]
    rows = rows[batch["status"].to_numpy()[rows] == 0]
    table = pa.table(batch.select(key).take(rows)).append_column("row", [rows])
    groups = table.group_by(key, use_threads=False).aggregate([("row", "list")])
    found: dict[tuple[int | None, str], list[Numbers]] = {}
    for group, members in zip(groups.select(key).to_pylist(), groups["row_list"], strict=True):
        model = models.of(group["source"], group["model"])
        found.setdefault((model.number, group["plan"]), []).append(np.asarray(members.values))
    return found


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
