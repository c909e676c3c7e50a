"""Finds the nodes that multiply by stored weights, folds into them what follows, and chooses their scales."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from runtime.model.graph import Array
from runtime.model.onnx_reader import all_graphs
from runtime.quantization.onnx.float_graph import FloatGraph, attribute, read_names, standard_type
from runtime.quantization.recipe import OperatorId, Recipe

PRODUCT_TYPES = ("Conv", "Gemm", "MatMul")
_SMALLEST_TABLE_ELEMENTS = 1024
_NARROWEST_TABLE_ROW = 8

_WEIGHT_STEPS = 127
_ACTIVATION_STEPS = 255
_BIAS_STEPS = 2**30  # half of what int32 holds, because the sum of the products is added to it
_SMALLEST_SCALE = 1e-18  # the product of two is still a normal float32
_SPAN_OF_ZEROS = 1e-3
_FLOAT16_RELATIVE_ERROR = 2e-3


class Scope:
    """One graph of a model. A node is known by its place in it."""

    def __init__(self, graph: Any, origins: list[OperatorId], weights: Mapping[str, Array]) -> None:
        self.graph, self.origins, self.weights = graph, origins, weights
        self.nodes = list(graph.node)
        self.outputs = {value.name for value in graph.output}
        self.readers: dict[str, list[int]] = defaultdict(list)
        for place, node in enumerate(self.nodes):
            for name in read_names(node):
                self.readers[name].append(place)

    def only_reader(self, name: str) -> int | None:
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    def finite_weights(self, name: str) -> Array | None:
        values = self.weights.get(name)
        return values if values is not None and values.size and np.isfinite(values).all() else None


def scopes_of(graph: Any, source: FloatGraph) -> list[Scope]:
    """`graph` is that of the source's skeleton, or of a copy. The main graph comes first."""
    pairs = zip(all_graphs(graph), source.origins, strict=True)
    return [Scope(each, origins, source.weights) for each, origins in pairs]


@dataclass(frozen=True)
class Product:
    """A Conv, Gemm or MatMul with stored weights, and the nodes that are folded into it."""

    node: Any
    places: tuple[int, ...]
    weights: Array
    """Those of a Gemm are laid out as those of a MatMul."""
    bias: Array | None
    """One number for each output channel."""
    result: str
    addend: str = ""
    """The name of a Gemm's third input, if that is no such bias."""

    @property
    def is_conv(self) -> bool:
        return bool(self.node.op_type == "Conv")

    @property
    def channels(self) -> int:
        return 1 if self.weights.ndim == 1 else int(self.weights.shape[0 if self.is_conv else -1])

    def shifted(self, shift: Array | None) -> Product:
        if shift is None:
            return self
        bias = np.zeros(self.channels, np.float32) if self.bias is None else self.bias
        return replace(self, bias=(bias + np.ravel(shift)).astype(np.float32))

    def scaled(self, gains: Array) -> Product:
        spread = gains.reshape(-1, *[1] * (self.weights.ndim - 1)) if self.is_conv else gains
        return replace(
            self, weights=self.weights * spread, bias=None if self.bias is None else self.bias * gains
        )


def product_at(scope: Scope, place: int) -> Product | None:
    node = scope.nodes[place]
    kind = standard_type(node)
    if kind not in PRODUCT_TYPES or node.input[0] in scope.weights:
        return None
    if (weights := scope.finite_weights(node.input[1])) is None:
        return None
    if kind == "Gemm":
        weights = (weights.T if attribute(node, "transB") else weights) * attribute(node, "alpha", 1.0)
    product = Product(node, (place,), weights, None, node.output[0])
    if len(node.input) < 3 or not node.input[2]:
        return product
    bias = scope.finite_weights(node.input[2])
    if bias is not None and (bias.ndim < 2 or bias.shape[0] == 1):
        return product.shifted(bias * attribute(node, "beta", 1.0))
    return None if product.is_conv else replace(product, addend=node.input[2])


def foldings(scope: Scope, product: Product, recipe: Recipe) -> Iterator[Product]:
    """Yield the product alone, then with one more following node folded in each time, with shifted biases."""
    while True:
        place = product.places[-1]
        # All the nodes of an inlined function share one origin, and its shift is for the function's result.
        is_last_part = scope.origins[place + 1 : place + 2] != [scope.origins[place]]
        product = product.shifted(recipe.bias_shifts.get(scope.origins[place]) if is_last_part else None)
        yield product
        reader = scope.only_reader(product.result)
        if reader is None or product.addend or product.node.op_type == "MatMul":
            return
        if (affine := _per_channel_affine(scope, scope.nodes[reader], product)) is None:
            return
        product = product.scaled(affine[0]).shifted(affine[1])
        product = replace(product, places=(*product.places, reader), result=scope.nodes[reader].output[0])


def _per_channel_affine(scope: Scope, node: Any, product: Product) -> tuple[Array, Array] | None:
    """Return the gains and offsets, if the node does nothing else to the product's channels."""
    kind = standard_type(node)
    others = [scope.finite_weights(name) for name in node.input if name != product.result]
    constants = [values for values in others if values is not None]
    if kind == "BatchNormalization" and len(constants) == 4 and len(node.output) == 1:
        scale, offset, mean, variance = constants
        variance = variance + attribute(node, "epsilon", 1e-5)
        if node.input[0] != product.result or (variance <= 0).any():
            return None
        gains = scale / np.sqrt(variance)
        return gains, offset - mean * gains
    if kind not in ("Add", "Mul") or not constants:
        return None
    values, rank = constants[0], product.weights.ndim
    shape = (1,) * (rank - values.ndim) + values.shape
    if len(shape) != rank or values.size != shape[1] or values.size not in (1, product.channels):
        return None
    values = np.broadcast_to(values.ravel(), product.channels)
    return (values, np.zeros_like(values)) if kind == "Mul" else (np.ones_like(values), values)


def is_table_lookup(scope: Scope, node: Any) -> bool:
    """Whether the node picks rows from an embedding table."""
    if standard_type(node) != "Gather" or attribute(node, "axis", 0) != 0:
        return False
    table = scope.finite_weights(node.input[0])
    if table is None or table.ndim != 2:
        return False
    return bool(table.size >= _SMALLEST_TABLE_ELEMENTS and table.shape[1] >= _NARROWEST_TABLE_ROW)


def float_only_weights(scope: Scope, node: Any) -> dict[int, int]:
    """Map the position of each weight that no integer kernel takes to the axis of its channels."""
    axes = {"ConvTranspose": {1: 1}, "MatMul": {0: -2}, "Gemm": {0: attribute(node, "transA", 0)}}
    axes |= {kind: {1: 1, 2: 1} for kind in ("LSTM", "GRU", "RNN")}
    return {
        position: axis
        for position, axis in axes.get(standard_type(node), {}).items()
        if (values := scope.finite_weights(node.input[position])) is not None and values.ndim > 1
    }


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
