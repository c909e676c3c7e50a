"""Collects what a summary lacks: when runs happened, two full runs, and where slow runs lost time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sinks.analysis.histogram import Histogram, buckets_of
from sinks.analysis.identity import Models, OperatorKey
from sinks.analysis.report.bins import TimeBins
from sinks.analysis.runs import COLUMNS, Numbers, PlacedEvents
from sinks.arrow.catalog import Catalog, Row
from sinks.arrow.reader import Logs, read_event_batches
from sinks.arrow.schema import OPERATOR_KEY

_MAX_SPANS = 250


@dataclass(frozen=True)
class Timeline:
    run: int
    duration_ns: int
    spans: list[Row]
    """The longest spans in time order, each with `tag`, `duration_ns` and `start_ns` within the run."""
    span_count: int

    @classmethod
    def of(cls, events: PlacedEvents, invoke: int) -> Timeline:
        start_ns, duration_ns = events.numbers("start_ns"), events.numbers("duration_ns")
        # Models that this run called have invokes of their own, which begin inside this one.
        run, began_ns = events.numbers("run"), start_ns[events.owner] - start_ns[invoke]
        is_inside = (events.source == events.source[invoke]) & (run == run[invoke])
        is_inside &= (began_ns >= 0) & (began_ns <= duration_ns[invoke])
        rows = np.flatnonzero(is_inside & (events.is_operator | events.is_kernel))
        longest = rows[np.argsort(-duration_ns[rows])[:_MAX_SPANS]]
        kept = events.batch.select(["tag", "start_ns", "duration_ns"]).take(longest).sort_by("start_ns")
        spans = [span | {"start_ns": span["start_ns"] - int(start_ns[invoke])} for span in kept.to_pylist()]
        return cls(int(run[invoke]), int(duration_ns[invoke]), spans, len(rows))


class Study:
    """Details of the runs in one section of a summary. Its size does not grow with their number."""

    def __init__(self, section: Row, models: Models) -> None:
        self.section = section
        self.over_time = TimeBins()
        self.latency: Histogram | None = None
        self.typical: Timeline | None = None
        self.slowest: Timeline | None = None
        self.runs: Counter[bool] = Counter()
        """The number of runs, keyed by whether they were slow (above the 95th percentile)."""
        self.operators_ns: dict[bool, Counter[OperatorKey]] = {False: Counter(), True: Counter()}
        self._models = models

    def add(self, events: PlacedEvents, invokes: Numbers, wall_offset_ns: int) -> None:
        """Add the runs at rows `invokes`, which must be successful, of this section and from one source."""
        if self.section["warm_runs"]:
            invokes = invokes[~events.is_cold[invokes]]
        if not invokes.size:
            return
        durations_ns = events.numbers("duration_ns")[invokes]
        self.over_time.add(events.numbers("start_ns")[invokes] + wall_offset_ns, durations_ns)
        latency = Histogram.combined(buckets_of(durations_ns), np.ones_like(durations_ns), durations_ns)
        self.latency = self.latency + latency if self.latency else latency
        if not self.slowest or durations_ns.max() > self.slowest.duration_ns:
            self.slowest = Timeline.of(events, invokes[durations_ns.argmax()])
        median_ns = self.section["median_ns"]
        distances_ns = np.abs(durations_ns - median_ns)
        if not self.typical or distances_ns.min() < abs(self.typical.duration_ns - median_ns):
            self.typical = Timeline.of(events, invokes[distances_ns.argmin()])
        is_slow = durations_ns > self.section["p95_ns"]
        self._add_operators(events, invokes[is_slow], is_slow=True)
        self._add_operators(events, invokes[~is_slow], is_slow=False)

    def _add_operators(self, events: PlacedEvents, invokes: Numbers, *, is_slow: bool) -> None:
        self.runs[is_slow] += len(invokes)
        # Kernels lie inside operators where there are both, and would count twice.
        is_inside = np.isin(events.owner, invokes, kind="table")
        is_part = is_inside & events.is_operator
        if not is_part.any():
            is_part = is_inside & events.is_kernel
        parts = pa.table(events.batch.select(OPERATOR_KEY)).append_column("ns", pa.array(events.self_ns))
        sums = parts.filter(is_part).group_by(OPERATOR_KEY, use_threads=False).aggregate([("ns", "sum")])
        for row in sums.to_pylist():
            self.operators_ns[is_slow][self._models.operator_of(row)] += row["ns_sum"]


def study_runs(logs: Logs, catalog: Catalog, sections: Sequence[Row]) -> list[Study]:
    """Return a study for each section, made in one pass over the events."""
    models = Models(catalog)
    studies = [Study(section, models) for section in sections]
    timed = {(s.section["model"], s.section["plan"]): s for s in studies if s.section["count"]}
    for batch in read_event_batches(logs, (*COLUMNS, "start_ns")) if timed else ():
        if not batch.num_rows:
            continue
        events = PlacedEvents(batch)
        rows = np.flatnonzero(events.is_invoke & ~events.is_failed)
        key = ["source", "model", "plan"]
        invokes = pa.table(batch.select(key).take(rows)).append_column("row", pa.array(rows))
        groups = invokes.group_by(key, use_threads=False).aggregate([("row", "list")])
        for group, members in zip(groups.select(key).to_pylist(), groups["row_list"], strict=True):
            if study := timed.get((models.of(group["source"], group["model"]).number, group["plan"])):
                study.add(events, np.asarray(members.values), catalog.wall_offset_ns(group["source"]))
    return studies
