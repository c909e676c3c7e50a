"""The observer behind logs and traces."""

from __future__ import annotations

from collections.abc import Callable

from instrument.bulk import Capture
from instrument.core.batches import Timetable
from instrument.core.events import TELEMETRY_TYPES, Event, EventType
from instrument.core.observer import Observer
from instrument.core.runs import Run
from instrument.core.subscription import EndReason, Subscription
from instrument.records import EventSink, RunRecord, check_sink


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

    def __init__(self, sink: EventSink, *more_sinks: EventSink, mask: EventType | None = None) -> None:
        """Whatever the `mask`, each run's own `invoke` event is kept: analysis rests on it."""
        if mask is not None:
            self.mask = mask | EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT
        self._sinks = (sink, *more_sinks)
        for each in self._sinks:
            check_sink(each, "write_run", "ArrowSink")
        self._events: dict[Run | None, list[Event | Timetable]] = {}
        self._subscriptions: list[Subscription] = []

    def on_attach(self, subscription: Subscription) -> None:
        self._subscriptions.append(subscription)

    def on_run_begin(self, run: Run) -> None:
        self._events[run] = []

    def on_end(self, event: Event) -> None:
        events = self._events.get(event.frame.run)
        if events is not None:
            events.append(event)
        else:
            self._hand_over(RunRecord(event.frame.bus.source, None, 1.0, [event]), None)

    on_add = on_end

    def on_run_end(self, run: Run) -> None:
        events = self._events.pop(run, None)
        if events is None:
            return  # attached twice to this bus, and already written
        for subscription, weight in run.weights.items():
            if subscription.observer is self:
                self._hand_over(RunRecord(subscription.bus.source, run.id, weight, events), run)
                self._write_latencies(subscription)
                break

    def on_detach(self, subscription: Subscription) -> None:
        self._subscriptions.remove(subscription)
        self._write_latencies(subscription)

    def _in_bulk(self, hook: str) -> Callable[[Timetable | Capture], object] | None:
        return self._take_whole if getattr(type(self), hook) is TracingObserver.on_end else None

    def _take_whole(self, whole: Timetable | Capture) -> None:
        if isinstance(whole, Timetable):
            self._events[whole.frame.run].append(whole)
        elif (events := self._events.get(whole.frame.run)) is not None:
            events += whole.readings
        else:
            self._hand_over(RunRecord(whole.frame.bus.source, None, 1.0, whole.readings), None)

    def _hand_over(self, record: RunRecord, run: Run | None) -> None:
        for sink in self._sinks:
            if sink.closed:
                self._leave_if_closed()
            else:
                sink.write_run(record)

    def _leave_if_closed(self) -> None:
        if all(sink.closed for sink in self._sinks):
            for subscription in list(self._subscriptions):
                subscription.detach(EndReason.CLOSED)

    def _write_latencies(self, subscription: Subscription) -> None:
        for record in subscription.take_unobserved():
            for sink in self._sinks:
                sink.write_latencies(record)
