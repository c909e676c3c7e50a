"""From a tracer's records to Arrow rows."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from instrument import (
    Event,
    EventType,
    Layout,
    ModelInfo,
    OperatorInfo,
    Reading,
    RequestFacts,
    RunRecord,
    Source,
    Spans,
    Steps,
)
from sinks.arrow.calls import NONE, distinct, field_of, numbers_of
from sinks.arrow.catalog import Catalog
from sinks.arrow.schema import (
    COUNTERS,
    EVENTS,
    as_int64,
    from_columns,
    from_lines,
    from_numbers,
    from_rows,
    repeated,
)
from sinks.delivery.queue import JsonText
from sinks.text import PackedFacts, as_json, as_text, facts_as_json, packed_facts

Place = tuple[Source, ModelInfo | None, str, bool]
"""With the plan, and whether it was cold."""

Kind = tuple[Place, str, int, int, int, OperatorInfo | None, str | None]
"""What recurs from run to run: with the tag, event type, two metadata, operator and detail."""

_DESCRIBED = (
    "source", "model", "tag", "event_type", "metadata1", "metadata2",
    "backend", "plan", "cold", "phase", "detail",
)  # fmt: skip
_OF_A_COUNTER = "source", "model", "counter_id", "name", "units", "category"
_IN_MICROSECONDS = -1
_KERNEL = EventType.DELEGATE_OPERATOR_INVOKE_EVENT.value
_MAX_KNOWN_STEPS = 100_000
_TIME_BYTES = 8
_GROUP_FIELDS = "source", "model", "plan", "cold", "layout", "subgraph", "mask", "is_outlier"
_FACT_FIELDS = "input_shapes", "cpu_ns", "gc_ns", "context"


class _Item(NamedTuple):
    """A call's tape, a batch of spans or a single event. For many items, each field is an array."""

    run: Any
    group: Any
    size: Any
    event_id: Any
    """That of its first step."""
    thread: Any
    times_at: Any
    outlier: Any
    parent_id: Any = NONE
    kind: Any = 0
    """Its position in the group of the single events."""
    metric: Any = 0
    status: Any = 0


class _Group(NamedTuple):
    """Steps that recur together, in the order that they end."""

    described: pa.RecordBatch
    numbers: NDArray[Any]
    """Five rows: each step's position in its batch, its parent's, its metric, and where its two times are."""


