"""Finds the minimum and maximum of many tensors quickly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

_ITEM_BYTES = 4
_MAX_PADDING_BYTES = 64  # far below a page, so what lies between two neighbours can be read


class FloatBlock:
    """Arrays that keep their addresses from run to run. Those that lie side by side are read in one pass.

    Only one thread may use it at a time.
    """

    def __init__(self, arrays: Sequence[NDArray[Any]]) -> None:
        """`takes` must be true of each array."""
        self._arrays = arrays
        self._found = np.empty((2, 2 * len(arrays)), np.float32)
        """Minima and maxima, of each array and then of the padding after it, in the order of memory."""
        self._spans = []
        columns: dict[int, int] = {}
        for members in _neighbours(arrays):
            first, start = arrays[members[0]], 2 * len(columns)
            edges = []
            for position in members:
                offset = (arrays[position].ctypes.data - first.ctypes.data) // _ITEM_BYTES
                edges += [offset, offset + arrays[position].size]
                columns[position] = 2 * len(columns)
            span = as_strided(first, (edges.pop(),), (_ITEM_BYTES,), writeable=False)
            self._spans.append((span, np.array(edges), *self._found[:, start : start + len(edges)]))
        self._order = np.array(
            [columns[i] + row for i in sorted(columns) for row in (0, 2 * len(arrays))], np.intp
        )

    @staticmethod
    def takes(array: NDArray[Any]) -> bool:
        return array.dtype == np.float32 and array.size > 0 and array.flags.carray

    def extremes(self) -> list[float]:
        """Return min, max, min, max, and so on, as the arrays are now. Both are NaN if one holds a NaN."""
        for span, edges, lows, highs in self._spans:
            np.minimum.reduceat(span, edges, 0, None, lows)
            np.maximum.reduceat(span, edges, 0, None, highs)
        bounds: list[float] = self._found.take(self._order).tolist()
        return bounds


def _neighbours(arrays: Sequence[NDArray[Any]]) -> list[list[int]]:
    """Group the arrays' positions into stretches of memory that only padding interrupts."""
    stretches: list[list[int]] = []
    end = 0
    for address, position in sorted((array.ctypes.data, position) for position, array in enumerate(arrays)):
        if not 0 <= address - end < _MAX_PADDING_BYTES:
            stretches.append([])
        stretches[-1].append(position)
        end = address + arrays[position].nbytes
    return stretches
