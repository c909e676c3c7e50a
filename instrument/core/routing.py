"""Works out which hooks hear which type of event, so that publishing is a plain loop over a tuple.

Every attach or detach makes a new `Routing`. A run keeps the one that it began with, and needs no lock.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import lru_cache, partial, reduce
from operator import or_
from typing import NamedTuple

from instrument.core.batches import Spans
from instrument.core.events import ONLY_SCANS, SCANS, BusState, EventType, ModelInfo
from instrument.core.observer import TENSORS, Hook
from instrument.core.record import RunRecord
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
        def hooks(name: str, signal: str, types: int) -> Receivers:
            pairs = [(s, getattr(s.hooks, name)) for s in subscriptions if s.hooks.mask & types]
            return () if signal in muted else tuple(pair for pair in pairs if pair[1])

        def keepers(signal: str, types: int) -> Receivers:
            keeping = [s for s in subscriptions if s.hooks.records and s.hooks.mask & types & ~TENSORS]
            return () if signal in muted else tuple((s, s.keep) for s in keeping)

        self.subscriptions = subscriptions
        self.routes: dict[int, Route] = {}
        for type in map(int, EventType):
            route = Route(
                hooks("begin", "began", type & ~TENSORS),
                hooks("end", "ended", type & ~TENSORS) + keepers("ended", type),
                hooks("tensor" if type == TENSORS else "add", "added", type) + keepers("added", type),
            )
            if any(route):
                self.routes[type] = route
        self.run_begins = tuple((s, s.hooks.run_begin) for s in subscriptions if s.hooks.run_begin)
        self.span_hooks = hooks("spans", "ended", ~TENSORS)
        self.span_mask = reduce(or_, (s.hooks.mask for s, _ in self.span_hooks), 0)
        self.spans = self.span_hooks + keepers("ended", ~TENSORS)
        """The receivers of a batch that is in no call's record: the hooks, and those who keep records."""
        self.tensors = hooks("tensors", "added", TENSORS)
        self.scans = hooks("scan", "added", TENSORS)
        self.mask = sum(self.routes)
        """The event types that somebody hears."""
        self.live_mask = sum(type for type, route in self.routes.items() if route.began)
        """The event types that somebody wants to hear of before they start."""
        operators = self.routes.get(_OPERATORS)
        self.wants = (
            self.mask if operators and (operators.began or operators.ended) else self.mask & ~_OPERATORS
        )
        """The types worth an engine's effort. Its operators never go to `on_add`, so that hook wants none."""
        if self.scans:
            self.wants |= SCANS | (ONLY_SCANS if len(self.scans) == len(self.tensors) else 0)
        self.needs_events = bool(self.live_mask or (muted and subscriptions))
        """Whether each call's own events must be published one by one, and not left in its record."""
        self.has_hooks = any(s.hooks.spans or s.hooks.run_end for s in subscriptions)
        """Whether anybody's code may hold the caller up after the model has finished."""


NOBODY = Audience(())


class Routing:
    """The active subscriptions of a bus at one moment, with their audiences cached."""

    def __init__(self, subscriptions: Sequence[Subscription], muted: Collection[str]) -> None:
        self.subscriptions = tuple(subscriptions)
        self.listeners = lru_cache(_MAX_CACHED)(partial(_listeners_of, self.subscriptions))
        self.audience = lru_cache(_MAX_CACHED)(partial(_audience_of, muted))


def _listeners_of(subscriptions: Sequence[Subscription], publisher: object) -> tuple[Subscription, ...]:
    """Return the subscriptions that may hear this publisher. All of them hear a run that names none.

    Those that take records come last, so that a record can say how long the others' hooks took.
    """
    hearing = [s for s in subscriptions if publisher is None or s.publisher in (None, publisher)]
    return tuple(sorted(hearing, key=lambda s: bool(s.hooks.records)))


def _audience_of(muted: Collection[str], takers: tuple[Subscription, ...], publisher: object) -> Audience:
    """Return the audience made of those `takers` of a run that may hear this publisher."""
    return Audience(_listeners_of(takers, publisher), muted)


class Listeners:
    """Who hears one publisher's calls of one model, for as long as the bus's routing stays the same."""

    def __init__(self, routing: Routing, state: BusState, publisher: object, model: ModelInfo | None) -> None:
        self.routing, self.state, self.publisher, self.model = routing, state, publisher, model
        self.subscriptions = routing.listeners(publisher)
        self.everyone = routing.audience(self.subscriptions, publisher)
        """The audience of a run that all of them take."""
        self.records: Receivers = tuple((s, hook) for s in self.subscriptions for hook in s.hooks.records)
        unsampled = RunRecord(state.source, state, model, is_request=True)
        self.unsampled_fields = unsampled[: RunRecord._fields.index("thread")]
        """How the record begins of a call that nobody takes."""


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
