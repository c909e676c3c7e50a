"""Convolutions, pools and resizing of NHWC images. All sizes are in elements."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from runtime.model.graph import Array
from runtime.stepwise.numpy.node import Implementation, InputTensors, Node
from runtime.stepwise.numpy.operators.elementwise import FUSED, activate, add_bias

_WINDOW = {**FUSED, "padding": "SAME", "stride_h": 0, "stride_w": 0}
_CONV = {**_WINDOW, "dilation_h_factor": 1, "dilation_w_factor": 1}
_DEPTHWISE = {**_CONV, "depth_multiplier": 0}
_POOL = {**_WINDOW, "filter_height": 0, "filter_width": 0}
_CONVENTIONS = {"align_corners": False, "half_pixel_centers": False}


class Axis:
    """How a window slides along the height or the width. `padding` is "SAME" or "VALID"."""

    def __init__(self, padding: str, size: int, taps: int, stride: int, dilation: int = 1) -> None:
        self.size, self.taps, self.stride, self.dilation = size, taps, stride, dilation
        self.span = (taps - 1) * dilation + 1
        """The distance that the window covers, from its first tap to its last."""
        starts = size if padding == "SAME" else size - self.span + 1
        self.positions = max(0, -(-starts // stride))
        self.padded_size = max(size, (self.positions - 1) * stride + self.span)
        self.before = (self.padded_size - size) // 2
        """The padding before the input. If the total is odd, the extra goes after."""
        self.after = self.padded_size - size - self.before

    def slide(self, x: Array, axis: int) -> Array:
        """Return a view that splits `axis` in two: the window's position and the tap within it."""
        step = x.strides[axis]
        shape = *x.shape[:axis], self.positions, self.taps, *x.shape[axis + 1 :]
        strides = *x.strides[:axis], step * self.stride, step * self.dilation, *x.strides[axis + 1 :]
        return as_strided(x, shape, strides)

    def taps_inside(self) -> Array:
        """Count, for each position, the taps that fall on the image and not on its padding."""
        starts = np.arange(self.positions) * self.stride - self.before
        return np.asarray(np.minimum(starts + self.taps, self.size) - np.maximum(starts, 0))


class Window:
    """How a filter or a pool slides over an image, in a forward pass and in a backward one."""

    def __init__(self, options: Mapping[str, Any], image: Array, weights: Array | None = None) -> None:
        """Without `weights`, the options give the window's size."""
        options = {**_CONV, **options}
        self.taps: Sequence[int] = (
            (options["filter_height"], options["filter_width"]) if weights is None else weights.shape[1:3]
        )
        batch, height, width, channels = image.shape
        self.rows, self.columns = rows, columns = [
            Axis(
                options["padding"], size, taps, options[f"stride_{name}"], options[f"dilation_{name}_factor"]
            )
            for name, size, taps in zip("hw", (height, width), self.taps, strict=True)
        ]
        self.positions = batch, rows.positions, columns.positions
        """The output's shape, less its channels."""
        self.padded_shape = batch, rows.padded_size, columns.padded_size, channels

    def interior(self, padded: Array) -> Array:
        """Return the part of a padded image that is no padding."""
        top, left = self.rows.before, self.columns.before
        return padded[:, top : top + self.rows.size, left : left + self.columns.size]

    def over(self, padded: Array) -> Array:
        """Return a view indexed by batch, row, column, row tap, column tap and channel."""
        return self.rows.slide(self.columns.slide(padded, 2), 1).swapaxes(2, 3)

    def at_each_tap(self, padded: Array) -> list[Array]:
        """Return, for one tap after another, a view of the pixels that it meets."""
        windows = self.over(padded)
        return [windows[:, :, :, row, column] for row, column in np.ndindex(*self.taps)]

    def taps_inside(self) -> Array:
        """Count the taps that fall on the image, in an array that broadcasts against the output."""
        return np.outer(self.rows.taps_inside(), self.columns.taps_inside()).astype(np.float32)[..., None]


