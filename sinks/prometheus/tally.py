"""From a tracer's records to changes of metrics. All of it runs on the writer thread."""

from __future__ import annotations

import functools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import numpy as np

from instrument import Event, LatencyRecord, ModelInfo, Reading, RunRecord, Status, Steps, WholeRun
from sinks.delivery.calls import calls_of, operators_of
from sinks.delivery.queue import Batch
from sinks.prometheus import metrics
from sinks.prometheus.metrics import Changes, Metric
from sinks.text import as_text

_NO_MODEL, _NO_LAYER = "(none)", "(none)"
_SHORT_HASH = 8

_Model = tuple[str, str]


class Weigher:
    """Says how many runs a sampled one stands for.

    A model's first run is cold, and may be a hundred times slower than those that were skipped after it. So
    it stands for itself, and the next sampled run for the rest.
    """

    def __init__(self) -> None:
        self._owed: dict[_Model, float] = {}

    def weight(self, model: _Model, sampled_weight: float, is_cold: bool) -> float:
        owed = self._owed.get(model)
        if owed is None and len(self._owed) >= metrics.MAX_SERIES:
            return sampled_weight
        self._owed[model] = sampled_weight - 1 if owed is None and is_cold else 0.0
        return sampled_weight + (owed or 0.0) - self._owed[model]


class Tally(Batch):
    """The changes that some records make."""

    def __init__(self, weigher: Weigher) -> None:
        self._weigher = weigher
        self.changes: Changes = {}

    def fill(self, records: list[WholeRun | RunRecord | LatencyRecord]) -> None:
        alike: dict[tuple[_Model, Steps], list[tuple[float, Sequence[int]]]] = defaultdict(list)
        for record in records:
            if isinstance(record, LatencyRecord):
                self._add_unobserved(record)
                continue
            for call in calls_of(record):
                model = _labels_of(call.model)
                self.add(metrics.SAMPLED, model, 1)
                if call.is_request and call.status != Status.CANCELLED:
                    self._add_runs(model, call.end_ns - call.start_ns, 0 if call.status else 1)
                    self.add(metrics.ERRORS, model, bool(call.status))
                if not call.status and len(call.times_ns) == 2 * call.steps.size:
                    weight = self._weigher.weight(model, record.weight, call.is_cold)
                    alike[model, call.steps].append((weight, call.times_ns))
            for entry in record.entries if isinstance(record, RunRecord) else ():
                if isinstance(entry, Event) and isinstance(entry.data, Reading):
                    labels = *_labels_of(entry.model), _label(entry.tag), _label(entry.data.units)
                    self.changes[metrics.READING, labels] = [float(entry.data.value)]
        for (model, steps), runs in alike.items():
            self._add_operators(model, steps, runs)

    def add(self, counter: Metric, labels: tuple[str, ...], amount: float) -> None:
        self.changes.setdefault((counter, labels), [0.0])[0] += amount

    def absorb(self, later: Tally) -> None:
        for series, values in later.changes.items():
            if series in self.changes and series[0].type != "gauge":
                values = [old + new for old, new in zip(self.changes[series], values, strict=True)]
            self.changes[series] = values

    def _add_unobserved(self, record: LatencyRecord) -> None:
        model = _labels_of(record.model)
        self.add(metrics.ERRORS, model, record.failed_runs)
        for duration_ns, runs in chain(
            list(record.counts.items()), record.slowed_counts.items(), ((ns, 1) for ns in record.durations_ns)
        ):
            self._add_runs(model, duration_ns, runs)

    def _add_runs(self, model: _Model, duration_ns: int, runs: int) -> None:
        if (values := self.changes.get((metrics.LATENCY, model))) is None:
            values = self.changes[metrics.LATENCY, model] = [0.0] * (len(metrics.BOUND_LABELS) + 1)
        values[bisect_left(metrics.BOUNDS_NS, duration_ns)] += runs
        values[-1] += runs * duration_ns / 1e9

    def _add_operators(self, model: _Model, steps: Steps, runs: list[tuple[float, Sequence[int]]]) -> None:
        operators = operators_of(steps)
        if not operators.positions:
            return
        weights, times_ns = np.array([run[0] for run in runs]), np.array([run[1] for run in runs], np.int64)
        durations_ns = (times_ns[:, 1::2] - times_ns[:, ::2])[:, operators.positions]
        whole_s = (durations_ns * weights[:, None]).sum(axis=0) / 1e9  # `@` could wake a BLAS thread pool
        inside_s = np.bincount(np.add(operators.outer, 1), whole_s, len(whole_s) + 1)[1:]
        own_s = np.maximum(whole_s - inside_s, 0).tolist()
        tops = [layer[0] if layer else _NO_LAYER for layer in operators.layers]
        for metric, names in (metrics.OPERATOR_TIME, operators.types), (metrics.LAYER_TIME, tops):
            totals_s: dict[str, float] = defaultdict(float)
            for name, seconds in zip(names, own_s, strict=True):
                totals_s[name] += seconds
            # The costliest come first, so that they are the ones to get a series if there are too many.
            for name in sorted(totals_s, key=totals_s.__getitem__, reverse=True):
                self.add(metric, (*model, _label(name)), totals_s[name])


@functools.lru_cache(metrics.MAX_MODELS)
def _labels_of(model: ModelInfo | None) -> _Model:
    return (_label(model.name), _label(model.hash)[:_SHORT_HASH]) if model else (_NO_MODEL, "")


def _label(name: object) -> str:
    text, half = as_text(name), metrics.MAX_LABEL_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[: half - 1]}…{text[-half:]}"
