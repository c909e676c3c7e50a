"""Who is attached to a bus, and its live events. `instrument.Bus` adds runs, scopes and counters."""

from __future__ import annotations

import copy
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter_ns
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import blinker

from instrument.core.events import (
    RUN_TYPE,
    TELEMETRY_TYPES,
    BusState,
    Event,
    EventType,
    ModelInfo,
    OperatorInfo,
    Source,
    Status,
)
from instrument.core.observer import Observer
from instrument.core.places import Place
from instrument.core.routing import Audience, Routing, deliver
from instrument.core.subscription import Subscription
from instrument.forking import call_after_fork
from instrument.pauses import watch_pauses
from instrument.sampling import Sampler, StopRule

_Function = TypeVar("_Function", bound=Callable[..., Any])

_UNSAMPLED_TYPES = EventType.COUNTER_EVENT | TELEMETRY_TYPES
_HOOKS_OF_SIGNAL = {"began": ["on_begin"], "ended": ["on_end"], "added": ["on_add", "on_tensor"]}


class BaseBus:
    """Keeps the subscriptions, and knows each thread's current place."""

    def __init__(self, *, strict: bool = False) -> None:
        self.strict = strict
        self.idle = True
        """Whether nothing is attached or connected, so that a publisher may skip the bus altogether."""
        self.began, self.ended, self.added = (Signal(self, name) for name in _HOOKS_OF_SIGNAL)
        self.state = BusState(self)
        self.routing = Routing((), ())
        self.outside = Place(self.state, Audience(()), None)
        """The place of events that are in no run."""
        self.publishers: WeakKeyDictionary[Any, None] = WeakKeyDictionary()
        """The `Publisher`s on this bus, in order."""
        self._attached: dict[Subscription, None] = {}
        self._lock = threading.RLock()
        self.model_indexes = itertools.count()
        self._refreshes = 0
        call_after_fork(self._after_fork)

    @property
    def source(self) -> Source:
        """This bus's identity in logs. A forked child has its own."""
        return self.state.source

    @source.setter
    def source(self, source: Source) -> None:
        self.state.source = source
        self.refresh()

    @property
    def subscriptions(self) -> tuple[Subscription, ...]:
        """The active subscriptions of observers, in the order they were attached."""
        return tuple(s for s in self.routing.subscriptions if s.active and type(s.observer) is not _Receiver)

    def attach(
        self,
        observer: Observer,
        *,
        sample: Sampler | None = None,
        until: StopRule | Sequence[StopRule] | None = None,
        publisher: object = None,
    ) -> Subscription:
        """Give `observer` the runs that `sample` picks (all by default), until any stop rule is met.

        With a `publisher`, the runs of other publishers are not heard. Engines build what the observer needs
        here, off the serving path. If they cannot, the subscription comes back ended, with its `error`.
        """
        subscription = Subscription(self, observer, sample, until, publisher)
        observer.on_attach(subscription)
        try:
            for each in [reference() for reference in self.publishers.keyrefs()]:
                if each and publisher in (None, each) and subscription.active:
                    each.prepare_for(subscription)
            self._attached[subscription] = None
        except BaseException:
            subscription.detach()
            raise
        finally:
            subscription.start()
        self.refresh()
        return subscription

    def describe_model(
        self, name: str, hash: str = "", properties: Mapping[str, str] | None = None
    ) -> ModelInfo:
        """Give a model the next index on this bus. Pass the result to `run`, or to a `Publisher`."""
        return ModelInfo(next(self.model_indexes), name, hash, dict(properties or {}))

    def current_place(self) -> Place:
        """Return the innermost place that the calling thread or task has entered and that is still open."""
        place = self.state.place.get()
        while place is not None and (place.is_closed or (place.run is not None and place.run.ended)):
            place = place.outer
        if place is None:
            return self.outside
        # A call is entered as its probe, which gets a place only if something is published inside it.
        return place if type(place) is Place else place.place or place.open()

    # The next two run for every live event, so they do the work of `Event.at` and `deliver` themselves.

    def begin_event(
        self,
        tag: str,
        type: EventType = EventType.DEFAULT,
        metadata1: int = 0,
        metadata2: int = 0,
        operator: OperatorInfo | None = None,
        place: Any = None,
    ) -> Event | None:
        """Start an event and return the handle for `end_event`. Treat the handle as opaque.

        `place` is for the bus alone. By default the event lies where the caller is.
        """
        state = self.state
        if place is None and not ((place := state.place.get()) and place.is_open_call):
            place = self.current_place()
        route = place.audience.routes.get(type)
        if route is None:
            return None
        event, ids, thread = Event(), state.ids, state.thread.id
        event.id = id = ids.event
        ids.event = id + 1
        event.frame, event.tag, event.type = place, tag, type
        event.metadata1, event.metadata2, event.operator = metadata1, metadata2, operator
        event.thread, event.parent, event.route = thread, place.innermost, route
        event.start_ns = perf_counter_ns()
        if began := route.began:
            if place.pending:
                place.deliver_pending()
            for subscription, hook in began:
                if subscription.error is None:
                    try:
                        hook(event)
                    except Exception as error:
                        subscription.fail(error)
            event.start_ns = perf_counter_ns()
        if thread == place.thread:
            place.innermost = event
        return event

    def end_event(
        self,
        handle: Any,
        metadata1: int | None = None,
        metadata2: int | None = None,
        status: int = Status.OK,
        end_ns: int = 0,
    ) -> None:
        """End an event, now or at `end_ns`. Metadata given here replaces its own.

        An unknown or ended handle is ignored.
        """
        if type(handle) is not Event:
            return
        end_ns = end_ns or perf_counter_ns()
        place: Any = handle.frame
        if place.state is not self.state:  # it is another bus's, or the parent process's
            return
        route, handle.route = handle.route, None
        if route is None:
            return
        if place.innermost is handle:
            place.innermost = handle.parent
        else:
            place.lift_child_of(handle)
        if metadata1 is not None or metadata2 is not None:
            if route.began:  # an observer that kept the event from its begin keeps that metadata
                handle = copy.copy(handle)
            handle.metadata1 = handle.metadata1 if metadata1 is None else metadata1
            handle.metadata2 = handle.metadata2 if metadata2 is None else metadata2
        handle.duration_ns = end_ns - handle.start_ns
        if status:
            handle.status = status
        if place.pending is not None:
            place.send(deliver, route.ended, handle, route.began)
            return
        for subscription, hook in route.ended:
            if subscription.error is None:
                try:
                    hook(handle)
                except Exception as error:
                    subscription.fail(error)

    def refresh(self) -> None:
        """Make a new routing, after any change to the subscriptions or the signals."""
        with self._lock:
            self._refreshes += 1
            done = 0
            while done != self._refreshes:  # once more if a signal handler made a change meanwhile
                done = self._refreshes
                self._rebuild()

    def _rebuild(self) -> None:
        signals = self.began, self.ended, self.added
        for subscription in list(self._attached):
            if subscription.is_finished:
                self._attached.pop(subscription, None)
        attached = list(self._attached)
        for signal in signals:
            signal.relay_to(attached)
        active = tuple(s for s in attached if s.active)
        self.routing = routing = Routing(active, [signal.name for signal in signals if signal.is_muted])
        # Outside a run there is nothing to sample, so sampled observers hear only counters and telemetry.
        unsampled = routing.audience(tuple(s for s in active if s.sampler is None), None).routes
        routes = unsampled | {
            t: r for t, r in routing.audience(active, None).routes.items() if t & _UNSAMPLED_TYPES
        }
        self.outside.audience.routes, self.outside.audience.mask = routes, sum(routes)
        self.idle = not attached
        watch_pauses(self, any(s.hooks.mask & RUN_TYPE or s.hooks.requests for s in attached))

    def _after_fork(self) -> None:
        self._lock, self.state = threading.RLock(), BusState(self)
        self.outside = Place(self.state, self.outside.audience, None)
        for subscription in list(self._attached):
            subscription.restart_after_fork()
        self.refresh()  # publishers keep the state with the routing


