"""From counter events to Arrow rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from instrument import Event, Source
from sinks.arrow.catalog import Catalog
from sinks.arrow.columns import from_numbers, from_rows
from sinks.arrow.schema import COUNTERS

PlacedReading = tuple[Source, int | None, Event]
"""A counter event with its source and its run number, which is None outside a run."""

_RECURRING = "source", "model", "counter_id", "name", "units", "category"
_NO_RUN = -1


def readings_to_arrow(readings: Sequence[PlacedReading], catalog: Catalog) -> pa.RecordBatch:
    """Return the readings as a batch, and note their sources in `catalog`."""
    kinds: dict[tuple[Any, ...], int] = {}
    numbers = [
        (
            kinds.setdefault((source, e.frame.model, e.metadata1, e.tag, e.data[1:]), len(kinds)),
            _NO_RUN if run is None else run,
            e.start_ns,
        )
        for source, run, e in readings
    ]
    rows = []
    for source, model, id, name, labels in kinds:
        catalog.note_source(source, model)
        rows.append(dict(zip(_RECURRING, (source.id, model and model.index, id, name, *labels), strict=True)))
    kind, runs, times_ns = np.array(numbers, np.int64).reshape(-1, 3).T.copy()
    described = from_rows(rows, COUNTERS).select(_RECURRING).take(from_numbers(kind))
    columns = dict(zip(_RECURRING, described.columns, strict=True)) | {
        "run": from_numbers(runs, _NO_RUN),
        "time_ns": from_numbers(times_ns),
        "value": from_numbers(np.array([e.data.value for _, _, e in readings], np.float64)),
    }
    return pa.record_batch([columns[name] for name in COUNTERS.names], COUNTERS)
