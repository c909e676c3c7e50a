"""Gradients of the operators that slide a window over NHWC images."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from runtime.model.graph import Array
from runtime.stepwise.numpy.operators.convolution import padding_amounts, window_span

Gradients = Sequence[Array | None]

_CHUNK_BYTES = 2**19  # of unfolded windows, so that they are still in cache when they are multiplied


class _Window:
    def __init__(self, options: Mapping[str, Any], x: Array, size: Sequence[int]) -> None:
        self.size = tuple(size)
        self.strides = tuple(options.get(f"stride_{axis}") or 1 for axis in "hw")
        self.dilations = tuple(options.get(f"dilation_{axis}_factor") or 1 for axis in "hw")
        self.spans = tuple(map(window_span, size, self.dilations))
        axes = zip(x.shape[1:3], size, self.strides, self.dilations, strict=True)
        self.pads = [padding_amounts(options.get("padding", "SAME"), *axis) for axis in axes]
        (top, _), (left, _) = self.pads
        self.inside = slice(None), slice(top, top + x.shape[1]), slice(left, left + x.shape[2])

    def padded(self, x: Array, value: float = 0.0) -> Array:
        return _pad(x, self.pads, value)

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


def _pad(x: Array, pads: Sequence[tuple[int, int]], value: float = 0.0) -> Array:
    return np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=value) if any(map(any, pads)) else x


def column_sums(dy: Array) -> Array:
    rows = dy.reshape(-1, dy.shape[-1])
    sums: Array = np.ones(len(rows), dy.dtype) @ rows
    return sums


def conv_2d(
    options: Mapping[str, Any], inputs: Sequence[Any], y: Array, dy: Array, wants_dx: bool
) -> Gradients:
    x, weights = inputs[:2]
    filters, height, width, depth = weights.shape
    window = _Window(options, x, (height, width))
    if wants_dx and window.strides == (1, 1):
        # One unfolding of dy serves both gradients, and nothing has to be scattered.
        pads = [(span - 1 - a, span - 1 - b) for span, (a, b) in zip(window.spans, window.pads, strict=True)]
        flipped = np.ascontiguousarray(weights[:, ::-1, ::-1].transpose(1, 2, 0, 3)).reshape(-1, depth)
        dx, d_flipped = np.empty(x.shape, x.dtype), np.zeros_like(flipped)
        for images, rows in window.unfolded(_pad(dy, pads), x, (1, 1)):
            np.matmul(rows, flipped, out=dx[images].reshape(-1, depth))
            d_flipped += rows.T @ x[images].reshape(-1, depth)
        d_flipped = d_flipped.reshape(height, width, filters, depth).transpose(2, 0, 1, 3)
        return dx, d_flipped[:, ::-1, ::-1], column_sums(dy)
    padded, dw = window.padded(x), np.zeros((filters, height * width * depth), x.dtype)
    for images, rows in window.unfolded(padded, y, window.strides):
        dw += dy[images].reshape(-1, filters).T @ rows
    d_padded = np.zeros(padded.shape, x.dtype) if wants_dx else None
    if d_padded is not None:
        for row, column, tap in window.taps(y):
            d_padded[tap] += (dy.reshape(-1, filters) @ weights[:, row, column]).reshape(*y.shape[:3], depth)
    return None if d_padded is None else d_padded[window.inside], dw.reshape(weights.shape), column_sums(dy)


def depthwise_conv_2d(
    options: Mapping[str, Any], inputs: Sequence[Any], y: Array, dy: Array, wants_dx: bool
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
    return d_padded[window.inside], dw, column_sums(dy)


def average_pool_2d(
    options: Mapping[str, Any], inputs: Sequence[Any], y: Array, dy: Array, wants_dx: bool
) -> Gradients:
    (x,) = inputs
    window = _Window(options, x, (options["filter_height"], options["filter_width"]))
    is_inside = window.padded(np.ones_like(x[:1, ..., :1]))
    share = dy / sum(is_inside[tap] for *_, tap in window.taps(y))
    d_padded = np.zeros((len(x), *is_inside.shape[1:3], x.shape[3]), x.dtype)
    for *_, tap in window.taps(y):
        d_padded[tap] += share
    return [d_padded[window.inside]]


def max_pool_2d(
    options: Mapping[str, Any], inputs: Sequence[Any], y: Array, dy: Array, wants_dx: bool
) -> Gradients:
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
