"""The backward kernel of each operator that has one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from runtime.model.graph import Array, Operator, Subgraph
from runtime.stepwise.numpy.operators.convolution import padding_amounts, window_span

Gradients = Sequence[Array | None]

_CHUNK_BYTES = 2**19  # of unfolded windows, so that they are still in cache when they are multiplied

Options = Mapping[str, Any]
Backward = Callable[[Options, Sequence[Any], Array, Array, bool], Gradients]
"""Takes (options, inputs, y, dy, whether the first input needs a gradient); returns input gradients."""
WITH_WEIGHTS = frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"})
_SLOPES: Mapping[str, Callable[[Array], Array]] = {
    "RELU": lambda y: y > 0,
    "RELU6": lambda y: (y > 0) & (y < 6),
    "RELU_N1_TO_1": lambda y: np.abs(y) < 1,
    "TANH": lambda y: 1 - y * y,
    "LOGISTIC": lambda y: y * (1 - y),
    "NEG": lambda y: np.full_like(y, -1),
}


def backward(operator: Operator, inputs: Sequence[Any], y: Array, dy: Array, wants_dx: bool) -> Gradients:
    """Return the gradients of the operator's inputs, in order. Trailing inputs may be left out."""
    if (activation := operator.options.get("fused_activation_function", "NONE")) != "NONE":
        dy = dy * _SLOPES[activation](y)
    if operator.type in _SLOPES:
        return [dy * _SLOPES[operator.type](y)]
    return _KERNELS[operator.type](operator.options, inputs, y, dy, wants_dx)


def has_gradient(subgraph: Subgraph, operator: Operator) -> bool:
    if operator.type == "CONV_2D":
        x, weights = (subgraph.tensors[i] for i in operator.inputs[:2])
        if x.shape[-1] != weights.shape[-1]:  # grouped
            return False
    activation = operator.options.get("fused_activation_function", "NONE")
    has_kernel = operator.type in _KERNELS or operator.type in _SLOPES
    return has_kernel and (activation == "NONE" or activation in _SLOPES)


class _Window:
    def __init__(self, options: Options, x: Array, size: Sequence[int]) -> None:
        self.size = tuple(size)
        self.strides = tuple(options.get(f"stride_{axis}") or 1 for axis in "hw")
        self.dilations = tuple(options.get(f"dilation_{axis}_factor") or 1 for axis in "hw")
        self.spans = tuple(map(window_span, size, self.dilations))
        axes = zip(x.shape[1:3], size, self.strides, self.dilations, strict=True)
        self.pads = [padding_amounts(options.get("padding", "SAME"), *axis) for axis in axes]
        (top, _), (left, _) = self.pads
        self.inside = slice(None), slice(top, top + x.shape[1]), slice(left, left + x.shape[2])

    def padded(self, x: Array, value: float = 0.0) -> Array:
        return _padded(x, self.pads, value)

    def taps(self, y: Array) -> Iterator[tuple[int, int, tuple[slice, ...]]]:
        """Yield each tap's row and column, and the slices of the padded input that it reads for `y`."""
        for row, column in np.ndindex(self.size):
            axes = zip((row, column), self.dilations, y.shape[1:3], self.strides, strict=True)
            slices = [slice(i * d, i * d + (n - 1) * s + 1, s) for i, d, n, s in axes]
            yield row, column, (slice(None), *slices)

    def unfolded(self, padded: Array, y: Array, strides: Sequence[int]) -> Iterator[tuple[slice, Array]]:
        """Yield a slice of the batch at a time, with a row of window values for each position of `y`."""
        views = sliding_window_view(padded, self.spans, axis=(1, 2))
        views = views[:, :: strides[0], :: strides[1], :, :: self.dilations[0], :: self.dilations[1]]
        views = views[:, : y.shape[1], : y.shape[2]].transpose(0, 1, 2, 4, 5, 3)
        images = max(1, _CHUNK_BYTES // views[0].nbytes)
        scratch = np.empty(views[:images].shape, padded.dtype)
        for first in range(0, len(views), images):
            chunk = views[first : first + images]
            scratch[: len(chunk)] = chunk
            yield slice(first, first + images), scratch[: len(chunk)].reshape(-1, chunk[0, 0, 0].size)


def _padded(x: Array, pads: Sequence[tuple[int, int]], value: float = 0.0) -> Array:
    return np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=value) if any(map(any, pads)) else x


