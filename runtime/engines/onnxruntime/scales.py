"""Finds the scales and zero points of an ONNX model's tensors, which the file keeps as inputs of nodes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from runtime.engines.onnxruntime.dataflow import Dataflow
from runtime.graph.model import ABSENT, Array, OnnxModel, Quantization, Subgraph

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
