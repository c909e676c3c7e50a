"""Rewrites a LiteRT subgraph to compute in int8 or int16, or only to store smaller weights.

A tensor stays at its index in the type that its operator makes. Each reader, and each output of the
subgraph, then asks for the form that it needs, so no reader can change what another one gets.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from runtime.model.graph import ABSENT, Array, Operator, Subgraph, Tensor
from runtime.quantization.litert import kernels
from runtime.quantization.litert.editing import Editor, with_input
from runtime.quantization.litert.kernels import (
    LAYERS,
    WEIGHTS_POSITION,
    Grid,
    Scaling,
    channel_scales,
    is_stored,
    per_channel,
    symmetric_grid,
)
from runtime.quantization.litert.plan import Plan

_LARGEST_GAIN = 100
"""Kernels fail if one step of an operand is over 128 steps of the result, or 256 for some of them."""
_BIASES = {"int8": ("int32", 2.0**30), "int16": ("int64", 2.0**40)}
"""For each scheme, the biases' type, and the most steps that leave room for the sum of products."""

_GATHERS = ("GATHER", "GATHER_ND")
_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
_LSTM_WEIGHTS = (*range(1, 12), 16)
"""The positions of its input, recurrent, peephole and projection weights, which must all have one type."""
_WITH_WEIGHTS = (_LSTM, *LAYERS, *_GATHERS, "BATCH_MATMUL", "EMBEDDING_LOOKUP")
_SHORTEST_ROW = 8
"""A table with shorter rows holds coordinates or the like, and each row's scale would eat the saving."""
_FLOAT16_MAGNITUDES = (1e-4, 65504)
_LARGEST_WEIGHT = 1e30


