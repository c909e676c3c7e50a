"""The one agent of a process, which finds and taps every model in it."""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from operator import attrgetter
from types import MethodType
from typing import Any

from instrument import Bus
from optap.live.hooks import hooks, known_engines, load_engine
from optap.live.isolation import is_ours
from optap.live.safeguards import contained, ignored
from runtime import Session, Tap

_CONTAINERS = dict, list, tuple, MethodType
_CONTAINER_DEPTH = 3
_MAX_SESSIONS = 256


class Agent:
    """Puts the process's models on its bus as they are made."""

    def __init__(self) -> None:
        self.bus = Bus()
        self._sessions: deque[tuple[weakref.ref[Session], Bus]] = deque(maxlen=_MAX_SESSIONS)

    def tap(self, model: object, *arguments: Any) -> None:
        """Tap a model for as long as it lives, unless it is tapped already."""
        if not Tap.bus_of(model):
            Tap.on_instance(model, self.bus, *arguments)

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
