"""Counts how much of a quantized ONNX file is integer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from runtime.model.onnx_weights import all_graphs
from runtime.quantization.recipe import IntegerShare

_QUANTIZING_TYPES = ("QuantizeLinear", "DynamicQuantizeLinear")
_INTEGER_TYPES = ("MatMulInteger", "ConvInteger")
_FLOAT_RESULT_TYPES = ("MatMul", "Gemm")
_ACTIVATION_TYPES = ("Relu", "Clip")


def integer_share(content: bytes) -> IntegerShare:
    import onnx

    graphs = list(all_graphs(onnx.load_model_from_string(content).graph))
    stored = {t.name: t for graph in graphs for t in graph.initializer}
    types = {name: onnx.helper.tensor_dtype_to_np_dtype(t.data_type) for name, t in stored.items()}
    eight_bit = {name for name, dtype in types.items() if dtype.name in ("int8", "uint8")}
    nodes = [node for graph in graphs for node in graph.node]
    dequantized = {node.input[0] for node in nodes if node.op_type == "DequantizeLinear"}
    settings = {name for node in nodes if node.op_type.endswith("uantizeLinear") for name in node.input[1:]}
    sizes = {
        name: math.prod(t.dims) * types[name].itemsize for name, t in stored.items() if name not in settings
    }
    integer_bytes = sum(size for name, size in sizes.items() if name in eight_bit or name in dequantized)
    float_bytes = sum(size for name, size in sizes.items() if types[name].kind == "f")
    verdicts = list(_verdicts(nodes, set(stored), eight_bit))
    return IntegerShare(len(verdicts), sum(verdicts), integer_bytes + float_bytes, integer_bytes)


def _verdicts(nodes: list[Any], constants: set[str], integers: set[str]) -> Iterator[bool]:
    """Yield whether it is integer, for each node that does more than convert or compute a constant."""
    rounded = {node.input[0] for node in nodes if node.op_type == "QuantizeLinear"}
    rounded |= {n.input[0] for n in nodes if n.op_type in _ACTIVATION_TYPES and n.output[0] in rounded}
    on_grid = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    row_indices: set[str] = set()
    converting: set[str] = set()
    fused: set[str] = set()
    for node in nodes:
        kind, inputs = node.op_type, [name for name in node.input if name]
        if kind == "Constant" or (inputs and constants.issuperset(inputs)):
            constants.update(node.output)
        elif kind in _INTEGER_TYPES or (kind == "Gather" and inputs[0] in integers):
            converting.update(node.output)
            row_indices.add(inputs[1])
            yield True
        elif kind in _QUANTIZING_TYPES:
            converting.update(node.output[1:])
        elif kind in ("Cast", "Mul") and inputs[0] in converting:
            converting.update(node.output if kind == "Cast" or inputs[1] in converting else ())
        elif kind == "Gather" and inputs[1] in row_indices and node.output[0].endswith("/scale"):
            continue
        elif kind != "DequantizeLinear" and not (kind in _ACTIVATION_TYPES and inputs[0] in fused):
            data = inputs[:1] if kind in ("Reshape", "Squeeze", "Unsqueeze", "Slice") else inputs
            gives_integers = kind in _FLOAT_RESULT_TYPES or rounded.issuperset(node.output)
            is_integer = bool(data) and on_grid.issuperset(data) and gives_integers
            fused.update(rounded.intersection(node.output) if is_integer else ())
            yield is_integer
