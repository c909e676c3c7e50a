"""Measures how far one model's tensors are from another's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from runtime.model.graph import Array

SQNR_LIMIT_DB = 200.0


class Noise:
    """Adds up the error of one tensor over many samples."""

    def __init__(self) -> None:
        self._signal = self._noise = self.max_error = 0.0
        self.compared = self.reshaped = 0

    def add(self, expected: Array, actual: Array) -> None:
        if expected.shape != actual.shape:
            self.reshaped += 1
            return
        self.compared += 1
        if expected.dtype.kind not in "biuf":
            self._noise += 0 if np.array_equal(expected, actual) else math.inf
            return
        is_masked = np.isinf(expected) & (expected == actual)  # as attention masks are
        signal, actual = np.where(is_masked, 0, expected).astype(np.float64), np.where(is_masked, 0, actual)
        self._signal += float(np.square(signal).sum())
        errors = np.abs(signal - actual)
        self._noise += float(np.square(errors).sum())
        self.max_error = float(np.max(errors, initial=self.max_error))

    def sqnr_db(self) -> float:
        if self._noise == 0:
            return SQNR_LIMIT_DB
        ratio = self._signal / self._noise
        level_db = 10 * math.log10(ratio) if ratio > 0 else -math.inf
        return max(-SQNR_LIMIT_DB, min(SQNR_LIMIT_DB, level_db))


def all_finite(arrays: Iterable[Array]) -> bool:
    return all(np.isfinite(array).all() for array in map(np.asarray, arrays) if array.dtype.kind == "f")


def is_classification(inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
    """An output in the shape of an input is a reconstruction, not a score for each class."""
    shape = outputs[0].shape
    is_table = len(shape) == 2 and shape[0] > 0 and shape[1] > 1
    return len(outputs) == 1 and is_table and shape not in map(np.shape, inputs)
