"""An in-memory profiler."""

from __future__ import annotations

import threading

from instrument.core.events import Event, EventType
from instrument.core.observer import Observer
from instrument.errors import UsageError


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
