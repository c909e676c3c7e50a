"""From a tracer's records to Arrow rows."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute  # `take` would import it on the writer thread, in the middle of serving
from numpy.typing import NDArray

from instrument import (
    Event,
    EventType,
    LatencyRecord,
    ModelInfo,
    Reading,
    RequestFacts,
    RunRecord,
    Source,
    Spans,
    Steps,
    WholeRun,
)
from sinks.arrow.catalog import Catalog
from sinks.arrow.columns import as_int64, from_lines, from_numbers
from sinks.arrow.kinds import Kind, KindTable, Place
from sinks.arrow.readings import PlacedReading, readings_to_arrow
from sinks.arrow.schema import EVENTS
from sinks.delivery.background import JsonText
from sinks.delivery.queue import Batch
from sinks.facts import PackedFacts, facts_as_json, packed_facts
from sinks.text import as_json, as_text

_NUMBERS = (
    "run",
    "kind",
    "event_id",
    "parent_id",
    "thread",
    "start_ns",
    "duration_ns",
    "metric",
    "status",
    "steps",
)
_WIDTH = len(_NUMBERS)
_NONE = _IN_MICROSECONDS = -1
_KERNEL = EventType.DELEGATE_OPERATOR_INVOKE_EVENT.value


class EventBatch(Batch):
    """Each event is a few integers, one of which names its kind: all that recurs from run to run.

    A batch of spans is one such row, that of its first step, and its times. numpy unfolds those rows, so the
    writer runs little Python and does not hold up requests with the interpreter lock.
    """

    def __init__(self) -> None:
        self.latencies: list[LatencyRecord] = []
        self._counters: list[PlacedReading] = []
        self._numbers: list[int] = []
        self._times = bytearray()
        self._weights: list[float] = []
        self._facts: dict[int, PackedFacts] = {}
        """By the position of their row. They differ from run to run, so they are no part of a kind."""
        self._kinds: list[Kind] = []
        self._shapes: list[tuple[int, int, int]] = []
        """For each kind that is a step: its position among the steps, its parent's, and its metric."""
        self._kind_numbers: dict[tuple[Any, ...], int] = {}

    def fill(self, records: list[WholeRun | RunRecord | LatencyRecord]) -> None:
        numbers, times, weights, known = self._numbers, self._times, self._weights, self._kind_numbers
        facts = self._facts
        for record in records:
            if isinstance(record, WholeRun):
                key, run, weight, first_id, thread, _, packed, shapes, cpu_ns, gc_ns, context = record
                facts[len(weights)] = shapes, cpu_ns, gc_ns, context
                kind = known.get(key)
                kind = self._add_steps(key) if kind is None else kind
                numbers += run, kind, first_id, _NONE, thread, 0, 0, 0, 0, key[-1].size
                times += packed
                weights.append(weight)
                continue
            if isinstance(record, LatencyRecord):
                self.latencies.append(record)
                continue
            run = _NONE if record.run is None else record.run
            for e in record.entries:
                frame = e.frame
                place = record.source, frame.model, frame.plan, frame.cold
                if isinstance(e, Spans) and not e.failed and (steps := e.steps):
                    kind = known.get(key := (*place, steps))
                    kind = self._add_steps(key) if kind is None else kind
                    parent_id = _NONE if e.parent is None else e.parent.id
                    numbers += run, kind, e.first_id, parent_id, e.thread, 0, 0, 0, 0, len(steps)
                    times += _packed(e.times_ns)
                    if e.facts:
                        facts[len(weights)] = packed_facts(e.facts)
                    weights.append(record.weight)
                    continue
                for event in e.events() if isinstance(e, Spans) else [e]:
                    if type(event.data) is Reading:
                        self._counters.append((record.source, record.run, event))
                        continue
                    if type(event.data) is RequestFacts:
                        facts[len(weights)] = packed_facts(event.data)
                    parent_id = _NONE if event.parent is None else event.parent.id
                    numbers += run, self._kind(place, event), event.id, parent_id, event.thread
                    numbers += event.start_ns, event.duration_ns, event.metric, event.status, 0
                    weights.append(record.weight)

    def _kind(self, place: Place, e: Event) -> int:
        data = None if type(e.data) is RequestFacts else e.data
        data = data if data is None or type(data) is JsonText else as_json(data)
        kind = place, e.tag, e.type, e.metadata1, e.metadata2, e.operator, data
        try:
            hash(kind)
        except TypeError:
            kind = place, as_text(e.tag), e.type, as_int64(e.metadata1), as_int64(e.metadata2), *kind[5:]
        number = self._kind_numbers.get(kind)
        return self._add_kinds(kind, [kind], [(0, _NONE, 0)]) if number is None else number

    def _add_steps(self, key: tuple[Source, ModelInfo | None, str, bool, Steps]) -> int:
        """Add a kind for each step, in the order that they end, and return the number of the first."""
        place, steps = key[:-1], key[-1]
        ordered = [(position, steps[position]) for position in steps.end_order]
        kinds = [(place, s.tag, s.type, s.index, s.subgraph, s.operator, None) for _, s in ordered]
        shapes = [
            (position, s.parent, _IN_MICROSECONDS if s.type == _KERNEL else s.metric)
            for position, s in ordered
        ]
        return self._add_kinds(key, kinds, shapes)

    def _add_kinds(self, key: tuple[Any, ...], kinds: list[Any], shapes: list[tuple[int, int, int]]) -> int:
        first = len(self._kinds)
        self._kinds[first:], self._shapes[first:] = kinds, shapes
        return self._kind_numbers.setdefault(key, first)

    def counters_to_arrow(self, catalog: Catalog) -> pa.RecordBatch | None:
        return readings_to_arrow(self._counters, catalog) if self._counters else None

    def to_arrow(self, kinds: KindTable) -> pa.RecordBatch | None:
        """The rows, if there are any."""
        if not self._numbers:
            return None
        numbers = self._numbers_by_column()
        described, last_rows = kinds.rows(self._kinds, numbers.pop("kind")), numbers.pop("last_rows")
        columns = {
            name: from_numbers(values, _NONE if name in ("run", "parent_id") else None)
            for name, values in numbers.items()
        }
        columns.update(zip(described.column_names, described.columns, strict=True))
        if self._facts:
            columns["detail"] = self._with_facts(columns["detail"], last_rows)
        return pa.record_batch([columns[name] for name in EVENTS.names], EVENTS)

    def _with_facts(self, details: pa.Array, last_rows: NDArray[Any]) -> pa.Array:
        """Put each request's facts in the row of its `invoke`, which is the last step of a batch to end."""
        positions = np.arange(len(details))
        rows = last_rows[np.fromiter(self._facts, np.int64)]
        positions[rows] = np.arange(len(details), len(details) + len(rows))
        texts = from_lines(facts_as_json(self._facts.values()))
        return pa.concat_arrays([details, texts]).take(from_numbers(positions))

    def _numbers_by_column(self) -> dict[str, NDArray[Any]]:
        """Return the columns, with each batch's row unfolded into one row for each step."""
        packed = np.frombuffer(_packed(self._numbers), np.int64).reshape(-1, _WIDTH).T
        counts, repeats = packed[-1], np.maximum(packed[-1], 1)
        numbers = dict(zip(_NUMBERS, packed.repeat(repeats, axis=1), strict=True))
        numbers["weight"] = np.array(self._weights, np.float64).repeat(repeats)
        numbers["kind"] += np.arange(repeats.sum()) - (repeats.cumsum() - repeats).repeat(repeats)
        numbers["status"] = numbers["status"].astype(np.int32)
        numbers["last_rows"] = repeats.cumsum() - 1
        is_step = numbers.pop("steps") > 0
        if self._times:
            position, parent, metric = np.array(self._shapes, np.int64).T.take(numbers["kind"], axis=1)
            np.copyto(numbers["parent_id"], numbers["event_id"] + parent, where=parent >= 0)
            numbers["event_id"] += position
            at = 2 * ((counts.cumsum() - counts).repeat(repeats) + position)
            times_ns = np.frombuffer(self._times, np.int64)
            starts_ns, ends_ns = times_ns.take(at, mode="clip"), times_ns.take(at + 1, mode="clip")
            np.copyto(numbers["start_ns"], starts_ns, where=is_step)
            np.copyto(numbers["duration_ns"], ends_ns - starts_ns, where=is_step)
            np.copyto(numbers["metric"], metric, where=is_step)
            np.floor_divide(
                numbers["duration_ns"], 1000, out=numbers["metric"], where=metric == _IN_MICROSECONDS
            )
        return numbers


def _packed(numbers: Sequence[int]) -> bytes:
    try:
        return struct.pack(f"{len(numbers)}q", *numbers)
    except struct.error:
        return _packed(list(map(as_int64, numbers)))
