"""What `optap run` records in one process: the log, the metrics and the spans."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import sinks
from instrument import (
    Budget,
    Bus,
    EventType,
    Every,
    ModelInfo,
    Sampler,
    Subscription,
    TracingObserver,
    call_after_fork,
)
from optap.live.faults import contained
from optap.live.settings import DEFAULT_BUDGET, Settings
from runtime import Session, Tap
from sinks.files import without_keys

_FIRST_RUNS = 3
_MAX_MODELS = 256
_LASTING_SESSION_RUNS = 1000


class RunLog:
    """Samples each model apart, so that a busy one cannot hide a rare one."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._sinks = _open_sinks(settings)
        self._tracer = TracingObserver(*self._sinks) if self._sinks else None
        self._sessions: deque[Subscription] = deque(maxlen=_MAX_MODELS)
        """The subscriptions to the latest sessions that have a bus of their own."""
        self._samplers: dict[tuple[object, ...], _Shared] = {}
        """Those of the sessions' models, the latest last."""
        call_after_fork(self._after_fork)

    def record(self, model: Session | Tap) -> None:
        """Record a session, or every instance of a tap's model."""
        if self._tracer is None:
            return
        self._tracer.mask = TracingObserver.mask  # each attach reads it once
        if not isinstance(model, Session):
            if model.has_cheap_kernels:
                self._tracer.mask |= EventType.DELEGATE_OPERATOR_INVOKE_EVENT
            model.attach_to_model(self._tracer, sample=self._new_sampler())
            return
        if model.owns_bus:
            self._reuse_a_source(model.bus)
        sampler = _SessionSampler(self._sampler_of)
        subscription = model.attach(self._tracer, sample=sampler)
        sampler.publisher = subscription.publisher
        weakref.finalize(model, subscription.detach).atexit = False  # the program may never close it
        if model.owns_bus:
            self._sessions.append(subscription)

    def seal(self) -> None:
        for sink in self._sinks:
            sink.close()

    def _new_sampler(self) -> Sampler:
        every, budget = self._settings.every, self._settings.budget
        return Every(every) if every else _EagerBudget(budget or DEFAULT_BUDGET)

    def _reuse_a_source(self, bus: Bus) -> None:
        """Each bus is a source in the log, and a program may make a session for each request."""
        for subscription in list(self._sessions):
            if subscription.is_finished and subscription.bus.idle:
                with suppress(ValueError):  # another thread took it first
                    self._sessions.remove(subscription)
                    bus.take_over_from(subscription.bus)
                    return

    def _sampler_of(self, model: ModelInfo | None) -> _Shared:
        key = (model.name, model.hash, *model.properties.items()) if model else ()
        shared = self._samplers.pop(key, None) or _Shared(self._new_sampler())
        self._samplers[key] = shared
        if len(self._samplers) > _MAX_MODELS:
            self._samplers.pop(next(iter(self._samplers.copy())), None)
        return shared

    def _after_fork(self) -> None:
        for shared in self._samplers.values():
            shared.lock = threading.RLock()


class _Shared:
    """A sampler, and the lock under which several subscriptions take turns at it."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.lock = sampler, threading.RLock()


class _SessionSampler:
    """Passes a session's runs to the one sampler of its model, which is known once that is prepared."""

    def __init__(self, sampler_of: Callable[[ModelInfo | None], _Shared]) -> None:
        self.publisher: Any = None
        self._sampler_of = sampler_of
        self._model: ModelInfo | None = None
        self._shared: _Shared | None = None
        self._decisions = 0

    def decide(self) -> float:
        model = self.publisher and self.publisher.model
        if self._shared is None or model is not self._model:
            self._model, self._shared = model, self._sampler_of(model)
        self._decisions += 1
        with self._shared.lock:
            return self._shared.sampler.decide()

    def skip(self) -> int:
        """Runs that are handed over are lost if the session ends, so only one that has lasted gets any."""
        shared: Any = self._shared
        if self._decisions < _LASTING_SESSION_RUNS:
            return 0
        with shared.lock:
            return int(shared.sampler.skip())

    def record(self, observed: bool, duration_ns: int) -> None:
        if shared := self._shared:
            with shared.lock:
                shared.sampler.record(observed, duration_ns)


def _open_sinks(settings: Settings) -> list[Any]:
    """Open those that can be opened, so that one's fault does not stop the others."""
    opened: list[Any] = []
    if settings.out:
        with contained(f"cannot record to {without_keys(settings.out)}"):
            opened.append(sinks.ArrowSink(settings.out))
    if settings.metrics:
        with contained("there are no metrics"):
            from sinks.prometheus.sink import MetricsFolderSink

            opened.append(MetricsFolderSink(settings.metrics))
    if settings.otel:
        with contained("there are no spans"):
            from optap.live.spans import RunSpanSink

            opened.append(RunSpanSink())
    return opened


class _EagerBudget(Budget):
    """Also takes the first few runs, since a short program may have no others."""

    _undecided = _unreported = _FIRST_RUNS

    def _consider(self) -> float:
        if not self._undecided:
            return super()._consider()
        self._undecided -= 1
        return 1.0

    def record(self, observed: bool, duration_ns: int) -> None:
        if observed and self._unreported:
            self._unreported -= 1
        else:
            super().record(observed, duration_ns)
