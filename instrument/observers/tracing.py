"""The observer behind logs and traces."""

from __future__ import annotations

from instrument.events import Event, EventType
from instrument.observer import Observer
from instrument.records import EventSink, LatencyRecord, RunRecord
from instrument.runs import Run
from instrument.subscription import EndReason, Subscription

_LATENCY_PERIOD_NS = 1_000_000_000


class TracingObserver(Observer):
    """Hands each run it sees to every sink, whole, along with the latency of the runs it did not see.

    It leaves when all its sinks are closed. One tracer may be attached to several sessions.
    """

    mask = (
        EventType.DEFAULT | EventType.OPERATOR_INVOKE_EVENT | EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT
    )

    def __init__(self, sink: EventSink, *more_sinks: EventSink, mask: EventType | None = None) -> None:
        """Whatever the `mask`, each run's own `invoke` event is kept: analysis rests on it."""
        if mask is not None:
            self.mask = mask | EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT
        self._sinks = (sink, *more_sinks)
        self._events: dict[Run | None, list[Event]] = {}
        self._latencies_due_ns: dict[Subscription, int] = {}

    def on_attach(self, subscription: Subscription) -> None:
        self._latencies_due_ns[subscription] = 0

    def on_run_begin(self, run: Run) -> None:
        self._events[run] = []

    def on_end(self, event: Event) -> None:
        events = self._events.get(event.frame.run)
        if events is not None:
            events.append(event)
        else:
            self._write_run(RunRecord(event.frame.bus.source, None, 1.0, [event]))

    on_add = on_end

    def on_run_end(self, run: Run) -> None:
        events = self._events.pop(run, None)
        if events is None:
            return  # attached twice to this bus, and already written
        subscription = next(s for s in run.weights if s.observer is self)
        self._write_run(RunRecord(subscription.bus.source, run.id, run.weights[subscription], events))
        if run.start_ns >= self._latencies_due_ns[subscription]:
            self._latencies_due_ns[subscription] = run.start_ns + _LATENCY_PERIOD_NS
            self._write_latencies(subscription)

    def on_detach(self, subscription: Subscription) -> None:
        del self._latencies_due_ns[subscription]
        self._write_latencies(subscription)

    def _write_run(self, record: RunRecord) -> None:
        any_open = False
        for sink in self._sinks:
            if not sink.closed:
                any_open = True
                sink.write_run(record)
        if not any_open:
            for subscription in list(self._latencies_due_ns):
                subscription.detach(EndReason.CLOSED)

    def _write_latencies(self, subscription: Subscription) -> None:
        for model, counts in subscription.take_unobserved().items():
            for sink in self._sinks:
                sink.write_latencies(LatencyRecord(subscription.bus.source, model, counts))
