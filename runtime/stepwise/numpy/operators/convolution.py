"""Convolutions, pools and resizing of NHWC images.

`padding` is "SAME" or "VALID", and all sizes are in elements.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from runtime.model.graph import Array
from runtime.stepwise.numpy.node import Implementation, InputTensors, Node
from runtime.stepwise.numpy.operators.activations import FUSED, activate, add_bias

_WINDOW = {**FUSED, "padding": "SAME", "stride_h": 0, "stride_w": 0}
_CONV = {**_WINDOW, "dilation_h_factor": 1, "dilation_w_factor": 1}
_DEPTHWISE = {**_CONV, "depth_multiplier": 0}
_POOL = {**_WINDOW, "filter_height": 0, "filter_width": 0}
_CONVENTIONS = {"align_corners": False, "half_pixel_centers": False}


def window_span(window: int, dilation: int) -> int:
    """Return the distance that a window covers, from its first tap to its last."""
    return (window - 1) * dilation + 1


def output_size(padding: str, size: int, window: int, stride: int, dilation: int = 1) -> int:
    """Return how many positions the window takes."""
    starts = size if padding == "SAME" else size - window_span(window, dilation) + 1
    return max(0, -(-starts // stride))


def padding_amounts(padding: str, size: int, window: int, stride: int, dilation: int) -> tuple[int, int]:
    """Return the padding before and after the input. If the total is odd, the extra goes after."""
    positions = output_size(padding, size, window, stride, dilation)
    total = max(0, (positions - 1) * stride + window_span(window, dilation) - size)
    return total // 2, total - total // 2


@dataclass(frozen=True)
class _Axis:
    """How a window slides along the height or the width."""

    size: int
    taps: int
    stride: int
    dilation: int
    positions: int
    before: int
    after: int

    @property
    def padded_size(self) -> int:
        return self.before + self.size + self.after

    @property
    def interior(self) -> slice:
        return slice(self.before, self.before + self.size)


def _axes(node: Node, image: Array, taps_h: int, taps_w: int) -> tuple[_Axis, _Axis]:
    def axis(name: str, size: int, taps: int) -> _Axis:
        geometry = size, taps, node.options[f"stride_{name}"], node.options.get(f"dilation_{name}_factor", 1)
        padding = node.options["padding"]
        return _Axis(*geometry, output_size(padding, *geometry), *padding_amounts(padding, *geometry))

    _, height, width, _ = image.shape
    return axis("h", height, taps_h), axis("w", width, taps_w)


def _padded(node: Node, x: Array, rows: _Axis, columns: _Axis, value: float = 0) -> Array:
    shape = len(x), rows.padded_size, columns.padded_size, x.shape[3]
    if shape == x.shape:
        return x
    padded = node.filled(shape, value)
    node.copy(padded[:, rows.interior, columns.interior], x)
    return padded


def _slide(x: Array, axis: int, along: _Axis) -> Array:
    """Return a view that splits `axis` in two: the window's position and the tap within it."""
    step = x.strides[axis]
    shape = *x.shape[:axis], along.positions, along.taps, *x.shape[axis + 1 :]
    strides = *x.strides[:axis], step * along.stride, step * along.dilation, *x.strides[axis + 1 :]
    return as_strided(x, shape, strides)


def _windows(padded: Array, rows: _Axis, columns: _Axis) -> Array:
    """Return a view indexed by batch, row, column, row tap, column tap and channel."""
    return _slide(_slide(padded, 2, columns), 1, rows).swapaxes(2, 3)


def _gather_rows(node: Node, view: Array) -> Array:
    """Return the view's values in contiguous memory. Its last axis must already be contiguous."""
    if view.flags.c_contiguous:
        return view
    copy = node.scratch(view.shape)
    # Each contiguous run moves as one opaque element, which spares numpy a loop set-up for every run.
    outer = next(axis for axis in range(view.ndim + 1) if view[(0,) * axis].flags.c_contiguous)
    shape = *view.shape[:outer], -1
    run = np.dtype((np.void, view[(0,) * outer].nbytes))
    node.copy(copy.reshape(shape).view(run), view.reshape(shape).view(run))
    return copy


