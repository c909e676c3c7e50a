"""The shapes that an operator had in a timed run."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from instrument import OperatorInfo
from runtime.engines.litert.clock import Node
from runtime.engines.litert.interpreter import ENGINE_ERRORS, Interpreter
from runtime.model.graph import ABSENT, Array, Model, Operator, Shape, Subgraph
from runtime.stepwise.job import describe_operator


class RunShapes:
    """Notes the shapes at the borders of a run's nodes at once, and works out the others when asked.

    LiteRT does not update the tensors inside a partition. If the borders are not as the file declares, we
    have an interpreter without XNNPACK size them. That one shares the weights, never runs, and is dropped
    afterwards.
    """

    def __init__(self, model: Model, content: bytes | Path, wrapper: object, nodes: set[Node]) -> None:
        self._model, self._content = model, content
        self._borders: dict[int, dict[int, Shape]] = {}
        self._infos: dict[Operator, OperatorInfo] = {}
        for node in nodes:
            subgraph = model.subgraphs[node.subgraph]
            borders = self._borders.setdefault(node.subgraph, {})
            for tensor in (*subgraph.inputs, *_border_of(subgraph, node.operators)):
                if tensor not in borders:
                    borders[tensor] = _shape_of(wrapper, tensor, node.subgraph)

    def describe(self, subgraph: Subgraph, operator: Operator, backend: str) -> OperatorInfo:
        if operator not in self._infos:
            shapes = self._shapes[subgraph.index]
            used = {*operator.inputs, *operator.outputs} & shapes.keys()
            values = {i: _stand_in(shapes[i], subgraph.tensors[i].dtype) for i in used}
            self._infos[operator] = describe_operator(subgraph, operator, backend, values)
        return self._infos[operator]

    @cached_property
    def _shapes(self) -> dict[int, dict[int, Shape]]:
        return {
            index: self._inside(self._model.subgraphs[index]) | known
            for index, known in self._borders.items()
        }

    def _inside(self, subgraph: Subgraph) -> dict[int, Shape]:
        borders = self._borders[subgraph.index]
        if all(subgraph.tensors[tensor].shape == shape for tensor, shape in borders.items()):
            return {}
        with suppress(*ENGINE_ERRORS):
            interpreter = Interpreter(self._content, threads=1, use_xnnpack=False)
            for tensor in subgraph.inputs:
                sizes = np.array(borders[tensor], np.int32)
                interpreter.wrapper.ResizeInputTensor(tensor, sizes, False, subgraph.index)
            interpreter.wrapper.AllocateTensors(subgraph.index)
            return {i: _shape_of(interpreter.wrapper, i, subgraph.index) for i in subgraph.producers}
        return {}


def _border_of(subgraph: Subgraph, positions: Sequence[int]) -> list[int]:
    """Return the tensors that enter or leave these operators, but for constants."""
    inside = {subgraph.operators[position] for position in positions}
    read = {
        i
        for operator in inside
        for i in operator.inputs
        if i != ABSENT and not subgraph.tensors[i].is_constant
    }
    made = {i for operator in inside for i in operator.outputs}
    left = [
        i for i in made if i in subgraph.outputs or not inside.issuperset(subgraph.consumers.get(i, [None]))
    ]
    return [*(read - made), *left]


def _shape_of(wrapper: object, tensor: int, subgraph: int) -> Shape:
    return tuple(wrapper.TensorSize(tensor, subgraph).tolist())  # type: ignore[attr-defined]


def _stand_in(shape: Shape, dtype: np.dtype[np.generic] | None) -> Array:
    """Make an array of this shape and size that takes no memory."""
    return np.broadcast_to(np.zeros((), dtype or np.uint8), shape)
