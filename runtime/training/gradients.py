"""The backward kernel of each operator that has one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from runtime.model.graph import Array, Operator, Subgraph
from runtime.stepwise.numpy.operators.convolution import Window

Gradients = Sequence[Array | None]

_CHUNK_BYTES = 2**19  # of unfolded windows, so that they are still in cache when they are multiplied

WITH_WEIGHTS = frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"})
_SLOPES: Mapping[str, Callable[[Array], Array]] = {
    "RELU": lambda y: y > 0,
    "RELU6": lambda y: (y > 0) & (y < 6),
    "RELU_N1_TO_1": lambda y: np.abs(y) < 1,
    "TANH": lambda y: 1 - y * y,
    "LOGISTIC": lambda y: y * (1 - y),
    "NEG": lambda y: np.full_like(y, -1),
}


class _Call(NamedTuple):
    """An operator's forward call. A backward kernel takes it with the gradient of its output."""

    options: Mapping[str, Any]
    inputs: Sequence[Any]
    y: Array
    wants_dx: bool
    """Whether the first input needs a gradient."""


def backward(operator: Operator, inputs: Sequence[Any], y: Array, dy: Array, wants_dx: bool) -> Gradients:
    """Return the gradients of the operator's inputs, in order. Trailing inputs may be left out."""
    if (activation := operator.options.get("fused_activation_function", "NONE")) != "NONE":
        dy = dy * _SLOPES[activation](y)
    if operator.type in _SLOPES:
        return [dy * _SLOPES[operator.type](y)]
    return _KERNELS[operator.type](_Call(operator.options, inputs, y, wants_dx), dy)


def has_gradient(subgraph: Subgraph, operator: Operator) -> bool:
    if operator.type == "CONV_2D":
        x, weights = (subgraph.tensors[i] for i in operator.inputs[:2])
        if x.shape[-1] != weights.shape[-1]:  # grouped
            return False
    activation = operator.options.get("fused_activation_function", "NONE")
    has_kernel = operator.type in _KERNELS or operator.type in _SLOPES
    return has_kernel and (activation == "NONE" or activation in _SLOPES)


def _padded(x: Array, window: Window, value: float = 0.0) -> Array:
    if x.shape == window.padded_shape:
        return x
    padded = np.full(window.padded_shape, value, x.dtype)
    window.interior(padded)[...] = x
    return padded


