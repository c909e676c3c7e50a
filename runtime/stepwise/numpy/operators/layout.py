"""Operators that move values and compute none: they reshape, join, cut, pad, slice and gather."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from runtime.model.graph import Array
from runtime.stepwise.numpy.node import ALL_TYPES, NUMBERS, Implementation, InputTensors, Node
from runtime.stepwise.numpy.operators.elementwise import FUSED

_REFLECT, _SYMMETRIC = 0, 1
_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")


def _give(node: Node, *views: Array) -> None:
    """Make each output a copy of one of these views."""
    for position, view in enumerate(views):
        node.copy(node.output(view.shape, position), view)


def _shaped(view: Callable[[Array, list[int]], Array]) -> Implementation:
    """Implement an operator as a view of its first input, given the integers in its second."""
    return Implementation(
        lambda node: _give(node, view(node[0], node.integers(1))), (2,), {}, ALL_TYPES, (1,)
    )


def _sliced(x: Array, slices: list[slice]) -> Array:
    """Return `x[slices]` as a view, even if `x` is a scalar."""
    return x[tuple(slices)] if slices else x


def _reshape(node: Node) -> None:
    if node.has(1) and node[1].ndim == 1:
        shape = node.integers(1)
    else:
        listed = node.options["new_shape"]
        shape = [] if listed is None else [int(size) for size in listed]
        shape = [] if shape == [0] else shape  # how old converters wrote a scalar's shape
    _give(node, node[0].reshape(shape))


def _squeeze(node: Node) -> None:
    listed = node.options["squeeze_dims"]
    axes = () if listed is None else tuple({normalize_axis_index(int(i), node[0].ndim) for i in listed})
    _give(node, node[0].squeeze(axes or None))


def _tile(node: Node) -> None:
    pairs = list(zip(node.integers(1), node[0].shape, strict=True))
    out = node.output([times * size for times, size in pairs])
    source = node[0].reshape([n for _, size in pairs for n in (1, size)])
    node.copy(out.reshape([n for pair in pairs for n in pair]), source)


def _shape(node: Node) -> None:
    _give(node, np.array(node[0].shape, np.int64))


def _fill(node: Node) -> None:
    node.copy(node.output(node.integers(0)), node[1])


def _zeros_like(node: Node) -> None:
    node.emit(node.output(node[0].shape).fill, 0)


def _join(node: Node, parts: list[Array], axis: int) -> None:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    node.emit(np.concatenate, parts, axis, node.output(shape))


def _concatenation(node: Node) -> None:
    _join(node, [np.atleast_1d(part) for part in node.inputs], node.options["axis"])


def _pack(node: Node) -> None:
    axis = node.options["axis"]
    _join(node, [np.expand_dims(part, axis) for part in node.inputs], axis)


def _cut(node: Node, x: Array, axis: int, sizes: list[int]) -> list[Array]:
    if len(sizes) != len(node.operator.outputs) or sum(sizes) != x.shape[axis] or min(sizes) < 0:
        raise ValueError(f"axis {axis} of shape {x.shape} does not split into {len(node.operator.outputs)}")
    return np.split(x, np.cumsum(sizes)[:-1], axis)


def _unpack(node: Node) -> None:
    axis = node.options["axis"]
    _give(node, *(part.squeeze(axis) for part in _cut(node, node[0], axis, [1] * node[0].shape[axis])))


def _split(node: Node) -> None:
    x, axis, count = node[1], node.integers(0)[0], len(node.operator.outputs)
    _give(node, *_cut(node, x, axis, [x.shape[axis] // count] * count))


def _split_v(node: Node) -> None:
    x, sizes, axis = node[0], node.integers(1), node.integers(2)[0]
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.shape[axis] - sum(sizes) - 1
    _give(node, *_cut(node, x, axis, sizes))


def _padded_output(node: Node) -> tuple[Array, list[slice]]:
    """Return the padded output, and the slices of it that the input fills."""
    amounts = node.integers(1)
    if min(amounts, default=0) < 0:
        raise ValueError(f"the padding {amounts} is negative")
    axes = list(zip(amounts[::2], node[0].shape, amounts[1::2], strict=True))
    return node.output([sum(axis) for axis in axes]), [slice(start, start + size) for start, size, _ in axes]


def _pad(node: Node) -> None:
    out, interior = _padded_output(node)
    node.copy(out, node[2].reshape(()) if node.has(2) else np.zeros((), out.dtype))
    node.copy(_sliced(out, interior), node[0])


def _mirror_pad(node: Node) -> None:
    out, interior = _padded_output(node)
    node.copy(_sliced(out, interior), node[0])
    skipped = 1 if node.options["mode"] == _REFLECT else 0
    for axis, inside in enumerate(interior):
        lines = out[(*[slice(None)] * (axis + 1), *interior[axis + 1 :])].swapaxes(0, axis)
        before, middle, after = lines[: inside.start], lines[inside], lines[inside.stop :]
        for border, source in ((before[::-1], middle), (after, middle[::-1])):
            if len(border) > max(0, len(source) - skipped):
                raise ValueError(f"axis {axis} of shape {node[0].shape} is too short to mirror so far")
            if len(border):
                node.copy(border, source[skipped : skipped + len(border)])


def _has_known_mode(options: Mapping[str, Any], inputs: InputTensors) -> bool:
    return options["mode"] in (_REFLECT, _SYMMETRIC)


def _slice(node: Node) -> None:
    x = node[0]
    index = []
    for start, count, size in zip(node.integers(1), node.integers(2), x.shape, strict=True):
        stop = size if count == -1 else start + count
        if not 0 <= start <= stop <= size:
            raise ValueError(f"a slice of {count} from {start} does not fit an axis of {size}")
        index.append(slice(start, stop))
    _give(node, _sliced(x, index))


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
    _give(node, node[0][tuple(index)])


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
    "RESHAPE": Implementation(_reshape, (1, 2), {"new_shape": None}, ALL_TYPES, (1,)),
    "SQUEEZE": Implementation(_squeeze, (1,), {"squeeze_dims": None}, ALL_TYPES),
    "EXPAND_DIMS": _shaped(lambda x, axes: np.expand_dims(x, axes[0])),
    "TRANSPOSE": _shaped(np.transpose),
    "BROADCAST_TO": _shaped(np.broadcast_to),
    "TILE": Implementation(_tile, (2,), types=ALL_TYPES, shape_inputs=(1,)),
    "SHAPE": Implementation(_shape, (1,), {"out_type": 0}, ALL_TYPES),
    "FILL": Implementation(_fill, (2,), types=ALL_TYPES, shape_inputs=(0,)),
    "ZEROS_LIKE": Implementation(_zeros_like, (1,), types=NUMBERS),
    "CONCATENATION": Implementation(
        _concatenation, None, {**FUSED, "axis": 0}, ALL_TYPES, activations=("NONE",)
    ),
    "PACK": Implementation(_pack, None, {"axis": 0, "values_count": 0}, ALL_TYPES),
    "UNPACK": Implementation(_unpack, (1,), {"axis": 0, "num": 0}, ALL_TYPES),
    "SPLIT": Implementation(_split, (2,), {"num_splits": 0}, ALL_TYPES, shape_inputs=(0,)),
    "SPLIT_V": Implementation(_split_v, (3,), {"num_splits": 0}, ALL_TYPES, shape_inputs=(1, 2)),
    "PAD": Implementation(_pad, (2,), types=ALL_TYPES, shape_inputs=(1,)),
    "PADV2": Implementation(_pad, (2, 3), types=ALL_TYPES, shape_inputs=(1,)),
    "MIRROR_PAD": Implementation(
        _mirror_pad, (2,), {"mode": _REFLECT}, NUMBERS, (1,), accepts=_has_known_mode
    ),
    "SLICE": Implementation(_slice, (3,), types=ALL_TYPES, shape_inputs=(1, 2)),
    "STRIDED_SLICE": Implementation(_strided_slice, (4,), dict.fromkeys(_MASKS, 0), ALL_TYPES, (1, 2, 3)),
    "GATHER": Implementation(_gather, (2,), {"axis": 0}, ALL_TYPES),
    "GATHER_ND": Implementation(_gather_nd, (2,), types=ALL_TYPES),
}
