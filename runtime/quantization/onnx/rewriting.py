"""Rewrites a float ONNX graph by a recipe, with nodes that stand for its products and tables in 8 bits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from runtime.model.graph import Array
from runtime.quantization.onnx.float_graph import (
    Builder,
    FloatGraph,
    attribute,
    defined_names,
    read_names,
    replace_all,
)
from runtime.quantization.onnx.plan import COMPUTING_TYPES, Int8Plan
from runtime.quantization.onnx.products import (
    PRODUCT_TYPES,
    Grid,
    Product,
    Scope,
    as_float16,
    as_int8,
    float_only_weights,
    is_table_lookup,
    kernel_scales,
    scales_along,
    scopes_of,
    widened_for_bias,
)
from runtime.quantization.recipe import OperatorId, Quantized, Range, Recipe, listed

_UNSIGNED_ZERO = 128

_SMALLEST_FLOAT16_ELEMENTS = 16  # smaller constants are mostly settings, such as the scales of a Resize


class Rewriting:
    """One quantized form of a model. `ranges` are those of the main graph's tensors, by name."""

    def __init__(self, source: FloatGraph, recipe: Recipe, ranges: Mapping[str, Range]) -> None:
        self._source, self._recipe = source, recipe
        self._build = Builder(source.names)
        self._rounded: dict[str, str] = {}
        self._widened: set[OperatorId] = set()
        self._without_ranges: set[OperatorId] = set()
        self._beyond_float16: set[OperatorId] = set()
        self.changed: set[OperatorId] = set()
        """The operators whose weights are no longer float32. A fused group has the id of its first."""
        self._model = type(source.skeleton)()
        self._model.CopyFrom(source.skeleton)
        scopes = scopes_of(self._model.graph, source)
        for scope in reversed(scopes):  # the inner ones first, because a node is copied with its graphs
            self._build.nodes = []
            if recipe.scheme == "float16":
                self._write_float16(scope)
            else:
                self._write_8_bits(scope, Int8Plan(scope, recipe, ranges if scope is scopes[0] else {}))
            replace_all(scope.graph.node, self._build.nodes)
            defined = defined_names(scope.graph)
            replace_all(scope.graph.value_info, [v for v in scope.graph.value_info if v.name in defined])

    def quantized(self) -> Quantized:
        from onnx import numpy_helper

        model = type(self._model)()
        model.CopyFrom(self._model)
        read = {name for node in model.graph.node for name in read_names(node)}
        for name, values in {**self._source.weights, **self._build.constants}.items():
            if name in read:
                model.graph.initializer.append(numpy_helper.from_array(values, name))
        notes = {
            "Nearly dead channels got a wider scale, so that their biases fit": self._widened,
            "The input's range is found at each run, because none is recorded": self._without_ranges,
            "Weights that float16 cannot hold stay in float32": self._beyond_float16,
        }
        said = tuple(f"{text}, in {listed(ids)}." for text, ids in notes.items() if ids)
        return Quantized(bytes(model.SerializeToString()), said)

    def _write_float16(self, scope: Scope) -> None:
        build = self._build
        for node, origin in zip(scope.nodes, scope.origins, strict=True):
            inputs = list(node.input)
            smallest = 1 if node.op_type in PRODUCT_TYPES else _SMALLEST_FLOAT16_ELEMENTS
            for position, name in enumerate(node.input):
                weights = None if origin in self._recipe.keep_float else scope.weights.get(name)
                if weights is None or weights.size < smallest:
                    continue
                if (halves := as_float16(weights)) is None:
                    self._beyond_float16.add(origin)
                else:
                    inputs[position] = build.as_float(build.constant(f"{name}/float16", halves))
                    self.changed.add(origin)
            build.node_like(node, inputs)

    def _write_8_bits(self, scope: Scope, plan: Int8Plan) -> None:
        build = self._build
        folded = {place for product in plan.products.values() for place in product.places}
        self._rounded = {name: name for name in plan.held}
        for place, (node, origin) in enumerate(zip(scope.nodes, scope.origins, strict=True)):
            if product := plan.products.get(place):
                self._write_product(scope, product, plan)
            elif place in folded:
                continue
            elif place in plan.between and node.op_type in COMPUTING_TYPES:
                build.node_like(node, [self._on_grid(name, plan) for name in node.input])
            elif origin in self._recipe.keep_float:
                build.node_like(node, node.input)
            else:
                self._write_other(scope, node, origin)
            if node.output and (grid := plan.held.get(name := node.output[0])):
                _rounded(build, build.rename_last(build.name(f"{name}/unrounded")), name, grid)
                build.rename_last(name)

    def _write_product(self, scope: Scope, product: Product, plan: Int8Plan) -> None:
        build, scheme, source = self._build, self._recipe.scheme, product.node.input[0]
        origin, grid = scope.origins[product.places[0]], plan.input_grid(product)
        self.changed.add(origin)
        if grid and not plan.suits_qdq(product):
            _write_integer_product(build, product, grid)
        elif grid:
            if _write_static(build, product, self._on_grid(source, plan), grid):
                self._widened.add(origin)
        # A convolution that finds its range at each run is several times slower than a float one.
        elif scheme == "weight-only" or (scheme == "dynamic" and product.is_conv):
            _write_weight_only(build, product)
        else:
            _write_integer_product(build, product, None)
            if scheme == "int8":
                self._without_ranges.add(origin)

    def _on_grid(self, name: str, plan: Int8Plan) -> str:
        """Return the name of the tensor's rounded form, which all its integer readers share."""
        if name not in self._rounded and (grid := plan.grid_of(name)):
            self._rounded[name] = _rounded(self._build, name, name, grid)
        return self._rounded[name]

    def _write_other(self, scope: Scope, node: Any, origin: OperatorId) -> None:
        if is_table_lookup(scope, node):
            _write_table_lookup(self._build, node, scope.weights[node.input[0]])
            self.changed.add(origin)
            return
        inputs = list(node.input)
        for position, axis in float_only_weights(scope, node).items():
            name = inputs[position]
            inputs[position] = _stored_in_8_bits(self._build, name, scope.weights[name], axis)
            self.changed.add(origin)
        self._build.node_like(node, inputs)


