"""Arithmetic, comparisons, activations and casts, and the bias and activation that end other operators."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np

from runtime.model.graph import Array
from runtime.stepwise.numpy.node import ALL_TYPES, FLOAT, NUMBERS, Implementation, Node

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


def _apply(function: Callable[..., object], node: Node) -> None:
    out = node.output(np.broadcast_shapes(*(x.shape for x in node.inputs)))
    node.emit(function, *node.inputs, out=out)
    if "fused_activation_function" in node.options:
        activate(node, out)


def _map(
    function: Callable[..., object],
    input_count: int = 1,
    types: Collection[str] = FLOAT,
    defaults: Mapping[str, Any] | None = None,
) -> Implementation:
    """Implement an operator as the single call `function(*inputs, out=output)`."""
    return Implementation(partial(_apply, function), (input_count,), defaults or {}, types)


def _clamped(low: float, high: float | None) -> Implementation:
    return Implementation(lambda node: clamp(node, node[0], node.output(node[0].shape), low, high), (1,))


def _refuse_integer_zero(divisor: Array) -> None:
    if divisor.dtype.kind == "i" and not divisor.all():
        raise ValueError("integer division by zero")


def _divide(x: Array, y: Array, out: Array) -> None:
    if out.dtype.kind == "f":
        np.divide(x, y, out)
    else:  # rounds towards zero
        _refuse_integer_zero(y)
        np.floor_divide(x - np.fmod(x, y), y, out)


def _floor_divide(x: Array, y: Array, out: Array) -> None:
    if out.dtype.kind == "f":
        np.floor(np.divide(x, y, out), out)
    else:
        _refuse_integer_zero(y)
        np.floor_divide(x, y, out)


def _floor_mod(x: Array, y: Array, out: Array) -> None:
    _refuse_integer_zero(y)
    np.mod(x, y, out)


def _squared_difference(x: Array, y: Array, out: Array) -> None:
    np.square(np.subtract(x, y, out), out)


def _rsqrt(x: Array, out: Array) -> None:
    np.reciprocal(np.sqrt(x, out), out)


def _hard_swish(x: Array, out: Array) -> None:
    np.clip(np.add(x, 3, out), 0, 6, out)
    np.divide(np.multiply(out, x, out), 6, out)


def _elu(x: Array, out: Array) -> None:
    np.expm1(x, out)
    np.copyto(out, x, where=x > 0)


def _prelu(x: Array, slope: Array, out: Array) -> None:
    np.multiply(x, slope, out)
    np.copyto(out, x, where=x >= 0)


def _leaky_relu(node: Node) -> None:
    node.emit(_prelu, node[0], np.float32(node.options["alpha"]), node.output(node[0].shape))


def _cast(x: Array, out: Array) -> None:
    np.copyto(out, x, casting="unsafe")


def _choose(condition: Array, chosen: Array, otherwise: Array, out: Array) -> None:
    np.copyto(out, otherwise)
    np.copyto(out, chosen, where=condition)


def _select(node: Node) -> None:
    """Unlike in SELECT_V2, a condition of rank 1 chooses along the first axis."""
    condition, chosen, otherwise = node.inputs
    if condition.ndim == 1 and chosen.ndim > 1:
        condition = condition.reshape(len(condition), *[1] * (chosen.ndim - 1))
    shape = np.broadcast_shapes(condition.shape, chosen.shape, otherwise.shape)
    node.emit(_choose, condition, chosen, otherwise, node.output(shape))


# The second option concerns only int16.
_ADDITIVE = {**FUSED, "pot_scale_int16": True}

IMPLEMENTATIONS = {
    "ADD": _map(np.add, 2, NUMBERS, _ADDITIVE),
    "SUB": _map(np.subtract, 2, NUMBERS, _ADDITIVE),
    "MUL": _map(np.multiply, 2, NUMBERS, FUSED),
    "DIV": _map(_divide, 2, NUMBERS, FUSED),
    "FLOOR_DIV": _map(_floor_divide, 2, NUMBERS),
    "FLOOR_MOD": _map(_floor_mod, 2, NUMBERS),
    "MAXIMUM": _map(np.maximum, 2, NUMBERS),
    "MINIMUM": _map(np.minimum, 2, NUMBERS),
    "POW": _map(np.power, 2),
    "SQUARED_DIFFERENCE": _map(_squared_difference, 2, NUMBERS),
    "PRELU": _map(_prelu, 2),
    "EQUAL": _map(np.equal, 2, ALL_TYPES),
    "NOT_EQUAL": _map(np.not_equal, 2, ALL_TYPES),
    "LESS": _map(np.less, 2, ALL_TYPES),
    "LESS_EQUAL": _map(np.less_equal, 2, ALL_TYPES),
    "GREATER": _map(np.greater, 2, ALL_TYPES),
    "GREATER_EQUAL": _map(np.greater_equal, 2, ALL_TYPES),
    "LOGICAL_AND": _map(np.logical_and, 2, ("bool",)),
    "LOGICAL_OR": _map(np.logical_or, 2, ("bool",)),
    "LOGICAL_NOT": _map(np.logical_not, 1, ("bool",)),
    "ABS": _map(np.absolute, 1, NUMBERS),
    "NEG": _map(np.negative, 1, NUMBERS),
    "SQUARE": _map(np.square),
    "SQRT": _map(np.sqrt),
    "RSQRT": _map(_rsqrt),
    "EXP": _map(np.exp),
    "LOG": _map(np.log),
    "SIN": _map(np.sin),
    "COS": _map(np.cos),
    "FLOOR": _map(np.floor),
    "CEIL": _map(np.ceil),
    "ROUND": _map(np.rint),
    "TANH": _map(np.tanh),
    "LOGISTIC": _map(logistic),
    "HARD_SWISH": _map(_hard_swish),
    "ELU": _map(_elu),
    "RELU": _clamped(0, None),
    "RELU6": _clamped(0, 6),
    "RELU_N1_TO_1": _clamped(-1, 1),
    "RELU_0_TO_1": _clamped(0, 1),
    "LEAKY_RELU": Implementation(_leaky_relu, (1,), {"alpha": 0.0}),
    "CAST": _map(_cast, 1, ALL_TYPES, {"in_data_type": 0, "out_data_type": 0}),
    "DEQUANTIZE": _map(_cast, 1, ("float16", "float32")),
    "SELECT": Implementation(_select, (3,), types=ALL_TYPES),
    "SELECT_V2": _map(_choose, 3, ALL_TYPES),
}