def _column_sums(dy: Array) -> Array:
    rows = dy.reshape(-1, dy.shape[-1])
    sums: Array = np.ones(len(rows), dy.dtype) @ rows
    return sums


def _conv_2d(options: Options, inputs: Sequence[Any], y: Array, dy: Array, wants_dx: bool) -> Gradients:
    x, weights = inputs[:2]
    filters, height, width, depth = weights.shape
    window = _Window(options, x, (height, width))
    if wants_dx and window.strides == (1, 1):
        # One unfolding of dy serves both gradients, and nothing has to be scattered.
        pads = [(span - 1 - a, span - 1 - b) for span, (a, b) in zip(window.spans, window.pads, strict=True)]
        flipped = np.ascontiguousarray(weights[:, ::-1, ::-1].transpose(1, 2, 0, 3)).reshape(-1, depth)
        dx, d_flipped = np.empty(x.shape, x.dtype), np.zeros_like(flipped)
        for images, rows in window.unfolded(_padded(dy, pads), x, (1, 1)):
            np.matmul(rows, flipped, out=dx[images].reshape(-1, depth))
            d_flipped += rows.T @ x[images].reshape(-1, depth)
        d_flipped = d_flipped.reshape(height, width, filters, depth).transpose(2, 0, 1, 3)
        return dx, d_flipped[:, ::-1, ::-1], _column_sums(dy)
    padded, dw = window.padded(x), np.zeros((filters, height * width * depth), x.dtype)
    for images, rows in window.unfolded(padded, y, window.strides):
        dw += dy[images].reshape(-1, filters).T @ rows
    d_padded = np.zeros(padded.shape, x.dtype) if wants_dx else None
    if d_padded is not None:
        for row, column, tap in window.taps(y):
            d_padded[tap] += (dy.reshape(-1, filters) @ weights[:, row, column]).reshape(*y.shape[:3], depth)
    return None if d_padded is None else d_padded[window.inside], dw.reshape(weights.shape), _column_sums(dy)


def _depthwise_conv_2d(
    options: Options, inputs: Sequence[Any], y: Array, dy: Array, wants_dx: bool
) -> Gradients:
    x, weights = inputs[:2]
    window, split = _Window(options, x, weights.shape[1:3]), dy.reshape(*dy.shape[:3], x.shape[3], -1)
    padded = window.padded(x)
    d_padded, dw = np.zeros_like(padded), np.empty_like(weights)
    for row, column, tap in window.taps(y):
        dw[0, row, column] = np.einsum("nhwc,nhwcm->cm", padded[tap], split).ravel()
        if wants_dx:
            tap_weights = weights[0, row, column].reshape(split.shape[3:])
            d_padded[tap] += np.einsum("nhwcm,cm->nhwc", split, tap_weights)
    return d_padded[window.inside], dw, _column_sums(dy)


def _average_pool_2d(
    options: Options, inputs: Sequence[Any], y: Array, dy: Array, wants_dx: bool
) -> Gradients:
    (x,) = inputs
    window = _Window(options, x, (options["filter_height"], options["filter_width"]))
    is_inside = window.padded(np.ones_like(x[:1, ..., :1]))
    share = dy / sum(is_inside[tap] for *_, tap in window.taps(y))
    d_padded = np.zeros((len(x), *is_inside.shape[1:3], x.shape[3]), x.dtype)
    for *_, tap in window.taps(y):
        d_padded[tap] += share
    return [d_padded[window.inside]]


def _max_pool_2d(options: Options, inputs: Sequence[Any], y: Array, dy: Array, wants_dx: bool) -> Gradients:
    """Send each window's gradient to its maximum, or to the first one if several are equal."""
    (x,) = inputs
    window = _Window(options, x, (options["filter_height"], options["filter_width"]))
    padded = window.padded(x, -np.inf)
    d_padded, unclaimed = np.zeros_like(padded), dy.copy()
    for *_, tap in window.taps(y):
        claimed = unclaimed * (padded[tap] == y)
        d_padded[tap] += claimed
        unclaimed -= claimed
    return [d_padded[window.inside]]