def _conv(node: Node) -> None:
    x, weights = node[0], node[1]
    filters, taps_h, taps_w, depth = weights.shape
    rows, columns = _axes(node, x, taps_h, taps_w)
    groups = x.shape[3] // depth
    if not groups or x.shape[3] % depth or filters % groups:
        raise ValueError(f"filters of shape {weights.shape} do not fit an input of shape {x.shape}")
    out = node.output((len(x), rows.positions, columns.positions, filters))
    windows = _windows(_padded(node, x, rows, columns), rows, columns)
    by_group = np.moveaxis(windows.reshape(*windows.shape[:5], groups, depth), 5, 0)
    patch = taps_h * taps_w * depth
    patches = _gather_rows(node, by_group).reshape(groups, -1, patch)
    matrices = node.packed(1, weights.reshape(groups, -1, patch).swapaxes(1, 2))
    results = out.reshape(-1, groups, filters // groups).swapaxes(0, 1)
    node.emit(np.matmul, patches, matrices, results)
    add_bias(node, out)
    activate(node, out)


def _depthwise_conv(node: Node) -> None:
    x, weights = node[0], node[1]
    _, taps_h, taps_w, channels = weights.shape
    rows, columns = _axes(node, x, taps_h, taps_w)
    if not x.shape[3] or channels % x.shape[3]:
        raise ValueError(f"filters of shape {weights.shape} do not fit an input of shape {x.shape}")
    if channels != x.shape[3]:
        repeated = node.scratch((*x.shape, channels // x.shape[3]))
        node.copy(repeated, x[..., None])
        x = repeated.reshape(*x.shape[:3], channels)
    out = node.output((len(x), rows.positions, columns.positions, channels))
    # Columns and channels merge into one long axis, along which the weights are repeated.
    line = columns.positions * channels
    shifted = _slide(_padded(node, x, rows, columns), 2, columns).swapaxes(2, 3)
    if columns.stride > 1:
        shifted = _gather_rows(node, shifted)
    lines = _slide(shifted.reshape(*shifted.shape[:3], line), 1, rows)
    tiled = node.tiled(1, weights[0, :, :, None], (taps_h, taps_w, columns.positions, channels))
    result = out.reshape(len(x), rows.positions, line)
    node.emit(np.einsum, "nhijl,ijl->nhl", lines, tiled.reshape(taps_h, taps_w, line), out=result)
    add_bias(node, out)
    activate(node, out)


def _transpose_conv(node: Node) -> None:
    weights, x = node[1], node[2]
    filters, taps_h, taps_w, depth = weights.shape
    out = node.output(node.integers(0))
    rows, columns = _axes(node, out, taps_h, taps_w)
    if x.shape != (len(out), rows.positions, columns.positions, depth) or out.shape[3] != filters:
        raise ValueError(f"an input of shape {x.shape} cannot give an output of shape {out.shape}")
    patches = node.scratch((*x.shape[:3], taps_h, taps_w, filters))
    matrix = node.packed(1, weights.transpose(3, 1, 2, 0)).reshape(depth, -1)
    node.emit(np.matmul, x.reshape(-1, depth), matrix, patches.reshape(-1, matrix.shape[1]))
    padded = node.scratch((len(x), rows.padded_size, columns.padded_size, filters))
    node.emit(padded.fill, 0)
    windows = _windows(padded, rows, columns)
    for i, j in np.ndindex(taps_h, taps_w):
        node.emit(np.add, windows[:, :, :, i, j], patches[:, :, :, i, j], windows[:, :, :, i, j])
    node.copy(out, padded[:, rows.interior, columns.interior])
    add_bias(node, out, 3)
    activate(node, out)


def _pool(node: Node, combine: np.ufunc, padding_value: float) -> tuple[Array, _Axis, _Axis]:
    x = node[0]
    rows, columns = _axes(node, x, node.options["filter_height"], node.options["filter_width"])
    out = node.output((len(x), rows.positions, columns.positions, x.shape[3]))
    # Rows first: that pass reads the most, and runs over whole lines of the image.
    padded = _padded(node, x, rows, columns, padding_value)
    lines = node.scratch((len(x), rows.positions, *padded.shape[2:]))
    node.emit(combine.reduce, _slide(padded, 1, rows), 2, None, lines)
    node.emit(combine.reduce, _slide(lines, 2, columns), 3, None, out)
    return out, rows, columns


def _max_pool(node: Node) -> None:
    activate(node, _pool(node, np.maximum, -np.inf)[0])


def _average_pool(node: Node) -> None:
    out, rows, columns = _pool(node, np.add, 0)
    counts = np.outer(_taps_inside(rows), _taps_inside(columns)).astype(np.float32)
    node.emit(np.divide, out, counts[..., None], out)
    activate(node, out)


def _taps_inside(axis: _Axis) -> Array:
    """Count, for each window position, the taps that fall on the image and not on its padding."""
    starts = np.arange(axis.positions) * axis.stride - axis.before
    return np.asarray(np.minimum(starts + axis.taps, axis.size) - np.maximum(starts, 0))


def _has_valid_window(options: Mapping[str, Any], inputs: InputTensors) -> bool:
    return all(v > 0 for name, v in options.items() if name.startswith(("stride_", "dilation_", "filter_")))


def _coordinates(node: Node, size: int, new_size: int) -> Array:
    """Return where each output pixel lies on the input's axis: in float32, to choose LiteRT's pixels."""
    if size < 1 or new_size < 1:
        raise ValueError(f"an axis of {size} cannot be resized to {new_size}")
    ends = 1 if node.options["align_corners"] and new_size > 1 else 0
    scale = np.float32(size - ends) / np.float32(new_size - ends)
    offset = np.float32(0.5 if node.options["half_pixel_centers"] else 0)
    return np.asarray((np.arange(new_size, dtype=np.float32) + offset) * scale)


def _interpolate(node: Node, x: Array, axis: int, out: Array) -> None:
    at = _coordinates(node, x.shape[axis], out.shape[axis])
    if node.options["half_pixel_centers"]:
        at -= 0.5
    weight = (at - np.floor(at)).reshape(-1, *[1] * (3 - axis))
    upper = node.scratch(out.shape)
    for indexes, share, target in ((np.floor(at), 1 - weight, out), (np.ceil(at), weight, upper)):
        node.emit(x.take, indexes.astype(np.intp), axis, target, "clip")
        node.emit(np.multiply, target, share, target)
    node.emit(np.add, out, upper, out)


def _pick_nearest(node: Node, x: Array, axis: int, out: Array) -> None:
    at = _coordinates(node, x.shape[axis], out.shape[axis]).astype(np.float64)
    indexes = np.floor(at + 0.5 if node.options["align_corners"] else at)
    node.emit(x.take, indexes.astype(np.intp), axis, out, "clip")


def _resize(node: Node) -> None:
    resample = _interpolate if node.operator.type == "RESIZE_BILINEAR" else _pick_nearest
    batch, height, _, channels = node[0].shape
    new_height, new_width = node.integers(1)
    widened = node.scratch((batch, height, new_width, channels))
    resample(node, node[0], 2, widened)
    resample(node, widened, 1, node.output((batch, new_height, new_width, channels)))


def _has_one_convention(options: Mapping[str, Any], inputs: InputTensors) -> bool:
    return not (options["align_corners"] and options["half_pixel_centers"])


_RESIZE = Implementation(_resize, (2,), _CONVENTIONS, shape_inputs=(1,), accepts=_has_one_convention)


IMPLEMENTATIONS = {
    "CONV_2D": Implementation(_conv, (2, 3), _CONV, optional_inputs=(2,), accepts=_has_valid_window),
    "DEPTHWISE_CONV_2D": Implementation(
        _depthwise_conv, (2, 3), _DEPTHWISE, optional_inputs=(2,), accepts=_has_valid_window
    ),
    "TRANSPOSE_CONV": Implementation(
        _transpose_conv, (3, 4), _WINDOW, shape_inputs=(0,), optional_inputs=(3,), accepts=_has_valid_window
    ),
    "MAX_POOL_2D": Implementation(_max_pool, (1,), _POOL, accepts=_has_valid_window),
    "AVERAGE_POOL_2D": Implementation(_average_pool, (1,), _POOL, accepts=_has_valid_window),
    "RESIZE_BILINEAR": _RESIZE,
    "RESIZE_NEAREST_NEIGHBOR": _RESIZE,
}
