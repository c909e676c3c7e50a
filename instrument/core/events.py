"""Events, and the descriptions of the run, model and operator that an event belongs to."""

from __future__ import annotations

import os
import platform
import threading
import time
import uuid
from collections.abc import Mapping
from contextvars import ContextVar, Token
from dataclasses import dataclass, field
from enum import IntEnum, IntFlag
from time import perf_counter_ns
from typing import Any, NamedTuple

from instrument.annotations import NO_CONTEXT, Value

Shapes = tuple[tuple[int, ...], ...]

RUN_TAG = "invoke"
"""The tag of the event that spans one call of an engine, or one `bus.run()` block."""
SUBGRAPH_TAG = "Invoke"
"""The tag of the event that spans one subgraph of a model. As in TFLite, only the case differs."""
WAITING_COUNTER = "Waiting between steps"
"""The name of a reading that says how long a stepwise run was kept off the processor."""
RANGES_CATEGORY = "Calibrated ranges"
"""The category of the readings that a RangeWatch publishes."""
PREFILL = "prefill"
DECODE = "decode"
"""The phases of a generation. The plan of a call in one has its name."""

LAUNCH_SUFFIX = "-launch"
"""Ends the name of a plan whose times say how long it took to queue work on a device, and not to do it."""


class EventType(IntFlag):
    """TFLite's classic profiler event types. optap's own start at bit 16. A mask is a union of them."""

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
    """An operator was also timed on another backend, to help choose one; `metric` is nanoseconds."""


# Masks are kept as plain ints, because IntFlag arithmetic is too slow for a serving path.
RUN_TYPE = int(EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT)
"""The type of a run's own event."""
OPERATOR_TYPES = int(EventType.OPERATOR_INVOKE_EVENT | EventType.DELEGATE_OPERATOR_INVOKE_EVENT)
TELEMETRY_TYPES = sum(type for type in EventType if str(type.name).startswith("TELEMETRY"))
SCANS = 1 << 28
ONLY_SCANS = 1 << 29
"""These are no event types. Among what a run `wants`, they say that some, or all, of those who want its
tensors only look for NaN and infinity, so that a `Scan` will do for them."""
COSTLY_TYPES = OPERATOR_TYPES | int(EventType.TENSOR_EVENT | EventType.TRIAL_EVENT)
"""The types whose collection slows a run down."""


class Status(IntEnum):
    """How an event ended, numbered as TfLiteStatus is."""

    OK = 0
    ERROR = 1
    CANCELLED = 8
    """The bus ended this run, because its owner dropped it or kept it open past the limits in probe.py."""


class TelemetrySource(IntEnum):
    """Who reports a telemetry event, numbered as in TFLite."""

    UNKNOWN = 0
    INTERPRETER = 1
    CUSTOM_DELEGATE = 2
    GPU = 3
    NNAPI = 4
    HEXAGON = 5
    XNNPACK = 6
    COREML = 7

    def metric(self, status: int) -> int:
        """Return the `metric` of a telemetry event in which this source reports `status`."""
        return int(self) << 32 | status & 0xFFFF_FFFF


@dataclass(frozen=True, eq=False, slots=True)
class ModelInfo:
    """Names a model in events and logs. Get one from `Bus.describe_model`."""

    index: int
    """Counts the models of one bus from 0."""
    name: str
    hash: str = ""
    properties: Mapping[str, str] = field(default_factory=dict)
    """Whatever a reader of the log should know, such as engine versions and the thread count."""


@dataclass(frozen=True, eq=False, slots=True)
class OperatorInfo:
    """The facts about an operator that stay the same from run to run. Build it once and reuse it."""

    name: str = ""
    backend: str = ""
    phase: str = "forward"
    input_shapes: tuple[tuple[int, ...], ...] = ()
    output_shapes: tuple[tuple[int, ...], ...] = ()
    covers: tuple[str, ...] = ()
    """If one kernel does the work of several of the model's operators, these are their names."""
    size_bytes: int = 0
    """The total size of its inputs, weights and outputs."""
    is_quantized: bool = False
    layer: tuple[str, ...] = ()
    """The layers of the network that it lies in, from the outermost to the innermost."""
    dtype: str = ""
    """The type that it computes in, by numpy's name."""
    multiply_adds: int = 0
    """How many one call does, or 0 if its shapes do not tell."""
    memory_bytes: int = 0
    """What the engine says that one call allocates, or 0 if it does not say."""


class Reading(NamedTuple):
    """The `data` of a counter event, whose `tag` is the counter's name and `metadata1` its global id."""

    value: float
    units: str = ""
    category: str = ""


class RequestFacts(NamedTuple):
    """What helps to explain a slow call. It is the `data` of its `invoke` event, once that has ended."""

    input_shapes: Shapes = ()
    cpu_ns: int = 0
    """The CPU time of the thread that served it. It is 0, for unknown, if it ended on another thread."""
    gc_ns: int = 0
    """How long Python's garbage collector held it up, from whichever thread."""
    attributes: Mapping[str, Value] = NO_CONTEXT[0]
    """Those of the `annotate` blocks around it."""
    trace_id: str = ""
    """This and `span_id` name the OpenTelemetry span that was current at its start, in hexadecimal."""
    span_id: str = ""
    trace_flags: int = 0
    trace_state: str = ""
    """That span's `tracestate` header. It is passed on to spans, and kept out of logs."""


