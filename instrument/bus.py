"""The bus: TFLite's Profiler calls on one side, blinker signals and observers on the other."""

from __future__ import annotations

import copy
import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter_ns
from typing import Any

from instrument.events import OPERATOR_TYPES, Event, EventType, ModelInfo, OperatorInfo, Status
from instrument.observer import Observer, overridden_hook
from instrument.records import Source
from instrument.routing import Receiver, Routing, Signal, deliver
from instrument.runs import Frame, Run, RunScope
from instrument.sampling import Sampler, StopRule
from instrument.scopes import ScopedProfile
from instrument.subscription import MAX_UNBINNED_RUNS, Subscription
from instrument.tensors import TensorGroup, Tensors
from instrument.timetable import Steps, Timetable

_log = logging.getLogger("optap")

_OPERATORS = EventType.OPERATOR_INVOKE_EVENT
_TENSORS = int(EventType.TENSOR_EVENT)


class _ThreadIdentity(threading.local):
    """Keeps the native id, which is a system call to ask for."""

    def __init__(self) -> None:
        self.id = threading.get_native_id()


class Bus:
    """Carries events from executors to observers. Every method is safe from any thread and from a hook.

    With `strict`, an observer's exception reaches the publisher too, which suits tests.
    """

    def __init__(self, *, strict: bool = False) -> None:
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
        self._outside = Frame(self, {})
        self._frame = ContextVar("optap frame", default=self._outside)
        self._thread = _ThreadIdentity()
        self._event_ids = itertools.count()
        self._run_ids = itertools.count()
        self._model_indexes = itertools.count()
        self._source = Source.create()

    @property
    def source(self) -> Source:
        """This bus's identity in logs. A forked child has its own."""
        if self._source.pid != os.getpid():
            with self._lock:
                if self._source.pid != os.getpid():
                    self._source = Source.create()
        return self._source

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
        subscription._start()
        return subscription

    def describe_model(
        self, name: str, hash: str = "", properties: Mapping[str, str] | None = None
    ) -> ModelInfo:
        """Give a model the next index on this bus; pass the result to `run`."""
        return ModelInfo(next(self._model_indexes), name, hash, dict(properties or {}))

    def run(self, model: ModelInfo | None = None, publisher: object = None) -> RunScope:
        """A context manager around one request. The outermost samples, and those inside it join it.

        It yields the run's frame, whose `mask` says which event types are worth producing.
        """
        return RunScope(self, model, publisher)

    def _skip(self, model: ModelInfo | None, publisher: object) -> list[int] | None:
        """If a lone `Every` skips this run, which is the usual case, the list to append its latency to."""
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

    def begin_event(
        self,
        tag: str,
        type: EventType = EventType.DEFAULT,
        metadata1: int = 0,
        metadata2: int = 0,
        operator: OperatorInfo | None = None,
    ) -> Event | None:
        """Start an event and return the handle for `end_event`. Treat the handle as opaque."""
        # `_current_frame`, `_new_event` and `deliver` are written out here and in `end_event`: these two
        # run for every operator, and the calls would add a third to their cost.
        frame = self._frame.get()
        if frame.run is not None and frame.run.ended:
            frame = self._outside
        route = frame.routes.get(type)
        if route is None:
            return None
        event = Event()
        event.id = next(self._event_ids)
        event.tag = tag
        event.type = type
        event.metadata1 = metadata1
        event.metadata2 = metadata2
        event.duration_ns = event.status = event.metric = 0
        event.data = None
        event.operator = operator
        event.frame = frame
        event.parent = frame.innermost
        event.thread = thread = self._thread.id
        event._route = route
        if route.began:
            event.start_ns = perf_counter_ns()
            for receiver in route.began:
                hook = receiver.hook  # quicker than calling it as a method
                try:
                    hook(event)
                except Exception as error:
                    receiver.fail(error)
        if thread == frame.thread:
            frame.innermost = event
        event.start_ns = perf_counter_ns()
        return event

    def end_event(
        self,
        handle: object,
        metadata1: int | None = None,
        metadata2: int | None = None,
        status: int = Status.OK,
    ) -> None:
        """End an event; metadata given here replaces its own. An unknown or ended handle is ignored."""
        if type(handle) is not Event:
            return
        end_ns = perf_counter_ns()
        event = handle
        route = event._route
        frame = event.frame
        if route is None or frame.bus is not self:
            return
        event._route = None
        if frame.innermost is event:
            frame.innermost = event.parent
        elif event.thread == frame.thread:
            _lift_crossing_event(frame, event)
        if metadata1 is not None or metadata2 is not None:
            if route.began:  # an observer that kept the event at its begin keeps that metadata
                event = copy.copy(event)
            event.metadata1 = event.metadata1 if metadata1 is None else metadata1
            event.metadata2 = event.metadata2 if metadata2 is None else metadata2
        event.duration_ns = end_ns - event.start_ns
        event.status = status
        for receiver in route.ended:
            hook = receiver.hook
            try:
                hook(event)
            except Exception as error:
                receiver.fail(error)

    def add_event(
        self,
        tag: str,
        type: EventType,
        metric: int,
        metadata1: int = 0,
        metadata2: int = 0,
        operator: OperatorInfo | None = None,
    ) -> None:
        """Publish a finished event.

        For the two operator types `metric` is the elapsed microseconds, taken to end now. For the
        telemetry types it is `source << 32 | status`.
        """
        frame = self._current_frame()
        if route := frame.routes.get(type):
            event = self._new_event(frame, tag, type, metadata1, metadata2, operator)
            event.metric = metric
            if int(type) & OPERATOR_TYPES:
                event.duration_ns = round(metric * 1000)
                event.start_ns -= event.duration_ns
            deliver(route.added, event)

    def add_event_with_data(
        self,
        tag: str,
        type: EventType,
        data: Any,
        metadata1: int = 0,
        metadata2: int = 0,
        operator: OperatorInfo | None = None,
    ) -> None:
        """Publish a finished event that carries `data`, such as settings."""
        frame = self._current_frame()
        if route := frame.routes.get(type):
            event = self._new_event(frame, tag, type, metadata1, metadata2, operator)
            event.data = data
            deliver(route.added, event)

    def _takes_timetables(self) -> bool:
        """Whether all who hear this run's operators would as soon have them from `_add_timetable`."""
        route = self._frame.get().routes.get(_OPERATORS)
        return route is not None and route.takes_timetables

    def _add_timetable(self, steps: Steps, times_ns: list[int], *, last_failed: bool = False) -> None:
        frame = self._frame.get()
        ids = list(itertools.islice(self._event_ids, len(times_ns) // 2))
        timetable = Timetable(steps, times_ns, ids, Event.at(frame, -1, "", _OPERATORS, self._thread.id))
        receivers = frame.routes[_OPERATORS].ended
        if last_failed:
            events = timetable.events()
            for event in events:
                event.status = Status.ERROR if event is events[-1] else Status.OK
                deliver(receivers, event)
            return
        for receiver in receivers:
            try:
                receiver.in_bulk(timetable)  # type: ignore[misc]
            except Exception as error:
                receiver.fail(error)

    def _add_tensors(self, group: TensorGroup, arrays: Sequence[Any]) -> None:
        frame = self._frame.get()
        route = frame.routes.get(_TENSORS)
        if route is None or not arrays:
            return
        tensors = Tensors(group, arrays, Event.at(frame, -1, "", EventType.TENSOR_EVENT, self._thread.id))
        for receiver in route.added:
            try:
                if receiver.in_bulk:
                    receiver.in_bulk(tensors)
                else:
                    for event in tensors.events(list(itertools.islice(self._event_ids, len(arrays)))):
                        receiver.hook(event)
            except Exception as error:
                receiver.fail(error)

    def _place(self) -> Frame:
        """Where the caller is now, for `_at` to go on from on any thread."""
        frame = self._current_frame()
        return frame.nested(frame.innermost, 0)

    @contextmanager
    def _at(self, place: Frame) -> Iterator[Frame]:
        frame = place.nested(place.innermost, self._thread.id)
        token = self._frame.set(frame)
        try:
            yield frame
        finally:
            self._frame.reset(token)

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

    def _current_frame(self) -> Frame:
        frame = self._frame.get()
        return self._outside if frame.run is not None and frame.run.ended else frame

    def _new_event(
        self,
        frame: Frame,
        tag: str,
        type: EventType,
        metadata1: int,
        metadata2: int,
        operator: OperatorInfo | None,
    ) -> Event:
        event = Event.at(frame, next(self._event_ids), tag, type, self._thread.id)
        event.metadata1, event.metadata2, event.operator = metadata1, metadata2, operator
        return event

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
            routes = routing.audience(unsampled, None).routes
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


def _lift_crossing_event(frame: Frame, ended: Event) -> None:
    """An event that began inside `ended` and outlasts it is its sibling, not its child."""
    event = frame.innermost
    while event is not None and event.parent is not ended:
        event = event.parent
    if event is not None:
        event.parent = ended.parent
