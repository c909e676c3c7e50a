"""A bounded, repeatable sample of a log's successful runs, as operator times."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sinks.analysis.identity import ModelIdentity, Models
from sinks.analysis.runs import COLUMNS, Numbers, PlacedEvents
from sinks.arrow.catalog import Catalog, Row
from sinks.arrow.reader import Logs, as_list, read_catalog, read_event_batches
from sinks.arrow.schema import OPERATOR_KEY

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


ModelSamples = dict[tuple[str, bool], Sample]
"""One model's samples, keyed by (plan, is_cold)."""


def sample_runs(logs: Logs) -> dict[ModelIdentity, ModelSamples]:
    """Draw a uniform sample of up to `MAX_RUNS` runs for each model and plan, warm and cold apart."""
    logs = as_list(logs)
    catalog = read_catalog(logs)
    models, chance = Models(catalog), random.Random(0)
    samples: dict[ModelIdentity, ModelSamples] = defaultdict(lambda: defaultdict(Sample))
    for batch in read_event_batches(logs, COLUMNS):
        if not batch.num_rows:
            continue
        events, keys = PlacedEvents(batch), batch.select(OPERATOR_KEY)
        is_timed = (events.is_operator | events.is_kernel) & events.is_invoke[events.owner]
        rows = np.flatnonzero(is_timed & ~events.is_failed)
        if not rows.size:
            continue
        rows = rows[np.argsort(events.owner[rows], kind="stable")]
        owners, starts = np.unique(events.owner[rows], return_index=True)
        runs = batch.select(["source", "model", "plan", "cold"]).take(owners).to_pylist()
        for run, run_rows in zip(runs, np.split(rows, starts[1:]), strict=True):
            sample = samples[models.of(run["source"], run["model"])][run["plan"] or "", bool(run["cold"])]
            sample.offered_runs += 1
            place = len(sample.runs) if len(sample.runs) < MAX_RUNS else chance.randrange(sample.offered_runs)
            if place < MAX_RUNS:
                sample.put(place, keys.take(run_rows).to_pylist(), events.self_ns[run_rows], catalog)
    return {model: dict(kinds) for model, kinds in samples.items()}
