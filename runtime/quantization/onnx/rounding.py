"""Chooses scales, and rounds weights and biases to integers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from runtime.model.graph import Array
from runtime.quantization.onnx.float_graph import attribute
from runtime.quantization.onnx.products import Product

_WEIGHT_STEPS = 127
_ACTIVATION_STEPS = 255
_BIAS_STEPS = 2**30  # half of what int32 holds, because the sum of the products is added to it
_SMALLEST_SCALE = 1e-18  # the product of two is still a normal float32
_SPAN_OF_ZEROS = 1e-3
_FLOAT16_RELATIVE_ERROR = 2e-3


class Grid(NamedTuple):
    """The 256 values that a uint8 tensor can stand for."""

    scale: float
    zero_point: int


def grid_for(low: float, high: float) -> Grid:
    low, high = min(low, 0.0), max(high, 0.0)
    # A hair narrower than the range, or onnxruntime would not drop a Clip to that range.
    scale = max((high - low or _SPAN_OF_ZEROS) / _ACTIVATION_STEPS * (1 - 1e-6), _SMALLEST_SCALE)
    return Grid(scale, round(-low / scale))


def scales_along(weights: Array, axis: int | None) -> Array:
    """Return a scale for each place along `axis`, or one for all, shaped to broadcast to the weights."""
    others = tuple(other for other in range(weights.ndim) if axis is None or other != axis % weights.ndim)
    largest = np.abs(weights).max(others, keepdims=True)
    return np.asarray(np.maximum(largest / _WEIGHT_STEPS, _SMALLEST_SCALE), np.float32)


def kernel_scales(product: Product) -> Array:
    """Return the scales with which onnxruntime's integer kernels can take the product's weights.

    On x86 without VNNI, all but the depthwise kernels add two neighbouring products in 16 bits. That sum
    cannot saturate if the two weights together stay within the steps of one.
    """
    weights = product.weights
    if product.is_conv:
        axis: int | None = 0
        if weights.shape[1] == 1 and attribute(product.node, "group", 1) == product.channels > 1:
            return scales_along(weights, axis)
        rows = np.moveaxis(weights, 1, -1).reshape(product.channels, -1)
        pairs = rows[:, 1:] + rows[:, :-1]
    else:
        axis = 1 if weights.ndim == 2 else None  # only a plain matrix may have a scale for each column
        columns = weights if weights.ndim > 1 else weights[:, None]
        pairs = columns[..., 1::2, :] + columns[..., :-1:2, :]
    scales = scales_along(weights, axis)
    return np.maximum(scales, scales_along(pairs, axis).reshape(scales.shape)) if pairs.size else scales


def widened_for_bias(scales: Array, bias: Array, input_scale: float) -> Array:
    """Return scales with which the bias fits in int32. Those of nearly dead channels have to grow."""
    least = np.abs(bias, dtype=np.float64) / (input_scale * _BIAS_STEPS)
    return np.asarray(np.maximum(scales, least.reshape(scales.shape)), np.float32)


def as_int8(weights: Array, scales: Array) -> Array:
    return np.asarray(np.rint(weights / scales), np.int8)


def as_float16(weights: Array) -> Array | None:
    """Return None if the weights are too large or too small for float16."""
    with np.errstate(over="ignore", invalid="ignore"):
        halves = weights.astype(np.float16)
        error = np.abs(halves - weights).max()
    return halves if error <= _FLOAT16_RELATIVE_ERROR * np.abs(weights).max() else None
