"""The times of operators that ran one after another, published at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from instrument.core.events import Event, EventType, OperatorInfo
from instrument.core.runs import Frame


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
    times_ns: Sequence[int]
    """Start, end, start, end, ..."""
    first_id: int
    """Those of the other steps follow it."""
    frame: Frame
    parent: Event | None
    thread: int

    def events(self) -> list[Event]:
        times_ns, events = iter(self.times_ns), []
        timed = zip(self.steps.operators, times_ns, times_ns, strict=False)
        for id, ((tag, index, info), start_ns, end_ns) in enumerate(timed, self.first_id):
            event = Event.at(self.frame, id, tag, self.steps.type, self.thread)
            event.metadata1, event.metadata2, event.operator = index, self.steps.subgraph, info
            event.parent, event.start_ns, event.duration_ns = self.parent, start_ns, end_ns - start_ns
            if event.type is EventType.DELEGATE_OPERATOR_INVOKE_EVENT:
                event.metric = event.duration_ns // 1000
            events.append(event)
        return events
