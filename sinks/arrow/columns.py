"""Makes Arrow data without `pyarrow.array`, which imports pandas wherever that is installed.

That would cost a serving process a second and 40 MB for nothing.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json
from numpy.typing import NDArray


def from_rows(rows: Iterable[Mapping[str, Any]], schema: pa.Schema) -> pa.RecordBatch:
    text = "\n".join(map(json.dumps, rows)).encode()
    table = pa.json.read_json(
        pa.BufferReader(text or b"{}"),
        pa.json.ReadOptions(use_threads=False, block_size=len(text) + 2),
        pa.json.ParseOptions(explicit_schema=schema),
    )
    (batch,) = table.replace_schema_metadata(schema.metadata).combine_chunks().to_batches()
    return batch if text else batch[:0]


def from_numbers(values: NDArray[Any], null: int | None = None) -> pa.Array:
    validity = None if null is None else pa.py_buffer(np.packbits(values != null, bitorder="little"))
    buffers = [validity, pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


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
