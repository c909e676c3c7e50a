"""Events, and the descriptions of models and operators that they point to."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum, IntFlag
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from instrument.core.routing import Route
    from instrument.core.runs import Frame, Run

Shape = tuple[int, ...]

RUN_TAG = "invoke"
SUBGRAPH_TAG = "Invoke"


class EventType(IntFlag):
    """TFLite's classic profiler event types; ours start at bit 16."""

    DEFAULT = 1
    OPERATOR_INVOKE_EVENT = 2
    DELEGATE_OPERATOR_INVOKE_EVENT = 4
    GENERAL_RUNTIME_INSTRUMENTATION_EVENT = 8
    TELEMETRY_EVENT = 16
    TELEMETRY_REPORT_SETTINGS = 32
    TELEMETRY_DELEGATE_EVENT = 64
    TELEMETRY_DELEGATE_REPORT_SETTINGS = 128
    TENSOR_EVENT = 1 << 16
    COUNTER_EVENT = 1 << 17
    TRIAL_EVENT = 1 << 18
    """A timing for the scheduler, taken on copies beside the served run; `metric` is nanoseconds."""


# Plain ints, because IntFlag arithmetic is too slow for a serving path.
OPERATOR_TYPES = int(EventType.OPERATOR_INVOKE_EVENT | EventType.DELEGATE_OPERATOR_INVOKE_EVENT)
TELEMETRY_TYPES = sum(type for type in EventType if str(type.name).startswith("TELEMETRY"))
COSTLY_TYPES = OPERATOR_TYPES | int(EventType.TENSOR_EVENT | EventType.TRIAL_EVENT)


class Status(IntEnum):
    """How an event ended, numbered as TfLiteStatus."""

    OK = 0
    ERROR = 1


@dataclass(frozen=True, eq=False, slots=True)
class ModelInfo:
    """A model that publishes on a bus. Get one from `Bus.describe_model`."""

    index: int
    """Unique on its bus, counted from 0."""
    name: str
    hash: str = ""
    properties: Mapping[str, str] = field(default_factory=dict)
    """What a reader of the log may want to know: engine versions, thread count."""


@dataclass(frozen=True, eq=False, slots=True)
class OperatorInfo:
    """What stays the same from one run of an operator to the next. Build it once and reuse it."""

    name: str = ""
    backend: str = ""
    phase: str = "forward"
    input_shapes: tuple[Shape, ...] = ()
    output_shapes: tuple[Shape, ...] = ()
    covers: tuple[str, ...] = ()
    """For a kernel that does the work of several of the model's operators, their names."""
    size_bytes: int = 0
    """Of all inputs, weights too, and outputs."""
    is_quantized: bool = False


class Reading(NamedTuple):
    """The `data` of a counter event, whose `tag` is the counter's name and `metadata1` its global id."""

    value: float
    units: str = ""
    category: str = ""


class Event:
    """A span of work, or a point in time. Observers may keep it, and must not change it.

    For an operator, `metadata1` is its index in the model file and `metadata2` its subgraph.
    Times are on the `time.perf_counter_ns` clock; `duration_ns` is 0 until the event ends.
    """

    # No __init__, whose call would add a fifth to an event's cost.
    __slots__ = (
        "_route", "data", "duration_ns", "frame", "id", "metadata1", "metadata2", "metric", "operator",
        "parent", "start_ns", "status", "tag", "thread", "type",
    )  # fmt: skip
    id: int
    tag: str
    type: EventType
    metadata1: int
    metadata2: int
    thread: int
    start_ns: int
    duration_ns: int
    operator: OperatorInfo | None
    parent: Event | None
    frame: Frame
    _route: Route | None  # set while the event is open
    status: int
    metric: int
    data: Any

    @classmethod
    def at(cls, frame: Frame, id: int, tag: str, type: EventType, thread: int) -> Event:
        """A finished event of no duration, now."""
        event = cls()
        event.id, event.tag, event.type, event.thread = id, tag, type, thread
        event.metadata1 = event.metadata2 = event.duration_ns = event.status = event.metric = 0
        event.start_ns, event.frame, event.parent = perf_counter_ns(), frame, frame.innermost
        event.operator = event._route = event.data = None
        return event

    @property
    def parent_id(self) -> int | None:
        """The id of the nearest enclosing event that anybody heard."""
        return self.parent.id if self.parent else None

    @property
    def run(self) -> Run | None:
        return self.frame.run

    @property
    def model(self) -> ModelInfo | None:
        return self.frame.model

    @property
    def plan(self) -> str:
        return self.frame.plan

    @property
    def cold(self) -> bool:
        return self.frame.cold

    @property
    def backend(self) -> str:
        return self.operator.backend if self.operator else ""

    @property
    def phase(self) -> str:
        return self.operator.phase if self.operator else ""

    def __repr__(self) -> str:
        return (
            f"Event({self.tag!r}, {EventType(self.type).name}, metadata=({self.metadata1}, {self.metadata2}),"
            f" duration_ns={self.duration_ns}, status={self.status})"
        )
