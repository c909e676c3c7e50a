"""The observers behind logs and traces: one that hands over every run, and one that waits for trouble."""

from __future__ import annotations

import statistics
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from time import perf_counter_ns

from instrument.core.events import TELEMETRY_TYPES, EventType, ModelInfo, Source, Status
from instrument.core.observer import Hook, Observer, definition_depth
from instrument.core.record import RunRecord
from instrument.core.subscription import EndReason, Subscription
from instrument.errors import UsageError
from instrument.records import EventSink, LatencyRecord, check_sink

_LATENCIES_PERIOD_NS = 500_000_000
_USUAL_RUNS = 100
_MIN_USUAL_RUNS = 20
_MAX_LOOSE_RECORDS = 1000
_SINK_METHODS = {"on_record": "write_call", "on_request": "write_request", "on_load": "write_load"}


class TracingObserver(Observer):
    """Hands each run it sees to every sink, whole, along with the latency of the runs it did not see.

    It leaves when all its sinks are closed. One tracer may be attached to several sessions.
    """

    mask = (
        Observer.mask
        | EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT
        | EventType.COUNTER_EVENT
        | TELEMETRY_TYPES
    )
    lets_sampler_choose = True

    def __init__(self, sink: EventSink, *more_sinks: EventSink, mask: EventType | None = None) -> None:
        """Whatever the `mask`, each run's own `invoke` event is kept: analysis rests on it."""
        if mask is not None:
            self.mask = mask | EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT
        self._sinks = (sink, *more_sinks)
        for each in self._sinks:
            check_sink(each, "write_run", "ArrowSink")
            if hasattr(each, "before_close"):
                each.before_close(self._hand_over_the_rest)
            if hasattr(each, "poll_latencies"):
                each.poll_latencies(self._write_latencies)
        self._sampling_sinks = [each for each in self._sinks if not _takes_every_call(each)]
        self._subscriptions: list[Subscription] = []
        self._calls: deque[RunRecord] = deque()
        """Those whose latencies the sinks that take only sampled runs have yet to get."""
        self._latencies_due_ns = 0

    def functions_for(self, hook: str) -> Sequence[Hook]:
        method = _SINK_METHODS[hook]
        if hook == "on_record":
            direct = [getattr(sink, method) for sink in self._sinks if _takes_every_call(sink)]
            direct += [self._write_sampled] if self._sampling_sinks else []
        else:
            direct = [getattr(sink, method) for sink in self._sinks if hasattr(sink, method)]
        return [*direct, *super().functions_for(hook)]

    def on_attach(self, subscription: Subscription) -> None:
        self._subscriptions.append(subscription)
        self._leave_if_closed()

    def on_detach(self, subscription: Subscription) -> None:
        self._subscriptions.remove(subscription)
        self._write_latencies()

    def on_fork(self) -> None:
        self._calls.clear()  # the parent reports these

    def _write_sampled(self, record: RunRecord) -> None:
        for sink in self._sampling_sinks:
            if sink.closed:
                self._leave_if_closed()
            elif record.weight:
                sink.write_run(record)
        if record.is_request:
            self._calls.append(record)
            if record.start_ns >= self._latencies_due_ns:
                self._write_latencies()

    def _write_latencies(self) -> None:
        self._latencies_due_ns = perf_counter_ns() + _LATENCIES_PERIOD_NS
        by_model: dict[tuple[Source, ModelInfo | None], list[RunRecord]] = defaultdict(list)
        with suppress(IndexError):  # other threads may be taking them too
            while call := self._calls.popleft():
                by_model[call.source, call.model].append(call)
        for (source, model), calls in by_model.items():
            for sink in self._sampling_sinks:
                sink.write_latencies(LatencyRecord(source, model, calls))

    def _hand_over_the_rest(self) -> None:
        """A sink is closing. Save the requests that have finished inside a run whose scope is still open."""
        self._leave_if_closed()
        if not all(sink.closed for sink in self._sinks):
            for subscription in list(self._subscriptions):
                subscription.send_finished_calls()
            self._write_latencies()

    def _leave_if_closed(self) -> None:
        if all(sink.closed for sink in self._sinks):
            for subscription in list(self._subscriptions):
                subscription.detach(EndReason.CLOSED)


def _takes_every_call(sink: object) -> bool:
    """A subclass that overrides only `write_run` counts on getting the runs there."""
    others = definition_depth(sink, "write_run", "write_latencies")
    return hasattr(type(sink), "write_call") and definition_depth(sink, "write_call") <= others


class FlightRecorder(TracingObserver):
    """Keeps the last `before` runs in a ring, and hands them over with each run that fails or is slow.

    Slow is above `slow_s` or, without that, above `slow_factor` times the median of recent runs.
    """

    lets_sampler_choose = False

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

    def functions_for(self, hook: str) -> Sequence[Hook]:
        return Observer.functions_for(self, hook)  # nothing goes straight to the sinks

    def on_record(self, record: RunRecord) -> None:
        # Beside runs that were picked for being slow, the others' latencies would misstate the cost.
        if not record.weight:
            return
        with self._lock:
            if record.run is None:
                self._loose.append(record)
                return
            has_failed = any(call.status == Status.ERROR for call in record.calls())
            is_incident = has_failed or record.duration_ns > self._slow_ns
            self._learn(record.duration_ns)
            records = [*self._loose, *self._ring, record] if is_incident else []
            if is_incident:
                self.incidents += 1
                self._loose.clear()
                self._ring.clear()
            else:
                self._ring.append(record)
        for sink in self._sinks:
            for kept in () if sink.closed else records:
                sink.write_run(kept)
        self._leave_if_closed()

    def on_fork(self) -> None:
        self._lock = threading.RLock()
        self._ring.clear()  # the parent reports these
        self._loose.clear()

    def _learn(self, duration_ns: int) -> None:
        self._recent_ns.append(duration_ns)
        self._runs += 1
        if self._slow_factor and self._runs % _MIN_USUAL_RUNS == 0:
            self._slow_ns = self._slow_factor * statistics.median(self._recent_ns)
