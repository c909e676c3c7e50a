"""Which nodes of a graph of an ONNX file feed which, and the scales that its tensors get from them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from runtime.model.graph import ABSENT, Array, OnnxModel, Operator, Quantization, Subgraph, Tensor

_PLACE_OF_OUTPUT_SCALE = {
    "QuantizeLinear": 1,
    "QLinearAdd": 6,
    "QLinearAveragePool": 3,
    "QLinearConcat": 0,
    "QLinearConv": 6,
    "QLinearGlobalAveragePool": 3,
    "QLinearLeakyRelu": 3,
    "QLinearMatMul": 6,
    "QLinearMul": 6,
    "QLinearSigmoid": 3,
    "QLinearSoftmax": 3,
    "QGemm": 7,
}
"""Among a node's inputs. The zero point is the next one."""


class Dataflow:
    """Nodes go by their indexes in the file. Those that compute only constants have no edges."""

    def __init__(self, model: OnnxModel, subgraph: Subgraph) -> None:
        self.subgraph, self.operators = subgraph, subgraph.operators
        self.names = model.node_names[subgraph.index]
        unfolded = [operator.index for operator in self.operators if operator.type != "Constant"]
        self.loaded = model.ort_numbering.get(subgraph.index, unfolded)
        """The nodes in the order in which onnxruntime numbers them."""
        self.makers = {subgraph.tensors[i].name: op.index for op in self.operators for i in op.outputs}
        """The node that makes each tensor, by the tensor's name."""
        self.varying_inputs: dict[int, int] = {}
        """For each node that depends on the request, how many of its inputs do."""
        self.feeders: list[list[int]] = [[] for _ in self.operators]
        self.readers: list[list[int]] = [[] for _ in self.operators]
        self._stored = model.constant_names
        constants = set(model.constant_names)
        for operator in self.operators:
            varying = [name for name in names_read(model, subgraph, operator) if name not in constants]
            if not varying:
                constants.update(subgraph.tensors[i].name for i in operator.outputs)
                continue
            self.varying_inputs[operator.index] = len(varying)
            for feeder in dict.fromkeys(self.makers[name] for name in varying if name in self.makers):
                self.feeders[operator.index].append(feeder)
                self.readers[feeder].append(operator.index)

    def matrices(self, node: int) -> list[Tensor]:
        """Return the weights of two or more axes that a node reads."""
        inputs = (self.subgraph.stored_input(i) for i in self.operators[node].inputs if i >= 0)
        return [
            tensor for tensor in inputs if tensor and tensor.name in self._stored and len(tensor.shape) > 1
        ]

    def windows(self, positions: Mapping[int, int], count: int) -> tuple[list[int], list[int]]:
        """Bound when each node's work was done, given the positions at which some of `count` kernels ran.

        The first list has the position of each node's last ancestor, the second that of its first descendant.
        """
        after, before = [-1] * len(self.operators), [count] * len(self.operators)
        for node in self.varying_inputs:
            after[node] = max((positions.get(i, after[i]) for i in self.feeders[node]), default=-1)
        for node in reversed(self.varying_inputs):
            before[node] = min((positions.get(i, before[i]) for i in self.readers[node]), default=count)
        return after, before

    def relatives(self, nodes: list[int]) -> dict[int, tuple[int, int]]:
        """Count, for each of these nodes, its ancestors and its descendants among them."""
        bits = {node: 1 << place for place, node in enumerate(nodes)}
        above, below = [0] * len(self.operators), [0] * len(self.operators)
        for node in self.varying_inputs:
            for feeder in self.feeders[node]:
                above[node] |= above[feeder] | bits.get(feeder, 0)
        for node in reversed(self.varying_inputs):
            for reader in self.readers[node]:
                below[node] |= below[reader] | bits.get(reader, 0)
        return {node: (above[node].bit_count(), below[node].bit_count()) for node in nodes}


def names_read(model: OnnxModel, subgraph: Subgraph, operator: Operator) -> Iterator[str]:
    """Yield the names of a node's inputs, and of what its branches or body read from around them."""
    yield from (subgraph.tensors[i].name for i in operator.inputs if i >= 0)
    for inner in (model.subgraphs[index] for index in operator.called_subgraphs):
        own = {inner.tensors[i].name for i in (*inner.inputs, *inner.producers)}
        read = [name for node in inner.operators for name in names_read(model, inner, node)]
        yield from {*read, *(inner.tensors[i].name for i in inner.outputs)} - own


def quantized_activations(model: OnnxModel) -> dict[int, tuple[int, ...]]:
    """Map each quantized tensor of the main graph that is no weight to its scale and zero point tensors."""
    source, found = model.subgraphs[0], {}
    nodes = [op for op in source.operators if op.type in (*_PLACE_OF_OUTPUT_SCALE, "DequantizeLinear")]
    varying = Dataflow(model, source).varying_inputs if nodes else {}
    for node in nodes:
        tensor = node.inputs[0] if node.type == "DequantizeLinear" else node.outputs[0]
        place = _PLACE_OF_OUTPUT_SCALE.get(node.type, 1)
        if node.index in varying and (
            pair := tuple(i for i in node.inputs[place : place + 2] if i != ABSENT)
        ):
            found[tensor] = pair
    return found


def with_quantization(model: OnnxModel) -> Subgraph:
    """Return the main graph, with `quantization` set on each tensor that has one constant scale."""
    source, pairs = model.subgraphs[0], quantized_activations(model)
    if not pairs:
        return source
    scalars, tensors = _stored_scalars(model), list(source.tensors)
    for index, pair in pairs.items():
        values = [scalars[tensors[i].name] for i in pair if tensors[i].name in scalars]
        scale, zero_point, *_ = *values, np.zeros(1, np.uint8), np.zeros(1, np.uint8)
        if len(values) == len(pair) and zero_point.dtype.kind in "iu":
            type = tensors[index].element_type.replace("unknown", zero_point.dtype.name)
            quantization = Quantization(scale, zero_point)
            tensors[index] = replace(tensors[index], element_type=type, quantization=quantization)
    return replace(source, tensors=tuple(tensors))


def _stored_scalars(model: OnnxModel) -> dict[str, Array]:
    import onnx

    graph = onnx.load_model_from_string(model.file.read()).graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            stored[node.output[0]] = node.attribute[0].t
    return {
        name: onnx.numpy_helper.to_array(tensor, str(model.file.folder or "")).reshape(1)
        for name, tensor in stored.items()
        if np.prod(tensor.dims) == 1
    }
