"""Works out which hooks hear which type of event, so that publishing is a plain loop over a tuple.

Every attach or detach makes a new `Routing`. A run keeps the one that it began with, and needs no lock.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from instrument.core.batches import Spans
from instrument.core.events import EventType
from instrument.core.observer import TENSORS, Hook
from instrument.core.subscription import Subscription

Receivers = tuple[tuple[Subscription, Hook], ...]

_OPERATORS = int(EventType.OPERATOR_INVOKE_EVENT)
_MAX_CACHED = 256  # random samplers can combine in exponentially many ways


class Route(NamedTuple):
    """The receivers of one event type, for each of the bus's three blinker signals."""

    began: Receivers
    ended: Receivers
    added: Receivers


class Audience:
    """The subscriptions that hear one run, sorted by what they hear. `muted` names the silent signals."""

    def __init__(self, subscriptions: Sequence[Subscription], muted: Collection[str] = ()) -> None:
        def receivers(hook: str, signal: str, types: int) -> Receivers:
            hooks = [(s, getattr(s.hooks, hook)) for s in subscriptions if s.hooks.mask & types]
            return () if signal in muted else tuple(pair for pair in hooks if pair[1])

        self.subscriptions = subscriptions
        self.routes: dict[int, Route] = {}
        for type in map(int, EventType):
            route = Route(
                receivers("begin", "began", type & ~TENSORS),
                receivers("end", "ended", type & ~TENSORS),
                receivers("tensor" if type == TENSORS else "add", "added", type),
            )
            if any(route):
                self.routes[type] = route
        self.run_begins = tuple((s, s.hooks.run_begin) for s in subscriptions if s.hooks.run_begin)
        self.spans = receivers("spans", "ended", ~TENSORS)
        self.tensors = receivers("tensors", "added", TENSORS)
        self.mask = sum(self.routes)
        """The event types that somebody hears."""
        self.live_mask = sum(type for type, route in self.routes.items() if route.began)
        """The event types that somebody wants to hear of before they start."""
        operators = self.routes.get(_OPERATORS)
        self.wants = (
            self.mask if operators and (operators.began or operators.ended) else self.mask & ~_OPERATORS
        )
        """The types worth an engine's effort. Its operators never go to `on_add`, so that hook wants none."""


class Routing:
    """The active subscriptions of a bus at one moment, with their audiences cached."""

    def __init__(self, subscriptions: Sequence[Subscription], muted: Collection[str]) -> None:
        self.subscriptions = tuple(subscriptions)
        self._muted = muted
        self._listeners: dict[object, tuple[Subscription, ...]] = {}
        self._audiences: dict[object, Audience] = {}

    def listeners(self, publisher: object) -> tuple[Subscription, ...]:
        """Return the subscriptions that may hear this publisher. All of them hear a run that names none."""
        found = self._listeners.get(publisher)
        if found is None:
            if len(self._listeners) >= _MAX_CACHED:
                self._listeners.clear()
            found = tuple(
                s for s in self.subscriptions if publisher is None or s.publisher in (None, publisher)
            )
            self._listeners[publisher] = found
        return found

    def audience(self, takers: tuple[Subscription, ...], publisher: object) -> Audience:
        """Return the audience made of those `takers` of a run that may hear this publisher."""
        found = self._audiences.get((takers, publisher))
        if found is None:
            if len(self._audiences) >= _MAX_CACHED:
                self._audiences.clear()
            found = Audience([s for s in takers if s in self.listeners(publisher)], self._muted)
            self._audiences[takers, publisher] = found
        return found


def deliver(receivers: Receivers, item: object) -> None:
    """Call each hook with `item`. A hook that raises ends its subscription, which then gets nothing more."""
    for subscription, hook in receivers:
        if subscription.error is None:
            try:
                hook(item)
            except Exception as error:
                subscription.fail(error)


def deliver_spans(receivers: Receivers, spans: Spans) -> None:
    """Give each receiver the part of a batch that its mask asks for."""
    for subscription, hook in receivers:
        mask, types = subscription.hooks.mask, spans.types
        if types & mask and subscription.error is None:
            try:
                hook(spans.filtered(mask) if types & ~mask else spans)
            except Exception as error:
                subscription.fail(error)
