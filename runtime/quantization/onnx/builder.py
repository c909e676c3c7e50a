"""Makes nodes and constants for a model, under names that clash with none of its own."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from runtime.model.graph import Array
from runtime.quantization.onnx.float_graph import fresh_name


class Builder:
    def __init__(self, taken: Iterable[str]) -> None:
        self.nodes: list[Any] = []
        """Those of the graph that is being written."""
        self.constants: dict[str, Array] = {}
        self._taken = set(taken)
        self._by_content: dict[object, str] = {}

    def name(self, wanted: str) -> str:
        return fresh_name(wanted, self._taken)

    def constant(self, wanted: str, values: object, dtype: Any = None) -> str:
        """Return the name of a constant. Equal ones are stored once, so shared weights stay shared."""
        array = np.asarray(values, dtype, order="C")
        key = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        if key not in self._by_content:
            self._by_content[key] = self.name(wanted)
            self.constants[self._by_content[key]] = array
        return self._by_content[key]

    def node(self, kind: str, inputs: Sequence[str], wanted: str, **attributes: object) -> str:
        """Add a node, and return the name of its result."""
        from onnx import helper

        result = self.name(wanted)
        self.nodes.append(helper.make_node(kind, inputs, [result], result, **attributes))
        return result

    def node_like(self, original: Any, inputs: Sequence[str]) -> None:
        """Add a copy of a node, with other inputs."""
        node = type(original)()
        node.CopyFrom(original)
        node.input[:] = inputs
        self.nodes.append(node)

    def as_float(self, name: str) -> str:
        from onnx import TensorProto

        return self.node("Cast", [name], f"{name}/float", to=TensorProto.FLOAT)

    def rename_last(self, name: str) -> str:
        """Give the result of the newest node this very name."""
        self.nodes[-1].output[0] = name
        return name
