"""Slices and gathers."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from runtime.model.graph import Array
from runtime.stepwise.numpy.node import ALL_TYPES, Implementation, Node
from runtime.stepwise.numpy.operators.layout import give, sliced

_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def _slice(node: Node) -> None:
    x = node[0]
    index = []
    for start, count, size in zip(node.integers(1), node.integers(2), x.shape, strict=True):
        stop = size if count == -1 else start + count
        if not 0 <= start <= stop <= size:
            raise ValueError(f"a slice of {count} from {start} does not fit an axis of {size}")
        index.append(slice(start, stop))
    give(node, sliced(x, index))


def _strided_slice(node: Node) -> None:
    index: list[Any] = []
    entries = zip(node.integers(1), node.integers(2), node.integers(3), strict=True)
    for bit, (start, stop, stride) in enumerate(entries):
        from_edge, to_edge, is_ellipsis, is_new, is_shrunk = (node.options[m] >> bit & 1 for m in _MASKS)
        if is_ellipsis:
            index.append(...)
        elif is_new:
            index.append(None)
        elif is_shrunk:
            index.append(0 if from_edge else start)
        else:
            index.append(slice(None if from_edge else start, None if to_edge else stop, stride))
    if ... not in index:
        index.append(...)  # so that even one element comes as a view
    give(node, node[0][tuple(index)])


def _refuse_negative(indexes: Array) -> None:
    """Raise IndexError for a negative index, which numpy would count from the end."""
    if indexes.size and indexes.min() < 0:
        raise IndexError(f"index {indexes.min()} is out of bounds")


def _gather(node: Node) -> None:
    x, indexes = node.inputs
    axis = normalize_axis_index(node.options["axis"], x.ndim)
    out = node.output(x.shape[:axis] + indexes.shape + x.shape[axis + 1 :])
    node.emit(_refuse_negative, indexes)
    node.emit(x.take, indexes, axis, out)


def _gather_nd(node: Node) -> None:
    x, indexes = node.inputs
    out = node.output(indexes.shape[:-1] + x.shape[indexes.shape[-1] :])
    coordinates = tuple(indexes[..., axis] for axis in range(indexes.shape[-1]))
    node.emit(_refuse_negative, indexes)
    node.emit(lambda: np.copyto(out, x[coordinates]))


IMPLEMENTATIONS = {
    "SLICE": Implementation(_slice, (3,), types=ALL_TYPES, shape_inputs=(1, 2)),
    "STRIDED_SLICE": Implementation(_strided_slice, (4,), dict.fromkeys(_MASKS, 0), ALL_TYPES, (1, 2, 3)),
    "GATHER": Implementation(_gather, (2,), {"axis": 0}, ALL_TYPES),
    "GATHER_ND": Implementation(_gather_nd, (2,), types=ALL_TYPES),
}
