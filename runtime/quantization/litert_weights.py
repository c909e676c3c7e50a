"""The schemes that store smaller weights and keep float tensors: weight-only, dynamic and float16."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from runtime.graph.model import ABSENT, Array, Operator, Subgraph, Tensor
from runtime.quantization.litert_editing import Editor, with_input
from runtime.quantization.litert_kernels import LAYERS, WEIGHTS_POSITION, is_stored
from runtime.quantization.litert_scales import Grid, channel_scales, per_channel

_GATHERS = ("GATHER", "GATHER_ND")
_WITH_WEIGHTS = (*LAYERS, *_GATHERS, "BATCH_MATMUL", "EMBEDDING_LOOKUP")
_SHORTEST_ROW = 8
"""A table with shorter rows holds coordinates or the like, and each row's scale would eat the saving."""
_FLOAT16_MAGNITUDES = (1e-4, 65504)
_LARGEST_WEIGHT = 1e30


def has_weights(subgraph: Subgraph, operator: Operator, scheme: str) -> bool:
    """Tell whether the operator has weights, or a table of embeddings, that the scheme can store."""
    if operator.is_custom or operator.type not in _WITH_WEIGHTS:
        return False
    index = operator.inputs[_position(subgraph, operator)]
    values = subgraph.tensors[index].data
    if not is_stored(subgraph, index) or values is None or not values.size:
        return False
    if operator.type in _GATHERS and not _gathers_rows(subgraph, operator, values):
        return False
    least, most = _FLOAT16_MAGNITUDES if scheme == "float16" else (0, _LARGEST_WEIGHT)
    return bool(least <= max(-values.min(), values.max()) <= most)


def _position(subgraph: Subgraph, operator: Operator) -> int:
    is_left = operator.type == "BATCH_MATMUL" and is_stored(subgraph, operator.inputs[0])
    return 0 if is_left or operator.type in _GATHERS else WEIGHTS_POSITION


def _gathers_rows(subgraph: Subgraph, operator: Operator, table: Array) -> bool:
    if operator.type == "GATHER_ND" and subgraph.tensors[operator.inputs[1]].shape[-1:] != (1,):
        return False
    is_along_rows = not (operator.options.get("axis") or operator.options.get("batch_dims"))
    return is_along_rows and table[0].size >= _SHORTEST_ROW


def with_small_weights(subgraph: Subgraph, chosen: Collection[Operator], scheme: str) -> Subgraph:
    """Store the weights of the chosen operators, each of which `has_weights`, as the scheme says."""
    editor = Editor(subgraph)
    for operator in subgraph.operators:
        if operator in chosen:
            add_with_small_weights(editor, operator, scheme)
        else:
            editor.operators.append(operator)
    return editor.finished()


def add_with_small_weights(editor: Editor, operator: Operator, scheme: str) -> None:
    position = _position(editor.original, operator)
    tensor = editor.tensors[operator.inputs[position]]
    assert tensor.data is not None
    if scheme == "float16":
        index = editor.dequantized(editor.add(Tensor.constant(tensor.name, tensor.data.astype(np.float16))))
    elif operator.type in _GATHERS:
        _add_gather(editor, operator, tensor.name, tensor.data)
        return
    else:
        axis = _channel_axis(operator, position, tensor.data.ndim)
        index = editor.add(per_channel(tensor.name, tensor.data, channel_scales(tensor.data, axis), axis))
        if scheme == "dynamic" and _has_dynamic_kernel(editor, operator):
            operator = replace(operator, options={**operator.options, "asymmetric_quantize_inputs": True})
        elif operator.type != "EMBEDDING_LOOKUP":
            index = editor.dequantized(index)
    editor.operators.append(with_input(operator, position, index))


def _channel_axis(operator: Operator, position: int, rank: int) -> int:
    if operator.type == "BATCH_MATMUL":
        is_last = not operator.options.get("adj_y") if position else operator.options.get("adj_x")
        return rank - (1 if is_last else 2)
    return LAYERS[operator.type].channel_axis if operator.type in LAYERS else 0


def _has_dynamic_kernel(editor: Editor, operator: Operator) -> bool:
    """Tell whether a quick kernel takes a float input with int8 weights. Grouped convolutions have none."""
    source, weights = (editor.tensors[index] for index in operator.inputs[:2])
    is_plain_convolution = operator.type == "CONV_2D" and source.shape[-1:] == weights.shape[-1:]
    return is_plain_convolution or operator.type == "FULLY_CONNECTED"


def _add_gather(editor: Editor, operator: Operator, name: str, table: Array) -> None:
    """A gather knows only one scale for a whole table, so each row's own is gathered and applied after it."""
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
