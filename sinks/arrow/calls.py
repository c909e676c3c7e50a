"""From the records of calls and of requests to Arrow rows, many at a time."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from instrument import COSTLY_TYPES, Load, Request, RunRecord
from sinks.arrow.catalog import Catalog, Row
from sinks.arrow.schema import CALLS, LOADS, REQUESTS, from_columns, from_numbers, from_rows, repeated
from sinks.delivery.usage import Calls, UsageMeter
from sinks.text import as_json, as_text, plain_shapes

NONE = -1
"""Stands for null among numbers."""

_KIND = "source", "model", "status", "cold", "plan", "is_scope", "mask", "wants", "is_outlier"
_RECURRING = "source", "model", "status", "cold", "plan", "block", "observed", "clocked", "outlier"


def calls_to_arrow(calls: Sequence[RunRecord], catalog: Catalog, meter: UsageMeter) -> pa.RecordBatch:
    """Return a row for each call, and note their sources in `catalog`. No Python runs for a single call."""
    kinds, kind_of = distinct(field_of(calls, *_KIND), len(calls))
    recurring = []
    for source, model, status, cold, plan, is_scope, mask, wants, is_outlier in kinds:
        flags = is_scope, bool(mask), bool(wants & COSTLY_TYPES), is_outlier
        values = *catalog.note_source(source, model), int(status), bool(cold), as_text(plan), *flags
        recurring.append(dict(zip(_RECURRING, values, strict=True)))
    columns = repeated(recurring, CALLS, kind_of)

    try:
        shapes, shapes_of = distinct(field_of(calls, "input_shapes"), len(calls))
    except TypeError:  # a publisher gave lists
        shapes, shapes_of = list(field_of(calls, "input_shapes")), np.arange(len(calls))
    columns |= repeated([{"input_shapes": plain_shapes(each)} for each in shapes], CALLS, shapes_of)

    _, context_of = distinct(map(id, field_of(calls, "context")), len(calls))
    firsts = [calls[position] for position in np.unique(context_of, return_index=True)[1].tolist()]
    columns |= repeated([_of_context(call.context[0], call.request) for call in firsts], CALLS, context_of)

    runs = list(field_of(calls, "run"))
    columns["run"] = from_numbers(np.fromiter(map({None: NONE}.get, runs, runs), np.int64), NONE)
    names = "thread", "start_ns", "caller_latency_ns", "cpu_ns", "gc_ns"
    thread, start_ns, duration_ns, cpu_ns, gc_ns = (numbers_of(calls, name) for name in names)
    numbers = {"thread": thread, "start_ns": start_ns, "duration_ns": duration_ns, "gc_ns": gc_ns}
    columns |= {name: from_numbers(values) for name, values in numbers.items()}
    columns["cpu_ns"] = from_numbers(cpu_ns, 0)

    inspections, note_of = distinct(field_of(calls, "inspection"), len(calls))
    notes = [{"inspection": each and as_json(each.as_dict()), "usage": None} for each in inspections]
    is_model = np.array([row["model"] is not None and not row["block"] for row in recurring])[kind_of]
    measured = thread, start_ns, start_ns + duration_ns, np.where(cpu_ns, cpu_ns, duration_ns)
    if reading := meter.add(Calls(*(values[is_model] for values in measured))):
        last = np.flatnonzero(is_model)[-1]
        notes.append(notes[note_of[last]] | {"usage": as_json(reading)})
        note_of[last] = len(notes) - 1
    return from_columns(columns | repeated(notes, CALLS, note_of), CALLS)


def requests_to_arrow(requests: Sequence[Request], catalog: Catalog) -> pa.RecordBatch:
    """Return a row for each request, and note their source in `catalog`."""
    rows = []
    for request in requests:
        catalog.note_source(request.source, None)
        row = {name: getattr(request, name, None) for name in REQUESTS.names}
        row |= {
            "source": request.source.id,
            "outer": request.outer and request.outer.id,
            "trace_id": request.trace_id or None,
            **_of_context(request.attributes, request),
        }
        rows.append(row)
    return from_rows(rows, REQUESTS)


def loads_to_arrow(loads: Sequence[Load], catalog: Catalog) -> pa.RecordBatch:
    """Return a row for each load, and note their sources in `catalog`."""
    rows = []
    for load in loads:
        catalog.note_source(load.source, None)
        texts = {name: as_text(value) for name, value in load._asdict().items() if isinstance(value, str)}
        rows.append(load._asdict() | texts | {"source": load.source.id})
    return from_rows(rows, LOADS)


def field_of(records: Iterable[RunRecord], *names: str) -> Iterator[Any]:
    """Yield a field of each record or, given several names, a tuple of those fields."""
    return map(operator.itemgetter(*map(RunRecord._fields.index, names)), records)


def numbers_of(records: Sequence[RunRecord], name: str) -> NDArray[Any]:
    return np.fromiter(field_of(records, name), np.int64, len(records))


def distinct(keys: Iterable[Hashable], count: int) -> tuple[list[Any], NDArray[Any]]:
    """Return the different keys in the order that they first come, and the position there of each key."""
    positions: dict[Hashable, int] = defaultdict(itertools.count().__next__)
    position_of = np.fromiter(map(positions.__getitem__, keys), np.int64, count)
    return list(positions), position_of


def _of_context(attributes: Any, request: Request | None) -> Row:
    return {"attributes": as_json(attributes) if attributes else None, "request": request and request.id}
