"""The life of a run.

A request may pass through several engines, inside one `with bus.run()`. Each of these is a *part* of the
same run, with an `invoke` event of its own. The first part starts the run, and the last to close ends it.
"""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Sequence
from time import perf_counter_ns
from typing import Any

from instrument.core.batches import Spans, Step, Steps
from instrument.core.events import COSTLY_TYPES, RUN_TAG, SUBGRAPH_TAG, Event, EventType, Run, Status
from instrument.core.places import Place
from instrument.core.routing import Routing, deliver_spans
from instrument.core.subscription import Subscription
from instrument.telemetry import TelemetrySource

# A program may never leave a run's scope. Past either limit the run is ended, so later ones stand alone.
MAX_PARTS = 256
MAX_AGE_NS = 60 * 10**9

_INSTRUMENTATION = EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT


class OpenRun(Run):
    """A run as the bus sees it. It was offered to those `asked`, and taken by the keys of `weights`."""

    routing: Routing
    asked: tuple[Subscription, ...]
    open_parts: set[Part]
    publishers: list[object]
    """The publisher of each part so far, with None for a program's own `bus.run()`."""
    ender: Part | None = None
    """The part that closed last, and so is the one to tell the subscriptions."""

    def admits_or_expires(self) -> bool:
        """Return whether a new part should join this run. If the run is past its limits, end its scopes."""
        if len(self.publishers) < MAX_PARTS and perf_counter_ns() - self.start_ns < MAX_AGE_NS:
            return bool(self.asked)  # if nobody was attached at its start, later observers need not miss out
        for part in [part for part in tuple(self.open_parts) if part.is_scope]:
            part.abandon()
        return False

    def end(self, end_ns: int) -> None:
        """Let every subscription go. If one of them raises, calling it again lets the others go."""
        self.duration_ns = self.duration_ns or end_ns - self.start_ns
        for subscription in self.asked:
            # A run that only other publishers served does not count for one that listens to a single one.
            wanted, publishers = subscription.publisher, self.publishers
            is_counted = wanted in publishers or wanted is None or not any(publishers)
            if subscription in self.weights:
                subscription.leave(self, is_counted)
            elif not is_counted:
                subscription.give_back(0.0)
            elif subscription.awaited_costs:
                subscription.report_cost(False, self.duration_ns)


class _InvokeOnDemand:
    """Stands for a part's `innermost` until that is first read or set."""

    def __get__(self, part: Part, owner: type) -> Event | None:
        return part.begin_invoke()


class Part(Place):
    """The place of one part of a run.

    Usually an engine publishes one batch and nothing else. The part then adds its own `invoke` and status to
    that batch, and makes no `Event` at all. It makes `invoke` only when an event needs it as a parent.
    """

    run: OpenRun
    publisher: object = None
    is_scope = False
    """Whether it is a program's own `bus.run()`, as opposed to an engine's call."""
    serves = True
    """Whether its duration is a request's latency, unlike that of a training step."""
    subgraph = start_ns = _closer = 0
    parent: Event | None = None
    """The event of the enclosing part that this one is inside."""
    batch: tuple[Steps, Sequence[int]] | None = (Steps(()), ())
    """The one batch published so far, which may be empty. It is None once `invoke` has been made."""
    watch: object = None
    """For a scope, a weak reference to it that calls `abandon` if the program drops it."""
    innermost: Any = _InvokeOnDemand()
    _invoke: Event | None = None

    def begin_invoke(self) -> Event | None:
        """Make the `invoke` event. This happens at the latest when anything first reads `innermost`."""
        batch, self.batch, self.innermost = self.batch, None, self.parent
        self.pending = None if self.is_scope else deque()
        self._invoke = self.begin(RUN_TAG, _INSTRUMENTATION, -1, -1)
        if self._invoke and self.start_ns:
            self._invoke.start_ns = self.start_ns
        if batch and batch[0]:
            self.send(deliver_spans, self.audience.spans, Spans(self, self._invoke or self.parent, *batch))
        return self._invoke or self.parent

    def abandon(self, watch: object = None) -> None:
        """Close a part that its owner has failed to close."""
        self.close(Status.CANCELLED)

    def close(self, status: int) -> None:
        """End the part, and the run if it was the last. Any thread may call it, any number of times."""
        end_ns, run, state = perf_counter_ns(), self.run, self.state
        was_closed, self.is_closed, self._closer = self.is_closed, True, self._closer or state.thread.id
        if self._closer != state.thread.id or state is not state.bus.state:
            return  # the first thread to come does it all; after a fork, the parent process does
        try:
            if not was_closed:
                self._report(end_ns, status)
        finally:
            run.open_parts.discard(self)
            # There is no call between this test and the assignment, so no other thread can come between.
            if not run.open_parts and not run.ended:
                run.ended, run.ender = True, self
            if run.ender is self:
                run.end(end_ns)
                run.ender = None

    def _report(self, end_ns: int, status: int) -> None:
        run, has_status = self.run, self.serves and not self.is_scope
        if self.batch and has_status and not status:
            (steps, times_ns), self.batch, self.innermost = self.batch, None, self.parent
            times_ns = (
                array("q", (self.start_ns, end_ns)) + array("q", times_ns) + array("q", (end_ns, end_ns))
            )
            whole = steps.cache.get(self.subgraph) or _whole(steps, self.subgraph)
            deliver_spans(self.audience.spans, Spans(self, self.parent, whole, times_ns))
        else:
            run.status = Status.ERROR if status == Status.ERROR else run.status
            event = self.new_event(SUBGRAPH_TAG, EventType.TELEMETRY_EVENT, -1, self.subgraph, None)
            event.metric, event.start_ns = TelemetrySource.INTERPRETER.metric(status), end_ns
            try:
                if has_status:
                    self.add(event)
                self.deliver_pending()
            finally:
                self.pending, invoke, self._invoke = None, self._invoke, None
                if invoke:
                    self.end(invoke, end_ns, status, 0, int(status))
        # Those who skipped the run count its latency as unobserved, unless it collected costly events.
        if not self.audience.wants & COSTLY_TYPES and self.serves and status != Status.CANCELLED:
            for subscription in run.routing.listeners(self.publisher):
                if subscription not in run.weights:
                    subscription.count_unobserved(self.model, end_ns - self.start_ns, bool(status))


def _whole(steps: Steps, subgraph: int) -> Steps:
    """Put an engine's steps inside `invoke`, with the status of a successful run after them."""
    success = TelemetrySource.INTERPRETER.metric(Status.OK)
    status = Step(SUBGRAPH_TAG, -1, None, subgraph, EventType.TELEMETRY_EVENT, 0, True, success)
    inside = (step._replace(parent=step.parent + 1) for step in steps)
    whole = steps.cache[subgraph] = Steps([Step(RUN_TAG, 0, type=_INSTRUMENTATION), *inside, status])
    return whole
