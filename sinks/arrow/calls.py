"""From the records of calls and of requests to Arrow rows, many at a time."""

from __future__ import annotations

import itertools
import json
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from instrument import COSTLY_TYPES, Load, Request, RunRecord
from sinks.arrow.catalog import Catalog
from sinks.arrow.schema import CALLS, LOADS, REQUESTS, from_numbers, from_rows, to_numbers
from sinks.delivery.usage import Calls, UsageMeter
from sinks.text import MAX_SHAPES, as_json, as_text

_NONE = -1
_KIND = "source", "model", "status", "cold", "plan", "is_scope", "mask", "wants", "is_outlier"
_RECURRING = "source", "model", "status", "cold", "plan", "block", "observed", "clocked", "outlier"


def calls_to_arrow(
    calls: Sequence[RunRecord], catalog: Catalog, meter: UsageMeter | None = None
) -> pa.RecordBatch:
    """Return a row for each call, and note their sources in `catalog`. No Python runs for a single call."""
    kinds, kind_of = distinct(field_of(calls, *_KIND), len(calls))
    recurring = []
    for source, model, status, cold, plan, is_scope, mask, wants, is_outlier in kinds:
        catalog.note_source(source, model)
        flags = is_scope, bool(mask), bool(wants & COSTLY_TYPES), is_outlier
        values = source.id, model and model.index, int(status), bool(cold), as_text(plan), *flags
        recurring.append(dict(zip(_RECURRING, values, strict=True)))
    columns = _taken(recurring, _RECURRING, kind_of)

    try:
        shapes, shapes_of = distinct(field_of(calls, "input_shapes"), len(calls))
    except TypeError:  # a publisher gave lists
        shapes, shapes_of = list(field_of(calls, "input_shapes")), np.arange(len(calls))
    columns |= _taken([{"input_shapes": _plain(each)} for each in shapes], ["input_shapes"], shapes_of)

    _, context_of = distinct(map(id, field_of(calls, "context")), len(calls))
    firsts = [calls[position] for position in np.unique(context_of, return_index=True)[1].tolist()]
    rows = [_of_context(call.context[0], call.request) for call in firsts]
    columns |= _taken(rows, ["attributes", "request"], context_of)

    inspections, inspection_of = distinct(field_of(calls, "inspection"), len(calls))
    rows = [{"inspection": each and as_json(each.as_dict())} for each in inspections]
    columns |= _taken(rows, ["inspection"], inspection_of)

    runs, run_of = distinct(field_of(calls, "run"), len(calls))
    columns["run"] = from_numbers(np.array([_NONE if run is None else run for run in runs])[run_of], _NONE)
    columns["cpu_ns"] = from_numbers(cpu_ns := numbers_of(calls, "cpu_ns"), 0)
    columns["duration_ns"] = from_numbers(numbers_of(calls, "caller_latency_ns"))
    columns |= {name: from_numbers(numbers_of(calls, name)) for name in ("thread", "start_ns", "gc_ns")}
    is_model = np.array([row["model"] is not None and not row["block"] for row in recurring])[kind_of]
    columns |= _usage(columns, cpu_ns, np.flatnonzero(is_model), meter)
    return pa.record_batch([columns[name] for name in CALLS.names], CALLS)


def _usage(
    columns: dict[str, pa.Array], cpu_ns: NDArray[Any], of_models: NDArray[Any], meter: UsageMeter | None
) -> dict[str, pa.Array]:
    """Return a column that is null, but for the last call of a model if a reading is due."""
    names = "thread", "start_ns", "duration_ns"
    thread, start_ns, duration_ns = (to_numbers(columns[name])[of_models] for name in names)
    used_ns = np.where(cpu_ns[of_models], cpu_ns[of_models], duration_ns)
    if not (reading := meter and meter.add(Calls(thread, start_ns, start_ns + duration_ns, used_ns))):
        return {"usage": pa.nulls(len(cpu_ns), pa.string())}
    positions = (np.arange(len(cpu_ns)) == of_models[-1]).astype(np.int64)
    return _taken(
        [{"usage": None}, {"usage": json.dumps(reading, separators=(",", ":"))}], ["usage"], positions
    )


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


def _taken(rows: list[dict[str, Any]], names: Sequence[str], positions: NDArray[Any]) -> dict[str, pa.Array]:
    taken = from_rows(rows, pa.schema(map(CALLS.field, names))).take(from_numbers(positions))
    return dict(zip(names, taken.columns, strict=True))


def _of_context(attributes: Any, request: Request | None) -> dict[str, Any]:
    return {"attributes": as_json(attributes) if attributes else None, "request": request and request.id}


def _plain(shapes: Any) -> list[list[int]]:
    """Shapes that are not sequences of integers are left out."""
    try:
        return [list(map(operator.index, shape)) for shape in itertools.islice(shapes, MAX_SHAPES)]
    except Exception:
        return []
