"""Publishes many events in one call, for optap's own executors.

An event costs microseconds between two kernels, when the cache is cold. So an executor whose audience only
records may read the clock alone, and publish afterwards. A receiver that has no hook for the bulk form gets
the events that it stands for.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from instrument.core.batches import Steps, Timetable
from instrument.core.events import Event, EventType, OperatorInfo, Reading, Status
from instrument.core.routing import Receiver, deliver
from instrument.float_block import FloatBlock
from instrument.tensors import TensorGroup, Tensors

if TYPE_CHECKING:
    from instrument.core.bus import Bus
    from instrument.core.runs import Frame

_COUNTERS = EventType.COUNTER_EVENT
_DEFAULT = EventType.DEFAULT
_OPERATORS = EventType.OPERATOR_INVOKE_EVENT
_TENSORS = EventType.TENSOR_EVENT


@dataclass(slots=True)
class Capture:
    """The counter events of one moment."""

    readings: list[Event]
    frame: Frame

    def events(self) -> list[Event]:
        return self.readings


def takes_timetables(bus: Bus) -> bool:
    """Whether all who hear this run's operators would as soon have them from `add_timetable`."""
    route = bus._frame.get().routes.get(_OPERATORS)
    return route is not None and route.takes_timetables


def add_timetable(bus: Bus, steps: Steps, times_ns: Sequence[int], *, last_failed: bool = False) -> None:
    """In place of `begin_event` and `end_event` for each of the steps that has its two times."""
    frame = bus._frame.get()
    timetable = _timetable(bus, steps, times_ns, frame, frame.innermost)
    receivers = frame.routes[_OPERATORS].ended
    if last_failed:
        events = timetable.events()
        events[-1].status = Status.ERROR
        for event in events:
            deliver(receivers, event)
    else:
        _deliver_whole(receivers, timetable)


def add_finished_steps(bus: Bus, steps: Steps, times_ns: Sequence[int], parent: Event | None = None) -> None:
    """In place of `add_event` for each step, inside `parent` if there is one."""
    frame = bus._frame.get()
    if route := frame.routes.get(steps.type):
        _deliver_whole(route.added, _timetable(bus, steps, times_ns, frame, parent or frame.innermost))


def add_span(
    bus: Bus, tag: str, metadata1: int, metadata2: int, operator: OperatorInfo, start_ns: int, end_ns: int
) -> Event | None:
    """A finished DEFAULT event with these times; None if nobody hears the type."""
    frame = bus._frame.get()
    route = frame.routes.get(_DEFAULT)
    if route is None:
        return None
    event = bus._new_event(frame, tag, _DEFAULT, metadata1, metadata2, operator)
    event.start_ns, event.duration_ns = start_ns, end_ns - start_ns
    deliver(route.added, event)
    return event


def add_readings(bus: Bus, readings: Iterable[tuple[str, int, int, int, Reading]]) -> None:
    """A counter event for each name, global id, raw value, time and reading."""
    frame = bus._current_frame()
    if route := frame.routes.get(_COUNTERS):
        events = []
        for name, id, raw, time_ns, reading in readings:
            event = Event.at(frame, next(bus._event_ids), name, _COUNTERS, bus._thread.id)
            event.metadata1, event.data, event.metric, event.start_ns = id, reading, raw, time_ns
            events.append(event)
        if events:
            _deliver_whole(route.added, Capture(events, frame))


def add_tensors(bus: Bus, group: TensorGroup, arrays: Sequence[Any], tail: FloatBlock | None = None) -> None:
    """In place of a tensor event for each array."""
    frame = bus._frame.get()
    route = frame.routes.get(_TENSORS)
    if route and arrays:
        _deliver_whole(route.added, Tensors(group, arrays, frame, tail))


def _timetable(
    bus: Bus, steps: Steps, times_ns: Sequence[int], frame: Frame, parent: Event | None
) -> Timetable:
    count = len(times_ns) // 2
    first_id = next(islice(bus._event_ids, count, None)) - count  # one call, so no thread takes an id between
    return Timetable(steps, times_ns, first_id, frame, parent, bus._thread.id)


def _deliver_whole(receivers: Sequence[Receiver], whole: Timetable | Tensors | Capture) -> None:
    for receiver in receivers:
        try:
            if in_bulk := receiver.in_bulk:
                in_bulk(whole)
            else:
                for event in whole.events():
                    receiver.hook(event)
        except Exception as error:
            receiver.fail(error)
