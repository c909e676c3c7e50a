"""What a diff reads of one log: whole runs, the yardstick, and a bounded sample of operator times."""

from __future__ import annotations

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sinks.analysis.identity import ModelIdentity, Models
from sinks.analysis.runs import COLUMNS, Numbers, PlacedEvents
from sinks.arrow.catalog import Catalog, Row
from sinks.arrow.reader import Logs, as_list, read_catalog, read_counter_batches, read_event_batches
from sinks.arrow.schema import OPERATOR_KEY
from sinks.yardstick import COUNTERS

MAX_RUNS = 1000


class Operator(NamedTuple):
    subgraph: int
    position: int
    phase: str
    type: str


class Description(NamedTuple):
    name: str
    output_shapes: str


@dataclass
class Sample:
    """Runs of one model in one plan, all warm or all cold."""

    offered_runs: int = 0
    operators: dict[Operator, Description] = field(default_factory=dict)
    columns: dict[Operator, int] = field(default_factory=dict)
    runs: dict[int, tuple[Numbers, Numbers]] = field(default_factory=dict)
    """For each place in the reservoir, the self time and the number of calls in each column."""

    def ticks_ns(self, operators: Sequence[Operator]) -> Numbers:
        """Return the resolution of each operator's times: 1000 if all are whole microseconds, or else 1."""
        return np.where((self._totals(operators)[0] % 1000).any(axis=0), 1, 1000)

    def matrices(self, operators: Sequence[Operator]) -> tuple[Numbers, Numbers]:
        """Return two run-by-operator matrices: mean time per call (NaN if none) and number of calls."""
        total_ns, calls = self._totals(operators)
        # A call too short for its clock counts as one tick, so that it has a logarithm.
        call_ns = np.maximum(total_ns / np.maximum(calls, 1), self.ticks_ns(operators))
        return np.where(calls > 0, call_ns, np.nan), calls

    def _totals(self, operators: Sequence[Operator]) -> tuple[Numbers, Numbers]:
        total_ns, calls = np.zeros((2, len(self.runs), len(self.columns)))
        for row, (run_ns, run_calls) in self.runs.items():
            total_ns[row, : len(run_ns)], calls[row, : len(run_calls)] = run_ns, run_calls
        wanted = [self.columns[operator] for operator in operators]
        return total_ns[:, wanted], calls[:, wanted]

    def operators_that_ran(self) -> dict[Operator, Description]:
        """Return the operators that appear in the kept runs, in the order they were first seen."""
        ordered = list(self.operators)
        calls = self.matrices(ordered)[1].sum(axis=0)
        return {op: self.operators[op] for op, count in zip(ordered, calls, strict=True) if count}

    def put(self, place: int, keys: list[Row], self_ns: Numbers, catalog: Catalog) -> None:
        columns = []
        for key in keys:
            operator = Operator(key["metadata2"], key["metadata1"], key["phase"] or "", key["tag"])
            if operator not in self.columns:
                row = catalog.row("operators", *key.values())
                self.columns[operator] = len(self.columns)
                self.operators[operator] = Description(row.get("name", ""), str(row.get("output_shapes", [])))
            columns.append(self.columns[operator])
        self.runs[place] = np.bincount(columns, self_ns), np.bincount(columns)


class Kind(NamedTuple):
    """Runs are like each other only within one kind."""

    plan: str
    is_cold: bool = False

    def __str__(self) -> str:
        named = self.plan and self != UNOBSERVED
        return f"{'cold ' * self.is_cold}{self.plan or 'observed'}{'-plan' if named else ''} runs"


UNOBSERVED = Kind("unobserved")


