"""From blinker signals to tuples of hooks.

`Signal.send` costs microseconds, so the signals only hold the connections. Each change to them makes a
new `Routing`, a snapshot that runs read without a lock.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import blinker

from instrument.core.events import Event, EventType

if TYPE_CHECKING:
    from instrument.core.subscription import Subscription

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Random samplers can combine in exponentially many ways.
_MAX_CACHED_AUDIENCES = 256


class Signal(blinker.Signal):
    """A blinker signal that keeps its receivers alive and in order, and makes each change in `changing`."""

    def __init__(self, changing: Callable[[], AbstractContextManager[None]]) -> None:
        super().__init__()
        self._changing = changing
        self._mute_depth = 0

    def connect(self, receiver: _Function, sender: Any = blinker.ANY, weak: bool = False) -> _Function:
        with self._changing():
            return super().connect(receiver, sender, weak=False)

    def disconnect(self, receiver: Callable[..., Any], sender: Any = blinker.ANY) -> None:
        with self._changing():
            super().disconnect(receiver, sender)

    @contextmanager
    def muted(self) -> Iterator[None]:
        self._mute(+1)
        try:
            yield
        finally:
            self._mute(-1)

    def receivers_in_order(self, sender: object) -> list[Callable[..., Any]]:
        if self.is_muted:
            return []
        wanted = {id(receiver) for receiver in self.receivers_for(sender)}
        return [receiver for receiver in self.receivers.values() if id(receiver) in wanted]

    def _mute(self, step: int) -> None:
        with self._changing():
            self._mute_depth += step
            self.is_muted = self._mute_depth > 0


@dataclass(eq=False, slots=True)
class Receiver:
    """One hook, with the event types it hears and what to do when it raises."""

    hook: Callable[[Event], object]
    mask: int
    fail: Callable[[Exception], None]
    subscription: Subscription | None = None
    in_bulk: Callable[[Any], object] | None = None
    """Set if it would as soon get a Timetable, Capture or Tensors as the events that they stand for."""

    def __call__(self, sender: object, *, event: Event) -> None:
        if event.type & self.mask:
            self.hook(event)

    def silence(self) -> None:
        """Stop delivery at once, in the runs in flight too."""
        self.hook = lambda event: None
        self.in_bulk = lambda bulk: None


@dataclass(frozen=True, slots=True)
class Route:
    """Who hears one event type."""

    began: tuple[Receiver, ...]
    ended: tuple[Receiver, ...]
    added: tuple[Receiver, ...]
    takes_timetables: bool


@dataclass(frozen=True, slots=True)
class Audience:
    mask: int
    routes: dict[int, Route]


class _Listening(dict[object, tuple["Subscription", ...]]):
    """For each publisher, the subscriptions that hear it. A run that names none is heard by all."""

    def __init__(self, subscriptions: tuple[Subscription, ...]) -> None:
        self._all = subscriptions

    def __missing__(self, publisher: object) -> tuple[Subscription, ...]:
        if len(self) >= _MAX_CACHED_AUDIENCES:
            self.clear()
        found = tuple(s for s in self._all if publisher is None or s.publisher in (None, publisher))
        return self.setdefault(publisher, found)


class Routing:
    """The subscriptions and receivers of a bus at one moment."""

    def __init__(
        self, subscriptions: Sequence[Subscription], receivers: Sequence[Sequence[Receiver]]
    ) -> None:
        """`receivers` holds those of the began, ended and added signals."""
        self.subscriptions = tuple(subscriptions)
        self._receivers = receivers
        self.has_plain_receivers = any(r.subscription is None for signal in receivers for r in signal)
        self._audiences: dict[Hashable, Audience] = {}
        is_lone_periodic = len(self.subscriptions) == 1 and self.subscriptions[0]._is_periodic
        self.lone_periodic = (
            self.subscriptions[0] if is_lone_periodic and not self.has_plain_receivers else None
        )
        self.listening = _Listening(self.subscriptions)

    def sample(self, publisher: object) -> dict[Subscription, float]:
        """Ask about a run that is starting. Those who take it are held until they leave it."""
        weights = {}
        try:
            for subscription in self.listening[publisher]:
                if weight := subscription._offer():
                    weights[subscription] = weight
        except BaseException:
            for subscription in weights:
                subscription._release()
            raise
        return weights

    def audience(self, chosen: tuple[Subscription, ...], publisher: object) -> Audience:
        """Plain receivers, and those of `chosen` that listen to `publisher` (None is heard by all)."""
        audience = self._audiences.get((chosen, publisher))
        if audience is None:
            if len(self._audiences) >= _MAX_CACHED_AUDIENCES:
                self._audiences.clear()
            listening = [s for s in chosen if s in self.listening[publisher]]
            audience = self._audiences[chosen, publisher] = self._gather(listening)
        return audience

    def _gather(self, listening: list[Subscription]) -> Audience:
        signals = [
            [r for r in receivers if r.subscription is None or r.subscription in listening]
            for receivers in self._receivers
        ]
        mask = 0
        for receivers in signals:
            for receiver in receivers:
                mask |= receiver.mask
        routes: dict[int, Route] = {}
        for type in EventType:
            if mask & type:
                began, ended, added = (tuple(r for r in receivers if r.mask & type) for receivers in signals)
                routes[type] = Route(began, ended, added, not began and all(r.in_bulk for r in ended))
        return Audience(mask, routes)


def deliver(receivers: tuple[Receiver, ...], event: Event) -> None:
    for receiver in receivers:
        try:
            receiver.hook(event)
        except Exception as error:
            receiver.fail(error)
