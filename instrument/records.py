"""The Sink seam: the records that the built-in observers hand over, and what a sink must offer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from instrument.core.batches import TensorGroup
from instrument.core.events import ModelInfo, Source
from instrument.core.record import RunRecord
from instrument.errors import UsageError

_SIGNIFICANT_BITS = 8


def rounded_ns(durations_ns: Sequence[int] | NDArray[Any]) -> NDArray[np.int64]:
    """Return the middle of each duration's bucket, which is within 0.4% of it."""
    durations = np.asarray(durations_ns, np.int64)
    shifts = np.maximum(np.frexp(durations)[1].astype(np.int64) - _SIGNIFICANT_BITS, 0)
    return (durations >> shifts << shifts) + (1 << shifts >> 1)  # type: ignore[no-any-return]


@dataclass(slots=True)
class LatencyRecord:
    """How long a model's calls took since the previous record, for a sink that takes only sampled runs."""

    source: Source
    model: ModelInfo | None
    calls: Sequence[RunRecord]
    """Those that were requests, sampled or not."""

    @property
    def counts(self) -> Mapping[int, int]:
        """From a duration in nanoseconds, rounded by at most 0.4%, to the number of unobserved runs."""
        plain = [call for call in self.calls if not (call.weight or call.status or call.is_slowed)]
        return Counter(rounded_ns([call.duration_ns for call in plain]).tolist())

    @property
    def failed_runs(self) -> int:
        """How many more unobserved runs raised an error."""
        return sum(1 for call in self.calls if call.status and not call.weight)

    @property
    def felt_ns(self) -> Sequence[tuple[str, int]]:
        """For each warm run that the observer did see: its plan, and how long the caller waited in all."""
        typical = [call for call in self.calls if call.weight and not (call.cold or call.status)]
        return [(call.plan, call.caller_latency_ns) for call in typical]


class EventSink(Protocol):
    """Where a tracer sends its records. Serving threads call it, several at once, so it must be quick.

    It may also have a method `before_close(callback)`. If it calls those callbacks as it begins to close,
    tracers hand over what they still hold. With a method `poll_latencies(callback)`, it can call those
    callbacks at any time to get the latencies of the unobserved runs so far.

    A sink with a method `write_call(record)` gets every record through that alone, sampled or not, and
    directly from the bus. It must have `before_close`, and call the callbacks once more when it has closed.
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
