"""The tables of a log, and how their data is made. docs/log-format.md explains each column.

`pyarrow.array` is not used here, because it imports pandas wherever that is installed. That would cost a
serving process a second and 40 MB for nothing.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute  # `take` would import it on the writer thread, in the middle of serving
import pyarrow.json
from numpy.typing import NDArray

FORMAT_VERSION = 2
VERSION_KEY = b"optap.format_version"

SEALED_SUFFIX = ".arrow"
UNSEALED_SUFFIX = ".open"
SEGMENT_AGE_S = 600.0
WRITERS = "writers"
"""The folder of the markers that say which writers have not closed the log."""

_TEXT, _INT = pa.string(), pa.int64()
_SHAPES = pa.list_(pa.list_(_INT))
_STACK = {"state": _TEXT, "time_ns": _INT, "samples": _INT, "function": _TEXT, "file": _TEXT, "line": _INT}
_STACK |= {"leaf": _TEXT}

AMOUNTS = ("multiply_adds", "size_bytes", "memory_bytes")
"""The facts about an operator that follow its shapes, and so may differ from call to call."""

_OPERATOR = {"source": _TEXT, "model": pa.int32(), "event_type": pa.int32(), "subgraph": _INT, "index": _INT}
_OPERATOR |= {"phase": _TEXT, "type": _TEXT}

OPERATOR_KEY = ("source", "model", "event_type", "metadata2", "metadata1", "phase", "tag")
"""The columns of an event that are its operator's key in `operators`."""

KEY_COLUMNS = {
    "sources": 1,
    "models": 2,
    "operators": len(OPERATOR_KEY),
    "operator_facts": len(OPERATOR_KEY),
    "drops": 1,
}
"""How many of each description's first columns make its key."""


def _table(**columns: pa.DataType) -> pa.Schema:
    return pa.schema(columns, metadata={VERSION_KEY: str(FORMAT_VERSION)})


EVENTS = _table(
    source=_TEXT,
    model=pa.int32(),
    run=_INT,
    event_id=_INT,
    parent_id=_INT,
    thread=_INT,
    tag=_TEXT,
    event_type=pa.int32(),
    metadata1=_INT,
    metadata2=_INT,
    start_ns=_INT,
    duration_ns=_INT,
    metric=_INT,
    status=pa.int32(),
    backend=_TEXT,
    plan=_TEXT,
    cold=pa.bool_(),
    phase=_TEXT,
    weight=pa.float64(),
    detail=_TEXT,
    outlier=pa.bool_(),
)

CALLS = _table(
    source=_TEXT,
    model=pa.int32(),
    request=_INT,
    run=_INT,
    thread=_INT,
    start_ns=_INT,
    duration_ns=_INT,
    cpu_ns=_INT,
    gc_ns=_INT,
    status=pa.int32(),
    cold=pa.bool_(),
    block=pa.bool_(),
    observed=pa.bool_(),
    clocked=pa.bool_(),
    outlier=pa.bool_(),
    plan=_TEXT,
    input_shapes=_SHAPES,
    attributes=_TEXT,
    inspection=_TEXT,
    usage=_TEXT,
)

REQUESTS = _table(
    source=_TEXT,
    request=_INT,
    outer=_INT,
    name=_TEXT,
    thread=_INT,
    start_ns=_INT,
    duration_ns=_INT,
    model_ns=_INT,
    calls=_INT,
    gc_ns=_INT,
    status=pa.int32(),
    attributes=_TEXT,
    trace_id=_TEXT,
    load_ns=_INT,
    stacks=pa.list_(pa.struct(_STACK)),
    model_name=_TEXT,
    model_origin=_TEXT,
    first_token_ns=_INT,
    decode_ns=_INT,
    prompt_tokens=_INT,
    output_tokens=_INT,
    batch_size=_INT,
)

LOADS = _table(
    source=_TEXT,
    model_name=_TEXT,
    path=_TEXT,
    step=_TEXT,
    request=_INT,
    thread=_INT,
    start_ns=_INT,
    duration_ns=_INT,
    file=_TEXT,
    line=_INT,
    function=_TEXT,
    model=pa.int32(),
)

COUNTERS = _table(
    source=_TEXT,
    model=pa.int32(),
    run=_INT,
    time_ns=_INT,
    counter_id=_INT,
    name=_TEXT,
    value=pa.float64(),
    units=_TEXT,
    category=_TEXT,
)

