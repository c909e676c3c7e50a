"""The one agent of a process, which taps every model in it."""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from instrument import Bus
from optap.live.existing import existing_models, instances
from optap.live.faults import contained
from optap.live.hooks import hooks
from runtime import Session, Tap

_MAX_SESSIONS = 256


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
