"""From a tracer's records to Arrow rows."""

from __future__ import annotations

import itertools
import struct
from collections import defaultdict
from operator import sub
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute  # `take` would import it on the writer thread, in the middle of serving

from instrument.events import Event, ModelInfo, OperatorInfo, Reading
from instrument.records import LatencyRecord, RunRecord, Source
from instrument.timetable import Timetable
from sinks.arrow.catalog import Catalog
from sinks.arrow.columns import from_numbers, from_rows
from sinks.arrow.schema import COUNTERS, EVENTS
from sinks.queue import Batch
from sinks.text import as_json, as_text

_NUMBERS = ("kind", "event_id", "parent_id", "thread", "start_ns", "duration_ns", "metric", "status")
_KIND_COLUMNS = (
    "source", "model", "tag", "event_type", "metadata1", "metadata2",
    "backend", "plan", "cold", "phase", "detail",
)  # fmt: skip
_WIDTH = len(_NUMBERS)
_NONE = -1
_PACKED_TOGETHER = 16


class EventBatch(Batch):
    """Each event is a few integers, one of which names its kind: all that recurs from run to run.

    Serving threads pack them, a few runs at a time so that the code is in cache. That leaves the writer
    almost no Python to run, so it does not hold up requests with the interpreter lock.
    """

    def __init__(self) -> None:
        self._unpacked: list[RunRecord] = []
        self._counters: list[tuple[Source, int | None, Event]] = []
        self._numbers: list[bytes] = []
        self._runs: list[tuple[int, float, int]] = []
        self._kinds: dict[tuple[Any, ...], int] = defaultdict(itertools.count().__next__)
        self._blank_rows: dict[tuple[Any, ...], list[int]] = {}
        self._latencies: list[LatencyRecord] = []

    def add(self, record: RunRecord | LatencyRecord) -> None:
        if isinstance(record, LatencyRecord):
            self._latencies.append(record)
            return
        self._unpacked.append(record)
        # An event's data belongs to the caller, who may change it later.
        if len(self._unpacked) >= _PACKED_TOGETHER or record.has_data:
            self._pack()

    def _pack(self) -> None:
        """The batch changes only at the end, so that a Ctrl-C on the way leaves it whole."""
        numbers: list[int] = []
        runs, counters = [], []
        for record in self._unpacked:
            before = len(numbers)
            for e in record.entries:
                if isinstance(e, Timetable):
                    numbers += self._rows_of(e, record.source)
                    continue
                if type(e.data) is Reading:
                    counters.append((record.source, record.run, e))
                    continue
                frame, parent_id = e.frame, _NONE if e.parent is None else e.parent.id
                place = record.source, frame.model, frame.plan, frame.cold
                data = None if e.data is None else as_json(e.data)
                try:
                    kind = self._kinds[place, e.tag, e.type, e.metadata1, e.metadata2, e.operator, data]
                except TypeError:  # something unhashable
                    metadata = _as_int64(e.metadata1), _as_int64(e.metadata2)
                    kind = self._kinds[place, as_text(e.tag), e.type, *metadata, e.operator, data]
                numbers += (kind, e.id, parent_id, e.thread, e.start_ns, e.duration_ns, e.metric, e.status)
            run = _NONE if record.run is None else record.run
            runs.append((run, record.weight, (len(numbers) - before) // _WIDTH))
        try:
            packed = struct.pack(f"{len(numbers)}q", *numbers)
        except struct.error:
            packed = struct.pack(f"{len(numbers)}q", *map(_as_int64, numbers))
        self._unpacked = []
        self._numbers += [packed]  # a signal's handler could run after a call to `append`
        self._runs += runs
        self._counters += counters

    def _rows_of(self, timetable: Timetable, source: Source) -> list[int]:
        steps, frame, times_ns = timetable.steps, timetable.frame, timetable.times_ns
        place = source, frame.model, frame.plan, frame.cold
        rows = self._blank_rows.get((steps, place, timetable.thread))
        if rows is None:
            rows = []
            for tag, index, info in steps.operators:
                kind = self._kinds[place, tag, steps.type, index, steps.subgraph, info, None]
                rows += (kind, 0, 0, timetable.thread, 0, 0, 0, 0)
            self._blank_rows[steps, place, timetable.thread] = rows
        rows[1::_WIDTH] = timetable.ids
        rows[2::_WIDTH] = [_NONE if timetable.parent is None else timetable.parent.id] * len(timetable.ids)
        rows[4::_WIDTH] = starts_ns = times_ns[::2]
        rows[5::_WIDTH] = map(sub, times_ns[1::2], starts_ns)
        return rows

    def counters_to_arrow(self, catalog: Catalog) -> pa.RecordBatch:
        self._pack()
        for place in {(source, event.model) for source, _, event in self._counters}:
            catalog.note_source(*place)
        names = COUNTERS.names
        rows = [
            (s.id, e.model and e.model.index, run, e.start_ns, e.metadata1, e.tag, float(value), *rest)
            for s, run, e in self._counters
            for value, *rest in [e.data]
        ]
        return from_rows((dict(zip(names, row, strict=True)) for row in rows), COUNTERS)

    def to_arrow(self, catalog: Catalog) -> pa.RecordBatch:
        """The rows, once what they refer to is noted in `catalog`."""
        self._pack()
        catalog.note_latencies(self._latencies)
        matrix = np.frombuffer(b"".join(self._numbers), np.int64).reshape(-1, _WIDTH)
        numbers = dict(zip(_NUMBERS, np.ascontiguousarray(matrix.T), strict=True))
        runs, weights, sizes = np.array(self._runs, np.float64).reshape(-1, 3).T
        numbers["run"] = np.repeat(runs.astype(np.int64), sizes.astype(np.int64))
        numbers["weight"] = np.repeat(weights, sizes.astype(np.int64))
        numbers["status"] = numbers["status"].astype(np.int32)
        kind = from_numbers(numbers.pop("kind"))
        columns = {
            name: from_numbers(values, _NONE if name in ("run", "parent_id") else None)
            for name, values in numbers.items()
        }
        kinds = (dict(zip(_KIND_COLUMNS, _describe(catalog, *kind), strict=True)) for kind in self._kinds)
        described = from_rows(kinds, EVENTS).select(_KIND_COLUMNS).take(kind)
        columns.update(zip(_KIND_COLUMNS, described.columns, strict=True))
        return pa.record_batch([columns[name] for name in EVENTS.names], EVENTS)


def _describe(
    catalog: Catalog,
    place: tuple[Source, ModelInfo | None, str, bool],
    tag: str,
    event_type: int,
    metadata1: int,
    metadata2: int,
    operator: OperatorInfo | None,
    detail: str | None,
) -> tuple[Any, ...]:
    """The values of `_KIND_COLUMNS`."""
    source, model, plan, cold = place
    catalog.note_source(source, model)
    index, tag, event_type = model and model.index, as_text(tag), int(event_type)
    metadata1, metadata2 = _as_int64(metadata1), _as_int64(metadata2)
    backend = phase = ""
    if operator:
        backend, phase = as_text(operator.backend), as_text(operator.phase)
        key = source.id, index, event_type, metadata2, metadata1, phase, tag
        if (differences := catalog.note_operator(key, operator)) and detail is None:
            detail = as_json(differences)
    return (
        source.id,
        index,
        tag,
        event_type,
        metadata1,
        metadata2,
        backend,
        as_text(plan),
        bool(cold),
        phase,
        detail,
    )


def _as_int64(value: Any) -> int:
    """Wrapped as C would, since TFLite's metrics are unsigned; 0 for what is no number."""
    try:
        return (int(value) + 2**63) % 2**64 - 2**63
    except (TypeError, ValueError, OverflowError):
        return 0