SEGMENTED = {"events": EVENTS, "counters": COUNTERS, "calls": CALLS, "requests": REQUESTS, "loads": LOADS}

ROW_TABLES = "calls", "requests", "loads"
"""The segmented tables that a size limit keeps longest. The others are detail."""

EXPIRED = _table(
    segments=_INT,
    runs=_INT,
    dropped_runs=_INT,
    until_ns=_INT,
    calls=_INT,
    requests=_INT,
    lost_calls=_INT,
    lost_requests=_INT,
    lost_loads=_INT,
    rows_until_ns=_INT,
)

EXPIRED_TOTALS = _table(
    kind=_TEXT,
    name=_TEXT,
    hash=_TEXT,
    count=_INT,
    failed=_INT,
    total_ns=_INT,
    latencies_ns=pa.list_(_INT),
    counts=pa.list_(_INT),
    slowest=_TEXT,
)

DESCRIPTIONS = {
    "sources": _table(source=_TEXT, host=_TEXT, pid=_INT, wall_ns=_INT, clock_ns=_INT, optap=_TEXT),
    "models": _table(source=_TEXT, model=pa.int32(), name=_TEXT, hash=_TEXT, properties=_TEXT),
    "operators": _table(
        **_OPERATOR, name=_TEXT, input_shapes=_SHAPES, output_shapes=_SHAPES, covers=pa.list_(_TEXT)
    ),
    "operator_facts": _table(
        **_OPERATOR,
        layer=pa.list_(_TEXT),
        dtype=_TEXT,
        **dict.fromkeys(AMOUNTS, _INT),
        varying=pa.list_(_TEXT),
    ),
    "drops": _table(
        writer=_TEXT,
        dropped_runs=_INT,
        expired_segments=_INT,
        lost_calls=_INT,
        lost_requests=_INT,
        lost_loads=_INT,
    ),
}


def from_rows(rows: Iterable[Mapping[str, Any]], schema: pa.Schema) -> pa.RecordBatch:
    text = "\n".join(map(json.dumps, rows)).encode()
    table = pa.json.read_json(
        pa.BufferReader(text or b"{}"),
        pa.json.ReadOptions(use_threads=False, block_size=len(text) + 2),
        pa.json.ParseOptions(explicit_schema=schema),
    )
    (batch,) = table.replace_schema_metadata(schema.metadata).combine_chunks().to_batches()
    return batch if text else batch[:0]


def repeated(
    rows: Sequence[Mapping[str, Any]], schema: pa.Schema, positions: NDArray[Any]
) -> dict[str, pa.Array]:
    """Return the columns that a few rows have, with the row at each of `positions`."""
    names = list(rows[0])
    taken = from_rows(rows, pa.schema(map(schema.field, names))).take(from_numbers(positions))
    return dict(zip(names, taken.columns, strict=True))


def from_columns(columns: Mapping[str, pa.Array], schema: pa.Schema) -> pa.RecordBatch:
    return pa.record_batch([columns[name] for name in schema.names], schema)


def from_numbers(values: NDArray[Any], null: int | None = None) -> pa.Array:
    validity = None if null is None else pa.py_buffer(np.packbits(values != null, bitorder="little"))
    buffers = [
        validity,
        pa.py_buffer(np.packbits(values, bitorder="little") if values.dtype == bool else values),
    ]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def to_numbers(column: pa.Array) -> NDArray[Any]:
    """Return a column of integers that has no nulls."""
    kind, end = f"<i{column.type.byte_width}", column.offset + len(column)
    return np.frombuffer(column.buffers()[1] or b"", kind, end)[column.offset :]


def from_lines(lines: Sequence[str]) -> pa.Array:
    """Make a column of strings, none of which has a line break."""
    text = "\n".join([*lines, ""]).encode(errors="replace")
    ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")) - np.arange(len(lines))
    buffers = [
        None,
        pa.py_buffer(np.append(0, ends).astype(np.int32)),
        pa.py_buffer(text.replace(b"\n", b"")),
    ]
    return pa.Array.from_buffers(pa.string(), len(lines), buffers)


def as_int64(value: Any) -> int:
    """Wrap a value into int64 as C does (TFLite's metrics are unsigned). A non-number becomes 0."""
    try:
        return (int(value) + 2**63) % 2**64 - 2**63
    except (TypeError, ValueError, OverflowError):
        return 0