def _rounded(build: Builder, source: str, name: str, grid: Grid) -> str:
    """Add a QuantizeLinear and a DequantizeLinear, which are named after the tensor `name`."""
    return build.node("DequantizeLinear", _quantized(build, source, name, grid), f"{name}/dequantized")


def _quantized(build: Builder, source: str, name: str, grid: Grid | None) -> list[str]:
    """Return the names of the integers, their scale and their zero point. Without a grid, each run finds one.

    The values are unsigned, or onnxruntime on x86 would leave operators that share an input in float.
    """
    if grid is None:
        build.node("DynamicQuantizeLinear", [source], f"{name}/quantized")
        build.nodes[-1].output.extend([build.name(f"{name}/scale"), build.name(f"{name}/zero_point")])
        return list(build.nodes[-1].output)
    scale = build.constant(f"{name}/scale", grid.scale, np.float32)
    zero_point = build.constant(f"{name}/zero_point", grid.zero_point, np.uint8)
    return [build.node("QuantizeLinear", [source, scale, zero_point], f"{name}/quantized"), scale, zero_point]


def _write_static(build: Builder, product: Product, source: str, grid: Grid) -> int:
    """Write it in the QDQ form, which engines turn into one integer kernel. `source` is on `grid` already.

    Return how many channels needed a wider scale for their bias.
    """
    name, bias = product.node.input[1], None if product.node.op_type == "MatMul" else product.bias
    tight = kernel_scales(product)
    scales = tight if bias is None else widened_for_bias(tight, bias, grid.scale)
    integers = as_int8(product.weights, scales)
    inputs = [source, _dequantized(build, name, integers, scales, 0 if product.is_conv else 1)]
    if bias is not None:
        steps = scales.ravel() * np.float32(grid.scale)
        integers = np.rint(bias.astype(np.float64) / steps).astype(np.int32)
        inputs.append(_dequantized(build, f"{product.result}/bias", integers, steps, 0))
    _write_node(build, product, inputs)
    _finish(build, product, needs_bias=bias is None)
    return int((scales > tight).sum())