@dataclass
class ModelRuns:
    """The successful runs of one model in one log."""

    samples: dict[Kind, Sample] = field(default_factory=dict)
    latencies_ns: dict[Kind, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    """How many whole runs took each time."""
    sources: set[str] = field(default_factory=set)
    yardstick_ns: dict[str, list[float]] = field(default_factory=dict)
    """The readings of each of the yardstick's counters. It is empty unless every source has them."""

    def count(self, kind: Kind) -> int:
        return self.latencies_ns[kind].total() if kind in self.latencies_ns else 0


def read_runs(logs: Logs) -> dict[ModelIdentity, ModelRuns]:
    """Count every whole run, and keep the operator times of up to `MAX_RUNS` runs of each model and kind."""
    logs = as_list(logs)
    reader = _Reader(read_catalog(logs))
    for batch in read_event_batches(logs, COLUMNS):
        if batch.num_rows:
            reader.add_events(batch)
    readings: dict[tuple[str, str], list[float]] = defaultdict(list)
    for batch in read_counter_batches(logs):
        for row in batch.filter(pc.is_in(batch["name"], pa.array(COUNTERS))).to_pylist():
            if row["value"] > 0:
                readings[row["source"], row["name"]].append(row["value"])
    for runs in reader.runs.values():
        if all((source, name) in readings for source in runs.sources for name in COUNTERS):
            runs.yardstick_ns = {
                name: [value for source in runs.sources for value in readings[source, name]]
                for name in COUNTERS
            }
    return dict(reader.runs)


class _Reader:
    def __init__(self, catalog: Catalog) -> None:
        self.runs: dict[ModelIdentity, ModelRuns] = defaultdict(ModelRuns)
        self._catalog, self._models, self._chance = catalog, Models(catalog), random.Random(0)
        for row in catalog.tables["latencies"].values():
            self._runs_of(row).latencies_ns[UNOBSERVED][row["latency_ns"]] += row["count"]

    def add_events(self, batch: pa.RecordBatch) -> None:
        events, keys = PlacedEvents(batch), batch.select(OPERATOR_KEY)
        # Kernels lie inside operators where a run has both, and would count twice.
        is_lone_kernel = events.is_kernel & ~np.isin(events.owner, events.owner[events.is_operator])
        is_timed = (events.is_operator | is_lone_kernel) & events.is_invoke[events.owner]
        rows = np.flatnonzero(is_timed & ~events.is_failed)
        rows = rows[np.argsort(events.owner[rows], kind="stable")]
        owners = np.flatnonzero(events.is_invoke & ~events.is_failed)
        starts, ends = (np.searchsorted(events.owner[rows], owners, side) for side in ("left", "right"))
        described = batch.select(["source", "model", "plan", "cold"]).take(owners).to_pylist()
        durations_ns = _whole_ns(events, rows)[owners].tolist()
        for run, duration_ns, start, end in zip(described, durations_ns, starts, ends, strict=True):
            runs, kind = self._runs_of(run), Kind(run["plan"] or "", bool(run["cold"]))
            # To three digits, so that the memory is bounded.
            runs.latencies_ns[kind][round(duration_ns, 3 - len(str(duration_ns)))] += 1
            if start == end:
                continue
            sample = runs.samples.setdefault(kind, Sample())
            sample.offered_runs += 1
            kept, own = len(sample.runs), rows[start:end]
            place = kept if kept < MAX_RUNS else self._chance.randrange(sample.offered_runs)
            if place < MAX_RUNS:
                sample.put(place, keys.take(own).to_pylist(), events.self_ns[own], self._catalog)

    def _runs_of(self, row: Row) -> ModelRuns:
        runs = self.runs[self._models.of(row["source"], row["model"])]
        runs.sources.add(row["source"])
        return runs


def _whole_ns(events: PlacedEvents, timed_rows: Numbers) -> Numbers:
    """Return each row's duration, but the sum of its operators for a run that one of them outlasts.

    Such a run only reported work that was done elsewhere, as on a device with a clock of its own.
    """
    durations_ns = events.numbers("duration_ns").copy()
    owners, self_ns = events.owner[timed_rows], events.self_ns[timed_rows]
    outlasted = owners[self_ns > durations_ns[owners]]
    durations_ns[outlasted] = np.bincount(owners, self_ns, len(durations_ns))[outlasted]
    return durations_ns
