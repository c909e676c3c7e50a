"""What only the logs of earlier releases need, so that they still open whole. They are in format version 1.

Such a log has no calls/. Its observed calls are `invoke` events, and the others are counted in small tables,
with one file for each writer. The tables that it lacks read as empty, and need nothing here.
"""

from __future__ import annotations

import json
import socket
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from instrument import COSTLY_TYPES, RUN_TAG, EventType, Status, rounded_ns
from sinks.arrow.schema import CALLS, DESCRIPTIONS, EVENTS, EXPIRED, VERSION_KEY, from_numbers, from_rows

VERSION = 1

_Row = dict[str, Any]
_Series = tuple[str, int | None, str]
"""A source, a model and a plan."""
_Read = Callable[[str, pa.Schema, Sequence[str] | None], Iterable[pa.RecordBatch]]
"""Reads some columns of one writer's files of a table."""


def _counts(**columns: pa.DataType) -> pa.Schema:
    return pa.schema({"source": pa.string(), "model": pa.int32(), **columns, "count": pa.int64()})


COUNT_TABLES = {
    "latencies": _counts(latency_ns=pa.int64()),
    "felt": _counts(plan=pa.string(), latency_ns=pa.int64()),
    "failures": _counts(),
    "slowed": _counts(),
}
_UNOBSERVED: dict[str, _Row] = {
    "latencies": {},
    "failures": {"status": int(Status.ERROR)},
    "slowed": {"clocked": True},
}
"""How the calls that each table counts differ from `_PLAIN_CALL`."""
_PLAIN_CALL = {"status": 0, "cold": False, "observed": False, "clocked": False, "outlier": False}

_LAST_COLUMNS = [(EVENTS, "detail"), (DESCRIPTIONS["drops"], "expired_segments"), (EXPIRED, "until_ns")]
"""The tables that have grown since, each with the column at which it ended."""
_RUN_TYPE = int(EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT)
_INVOKE_COLUMNS = "source", "model", "run", "thread", "start_ns", "duration_ns", "status", "cold", "plan"
_BATCH_ROWS = 50_000


def stored_schema(schema: pa.Schema) -> pa.Schema:
    """Return the columns that a table had in version 1."""
    ends = [schema.names.index(last) + 1 for table, last in _LAST_COLUMNS if schema.equals(table)]
    return pa.schema(list(schema)[: min(ends, default=len(schema))], {VERSION_KEY: str(VERSION)})


def completed(batch: pa.RecordBatch, wanted: pa.Schema) -> pa.RecordBatch:
    """Add the columns that version 1 lacks. They are 0 or false, but a dropped run's call is lost with it."""
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    if "dropped_runs" in columns:
        columns.setdefault("lost_calls", columns["dropped_runs"])
    for field in wanted:
        if field.name not in columns:
            kind = bool if field.type == pa.bool_() else np.int64
            columns[field.name] = from_numbers(np.zeros(batch.num_rows, kind))
    return pa.record_batch([columns[name] for name in wanted.names], wanted)


def calls(read: _Read) -> Iterator[pa.RecordBatch]:
    """Yield one writer's runs as rows of calls/: first the observed ones, and then those that it counted."""
    hooks_ns = _hook_times_ns(read)
    for events in read("events", EVENTS, [*_INVOKE_COLUMNS, "tag", "event_type", "detail"]):
        is_costly = pc.not_equal(pc.bit_wise_and(events["event_type"], COSTLY_TYPES), 0)
        costly = pa.table(events.select(["source", "run"]).filter(is_costly))
        runs = costly.group_by(["source", "run"], use_threads=False).aggregate([]).to_pylist()
        clocked = {(run["source"], run["run"]) for run in runs}
        rows = _invokes(events).select([*_INVOKE_COLUMNS, "detail"]).to_pylist()
        for row in rows:
            row |= _facts(row.pop("detail"))
            row |= {"block": row["model"] is None, "observed": True, "outlier": False}
            row["clocked"] = (row["source"], row["run"]) in clocked
            if _is_typical(row) and row["duration_ns"] is not None:
                row["duration_ns"] += hooks_ns.get(_series(row), 0)
        yield from_rows(rows, CALLS)
    for table, difference in _UNOBSERVED.items():
        for counts in read(table, COUNT_TABLES[table], None):
            yield from _counted_calls(counts.to_pylist(), _PLAIN_CALL | difference)


