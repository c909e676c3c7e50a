"""The profilers that keep times in memory: TFLite's buffer of events, and onert's costs for the scheduler."""

from __future__ import annotations

import statistics
import threading
from collections import deque

from instrument.core.events import Event, EventType, Run
from instrument.core.observer import Observer
from instrument.errors import UsageError
from instrument.records import CostKey, CostSink

_RECENT = 15


class BufferedProfiler(Observer):
    """Keeps the first `capacity` finished events and, like TFLite's, drops and counts later ones."""

    def __init__(self, capacity: int = 100_000, *, mask: EventType = Observer.mask) -> None:
        if capacity < 1:
            raise UsageError(f"capacity must be at least 1, not {capacity!r}")
        self.mask = mask
        self.dropped = 0
        self._capacity = capacity
        self._events: list[Event] = []
        self._lock = threading.RLock()

    @property
    def events(self) -> list[Event]:
        """A copy of the buffer, in the order the events began."""
        with self._lock:
            return sorted(self._events, key=lambda event: event.id)

    def reset(self) -> None:
        """Empty the buffer and zero `dropped`."""
        with self._lock:
            self._events = []
            self.dropped = 0

    def on_fork(self) -> None:
        self._lock = threading.RLock()

    def on_end(self, event: Event) -> None:
        with self._lock:
            if len(self._events) < self._capacity:
                self._events.append(event)
            else:
                self.dropped += 1

    on_add = on_end


class ProfileObserver(Observer):
    """Times operators by backend, type, quantized flag and size.

    After each run it gives the sink the median of each key's recent times. A trial outranks a served
    operator's own time, since trials of different backends are taken alike.
    """

    mask = EventType.OPERATOR_INVOKE_EVENT | EventType.TRIAL_EVENT

    def __init__(self, sink: CostSink) -> None:
        self._sink = sink
        self._served: dict[CostKey, deque[int]] = {}
        self._tried: dict[CostKey, deque[int]] = {}
        self._lock = threading.RLock()

    def on_end(self, event: Event) -> None:
        if event.operator and not event.status:
            operator, is_trial = event.operator, event.type == EventType.TRIAL_EVENT
            tag = event.tag if operator.phase == "forward" else f"{event.tag}_{operator.phase.upper()}"
            key = CostKey(operator.backend, tag, operator.is_quantized, operator.size_bytes)
            with self._lock:
                recent = (self._tried if is_trial else self._served).setdefault(key, deque(maxlen=_RECENT))
                recent.append(event.metric if is_trial else event.duration_ns)

    on_add = on_end

    def on_fork(self) -> None:
        self._lock = threading.RLock()

    def on_run_end(self, run: Run) -> None:
        with self._lock:
            medians_ns = {
                key: statistics.median(ns) for key, ns in (self._served | self._tried).items() if ns
            }
        self._sink.write_costs(medians_ns)
