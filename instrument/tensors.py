"""How tensors are named in events and in recorded ranges."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from instrument.core.events import Event, EventType
from instrument.core.runs import Frame
from instrument.float_block import FloatBlock

INPUT = -1
"""In place of an output's position: the tensor is an input of its subgraph."""


class TensorKey(NamedTuple):
    model: int
    """The model's position in its package."""
    subgraph: int
    index: int  # type: ignore[assignment]
    """The operator's, or for an input its position among the subgraph's."""
    position: int
    """Among the operator's outputs, or INPUT."""


@dataclass(frozen=True, slots=True)
class TensorInfo:
    name: str
    subgraph: int
    index: int
    position: int
    operator_type: str = ""
    phase: str = "forward"
    id: object = None
    """Unique within the model."""
    reads: tuple[object, ...] = ()
    """The ids of the tensors that it was computed from."""


@dataclass(frozen=True, eq=False, slots=True)
class TensorGroup:
    """Tensors that are published together, in the order they were computed. Build it once and reuse it."""

    tensors: Sequence[TensorInfo]


@dataclass(slots=True)
class Tensors:
    """Stands for one tensor event for each of a group. The arrays are borrowed: never write to them."""

    group: TensorGroup
    arrays: Sequence[NDArray[Any]]
    frame: Frame
    tail: FloatBlock | None = None
    """The last of the arrays again, if they keep their place from run to run."""

    def events(self) -> list[Event]:
        bus, events = self.frame.bus, []
        for info, array in zip(self.group.tensors, self.arrays, strict=True):
            event = Event.at(
                self.frame, next(bus._event_ids), info.name, EventType.TENSOR_EVENT, bus._thread.id
            )
            event.metadata1, event.metadata2, event.metric = info.index, info.subgraph, info.position
            event.data = array.view()
            event.data.flags.writeable = False
            events.append(event)
        return events


def tensors_of(event: Event) -> Tensors:
    """For a tensor that was published on its own, as by an executor of the user's."""
    info = TensorInfo(event.tag, event.metadata2, event.metadata1, event.metric, id=event.id)
    return Tensors(TensorGroup([info]), [event.data], event.frame)
