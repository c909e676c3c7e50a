"""The one agent of a process, which taps every model in it."""

from __future__ import annotations

import functools
import gc

from instrument import Bus


class Agent:
    """Puts the process's models on its bus as they are made."""

    def __init__(self) -> None:
        self.bus = Bus()

    def buses(self) -> list[Bus]:
        """Return every bus in the process: the agent's, and those of the program's own sessions and taps."""
        return [found for found in gc.get_objects() if type(found) is Bus]


@functools.cache
def agent() -> Agent:
    """Return this process's agent. The first call starts it, and taps the models that exist already."""
    return Agent()