class Signal(blinker.Signal):
    """A blinker signal that holds its receivers strongly. Attached observers are among them.

    `send` takes microseconds, so the bus does not call it: it delivers to the same receivers by its routing.
    """

    def __init__(self, bus: BaseBus, name: str) -> None:
        super().__init__()
        self.name, self._bus = name, bus
        self._plain: list[tuple[Callable[..., Any], Subscription]] = []
        self._relays: dict[Subscription, Callable[..., None]] = {}
        self._mutes = 0

    def connect(
        self,
        receiver: _Function,
        sender: Any = blinker.ANY,
        weak: bool = False,
        *,
        mask: EventType = Observer.mask,
        sample: Sampler | None = None,
    ) -> _Function:
        """Call `receiver(bus, event=event)` for the event types in `mask`, in runs that `sample` picks."""
        if sender in (blinker.ANY, self._bus) and all(receiver != known for known, _ in self._plain):
            observer = _Receiver(self, self._bus, receiver, mask)
            self._plain.append((receiver, self._bus.attach(observer, sample=sample)))
        return super().connect(receiver, sender, weak=False)

    def disconnect(self, receiver: Callable[..., Any], sender: Any = blinker.ANY) -> None:
        super().disconnect(receiver, sender)
        if receiver not in self.receivers_for(self._bus):
            leaving = [subscription for known, subscription in self._plain if known == receiver]
            self._plain = [pair for pair in self._plain if pair[1] not in leaving]
            for subscription in leaving:
                subscription.detach()

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Silence this signal for a `with` block, for observers too. Such blocks may nest."""
        self._mute(+1)
        try:
            yield
        finally:
            self._mute(-1)

    def relay_to(self, subscriptions: Sequence[Subscription]) -> None:
        """Keep one receiver connected for each of these observers, so that `send` reaches them too."""
        for gone in set(self._relays).difference(subscriptions):
            if relay := self._relays.pop(gone, None):
                super().disconnect(relay)
        for subscription in subscriptions:
            if subscription not in self._relays and type(subscription.observer) is not _Receiver:
                self._relays[subscription] = super().connect(self._relay(subscription), weak=False)

    def _relay(self, subscription: Subscription) -> Callable[..., None]:
        def relay(sender: object, *, event: Event) -> None:
            if route := Audience([subscription]).routes.get(event.type):
                deliver(getattr(route, self.name), event)

        return relay

    def _mute(self, step: int) -> None:
        self._mutes += step
        self.is_muted = self._mutes > 0
        self._bus.refresh()


class _Receiver(Observer):
    """The observer that stands for a plain function on one signal."""

    def __init__(self, signal: Signal, bus: BaseBus, function: Callable[..., Any], mask: EventType) -> None:
        def hook(event: Event) -> None:
            if not signal.is_muted:
                function(bus, event=event)

        self.mask, self._signal, self._function = mask, signal, function
        for name in _HOOKS_OF_SIGNAL[signal.name]:
            setattr(self, name, hook)

    def on_detach(self, subscription: Subscription) -> None:
        if subscription.error:
            self._signal.disconnect(self._function)
