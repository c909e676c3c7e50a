"""What a diff reads of one log: latencies, the yardstick, and a bounded sample of operator times."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from sinks.analysis.diff.latencies import UNOBSERVED, CallLatencies, Kind, Latencies, RequestLatencies
from sinks.analysis.identity import ModelIdentity, settings_of
from sinks.analysis.rows import Tally
from sinks.analysis.runs import COLUMNS, LOT_LIMIT, Numbers, PlacedEvents, codes, groups_of
from sinks.analysis.scan import Log
from sinks.arrow.catalog import Row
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

    latencies: Latencies = field(default_factory=Latencies)
    is_outlasted: bool = False
    """Whether an operator took longer than its run, so that the calls' own times say nothing."""
    offered_runs: int = 0
    """How many of the runs had operator times."""
    operators: dict[Operator, Description] = field(default_factory=dict)
    runs: dict[int, tuple[Numbers, Numbers]] = field(default_factory=dict)
    """By its lot, each kept run's self time and number of calls for each of the `operators`, in order."""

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
        total_ns, calls = np.zeros((2, len(self.runs), len(self.operators)))
        for row, (run_ns, run_calls) in enumerate(self.runs.values()):
            total_ns[row, : len(run_ns)], calls[row, : len(run_calls)] = run_ns, run_calls
        wanted = self._columns(operators)
        return total_ns[:, wanted], calls[:, wanted]

    def operators_that_ran(self) -> dict[Operator, Description]:
        """Return the operators that appear in the kept runs, in the order they were first seen."""
        ordered = list(self.operators)
        calls = self.matrices(ordered)[1].sum(axis=0)
        return {op: self.operators[op] for op, count in zip(ordered, calls, strict=True) if count}

    def columns(self, operators: Sequence[tuple[Operator, Description]]) -> Numbers:
        """Return the column of each operator, and add those that are new."""
        for operator, description in operators:
            self.operators.setdefault(operator, description)
        return self._columns([operator for operator, _ in operators])

    def merge(self, other: Sample) -> None:
        self.latencies.merge(other.latencies)
        self.is_outlasted |= other.is_outlasted
        self.offered_runs += other.offered_runs
        columns = self.columns(list(other.operators.items()))
        for lot, (run_ns, calls) in other.runs.items():
            own = columns[: len(calls)]
            self.runs[lot] = np.bincount(own, run_ns), np.bincount(own, calls)
        self.trim()

    def trim(self) -> None:
        """Keep the runs with the lowest lots."""
        self.runs = {lot: self.runs[lot] for lot in sorted(self.runs)[:MAX_RUNS]}

    def _columns(self, operators: Sequence[Operator]) -> Numbers:
        columns = {operator: column for column, operator in enumerate(self.operators)}
        return np.array([columns[operator] for operator in operators], np.intp)


@dataclass
class ModelRuns:
    """The successful runs of one model in one log, or its successful requests of one name."""

    latencies: dict[Kind, Latencies] = field(default_factory=dict)
    samples: dict[Kind, Sample] = field(default_factory=dict)
    sources: set[str] = field(default_factory=set)
    yardstick_ns: dict[str, list[float]] = field(default_factory=dict)
    """The readings of each of the yardstick's counters. It is empty unless every source has them."""
    last_source_ns: int = 0
    """When the newest of the sources began, since the epoch."""

    def count(self, kind: Kind) -> int:
        return self.latencies[kind].counts.total() if kind in self.latencies else 0

    def parted(self, kind: Kind) -> list[ModelRuns]:
        """Return the runs of a kind before the newest source began and since, or all if either are few."""
        parts = self.latencies[kind].parted_at(self.last_source_ns)
        return [replace(self, latencies={kind: part}) for part in parts]


