"""The slowest runs of a log, with where each spent its time."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from sinks.analysis.identity import ModelIdentity, Models, OperatorKey
from sinks.analysis.runs import PlacedEvents


@dataclass(frozen=True)
class SlowRun:
    duration_ns: int
    source: str
    run: int
    start_ns: int
    model: ModelIdentity
    plan: str
    is_cold: bool
    is_failed: bool
    operators_ns: Counter[OperatorKey]


class SlowestRuns:
    """Keeps the `count` slowest runs, including cold and failed ones, since requests waited for those."""

    def __init__(self, count: int, models: Models) -> None:
        self.count = count
        self.runs: list[SlowRun] = []
        self._models = models

    def add(self, events: PlacedEvents) -> None:
        durations_ns, invokes = events.numbers("duration_ns"), np.flatnonzero(events.is_invoke)
        least_ns = self.runs[-1].duration_ns if len(self.runs) == self.count else 0
        invokes = invokes[durations_ns[invokes] >= least_ns]
        slowest = invokes[np.argsort(-durations_ns[invokes], kind="stable")[: self.count]]
        self.merge([self._describe(events, at) for at in slowest])

    def merge(self, runs: list[SlowRun]) -> None:
        ordered = sorted([*self.runs, *runs], key=lambda run: (-run.duration_ns, run.source, run.run))
        self.runs = ordered[: self.count]

    def _describe(self, events: PlacedEvents, at: int) -> SlowRun:
        (row,) = events.batch.slice(at, 1).to_pylist()
        inside = np.flatnonzero((events.owner == at) & (events.is_operator | events.is_kernel))
        operators_ns: Counter[OperatorKey] = Counter()
        parts = events.batch.take(inside).to_pylist()
        for part, self_ns in zip(parts, events.self_ns[inside].tolist(), strict=True):
            operators_ns[self._models.operator_of(part)] += self_ns
        model_and_plan = self._models.of(row["source"], row["model"]), row["plan"]
        identity = row["duration_ns"], row["source"], row["run"], row["start_ns"]
        return SlowRun(*identity, *model_and_plan, row["cold"], bool(row["status"]), operators_ns)
