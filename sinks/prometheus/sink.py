"""PrometheusSink: a tracer's calls and requests, which the writer thread adds up into metrics."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from instrument import Event, ModelInfo, Reading, Request, RunRecord, Steps, UsageError
from sinks.delivery.operators import operators_of
from sinks.delivery.queue import DEFAULT_CAPACITY, Losses, Output, QueuedEventSink
from sinks.prometheus import store
from sinks.prometheus.store import Changes, Metric
from sinks.text import as_text

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

__all__ = ["MetricsFolderSink"]

_NO_MODEL, _NO_LAYER = "(none)", "(none)"
_SHORT_HASH = 8
_MAX_REQUEST_NAMES = 2 * store.MAX_MODELS

_Model = tuple[str, str]


class MetricsFolderSink(QueuedEventSink):
    """Adds to the metrics in a folder, which other processes may add to as well, and another may serve."""

    def __init__(self, folder: str | Path) -> None:
        self._folder = Path(folder)
        super().__init__("the Prometheus metrics", DEFAULT_CAPACITY, "drop")

    def _open(self, *, is_child: bool) -> _MetricsOutput:
        return _MetricsOutput(self._folder)


class PrometheusSink(MetricsFolderSink):
    """Keeps metrics on a `prometheus_client.CollectorRegistry`, by default the library's own.

    The metrics stay after the sink is closed, and another sink on the registry adds to them. So do forked
    children, and all processes that share a PROMETHEUS_MULTIPROC_DIR.
    """

    def __init__(self, registry: CollectorRegistry | None = None) -> None:
        try:
            from sinks.prometheus.collector import FolderCollector
        except ImportError as error:
            raise UsageError(f"{error}; install it with: pip install prometheus-client") from None
        self._collector = FolderCollector.on(registry)
        super().__init__(self._collector.folder)
        self._collector.sinks.add(self)


class _MetricsOutput(Output):
    """Adds up the changes that records make. Those that could not be stored are tried in the next round."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._changes: Changes = {(metric, ()): [0.0] for metric in store.LOSSES}
        self._losses = Losses()
        self._owed_weights: dict[_Model, float] = {}
        self._request_names: set[str] = set()

    def write(self, records: list[RunRecord]) -> None:
        alike: dict[tuple[_Model, Steps], list[tuple[float, Sequence[int]]]] = defaultdict(list)
        for record in records:
            for call in record.calls():
                model, (steps, times_ns) = _labels_of(call.model), call.timings()
                self._add(store.SAMPLED, model, 1)
                if not (call.status or record.is_outlier) and len(times_ns) == 2 * steps.size:
                    alike[model, steps].append((self._weight(model, record.weight, call.cold), times_ns))
            self._add_readings(record)
        for (model, steps), runs in alike.items():
            self._add_operators(model, steps, runs)

    def write_calls(self, calls: list[RunRecord]) -> None:
        failed, seconds = _numbers(calls, "status") != 0, _numbers(calls, "caller_latency_ns") / 1e9
        for model, rows in _grouped(calls, "model", _labels_of):
            self._add(store.ERRORS, model, int(failed[rows].sum()))
            self._count(store.LATENCY, model, seconds[rows & ~failed])

    def write_requests(self, requests: list[Request]) -> None:
        failed, seconds = _numbers(requests, "status") != 0, _numbers(requests, "duration_ns") / 1e9
        model_s = _numbers(requests, "model_ns") / 1e9
        for name, rows in _grouped(requests, "name", self._request_labels):
            self._add(store.REQUEST_ERRORS, name, int(failed[rows].sum()))
            self._add(store.REQUEST_MODEL_TIME, name, float(model_s[rows & ~failed].sum()))
            self._count(store.REQUEST_LATENCY, name, seconds[rows & ~failed])
        for generation in filter(attrgetter("first_token_ns"), requests):  # each takes far longer than this
            if not generation.status:
                self._add_generation(generation)

    def tend(self, losses: Losses) -> None:
        for metric, now, before in zip(store.LOSSES, losses, self._losses, strict=False):
            if now > before:
                self._add(metric, (), now - before)
        self._losses = losses
        self.finish()

    def finish(self) -> None:
        for type in store.FILES:
            if due := {series: values for series, values in self._changes.items() if series[0].type == type}:
                store.apply_changes(self._folder, type, due)
                for series in due:
                    del self._changes[series]

    def _add(self, counter: Metric, labels: tuple[str, ...], amount: float) -> None:
        self._changes.setdefault((counter, labels), [0.0])[0] += amount

    def _count(self, histogram: Metric, labels: tuple[str, ...], values: NDArray[Any] | list[float]) -> None:
        """Count each value in its bucket."""
        buckets = np.bincount(np.searchsorted(histogram.bounds, values), minlength=len(histogram.bounds) + 1)
        earlier = self._changes.get((histogram, labels), 0.0)
        self._changes[histogram, labels] = (np.append(buckets, np.sum(values)) + earlier).tolist()

    def _weight(self, model: _Model, sampled_weight: float, is_cold: bool) -> float:
        """Say how many runs a sampled one stands for.

        A model's first run is cold, and may be a hundred times slower than those that were skipped after it.
        So it stands for itself, and the next sampled run for the rest.
        """
        owed = self._owed_weights.get(model)
        if owed is None and len(self._owed_weights) >= store.MAX_SERIES:
            return sampled_weight
        self._owed_weights[model] = sampled_weight - 1 if owed is None and is_cold else 0.0
        return sampled_weight + (owed or 0.0) - self._owed_weights[model]

    def _request_labels(self, name: str) -> tuple[str]:
        """The store bounds the series too, but a name for each request would keep it busy."""
        if len(self._request_names) < _MAX_REQUEST_NAMES:
            self._request_names.add(name)
        return (_label(name) if name in self._request_names else store.OTHER,)

    def _add_generation(self, request: Request) -> None:
        model, later_tokens = _label(request.model_name), (request.output_tokens or 0) - 1
        self._count(store.FIRST_TOKEN, (model,), [(request.first_token_ns or 0) / 1e9])
        if later_tokens > 0 and request.decode_ns:
            self._count(store.LATER_TOKENS, (model,), [request.decode_ns / later_tokens / 1e9])
        for type, tokens in ("input", request.prompt_tokens), ("output", request.output_tokens):
            if tokens is not None:
                self._count(store.TOKENS, (model, type), [tokens * (request.batch_size or 1)])

    def _add_readings(self, record: RunRecord) -> None:
        for entry in record.published:
            if isinstance(entry, RunRecord):
                self._add_readings(entry)
            elif isinstance(entry, Event) and isinstance(entry.data, Reading):
                labels = *_labels_of(entry.model), _label(entry.tag), _label(entry.data.units)
                self._changes[store.READING, labels] = [float(entry.data.value)]

    def _add_operators(self, model: _Model, steps: Steps, runs: list[tuple[float, Sequence[int]]]) -> None:
        operators = operators_of(steps)
        if not operators.positions:
            return
        weights = np.array([run[0] for run in runs])
        durations_ns = operators.durations_ns(np.array([run[1] for run in runs], np.int64))
        whole_ns = (durations_ns * weights[:, None]).sum(axis=0)  # `@` could wake a BLAS thread pool
        own_s = (operators.own_ns(whole_ns) / 1e9).tolist()
        types = [step.tag for step in operators.steps]
        tops = [layer[0] if layer else _NO_LAYER for layer in operators.layers]
        for metric, names in (store.OPERATOR_TIME, types), (store.LAYER_TIME, tops):
            totals_s: dict[str, float] = defaultdict(float)
            for name, seconds in zip(names, own_s, strict=True):
                totals_s[name] += seconds
            # The costliest come first, so that they are the ones to get a series if there are too many.
            for name in sorted(totals_s, key=totals_s.__getitem__, reverse=True):
                self._add(metric, (*model, _label(name)), totals_s[name])


def _numbers(items: Sequence[object], field: str) -> NDArray[np.int64]:
    return np.fromiter(map(attrgetter(field), items), np.int64, len(items))


def _grouped(
    items: Sequence[object], field: str, labels_of: Callable[[Any], tuple[str, ...]]
) -> Iterator[tuple[tuple[str, ...], NDArray[np.bool_]]]:
    """Yield each set of labels that the items have, with a mask of those items."""
    values, groups = list(map(attrgetter(field), items)), dict[tuple[str, ...], int]()
    group_of = {value: groups.setdefault(labels_of(value), len(groups)) for value in dict.fromkeys(values)}
    found = np.fromiter(map(group_of.__getitem__, values), np.int64, len(values))
    return ((labels, found == group) for labels, group in groups.items())


@functools.lru_cache(store.MAX_MODELS)
def _labels_of(model: ModelInfo | None) -> _Model:
    return (_label(model.name), _label(model.hash)[:_SHORT_HASH]) if model else (_NO_MODEL, "")


def _label(name: object) -> str:
    text, half = as_text(name), store.MAX_LABEL_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[: half - 1]}…{text[-half:]}"
