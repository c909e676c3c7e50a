"""The columns of an event that recur from run to run."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from instrument import ModelInfo, OperatorInfo, Source
from sinks.arrow.catalog import Catalog
from sinks.arrow.columns import as_int64, from_rows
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

    def rows(self, kinds: list[Kind]) -> pa.RecordBatch:
        if kinds != self._kinds:  # steady traffic brings the same ones in every batch
            described = (dict(zip(_COLUMNS, self._describe(kind), strict=True)) for kind in kinds)
            self._rows, self._kinds = from_rows(described, EVENTS).select(_COLUMNS), kinds
        return self._rows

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
