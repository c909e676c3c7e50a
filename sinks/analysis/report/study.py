"""Collects what a summary lacks: when runs happened, two whole runs, and where slow runs lost time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sinks.analysis.facts import invoke_rows, request_numbers
from sinks.analysis.histogram import Histogram, buckets_of
from sinks.analysis.identity import Models, OperatorKey
from sinks.analysis.report.bins import TimeBins, wall_times_ns
from sinks.analysis.runs import COLUMNS, Numbers, PlacedEvents
from sinks.analysis.selection import Selection, Sieve
from sinks.arrow.catalog import Catalog, Row
from sinks.arrow.reader import Logs, read_event_batches
from sinks.arrow.schema import OPERATOR_KEY

_COLUMNS = tuple(dict.fromkeys((*COLUMNS, "start_ns", "thread", "detail")))


class Example(NamedTuple):
    """One run: its duration, and the row of its `invoke` event in a batch."""

    duration_ns: int
    batch: pa.RecordBatch
    row: int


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
