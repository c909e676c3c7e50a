"""Decides, for the schemes int8 and int16, which operators of a subgraph are integer, and their ranges.

An operator that has an integer kernel stays in float if no integer tensor can hold its numbers.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from runtime.model.graph import Operator, Subgraph
from runtime.quantization.litert.kernels import (
    FIXED_INT8_SCALES,
    FIXED_INT16_SCALE,
    KERNELS,
    LAYERS,
    Scaling,
    has_kernel,
    is_stored,
    operands_of,
    range_of,
)
from runtime.quantization.recipe import Range

_LARGEST = 1e15
"""Past this a number stands for infinity, and the product of two scales may not fit a float."""
_MASKING_SCORE = -30.0
"""A softmax gives no weight at all to a score that is this much lower than the others."""
_WIDEST_STEEP_RATIO = 32
_STEEP_OPERANDS = {"SQRT": 0, "RSQRT": 0, "LOG": 0, "DIV": 1}
"""For the operators that are steep or infinite at zero, the position of the input that this holds for."""
_SMALLEST_SCORE = 1e-3
_FEWEST_FIXED_STEPS = 16
"""A result that spans fewer steps of the scale that its kernel dictates is mostly rounding noise."""
_CARRIERS = {"ADD", "SUB", "MUL", "DIV", "CAST", "SOFTMAX"} | {
    name for name, kernel in KERNELS.items() if kernel.scaling in (Scaling.KEPT, Scaling.JOINED)
}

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
    with_masks, masks = _masking(subgraph, ranges)
    able = {op for op in subgraph.operators if op not in kept and has_kernel(subgraph, op, scheme)}
    unfit = able & _steep(subgraph, ranges) | {op for op in able if _is_unfit(op, ranges, scheme)}
    integer = able - with_masks - unfit
    integer -= _idle_copies(subgraph, integer, float_io)
    ranges.update({index: _UNSEEN_MASK for index in masks if ranges[index] == _BLANK})
    blank = _fill_blanks(subgraph, ranges, integer)
    _adopt_joined_ranges(subgraph, ranges, integer)
    return Plan(integer, ranges, with_masks & able, unfit - with_masks, blank)


def _is_unfit(operator: Operator, ranges: Mapping[int, Range], scheme: str) -> bool:
    """Tell whether the ranges of its tensors, by index, rule out the operator's integer kernel."""
    bounds = [ranges[index] for index in operator.inputs + operator.outputs if index in ranges]
    if not all(low >= -_LARGEST and high <= _LARGEST for low, high in bounds):
        return True
    if KERNELS[operator.type].scaling is Scaling.FIXED:
        step = FIXED_INT8_SCALES[operator.type][0] if scheme == "int8" else FIXED_INT16_SCALE[0]
        if max(map(abs, ranges[operator.outputs[0]])) < _FEWEST_FIXED_STEPS * step:
            return True
    if operator.type == "SOFTMAX":  # its kernel ends the process if the steps are too fine
        low, high = ranges[operator.inputs[0]]
        return bool(max(-low, high) * operator.options.get("beta", 0) < _SMALLEST_SCORE)
    return False


def _steep(subgraph: Subgraph, ranges: Mapping[int, Range]) -> set[Operator]:
    """Return the roots, logarithms and divisions of values near zero, and what computes those values.

    Rounding such a value to zero, as happens to a small variance, gives infinity or makes the kernel fail.
    """
    found: set[Operator] = set()
    delicate: set[int] = set()
    for operator in reversed(subgraph.operators):
        if delicate.intersection(operator.outputs) and operator.type not in LAYERS:
            near_zero = [
                i for i in operator.inputs if i in ranges and ranges[i][0] >= 0 and _nears_zero(ranges[i])
            ]
        elif operator.type in _STEEP_OPERANDS:
            index = operator.inputs[_STEEP_OPERANDS[operator.type]]
            if index not in ranges or not _nears_zero(ranges[index]):
                continue
            near_zero = [index]
        else:
            continue
        found.add(operator)
        delicate.update(near_zero)
    return found


def _nears_zero(bounds: Range) -> bool:
    low, high = bounds
    return low * _WIDEST_STEEP_RATIO <= high and high * _WIDEST_STEEP_RATIO >= low


def _masking(subgraph: Subgraph, ranges: Mapping[int, Range]) -> tuple[set[Operator], set[int]]:
    """Return the operators that make attention masks and take them to a softmax, and the masks.

    A mask is so far below the scores that a scale which holds both leaves the scores a step or two.
    """
    before_softmax: set[Operator] = set()
    for operator in reversed(subgraph.operators):
        readers = (reader for index in operator.outputs for reader in subgraph.consumers.get(index, ()))
        if operator.type == "SOFTMAX" or (operator.type in _CARRIERS and before_softmax & {*readers}):
            before_softmax.add(operator)
    masks: set[int] = set()
    masked: set[int] = set()
    found: set[Operator] = set()
    for operator in subgraph.operators:
        if operator in before_softmax:
            own = _masks_of(subgraph, operator, ranges)
            masks.update(own)
            if own or masked.intersection(operator.inputs):
                found.add(operator)
                masked.update(() if operator.type == "SOFTMAX" else operator.outputs)
    sources = set(masks)
    for operator in reversed(subgraph.operators):
        if operator in before_softmax and sources.intersection(operator.outputs):
            found.add(operator)
            sources.update(operator.inputs)
    return found, masks


def _masks_of(subgraph: Subgraph, operator: Operator, ranges: Mapping[int, Range]) -> list[int]:
    if operator.type not in ("ADD", "SUB", "SELECT", "SELECT_V2"):
        return []
    first, second = operands_of(operator)
    if first not in ranges or second not in ranges:
        return []
    masks = []
    for position, (index, other) in enumerate([(first, second), (second, first)]):
        low, high = ranges[index]
        if position and operator.type == "SUB":
            low, high = -high, -low
        # Ranges leave out infinities, so a mask of 0 and -inf is recorded as all zeros.
        is_blank = low == high == 0 and not subgraph.tensors[index].is_constant
        spread = ranges[other][1] - ranges[other][0]
        if is_blank or low < min(_MASKING_SCORE, -2 * spread, -4 * high):
            masks.append(index)
    return masks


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
