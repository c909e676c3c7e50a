"""Runs, the unit that samplers count, and frames, which tell an event where it is."""

from __future__ import annotations

from contextvars import Token
from time import perf_counter_ns
from typing import TYPE_CHECKING

from instrument.core.events import COSTLY_TYPES, RUN_TAG, Event, EventType, ModelInfo, Status

if TYPE_CHECKING:
    from instrument.core.bus import Bus
    from instrument.core.routing import Route, Routing
    from instrument.core.subscription import Subscription

_INSTRUMENTATION = EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT


class Run:
    """One request, from the outermost `bus.run()` until the last one that joined it has left."""

    def __init__(self, routing: Routing, weights: dict[Subscription, float]) -> None:
        self.id = -1
        """Counts the observed runs of a bus."""
        self.weights = weights
        """For each subscription that sampled this run, how many runs it stands for."""
        self.start_ns = perf_counter_ns()
        self.duration_ns = 0
        self.status = 0
        self.ended = False
        self._routing = routing
        self._participants = 1

    def _join(self, bus: Bus) -> bool:
        # A task can outlive the run that it was created in, and then starts runs of its own.
        with bus._runs_lock:
            if not self.ended:
                self._participants += 1
            return not self.ended

    def _part(self, bus: Bus, end_ns: int, publisher: object) -> None:
        with bus._runs_lock:
            self._participants -= 1
            self.ended = self._participants == 0
            if not self.ended:
                return
        self.duration_ns = end_ns - self.start_ns
        _leave_all(self, list(self.weights))
        for subscription in self._routing.listening[publisher]:
            if subscription._tracks_cost and subscription not in self.weights:
                subscription._report_cost(False, self.duration_ns)


def _leave_all(run: Run, subscriptions: list[Subscription]) -> None:
    """Every one is let go, even if a hook is interrupted or a strict bus raises."""
    for position, subscription in enumerate(subscriptions, start=1):
        try:
            subscription._leave(run)
        except BaseException:
            _leave_all(run, subscriptions[position:])
            raise


class Frame:
    """What the events published from one stretch of code share. Each thread and task has its own."""

    def __init__(
        self, bus: Bus, routes: dict[int, Route], run: Run | None = None, model: ModelInfo | None = None
    ) -> None:
        self.bus = bus
        self.routes = routes
        self.run = run
        self.model = model
        self.mask = 0
        """The event types that somebody hears in this run."""
        self.plan = ""
        """How the executor runs the model; it sets this and `cold`."""
        self.cold = False
        """The plan had not run lately, so these timings are not typical."""
        self.innermost: Event | None = None
        self.thread = 0
        """The one thread whose `begin_event` calls nest by moving `innermost`; 0 for none."""

    def nested(self, parent: Event | None, thread: int) -> Frame:
        frame = Frame(self.bus, self.routes, self.run, self.model)
        frame.mask, frame.plan, frame.cold = self.mask, self.plan, self.cold
        frame.innermost, frame.thread = parent, thread
        return frame


class RunScope:
    """What `Bus.run` returns: starts or joins a run, and publishes its `invoke` event."""

    serves = True
    _token: Token[Frame]

    def __init__(self, bus: Bus, model: ModelInfo | None, publisher: object, run: Run | None = None) -> None:
        """With a `run`, the samplers have been asked already."""
        self._bus = bus
        self._model = model
        self._publisher = publisher
        self._sampled = run

    def __enter__(self) -> Frame:
        bus = self._bus
        outer = bus._frame.get()
        joined = outer.run if not self._sampled and outer.run and outer.run._join(bus) else None
        routing = bus._routing
        run = self._run = joined or self._sampled or Run(routing, routing.sample(self._publisher))
        self._event: Event | None = None
        self._frame = bus._outside
        try:
            if run.weights and not joined:
                run.id = next(bus._run_ids)
                for subscription in run.weights:
                    subscription._enter(run)
            audience = run._routing.audience(tuple(run.weights), self._publisher)
            frame = self._frame = Frame(bus, audience.routes, run, self._model)
            self._token = bus._frame.set(frame)
            if audience.mask:
                frame.mask, frame.thread = audience.mask, bus._thread.id
                frame.innermost = outer.innermost if joined else None
                self._event = bus.begin_event(RUN_TAG, _INSTRUMENTATION, -1, -1)
        except BaseException as error:
            self.__exit__(type(error))
            raise
        self._start_ns = perf_counter_ns()
        return frame

    def __exit__(self, error_type: type[BaseException] | None, *exc_info: object) -> None:
        end_ns = perf_counter_ns()
        bus, run = self._bus, self._run
        status = 0 if error_type is None else Status.ERROR
        try:
            if self._event:
                bus.end_event(self._event, 0, int(status), status)
            if error_type is None and not self._frame.mask & COSTLY_TYPES and self.serves:
                for subscription in run._routing.listening[self._publisher]:
                    if subscription not in run.weights:
                        subscription._count_unobserved(self._model, end_ns - self._start_ns)
        finally:
            if self._frame is not bus._outside:
                bus._frame.reset(self._token)
            if error_type is not None:
                run.status = Status.ERROR
            run._part(bus, end_ns, self._publisher)
