"""The publishing side of a bus: TFLite's Profiler calls."""

from __future__ import annotations

import copy
import itertools
import threading
from contextvars import ContextVar
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, cast

from instrument.core.events import OPERATOR_TYPES, Event, EventType, OperatorInfo, Status
from instrument.core.routing import deliver
from instrument.core.runs import Frame

if TYPE_CHECKING:
    from instrument.core.bus import Bus


class _ThreadIdentity(threading.local):
    """Keeps the native id, which is a system call to ask for."""

    def __init__(self) -> None:
        self.id = threading.get_native_id()


class Profiler:
    """Sends each event to the audience of the run that the caller is in."""

    def __init__(self) -> None:
        self._outside = Frame(cast("Bus", self), {})
        self._frame = ContextVar("optap frame", default=self._outside)
        self._thread = _ThreadIdentity()
        self._event_ids = itertools.count()

    def begin_event(
        self,
        tag: str,
        type: EventType = EventType.DEFAULT,
        metadata1: int = 0,
        metadata2: int = 0,
        operator: OperatorInfo | None = None,
    ) -> Event | None:
        """Start an event and return the handle for `end_event`. Treat the handle as opaque."""
        # `_current_frame`, `_new_event` and `deliver` are written out here and in `end_event`: these two
        # run for every operator, and the calls would add a third to their cost.
        frame = self._frame.get()
        if frame.run is not None and frame.run.ended:
            frame = self._outside
        route = frame.routes.get(type)
        if route is None:
            return None
        event = Event()
        event.id = next(self._event_ids)
        event.tag = tag
        event.type = type
        event.metadata1 = metadata1
        event.metadata2 = metadata2
        event.duration_ns = event.status = event.metric = 0
        event.data = None
        event.operator = operator
        event.frame = frame
        event.parent = frame.innermost
        event.thread = thread = self._thread.id
        event._route = route
        if route.began:
            event.start_ns = perf_counter_ns()
            for receiver in route.began:
                hook = receiver.hook  # quicker than calling it as a method
                try:
                    hook(event)
                except Exception as error:
                    receiver.fail(error)
        if thread == frame.thread:
            frame.innermost = event
        event.start_ns = perf_counter_ns()
        return event

    def end_event(
        self,
        handle: object,
        metadata1: int | None = None,
        metadata2: int | None = None,
        status: int = Status.OK,
    ) -> None:
        """End an event; metadata given here replaces its own. An unknown or ended handle is ignored."""
        if type(handle) is not Event:
            return
        end_ns = perf_counter_ns()
        event = handle
        route = event._route
        frame = event.frame
        if route is None or frame.bus is not self:
            return
        event._route = None
        if frame.innermost is event:
            frame.innermost = event.parent
        elif event.thread == frame.thread:
            _lift_crossing_event(frame, event)
        if metadata1 is not None or metadata2 is not None:
            if route.began:  # an observer that kept the event at its begin keeps that metadata
                event = copy.copy(event)
            event.metadata1 = event.metadata1 if metadata1 is None else metadata1
            event.metadata2 = event.metadata2 if metadata2 is None else metadata2
        event.duration_ns = end_ns - event.start_ns
        event.status = status
        for receiver in route.ended:
            hook = receiver.hook
            try:
                hook(event)
            except Exception as error:
                receiver.fail(error)

    def add_event(
        self,
        tag: str,
        type: EventType,
        metric: int,
        metadata1: int = 0,
        metadata2: int = 0,
        operator: OperatorInfo | None = None,
    ) -> None:
        """Publish a finished event.

        For the two operator types `metric` is the elapsed microseconds, taken to end now. For the
        telemetry types it is `source << 32 | status`.
        """
        frame = self._current_frame()
        if route := frame.routes.get(type):
            event = self._new_event(frame, tag, type, metadata1, metadata2, operator)
            event.metric = metric
            if int(type) & OPERATOR_TYPES:
                event.duration_ns = round(metric * 1000)
                event.start_ns -= event.duration_ns
            deliver(route.added, event)

    def add_event_with_data(
        self,
        tag: str,
        type: EventType,
        data: Any,
        metadata1: int = 0,
        metadata2: int = 0,
        operator: OperatorInfo | None = None,
    ) -> None:
        """Publish a finished event that carries `data`, such as settings."""
        frame = self._current_frame()
        if route := frame.routes.get(type):
            event = self._new_event(frame, tag, type, metadata1, metadata2, operator)
            event.data = data
            deliver(route.added, event)

    def _current_frame(self) -> Frame:
        frame = self._frame.get()
        return self._outside if frame.run is not None and frame.run.ended else frame

    def _new_event(
        self,
        frame: Frame,
        tag: str,
        type: EventType,
        metadata1: int,
        metadata2: int,
        operator: OperatorInfo | None,
    ) -> Event:
        event = Event.at(frame, next(self._event_ids), tag, type, self._thread.id)
        event.metadata1, event.metadata2, event.operator = metadata1, metadata2, operator
        return event


def _lift_crossing_event(frame: Frame, ended: Event) -> None:
    """An event that began inside `ended` and outlasts it is its sibling, not its child."""
    event = frame.innermost
    while event is not None and event.parent is not ended:
        event = event.parent
    if event is not None:
        event.parent = ended.parent