class IntegerRewriter:
    def __init__(self, subgraph: Subgraph, plan: Plan, scheme: str) -> None:
        self.widened: list[Operator] = []
        """The layers that were given a wider weight scale so that their bias fits."""
        self._subgraph, self._plan, self._type = subgraph, plan, scheme
        self._editor = Editor(subgraph)
        self._grids: dict[int, Grid] = {}
        self._forms: dict[tuple[int, Grid | None], int] = {}

    def rewritten(self, float_io: bool) -> Subgraph:
        subgraph, ranges = self._subgraph, self._plan.ranges
        for index in () if float_io else subgraph.inputs:
            if index in ranges:
                self._make_integer(index, self._own_grid(index))
        for operator in subgraph.operators:
            if operator in self._plan.integer:
                operator = self._integer_operator(operator)
            else:
                operator = replace(operator, inputs=tuple(self._form(i, None) for i in operator.inputs))
            self._editor.operators.append(operator)
        outputs = tuple(
            self._form(index, None if float_io or index not in ranges else self._own_grid(index))
            for index in subgraph.outputs
        )
        return self._editor.finished(outputs=outputs)

    def _own_grid(self, index: int, least_scale: float = 0.0) -> Grid:
        return self._grids.get(index) or Grid.covering(self._plan.ranges[index], self._type, least_scale)

    def _make_integer(self, index: int, grid: Grid) -> None:
        tensors = self._editor.tensors
        tensors[index] = replace(tensors[index], element_type=self._type, quantization=grid.quantization())
        self._grids[index] = grid

    def _form(self, index: int, grid: Grid | None) -> int:
        """Return a tensor with these values on this grid, or in float for None."""
        if grid == self._grids.get(index):
            return index
        if (index, grid) not in self._forms:
            self._forms[index, grid] = self._converted(index, grid)
        return self._forms[index, grid]

    def _converted(self, index: int, grid: Grid | None) -> int:
        editor, own = self._editor, self._grids.get(index)
        tensor = editor.tensors[index]
        if grid is None:
            return editor.dequantized(index)
        if tensor.is_constant and tensor.data is not None:
            return editor.add(grid.constant(tensor.name, tensor.data))
        if own and not 1 / _LARGEST_GAIN < own.scale / grid.scale < _LARGEST_GAIN:
            index = self._form(index, None)
        target = editor.variant(index, element_type=self._type, quantization=grid.quantization())
        return editor.convert("QUANTIZE", index, target)

    def _integer_operator(self, operator: Operator) -> Operator:
        kernel = kernels.KERNELS[operator.type]
        positions = range(len(operator.inputs))[kernel.operands]
        grids = [self._operand_grid(operator, position) for position in positions]
        scales = [grid.scale for grid in grids]
        if operator.type in kernels.LAYERS:
            operator, weight_scale = self._with_integer_weights(operator, scales[0])
            scales.append(weight_scale)
        result = self._result_grid(operator, grids[0], scales)
        for position, grid in zip(positions, grids, strict=True):
            operator = with_input(operator, position, self._form(operator.inputs[position], grid))
        for index in operator.outputs:
            self._make_integer(index, result)
        options = {**operator.options, "pot_scale_int16": False, "asymmetric_quantize_inputs": False}
        return replace(operator, options=options)

    def _operand_grid(self, operator: Operator, position: int) -> Grid:
        index = operator.inputs[position]
        if kernels.KERNELS[operator.type].scaling is Scaling.JOINED:
            return self._own_grid(operator.outputs[0])
        if operator.type == "BATCH_MATMUL" and (values := self._subgraph.tensors[index].data) is not None:
            return symmetric_grid(values, self._type)
        return self._own_grid(index)

    def _result_grid(self, operator: Operator, operand: Grid, scales: list[float]) -> Grid:
        match kernels.KERNELS[operator.type].scaling:
            case Scaling.KEPT | Scaling.AVERAGED | Scaling.JOINED:
                return operand
            case Scaling.FIXED if self._type == "int16":
                return Grid(*kernels.FIXED_INT16_SCALE, self._type)
            case Scaling.FIXED:
                return Grid(*kernels.FIXED_INT8_SCALES[operator.type], self._type)
            case Scaling.LINEAR:
                step = max(scales[:1] if operator.type == "PRELU" else scales)
            case Scaling.PRODUCT:
                step = max(scales) ** 2 if operator.type == "SQUARED_DIFFERENCE" else math.prod(scales)
            case Scaling.FREE:
                step = 0.0
        return self._own_grid(operator.outputs[0], step / _LARGEST_GAIN)

    def _with_integer_weights(self, operator: Operator, input_scale: float) -> tuple[Operator, float]:
        """Return the layer with its own integer weights and bias, and the widest of the weights' scales."""
        editor, (axis, bias_position) = self._editor, kernels.LAYERS[operator.type]
        weights, bias = editor.tensors[operator.inputs[kernels.WEIGHTS_POSITION]], kernels.bias_of(operator)
        assert weights.data is not None
        scales = channel_scales(weights.data, axis)
        if bias != ABSENT and (values := editor.tensors[bias].data) is not None:
            name, values = editor.tensors[bias].name, values.astype(np.float64).reshape(-1)
        else:
            name, values = f"{weights.name}#bias", np.zeros(scales.size)
        bias_type, most_steps = _BIASES[self._type]
        needed = (np.abs(values) / (input_scale * most_steps)).astype(np.float32)
        if (needed > scales).any():
            self.widened.append(operator)
            scales = np.maximum(scales, needed)
        stored = per_channel(weights.name, weights.data, scales, axis)
        operator = with_input(operator, kernels.WEIGHTS_POSITION, editor.add(stored))
        stored = per_channel(name, values, scales * np.float32(input_scale), 0, bias_type)
        return with_input(operator, bias_position, editor.add(stored)), float(scales.max(initial=0))


def has_weights(subgraph: Subgraph, operator: Operator, scheme: str) -> bool:
    """Tell whether the operator has weights, or a table of embeddings, that the scheme can store."""
    if operator.is_custom or operator.type not in _WITH_WEIGHTS:
        return False
    positions = _positions(subgraph, operator)
    return all(_can_shrink(subgraph, operator, operator.inputs[at], scheme) for at in positions)


def _can_shrink(subgraph: Subgraph, operator: Operator, index: int, scheme: str) -> bool:
    values = subgraph.tensors[index].data
    if not is_stored(subgraph, index) or values is None or not values.size:
        return False
    if operator.type in _GATHERS and not _gathers_rows(subgraph, operator, values):
        return False
    least, most = _FLOAT16_MAGNITUDES if scheme == "float16" else (0, _LARGEST_WEIGHT)
    return bool(least <= max(-values.min(), values.max()) <= most)


