"""Which of LiteRT's operators have integer kernels, what each asks of its scales, and their arithmetic."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from runtime.model.graph import ABSENT, Array, Operator, Quantization, Subgraph, Tensor
from runtime.quantization.recipe import Range

WEIGHTS_POSITION = 1

FIXED_INT8_SCALES = {"SOFTMAX": (1 / 256, -128), "LOGISTIC": (1 / 256, -128), "TANH": (1 / 128, 0)}
FIXED_INT16_SCALE = (1 / 32768, 0)
_FIRST, _SECOND, _THIRD = slice(0, 1), slice(1, 2), slice(2, 3)
_TWO, _ALL = slice(0, 2), slice(None)
_CLAMPS = ("NONE", "RELU", "RELU6", "RELU_N1_TO_1")

_FINEST_SCALE = 4e-9
"""With a finer one, the 6 of a RELU6 is past 32 bits and kernels refuse it."""
_FINEST_WEIGHT_SCALE = 1e-15
_WEIGHT_STEPS = 127


class Scaling(Enum):
    """How the scale of an operator's result is chosen."""

    KEPT = auto()
    """The result takes the scale of the operand, some of whose values it holds."""
    AVERAGED = auto()
    """The result takes the scale of the operand, whose values it mixes."""
    JOINED = auto()
    """The operands take the scale of the result."""
    FIXED = auto()
    """The kernel dictates it."""
    LINEAR = auto()
    """It follows the result's range, but cannot be far finer than an operand's."""
    PRODUCT = auto()
    """It follows the result's range, but cannot be far finer than the product of the operands'."""
    FREE = auto()
    """It follows the result's range."""


class Kernel(NamedTuple):
    scaling: Scaling
    operands: slice
    """The positions of the inputs that hold real numbers, apart from weights and biases."""
    has_int16: bool


class Weights(NamedTuple):
    """Where a layer has its output channels in its weights, and its bias among its inputs."""

    channel_axis: int
    bias_position: int


LAYERS = {
    "CONV_2D": Weights(0, 2),
    "DEPTHWISE_CONV_2D": Weights(3, 2),
    "FULLY_CONNECTED": Weights(0, 2),
    "TRANSPOSE_CONV": Weights(0, 3),
}


def _kernels(scaling: Scaling, operands: slice, types: str, int8_only: str = "") -> dict[str, Kernel]:
    both = types.split()
    return {name: Kernel(scaling, operands, name in both) for name in both + int8_only.split()}


KERNELS = {
    **_kernels(
        Scaling.KEPT,
        _FIRST,
        "RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE SLICE STRIDED_SLICE SPLIT_V UNPACK GATHER GATHER_ND PAD"
        " MIRROR_PAD BROADCAST_TO MAX_POOL_2D RESIZE_NEAREST_NEIGHBOR REDUCE_MAX REDUCE_MIN REVERSE_V2",
        "TILE SPACE_TO_DEPTH DEPTH_TO_SPACE SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND",
    ),
    **_kernels(Scaling.KEPT, _SECOND, "SPLIT"),
    **_kernels(Scaling.AVERAGED, _FIRST, "AVERAGE_POOL_2D RESIZE_BILINEAR"),
    **_kernels(Scaling.JOINED, _ALL, "CONCATENATION PACK MAXIMUM MINIMUM"),
    **_kernels(Scaling.JOINED, slice(1, 3), "SELECT SELECT_V2"),
    **_kernels(Scaling.JOINED, slice(0, 3, 2), "PADV2"),
    **_kernels(Scaling.JOINED, _TWO, "DYNAMIC_UPDATE_SLICE"),
    **_kernels(Scaling.FIXED, _FIRST, "SOFTMAX LOGISTIC TANH"),
    **_kernels(Scaling.LINEAR, _TWO, "ADD SUB"),
    **_kernels(
        Scaling.LINEAR, _FIRST, "MEAN SUM RELU RELU6 LEAKY_RELU GELU ABS", "HARD_SWISH RELU_N1_TO_1 ELU"
    ),
    **_kernels(Scaling.LINEAR, _TWO, "", "PRELU"),
    **_kernels(Scaling.PRODUCT, _TWO, "MUL BATCH_MATMUL", "SQUARED_DIFFERENCE"),
    **_kernels(Scaling.PRODUCT, _FIRST, "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED"),
    **_kernels(Scaling.PRODUCT, _THIRD, "TRANSPOSE_CONV"),
    **_kernels(Scaling.FREE, _FIRST, "RSQRT SQRT"),
}


def operands_of(operator: Operator) -> tuple[int, ...]:
    return operator.inputs[KERNELS[operator.type].operands]


def bias_of(operator: Operator) -> int:
    """Return a layer's bias tensor, or ABSENT."""
    position = LAYERS[operator.type].bias_position
    return operator.inputs[position] if position < len(operator.inputs) else ABSENT


def is_stored(subgraph: Subgraph, index: int) -> bool:
    """Tell whether a tensor is a float constant whose values can be read."""
    tensor = subgraph.tensors[index]
    return tensor.element_type == "float32" and tensor.is_constant and tensor.data is not None


def is_stored_layer(subgraph: Subgraph, operator: Operator) -> bool:
    """Tell whether the operator is a layer whose weights, and bias if it has one, are constants."""
    return (
        operator.type in LAYERS
        and not operator.is_custom
        and is_stored(subgraph, operator.inputs[WEIGHTS_POSITION])
        and (bias_of(operator) == ABSENT or is_stored(subgraph, bias_of(operator)))
    )


def has_kernel(subgraph: Subgraph, operator: Operator, scheme: str) -> bool:
    """Tell whether this float operator has an integer form in the scheme int8 or int16."""
    kernel = None if operator.is_custom else KERNELS.get(operator.type)
    if kernel is None or (scheme == "int16" and not kernel.has_int16):
        return False
    if operator.type in LAYERS and not is_stored_layer(subgraph, operator):
        return False
    if operator.options.get("fused_activation_function", "NONE") not in _CLAMPS:
        return False
    tensors = [subgraph.tensors[index] for index in operands_of(operator) + operator.outputs]
    return all(
        tensor.element_type == "float32" and not tensor.is_variable and tensor.sparsity is None
        for tensor in tensors
    )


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
