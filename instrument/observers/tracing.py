"""The observer behind logs and traces."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from instrument.core.batches import Spans, WholeRun
from instrument.core.events import RUN_TAG, TELEMETRY_TYPES, Event, EventType, Run
from instrument.core.observer import Observer
from instrument.core.subscription import EndReason, Subscription
from instrument.observers.twins import await_twins
from instrument.records import EventSink, RunRecord, check_sink

_LATENCIES_PERIOD_NS = 500_000_000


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
            if hasattr(each, "before_close"):
                each.before_close(self._hand_over_the_rest)
            if hasattr(each, "poll_latencies"):
                each.poll_latencies(self._write_all_latencies)
        self._entries: dict[Run, list[Event | Spans]] = {}
        self._subscriptions: list[Subscription] = []
        self._latencies_due_ns = 0

    def on_attach(self, subscription: Subscription) -> None:
        self._subscriptions.append(subscription)

    def _keep(self, entry: Event | Spans) -> None:
        run = entry.frame.run
        if run is None or run.ended:
            self._hand_over(RunRecord(entry.frame.state.source, None, 1.0, [entry]), None)
        else:
            self._entries.setdefault(run, []).append(entry)

    on_end = on_add = on_spans = _keep  # type: ignore[assignment]

    def on_run_end(self, run: Run) -> None:
        # It is None the second time if this tracer is attached twice to one bus.
        entries = self._entries.pop(run, None)
        for subscription, weight in run.weights.items() if entries else ():
            if subscription.observer is self and entries:
                self._hand_over(RunRecord(entries[0].frame.state.source, run.id, weight, entries), run)
                if run.start_ns >= self._latencies_due_ns:
                    self._write_all_latencies()
                break

    @property
    def on_whole_run(self) -> Callable[[WholeRun], object] | None:
        # A subclass of the tracer or of its sink may count on the calls that this shortcut leaves out.
        is_plain = type(self) is TracingObserver and "write_whole_run" in vars(type(self._sinks[0]))
        return self._write_whole_run if is_plain and len(self._sinks) == 1 else None

    def _write_whole_run(self, run: WholeRun) -> None:
        sink: Any = self._sinks[0]
        if sink.closed:
            self._leave_if_closed()
            return
        sink.write_whole_run(run)
        if run.start_ns >= self._latencies_due_ns:
            self._write_all_latencies()

    def on_detach(self, subscription: Subscription) -> None:
        self._subscriptions.remove(subscription)
        self._write_latencies(subscription)

    def on_fork(self) -> None:
        self._entries = {}

    def _hand_over_the_rest(self) -> None:
        """A sink is closing. Save the requests that have finished inside a run whose scope is still open."""
        await_twins(self._entries)  # or else such a run would be written in two pieces
        for run, entries in list(self._entries.items()):
            tags = [_tag_of(entry) for entry in entries[:]]
            ends = [count for count, tag in enumerate(tags, 1) if tag == RUN_TAG]
            if ends:
                finished = entries[: ends[-1]]
                del entries[: ends[-1]]
                weight = next(weight for s, weight in run.weights.items() if s.observer is self)
                self._hand_over(RunRecord(finished[0].frame.state.source, run.id, weight, finished), run)
        self._write_all_latencies()

    def _write_all_latencies(self) -> None:
        self._latencies_due_ns = perf_counter_ns() + _LATENCIES_PERIOD_NS
        for subscription in list(self._subscriptions):
            self._write_latencies(subscription)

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


def _tag_of(entry: Event | Spans) -> str:
    """Return an event's tag, or that of a batch's first step."""
    return entry.tag if isinstance(entry, Event) else "".join(step.tag for step in entry.steps[:1])
