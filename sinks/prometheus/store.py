"""The metrics, and all processes' sums in a folder that prometheus-client's multiprocess mode can read.

There is one file for each type of metric, so it does not grow as workers come and go, and the limits on
series hold for all of them together. A writer replaces the file whole, so a reader needs no lock.

The files are written without the library. Importing it would fix its mode before the application has chosen
one, and its writers share a lock that a fork could leave held.
"""

from __future__ import annotations

import fcntl
import functools
import json
import os
import struct
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from sinks.delivery.resources import OwnFile
from sinks.files import write_file

MAX_MODELS = 64
MAX_SERIES_OF_A_MODEL = 100
MAX_SERIES = 1000
MAX_LABEL_CHARACTERS = 128
OTHER = "(other)"
"""The label value that stands for all those past a limit."""

SECONDS_BOUNDS = tuple(step * 10**power / 1e9 for power in range(3, 10) for step in (10, 15, 20, 30, 50, 70))
"""The upper bounds of the latency buckets, from 10 microseconds to 70 seconds."""
_TOKENS_BOUNDS = tuple(4.0**power for power in range(14))  # those that OpenTelemetry advises

MODEL_LABELS = "model", "model_hash"


FILES = {
    "counter": "counter_optap.db",
    "histogram": "histogram_optap.db",
    "gauge": "gauge_mostrecent_optap.db",
}
_LENGTH, _HEADER, _VALUE = struct.Struct("i"), struct.Struct("i4x"), struct.Struct("dd")
_REMEMBERED_SERIES = 8192

_Samples = dict[bytes, tuple[float, float]]
"""From a sample's key to its value, and the time at which a gauge was set."""


class Metric(NamedTuple):
    """One family of series. A counter's `name` lacks the `_total` that its samples have."""

    name: str
    type: str
    labels: tuple[str, ...]
    help: str
    bounds: tuple[float, ...] = SECONDS_BOUNDS
    """The upper bounds of a histogram's buckets."""

    def owner(self, values: tuple[str, ...]) -> tuple[str, ...]:
        """Return the label values that name a series' model or request."""
        return values[: len(MODEL_LABELS) if "model_hash" in self.labels else 1]


LATENCY = Metric(
    "optap_run_duration_seconds",
    "histogram",
    MODEL_LABELS,
    "How long successful runs took, whether they were sampled or not.",
)
ERRORS = Metric("optap_run_errors", "counter", MODEL_LABELS, "Runs that raised an error.")
SAMPLED = Metric("optap_sampled_runs", "counter", MODEL_LABELS, "Runs that were observed.")
OPERATOR_TIME = Metric(
    "optap_operator_seconds",
    "counter",
    (*MODEL_LABELS, "operator_type"),
    "Time in operators of each type, estimated for all runs from the sampled ones.",
)
LAYER_TIME = Metric(
    "optap_layer_seconds",
    "counter",
    (*MODEL_LABELS, "layer"),
    "Time in each top layer, estimated for all runs from the sampled ones.",
)
DROPPED = Metric("optap_dropped_runs", "counter", (), "Sampled runs that the metrics leave out.")
LOST_CALLS = Metric("optap_lost_calls", "counter", (), "Runs that the latencies and errors leave out.")
LOST_REQUESTS = Metric("optap_lost_requests", "counter", (), "Requests that the metrics leave out.")
READING = Metric(
    "optap_reading",
    "gauge",
    (*MODEL_LABELS, "name", "units"),
    "The latest value of each counter that was published on the bus.",
)
REQUEST_LATENCY = Metric(
    "optap_request_duration_seconds", "histogram", ("name",), "How long successful requests took."
)
REQUEST_ERRORS = Metric("optap_request_errors", "counter", ("name",), "Requests that failed.")
REQUEST_MODEL_TIME = Metric(
    "optap_request_model_seconds", "counter", ("name",), "Time that successful requests spent in models."
)
FIRST_TOKEN = Metric(
    "gen_ai_server_time_to_first_token_seconds",
    "histogram",
    ("gen_ai_request_model",),
    "Time to the first token of successful generations.",
)
LATER_TOKENS = Metric(
    "gen_ai_server_time_per_output_token_seconds",
    "histogram",
    ("gen_ai_request_model",),
    "Time for each token after the first, in successful generations.",
)
TOKENS = Metric(
    "gen_ai_client_token_usage",
    "histogram",
    ("gen_ai_request_model", "gen_ai_token_type"),
    "Input and output tokens of successful generations.",
    _TOKENS_BOUNDS,
)
LOSSES = DROPPED, LOST_CALLS, LOST_REQUESTS
"""In the order of a sink's `Losses`."""
OWN_METRICS = (
    *(LATENCY, ERRORS, SAMPLED, OPERATOR_TIME, LAYER_TIME, READING),
    *(REQUEST_LATENCY, REQUEST_ERRORS, REQUEST_MODEL_TIME, *LOSSES),
)
STANDARD_METRICS = FIRST_TOKEN, LATER_TOKENS, TOKENS
"""OpenTelemetry names these, so the application may have them too."""
_BY_NAME = {metric.name: metric for metric in (*OWN_METRICS, *STANDARD_METRICS)}

