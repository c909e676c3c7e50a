"""What observers hand to sinks, and what a sink must offer."""

from __future__ import annotations

import os
import platform
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from instrument.core.batches import Timetable
from instrument.core.events import Event, ModelInfo, Reading
from instrument.errors import UsageError
from instrument.tensors import TensorGroup

_LATENCY_BITS = 8


@dataclass(frozen=True, eq=False, slots=True)
class Source:
    """One bus in one process. `wall_ns` and `clock_ns` are one moment on the epoch and the event clock."""

    id: str
    host: str
    pid: int
    wall_ns: int
    clock_ns: int

    @classmethod
    def create(cls) -> Source:
        return cls(uuid.uuid4().hex, platform.node(), os.getpid(), time.time_ns(), time.perf_counter_ns())


@dataclass(slots=True)
class RunRecord:
    """A whole run's events in the order they ended or, with `run` None, events outside any run."""

    source: Source
    run: int | None
    weight: float
    entries: Sequence[Event | Timetable]
    """The compact form of `events`."""
    event_count: int = field(init=False)
    has_data: bool = field(init=False)

    @property
    def events(self) -> list[Event]:
        return [
            e for entry in self.entries for e in (entry.events() if isinstance(entry, Timetable) else [entry])
        ]

    def __post_init__(self) -> None:
        self.event_count, self.has_data = len(self.entries), False
        for entry in self.entries:
            if isinstance(entry, Timetable):
                self.event_count += len(entry.times_ns) // 2 - 1
            elif entry.data is not None and type(entry.data) is not Reading:
                self.has_data = True


@dataclass(slots=True)
class LatencyRecord:
    """How long a model's unobserved runs took since the previous record."""

    source: Source
    model: ModelInfo | None
    durations_ns: Sequence[int]
    counts: Mapping[int, int]
    """Further runs, already counted by bucket."""


class EventSink(Protocol):
    """Where a tracer sends its records. Serving threads call it, several at once, so it must be quick."""

    @property
    def closed(self) -> bool:
        """Once true, tracers leave. A record that still arrives is dropped without an error."""

    def write_run(self, record: RunRecord) -> None: ...

    def write_latencies(self, record: LatencyRecord) -> None: ...


class CostKey(NamedTuple):
    backend: str
    operator_type: str
    is_quantized: bool
    size_bytes: int


class CostSink(Protocol):
    def write_costs(self, durations_ns: Mapping[CostKey, float]) -> None:
        """All that the observer has measured so far; it replaces what it gave before."""


@dataclass(slots=True)
class Extremes:
    """One group of tensors in one run."""

    model: ModelInfo | None
    group: TensorGroup
    bounds: list[float]
    """Min, max, min, max, ...; NaN for a tensor that is not float or has no value left."""
    excluded: Mapping[int, tuple[int, int, int]]
    """By position in the group, how many NaNs, infinities and mask values were left out."""

    def identity(self) -> tuple[object, ...]:
        """The same for this group in every instance of a plan."""
        first = self.group.tensors[0]
        return len(self.bounds), first.subgraph, first.index, first.position, first.phase


class RangeSink(Protocol):
    @property
    def closed(self) -> bool: ...

    def write_extremes(self, parts: Sequence[Extremes]) -> None:
        """One whole run. Serving threads call it, several at once."""


class InputSink(Protocol):
    def write_inputs(self, inputs: Mapping[str, NDArray[Any]]) -> None: ...


def check_sink(sink: object, method: str, example: str) -> None:
    """Refuse now what would otherwise fail in the first observed run, such as a path."""
    if not hasattr(sink, method):
        raise UsageError(f"{sink!r} is not a sink for this observer; give one such as sinks.{example}(path)")


def latency_buckets_ns(durations_ns: Sequence[int]) -> list[int]:
    """For each duration, the middle of its histogram bucket, which is within 0.4% of it."""
    durations = np.array(durations_ns, np.int64)
    shift = np.maximum(np.frexp(durations)[1].astype(np.int64) - _LATENCY_BITS, 0)
    buckets: list[int] = (durations >> shift << shift | (1 << shift) >> 1).tolist()
    return buckets
