"""Batches: one object that stands for many events of a run.

An `Event` costs about a microsecond to make and deliver. An observer with a batch hook needs none, and all
that repeats from run to run (`Steps`, `TensorGroup`) is built once.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from instrument.core.events import (
    RUN_TYPE,
    Event,
    EventType,
    Frame,
    ModelInfo,
    OperatorInfo,
    RequestFacts,
    Status,
)
from instrument.errors import UsageError
from instrument.extremes import FloatBlock


class Step(NamedTuple):
    """One span of a batch, without its times. For an operator, `tag` is its type."""

    tag: str
    index: int  # type: ignore[assignment]
    operator: OperatorInfo | None = None
    subgraph: int = 0
    type: EventType = EventType.OPERATOR_INVOKE_EVENT
    parent: int = -1
    """The position in the batch of the step that encloses this one, or -1 if none does."""
    is_added: bool = False
    """Whether an observer of single events gets it through `on_add` and not `on_end`."""
    metric: int = 0


class Steps(tuple[Step, ...]):
    """The steps of a batch, in the order that they begin. Build it once and reuse it."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self.size = len(self)
        self.types = sum({int(step.type) for step in self})
        """The mask of the event types that occur in it."""
        self.pack_times = struct.Struct(f"{2 * self.size}q").pack
        self.cache: dict[object, Any] = {}
        """Whatever the bus and the sinks derive from these steps, and need again in the next run."""

    @cached_property
    def end_order(self) -> list[int]:
        """The steps' positions in the order that they end: each comes after the steps inside it."""
        order, unended = list[int](), list[int]()
        for position, step in enumerate(self):
            while unended and unended[-1] != step.parent:
                order.append(unended.pop())
            unended.append(position)
        return order + unended[::-1]

    def filtered(self, mask: int) -> tuple[Steps, list[int]]:
        """Return the steps whose types are in `mask`, and the position that each has here."""
        if (key := ("filtered", mask)) not in self.cache:
            kept: list[Step] = []
            nearest = {-1: -1}  # from each position here to that of its nearest kept step, itself included
            for position, step in enumerate(self):
                nearest[position] = len(kept) if step.type & mask else nearest[step.parent]
                if step.type & mask:
                    kept.append(step._replace(parent=nearest[step.parent]))
            self.cache[key] = Steps(kept), [i for i, step in enumerate(self) if step.type & mask]
        found: tuple[Steps, list[int]] = self.cache[key]
        return found

    # Sinks look steps up for every run, and comparing all its steps would be slow.
    __hash__, __eq__, __ne__ = object.__hash__, object.__eq__, object.__ne__


Timings = tuple[Steps, Sequence[int]]


def own_times_ns(durations_ns: NDArray[Any], parents: Sequence[int] | NDArray[Any]) -> NDArray[Any]:
    """Return each span's time less that of the spans directly inside it, and never less than 0.

    `parents` has, for each span, the position of the one that it lies in, or -1.
    """
    outer = np.asarray(parents, np.intp)
    inner = np.flatnonzero(outer >= 0)
    own_ns = durations_ns.copy()
    np.subtract.at(own_ns, outer[inner], durations_ns[inner])
    return np.maximum(own_ns, 0, out=own_ns)  # type: ignore[no-any-return]