def _unfolded(windows: Array) -> Iterator[tuple[slice, Array]]:
    """Yield a slice of the batch at a time, with a row of values for each position of the window."""
    images = max(1, _CHUNK_BYTES // windows[0].nbytes)
    scratch = np.empty(windows[:images].shape, windows.dtype)
    for first in range(0, len(windows), images):
        chunk = windows[first : first + images]
        scratch[: len(chunk)] = chunk
        yield slice(first, first + images), scratch[: len(chunk)].reshape(-1, chunk[0, 0, 0].size)


def _column_sums(dy: Array) -> Array:
    rows = dy.reshape(-1, dy.shape[-1])
    sums: Array = np.ones(len(rows), dy.dtype) @ rows
    return sums


def _conv_2d(call: _Call, dy: Array) -> Gradients:
    x, weights = call.inputs[:2]
    filters, height, width, depth = weights.shape
    window = Window(call.options, x, weights)
    axes = window.rows, window.columns
    if call.wants_dx and all(axis.stride == 1 for axis in axes):
        # One unfolding of dy serves both gradients, and nothing has to be scattered.
        pads = [(axis.span - 1 - axis.before, axis.span - 1 - axis.after) for axis in axes]
        wide = np.pad(dy, [(0, 0), *pads, (0, 0)]) if height * width > 1 else dy
        flipped = np.ascontiguousarray(weights[:, ::-1, ::-1].transpose(1, 2, 0, 3)).reshape(-1, depth)
        dx, d_flipped = np.empty(x.shape, x.dtype), np.zeros_like(flipped)
        for images, rows in _unfolded(Window({**call.options, "padding": "VALID"}, wide, weights).over(wide)):
            np.matmul(rows, flipped, out=dx[images].reshape(-1, depth))
            d_flipped += rows.T @ x[images].reshape(-1, depth)
        d_flipped = d_flipped.reshape(height, width, filters, depth).transpose(2, 0, 1, 3)
        return dx, d_flipped[:, ::-1, ::-1], _column_sums(dy)
    dw = np.zeros((filters, height * width * depth), x.dtype)
    for images, rows in _unfolded(window.over(_padded(x, window))):
        dw += dy[images].reshape(-1, filters).T @ rows
    by_tap = weights.reshape(filters, -1, depth).swapaxes(0, 1)
    shares = ((dy.reshape(-1, filters) @ tap).reshape(*window.positions, depth) for tap in by_tap)
    return _scattered(window, shares) if call.wants_dx else None, dw.reshape(weights.shape), _column_sums(dy)


def _scattered(window: Window, shares: Iterable[Array]) -> Array:
    """Return the input's gradient, given what one tap after another sends back to the pixels that it met."""
    d_padded = np.zeros(window.padded_shape, np.float32)
    for pixels, share in zip(window.at_each_tap(d_padded), shares, strict=False):
        pixels += share
    return window.interior(d_padded)


def _depthwise_conv_2d(call: _Call, dy: Array) -> Gradients:
    x, weights = call.inputs[:2]
    window, split = Window(call.options, x, weights), dy.reshape(*dy.shape[:3], x.shape[3], -1)
    dw = [np.einsum("nhwc,nhwcm->cm", pixels, split) for pixels in window.at_each_tap(_padded(x, window))]
    shares = (np.einsum("nhwcm,cm->nhwc", split, tap) for tap in weights.reshape(-1, *split.shape[3:]))
    dx = _scattered(window, shares) if call.wants_dx else None
    return dx, np.reshape(dw, weights.shape), _column_sums(dy)


def _average_pool_2d(call: _Call, dy: Array) -> Gradients:
    window = Window(call.options, call.inputs[0])
    return [_scattered(window, repeat(dy / window.taps_inside()))]


def _max_pool_2d(call: _Call, dy: Array) -> Gradients:
    """Send each window's gradient to its maximum, or to the first one if several are equal."""
    window, unclaimed = Window(call.options, call.inputs[0]), dy.copy()

    def claim(pixels: Array) -> Array:
        claimed: Array = unclaimed * (pixels == call.y)
        unclaimed[...] -= claimed
        return claimed

    return [_scattered(window, map(claim, window.at_each_tap(_padded(call.inputs[0], window, -np.inf))))]


def _fully_connected(call: _Call, dy: Array) -> Gradients:
    x, weights = call.inputs[:2]
    rows = dy.reshape(-1, len(weights))
    dx = (rows @ weights).reshape(x.shape) if call.wants_dx else None
    return dx, rows.T @ x.reshape(len(rows), -1), _column_sums(rows)


def _arithmetic(partials: Callable[..., tuple[Array, Array]]) -> Callable[[_Call, Array], Gradients]:
    return lambda call, dy: list(map(_summed_to, partials(*call.inputs, dy), call.inputs))


def _summed_to(gradient: Array, x: Array) -> Array:
    """Sum the gradient over the axes along which `x` was broadcast."""
    shape = (1,) * (gradient.ndim - x.ndim) + x.shape
    axes = tuple(axis for axis, size in enumerate(shape) if size != gradient.shape[axis])
    return (gradient.sum(axes) if axes else gradient).reshape(x.shape)


def _mean(call: _Call, dy: Array) -> Gradients:
    x, axes = call.inputs
    kept = [1 if axis in axes.ravel() % x.ndim else size for axis, size in enumerate(x.shape)]
    return [np.broadcast_to(dy.reshape(kept) * (dy.size / x.size), x.shape)]


def _pad(call: _Call, dy: Array) -> Gradients:
    x, pads = call.inputs[:2]
    return [dy[tuple(slice(before, before + size) for (before, _), size in zip(pads, x.shape, strict=True))]]


def _concatenation(call: _Call, dy: Array) -> Gradients:
    axis = call.options.get("axis", 0)
    return np.split(dy, np.cumsum([x.shape[axis] for x in call.inputs[:-1]]), axis)


def _softmax(call: _Call, dy: Array) -> Gradients:
    return [call.options.get("beta", 1.0) * call.y * (dy - (dy * call.y).sum(-1, keepdims=True))]


def _hard_swish(call: _Call, dy: Array) -> Gradients:
    (x,) = call.inputs
    return [dy * np.where(np.abs(x) < 3, x / 3 + 0.5, x > 0)]


_KERNELS: Mapping[str, Callable[[_Call, Array], Gradients]] = {
    "CONV_2D": _conv_2d,
    "DEPTHWISE_CONV_2D": _depthwise_conv_2d,
    "AVERAGE_POOL_2D": _average_pool_2d,
    "MAX_POOL_2D": _max_pool_2d,
    "FULLY_CONNECTED": _fully_connected,
    "ADD": _arithmetic(lambda a, b, dy: (dy, dy)),
    "SUB": _arithmetic(lambda a, b, dy: (dy, -dy)),
    "MUL": _arithmetic(lambda a, b, dy: (dy * b, dy * a)),
    "DIV": _arithmetic(lambda a, b, dy: (dy / b, -dy * a / (b * b))),
    "MEAN": _mean,
    "CONCATENATION": _concatenation,
    "SOFTMAX": _softmax,
    "LEAKY_RELU": lambda call, dy: [np.where(call.inputs[0] > 0, dy, dy * call.options.get("alpha", 0.0))],
    "HARD_SWISH": _hard_swish,
    **dict.fromkeys(("PAD", "PADV2"), _pad),
    **dict.fromkeys(
        ("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), lambda call, dy: [dy.reshape(call.inputs[0].shape)]
    ),
}
