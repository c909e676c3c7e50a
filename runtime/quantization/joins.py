"""Finds the joins whose parts cannot share one integer scale, such as a detector's boxes and scores."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from instrument import TensorKey
from runtime.model.graph import Model, Operator, Subgraph
from runtime.quantization.recipe import OperatorId, Range, keyed_tensors

_JOINS = {"CONCATENATION", "PACK", "DYNAMIC_UPDATE_SLICE", "Concat", "ScatterND", "ScatterElements"}
_LAYERS = {"CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV", "BATCH_MATMUL"}
_LAYERS |= {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_STEPS = {"int8": 2**8, "int16": 2**16}
_FEWEST_STEPS = 16
_MOST_LAYERS_IN_A_HEAD = 3


class UnevenJoin(NamedTuple):
    operators: list[OperatorId]
    """The join, and then those that carry its parts further."""
    ratio: float
    """How many times as wide the result's range is as that of its narrowest part."""
    reaches_output: bool


def uneven_joins(model: Model, ranges: Mapping[TensorKey, Range], scheme: str) -> Iterator[UnevenJoin]:
    """Yield each join whose scale would leave one of its parts only a few steps."""
    widths = {
        tensor: max(ranges[key][1], 0) - min(ranges[key][0], 0)
        for key, tensor in keyed_tensors(model)
        if key in ranges and not tensor.element_type.startswith(("int", "uint", "bool"))
    }
    for graph, operator in model.operators():
        if operator.type not in _JOINS or not operator.outputs:
            continue
        parts = [width for i in operator.inputs if i >= 0 and (width := widths.get(graph.tensors[i]))]
        ratio = widths.get(graph.tensors[operator.outputs[0]], 0) / min(parts) if parts else 0
        if ratio and ratio > _STEPS[scheme] / _FEWEST_STEPS:
            real = {index for index, tensor in enumerate(graph.tensors) if tensor in widths}
            carriers = _carriers(graph, operator, real)
            is_last = any(index in graph.outputs for each in carriers for index in each.outputs)
            yield UnevenJoin([(graph.index, each.index) for each in carriers], ratio, is_last)


def _carriers(graph: Subgraph, join: Operator, real: set[int]) -> list[Operator]:
    """Return the join and all that follows it in a model's head. `real` holds the tensors of real numbers.

    Deep inside a model the next layer mixes the parts, so only the way up to that layer is returned.
    """
    layers_before, layers_passed = {join: 0}, dict.fromkeys(join.outputs, 0)
    for operator in graph.operators:
        counts = [layers_passed[index] for index in operator.inputs if index in layers_passed]
        if counts and real.intersection(operator.outputs):
            layers_before[operator] = max(counts)
            layers_passed |= dict.fromkeys(operator.outputs, max(counts) + (operator.type in _LAYERS))
    is_head = max(layers_passed.values()) <= _MOST_LAYERS_IN_A_HEAD
    return [operator for operator, count in layers_before.items() if is_head or not count]
