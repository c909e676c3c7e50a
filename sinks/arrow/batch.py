"""From a tracer's records to Arrow rows."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute  # `take` would import it on the writer thread, in the middle of serving
from numpy.typing import NDArray

from instrument import Event, EventType, LatencyRecord, Reading, RunRecord, Spans, Steps
from sinks.arrow.catalog import Catalog
from sinks.arrow.columns import as_int64, from_numbers
from sinks.arrow.kinds import Kind, KindTable, Place
from sinks.arrow.readings import PlacedReading, readings_to_arrow
from sinks.arrow.schema import EVENTS
from sinks.delivery.queue import Batch
from sinks.text import as_json, as_text

_NUMBERS = ("kind", "event_id", "parent_id", "thread", "start_ns", "duration_ns", "metric", "status", "steps")
_WIDTH = len(_NUMBERS)
_NONE = -1
_KERNEL = EventType.DELEGATE_OPERATOR_INVOKE_EVENT.value
_PACKED_TOGETHER = 16


class EventBatch(Batch):
    """Each event is a few integers, one of which names its kind: all that recurs from run to run.

    A batch of spans is one such row, that of its first step, and its times. Serving threads pack the rows, a
    few runs at a time so that the code is in cache. That leaves the writer almost no Python to run, so it
    does not hold up requests with the interpreter lock.
    """

    def __init__(self) -> None:
        self.latencies: list[LatencyRecord] = []
        self._unpacked: list[RunRecord] = []
        self._counters: list[PlacedReading] = []
        self._numbers: list[bytes] = []
        self._times_ns: list[bytes] = []
        self._runs: list[tuple[int, float, int]] = []
        self._kinds: list[Kind] = []
        self._parent_steps: list[int] = []  # for each kind
        self._kind_numbers: dict[tuple[Any, ...], int] = {}

    def add(self, record: RunRecord | LatencyRecord) -> None:
        if isinstance(record, LatencyRecord):
            self.latencies.append(record)
            return
        self._unpacked.append(record)
        # An event's data belongs to the caller, who may change it later.
        if len(self._unpacked) >= _PACKED_TOGETHER or record.has_data:
            self._pack()

    def _pack(self) -> None:
        """The batch changes only at the end, so that a Ctrl-C on the way leaves it whole."""
        numbers: list[int] = []
        times_ns: list[int] = []
        runs, counters = [], []
        for record in self._unpacked:
            before = len(numbers)
            for e in record.entries:
                frame, parent_id = e.frame, _NONE if e.parent is None else e.parent.id
                place = record.source, frame.model, frame.plan, frame.cold
                if isinstance(e, Spans):
                    if e.failed:
                        numbers += (n for event in e.events() for n in self._row(place, event))
                    elif steps := len(e.times_ns) // 2:
                        numbers += (
                            self._first_kind(place, e.steps),
                            e.first_id,
                            parent_id,
                            e.thread,
                            0,
                            0,
                            0,
                            0,
                            steps,
                        )
                        times_ns += e.times_ns
                elif type(e.data) is Reading:
                    counters.append((record.source, record.run, e))
                else:
                    numbers += self._row(place, e)
            run = _NONE if record.run is None else record.run
            runs.append((run, record.weight, (len(numbers) - before) // _WIDTH))
        packed_numbers, packed_times = _as_bytes(numbers), _as_bytes(times_ns)
        self._unpacked = []
        self._numbers += [packed_numbers]  # a signal's handler could run after a call to `append`
        self._times_ns += [packed_times]
        self._runs += runs
        self._counters += counters

    def _row(self, place: Place, e: Event) -> tuple[int, ...]:
        parent_id = _NONE if e.parent is None else e.parent.id
        return (
            self._kind(place, e),
            e.id,
            parent_id,
            e.thread,
            e.start_ns,
            e.duration_ns,
            e.metric,
            e.status,
            0,
        )

    def _kind(self, place: Place, e: Event) -> int:
        data = None if e.data is None else as_json(e.data)
        kind = place, e.tag, e.type, e.metadata1, e.metadata2, e.operator, data
        try:
            number = self._kind_numbers.get(kind)
        except TypeError:  # something unhashable
            kind = place, as_text(e.tag), e.type, as_int64(e.metadata1), as_int64(e.metadata2), *kind[5:]
            number = self._kind_numbers.get(kind)
        return self._add_kinds(kind, [kind]) if number is None else number

    def _first_kind(self, place: Place, steps: Steps) -> int:
        """Those of the other steps follow it."""
        if (number := self._kind_numbers.get((place, steps))) is not None:
            return number
        kinds = [(place, s.tag, s.type, s.index, s.subgraph, s.operator, None) for s in steps]
        return self._add_kinds((place, steps), kinds, [step.parent for step in steps])

    def _add_kinds(
        self, key: tuple[Any, ...], kinds: Sequence[Kind], parents: Sequence[int] = (_NONE,)
    ) -> int:
        first = len(self._kinds)
        self._kinds[first:], self._parent_steps[first:] = kinds, parents
        return self._kind_numbers.setdefault(key, first)

    def counters_to_arrow(self, catalog: Catalog) -> pa.RecordBatch | None:
        self._pack()
        return readings_to_arrow(self._counters, catalog) if self._counters else None

    def to_arrow(self, kinds: KindTable) -> pa.RecordBatch | None:
        """The rows, if there are any."""
        self._pack()
        if not any(self._numbers):
            return None
        numbers = self._numbers_by_column()
        kind = from_numbers(numbers.pop("kind"))
        columns = {
            name: from_numbers(values, _NONE if name in ("run", "parent_id") else None)
            for name, values in numbers.items()
        }
        described = kinds.rows(self._kinds).take(kind)
        columns.update(zip(described.column_names, described.columns, strict=True))
        return pa.record_batch([columns[name] for name in EVENTS.names], EVENTS)

    def _numbers_by_column(self) -> dict[str, NDArray[Any]]:
        """With each batch's row unfolded into one for each step."""
        packed = np.frombuffer(b"".join(self._numbers), np.int64).reshape(-1, _WIDTH).T
        runs, weights, sizes = np.array(self._runs, np.float64).reshape(-1, 3).T
        repeats = np.maximum(packed[-1], 1)
        numbers = dict(zip(_NUMBERS, packed.repeat(repeats, axis=1), strict=True))
        for name, values in (("run", runs.astype(np.int64)), ("weight", weights)):
            numbers[name] = values.repeat(sizes.astype(np.int64)).repeat(repeats)
        step = np.arange(repeats.sum()) - (repeats.cumsum() - repeats).repeat(repeats)
        numbers["kind"] += step
        parent_step = np.array(self._parent_steps)[numbers["kind"]]
        numbers["parent_id"] = np.where(
            parent_step < 0, numbers["parent_id"], numbers["event_id"] + parent_step
        )
        numbers["event_id"] += step
        is_step = numbers.pop("steps") > 0
        starts_ns, ends_ns = np.frombuffer(b"".join(self._times_ns), np.int64).reshape(-1, 2).T
        numbers["start_ns"][is_step], numbers["duration_ns"][is_step] = starts_ns, ends_ns - starts_ns
        is_kernel = is_step & (np.array([kind[2] for kind in self._kinds])[numbers["kind"]] == _KERNEL)
        numbers["metric"][is_kernel] = numbers["duration_ns"][is_kernel] // 1000
        numbers["status"] = numbers["status"].astype(np.int32)
        return numbers


def _as_bytes(numbers: list[int]) -> bytes:
    try:
        return struct.pack(f"{len(numbers)}q", *numbers)
    except struct.error:
        return struct.pack(f"{len(numbers)}q", *map(as_int64, numbers))
