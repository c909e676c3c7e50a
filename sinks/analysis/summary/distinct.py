"""Finds the few distinct things among a batch's many rows, so that Python need look only at those."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from sinks.analysis.identity import ModelIdentity, Models
from sinks.analysis.runs import Numbers, PlacedEvents


def models_at(events: PlacedEvents, rows: Numbers, models: Models) -> tuple[Numbers, list[ModelIdentity]]:
    """Return the distinct models of the events at `rows`, and each event's index among them."""
    origin = events.source[rows].astype(np.int64) << 32 | events.numbers("model")[rows] + 1
    _, examples, index = np.unique(origin, return_index=True, return_inverse=True)
    origins = events.batch.select(["source", "model"]).take(pa.array(rows[examples])).to_pylist()
    numbers: dict[ModelIdentity, int] = {}
    found = [numbers.setdefault(models.of(row["source"], row["model"]), len(numbers)) for row in origins]
    return np.array(found, np.int64)[index], list(numbers)


def groups_of(keys: Sequence[Numbers]) -> tuple[Numbers, Numbers]:
    """Group rows whose keys are all equal. Return each row's group, and one example row per group."""
    combined: Numbers = np.zeros(len(keys[0]), np.int64)
    combinations = 1
    for key in keys:
        low, high = int(key.min()), int(key.max())
        if high - low >= len(key):
            key, low, high = _dense(key), 0, len(key)
        if high > low:
            if combinations * (high - low + 1) >= 2**62:
                combined, combinations = _dense(combined), len(key)
            combined *= high - low + 1
            combined += key - np.int64(low) if low else key
            combinations *= high - low + 1
    group = _dense(combined)
    examples = np.empty(group.max() + 1, np.int64)
    examples[group] = np.arange(len(group))
    return group, examples


def _dense(values: Numbers) -> Numbers:
    dense: Numbers = pa.array(values).dictionary_encode().indices.to_numpy().astype(np.int64)
    return dense
