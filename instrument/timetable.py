"""The times of operators that ran one after another, published at once.

An event costs microseconds between two kernels, when the cache is cold. So an executor whose audience only
records may read the clock alone, and publish afterwards.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from instrument.events import Event, EventType, OperatorInfo


@dataclass(frozen=True, eq=False, slots=True)
class Steps:
    """What stays the same from run to run. Build it once and reuse it."""

    subgraph: int
    operators: Sequence[tuple[str, int, OperatorInfo]]
    """Each one's type, index and description."""
    type: EventType = EventType.OPERATOR_INVOKE_EVENT


@dataclass(slots=True)
class Timetable:
    """Stands for one successful operator event for each step."""

    steps: Steps
    times_ns: list[int]
    """Start, end, start, end, ..."""
    ids: list[int]
    template: Event
    """Has the frame, parent and thread that they share."""

    def events(self) -> list[Event]:
        shared, times_ns, events = self.template, iter(self.times_ns), []
        for id, (tag, index, info), start_ns, end_ns in zip(
            self.ids, self.steps.operators, times_ns, times_ns, strict=False
        ):
            event = Event.at(shared.frame, id, tag, self.steps.type, shared.thread)
            event.metadata1, event.metadata2, event.operator = index, self.steps.subgraph, info
            event.parent, event.start_ns, event.duration_ns = shared.parent, start_ns, end_ns - start_ns
            if event.type is EventType.DELEGATE_OPERATOR_INVOKE_EVENT:
                event.metric = event.duration_ns // 1000
            events.append(event)
        return events
