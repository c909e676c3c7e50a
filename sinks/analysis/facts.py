"""Reads what a log says of each request, from the JSON in the `detail` of its `invoke` events.

A column of details is cut with Arrow's kernels, and only the distinct pieces are parsed in Python.
"""

from __future__ import annotations

import json
import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from instrument import RUN_TAG, EventType
from sinks.analysis.runs import NOBODY, Numbers, codes

SHAPE = "shape"
"""The name by which a run's input shapes are grouped and selected, as an attribute is by its own."""
REQUEST = "request"
"""Likewise for the name of the request that it lies in."""
TRACE = "trace_id"

_CLASSES_PER_DOUBLING = 4
_SHAPES_KEY = '{"input_shapes":'
_DECODER = json.JSONDecoder()


class Shapes(NamedTuple):
    """The shapes of a run's inputs. They sort by size."""

    elements: int
    text: str
    """Such as "(1x128, 1x4)", or "1x128 (3 inputs)" for several alike."""

    @classmethod
    def of(cls, shapes: list[list[int]]) -> Shapes:
        texts = ["x".join(map(str, shape)) or "scalar" for shape in shapes]
        distinct = [
            text + f" ({texts.count(text)} inputs)" * (texts.count(text) > 1) for text in dict.fromkeys(texts)
        ]
        text = f"({', '.join(distinct)})" if len(distinct) > 1 else "".join(distinct)
        return cls(sum(abs(math.prod(shape)) for shape in shapes), text)


def size_class(elements: Any) -> Any:
    """Number sizes so that those of one class differ by under a fifth."""
    return (np.log2(np.asarray(elements, np.float64) + 1) * _CLASSES_PER_DOUBLING).astype(np.int64)


def facts_of(detail: str | None) -> dict[str, Any]:
    """Parse one event's detail. It gives an empty dict for a run of which the log says nothing."""
    try:
        facts = _DECODER.raw_decode(detail or "{}")[0]
    except ValueError:
        return {}
    return facts if isinstance(facts, dict) else {}


def invoke_rows(batch: pa.RecordBatch) -> Numbers:
    event_type = batch["event_type"].to_numpy(zero_copy_only=False)
    rows = np.flatnonzero(event_type == EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT.value)
    is_run = pc.equal(_texts(batch["tag"], rows), RUN_TAG).fill_null(False)
    found: Numbers = rows[is_run.to_numpy(zero_copy_only=False)]
    return found


def request_numbers(batch: pa.RecordBatch) -> Numbers:
    """Give the rows of each run one number, counting up from 0. A row outside any run gets its own."""
    run, source = batch["run"].fill_null(NOBODY).to_numpy(), codes(batch["source"])
    is_first = (np.diff(run, prepend=NOBODY) != 0) | (np.diff(source, prepend=NOBODY) != 0) | (run == NOBODY)
    numbers: Numbers = is_first.cumsum() - 1
    return numbers


def shapes_at(batch: pa.RecordBatch, rows: Numbers) -> tuple[Numbers, list[Shapes | None]]:
    """Return the distinct shapes of the `invoke` events at `rows`, and each event's index among them."""
    details = _texts(batch["detail"], rows)
    details = pc.if_else(pc.starts_with(details, _SHAPES_KEY), details, None).fill_null("")
    # Shapes come first, so the text up to the next key holds them and nothing that differs in each run.
    distinct = pc.list_element(pc.split_pattern(details, ',"', max_splits=1), 0).dictionary_encode()
    return distinct.indices.to_numpy(), list(map(_parsed_shapes, distinct.dictionary.to_pylist()))


def attributes_at(batch: pa.RecordBatch, rows: Numbers) -> tuple[Numbers, list[dict[str, Any]]]:
    """Return the distinct sets of attributes of the `invoke` events at `rows`, and each event's index."""
    found = pc.extract_regex(
        _texts(batch["detail"], rows), r'"attributes":(?P<all>\{(?:[^"}]|"(?:[^"\\]|\\.)*")*\})'
    )
    distinct = pc.struct_field(found, "all").fill_null("").dictionary_encode()
    return distinct.indices.to_numpy(), list(map(facts_of, distinct.dictionary.to_pylist()))


def values_at(batch: pa.RecordBatch, rows: Numbers, name: str) -> tuple[Numbers, list[Any]]:
    """Return the values of an attribute, or of "shape" or "trace_id", and each event's index among them.

    A missing value is None.
    """
    if name == SHAPE:
        return shapes_at(batch, rows)
    if name == TRACE:
        found = pc.extract_regex(_texts(batch["detail"], rows), '"trace_id":"(?P<id>[^"]*)"')
        return np.arange(len(rows)), pc.struct_field(found, "id").to_pylist()
    index, attributes = attributes_at(batch, rows)
    values = (found.get(name) for found in attributes)
    return index, [json.dumps(value) if isinstance(value, bool | list) else value for value in values]


def attribute_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _texts(column: pa.Array, rows: Numbers) -> pa.Array:
    return column.take(rows).cast(pa.string())


@lru_cache(maxsize=4096)
def _parsed_shapes(start_of_detail: str) -> Shapes | None:
    try:
        shapes = _DECODER.raw_decode(start_of_detail, len(_SHAPES_KEY))[0]
        return Shapes.of(shapes) if shapes else None
    except (TypeError, ValueError):
        return None
