"""Values over time in a bounded number of bins, without knowing the time span beforehand."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from sinks.analysis.runs import Numbers
from sinks.arrow.catalog import Catalog

_MAX_BINS = 120


def wall_times_ns(batch: pa.RecordBatch, column: str, catalog: Catalog) -> Numbers:
    """Turn a column of times on each source's own clock into nanoseconds since the epoch."""
    sources = batch["source"].dictionary_encode()
    offsets_ns = np.array([catalog.wall_offset_ns(name) for name in sources.dictionary.to_pylist()], np.int64)
    times_ns: Numbers = batch[column].to_numpy() + offsets_ns[sources.indices.to_numpy()]
    return times_ns


class TimeBins:
    """The count, sum and extremes in each bin that has values. Bins double in width as the span grows."""

    def __init__(self) -> None:
        self._width_bits = 0
        self._keys: Numbers = np.empty(0, np.int64)
        self.counts = self.sums = self.lows = self.highs = np.empty(0)

    @property
    def starts_ns(self) -> Numbers:
        return self._keys << self._width_bits

    def add(self, times_ns: Numbers, values: Numbers) -> None:
        """Add values at these times. There must be at least one."""
        keys = np.concatenate([self._keys, times_ns >> self._width_bits])
        widening_bits = (int(keys.max() - keys.min()) // _MAX_BINS).bit_length()
        self._width_bits += widening_bits
        order = np.argsort(keys, kind="stable")
        self._keys, starts = np.unique(keys[order] >> widening_bits, return_index=True)

        def folded(operation: np.ufunc, old: Numbers, new: Numbers) -> Numbers:
            return operation.reduceat(np.concatenate([old, new])[order], starts)

        self.counts = folded(np.add, self.counts, np.ones(len(values)))
        self.sums = folded(np.add, self.sums, values)
        self.lows = folded(np.minimum, self.lows, values)
        self.highs = folded(np.maximum, self.highs, values)
