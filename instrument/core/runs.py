"""The life of a run.

A request may pass through several engines, inside one `with bus.run()`. Each of these is a *part* of the
same run, with an `invoke` event of its own. The first part starts the run, and the last to close ends it.
"""

from __future__ import annotations

from collections import deque
from time import perf_counter_ns

from instrument.annotations import NO_CONTEXT, Context, merged
from instrument.core.events import COSTLY_TYPES, RUN_TAG, SUBGRAPH_TAG, Event, EventType, Frame, Run, Status
from instrument.core.facts import Outset, RequestFacts, Shapes, facts_since
from instrument.core.places import Place
from instrument.core.routing import Routing
from instrument.core.subscription import Subscription
from instrument.telemetry import TelemetrySource

# A program may never leave a run's scope. Past either limit the run is ended, so later ones stand alone.
MAX_PARTS = 256
MAX_AGE_NS = 60 * 10**9


class OpenRun(Run):
    """A run as the bus sees it. It was offered to those `asked`, and taken by the keys of `weights`."""

    def __init__(
        self,
        routing: Routing,
        asked: tuple[Subscription, ...],
        weights: dict[Subscription, float],
        publisher: object,
    ) -> None:
        self.routing, self.asked, self.weights = routing, asked, weights
        self.id, self.duration_ns, self.status, self.felt, self.deferred = -1, 0, 0, (), ()
        self.publishers = [publisher]
        """The publisher of each part so far, with None for a program's own `bus.run()`."""
        self.open_parts: dict[Part, None] = {}
        self.ender: Part | None = None
        """The part that closed last, and so is the one to tell the subscriptions."""
        self.ended, self.start_ns = False, perf_counter_ns()

    def admits_or_expires(self) -> bool:
        """Return whether a new part should join this run. If the run is past its limits, end its scopes."""
        if len(self.publishers) < MAX_PARTS and perf_counter_ns() - self.start_ns < MAX_AGE_NS:
            return bool(self.asked)  # if nobody was attached at its start, later observers need not miss out
        for part in [part for part in tuple(self.open_parts) if part.is_scope]:
            part.abandon()
        return False

    def end(self, end_ns: int, last: Frame) -> None:
        """Let every subscription go. If one of them raises, calling it again lets the others go."""
        self.duration_ns, publishers = self.duration_ns or end_ns - self.start_ns, self.publishers
        for subscription in self.asked:
            # A run that only other publishers served does not count for one that listens to a single one.
            wanted = subscription.publisher
            is_counted = wanted in publishers or wanted is None or not any(publishers)
            if subscription in self.weights:
                subscription.leave(self, is_counted, last)
            elif not is_counted:
                subscription.give_back(0.0)
            elif subscription.awaited_costs:
                subscription.report_cost(False, self.duration_ns)
        for note in self.felt:
            note[-1] = perf_counter_ns() - self.start_ns


class Part(Place):
    """The place of one part of a run."""

    run: OpenRun
    publisher: object = None
    is_scope = False
    """Whether it is a program's own `bus.run()`, as opposed to an engine's call."""
    serves = True
    """Whether its duration is a request's latency, unlike that of a training step."""
    watch: object = None
    """For a scope, a weak reference to it that calls `abandon` if the program drops it."""
    outset: Outset | None = None
    """None if nobody hears its `invoke` event."""
    input_shapes: Shapes = ()
    inner_context: Context = NO_CONTEXT
    """What the parts inside it were told about the request."""
    subgraph = _start_ns = _closer = 0
    _invoke: Event | None = None

    def open(self, start_ns: int) -> None:
        """Join the run and begin the `invoke` event, at `start_ns` if that is not 0."""
        self.run.open_parts[self] = None
        if self.run.ended:
            self.is_closed = True
            return
        self.thread, self.innermost = self.state.thread.id, self.outer.innermost if self.outer else None
        self.pending = None if self.is_scope else deque()
        self._invoke = self.begin(RUN_TAG, EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT, -1, -1)
        self._start_ns = start_ns or perf_counter_ns()
        if self._invoke and start_ns:
            self._invoke.start_ns = start_ns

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
            run.open_parts.pop(self, None)
            # There is no call between this test and the assignment, so no other thread can come between.
            if not run.open_parts and not run.ended:
                run.ended, run.ender = True, self
            if run.ender is self:
                run.end(end_ns, self)
                run.ender = None

    def _facts(self, outset: Outset, start_ns: int, end_ns: int) -> RequestFacts:
        """Return this part's facts. A program's own scope learns from them what it was not told itself."""
        thread, context, cpu_ns = outset
        if self.inner_context is not NO_CONTEXT:
            context = merged(context, self.inner_context)
        facts = facts_since((thread, context, cpu_ns), self._closer, start_ns, end_ns, self.input_shapes)
        place = self.outer
        while place and place.run is self.run:
            if isinstance(place, Part) and place.is_scope:
                place.input_shapes = place.input_shapes or self.input_shapes
                if context is not NO_CONTEXT:
                    place.inner_context = merged(place.inner_context, context)
                break
            place = place.outer
        return facts

    def _report(self, end_ns: int, status: int) -> None:
        run = self.run
        if self._invoke and self.outset:
            self._invoke.data = self._facts(self.outset, self._invoke.start_ns, end_ns)
        run.status = Status.ERROR if status == Status.ERROR else run.status
        try:
            if self.serves and not self.is_scope and EventType.TELEMETRY_EVENT in self.audience.routes:
                event = self.new_event(SUBGRAPH_TAG, EventType.TELEMETRY_EVENT, -1, self.subgraph, None)
                event.metric, event.start_ns = TelemetrySource.INTERPRETER.metric(status), end_ns
                self.add(event)
            self.deliver_pending()
        finally:
            self.pending, invoke, self._invoke = None, self._invoke, None
            if invoke:
                self.end(invoke, end_ns, status, 0, int(status))
        # Those who skipped the run count its latency as unobserved or, with costly events, as slowed.
        is_request = self.serves and status != Status.CANCELLED
        for subscription in run.routing.listeners(self.publisher) if is_request and self._start_ns else ():
            if subscription not in run.weights:
                is_slowed = self.audience.wants & COSTLY_TYPES
                count = subscription.count_slowed if is_slowed else subscription.count_unobserved
                count(self.model, end_ns - self._start_ns, bool(status))
