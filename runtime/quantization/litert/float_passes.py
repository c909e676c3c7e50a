"""Changes to a float LiteRT model that come before quantizing it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from runtime.model.graph import ABSENT, Array, Model, Operator, Subgraph, Tensor
from runtime.quantization.litert.editing import Editor, with_input
from runtime.quantization.litert.kernels import LAYERS, WEIGHTS_POSITION, bias_of, is_stored, is_stored_layer
from runtime.quantization.recipe import OperatorId


def with_dense_layers(model: Model) -> Model:
    """Turn each product with a stored matrix into a FULLY_CONNECTED, which has a bias and channel scales."""
    return replace(model, subgraphs=tuple(map(_with_dense_layers, model.subgraphs)))


def _with_dense_layers(subgraph: Subgraph) -> Subgraph:
    editor = Editor(subgraph)
    for operator in subgraph.operators:
        if operator.type == "BATCH_MATMUL" and not operator.options.get("adj_x"):
            left, right = operator.inputs
            name, matrix = subgraph.tensors[right].name, subgraph.tensors[right].data
            if is_stored(subgraph, right) and matrix is not None and matrix.ndim == 2:
                rows = Tensor.constant(name, matrix if operator.options.get("adj_y") else matrix.T)
                operator = replace(
                    operator,
                    type="FULLY_CONNECTED",
                    inputs=(left, editor.add(rows), ABSENT),
                    options={"keep_num_dims": True, "fused_activation_function": "NONE"},
                    options_type="FullyConnectedOptions",
                    version=1,
                )
        editor.operators.append(operator)
    return editor.finished()


def with_shifted_biases(model: Model, shifts: Mapping[OperatorId, Array]) -> Model:
    """Give each layer among `shifts` a bias of its own, with the shift added."""
    return replace(model, subgraphs=tuple(_with_shifted_biases(graph, shifts) for graph in model.subgraphs))


def _with_shifted_biases(subgraph: Subgraph, shifts: Mapping[OperatorId, Array]) -> Subgraph:
    editor = Editor(subgraph)
    for operator in subgraph.operators:
        shift = shifts.get((subgraph.index, operator.index))
        if shift is not None and is_stored_layer(subgraph, operator):
            operator = _shifted(editor, operator, shift)
        editor.operators.append(operator)
    return editor.finished()


def _shifted(editor: Editor, layer: Operator, shift: Array) -> Operator:
    axis, position = LAYERS[layer.type]
    weights, bias = editor.tensors[layer.inputs[WEIGHTS_POSITION]], bias_of(layer)
    name, values = f"{weights.name}#bias", np.zeros(weights.shape[axis]) + shift
    if bias != ABSENT and (old := editor.tensors[bias].data) is not None:
        name, values = editor.tensors[bias].name, values + old.reshape(-1)
    return with_input(layer, position, editor.add(Tensor.constant(name, values.astype(np.float32))))
