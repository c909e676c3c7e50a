"""The schemes that store smaller weights and keep float tensors: weight-only, dynamic and float16."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from runtime.model.graph import ABSENT, Array, Operator, Subgraph, Tensor
from runtime.quantization.litert.editing import Editor, with_input
from runtime.quantization.litert.kernels import LAYERS, WEIGHTS_POSITION, is_stored
from runtime.quantization.litert.scales import Grid, channel_scales, per_channel, symmetric_grid

_GATHERS = ("GATHER", "GATHER_ND")
_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
_LSTM_WEIGHTS = (*range(1, 12), 16)
"""The positions of its input, recurrent, peephole and projection weights, which must all have one type."""
_WITH_WEIGHTS = (_LSTM, *LAYERS, *_GATHERS, "BATCH_MATMUL", "EMBEDDING_LOOKUP")
_SHORTEST_ROW = 8
"""A table with shorter rows holds coordinates or the like, and each row's scale would eat the saving."""
_FLOAT16_MAGNITUDES = (1e-4, 65504)
_LARGEST_WEIGHT = 1e30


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
