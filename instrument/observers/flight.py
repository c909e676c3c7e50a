"""The observer that writes only when something went wrong."""

from __future__ import annotations

import statistics
import threading
from collections import deque

from instrument.core.events import EventType, Run
from instrument.core.subscription import Subscription
from instrument.errors import UsageError
from instrument.observers.tracing import TracingObserver
from instrument.records import EventSink, RunRecord

_USUAL_RUNS = 100
_MIN_USUAL_RUNS = 20
_MAX_LOOSE_RECORDS = 1000


class FlightRecorder(TracingObserver):
    """Keeps the last `before` runs in a ring, and hands them over with each run that fails or is slow.

    Slow is above `slow_s` or, without that, above `slow_factor` times the median of recent runs.
    """

    def __init__(
        self,
        sink: EventSink,
        *more_sinks: EventSink,
        before: int = 8,
        slow_s: float | None = None,
        slow_factor: float = 3.0,
        mask: EventType | None = None,
    ) -> None:
        if before < 0 or slow_factor <= 1 or (slow_s is not None and slow_s < 0):
            raise UsageError(
                "FlightRecorder takes no negative `before` or `slow_s`, and a `slow_factor` above 1"
            )
        super().__init__(sink, *more_sinks, mask=mask)
        self.incidents = 0
        self._ring: deque[RunRecord] = deque(maxlen=before)
        self._loose: deque[RunRecord] = deque(maxlen=_MAX_LOOSE_RECORDS)  # settings and counters
        self._slow_factor = slow_factor if slow_s is None else None
        self._slow_ns = float("inf") if slow_s is None else slow_s * 1e9
        self._recent_ns: deque[int] = deque(maxlen=_USUAL_RUNS)
        self._runs = 0
        self._lock = threading.RLock()

    def _hand_over(self, record: RunRecord, run: Run | None) -> None:
        with self._lock:
            if run is None:
                self._loose.append(record)
                return
            is_incident = run.status or run.duration_ns > self._slow_ns
            self._learn(run.duration_ns)
            records = [*self._loose, *self._ring, record] if is_incident else []
            if is_incident:
                self.incidents += 1
                self._loose.clear()
                self._ring.clear()
            else:
                self._ring.append(record)
        for kept in records:
            super()._hand_over(kept, run)
        self._leave_if_closed()

    def on_fork(self) -> None:
        super().on_fork()
        self._lock = threading.RLock()

    def _learn(self, duration_ns: int) -> None:
        self._recent_ns.append(duration_ns)
        self._runs += 1
        if self._slow_factor and self._runs % _MIN_USUAL_RUNS == 0:
            self._slow_ns = self._slow_factor * statistics.median(self._recent_ns)

    def _write_latencies(self, subscription: Subscription) -> None:
        """Write none: beside runs that were picked for being slow, they would misstate the cost."""
