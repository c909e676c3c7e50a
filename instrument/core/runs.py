"""The life of a run.

A request may pass through several engines, inside one `with bus.run()`. Each of these is a *part* of the
same run, with an `invoke` event of its own. The first part starts the run, and the last to close ends it.
"""

from __future__ import annotations

from time import perf_counter_ns

from instrument.core.events import COSTLY_TYPES, RUN_TAG, BusState, Event, EventType, Run, Status
from instrument.core.places import Place
from instrument.core.routing import Routing, deliver
from instrument.core.subscription import Subscription

# A program may never leave a run's scope. Past either limit the run is ended, so later ones stand alone.
MAX_PARTS = 256
MAX_AGE_NS = 60 * 10**9

_INSTRUMENTATION = EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT


class OpenRun(Run):
    """A run as the bus sees it. It was offered to those `asked`, and taken by the keys of `weights`."""

    ender: Part | None = None
    """The part that closed last, and so is the one to tell the subscriptions."""

    def __init__(
        self, routing: Routing, asked: tuple[Subscription, ...], weights: dict[Subscription, float]
    ) -> None:
        self.routing, self.asked, self.weights = routing, asked, weights
        self.open_parts: set[Part] = set()
        self.publishers: list[object] = []
        """The publisher of each part so far, with None for a program's own `bus.run()`."""
        self.start_ns = perf_counter_ns()

    def start(self, state: BusState) -> None:
        """Tell the subscriptions that took the run that it begins."""
        for subscription in tuple(self.weights):
            if not subscription.enter(self):
                subscription.give_back(self.weights.pop(subscription))
        if self.weights:
            self.id = next(state.run_ids)
            deliver(tuple([(s, s.hooks.run_begin) for s in self.weights if s.hooks.run_begin]), self)

    def admits_or_expires(self) -> bool:
        """Return whether a new part should join this run. If the run is past its limits, end its scopes."""
        if len(self.publishers) < MAX_PARTS and perf_counter_ns() - self.start_ns < MAX_AGE_NS:
            return bool(self.asked)  # if nobody was attached at its start, later observers need not miss out
        for part in [part for part in tuple(self.open_parts) if part.is_scope]:
            part.abandon()
        return False

    def end(self, end_ns: int) -> None:
        """Let every subscription go, even if one of them raises. It is safe to repeat."""
        self.duration_ns = self.duration_ns or end_ns - self.start_ns
        asked, self.asked = self.asked, ()
        try:
            for subscription in asked:
                if not self._counts_for(subscription):
                    subscription.give_back(self.weights.get(subscription, 0.0))
                elif subscription.awaited_costs and subscription not in self.weights:
                    subscription.report_cost(False, self.duration_ns)
        finally:
            self._let_go(tuple(self.weights))

    def _let_go(self, subscriptions: tuple[Subscription, ...]) -> None:
        for position, subscription in enumerate(subscriptions):
            try:
                subscription.leave(self, self._counts_for(subscription))
            except BaseException:
                self._let_go(subscriptions[position + 1 :])
                raise

    def _counts_for(self, subscription: Subscription) -> bool:
        """A run that only other publishers served does not count for one that listens to a single one."""
        wanted = subscription.publisher
        return wanted is None or wanted in self.publishers or not any(self.publishers)


class Part(Place):
    """The place of one part of a run."""

    run: OpenRun
    publisher: object = None
    is_scope = False
    """Whether it is a program's own `bus.run()`, as opposed to an engine's call."""
    serves = True
    """Whether its duration is a request's latency, unlike that of a training step."""
    invoke: Event | None = None
    start_ns = _closer = 0
    watch: object = None
    """A weak reference to the engine's handle on the part, which calls `abandon` if that is dropped."""

    def begin_invoke(self) -> None:
        """Start the part's clock and its `invoke` event."""
        self.thread = self.state.thread.id
        self.invoke = self.begin(RUN_TAG, _INSTRUMENTATION, -1, -1)
        self.start_ns = perf_counter_ns()

    def close(self, status: int) -> None:
        """End the part, and the run if it was the last. Any thread may call it, any number of times."""
        try:
            self._close(status)
        except BaseException:
            self._close(Status.ERROR)  # a signal's exception may have cut the first attempt short
            raise

    def _close(self, status: int) -> None:
        end_ns, run, thread = perf_counter_ns(), self.run, self.state.thread.id
        was_closed, self.is_closed, self.watch = self.is_closed, True, None
        self._closer = self._closer or thread
        if self._closer != thread:
            return  # the first thread to come does all of it
        if self.state is not self.state.bus.state:
            return  # it was open at a fork, and the parent process reports it
        try:
            if not was_closed:
                if status == Status.ERROR:
                    run.status = status
                self._report(end_ns, status)
        finally:
            run.open_parts.discard(self)
            # There is no call between this test and the assignment, so no other thread can come between.
            if not run.open_parts and not run.ended:
                run.ended, run.ender = True, self
            if run.ender is self:
                run.end(end_ns)
                run.ender = None

    def abandon(self, watch: object = None) -> None:
        """Close a part that its owner has failed to close."""
        self.close(Status.CANCELLED)

    def _report(self, end_ns: int, status: int) -> None:
        invoke, self.invoke = self.invoke, None
        try:
            self.deliver_pending()
        finally:
            self.pending = None
            if invoke:
                self.end(invoke, end_ns, status, 0, int(status))
        # Those who skipped the run count its latency as unobserved, unless it collected costly events.
        is_ordinary = self.serves and not self.audience.wants & COSTLY_TYPES and status != Status.CANCELLED
        if is_ordinary and self.start_ns:
            for subscription in self.run.routing.listeners(self.publisher):
                if subscription not in self.run.weights:
                    subscription.count_unobserved(self.model, end_ns - self.start_ns, bool(status))
