"""The Sink seam: the records that the built-in observers hand over, and what a sink must offer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from numpy.typing import NDArray

from instrument.core.batches import Spans, TensorGroup
from instrument.core.events import Event, ModelInfo, Reading, Source
from instrument.core.facts import RequestFacts
from instrument.core.subscription import LatencyRecord
from instrument.errors import UsageError

_UNCHANGING = type(None), RequestFacts, Reading


@dataclass(slots=True)
class RunRecord:
    """All the events of one run or, if `run` is None, some events that were in no run."""

    source: Source
    run: int | None
    weight: float
    """How many runs of the traffic this one stands for."""
    entries: Sequence[Event | Spans]
    """Single events and batches, in the order they were published. Reading these is the quick way."""

    @property
    def events(self) -> list[Event]:
        """The entries as single events, in the order that they ended."""
        events = []
        for entry in self.entries:
            if isinstance(entry, Spans):
                made = entry.events()
                events += [made[position] for position in entry.steps.end_order if position < len(made)]
            else:
                events.append(entry)
        return events

    @property
    def event_count(self) -> int:
        return sum([entry.size if isinstance(entry, Spans) else 1 for entry in self.entries])

    @property
    def has_data(self) -> bool:
        """Whether an event carries an object of the caller's, which may change after `write_run` returns."""
        return any(isinstance(e, Event) and not isinstance(e.data, _UNCHANGING) for e in self.entries)


class EventSink(Protocol):
    """Where a tracer sends its records. Serving threads call it, several at once, so it must be quick.

    It may also have a method `before_close(callback)`. If it calls those callbacks as it begins to close,
    tracers hand over what they still hold. With a method `poll_latencies(callback)`, it can call those
    callbacks at any time to get the latencies of the unobserved runs so far.
    """

    @property
    def closed(self) -> bool:
        """Once true, tracers leave. A record that still arrives is dropped without an error."""

    def write_run(self, record: RunRecord) -> None: ...

    def write_latencies(self, record: LatencyRecord) -> None: ...


class CostKey(NamedTuple):
    """What the scheduler tells operators apart by."""

    backend: str
    operator_type: str
    is_quantized: bool
    size_bytes: int


class CostSink(Protocol):
    """Where a ProfileObserver sends its times."""

    def write_costs(self, durations_ns: Mapping[CostKey, float]) -> None:
        """Gets all that the observer has measured so far, which replaces what it gave before."""


@dataclass(slots=True)
class Extremes:
    """The minimum and maximum of each tensor of a group, in one run."""

    MASK_BELOW: ClassVar[float] = -1e30
    """Values down here are attention masks: the lowest float, which later operators may have scaled."""

    model: ModelInfo | None
    group: TensorGroup
    bounds: list[float]
    """Min, max, min, max, ...; NaN for a tensor that is not float or has no value left."""
    excluded: Mapping[int, tuple[int, int, int]]
    """By position in the group, how many NaNs, infinities and mask values were left out."""

    def identity(self) -> tuple[object, ...]:
        """Return a key that is the same for this group in every instance of a plan."""
        first = self.group.tensors[0]
        return len(self.bounds), first.subgraph, first.index, first.position, first.phase


class TensorKey(NamedTuple):
    """Names a tensor in recorded ranges. The last three fields are those of `TensorInfo`."""

    model: int
    """The model's position in its package."""
    subgraph: int
    index: int  # type: ignore[assignment]
    position: int


class RangeSink(Protocol):
    """Where a MinMaxRecorder sends its extremes."""

    @property
    def closed(self) -> bool: ...

    def write_extremes(self, parts: Sequence[Extremes]) -> None:
        """Gets one whole run. Serving threads call it, several at once."""


class RecordedRanges(Protocol):
    """What a RangeWatch compares traffic with. `sinks.read_ranges` gives one."""

    @property
    def hashes(self) -> Mapping[int, str]: ...

    @property
    def names(self) -> Mapping[TensorKey, str]: ...

    @property
    def extremes(self) -> Mapping[TensorKey, NDArray[Any]]: ...

    def ranges(self, rule: str = ...) -> Mapping[TensorKey, tuple[float, float]]: ...


class InputSink(Protocol):
    """Where a NonFiniteWatch sends the inputs of the run that it found, by name."""

    def write_inputs(self, inputs: Mapping[str, NDArray[Any]]) -> None: ...


def check_sink(sink: object, method: str, example: str) -> None:
    """Refuse now what would otherwise fail in the first observed run, such as a path."""
    if not hasattr(sink, method):
        raise UsageError(f"{sink!r} is not a sink for this observer; give one such as sinks.{example}(path)")