Series = tuple[Metric, tuple[str, ...]]
"""A metric and its label values."""
Changes = dict[Series, list[float]]
"""What to add to a counter, or to set a gauge to. For a histogram it is each bucket's count, then the sum."""


def apply_changes(folder: Path, type: str, changes: Changes) -> None:
    """Apply the changes to metrics of one type: all of them or, if it raises, none."""
    path = folder / FILES[type]
    folder.mkdir(0o700, exist_ok=True)  # a cleaner of temporary files may have removed it
    with _locked(folder):
        samples = dict(_decoded(path.read_bytes())) if path.exists() else {}
        room = None
        for series, values in changes.items():
            if _keys(series)[0] not in samples:
                room = room or _Room(samples)
                series = room.admit(series)
            for key, value in zip(_keys(series), values, strict=True):
                before, _ = samples.get(key, (0.0, 0.0))
                samples[key] = (value, time.time()) if type == "gauge" else (before + value, 0.0)
        draft = path.with_suffix(".draft")
        write_file(draft, _encoded(samples))
        draft.replace(path)


class _Room:
    """Keeps the number of series within the limits."""

    def __init__(self, samples: _Samples) -> None:
        self._known: set[tuple[str, tuple[str, ...]]] = set()
        self._counts: Counter[object] = Counter()
        for key in samples:
            self._note(*_series_of(key))

    def admit(self, series: Series) -> Series:
        """Return the series itself if there is room for it, or else the one that takes the overflow."""
        metric, values = series
        model = metric.owner(values)
        details = values[len(model) :]
        of_metric, of_model = self._counts[metric.name], self._counts[metric.name, model]
        if not of_model and self._counts[metric.name, "models"] >= MAX_MODELS:
            values = (OTHER,) * len(values)
        elif of_metric >= MAX_SERIES or of_model >= MAX_SERIES_OF_A_MODEL:
            values = values if (metric.name, values) in self._known else model + (OTHER,) * len(details)
        self._note(metric.name, values)
        return metric, values

    def _note(self, name: str, values: tuple[str, ...]) -> None:
        if (name, values) not in self._known:
            self._known.add((name, values))
            model = _BY_NAME.get(name, LATENCY).owner(values)  # another version may share the folder
            self._counts[name, "models"] += not self._counts[name, model]
            self._counts.update([name, (name, model)])


@functools.lru_cache(_REMEMBERED_SERIES)
def _keys(series: Series) -> list[bytes]:
    metric, values = series
    labels = dict(zip(metric.labels, values, strict=True))
    if metric.type == "histogram":
        bounds = *map(repr, metric.bounds), "+Inf"
        buckets = [_key(metric, "_bucket", labels | {"le": bound}) for bound in bounds]
        return [*buckets, _key(metric, "_sum", labels)]
    return [_key(metric, "_total" if metric.type == "counter" else "", labels)]


def _key(metric: Metric, suffix: str, labels: dict[str, str]) -> bytes:
    return json.dumps([metric.name, metric.name + suffix, labels, metric.help]).encode()


@functools.lru_cache(_REMEMBERED_SERIES)
def _series_of(key: bytes) -> tuple[str, tuple[str, ...]]:
    name, _, labels, _ = json.loads(key)
    return name, tuple(value for label, value in labels.items() if label != "le")


def _padding(key_bytes: int) -> int:
    return 8 - (_LENGTH.size + key_bytes) % 8


def _encoded(samples: _Samples) -> bytes:
    body = b"".join(
        _LENGTH.pack(len(key)) + key + b" " * _padding(len(key)) + _VALUE.pack(*value)
        for key, value in samples.items()
    )
    return _HEADER.pack(_HEADER.size + len(body)) + body


def _decoded(data: bytes) -> Iterator[tuple[bytes, tuple[float, float]]]:
    at = _HEADER.size
    while at < len(data):
        (length,) = _LENGTH.unpack_from(data, at)
        start = at + _LENGTH.size
        at = start + length + _padding(length) + _VALUE.size
        yield data[start : start + length], _VALUE.unpack_from(data, at - _VALUE.size)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with OwnFile(folder, os.O_RDONLY) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would not release it if a child had been forked