class Spans:
    """Finished spans of one run. Observers may keep it, and must not change it.

    `times_ns` holds the first step's start and end, then the second's, and so on. It is shorter than that if
    the run failed before the last steps began; `failed` then has the positions of those that did not finish.
    """

    def __init__(
        self,
        frame: Frame,
        parent: Event | None,
        steps: Steps,
        times_ns: Sequence[int],
        failed: Collection[int] = (),
        thread: int = 0,
        facts: RequestFacts | None = None,
    ) -> None:
        self.facts = facts
        """The request's facts, if the first step is its `invoke`."""
        self.frame, self.parent, self.steps = frame, parent, steps
        self.times_ns, self.failed, self.thread = times_ns, failed, thread or frame.state.thread.id
        self.types, self.size = steps.types, steps.size
        """The mask of its event types, and about how many spans it has. Reading these is always quick."""
        state = frame.state
        self.first_id, state.ids.event = state.ids.event, state.ids.event + self.size
        """The first step's event id. Those of the others follow it."""

    @classmethod
    def of(cls, event: Event) -> Spans:
        """Wrap a single event, for an observer that takes only batches."""
        steps = Steps([Step(event.tag, event.metadata1, event.operator, event.metadata2, event.type)])
        times_ns = event.start_ns, event.start_ns + event.duration_ns
        spans = cls(event.frame, event.parent, steps, times_ns, [0] * bool(event.status))
        spans.first_id, spans.thread = event.id, event.thread
        spans.facts = event.data if type(event.data) is RequestFacts else None
        return spans

    def filtered(self, mask: int) -> Spans:
        """Return a batch of only the spans whose types are in `mask`."""
        steps, positions = self.steps.filtered(mask)
        times_ns = [time_ns for i in positions for time_ns in self.times_ns[2 * i : 2 * i + 2]]
        failed = [new for new, old in enumerate(positions) if old in self.failed]
        facts = self.facts if mask & RUN_TYPE else None
        return Spans(self.frame, self.parent, steps, times_ns, failed, self.thread, facts)

    def events(self) -> list[Event]:
        """Make the events that it stands for, in the order that they began."""
        events: list[Event] = []
        times_ns = iter(self.times_ns)
        for position, (step, start_ns, end_ns) in enumerate(
            zip(self.steps, times_ns, times_ns, strict=False)
        ):
            event = Event()
            event.frame, event.id, event.thread = self.frame, self.first_id + position, self.thread
            event.tag, event.type, event.route = step.tag, step.type, None
            event.metadata1, event.metadata2, event.operator = step.index, step.subgraph, step.operator
            event.parent = self.parent if step.parent < 0 else events[step.parent]
            event.start_ns, event.duration_ns = start_ns, end_ns - start_ns
            if position in self.failed:
                event.status = Status.ERROR
            is_kernel = step.type is EventType.DELEGATE_OPERATOR_INVOKE_EVENT
            event.metric = event.duration_ns // 1000 if is_kernel else step.metric
            events.append(event)
        if events:
            events[0].data = self.facts
        return events


class LateSpans(Spans):
    """Spans that are worked out only when they are first read, which a sink does on its own thread."""

    failed, facts = (), None

    def __init__(
        self, frame: Frame, parent: Event | None, read: Callable[[], Timings], types: int, size: int
    ) -> None:
        self.frame, self.parent, self.thread = frame, parent, frame.state.thread.id
        self.types, self.size, self._read = types, size, read

    def __getattr__(self, name: str) -> Any:
        if name not in ("steps", "times_ns", "first_id"):
            raise AttributeError(name)
        # Two threads may both read; the first result is the one that stays.
        spans = vars(self).get("_spans") or vars(self).setdefault(
            "_spans", Spans(self.frame, None, *self._read())
        )
        return vars(self).setdefault(name, getattr(spans, name))


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """Says which tensor of a model an array is."""

    INPUT: ClassVar[int] = -1

    name: str
    subgraph: int
    index: int
    """The index of the operator that made it or, for an input, its position among the subgraph's inputs."""
    position: int
    """Its position among that operator's outputs, or `INPUT` for an input of the subgraph."""
    operator_type: str = ""
    phase: str = "forward"
    id: object = None
    """Any value that no other tensor of the model has."""
    reads: tuple[object, ...] = ()
    """The ids of the tensors that it was computed from."""
    scale: float | None = None
    """For a quantized tensor, a stored number means `scale * (stored - zero_point)`. Otherwise it is None."""
    zero_point: int = 0
    stands_for: tuple[str, ...] = ()
    """For a quantized tensor, the names of the float tensors that it is converted from or to."""
    is_opaque: bool = False
    """Whether its operator hides several steps, as a PyTorch module does, so that `reads` is a guess."""