def _positions(subgraph: Subgraph, operator: Operator) -> list[int]:
    if operator.type == _LSTM:
        return [at for at in _LSTM_WEIGHTS if operator.inputs[at] != ABSENT]
    is_left = operator.type == "BATCH_MATMUL" and is_stored(subgraph, operator.inputs[0])
    return [0 if is_left or operator.type in _GATHERS else WEIGHTS_POSITION]


def _gathers_rows(subgraph: Subgraph, operator: Operator, table: Array) -> bool:
    if operator.type == "GATHER_ND" and subgraph.tensors[operator.inputs[1]].shape[-1:] != (1,):
        return False
    is_along_rows = not (operator.options.get("axis") or operator.options.get("batch_dims"))
    return is_along_rows and table[0].size >= _SHORTEST_ROW


def with_small_weights(subgraph: Subgraph, chosen: Collection[Operator], scheme: str) -> Subgraph:
    """Store the weights of the chosen operators, each of which `has_weights`, as the scheme says."""
    editor = Editor(subgraph)
    for operator in subgraph.operators:
        if operator not in chosen:
            editor.operators.append(operator)
        elif operator.type in _GATHERS and scheme != "float16":
            _add_gather(editor, operator)
        else:
            for position in _positions(subgraph, operator):
                operator = _with_small_input(editor, operator, position, scheme)
            editor.operators.append(operator)
    return editor.finished()


def _with_small_input(editor: Editor, operator: Operator, position: int, scheme: str) -> Operator:
    tensor = editor.tensors[operator.inputs[position]]
    name, values = tensor.name, tensor.data
    assert values is not None
    is_dynamic = scheme == "dynamic" and _has_dynamic_kernel(editor, operator)
    if scheme == "float16":
        small = Tensor.constant(name, values.astype(np.float16))
    elif operator.type == _LSTM and is_dynamic:  # its kernel knows only one scale for each matrix
        small = symmetric_grid(values, "int8").constant(name, values)
    else:
        axis = _channel_axis(operator, position, values.ndim)
        small = per_channel(name, values, channel_scales(values, axis), axis)
    index = editor.add(small)
    if is_dynamic:
        operator = replace(operator, options={**operator.options, "asymmetric_quantize_inputs": True})
    elif scheme == "float16" or operator.type != "EMBEDDING_LOOKUP":
        index = editor.dequantized(index)
    return with_input(operator, position, index)


def _channel_axis(operator: Operator, position: int, rank: int) -> int:
    if operator.type == "BATCH_MATMUL":
        is_last = not operator.options.get("adj_y") if position else operator.options.get("adj_x")
        return rank - (1 if is_last else 2)
    return LAYERS[operator.type].channel_axis if operator.type in LAYERS else 0


def _has_dynamic_kernel(editor: Editor, operator: Operator) -> bool:
    """Tell whether a quick kernel takes a float input with int8 weights. Grouped convolutions have none."""
    source, weights = (editor.tensors[index] for index in operator.inputs[:2])
    is_plain_convolution = operator.type == "CONV_2D" and source.shape[-1:] == weights.shape[-1:]
    return is_plain_convolution or operator.type in ("FULLY_CONNECTED", _LSTM)


def _add_gather(editor: Editor, operator: Operator) -> None:
    """A gather knows only one scale for a whole table, so each row's own is gathered and applied after it."""
    name, table = editor.tensors[operator.inputs[0]].name, editor.tensors[operator.inputs[0]].data
    assert table is not None
    scales = channel_scales(table, 0).reshape(-1, *[1] * (table.ndim - 1))
    unit, result = Grid(1.0, 0, "int8"), editor.tensors[operator.outputs[0]]
    steps = editor.add(unit.constant(name, table / scales))
    rows = editor.variant(operator.outputs[0], element_type="int8", quantization=unit.quantization())

    def narrowed(shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[: len(shape) - table.ndim + 1] + scales.shape[1:]

    row_scales = editor.variant(
        operator.outputs[0],
        shape=narrowed(result.shape),
        shape_signature=result.shape_signature and narrowed(result.shape_signature),
    )
    for source, target in (steps, rows), (editor.add(Tensor.constant(name, scales)), row_scales):
        editor.operators.append(replace(with_input(operator, 0, source), outputs=(target,)))
    factors = editor.dequantized(rows), row_scales
    editor.operators.append(Operator(ABSENT, "MUL", factors, operator.outputs, options_type="MulOptions"))
