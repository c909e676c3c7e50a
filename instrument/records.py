"""What observers hand to sinks, and what a sink must offer."""

from __future__ import annotations

import os
import platform
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from instrument.events import Event, ModelInfo
from instrument.timetable import Timetable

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
    """A whole run's events in the order they ended or, with `run` None, an event outside any run."""

    source: Source
    run: int | None
    weight: float
    entries: Sequence[Event | Timetable]
    """The compact form of `events`."""

    @property
    def events(self) -> list[Event]:
        return [
            e for entry in self.entries for e in (entry.events() if isinstance(entry, Timetable) else [entry])
        ]

    def __len__(self) -> int:
        """How many events."""
        count = len(self.entries)
        for entry in self.entries:
            if type(entry) is Timetable:
                count += len(entry.ids) - 1
        return count


@dataclass(slots=True)
class LatencyRecord:
    """How long a model's unobserved runs took since the previous record: bucket in ns to run count."""

    source: Source
    model: ModelInfo | None
    counts: Mapping[int, int]


class EventSink(Protocol):
    """Where a tracer sends its records. Serving threads call it, several at once, so it must be quick."""

    @property
    def closed(self) -> bool:
        """Once true, tracers leave. A record that still arrives is dropped without an error."""

    def write_run(self, record: RunRecord) -> None: ...

    def write_latencies(self, record: LatencyRecord) -> None: ...


def latency_bucket_ns(duration_ns: int) -> int:
    """The middle of the histogram bucket that holds `duration_ns`, within 0.4% of it."""
    shift = duration_ns.bit_length() - _LATENCY_BITS
    return duration_ns if shift <= 0 else (duration_ns >> shift << shift) | 1 << shift - 1
