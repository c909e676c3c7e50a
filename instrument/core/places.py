"""A place is where code publishes from. It knows the run, the audience and the innermost open event.

Each thread and asyncio task has a current place. Entering a run or a scope makes a new place inside the
current one. A place that is closed is simply skipped, so it does not matter where, or whether, it is left.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from instrument.core.events import OPERATOR_TYPES, BusState, Event, EventType, Frame, ModelInfo, OperatorInfo
from instrument.core.routing import Audience, Receivers, deliver

Delivery = Callable[[Receivers, Any], None]


class Place(Frame):
    """A frame that can publish."""

    thread: int
    """The one thread whose `begin` calls move `innermost`. Events from other threads do not nest."""
    is_open_call: bool
    """Whether it is the place of a call itself, and that call has not ended."""
    probe: Any
    """The `Probe` of the call that it lies in, or None."""
    pending: deque[tuple[Delivery, Receivers, Any]] | None
    """While its call runs, finished events wait in this queue, so that no hook's time is in the call's."""

    def __init__(
        self, state: BusState, audience: Audience, model: ModelInfo | None, outer: Place | None = None
    ) -> None:
        self.state, self.audience, self.model, self.outer = state, audience, model, outer
        self.plan, self.thread, self.cold, self.is_closed = "", 0, False, False
        self.is_open_call = False
        self.run = self.probe = self.innermost = self.pending = None

    @property
    def mask(self) -> int:
        """The event types that somebody hears here."""
        return self.audience.mask

    def nested(self, parent: Event | None) -> Place:
        """Make a place inside this one for the calling thread, whose events will be children of `parent`."""
        place = Place(self.state, self.audience, self.model, self)
        place.run, place.probe, place.pending = self.run, self.probe, self.pending
        place.plan, place.cold = self.plan, self.cold
        place.innermost, place.thread = parent, self.state.thread.id
        return place

    @contextmanager
    def entered(self) -> Iterator[Place]:
        """Make this the caller's current place for a `with` block, and close it afterwards."""
        token = self.state.enter(self)
        try:
            yield self
        finally:
            self.is_closed = True
            self.state.leave(self, token)

    def publish(
        self,
        tag: str,
        type: EventType,
        metadata1: int = 0,
        metadata2: int = 0,
        operator: OperatorInfo | None = None,
        *,
        metric: int = 0,
        data: Any = None,
        end_ns: int = 0,
    ) -> None:
        """Publish an event that ended now or at `end_ns`. For an operator, `metric` is its microseconds."""
        if route := self.audience.routes.get(type):
            event = Event.at(self, tag, type, metadata1, metadata2)
            event.operator, event.metric, event.data = operator, metric, data
            event.duration_ns = round(metric * 1000) if int(type) & OPERATOR_TYPES else 0
            event.start_ns = (end_ns or event.start_ns) - event.duration_ns
            if type is EventType.TENSOR_EVENT:
                deliver(route.added, event)
            else:
                self.send(deliver, route.added, event, route.began)

    def send(self, delivery: Delivery, receivers: Receivers, item: object, is_urgent: object = False) -> None:
        """Deliver an event or a batch now or, while an engine is running, when it has finished.

        An urgent one waits only if others are waiting before it, so that the order is kept.
        """
        pending = self.pending
        if pending is None or (not pending and (is_urgent or self.probe.is_closed)):
            delivery(receivers, item)
        else:
            pending.append((delivery, receivers, item))

    def deliver_pending(self) -> None:
        """Deliver all that is waiting."""
        pending = self.pending
        while pending:
            try:
                delivery, receivers, item = pending.popleft()
            except IndexError:  # a worker thread took the last one
                break
            delivery(receivers, item)

    def lift_child_of(self, ended: Event) -> None:
        """An event that began inside `ended` and outlasts it becomes its sibling."""
        event = self.innermost
        while event is not None and event.parent is not ended:
            event = event.parent
        if event is not None:
            event.parent = ended.parent