def _padded(node: Node, x: Array, window: Window, value: float = 0) -> Array:
    shape = *window.padded_shape[:3], x.shape[3]
    if shape == x.shape:
        return x
    padded = node.filled(shape, value)
    node.copy(window.interior(padded), x)
    return padded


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
    window = Window(node.options, x, weights)
    groups = x.shape[3] // depth
    if not groups or x.shape[3] % depth or filters % groups:
        raise ValueError(f"filters of shape {weights.shape} do not fit an input of shape {x.shape}")
    out = node.output((*window.positions, filters))
    windows = window.over(_padded(node, x, window))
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
    window = Window(node.options, x, weights)
    rows, columns = window.rows, window.columns
    if not x.shape[3] or channels % x.shape[3]:
        raise ValueError(f"filters of shape {weights.shape} do not fit an input of shape {x.shape}")
    if channels != x.shape[3]:
        repeated = node.scratch((*x.shape, channels // x.shape[3]))
        node.copy(repeated, x[..., None])
        x = repeated.reshape(*x.shape[:3], channels)
    out = node.output((*window.positions, channels))
    # Columns and channels merge into one long axis, along which the weights are repeated.
    line = columns.positions * channels
    shifted = columns.slide(_padded(node, x, window), 2).swapaxes(2, 3)
    if columns.stride > 1:
        shifted = _gather_rows(node, shifted)
    lines = rows.slide(shifted.reshape(*shifted.shape[:3], line), 1)
    tiled = node.tiled(1, weights[0, :, :, None], (taps_h, taps_w, columns.positions, channels))
    result = out.reshape(len(x), rows.positions, line)
    node.emit(np.einsum, "nhijl,ijl->nhl", lines, tiled.reshape(taps_h, taps_w, line), out=result)
    add_bias(node, out)
    activate(node, out)


def _transpose_conv(node: Node) -> None:
    weights, x = node[1], node[2]
    filters, taps_h, taps_w, depth = weights.shape
    out = node.output(node.integers(0))
    window = Window(node.options, out, weights)
    if x.shape != (*window.positions, depth) or out.shape[3] != filters:
        raise ValueError(f"an input of shape {x.shape} cannot give an output of shape {out.shape}")
    patches = node.scratch((*x.shape[:3], taps_h * taps_w, filters))
    matrix = node.packed(1, weights.transpose(3, 1, 2, 0)).reshape(depth, -1)
    node.emit(np.matmul, x.reshape(-1, depth), matrix, patches.reshape(-1, matrix.shape[1]))
    padded = node.scratch(window.padded_shape)
    node.emit(padded.fill, 0)
    for tap, pixels in enumerate(window.at_each_tap(padded)):
        node.emit(np.add, pixels, patches[:, :, :, tap], pixels)
    node.copy(out, window.interior(padded))
    add_bias(node, out, 3)
    activate(node, out)


def _pool(node: Node) -> None:
    x, is_average = node[0], node.operator.type == "AVERAGE_POOL_2D"
    combine, padding_value = (np.add, 0) if is_average else (np.maximum, -np.inf)
    window = Window(node.options, x)
    out = node.output((*window.positions, x.shape[3]))
    # Rows first: that pass reads the most, and runs over whole lines of the image.
    padded = _padded(node, x, window, padding_value)
    lines = node.scratch((len(x), window.rows.positions, *padded.shape[2:]))
    node.emit(combine.reduce, window.rows.slide(padded, 1), 2, None, lines)
    node.emit(combine.reduce, window.columns.slide(lines, 2), 3, None, out)
    if is_average:
        node.emit(np.divide, out, window.taps_inside(), out)
    activate(node, out)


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
    "CONV_2D": Implementation(_conv, (2, 3), _CONV),
    "DEPTHWISE_CONV_2D": Implementation(_depthwise_conv, (2, 3), _DEPTHWISE),
    "TRANSPOSE_CONV": Implementation(_transpose_conv, (3, 4), _WINDOW, shape_inputs=(0,)),
    "MAX_POOL_2D": Implementation(_pool, (1,), _POOL),
    "AVERAGE_POOL_2D": Implementation(_pool, (1,), _POOL),
    "RESIZE_BILINEAR": _RESIZE,
    "RESIZE_NEAREST_NEIGHBOR": _RESIZE,
}