class EventEncoder:
    """Turns records into rows, and notes in a catalog what they refer to. What recurs is converted once."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._groups: dict[tuple[Place, Steps, bytes], _Group] = {}
        self._known_steps = 0
        self._singles: tuple[list[Kind], _Group] | None = None
        self._taken: tuple[list[int], NDArray[Any], list[_Group], pa.RecordBatch] | None = None

    def encode(self, records: list[RunRecord]) -> dict[str, pa.RecordBatch]:
        """Return the rows of "counters" and then of "events". A table that gets none is left out."""
        batch = _Batch(self, records)
        counters = {"counters": self._counters(batch.readings)} if batch.readings else {}
        return counters | ({"events": batch.to_arrow()} if batch.items else {})

    def group(self, place: Place, steps: Steps, picks: NDArray[Any]) -> _Group:
        # The same steps have their times at other places in a call's tape than in a block's list of spans.
        if (key := (place, steps, picks.tobytes())) not in self._groups:
            if self._known_steps > _MAX_KNOWN_STEPS:
                self._groups, self._known_steps = {}, 0
            ordered = [steps[position] for position in steps.end_order]
            kinds = [(place, s.tag, s.type, s.index, s.subgraph, s.operator, None) for s in ordered]
            metrics = [_IN_MICROSECONDS if s.type == _KERNEL else as_int64(s.metric) for s in ordered]
            numbers = [steps.end_order, [s.parent for s in ordered], metrics, *picks[steps.end_order].T]
            self._groups[key] = _Group(self._describe(kinds), np.array(numbers, np.int64))
            self._known_steps += steps.size
        return self._groups[key]

    def singles(self, kinds: list[Kind]) -> _Group:
        """Return the group of the events that came one by one."""
        if self._singles is None or self._singles[0] != kinds:  # steady traffic repeats them
            numbers = np.tile([[0], [NONE], [0], [0], [1]], len(kinds))
            self._singles = kinds, _Group(self._describe(kinds), numbers)
        return self._singles[1]

    def rows(self, groups: list[_Group], kinds: NDArray[Any]) -> pa.RecordBatch:
        """Return a row for each of `kinds`, which count the steps of all the groups."""
        identities, last = list(map(id, groups)), self._taken
        if not (last and last[0] == identities and np.array_equal(last[1][: len(kinds)], kinds)):
            table = pa.Table.from_batches([group.described for group in groups]).combine_chunks()
            last = self._taken = identities, kinds, groups, table.to_batches()[0].take(from_numbers(kinds))
        return last[3].slice(0, len(kinds))

    def _counters(self, readings: list[tuple[Source, int, Event]]) -> pa.RecordBatch:
        keys = ((source, e.frame.model, e.metadata1, e.tag, *e.data[1:]) for source, _, e in readings)
        kinds, kind_of = distinct(keys, len(readings))
        rows = []
        for source, model, id, *texts in kinds:
            values = *self._catalog.note_source(source, model), as_int64(id), *map(as_text, texts)
            rows.append(dict(zip(_OF_A_COUNTER, values, strict=True)))
        numbers = {
            "run": from_numbers(np.array([run for _, run, _ in readings], np.int64), NONE),
            "time_ns": from_numbers(np.array([e.start_ns for *_, e in readings], np.int64)),
            "value": from_numbers(np.array([e.data.value for *_, e in readings], np.float64)),
        }
        return from_columns(repeated(rows, COUNTERS, kind_of) | numbers, COUNTERS)

    def _describe(self, kinds: Sequence[Any]) -> pa.RecordBatch:
        rows = (dict(zip(_DESCRIBED, self._values(kind), strict=True)) for kind in kinds)
        return from_rows(rows, EVENTS).select(_DESCRIBED)

    def _values(self, kind: Kind) -> tuple[Any, ...]:
        (source, model, plan, cold), tag, event_type, metadata1, metadata2, operator, detail = kind
        (_, index), tag, event_type = self._catalog.note_source(source, model), as_text(tag), int(event_type)
        metadata1, metadata2 = as_int64(metadata1), as_int64(metadata2)
        backend = phase = ""
        if operator:
            backend, phase = as_text(operator.backend), as_text(operator.phase)
            key = source.id, index, event_type, metadata2, metadata1, phase, tag
            if (differences := self._catalog.note_operator(key, operator)) and detail is None:
                detail = as_json(differences)
        plan, cold = as_text(plan), bool(cold)
        return source.id, index, tag, event_type, metadata1, metadata2, backend, plan, cold, phase, detail


class _Batch:
    """Each call's tape, batch of spans and single event is one *item*: a few integers, and its times.

    numpy unfolds the items into rows, so the writer runs little Python and does not hold up requests with the
    interpreter lock.
    """

    def __init__(self, encoder: EventEncoder, records: list[RunRecord]) -> None:
        self._encoder = encoder
        self.readings: list[tuple[Source, int, Event]] = []
        """Each counter event, with its source and run."""
        self.items, self._times = bytearray(), bytearray()
        self._weights: list[float] = []
        self._facts: dict[int, PackedFacts] = {}
        """By the position of their item. They differ from run to run, so they are no part of a kind."""
        self._singles: dict[Kind, int] = {}
        self._groups: dict[tuple[Place, Steps, int], tuple[int, _Group]] = {}
        """With their numbers. Those count from 1, after the group of the single events."""
        for is_tape, alike in groupby(records, _is_tape):
            if is_tape:
                self._add_tapes(list(alike))
            else:
                for record in alike:
                    self._add_record(record, record)

    def to_arrow(self) -> pa.RecordBatch:
        groups = [self._encoder.singles(list(self._singles)), *(group for _, group in self._groups.values())]
        kinds, last_rows, numbers = self._unfolded(groups)
        described = self._encoder.rows(groups, kinds)
        columns = {
            name: from_numbers(values, NONE if name in ("run", "parent_id") else None)
            for name, values in numbers.items()
        }
        columns.update(zip(described.column_names, described.columns, strict=True))
        if self._facts:
            columns["detail"] = self._with_facts(columns["detail"], last_rows)
        return from_columns(columns, EVENTS)

    def _add_tapes(self, records: list[RunRecord]) -> None:
        """Add calls that succeeded and published only a tape, as most do. No Python runs for a single one."""
        count, known = len(records), []
        keys, key_of = distinct(field_of(records, *_GROUP_FIELDS), count)
        for *place, layout, subgraph, mask, is_outlier in keys:
            steps, picks = layout.inside_invoke(subgraph, 0, mask)
            known.append((self._group_number(tuple(place), steps, picks), steps.size, is_outlier))
        groups, sizes, outliers = np.array(known)[key_of].T
        first_ids = np.empty(count, np.int64)
        states, state_of = distinct(field_of(records, "state"), count)
        for position, state in enumerate(states):
            ends = sizes[state_of == position].cumsum()
            total = int(ends[-1])
            first_id, state.ids.event = state.ids.event, state.ids.event + total
            first_ids[state_of == position] = first_id + ends - sizes[state_of == position]
        starts_ns = numbers_of(records, "start_ns")
        own_times = np.stack([starts_ns, starts_ns + numbers_of(records, "duration_ns")], 1).view("V16")
        tapes = list(field_of(records, "tape"))
        sizes_bytes = np.fromiter(map(len, tapes), np.int64, count) + 2 * _TIME_BYTES
        times_at = len(self._times) + sizes_bytes.cumsum() - sizes_bytes
        runs, threads = numbers_of(records, "run"), numbers_of(records, "thread")
        items = _Item(runs, groups, sizes, first_ids, threads, times_at, outliers)
        self.items += np.stack(np.broadcast_arrays(*items), 1, dtype=np.int64).tobytes()
        self._times += b"".join(chain.from_iterable(zip(own_times.ravel().tolist(), tapes, strict=True)))
        self._facts.update(enumerate(field_of(records, *_FACT_FIELDS), len(self._weights)))
        self._weights += field_of(records, "weight")

    def _add_record(self, whole_run: RunRecord, call: RunRecord) -> None:
        for entry in [call.spans()] if call.layout else call.published:
            if isinstance(entry, RunRecord):
                self._add_record(whole_run, entry)
            else:
                self._add_entry(whole_run, entry)

    def _add_entry(self, record: RunRecord, entry: Event | Spans) -> None:
        """An item is a plain tuple here, since the constructor of `_Item` runs Python."""
        run, frame = NONE if record.run is None else record.run, entry.frame
        place = record.source, frame.model, frame.plan, frame.cold
        if isinstance(entry, Spans) and not entry.failed and len(entry.times_ns) == 2 * len(entry.steps) > 0:
            group = self._group_number(place, *Layout.in_order(entry.steps).read())
            item = run, group, len(entry.steps), entry.first_id, entry.thread, len(self._times)
            rest = record.is_outlier, entry.parent.id if entry.parent else NONE, 0, 0, 0
            self._add_item(item + rest, entry.times_ns, record.weight, entry.facts)
            return
        for e in entry.events() if isinstance(entry, Spans) else [entry]:
            if type(e.data) is Reading:
                self.readings.append((record.source, run, e))
                continue
            item, parent_id = (run, 0, 1, e.id, e.thread, len(self._times)), e.parent.id if e.parent else NONE
            rest = record.is_outlier, parent_id, self._kind(place, e), e.metric, e.status
            facts = e.data if type(e.data) is RequestFacts else None
            self._add_item(item + rest, (e.start_ns, e.start_ns + e.duration_ns), record.weight, facts)

    def _add_item(
        self, item: Sequence[int], times_ns: Sequence[int], weight: float, facts: RequestFacts | None
    ) -> None:
        if facts:
            self._facts[len(self._weights)] = packed_facts(facts)
        self.items += _packed(item)
        self._times += _packed(times_ns)
        self._weights.append(weight)

    def _group_number(self, place: Any, steps: Steps, picks: NDArray[Any]) -> int:
        if (key := (place, steps, id(picks))) not in self._groups:  # their layout keeps the picks alive
            self._groups[key] = len(self._groups) + 1, self._encoder.group(place, steps, picks)
        return self._groups[key][0]

    def _kind(self, place: Place, e: Event) -> int:
        data = None if type(e.data) is RequestFacts else e.data
        data = data if data is None or type(data) is JsonText else as_json(data)
        kind = place, e.tag, e.type, e.metadata1, e.metadata2, e.operator, data
        try:
            return self._singles.setdefault(kind, len(self._singles))
        except TypeError:  # a publisher gave something that cannot be hashed
            kind = place, as_text(e.tag), e.type, as_int64(e.metadata1), as_int64(e.metadata2), *kind[5:]
            return self._singles.setdefault(kind, len(self._singles))

    def _with_facts(self, details: pa.Array, last_rows: NDArray[Any]) -> pa.Array:
        """Put each request's facts in the row of its `invoke`, which is the last step of an item to end."""
        positions = np.arange(len(details))
        rows = last_rows[np.fromiter(self._facts, np.int64)]
        positions[rows] = np.arange(len(details), len(details) + len(rows))
        texts = from_lines(facts_as_json(self._facts.values()))
        return pa.concat_arrays([details, texts]).take(from_numbers(positions))

    def _unfolded(self, groups: list[_Group]) -> tuple[NDArray[Any], NDArray[Any], dict[str, NDArray[Any]]]:
        """Return each row's kind, each item's last row, and the columns that differ from run to run."""
        item = _Item(*np.frombuffer(self.items, np.int64).reshape(-1, len(_Item._fields)).T)
        sizes, ends = item.size, item.size.cumsum()
        first_kinds = np.cumsum([0, *(group.numbers.shape[1] for group in groups)])[item.group] + item.kind
        kinds = np.arange(ends[-1]) + (first_kinds - ends + sizes).repeat(sizes)
        position, parent, metric, start_at, end_at = np.hstack([g.numbers for g in groups]).take(kinds, 1)
        first_id, times_at = item.event_id.repeat(sizes), (item.times_at // _TIME_BYTES).repeat(sizes)
        times_ns = np.frombuffer(self._times, np.int64)
        starts_ns = times_ns.take(times_at + start_at)
        durations_ns = times_ns.take(times_at + end_at) - starts_ns
        numbers = {
            "run": item.run.repeat(sizes),
            "event_id": first_id + position,
            "parent_id": np.where(parent >= 0, first_id + parent, item.parent_id.repeat(sizes)),
            "thread": item.thread.repeat(sizes),
            "start_ns": starts_ns,
            "duration_ns": durations_ns,
            "metric": metric + item.metric.repeat(sizes),
            "status": item.status.astype(np.int32).repeat(sizes),
            "weight": np.array(self._weights, np.float64).repeat(sizes),
            "outlier": item.outlier.astype(bool).repeat(sizes),
        }
        np.floor_divide(durations_ns, 1000, out=numbers["metric"], where=metric == _IN_MICROSECONDS)
        return kinds, ends - 1, numbers


def _is_tape(record: RunRecord) -> bool:
    return record.layout is not None and not record.status


def _packed(numbers: Sequence[int]) -> bytes:
    try:
        return struct.pack(f"{len(numbers)}q", *numbers)
    except struct.error:
        return _packed(list(map(as_int64, numbers)))