def _write_integer_product(build: Builder, product: Product, grid: Grid | None) -> None:
    """Write it as a MatMulInteger or ConvInteger, whose sums are then scaled to floats."""
    source, name = product.node.input[:2]
    if attribute(product.node, "transA"):
        source = build.node("Transpose", [source], f"{source}/transposed")
    source, source_scale, source_zero = _quantized(build, source, source, grid)
    scales = kernel_scales(product)
    integers, zero_point = as_int8(product.weights, scales), np.array(0, np.int8)
    if product.is_conv:  # older versions of onnxruntime have only an unsigned ConvInteger
        zero_point = np.array(_UNSIGNED_ZERO, np.uint8)
        integers = integers.view(np.uint8) ^ zero_point
    inputs = [source, build.constant(f"{name}/quantized", integers), source_zero]
    inputs.append(build.constant(f"{name}/zero_point", zero_point))
    sums = build.node("ConvInteger" if product.is_conv else "MatMulInteger", inputs, f"{product.result}/sums")
    if product.is_conv:
        build.nodes[-1].attribute.extend(product.node.attribute)
    steps = build.constant(f"{name}/scale", _along_channels(product, scales))
    floats = build.as_float(sums)
    # Given the second form, onnxruntime fuses it with any Add that follows, and fails if that Add broadcasts.
    if product.channels == 1:
        floats = build.node("Mul", [floats, source_scale], f"{sums}/scaled")
    else:
        steps = build.node("Mul", [source_scale, steps], f"{sums}/scale")
    build.node("Mul", [floats, steps], f"{product.result}/product")
    _finish(build, product, needs_bias=True)


def _write_weight_only(build: Builder, product: Product) -> None:
    """Write it with 8-bit weights, to compute in float."""
    source, name = product.node.input[:2]
    axis = 0 if product.is_conv else -1 if product.weights.ndim > 1 else None
    inputs = [source, _stored_in_8_bits(build, name, product.weights, axis)]
    if product.bias is not None and product.node.op_type != "MatMul":
        inputs.append(build.constant(f"{product.result}/bias", product.bias))
    _write_node(build, product, inputs)
    _finish(build, product, needs_bias=len(inputs) == 2)


def _stored_in_8_bits(build: Builder, name: str, weights: Array, axis: int | None) -> str:
    """Return the name of the weights as floats again.

    onnxruntime computes a Cast and a Mul once, as it loads, where it would run a DequantizeLinear every time.
    """
    scales = scales_along(weights, axis)
    steps = build.as_float(build.constant(f"{name}/quantized", as_int8(weights, scales)))
    return build.node("Mul", [steps, build.constant(f"{name}/scale", scales)], f"{name}/dequantized")


def _write_table_lookup(build: Builder, node: Any, table: Array) -> None:
    """Store the table with a scale for each row. Only the rows that a run picks become floats."""
    (name, indices), result = node.input, node.output[0]
    scales = scales_along(table, 0)
    integers = build.constant(f"{name}/quantized", as_int8(table, scales))
    rows = build.as_float(build.node("Gather", [integers, indices], f"{result}/quantized"))
    steps = build.node("Gather", [build.constant(f"{name}/scale", scales), indices], f"{result}/scale")
    build.node("Mul", [rows, steps], f"{result}/dequantized")
    build.rename_last(result)


def _dequantized(build: Builder, name: str, integers: Array, scales: Array, axis: int) -> str:
    scales = scales.reshape(-1 if scales.size > 1 else ())
    inputs = [
        build.constant(f"{name}/quantized", integers),
        build.constant(f"{name}/scale", scales),
        build.constant(f"{name}/zero_point", np.zeros(scales.shape, integers.dtype)),
    ]
    return build.node("DequantizeLinear", inputs, f"{name}/dequantized", axis=axis if scales.ndim else None)


def _write_node(build: Builder, product: Product, inputs: list[str]) -> None:
    build.node_like(product.node, inputs)
    if product.node.op_type == "Gemm":  # its other attributes are folded into the weights and the bias
        replace_all(build.nodes[-1].attribute, [a for a in product.node.attribute if a.name == "transA"])
    build.rename_last(build.name(f"{product.result}/product"))


def _along_channels(product: Product, values: Array) -> Array:
    if values.size == 1:
        return values.reshape(())
    return values.reshape(-1, *[1] * (product.weights.ndim - 2 if product.is_conv else 0))


def _finish(build: Builder, product: Product, *, needs_bias: bool) -> None:
    """Add what the newest node has left out of the product's result, and give that its float name."""
    result, terms = build.nodes[-1].output[0], []
    if needs_bias and product.bias is not None:
        terms.append(build.constant(f"{product.result}/bias", _along_channels(product, product.bias)))
    if (beta := attribute(product.node, "beta", 1.0)) != 1 and product.addend:
        factor = build.constant(f"{product.result}/beta", beta, np.float32)
        terms.append(build.node("Mul", [product.addend, factor], f"{product.addend}/scaled"))
    elif product.addend:
        terms.append(product.addend)
    for term in terms:
        result = build.node("Add", [result, term], f"{product.result}/sum")
    build.rename_last(product.result)
