"""Describes the tensors that a plan publishes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from instrument import TensorGroup, TensorInfo
from runtime.model.graph import Operator, Subgraph

_QUANTIZING, _DEQUANTIZING = ("QUANTIZE", "QuantizeLinear"), ("DEQUANTIZE", "DequantizeLinear")


class Taps(NamedTuple):
    tensors: list[int]
    group: TensorGroup


def taps_of(subgraph: Subgraph, operators: Iterable[Operator], *, with_inputs: bool = False) -> Taps:
    """Describe the operators' outputs, and the subgraph's inputs if asked, that numpy can hold."""
    number, tensors = subgraph.index, subgraph.tensors
    found = [
        (i, TensorInfo(tensors[i].name, number, position, TensorInfo.INPUT, id=(number, i)))
        for position, i in enumerate(subgraph.inputs if with_inputs else ())
    ]
    for operator in operators:
        reads = tuple((number, i) for i in operator.inputs)
        for position, i in enumerate(operator.outputs):
            place = number, operator.index, position
            found.append((i, TensorInfo(tensors[i].name, *place, operator.type, id=(number, i), reads=reads)))
    found = [(i, _with_quantization(subgraph, i, info)) for i, info in found if tensors[i].dtype is not None]
    return Taps([i for i, _ in found], TensorGroup([info for _, info in found]))


def _with_quantization(subgraph: Subgraph, index: int, info: TensorInfo) -> TensorInfo:
    """Add the scale and zero point, if the tensor has one pair for all its values."""
    tensor, quantization = subgraph.tensors[index], subgraph.tensors[index].quantization
    if quantization is None or quantization.scale.size != 1 or "int" not in tensor.element_type:
        return info
    producer = subgraph.producers.get(index)
    floats = [producer.inputs[0]] if producer and producer.type in _QUANTIZING else []
    floats += [op.outputs[0] for op in subgraph.consumers.get(index, ()) if op.type in _DEQUANTIZING]
    return replace(
        info,
        scale=float(quantization.scale.item()) or None,
        zero_point=int(quantization.zero_point.flat[0]) if quantization.zero_point.size else 0,
        stands_for=tuple(subgraph.tensors[i].name for i in floats),
    )