def _fully_connected(
    options: Options, inputs: Sequence[Any], y: Array, dy: Array, wants_dx: bool
) -> Gradients:
    x, weights = inputs[:2]
    rows = dy.reshape(-1, len(weights))
    dx = (rows @ weights).reshape(x.shape) if wants_dx else None
    return dx, rows.T @ x.reshape(len(rows), -1), _column_sums(rows)


def _arithmetic(partials: Callable[[Array, Array, Array, Array], tuple[Array, Array]]) -> Backward:
    def kernel(options: Options, inputs: Sequence[Any], y: Array, dy: Array, wants_dx: bool) -> Gradients:
        return list(map(_summed_to, partials(inputs[0], inputs[1], y, dy), inputs))

    return kernel


def _summed_to(gradient: Array, x: Array) -> Array:
    """Sum the gradient over the axes along which `x` was broadcast."""
    shape = (1,) * (gradient.ndim - x.ndim) + x.shape
    axes = tuple(axis for axis, size in enumerate(shape) if size != gradient.shape[axis])
    return (gradient.sum(axes) if axes else gradient).reshape(x.shape)


def _mean(options: Options, inputs: Sequence[Any], y: Array, dy: Array, wants_dx: bool) -> Gradients:
    x, axes = inputs
    kept = [1 if axis in axes % x.ndim else size for axis, size in enumerate(x.shape)]
    return [np.broadcast_to(dy.reshape(kept) * (y.size / x.size), x.shape)]


def _pad(options: Options, inputs: Sequence[Any], y: Array, dy: Array, wants_dx: bool) -> Gradients:
    x, pads = inputs[:2]
    return [dy[tuple(slice(before, before + size) for (before, _), size in zip(pads, x.shape, strict=True))]]


def _reshape(options: Options, inputs: Sequence[Any], y: Array, dy: Array, wants_dx: bool) -> Gradients:
    return [dy.reshape(inputs[0].shape)]


def _concatenation(options: Options, inputs: Sequence[Any], y: Array, dy: Array, wants_dx: bool) -> Gradients:
    axis = options.get("axis", 0)
    return np.split(dy, np.cumsum([x.shape[axis] for x in inputs[:-1]]), axis)


def _softmax(options: Options, inputs: Sequence[Any], y: Array, dy: Array, wants_dx: bool) -> Gradients:
    return [options.get("beta", 1.0) * y * (dy - (dy * y).sum(-1, keepdims=True))]


def _leaky_relu(options: Options, inputs: Sequence[Any], y: Array, dy: Array, wants_dx: bool) -> Gradients:
    return [np.where(inputs[0] > 0, dy, dy * options.get("alpha", 0.0))]


def _hard_swish(options: Options, inputs: Sequence[Any], y: Array, dy: Array, wants_dx: bool) -> Gradients:
    (x,) = inputs
    return [dy * np.where(np.abs(x) < 3, x / 3 + 0.5, x > 0)]


_KERNELS: Mapping[str, Backward] = {
    "CONV_2D": _conv_2d,
    "DEPTHWISE_CONV_2D": _depthwise_conv_2d,
    "AVERAGE_POOL_2D": _average_pool_2d,
    "MAX_POOL_2D": _max_pool_2d,
    "FULLY_CONNECTED": _fully_connected,
    "ADD": _arithmetic(lambda a, b, y, dy: (dy, dy)),
    "SUB": _arithmetic(lambda a, b, y, dy: (dy, -dy)),
    "MUL": _arithmetic(lambda a, b, y, dy: (dy * b, dy * a)),
    "DIV": _arithmetic(lambda a, b, y, dy: (dy / b, -dy * a / (b * b))),
    "MEAN": _mean,
    "CONCATENATION": _concatenation,
    "SOFTMAX": _softmax,
    "LEAKY_RELU": _leaky_relu,
    "HARD_SWISH": _hard_swish,
    **dict.fromkeys(("PAD", "PADV2"), _pad),
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), _reshape),
}
