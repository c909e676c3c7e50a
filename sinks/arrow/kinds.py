"""The columns of an event that recur from run to run."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from instrument import ModelInfo, OperatorInfo, Source
from sinks.arrow.catalog import Catalog
from sinks.arrow.columns import as_int64, from_numbers, from_rows
from sinks.arrow.schema import EVENTS
from sinks.text import as_json, as_text

Place = tuple[Source, ModelInfo | None, str, bool]
"""With the plan, and whether it was cold."""

Kind = tuple[Place, str, int, int, int, OperatorInfo | None, str | None]
"""With the tag, event type, two metadata, operator and detail."""

_COLUMNS = (
    "source", "model", "tag", "event_type", "metadata1", "metadata2",
    "backend", "plan", "cold", "phase", "detail",
)  # fmt: skip


class KindTable:
    """Turns kinds into Arrow rows, and notes in a catalog what they refer to."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._kinds: list[Kind] | None = None
        self._rows: pa.RecordBatch
        self._taken: tuple[NDArray[Any], pa.RecordBatch] | None = None

    def rows(self, kinds: list[Kind], numbers: NDArray[Any]) -> pa.RecordBatch:
        """Return a row for each of `numbers`, which are positions in `kinds`."""
        # Steady traffic brings the same kinds in every batch, and in the same order.
        if kinds != self._kinds:
            described = (dict(zip(_COLUMNS, self._describe(kind), strict=True)) for kind in kinds)
            self._rows, self._kinds, self._taken = from_rows(described, EVENTS).select(_COLUMNS), kinds, None
        if self._taken is None or not np.array_equal(self._taken[0][: len(numbers)], numbers):
            self._taken = numbers.copy(), self._rows.take(from_numbers(numbers))
        return self._taken[1].slice(0, len(numbers))

    def _describe(self, kind: Kind) -> tuple[Any, ...]:
        (source, model, plan, cold), tag, event_type, metadata1, metadata2, operator, detail = kind
        self._catalog.note_source(source, model)
        index, tag, event_type = model and model.index, as_text(tag), int(event_type)
        metadata1, metadata2 = as_int64(metadata1), as_int64(metadata2)
        backend = phase = ""
        if operator:
            backend, phase = as_text(operator.backend), as_text(operator.phase)
            key = source.id, index, event_type, metadata2, metadata1, phase, tag
            if (differences := self._catalog.note_operator(key, operator)) and detail is None:
                detail = as_json(differences)
        plan, cold = as_text(plan), bool(cold)
        return source.id, index, tag, event_type, metadata1, metadata2, backend, plan, cold, phase, detail
