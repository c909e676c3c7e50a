"""Cancels the mean error that rounding a filter's weights adds to its result.

That error is each weight's rounding error times the mean of the input that the weight meets.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from instrument import TensorKey
from runtime.comparing.side import Sample, Side
from runtime.model.graph import Array, Model, OnnxModel
from runtime.model.onnx_reader import without_links
from runtime.quantization.onnx.float_graph import attribute
from runtime.quantization.onnx.products import Product, kernel_scales, scales_along
from runtime.quantization.recipe import OperatorId, Range, keyed_tensors

_LEAST_SHARE_IN_RANGE = 0.75
_HALF_STEP = 0.5 / 255


class _Filters(NamedTuple):
    """The weights of one operator, as [output channel, input channel in its group, position]."""

    operator: OperatorId
    input_name: str
    channel_axis: int
    weights: Array
    steps: Array | None = None
    """Each output channel's scale, where that is not simply its largest weight over 127."""


def bias_shifts(
    model: Model, reference: Side, samples: Sequence[Sample], operators: Collection[OperatorId], scheme: str
) -> dict[OperatorId, Array]:
    """Return what to add to the results of `operators`. `reference` runs `model`, whose names are unique."""
    found = _onnx_filters(model, scheme) if isinstance(model, OnnxModel) else _litert_filters(model)
    filters = [each for each in found if each.operator in operators and each.weights.size]
    means: dict[OperatorId, list[Array]] = {}
    for sample in samples if filters else ():
        tensors = reference.tensors(sample)
        for each in filters:
            if (values := tensors.get(each.input_name)) is not None and values.ndim and values.size:
                rows = np.moveaxis(values, each.channel_axis, -1)
                means.setdefault(each.operator, []).append(rows.reshape(-1, rows.shape[-1]).mean(0))
    shifts = {}
    for each in filters:
        if len({mean.shape for mean in means.get(each.operator, ())}) == 1:
            shift = _shift(each, np.mean(means[each.operator], axis=0))
            if shift is not None and np.isfinite(shift).all():
                shifts[each.operator] = shift
    return shifts


def guessed_bias_shifts(
    model: Model,
    reference: Side,
    drawn: Sequence[Sample],
    operators: Collection[OperatorId],
    ranges: Mapping[TensorKey, Range],
) -> dict[OperatorId, Array]:
    """Return `bias_shifts` for made-up samples, which give only rough means, or none where that is a risk.

    The samples must be like real ones: most values of each operator's result must lie in its recorded range.
    And the gain must be worth having: some operator's shifts must exceed half a step of its result.
    """
    shifts = bias_shifts(model, reference, drawn, operators, "int8")
    tensors = reference.tensors(drawn[0]) if shifts else {}
    is_needed = False
    for key, tensor in keyed_tensors(model):
        shift, values = shifts.get((key.subgraph, key.index)), tensors.get(tensor.name)
        if key.position == 0 and key in ranges and shift is not None and values is not None:
            low, high = ranges[key]
            if np.mean((values >= low) & (values <= high)) < _LEAST_SHARE_IN_RANGE:
                return {}
            is_needed |= np.sqrt(np.mean(shift**2)) > _HALF_STEP * (high - low)
    return shifts if is_needed else {}


def _shift(filters: _Filters, input_means: Array) -> Array | None:
    outputs, group_size, _ = filters.weights.shape
    groups, rest = divmod(len(input_means), group_size)
    if rest or outputs % groups:  # a dense layer that flattens its input
        return None
    weights = filters.weights.astype(np.float32)
    steps = (scales_along(weights, 0) if filters.steps is None else filters.steps).reshape(-1, 1, 1)
    lost = weights - np.round(weights / steps) * steps
    met = np.repeat(input_means.reshape(groups, group_size), outputs // groups, axis=0)
    return np.asarray((lost.sum(2) * met).sum(1), np.float32)


def _litert_filters(model: Model) -> Iterator[_Filters]:
    for subgraph, operator in model.operators():
        if operator.type not in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"):
            continue
        stored = subgraph.stored_input(operator.inputs[1])
        if stored is None or (data := stored.data) is None or not data.size:
            continue
        if operator.type == "DEPTHWISE_CONV_2D":
            weights = data.reshape(-1, data.shape[-1]).T[:, None]
        else:
            weights = data.reshape(len(data), -1, data.shape[-1]).transpose(0, 2, 1)
        yield _Filters(
            (subgraph.index, operator.index), subgraph.tensors[operator.inputs[0]].name, -1, weights
        )


def _onnx_filters(model: OnnxModel, scheme: str) -> Iterator[_Filters]:
    import onnx

    content, folder = without_links(model.file)
    graph = onnx.load_model_from_string(content).graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for index, node in enumerate(graph.node):
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            stored[node.output[0]] = node.attribute[0].t
        if node.op_type not in ("Conv", "Gemm") or node.input[1] not in stored:
            continue
        data = onnx.numpy_helper.to_array(stored[node.input[1]], str(folder or ""))
        if node.op_type == "Conv" and data.size:
            steps = kernel_scales(Product(node, (), data, None, "")) if scheme == "int8" else None
            yield _Filters((0, index), node.input[0], 1, data.reshape(*data.shape[:2], -1), steps)
        elif node.op_type == "Gemm" and not attribute(node, "transA"):
            weights = (data if attribute(node, "transB") else data.T) * attribute(node, "alpha", 1)
            has_kernel = scheme in ("int8", "dynamic")
            steps = kernel_scales(Product(node, (), weights.T, None, "")) if has_kernel else None
            yield _Filters((0, index), node.input[0], -1, weights[..., None], steps)