def _counted_calls(counts: list[_Row], common: _Row) -> Iterator[pa.RecordBatch]:
    rows = [
        {"source": row["source"], "model": row["model"], "duration_ns": row.get("latency_ns")}
        | {"block": row["model"] is None, **common}
        for row in counts
    ]
    kinds, ends = from_rows(rows, CALLS), np.cumsum([0, *(row["count"] for row in counts)])[1:]
    total = int(ends.max(initial=0))
    for first in range(0, total, _BATCH_ROWS):
        positions = np.arange(first, min(first + _BATCH_ROWS, total))
        yield kinds.take(from_numbers(np.searchsorted(ends, positions, side="right")))


def _hook_times_ns(read: _Read) -> dict[_Series, int]:
    """Return how much longer than its `invoke` a caller typically waited. felt/ has a sample of the waits."""
    waited_ns: dict[_Series, Counter[int]] = defaultdict(Counter)
    for counts in read("felt", COUNT_TABLES["felt"], None):
        for row in counts.to_pylist():
            waited_ns[_series(row)][row["latency_ns"]] += row["count"]
    if not waited_ns:
        return {}
    invoked_ns: dict[_Series, Counter[int]] = defaultdict(Counter)
    columns = ["source", "model", "plan", "cold", "status", "duration_ns", "tag", "event_type"]
    for events in read("events", EVENTS, columns):
        rows = list(filter(_is_typical, _invokes(events).to_pylist()))
        for row, duration_ns in zip(rows, rounded_ns([row["duration_ns"] or 0 for row in rows]), strict=True):
            invoked_ns[_series(row)][int(duration_ns)] += 1
    both = waited_ns.keys() & invoked_ns.keys()
    return {series: max(0, _median(waited_ns[series]) - _median(invoked_ns[series])) for series in both}


def _invokes(events: pa.RecordBatch) -> pa.RecordBatch:
    return events.filter(pc.and_(pc.equal(events["event_type"], _RUN_TYPE), pc.equal(events["tag"], RUN_TAG)))


def _series(row: _Row) -> _Series:
    return row["source"], row["model"], row["plan"]


def _is_typical(row: _Row) -> bool:
    return not (row["cold"] or row["status"])


def _median(counts: Counter[int]) -> int:
    values = sorted(counts)
    ends = np.cumsum([counts[value] for value in values])
    low, high = np.searchsorted(ends, [(ends[-1] - 1) // 2, ends[-1] // 2], side="right")
    return int(values[low] + values[high]) // 2


def _facts(detail: str | None) -> _Row:
    """Version 0.1 recorded none, and a program's own event of this name may hold any data."""
    facts = json.loads(detail or "null")
    if not (isinstance(facts, dict) and "gc_ns" in facts):
        return {}
    attributes = facts.get("attributes")
    return {
        "input_shapes": facts.get("input_shapes", []),
        "cpu_ns": facts.get("cpu_ns"),
        "gc_ns": facts["gc_ns"],
        "attributes": json.dumps(attributes, separators=(",", ":")) if attributes else None,
    }


def has_ended(sources: list[_Row]) -> bool:
    """Version 0.1 made no markers. Its writer is dead if it ran on this host and no process has its pid."""
    import psutil

    is_gone = [row["host"] == socket.gethostname() and not psutil.pid_exists(row["pid"]) for row in sources]
    return bool(is_gone) and all(is_gone)


def expired_segments(drops: Iterable[_Row]) -> int:
    """Version 0.1 kept no record of what a cap deleted, but each writer counted the segments."""
    return sum(row["expired_segments"] for row in drops)
