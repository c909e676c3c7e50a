"""Describes the tensors that a plan publishes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from instrument import TensorGroup, TensorInfo
from runtime.graph.model import Operator, Subgraph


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
    found = [(i, info) for i, info in found if tensors[i].dtype is not None]
    return Taps([i for i, _ in found], TensorGroup([info for _, info in found]))