class RunSamples(Tally):
    """The tally of a diff's events: the operators of `MAX_RUNS` runs of each model and kind."""

    table = "events"
    columns: tuple[str, ...] = COLUMNS

    def __init__(self, log: Log) -> None:
        self.log = log
        self.samples: dict[tuple[ModelIdentity, Kind], Sample] = defaultdict(Sample)

    def add(self, events: PlacedEvents) -> None:
        # Kernels lie inside operators where a run has both, and would count twice.
        is_lone_kernel = events.is_kernel & ~np.isin(events.owner, events.owner[events.is_operator])
        is_timed = (events.is_operator | is_lone_kernel) & events.is_invoke[events.owner]
        timed = np.flatnonzero(is_timed & ~events.is_failed)
        durations_ns = _whole_ns(events, timed)
        is_outlasted = durations_ns != events.numbers("duration_ns")
        for (model, plan, is_cold), found in events.successful_runs(self.log.models).items():
            if not (invokes := found[~events.is_outlier[found]]).size:
                continue
            sample = self.samples[model, Kind(plan, is_cold)]
            sample.latencies.add(durations_ns[invokes])
            sample.latencies.sources.update(events.batch["source"].take(invokes).unique().to_pylist())
            sample.is_outlasted |= bool(is_outlasted[invokes].any())
            if (rows := timed[np.isin(events.owner[timed], invokes)]).size:
                self._offer(sample, events, rows)

    def merge(self, other: RunSamples) -> None:
        for key, sample in other.samples.items():
            self.samples[key].merge(sample)

    def _offer(self, sample: Sample, events: PlacedEvents, rows: Numbers) -> None:
        """Offer the runs whose operators are at `rows`."""
        rows = rows[np.argsort(events.owner[rows], kind="stable")]
        owners, starts = np.unique(events.owner[rows], return_index=True)
        keys = events.tag, codes(events.batch["phase"]), *map(events.numbers, ("metadata1", "metadata2"))
        group, _ = groups_of([key[rows] for key in keys])
        firsts = rows[np.unique(group, return_index=True)[1]]
        operators = list(map(self._operator, events.batch.select(OPERATOR_KEY).take(firsts).to_pylist()))
        columns, lots = sample.columns(operators)[group], events.lots(owners, "event_id")
        ends = [*starts[1:], len(rows)]
        last_lot = max(sample.runs) if len(sample.runs) >= MAX_RUNS else LOT_LIMIT
        for at in np.flatnonzero(lots < last_lot):
            own, self_ns = columns[starts[at] : ends[at]], events.self_ns[rows[starts[at] : ends[at]]]
            sample.runs[int(lots[at])] = np.bincount(own, self_ns), np.bincount(own)
        sample.offered_runs += len(owners)
        sample.trim()

    def _operator(self, key: Row) -> tuple[Operator, Description]:
        row = self.log.catalog.row("operators", *key.values())
        operator = Operator(key["metadata2"], key["metadata1"], key["phase"] or "", key["tag"])
        return operator, Description(row.get("name", ""), str(row.get("output_shapes", [])))


TALLIES = RunSamples, CallLatencies, RequestLatencies
"""What a scan must fill for a `Side`."""


class Side:
    """All that a diff needs of one log."""

    def __init__(self, events: RunSamples, calls: CallLatencies, requests: RequestLatencies) -> None:
        self.models: dict[ModelIdentity, ModelRuns] = defaultdict(ModelRuns)
        for (model, kind), latencies in calls.latencies.items():
            self.models[model].latencies[kind] = latencies
            self.models[model].sources |= latencies.sources
        called = set(self.models)
        for (model, kind), sample in events.samples.items():
            runs = self.models[model]
            runs.sources |= sample.latencies.sources
            if model not in called or sample.is_outlasted:  # a training step has events and no row
                runs.latencies[kind] = sample.latencies
            if sample.offered_runs:
                runs.samples[kind] = sample
        self.requests = {
            name: ModelRuns({UNOBSERVED: latencies}, sources=latencies.sources)
            for name, latencies in requests.latencies.items()
        }
        readings: dict[tuple[str, str], list[float]] = defaultdict(list)
        for row in events.log.readings("name", *COUNTERS):
            if row["value"] > 0:
                readings[row["source"], row["name"]].append(row["value"])
        for runs in *self.models.values(), *self.requests.values():
            sources = (events.log.catalog.row("sources", source) for source in runs.sources)
            runs.last_source_ns = max((row["wall_ns"] for row in sources if row), default=0)
            if all((source, name) in readings for source in runs.sources for name in COUNTERS):
                runs.yardstick_ns = {
                    name: [value for source in runs.sources for value in readings[source, name]]
                    for name in COUNTERS
                }

    def builds(self, model: ModelIdentity) -> int:
        """Count the contents with which that model's file has run."""
        path = settings_of(model.properties).get("path")
        hashes = {other.hash for other in self.models if settings_of(other.properties).get("path") == path}
        return len(hashes) if path and model.hash else 1


def _whole_ns(events: PlacedEvents, timed_rows: Numbers) -> Numbers:
    """Return each row's duration, but the sum of its operators for a run that one of them outlasts.

    Such a run only reported work that was done elsewhere, as on a device with a clock of its own.
    """
    durations_ns = events.numbers("duration_ns").copy()
    owners, self_ns = events.owner[timed_rows], events.self_ns[timed_rows]
    outlasted = owners[self_ns > durations_ns[owners]]
    durations_ns[outlasted] = np.bincount(owners, self_ns, len(durations_ns))[outlasted]
    return durations_ns
