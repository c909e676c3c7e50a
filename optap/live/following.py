"""Keeps an observer on a process's models as they come and go: for `run`, `record`, `top` and `profile`."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from instrument import (
    Budget,
    Bus,
    EndReason,
    EventType,
    Every,
    ModelInfo,
    Observer,
    Publisher,
    Sampler,
    Subscription,
    TracingObserver,
    call_after_fork,
)
from runtime import Session, Tap

NewSampler = Callable[[], Sampler | None]

_MAX_SAMPLED_MODELS = 256
_LASTING_SESSION_RUNS = 1000


def sampler_for(every: int | None, budget: float | None) -> Sampler | None:
    """Return the sampler that --every or --budget asks for."""
    return Every(every) if every else Budget(budget) if budget else None


class Follower:
    """Attaches an observer once to each session, model or bus that it is given. Any thread may use it.

    Each model is sampled apart, so that a busy one cannot hide a rare one. But its sessions share a sampler:
    a program may make one for each request, and a sampler of the session's own would never get far.
    """

    def __init__(self, observer: Observer, new_sampler: NewSampler, *, is_temporary: bool) -> None:
        """If it `is_temporary`, it leaves in a forked child, where nobody would call `leave`."""
        self.observer = self._kernel_observer = observer
        self._new_sampler, self._is_sampled = new_sampler, new_sampler() is not None
        self._samplers: dict[tuple[object, ...], _Shared] = {}
        """By model, the latest last."""
        self._met: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()
        self._subscriptions: dict[Subscription, weakref.finalize[Any, Any]] = {}
        """Each with the function that lets it go."""
        self._past_runs = 0
        call_after_fork(self._after_fork)
        if is_temporary:
            _TEMPORARY.add(self)

    @classmethod
    def tracing(cls, sinks: list[Any], new_sampler: NewSampler, *, is_temporary: bool) -> Follower:
        """Make one that writes to these sinks, with the kernels of the models in which those are cheap."""
        follower = cls(TracingObserver(*sinks), new_sampler, is_temporary=is_temporary)
        mask = TracingObserver.mask | EventType.DELEGATE_OPERATOR_INVOKE_EVENT
        follower._kernel_observer = TracingObserver(*sinks, mask=mask)
        return follower

    @property
    def subscriptions(self) -> list[Subscription]:
        """All but those to the sessions and models that have gone."""
        return list(self._subscriptions)

    @property
    def runs(self) -> int:
        return self._past_runs + sum(subscription.runs for subscription in self.subscriptions)

    def follow(self, made: Session | Tap) -> None:
        """Observe a session, or every instance of a tap's model, also after that tap's object has gone."""
        if isinstance(made, Tap):
            observer = self._kernel_observer if made.has_cheap_kernels else self.observer
            self.follow_bus(made.bus, made.publisher, observer)
        elif self._is_new(made):
            sampler = _SessionSampler(self._sampler_of)
            subscription = made.attach(self.observer, sample=sampler if self._is_sampled else None)
            sampler.publisher = subscription.publisher
            self._keep(subscription, made)

    def follow_bus(self, bus: Bus, only: Publisher | None = None, observer: Observer | None = None) -> None:
        """Observe all that is on a bus, or only one publisher's runs."""
        if self._is_new(only or bus):
            self._keep(bus.attach(observer or self.observer, sample=self._new_sampler(), publisher=only), bus)

    def leave(self, wait_s: float) -> None:
        """Detach, and wait for the runs in flight. Nothing is left that would keep the observer alive."""
        _TEMPORARY.discard(self)
        for subscription, let_go in self._subscriptions.copy().items():
            let_go.detach()
            if not subscription.is_finished:  # or else a fork has not renewed its lock
                subscription.detach()
        deadline_s = time.monotonic() + wait_s
        for subscription in self.subscriptions:
            subscription.wait(max(0, deadline_s - time.monotonic()))

    def _is_new(self, found: object) -> bool:
        """Of several threads that meet the same thing, only one is told yes."""
        mark = object()
        return self._met.setdefault(found, mark) is mark

    def _keep(self, subscription: Subscription, owner: Session | Bus) -> None:
        """Hold a subscription until its model is closed, or its owner is freed without that."""
        for earlier, let_go in self._subscriptions.copy().items():
            if earlier.is_finished and earlier.reason is EndReason.CLOSED:
                let_go()
        self._subscriptions[subscription] = let_go = weakref.finalize(owner, self._let_go, subscription)
        let_go.atexit = False  # the sinks close themselves

    def _let_go(self, subscription: Subscription) -> None:
        subscription.detach()
        del self._subscriptions[subscription]
        self._past_runs += subscription.runs

    def _sampler_of(self, model: ModelInfo | None) -> _Shared:
        key = (model.name, model.hash, *model.properties.items()) if model else ()
        shared = self._samplers.pop(key, None) or _Shared(self._new_sampler())
        self._samplers[key] = shared
        if len(self._samplers) > _MAX_SAMPLED_MODELS:
            self._samplers.pop(next(iter(self._samplers.copy())), None)
        return shared

    def _after_fork(self) -> None:
        for shared in self._samplers.values():
            shared.lock = threading.RLock()


_TEMPORARY: set[Follower] = set()


def _leave_in_child() -> None:
    for follower in list(_TEMPORARY):
        follower.leave(wait_s=0)


# It comes after all of `call_after_fork`, so even the buses that were made last are ready for the child.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_child)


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

    def keep(self, weight: float, *about_the_run: Any) -> tuple[float, bool]:
        shared: Any = self._shared
        keep = getattr(shared.sampler, "keep", None)
        with shared.lock:
            return keep(weight, *about_the_run) if keep else (weight, False)

    def record(self, observed: bool, duration_ns: int) -> None:
        if shared := self._shared:
            with shared.lock:
                shared.sampler.record(observed, duration_ns)
