"""The bias and the activation that end many operators, applied in place."""

from __future__ import annotations

import numpy as np

from runtime.model.graph import Array
from runtime.stepwise.numpy.node import Node

_BOUNDS = {"NONE": (None, None), "RELU": (0, None), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}

FUSED = {"fused_activation_function": "NONE"}

# A ufunc is fastest on long rows of arrays, not on scalars or a few channels; longer ones fill the cache.
_ROW_ELEMENTS = 16384


def activate(node: Node, out: Array) -> None:
    clamp(node, out, out, *_BOUNDS[node.options["fused_activation_function"]])


def clamp(node: Node, x: Array, out: Array, low: float | None, high: float | None) -> None:
    for function, bound in ((np.maximum, low), (np.minimum, high)):
        if bound is not None and out.size:
            shape = _long_rows(out.size, 1)
            bounds = np.full(shape[-1], bound, out.dtype)
            node.emit(function, x.reshape(shape), bounds, out=out.reshape(shape))
            x = out


def add_bias(node: Node, out: Array, position: int = 2) -> None:
    """Add the input at `position`, if there is one, along the last axis."""
    if node.has(position) and out.size:
        channels = out.shape[-1]
        rows = out.reshape(_long_rows(out.size, channels))
        bias = node.tiled(position, node[position].reshape(channels), (rows.shape[-1] // channels, channels))
        node.emit(np.add, rows, bias.reshape(-1), rows)


def logistic(x: Array, out: Array) -> None:
    np.negative(x, out)
    np.exp(out, out)
    np.add(out, 1, out)
    np.reciprocal(out, out)


def _long_rows(size: int, period: int) -> tuple[int, ...]:
    """Return a shape for `size` elements whose rows are long and hold a whole number of periods."""
    if size <= _ROW_ELEMENTS:
        return (size,)
    periods = size // period
    candidates = np.arange(1, max(1, _ROW_ELEMENTS // period) + 1)
    row = int(candidates[periods % candidates == 0][-1]) * period
    return (size,) if row < _ROW_ELEMENTS // 32 else (size // row, row)
