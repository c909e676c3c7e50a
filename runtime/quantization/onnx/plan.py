"""Decides which nodes of a graph compute in integers, and which tensors are held as integers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from runtime.quantization.onnx.float_graph import attribute, standard_type
from runtime.quantization.onnx.products import Grid, Product, Scope, foldings, grid_for, product_at
from runtime.quantization.recipe import Range, Recipe

_MOVING_TYPES = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice")
COMPUTING_TYPES = ("Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool", "Sigmoid", "LeakyRelu")


class Int8Plan:
    """Without ranges it holds only the products, with all that can be folded into them."""

    def __init__(self, scope: Scope, recipe: Recipe, ranges: Mapping[str, Range]) -> None:
        self._scope, self._recipe, self._ranges = scope, recipe, ranges
        self.products: dict[int, Product] = {}
        """By the place of the last node that is folded in."""
        self.held: dict[str, Grid] = {}
        """The results that are rounded to integers for all their readers."""
        self.between: set[int] = set()
        """The places of the nodes without weights that compute in integers."""
        for place in range(len(scope.nodes)):
            if product := product_at(scope, place):
                self._add_product(product)
        self._rounded_inputs = {p.node.input[0] for p in self.products.values() if self.input_grid(p)}
        self._add_nodes_between()
        # Moving integers loses nothing. Left to find that out itself, onnxruntime aborts if an If reads them.
        for node in scope.nodes:
            if self._moves_integers(node):
                self.held[node.output[0]] = self.held[node.input[0]]

    def input_grid(self, product: Product) -> Grid | None:
        """Return None if the ranges are too few for the product to have fixed scales."""
        if product.is_conv and not self._ending(product.result):
            return None
        return self.grid_of(product.node.input[0])

    def grid_of(self, name: str) -> Grid | None:
        return self.held.get(name) or (grid_for(*self._ranges[name]) if name in self._ranges else None)

    def suits_qdq(self, product: Product) -> bool:
        """Whether onnxruntime makes an integer kernel of its QDQ form, which depends on what reads it."""
        if product.is_conv:
            return True
        scope, result = self._scope, product.result
        readers = [scope.nodes[place] for place in scope.readers[result]]
        kinds = {standard_type(node) for node in readers}
        if product.node.op_type == "MatMul" and (product.bias is not None or "Add" in kinds):
            return False  # it would merge the two into a float Gemm
        has_one_reader = scope.only_reader(result) is not None
        if kinds & {"Relu", "Clip"}:
            after = readers[0].output[0]
            is_dropped = after in self._rounded_inputs and scope.only_reader(after) is not None
            return has_one_reader and kinds == {"Relu"} and is_dropped
        return has_one_reader or result not in self._rounded_inputs

    def _is_kept(self, place: int) -> bool:
        return self._scope.origins[place] in self._recipe.keep_float

    def _add_product(self, alone: Product) -> None:
        choices = list(foldings(self._scope, alone, self._recipe))
        if any(map(self._is_kept, choices[-1].places)):
            return
        # Only an integer convolution has to round its result. The others lose less by giving floats.
        with_range = [choice for choice in choices if alone.is_conv and self._ending(choice.result)]
        product = (with_range or choices)[-1]
        self.products[product.places[-1]] = product
        if self.input_grid(product) and with_range and (ending := self._ending(product.result)):
            self.held[ending[0]] = ending[1]

    def _ending(self, result: str) -> tuple[str, Grid] | None:
        """Return the tensor to round: the result, or its activation if rounding can do that work."""
        bounds, reader = self._ranges.get(result), self._scope.only_reader(result)
        if reader is not None and not self._is_kept(reader):
            node = self._scope.nodes[reader]
            if (ceiling := self._ceiling(node)) and (after := self._ranges.get(node.output[0], bounds)):
                return node.output[0], grid_for(0, min(after[1], ceiling))
        return (result, grid_for(*bounds)) if bounds else None

    def _ceiling(self, node: Any) -> float | None:
        """Return the largest result of a node that only clips, from zero up."""
        if standard_type(node) != "Clip":
            return float("inf") if standard_type(node) == "Relu" else None
        low_name, high_name = [*node.input, "", ""][1:3]
        low, high = self._scope.weights.get(low_name), self._scope.weights.get(high_name)
        if low is None or low.item() != 0 or (high_name and (high is None or high.item() <= 0)):
            return None
        return float("inf") if high is None else float(high.item())

    def _add_nodes_between(self) -> None:
        """Add those that lead from integers to a convolution. Elsewhere they would only add noise."""
        folded = {place for product in self.products.values() for place in product.places}
        wanted = {p.node.input[0] for p in self.products.values() if p.is_conv and self.input_grid(p)}
        found = []
        for place, node in enumerate(self._scope.nodes):
            if place in folded or self._is_kept(place):
                continue
            if ending := self._integer_ending(node, wanted):
                self.held[ending[0]] = ending[1]
                found.append((place, ending[0]))
        for place, result in reversed(found):
            if result in wanted:
                wanted.update(self._scope.nodes[place].input)
                self.between.add(place)
            else:
                del self.held[result]

    def _moves_integers(self, node: Any) -> bool:
        return standard_type(node) in _MOVING_TYPES and len(node.output) == 1 and node.input[0] in self.held

    def _integer_ending(self, node: Any, rounded_anyway: set[str]) -> tuple[str, Grid] | None:
        kind = standard_type(node)
        if self._moves_integers(node):
            return node.output[0], self.held[node.input[0]]
        floats = {name for name in node.input if name not in self.held}
        if kind not in COMPUTING_TYPES or floats == set(node.input) or not floats <= rounded_anyway:
            return None
        if attribute(node, "ceil_mode") or attribute(node, "dilations"):  # the integer pool gets these wrong
            return None
        return self._ending(node.output[0])
