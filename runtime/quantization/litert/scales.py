"""The arithmetic of quantizing: scales from ranges, and integers from real numbers."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from runtime.model.graph import Array, Quantization, Tensor
from runtime.quantization.ranges import Range

_FINEST_SCALE = 4e-9
"""With a finer one, the 6 of a RELU6 is past 32 bits and kernels refuse it."""
_FINEST_WEIGHT_SCALE = 1e-15
_WEIGHT_STEPS = 127


class Grid(NamedTuple):
    """The real numbers that an integer tensor can hold: scale * (stored - zero_point)."""

    scale: float
    zero_point: int
    element_type: str

    @classmethod
    def covering(cls, bounds: Range, element_type: str, least_scale: float = 0.0) -> Grid:
        """Return the finest grid that holds zero and this range. An int16 grid is symmetric."""
        low, high = min(bounds[0], 0.0), max(bounds[1], 0.0)
        is_symmetric = element_type == "int16"
        scale = max(-low, high) / 32767 if is_symmetric else (high - low) / 255
        scale = float(np.float32(max(scale, least_scale, _FINEST_SCALE)))
        return cls(scale, 0 if is_symmetric else min(round(-128 - low / scale), 127), element_type)

    def quantization(self) -> Quantization:
        return Quantization(np.array([self.scale], np.float32), np.array([self.zero_point], np.int64))

    def constant(self, name: str, values: Array) -> Tensor:
        limits = np.iinfo(self.element_type)
        steps = np.rint(values.astype(np.float64) / self.scale) + self.zero_point
        stored = np.asarray(np.clip(steps, limits.min, limits.max), self.element_type)
        return Tensor.constant(name, stored, self.quantization())


def range_of(values: Array) -> Range:
    return (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)


def symmetric_grid(values: Array, element_type: str) -> Grid:
    """Return a grid around zero, which kernels want of a matrix product's constant."""
    largest = float(np.abs(values).max(initial=0))
    return Grid(max(largest / np.iinfo(element_type).max, _FINEST_WEIGHT_SCALE), 0, element_type)


def channel_scales(weights: Array, axis: int) -> Array:
    """Return the finest int8 scale for each slice along `axis`."""
    others = tuple(i for i in range(weights.ndim) if i != axis)
    largest = np.abs(weights).max(others, initial=0)
    scales = np.maximum(largest / _WEIGHT_STEPS, _FINEST_WEIGHT_SCALE)
    # Any scale holds a channel of zeros. One like its neighbours' is in every kernel's range.
    return np.asarray(np.where(largest > 0, scales, scales.max(initial=0)), np.float32)


def per_channel(name: str, values: Array, scales: Array, axis: int, element_type: str = "int8") -> Tensor:
    """Return a constant with one scale for each slice along `axis`. The scales must hold the values."""
    shape = [-1 if i == axis else 1 for i in range(values.ndim)]
    stored = np.rint(values / scales.reshape(shape)).astype(element_type)
    return Tensor.constant(name, stored, Quantization(scales, np.zeros(scales.size, np.int64), axis))
