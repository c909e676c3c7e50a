"""Tells from its outputs whether a second instance of a model has the weights of the one that serves."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from runtime.model.graph import Array, Model, Operator

FINE, COARSE, UNCHECKED = 1e-3, 0.2, math.inf
"""How far two instances' outputs may lie apart, as a share of their size."""

_NOISE = 1e-6
_RANDOM = re.compile("random|multinomial|bernoulli", re.IGNORECASE)
_AMPLIFYING = re.compile("quant|integer|nbits|top_?k|non_?max|nonzero|detection", re.IGNORECASE)
_NARROW_TYPES = "float16", "bfloat16", "int8", "int4", "uint4"


class Answer(NamedTuple):
    """Copies of some or all of the outputs that the application got from one call."""

    outputs: Sequence[Array]
    tolerance: float

    def is_matched_by(self, others: Sequence[Array]) -> bool:
        """Say whether each output is close to one of these. A call may ask for outputs in any order."""
        return self.tolerance == UNCHECKED or all(
            self._has_match(output, [other for other in others if other.dtype == output.dtype])
            for output in self.outputs
            if output.dtype.kind in "fiub"
        )

    def _has_match(self, output: Array, others: Sequence[Array]) -> bool:
        if alike := [other for other in others if other.shape == output.shape]:
            return any(_is_close(output, other, self.tolerance) for other in alike)
        return self.tolerance >= COARSE  # rounding may decide how many things are detected


def tolerance_of(model: Model, *, is_on_cpu: bool) -> float:
    """Instances that fuse differently round differently, and narrow types and selections magnify that."""
    operators = [operator for _, operator in model.operators()]
    if any(map(is_random, operators)):
        return UNCHECKED
    tensors = (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors)
    has_narrow_types = any(tensor.quantization or tensor.element_type in _NARROW_TYPES for tensor in tensors)
    is_amplified = any(op.is_custom or _AMPLIFYING.search(op.type) for op in operators)
    return FINE if is_on_cpu and not (has_narrow_types or is_amplified) else COARSE


def is_random(operator: Operator) -> bool:
    """A Dropout with a third input may be in training mode."""
    return bool(_RANDOM.search(operator.type)) or (operator.type == "Dropout" and len(operator.inputs) > 2)


def are_finite(arrays: Iterable[Array]) -> bool:
    return all(np.isfinite(array).all() for array in map(np.asarray, arrays) if array.dtype.kind in "fc")


def _is_close(served: Array, other: Array, tolerance: float) -> bool:
    first, second = served.astype(np.float64).ravel(), other.astype(np.float64).ravel()
    if not np.isfinite(second).all():  # how far a NaN spreads depends on the kernels
        both = np.isfinite(first) & np.isfinite(second)
        first, second = first[both], second[both]
    if tolerance >= COARSE:  # near ties may change places
        first, second = np.sort(first), np.sort(second)
    with np.errstate(all="ignore"):
        size, distance = np.abs(second).sum(), np.abs(first - second).sum()
    return bool(distance <= tolerance * size + _NOISE * first.size)
