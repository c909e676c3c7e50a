"""Rewrites a float ONNX graph by a recipe."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from runtime.quantization.onnx import qdq
from runtime.quantization.onnx.builder import Builder
from runtime.quantization.onnx.float_graph import FloatGraph, defined_names, read_names, replace_all
from runtime.quantization.onnx.int8_plan import COMPUTING_TYPES, Int8Plan
from runtime.quantization.onnx.products import (
    PRODUCT_TYPES,
    Product,
    Scope,
    float_only_weights,
    is_table_lookup,
    scopes_of,
)
from runtime.quantization.onnx.rounding import as_float16
from runtime.quantization.ranges import Range
from runtime.quantization.recipe import OperatorId, Quantized, Recipe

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
        said = tuple(f"{text}, in {_listed(ids)}." for text, ids in notes.items() if ids)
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
                qdq.rounded(build, build.rename_last(build.name(f"{name}/unrounded")), name, grid)
                build.rename_last(name)

    def _write_product(self, scope: Scope, product: Product, plan: Int8Plan) -> None:
        build, scheme, source = self._build, self._recipe.scheme, product.node.input[0]
        origin, grid = scope.origins[product.places[0]], plan.input_grid(product)
        self.changed.add(origin)
        if grid and not plan.suits_qdq(product):
            qdq.write_integer_product(build, product, grid)
        elif grid:
            if qdq.write_static(build, product, self._on_grid(source, plan), grid):
                self._widened.add(origin)
        # A convolution that finds its range at each run is several times slower than a float one.
        elif scheme == "weight-only" or (scheme == "dynamic" and product.is_conv):
            qdq.write_weight_only(build, product)
        else:
            qdq.write_integer_product(build, product, None)
            if scheme == "int8":
                self._without_ranges.add(origin)

    def _on_grid(self, name: str, plan: Int8Plan) -> str:
        """Return the name of the tensor's rounded form, which all its integer readers share."""
        if name not in self._rounded and (grid := plan.grid_of(name)):
            self._rounded[name] = qdq.rounded(self._build, name, name, grid)
        return self._rounded[name]

    def _write_other(self, scope: Scope, node: Any, origin: OperatorId) -> None:
        if is_table_lookup(scope, node):
            qdq.write_table_lookup(self._build, node, scope.weights[node.input[0]])
            self.changed.add(origin)
            return
        inputs = list(node.input)
        for position, axis in float_only_weights(scope, node).items():
            name = inputs[position]
            inputs[position] = qdq.stored_in_8_bits(self._build, name, scope.weights[name], axis)
            self.changed.add(origin)
        self._build.node_like(node, inputs)


def _listed(ids: Iterable[OperatorId]) -> str:
    names = [f"{index} of subgraph {subgraph}" if subgraph else str(index) for subgraph, index in sorted(ids)]
    return f"operator{'s' * (len(names) > 1)} {', '.join(names)}"
