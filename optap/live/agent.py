"""The one agent of a process, which taps every model in it."""

from __future__ import annotations

import functools
from typing import Any

from instrument import Bus
from optap.live.existing import existing_models, instances
from optap.live.faults import contained
from optap.live.hooks import hooks
from runtime import Tap


class Agent:
    """Puts the process's models on its bus as they are made."""

    def __init__(self) -> None:
        self.bus = Bus()

    def tap(self, model: object, arguments: Any = ((), {})) -> Tap | None:
        """Tap a model for as long as it lives, unless it is tapped already."""
        return None if Tap.bus_of(model) else Tap.on_instance(model, self.bus, arguments)

    def buses(self) -> list[Bus]:
        """Return every bus in the process: the agent's, and those of the program's own sessions and taps."""
        return [self.bus, *(each for each in instances([Bus]) if each is not self.bus)]


_first: dict[type, Agent] = {}  # a cache alone would let two threads make one each


@functools.cache
def agent() -> Agent:
    """Return this process's agent. The first call starts it, and taps the models that exist already."""
    started = _first.setdefault(Agent, Agent())
    if hooks().install(started.tap):  # under `optap run` they were there before any model
        for model in existing_models():
            with contained(f"a {type(model).__name__} is not observed"):
                started.tap(model)
    return started