class Culprit(NamedTuple):
    """The output of an operator that made NaN or infinity."""

    model: ModelInfo | None
    tensor: TensorInfo
    nans: int
    infinities: int


class Scan(NamedTuple):
    """What an engine found when it searched a run's tensors for NaN and infinity itself."""

    frame: Frame
    culprit: Culprit | None
    has_bad_input: bool
    inputs: Mapping[str, NDArray[Any]] = {}
    """Copies of the run's inputs, if there is a culprit and they can be read."""
    fused: tuple[str, ...] = ()
    """If the culprit ran as one kernel with other operators, the types of them all."""


@dataclass(frozen=True, eq=False, slots=True)
class TensorGroup:
    """Tensors that are published together, in the order they were computed. Build it once and reuse it."""

    tensors: Sequence[TensorInfo]


@dataclass(slots=True)
class Tensors:
    """The values of a group of tensors in one run. They can be read only until `on_tensors` returns.

    They lie in the engine's memory, which may be freed later. So every array that this hands out is a copy.
    """

    frame: Frame
    group: TensorGroup
    _arrays: Sequence[NDArray[Any]] | None
    _block: FloatBlock | None = None

    @classmethod
    def of(cls, event: Event) -> Tensors:
        """Wrap a single tensor event, for an observer that takes only batches."""
        info = event.tensor or TensorInfo(
            event.tag, event.metadata2, event.metadata1, event.metric, id=event.id
        )
        return cls(event.frame, TensorGroup([info]), [event.data])

    def array(self, position: int) -> NDArray[Any]:
        """Return a read-only copy of the tensor at this position in the group."""
        array = np.array(self._borrowed()[position])
        array.flags.writeable = False
        return array

    def extremes(self) -> list[float]:
        """Return each tensor's minimum and maximum in one flat list, without copying the tensors.

        Both are NaN for a tensor that holds a NaN, is empty, or is not of a real floating-point type.
        """
        arrays, bounds = self._borrowed(), list[float]()
        of_block = self._block.extremes() if self._block else []  # it stands for the last arrays
        for array in arrays[: len(arrays) - len(of_block) // 2]:
            if array.dtype.char in "fed" and array.size:
                # These find NaN as `min` and `max` do, and cost a fraction as much to call.
                bounds += array.item(array.argmin()), array.item(array.argmax())
            else:
                bounds += math.nan, math.nan
        return bounds + of_block

    def saturation(self, position: int) -> tuple[float, float, float, float]:
        """Describe a quantized tensor without copying it.

        Return its minimum and maximum as real numbers, and then the shares of its values that are the lowest
        and the highest that its type can hold. All four are NaN if it is empty or not quantized.
        """
        info, array = self.group.tensors[position], self._borrowed()[position]
        if not info.scale or not array.size or array.dtype.kind not in "iu":
            return math.nan, math.nan, math.nan, math.nan
        levels = 1 << 8 * array.itemsize
        lowest = -levels // 2 if array.dtype.kind == "i" else 0
        low, high = array.item(array.argmin()), array.item(array.argmax())
        return (
            info.scale * (low - info.zero_point),
            info.scale * (high - info.zero_point),
            np.count_nonzero(array == low) / array.size if low == lowest else 0.0,
            np.count_nonzero(array == high) / array.size if high == lowest + levels - 1 else 0.0,
        )

    def kind(self, position: int) -> str:
        """Return numpy's letter for the kind of values in the tensor at this position, such as "f"."""
        return self._borrowed()[position].dtype.kind

    def event(self, position: int) -> Event:
        """Make the tensor event for this position in the group."""
        info = self.group.tensors[position]
        event = Event.at(self.frame, info.name, EventType.TENSOR_EVENT, info.index, info.subgraph)
        event.metric, event.data, event.tensor = info.position, self.array(position), info
        return event

    def expire(self) -> None:
        """The bus calls this once every observer has had the batch."""
        self._arrays = self._block = None

    def _borrowed(self) -> Sequence[NDArray[Any]]:
        if self._arrays is None:
            raise UsageError("these tensors are gone; call array() inside on_tensors, and keep its result")
        return self._arrays
