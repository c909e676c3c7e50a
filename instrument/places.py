"""Carries a run from one thread to another, for executors with workers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter_ns
from typing import TYPE_CHECKING

from instrument.core.runs import Frame

if TYPE_CHECKING:
    from instrument.core.bus import Bus


def current_place(bus: Bus) -> Frame:
    """Where the caller is now, for `resumed_at` to go on from on any thread."""
    frame = bus._current_frame()
    return frame.nested(frame.innermost, 0)


@contextmanager
def resumed_at(place: Frame) -> Iterator[Frame]:
    """Events in here go to the audience of `place`, through a frame of their own."""
    bus = place.bus
    frame = place.nested(place.innermost, bus._thread.id)
    token = bus._frame.set(frame)
    try:
        yield frame
    finally:
        bus._frame.reset(token)


@contextmanager
def holding_run(place: Frame) -> Iterator[None]:
    """Keeps the run of `place`, if it is in one, from ending. Any thread may let go."""
    run = place.run
    if run is None or not run._join(place.bus):
        yield
        return
    try:
        yield
    finally:
        run._part(place.bus, perf_counter_ns(), None)
