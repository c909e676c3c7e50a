"""The bus: who is attached, and which runs they hear."""

from __future__ import annotations

import itertools
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter_ns
from typing import Any
from weakref import WeakKeyDictionary

from instrument.counters.service import CounterService
from instrument.events import TELEMETRY_TYPES, Event, EventType, ModelInfo, Reading
from instrument.forking import renew_after_fork
from instrument.observer import Observer, overridden_hook
from instrument.profiler import Profiler
from instrument.records import Source
from instrument.routing import Receiver, Routing, Signal, deliver
from instrument.runs import Frame, Run, RunScope
from instrument.sampling import Sampler, StopRule
from instrument.scopes import ScopedProfile
from instrument.subscription import MAX_UNBINNED_RUNS, Subscription

_log = logging.getLogger("optap")

Setting = tuple[str, EventType, Any]

_COUNTERS = EventType.COUNTER_EVENT
_UNSAMPLED_TYPES = _COUNTERS | TELEMETRY_TYPES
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
        bulk_hooks = {"on_end": observer._timetable_hook(), "on_tensor": observer._tensors_hook()}
        with self._changing():
            for signal, hook, mask in (
                (self.began, "on_begin", others),
                (self.ended, "on_end", others),
                (self.added, "on_add", others),
                (self.added, "on_tensor", tensors),
            ):
                if overridden_hook(observer, hook):
                    receiver = Receiver(getattr(observer, hook), mask, subscription.fail, subscription)
                    receiver.in_bulk = bulk_hooks.get(hook)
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

    def _skip(self, model: ModelInfo | None, publisher: object) -> list[int] | None:
        """If a lone `Every` or `Budget` skips this run, as is usual, the list to append its latency to."""
        lone = self._routing.lone
        if lone is None or lone._periodic is None or lone.publisher not in (publisher, None):
            return None
        durations_ns = lone._unobserved[model]
        if len(durations_ns) >= MAX_UNBINNED_RUNS or lone.observer.satisfied or self._frame.get().run:
            return None
        return durations_ns if next(lone._periodic._skips, False) else None

    def _run_if_heard(self, model: ModelInfo | None, publisher: object) -> RunScope | None:
        """`run`, to be entered at once; or None if nobody takes this run, which `_passed` must then report.

        It saves a publisher that has no events of its own for an empty audience most of the bus's cost.
        """
        routing = self._routing
        if routing.has_plain_receivers or self._frame.get().run is not None:
            return RunScope(self, model, publisher)
        weights = routing.sample(publisher)
        return RunScope(self, model, publisher, Run(routing, weights)) if weights else None

    def _passed(self, model: ModelInfo | None, publisher: object, duration_ns: int) -> None:
        for subscription in self._routing.listening[publisher]:
            subscription._count_unobserved(model, duration_ns)
            if subscription._tracks_cost:
                subscription._report_cost(False, duration_ns)

    def scope(self, tag: str) -> ScopedProfile:
        """Time a block or a function as a DEFAULT event."""
        return ScopedProfile(self, tag)

    @contextmanager
    def _holding_run(self) -> Iterator[None]:
        """Keeps the caller's run, if it is in one, from ending. Any thread may let go."""
        run = self._frame.get().run
        is_held = run is not None and run._join(self)
        try:
            yield
        finally:
            if is_held and run is not None:
                run._part(self, perf_counter_ns(), None)

    @contextmanager
    def _announcing(
        self, model: ModelInfo | None, publisher: object, to: tuple[Subscription, ...] | None = None
    ) -> Iterator[Frame]:
        """Events in here are in no run, and reach all who listen to `publisher`, whatever their samplers."""
        audience = self._routing.audience(self.subscriptions if to is None else to, publisher)
        with self._at(Frame(self, audience.routes, None, model)) as frame:
            yield frame

    def _post_settings(self, model: ModelInfo, publisher: object, settings: Sequence[Setting]) -> None:
        """Publish them now, and to each observer that attaches while `publisher` lives."""
        self._settings[publisher] = model, settings
        with self._announcing(model, publisher):
            for setting in settings:
                self.add_event_with_data(*setting)

    def _add_counter(
        self, name: str, reading: Reading, id: int = -1, raw: int = 0, time_ns: int | None = None
    ) -> None:
        frame = self._current_frame()
        if route := frame.routes.get(_COUNTERS):
            event = self._new_event(frame, name, _COUNTERS, id, 0, None)
            event.data, event.metric, event.start_ns = reading, raw, time_ns or event.start_ns
            deliver(route.added, event)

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
