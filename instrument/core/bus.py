"""The bus: who is attached, and which runs they hear."""

from __future__ import annotations

import itertools
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from instrument.bus import Profiler
from instrument.core.events import TELEMETRY_TYPES, Event, EventType, ModelInfo
from instrument.core.observer import Observer, overridden_hook
from instrument.core.routing import Receiver, Routing, Signal
from instrument.core.runs import Frame, RunScope
from instrument.core.subscription import Subscription
from instrument.counters.service import CounterService
from instrument.forking import renew_after_fork
from instrument.places import resumed_at
from instrument.records import Source
from instrument.sampling.samplers import Sampler, StopRule
from instrument.scopes import ScopedProfile

_log = logging.getLogger("optap")

Setting = tuple[str, EventType, Any]

_UNSAMPLED_TYPES = EventType.COUNTER_EVENT | TELEMETRY_TYPES
_TENSORS = int(EventType.TENSOR_EVENT)


class Bus(Profiler):
    """Carries events from executors to observers. Every method is safe from any thread and from a hook.

    With `strict`, an observer's exception reaches the publisher too, which suits tests.
    """

    def __init__(self, *, strict: bool = False) -> None:
        super().__init__()
        self.strict = strict
        self.idle = True
        """Nothing is attached or connected, so a publisher may skip the bus altogether."""
        self.began = Signal(self._changing)
        self.ended = Signal(self._changing)
        self.added = Signal(self._changing)
        self._lock = threading.RLock()
        self._runs_lock = threading.Lock()
        self._subscriptions: list[Subscription] = []
        self._routing = Routing((), ((), (), ()))
        self._run_ids = itertools.count()
        self._model_indexes = itertools.count()
        self.source = Source.create()
        """This bus's identity in logs. A forked child has its own."""
        self._settings: WeakKeyDictionary[Any, tuple[ModelInfo, Sequence[Setting]]] = WeakKeyDictionary()
        self.counters = CounterService(self)
        renew_after_fork(self)

    @property
    def subscriptions(self) -> tuple[Subscription, ...]:
        """The active ones, in attach order."""
        return tuple(s for s in self._routing.subscriptions if s.active)

    def attach(
        self,
        observer: Observer,
        *,
        sample: Sampler | None = None,
        until: StopRule | Sequence[StopRule] | None = None,
        publisher: object = None,
    ) -> Subscription:
        """Give `observer` the runs that `sample` picks (all by default), until any stop rule is met.

        A predicate in `until` is called with the subscription, before every run and after each observed
        one. With a `publisher`, runs that name another publisher are not heard.
        """
        subscription = Subscription(self, observer, sample, until, publisher)
        observer.on_attach(subscription)
        tensors, others = subscription.mask & _TENSORS, subscription.mask & ~_TENSORS
        with self._changing():
            for signal, hook, mask in (
                (self.began, "on_begin", others),
                (self.ended, "on_end", others),
                (self.added, "on_add", others),
                (self.added, "on_tensor", tensors),
            ):
                if overridden_hook(observer, hook):
                    receiver = Receiver(getattr(observer, hook), mask, subscription.fail, subscription)
                    receiver.in_bulk = observer._in_bulk(hook)
                    subscription.receivers.append(signal.connect(receiver))
            self._subscriptions.append(subscription)
        try:
            for publisher, (model, settings) in list(self._settings.items()):
                with self._announcing(model, publisher, (subscription,)):
                    for setting in settings:
                        self.add_event_with_data(*setting)
        finally:
            subscription._start()
        return subscription

    def describe_model(
        self, name: str, hash: str = "", properties: Mapping[str, str] | None = None
    ) -> ModelInfo:
        """Give a model the next index on this bus; pass the result to `run`."""
        return ModelInfo(next(self._model_indexes), name, hash, dict(properties or {}))

    def run(
        self, model: ModelInfo | None = None, publisher: object = None, *, serves: bool = True
    ) -> RunScope:
        """A context manager around one request. The outermost samples, and those inside it join it.

        It yields the run's frame, whose `mask` says which event types are worth producing. Without
        `serves`, as for a training step, it never counts towards the model's unobserved latency.
        """
        scope = RunScope(self, model, publisher)
        scope.serves = serves
        return scope

    def scope(self, tag: str) -> ScopedProfile:
        """Time a block or a function as a DEFAULT event."""
        return ScopedProfile(self, tag)

    def _announcing(
        self, model: ModelInfo | None, publisher: object, to: tuple[Subscription, ...]
    ) -> AbstractContextManager[Frame]:
        """Events in here are in no run, and reach those of `to` that listen to `publisher`."""
        return resumed_at(Frame(self, self._routing.audience(to, publisher).routes, None, model))

    def _after_fork(self) -> None:
        self._lock, self._runs_lock = threading.RLock(), threading.Lock()
        self._thread.id, self.source = threading.get_native_id(), Source.create()
        self.counters._after_fork()
        for subscription in self._subscriptions:
            subscription._after_fork()

    def _retire(self, subscription: Subscription, *, remove: bool) -> None:
        """Keep an ended subscription from events outside runs and, with `remove`, take it off the bus."""
        with self._changing():
            if remove:
                self._subscriptions.remove(subscription)
                for signal, receiver in itertools.product(self._signals(), subscription.receivers):
                    signal.disconnect(receiver)

    def _signals(self) -> tuple[Signal, ...]:
        return self.began, self.ended, self.added

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Every change to the signals or subscriptions happens in here, and ends in a new snapshot."""
        with self._lock:
            yield
            receivers = [
                [
                    r if isinstance(r, Receiver) else self._adapt(signal, r)
                    for r in signal.receivers_in_order(self)
                ]
                for signal in self._signals()
            ]
            self._routing = routing = Routing(self._subscriptions, receivers)
            unsampled = tuple(s for s in self._subscriptions if s.active and s.sampler is None)
            everyone = routing.audience(self.subscriptions, None).routes
            routes = routing.audience(unsampled, None).routes | {
                type: route for type, route in everyone.items() if type & _UNSAMPLED_TYPES
            }
            # In place, because open scopes share this dict.
            self._outside.routes.update(routes)
            for unheard in self._outside.routes.keys() - routes.keys():
                del self._outside.routes[unheard]
            self.idle = not self._subscriptions and not any(receivers)

    def _adapt(self, signal: Signal, function: Callable[..., Any]) -> Receiver:
        """Deliver to a plain blinker receiver, and disconnect it if it raises."""

        def hook(event: Event) -> None:
            if not signal.is_muted:
                function(self, event=event)

        def fail(error: Exception) -> None:
            receiver.silence()
            signal.disconnect(function)
            _log.error("disconnected %r: %r", function, error, exc_info=error)
            if self.strict:
                raise error

        receiver = Receiver(hook, int(Observer.mask), fail)
        return receiver
