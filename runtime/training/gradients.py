"""The backward kernel of each operator that has one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from runtime.model.graph import Array, Operator, Subgraph
from runtime.training import windowed
from runtime.training.windowed import Gradients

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


def _fully_connected(
    options: Options, inputs: Sequence[Any], y: Array, dy: Array, wants_dx: bool
) -> Gradients:
    x, weights = inputs[:2]
    rows = dy.reshape(-1, len(weights))
    dx = (rows @ weights).reshape(x.shape) if wants_dx else None
    return dx, rows.T @ x.reshape(len(rows), -1), windowed.column_sums(rows)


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
    "CONV_2D": windowed.conv_2d,
    "DEPTHWISE_CONV_2D": windowed.depthwise_conv_2d,
    "AVERAGE_POOL_2D": windowed.average_pool_2d,
    "MAX_POOL_2D": windowed.max_pool_2d,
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
