"""Decides, for the schemes int8 and int16, which operators of a subgraph are integer, and their ranges."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from runtime.model.graph import Operator, Subgraph
from runtime.quantization.litert.islands import is_unfit, masking, steep
from runtime.quantization.litert.kernels import KERNELS, Scaling, has_kernel, is_stored, operands_of
from runtime.quantization.litert.scales import range_of
from runtime.quantization.ranges import Range

_BLANK = (0.0, 0.0)
_UNKNOWN = (-1.0, 1.0)
_UNSEEN_MASK = (-1e4, 0.0)
_COPYING = (Scaling.KEPT, Scaling.JOINED)


class Plan(NamedTuple):
    integer: set[Operator]
    ranges: dict[int, Range]
    """By tensor index, the range that its integer form should hold."""
    masking: set[Operator]
    """The operators that stay in float because of an attention mask."""
    unfit: set[Operator]
    """The others that stay in float because of their ranges."""
    blank: list[Operator]
    """The integer operators with an input that was zero throughout calibration."""


def planned(
    subgraph: Subgraph,
    recorded: Mapping[str, Range],
    scheme: str,
    kept: Collection[Operator],
    float_io: bool,
) -> Plan:
    """`recorded` holds the computed tensors' ranges by name, and `kept` the operators to leave in float."""
    ranges = {}
    for index, tensor in enumerate(subgraph.tensors):
        if is_stored(subgraph, index) and tensor.data is not None:
            ranges[index] = range_of(tensor.data)
        elif tensor.element_type == "float32":
            ranges[index] = recorded.get(tensor.name, _BLANK)
    with_masks, masks = masking(subgraph, ranges)
    able = {op for op in subgraph.operators if op not in kept and has_kernel(subgraph, op, scheme)}
    unfit = able & steep(subgraph, ranges) | {op for op in able if is_unfit(op, ranges, scheme)}
    integer = able - with_masks - unfit
    integer -= _idle_copies(subgraph, integer, float_io)
    ranges.update({index: _UNSEEN_MASK for index in masks if ranges[index] == _BLANK})
    blank = _fill_blanks(subgraph, ranges, integer)
    _adopt_joined_ranges(subgraph, ranges, integer)
    return Plan(integer, ranges, with_masks & able, unfit - with_masks, blank)


def _idle_copies(subgraph: Subgraph, integer: set[Operator], float_io: bool) -> set[Operator]:
    """Return the operators that only pass values on, from float to float. Rounding those gains nothing."""
    copies = [op for op in subgraph.operators if op in integer and KERNELS[op.type].scaling in _COPYING]
    idle = set(copies)
    working = integer - idle
    made = {index for op in working for index in op.outputs} | {*(() if float_io else subgraph.inputs)}
    read = {index for op in working for index in op.inputs} | {*(() if float_io else subgraph.outputs)}
    for operator in copies:
        if made.issuperset(i for i in operands_of(operator) if not subgraph.tensors[i].is_constant):
            idle.discard(operator)
            made.update(operator.outputs)
    for operator in reversed(copies):
        if read.intersection(operator.outputs):
            idle.discard(operator)
            read.update(operator.inputs)
    return idle


def _fill_blanks(subgraph: Subgraph, ranges: dict[int, Range], integer: set[Operator]) -> list[Operator]:
    """Any scale holds zeros, but the kernels around them fail unless it is like their other scales."""
    blank = []
    results = [index for operator in subgraph.operators for index in operator.outputs]
    for index in reversed([*subgraph.inputs, *results]):
        if ranges.get(index) == _BLANK:
            readers = [op for op in subgraph.consumers.get(index, ()) if op in integer]
            largest = min((max(map(abs, ranges[op.outputs[0]])) for op in readers), default=0)
            ranges[index] = (-largest, largest) if largest else _UNKNOWN
            if 0 not in subgraph.tensors[index].shape:
                blank += readers
    return blank


def _adopt_joined_ranges(subgraph: Subgraph, ranges: dict[int, Range], integer: set[Operator]) -> None:
    """Make a tensor that only goes into a concatenation, or the like, in the scale that it needs there."""
    adopted: set[int] = set()
    for operator in reversed(subgraph.operators):
        if operator not in integer or len(operator.outputs) != 1:
            continue
        scaling, (result,) = KERNELS[operator.type].scaling, operator.outputs
        if scaling is Scaling.JOINED or (scaling is Scaling.KEPT and result in adopted):
            for index in operands_of(operator):
                is_private = len(subgraph.consumers[index]) == 1 and index not in subgraph.outputs
                if is_private and index in subgraph.producers:
                    ranges[index] = ranges[result]
                    adopted.add(index)