@dataclass(frozen=True, eq=False, slots=True)
class Source:
    """Names one bus in one process. `wall_ns` and `clock_ns` are one instant, by the date and event clock."""

    id: str
    host: str
    pid: int
    wall_ns: int
    clock_ns: int

    @classmethod
    def of_now(cls) -> Source:
        """Make a new one, for this process."""
        return cls(uuid.uuid4().hex, platform.node(), os.getpid(), time.time_ns(), perf_counter_ns())


class _ThreadIdentity(threading.local):
    def __init__(self) -> None:
        self.id = threading.get_native_id()  # kept, because asking for it is a system call


@dataclass(slots=True)
class _NextIds:
    """No thread can come between reading one and adding to it, if no call does."""

    event: int = 0
    run: int = 0


class BusState:
    """The part of a bus that belongs to one process. A forked child gets a new one, so it is in no run."""

    def __init__(self, bus: Any) -> None:
        self.bus = bus
        self.source = Source.of_now()
        self.ids = _NextIds()
        self.thread = _ThreadIdentity()
        self.place: ContextVar[Any] = ContextVar("optap place", default=None)
        """The `Place` that the calling thread or asyncio task last entered."""
        self.has_entered_runs = False
        """Whether any place in a run has ever been entered. Until then, no call has a run to join."""

    def enter(self, place: Any) -> Token[Any]:
        """Make this the current place of the calling thread or task."""
        self.has_entered_runs |= place.run is not None
        return self.place.set(place)

    def leave(self, place: object, token: Token[Any]) -> None:
        """Undo the `enter` that gave `token`, if the caller is still in that place."""
        if self.place.get() is place:
            try:  # noqa: SIM105
                self.place.reset(token)
            except (ValueError, RuntimeError):  # it was entered in another context, or has been left already
                pass


class Frame:
    """The run, model and plan that a group of events share."""

    __slots__ = ()
    state: BusState
    model: ModelInfo | None
    plan: str
    """The name of the way in which the engine runs the model, such as "fused"."""
    cold: bool
    """Whether the engine was not warmed up, so that these timings are not typical."""
    innermost: Event | None
    """The open event that the next event will be inside."""
    run: Any
    """The `Run` that it is in, or None."""

    @property
    def bus(self) -> Any:
        return self.state.bus


class Run(Frame):
    """A model's call or a `bus.run()` block, with all the calls inside it, as observers see it.

    It is hashable, so they can keep a run's data under it.
    """

    __slots__ = ()
    id: int
    """Counts the observed runs of a bus from 0."""
    weights: dict[Any, float]
    """For each subscription that took this run, its sampling weight: 100 if it takes one run in 100."""
    start_ns: int
    duration_ns: int
    status: int
    """`Status.ERROR` if any call in it raised."""
    ended: bool
    deferred: tuple[threading.Event, ...]
    """One for each call that a tap has left to its twin, set once the twin is done."""


class Event:
    """A span of work, or a point in time. Observers may keep it, and must not change it.

    For an operator, `tag` is its type, `metadata1` its index in the model file and `metadata2` its subgraph.
    Times are on the `time.perf_counter_ns` clock, and `duration_ns` is 0 until the event ends. `metric` holds
    a number whose meaning depends on the type; docs/bus.md lists them.
    """

    # What most events never change has its value here, so that making one takes few steps.
    frame: Frame
    id: int
    tag: str
    type: EventType
    thread: int
    start_ns: int
    metadata1: int
    metadata2: int
    duration_ns = status = metric = 0
    operator: OperatorInfo | None
    data: Any = None
    parent: Event | None
    """The nearest enclosing event that any observer heard."""
    tensor: Any = None
    """The `TensorInfo` of an engine's tensor event, and None for any other event."""
    route: Any
    """For the bus alone: who will hear its end. It is None once the event has ended."""

    @classmethod
    def at(cls, frame: Frame, tag: str, type: EventType, metadata1: int, metadata2: int) -> Event:
        """Make the calling thread's next event, finished now and inside the frame's innermost open one."""
        event, ids = cls(), frame.state.ids
        event.id, ids.event = ids.event, ids.event + 1
        event.frame, event.tag, event.type = frame, tag, type
        event.metadata1, event.metadata2, event.parent = metadata1, metadata2, frame.innermost
        event.thread, event.start_ns = frame.state.thread.id, perf_counter_ns()
        event.operator = event.route = None
        return event

    @property
    def parent_id(self) -> int | None:
        return self.parent.id if self.parent else None

    @property
    def run(self) -> Run | None:
        run: Run | None = self.frame.run
        return run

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

    @property
    def scale(self) -> float | None:
        """For a quantized tensor, the real values are `scale * (data - zero_point)`. Otherwise it is None."""
        return self.tensor.scale if self.tensor else None

    @property
    def zero_point(self) -> int:
        return self.tensor.zero_point if self.tensor else 0

    def __repr__(self) -> str:
        return (
            f"Event({self.tag!r}, {EventType(self.type).name}, metadata=({self.metadata1}, {self.metadata2}),"
            f" duration_ns={self.duration_ns}, status={self.status})"
        )
