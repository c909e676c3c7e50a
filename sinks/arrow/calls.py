"""From the records of calls and of requests to Arrow rows, many at a time."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from instrument import COSTLY_TYPES, Request, RunRecord
from sinks.arrow.catalog import Catalog
from sinks.arrow.schema import CALLS, REQUESTS, from_numbers, from_rows
from sinks.text import MAX_SHAPES, as_json, as_text

_NONE = -1
_RECURRING = "source", "model", "status", "cold", "plan", "block", "observed", "clocked", "outlier"


def calls_to_arrow(calls: Sequence[RunRecord], catalog: Catalog) -> pa.RecordBatch:
    """Return a row for each call, and note their sources in `catalog`. No Python runs for a single call."""
    fields: Any = RunRecord._make(zip(*calls, strict=True))
    kinds, kind_of = _distinct(
        list(zip(
            fields.source, fields.model, fields.status, fields.cold, fields.plan, fields.is_scope,
            fields.mask, fields.wants, fields.is_outlier, strict=True,
        ))
    )  # fmt: skip
    rows = []
    for source, model, status, cold, plan, is_scope, mask, wants, is_outlier in kinds:
        catalog.note_source(source, model)
        flags = is_scope, bool(mask), bool(wants & COSTLY_TYPES), is_outlier
        values = source.id, model and model.index, int(status), bool(cold), as_text(plan), *flags
        rows.append(dict(zip(_RECURRING, values, strict=True)))
    columns = _taken(rows, _RECURRING, kind_of)

    try:
        shapes, shapes_of = _distinct(fields.input_shapes)
    except TypeError:  # a publisher gave lists
        shapes, shapes_of = list(fields.input_shapes), np.arange(len(calls))
    columns |= _taken([{"input_shapes": _plain(each)} for each in shapes], ["input_shapes"], shapes_of)

    contexts = dict(zip(identities := list(map(id, fields.context)), fields.context, strict=True))
    rows = [_of_context(attributes, request) for attributes, *_, request in contexts.values()]
    columns |= _taken(rows, ["attributes", "request"], _distinct(identities)[1])

    columns["run"] = from_numbers(_numbers([_NONE if run is None else run for run in fields.run]), _NONE)
    columns["cpu_ns"] = from_numbers(_numbers(fields.cpu_ns), 0)
    columns["duration_ns"] = from_numbers(_numbers(fields.caller_latency_ns))
    columns |= {
        name: from_numbers(_numbers(getattr(fields, name))) for name in ("thread", "start_ns", "gc_ns")
    }
    return pa.record_batch([columns[name] for name in CALLS.names], CALLS)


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


def _distinct(keys: Sequence[Hashable]) -> tuple[list[Any], NDArray[Any]]:
    """Return the different keys in the order that they first come, and the position there of each key."""
    positions = {key: position for position, key in enumerate(dict.fromkeys(keys))}
    if len(positions) == 1:
        return list(positions), np.zeros(len(keys), np.int64)
    return list(positions), np.fromiter(map(positions.__getitem__, keys), np.int64, len(keys))


def _taken(rows: list[dict[str, Any]], names: Sequence[str], positions: NDArray[Any]) -> dict[str, pa.Array]:
    taken = from_rows(rows, pa.schema(map(CALLS.field, names))).take(from_numbers(positions))
    return dict(zip(names, taken.columns, strict=True))


def _numbers(values: Sequence[int]) -> NDArray[Any]:
    return np.fromiter(values, np.int64, len(values))


def _of_context(attributes: Any, request: Request | None) -> dict[str, Any]:
    return {"attributes": as_json(attributes) if attributes else None, "request": request and request.id}


def _plain(shapes: Any) -> list[list[int]]:
    """Shapes that are not sequences of integers are left out."""
    try:
        return [list(map(operator.index, shape)) for shape in islice(shapes, MAX_SHAPES)]
    except Exception:
        return []
