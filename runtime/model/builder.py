"""Builds a subgraph in code, one operator at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from runtime.model.graph import Array, Operator, Shape, Subgraph, Tensor


class SubgraphBuilder:
    """Methods return tensor indexes. Shapes are given, not inferred; -1 marks an axis that may vary."""

    def __init__(self, index: int = 0) -> None:
        self._index = index
        self.tensors: list[Tensor] = []
        self._operators: list[Operator] = []
        self._inputs: list[int] = []

    def add(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def tensor(self, shape: Shape, element_type: str = "float32", name: str = "", **fields: Any) -> int:
        declared = tuple(1 if size < 0 else size for size in shape)
        name = name or f"tensor_{self._index}_{len(self.tensors)}"
        return self.add(Tensor(name, element_type, declared, shape if -1 in shape else None, **fields))

    def input(self, shape: Shape, element_type: str = "float32", name: str = "", **fields: Any) -> int:
        self._inputs.append(self.tensor(shape, element_type, name, **fields))
        return self._inputs[-1]

    def operator(
        self, type: str, inputs: Sequence[int | Array], outputs: Sequence[int], **fields: Any
    ) -> None:
        """Add an operator. An array among `inputs` becomes a constant, and `fields` go to `Operator`."""
        indexes = [
            self.add(Tensor.constant(f"constant_{self._index}_{len(self.tensors)}", i))
            if isinstance(i, np.ndarray)
            else i
            for i in inputs
        ]
        self._operators.append(Operator(len(self._operators), type, tuple(indexes), tuple(outputs), **fields))

    def apply(
        self,
        type: str,
        inputs: Sequence[int | Array],
        shape: Shape,
        options_type: str = "",
        *,
        element_type: str = "float32",
        name: str = "",
        **options: Any,
    ) -> int:
        """Add an operator with one output of this shape, and return that output."""
        output = self.tensor(shape, element_type, name)
        self.operator(type, inputs, [output], options=options, options_type=options_type)
        return output

    def build(self, *outputs: int) -> Subgraph:
        tensors, operators = tuple(self.tensors), tuple(self._operators)
        return Subgraph(self._index, tensors, operators, tuple(self._inputs), outputs)
