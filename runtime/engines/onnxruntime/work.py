"""Describes what one call of a kernel does, from its shapes and the node of the file that it stands for."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from runtime.graph.model import Operator, Shape, Subgraph
from runtime.graph.work import computing_type, onnx_multiply_adds

_NUMPY_NAMES = {"float": "float32", "double": "float64"}
_QUANTIZING_TYPES = "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"


class Work:
    """Made once for a kernel, and asked for each new set of shapes."""

    def __init__(self, type: str, name: str, subgraph: Subgraph | None, index: int) -> None:
        """`index` is that of its node in `subgraph`, or negative if it stands for none."""
        self._type, self._is_blocked = type, "_nchwc" in name
        node = subgraph.operators[index] if subgraph and index >= 0 else None
        self._equation = node.options.get("equation", "") if node else ""
        self._filters = _filters_of(subgraph, node) if subgraph and node else None

    def multiply_adds(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> int:
        """The zeros with which the blocked layout pads the channels are not counted."""
        if "Conv" in self._type and inputs and outputs:
            if self._filters and self._is_blocked:
                return outputs[0][0] * prod(outputs[0][2:]) * prod(self._filters)
            given = inputs[_filters_position(self._type) :][:1]
            inputs = [inputs[0], *([self._filters] if self._filters else given)]
        return onnx_multiply_adds(self._type, inputs, outputs, self._equation)

    def dtype(self, input_types: Sequence[str], output_types: Sequence[str]) -> str:
        """The types may be named as by onnxruntime or as by numpy."""
        name = "int8" if self._type in _QUANTIZING_TYPES else computing_type(input_types, output_types)
        return _NUMPY_NAMES.get(name, name)


def _filters_of(subgraph: Subgraph, node: Operator) -> Shape | None:
    """Return the shape of a convolution's weights if the file fixes it, since a profile may lack them."""
    for index in node.inputs[_filters_position(node.type) :][:1] if "Conv" in node.type else ():
        tensor = subgraph.tensors[index]
        if tensor.has_rank and tensor.shape_signature is None:
            return tensor.shape
    return None


def _filters_position(type: str) -> int:
    return 3 if type.startswith("QLinear") else 1
