"""The one agent of a process, which finds and taps every model in it, and follows optap's own sessions."""

from __future__ import annotations

import functools
import gc
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from operator import attrgetter
from types import MethodType
from typing import Any

from instrument import Bus, ModelInfo, Observer, Sampler, Subscription, call_after_fork
from optap.live.hooks import hooks, known_engines, load_engine
from optap.live.isolation import is_ours
from optap.live.safeguards import contained, ignored
from runtime import Session, Tap

_CONTAINERS = dict, list, tuple, MethodType
_CONTAINER_DEPTH = 3
_MAX_SESSIONS = 256
_MAX_SAMPLED_MODELS = 256
_LASTING_SESSION_RUNS = 1000


class Agent:
    """Puts the process's models on its bus as they are made."""

    def __init__(self) -> None:
        self.bus = Bus()
        self.session_listeners: list[Callable[[Session], object]] = []
        """Each is told of every new session that has a bus of its own."""
        self._sessions: deque[tuple[weakref.ref[Session], Bus]] = deque(maxlen=_MAX_SESSIONS)

    def tap(self, model: object, arguments: Any = ((), {})) -> Tap | None:
        """Tap a model for as long as it lives, unless it is tapped already."""
        return None if Tap.bus_of(model) else Tap.on_instance(model, self.bus, arguments)

    def meet(self, made: Session | Tap, *_: object) -> None:
        """Note one of optap's own objects, which the program has just made."""
        if not (isinstance(made, Session) and made.owns_bus):
            return
        for entry in list(self._sessions):  # each bus is a source in a log, so one that is over is carried on
            if entry[0]() is None:
                with suppress(ValueError):  # another thread took it first
                    self._sessions.remove(entry)
                    if entry[1].idle:
                        made.bus.take_over_from(entry[1])
                        break
        self._sessions.append((weakref.ref(made), made.bus))
        for listener in list(self.session_listeners):
            listener(made)

    def buses(self) -> list[Bus]:
        """Return every bus in the process: the agent's, and those of the program's own sessions and taps."""
        return [self.bus, *(each for each in instances([Bus]) if each is not self.bus)]


def load_engines(*, times_operators: bool) -> None:
    """Get ready to tap the models of the engines that the program has imported."""
    for position, entry in enumerate(known_engines()):
        # The first module is the engine's own. Others, such as TensorFlow's, seldom mean that it is used.
        if next(iter(entry.watches)) in sys.modules:
            with ignored(Exception):  # the engine's first model meets the fault again, and reports it
                # Tapping a model asks the earlier engines first.
                *_, engine = map(load_engine, known_engines()[: position + 1])
                if times_operators or engine.needs_early_clock:
                    engine.warm_up()


def existing_models(*, waits_for_calls: bool = False) -> list[object]:
    """Return the models that the program made before the agent started, and not those of optap's sessions.

    With `waits_for_calls`, those that the hooks will find at their next call are left out.
    """
    models: list[object] = []
    for entry in known_engines():
        if waits_for_calls and entry.is_found_by_calls:
            continue
        if found := instances(with_subclasses(_loaded(entry.watches))):
            with contained(f"a {type(found[0]).__name__} is not observed"):
                models += load_engine(entry).models_among(found)
    owned = _held_by_optap() if models else set()
    return [each for each in models if id(each) not in owned]


def instances(classes: Iterable[type]) -> list[Any]:
    """Return the objects of exactly these classes. Each refers to its class, which is how it is found.

    LiteRT refuses to run while anything else refers to its native interpreter. So `gc.get_objects` is not
    used: a request on another thread would fail while that list lived.
    """
    kinds = set(classes)
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds] if kinds else []


def _loaded(classes: Mapping[str, str]) -> Iterator[type]:
    for module, name in classes.items():
        with suppress(KeyError, AttributeError):  # it is not imported, or not yet whole
            yield attrgetter(name)(sys.modules[module])


def with_subclasses(classes: Iterable[type]) -> Iterator[type]:
    for each in classes:
        yield each
        yield from with_subclasses(type.__subclasses__(each))


def _held_by_optap() -> set[int]:
    """Return the ids of what the runtime's objects hold, directly or in containers."""
    holders = instances(
        value
        for name, module in list(sys.modules.items())
        if "runtime" in name and is_ours(getattr(module, "__dict__", {}).get("__file__"))
        for value in list(vars(module).values())
        # A stand-in for a native interpreter is such a class too, and it is not to be held.
        if isinstance(value, type) and value.__module__ == name and not name.endswith(".litert.interception")
    )
    held: set[int] = set()
    for _ in range(_CONTAINER_DEPTH):
        # Each of these loops runs in C, so no other thread gets a turn while it holds a native interpreter.
        held.update(map(id, _referents(holders)))
        holders = [
            each
            for kind in _CONTAINERS
            for each in list(filter(partial(type.__instancecheck__, kind), _referents(holders)))
        ]
    return held


def _referents(holders: list[object]) -> Iterator[object]:
    return chain.from_iterable(map(gc.get_referents, holders))


_first: dict[type, Agent] = {}  # a cache alone would let two threads make one each


@functools.cache
def agent() -> Agent:
    """Return this process's agent. The first call starts it, and taps the models that exist already."""
    started = _first.setdefault(Agent, Agent())
    if hooks().install(started.tap, started.meet):  # under `optap run` they were there before any model
        for model in existing_models():
            with contained(f"a {type(model).__name__} is not observed"):
                started.tap(model)
    return started


class SessionFollower:
    """Attaches one observer to each session that it is given, with one sampler for each model.

    A program may make a session for each request, so a sampler of the session's own would never get far.
    """

    def __init__(self, observer: Observer, new_sampler: Callable[[], Sampler | None]) -> None:
        self._observer, self._new_sampler = observer, new_sampler
        self._is_sampled = new_sampler() is not None
        self._samplers: dict[tuple[object, ...], _Shared] = {}
        """By model, the latest last."""
        self._subscriptions: dict[Subscription, Callable[[], object]] = {}
        """Each with the function that lets it go."""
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
        self._subscriptions[subscription] = let_go = weakref.finalize(session, self._let_go, subscription)
        let_go.atexit = False  # it may never be closed

    def let_all_go(self) -> None:
        """Detach, and leave nothing on the sessions that would keep the observer alive."""
        for let_go in list(self._subscriptions.values()):
            let_go()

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
