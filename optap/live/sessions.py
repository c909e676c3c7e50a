"""Observes optap's own sessions, of which a program may make one for each request."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from instrument import ModelInfo, Observer, Sampler, Subscription, call_after_fork
from runtime import Session

_MAX_MODELS = 256
_LASTING_SESSION_RUNS = 1000


class SessionFollower:
    """Attaches one observer to each session that it is given, with one sampler for each model."""

    def __init__(self, observer: Observer, new_sampler: Callable[[], Sampler | None]) -> None:
        self._observer, self._new_sampler = observer, new_sampler
        self._is_sampled = new_sampler() is not None
        self._samplers: dict[tuple[object, ...], _Shared] = {}
        """By model, the latest last."""
        self._subscriptions: dict[Subscription, None] = {}
        self._past_runs = 0
        call_after_fork(self._after_fork)

    @property
    def subscriptions(self) -> list[Subscription]:
        """Those to the sessions that are still alive."""
        return list(self._subscriptions)

    @property
    def runs(self) -> int:
        return self._past_runs + sum(subscription.runs for subscription in self.subscriptions)

    def follow(self, session: Session) -> None:
        sampler = _SessionSampler(self._sampler_of)
        subscription = session.attach(self._observer, sample=sampler if self._is_sampled else None)
        sampler.publisher = subscription.publisher
        self._subscriptions[subscription] = None
        weakref.finalize(session, self._let_go, subscription).atexit = False  # it may never be closed

    def _let_go(self, subscription: Subscription) -> None:
        subscription.detach()
        del self._subscriptions[subscription]
        self._past_runs += subscription.runs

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

    def __init__(self, sampler: Any) -> None:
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
            return float(self._shared.sampler.decide())

    def skip(self) -> int:
        """Runs that are handed over are lost if the session ends, so only one that has lasted gets any."""
        shared: Any = self._shared
        if self._decisions < _LASTING_SESSION_RUNS or not getattr(shared.sampler, "skip", None):
            return 0
        with shared.lock:
            return int(shared.sampler.skip())

    def record(self, observed: bool, duration_ns: int) -> None:
        if shared := self._shared:
            with shared.lock:
                shared.sampler.record(observed, duration_ns)
