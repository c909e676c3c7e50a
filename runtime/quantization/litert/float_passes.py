"""Changes to a float LiteRT model that come before quantizing it, so that fewer results get rounded."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from runtime.model.graph import ABSENT, Array, Model, Operator, Subgraph, Tensor
from runtime.quantization.litert.editing import Editor, edited, with_input
from runtime.quantization.litert.kernels import LAYERS, WEIGHTS_POSITION, bias_of, is_stored, is_stored_layer
from runtime.quantization.recipe import OperatorId

_ACTIVATION = "fused_activation_function"
_BOUNDS = {"NONE": (-math.inf, math.inf), "RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}
_OPTIONS_WITH_ACTIVATION = {
    "CONV_2D": "Conv2DOptions",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "TRANSPOSE_CONV": "TransposeConvOptions",
    "AVERAGE_POOL_2D": "Pool2DOptions",
    "MAX_POOL_2D": "Pool2DOptions",
    "ADD": "AddOptions",
    "SUB": "SubOptions",
    "MUL": "MulOptions",
    "DIV": "DivOptions",
}


def with_dense_layers(model: Model) -> Model:
    """Turn each product with a stored matrix into a FULLY_CONNECTED, which has a bias and channel scales."""
    return edited(model, _as_dense_layer)


def _as_dense_layer(editor: Editor, operator: Operator) -> Operator:
    if operator.type != "BATCH_MATMUL" or operator.options.get("adj_x"):
        return operator
    left, right = operator.inputs
    name, matrix = editor.tensors[right].name, editor.tensors[right].data
    if not is_stored(editor.original, right) or matrix is None or matrix.ndim != 2:
        return operator
    rows = Tensor.constant(name, matrix if operator.options.get("adj_y") else matrix.T)
    return replace(
        operator,
        type="FULLY_CONNECTED",
        inputs=(left, editor.add(rows), ABSENT),
        options={"keep_num_dims": True, _ACTIVATION: "NONE"},
        options_type="FullyConnectedOptions",
        version=1,
    )


def with_shifted_biases(model: Model, shifts: Mapping[OperatorId, Array]) -> Model:
    """Give each layer among `shifts` a bias of its own, with the shift added."""
    return edited(model, partial(_shifted, shifts))


def _shifted(shifts: Mapping[OperatorId, Array], editor: Editor, layer: Operator) -> Operator:
    shift = shifts.get((editor.original.index, layer.index))
    if shift is None or not is_stored_layer(editor.original, layer):
        return layer
    axis, position = LAYERS[layer.type]
    weights, bias = editor.tensors[layer.inputs[WEIGHTS_POSITION]], bias_of(layer)
    name, values = f"{weights.name}#bias", np.zeros(weights.shape[axis]) + shift
    if bias != ABSENT and (old := editor.tensors[bias].data) is not None:
        name, values = editor.tensors[bias].name, values + old.reshape(-1)
    return with_input(layer, position, editor.add(Tensor.constant(name, values.astype(np.float32))))


def fused(model: Model) -> tuple[Model, dict[OperatorId, OperatorId]]:
    """Return the same function in fewer operators, and for each operator the one that now does its work.

    Arithmetic by constants, such as BatchNorm, moves into the weights before it. Activations and explicit
    pads become options. Tensors keep their indexes and names, and those that nothing uses any more are empty.
    """
    names = {tensor.name for subgraph in model.subgraphs for tensor in subgraph.tensors}
    subgraphs = []
    hosts: dict[OperatorId, OperatorId] = {}
    for subgraph in model.subgraphs:
        fuser = _Fuser(model, subgraph, names)
        subgraphs.append(fuser.fused())
        hosts |= {(subgraph.index, old): (subgraph.index, new) for old, new in fuser.hosts.items()}
    return replace(model, subgraphs=tuple(subgraphs), content=None), hosts


class _Fuser:
    def __init__(self, model: Model, graph: Subgraph, taken_names: set[str]) -> None:
        self._graph, self._taken_names = graph, taken_names
        self._tensors = list(graph.tensors)
        self._kept: dict[int, Operator] = {}
        self._producers: dict[int, Operator] = {}
        self._ends = [*graph.inputs, *graph.outputs]
        self._ends += [i for s in model.signatures if s.subgraph == graph.index for i in s.outputs.values()]
        self._readers = Counter([*self._ends, *(i for operator in graph.operators for i in operator.inputs)])
        self._has_fixed_size = graph.index in model.entry_subgraphs and not any(
            -1 in (graph.tensors[i].shape_signature or ())[1:] for i in graph.inputs
        )
        self.hosts: dict[int, int] = {}

    def fused(self) -> Subgraph:
        for operator in self._graph.operators:
            host = self._merged_into_producer(operator) or self._with_pad_absorbed(operator)
            self.hosts[operator.index] = host.index
            self._kept[host.index] = host
            self._producers |= dict.fromkeys(host.outputs, host)
        operators = tuple(self._kept.values())
        used = {*self._ends, *(i for operator in operators for i in operator.inputs + operator.outputs)}
        for index in {*self._readers} - used - {ABSENT}:
            self._tensors[index] = Tensor(self._tensors[index].name, "float32", ())
        return replace(self._graph, tensors=tuple(self._tensors), operators=operators)

    def _private_producer(self, index: int) -> Operator | None:
        """Return the operator that makes this float tensor, if the tensor has a single use."""
        producer = self._producers.get(index)
        if producer is None or producer.is_custom or self._readers[index] != 1:
            return None
        tensor = self._tensors[index]
        return producer if tensor.element_type == "float32" and not tensor.is_variable else None

    def _constant(self, index: int, element_type: str = "float32") -> Array | None:
        tensor = self._tensors[index]
        is_fixed = index != ABSENT and tensor.is_constant and index not in self._graph.inputs
        return tensor.data if is_fixed and tensor.element_type == element_type else None

    def _merged_into_producer(self, operator: Operator) -> Operator | None:
        if operator.is_custom or len(operator.inputs) not in (1, 2):
            return None
        for side, index in enumerate(operator.inputs):
            host = self._private_producer(index)
            if host is None or host.type not in _OPTIONS_WITH_ACTIVATION:
                continue
            if len(operator.inputs) == 1:
                merged = _clamped(host, _BOUNDS.get(operator.type))
            else:
                operand = self._constant(operator.inputs[1 - side])
                if operand is None or operand.ndim > len(self._tensors[index].shape):
                    continue
                if operator.type in ("MAXIMUM", "MINIMUM") and operand.size == 1:
                    limit, is_floor = operand.item(), operator.type == "MAXIMUM"
                    merged = _clamped(host, (limit, math.inf) if is_floor else (-math.inf, limit))
                else:
                    merged = self._with_arithmetic(host, operator, operand, is_operand_first=side == 1)
            return merged and replace(merged, outputs=operator.outputs)
        return None

    def _with_arithmetic(
        self, host: Operator, operator: Operator, operand: Array, *, is_operand_first: bool
    ) -> Operator | None:
        if host.type not in LAYERS or host.options.get(_ACTIVATION, "NONE") != "NONE":
            return None
        axis, position = LAYERS[host.type]
        inputs = [*host.inputs, ABSENT][: position + 1]
        weights = self._constant(inputs[1])
        clamped = _clamped(host, _BOUNDS.get(operator.options.get(_ACTIVATION, "NONE")))
        if weights is None or clamped is None:
            return None
        channels = weights.shape[axis]
        bias = np.zeros(channels) if inputs[position] == ABSENT else self._constant(inputs[position])
        is_per_channel = operand.size == 1 or operand.size == operand.shape[-1] == channels
        if bias is None or not is_per_channel:
            return None
        with np.errstate(all="ignore"):
            line = _gain_and_offset(operator.type, operand.astype(np.float64).ravel(), is_operand_first)
            if line is None:
                return None
            gain, offset = line
            along_channels = np.reshape(gain, (-1,) + (1,) * (weights.ndim - axis - 1))
            values = {position: (bias.ravel() * gain + offset).astype(np.float32)}
            if np.any(gain != 1):
                values[1] = (weights * along_channels).astype(np.float32)
        if not all(np.isfinite(value).all() for value in values.values()):
            return None
        stem = self._tensors[operator.outputs[0]].name
        for i, value in values.items():
            inputs[i] = self._stored(inputs[i], value, f"{stem}/{'weights' if i == 1 else 'bias'}")
        return replace(clamped, inputs=tuple(inputs))

    def _stored(self, index: int, value: Array, new_name: str) -> int:
        """Put the value in the constant at `index`, or in a new one if that is absent or shared."""
        if index != ABSENT and self._readers[index] == 1:
            self._tensors[index] = Tensor.constant(self._tensors[index].name, value)
            return index
        while new_name in self._taken_names:
            new_name += "_"
        self._taken_names.add(new_name)
        self._readers[len(self._tensors)] = 1
        self._tensors.append(Tensor.constant(new_name, value))
        return len(self._tensors) - 1

    def _with_pad_absorbed(self, conv: Operator) -> Operator:
        """A PAD goes if it adds just the zeros that SAME padding would."""
        if conv.type not in ("CONV_2D", "DEPTHWISE_CONV_2D") or conv.options.get("padding") != "VALID":
            return conv
        pad = self._private_producer(conv.inputs[0])
        if pad is None or pad.type != "PAD" or len(pad.inputs) != 2:
            return conv
        widths = self._constant(pad.inputs[1], self._tensors[pad.inputs[1]].element_type)
        image, kernel = self._tensors[pad.inputs[0]], self._tensors[conv.inputs[1]]
        if widths is None or len(image.shape) != 4 or len(kernel.shape) != 4:
            return conv
        same = [[0, 0] for _ in range(4)]
        for axis, letter in (1, "h"), (2, "w"):
            stride, size = conv.options[f"stride_{letter}"], (image.shape_signature or image.shape)[axis]
            if stride != 1 and (stride < 1 or size < 0 or not self._has_fixed_size):
                return conv  # with a stride, SAME padding depends on the size
            reach = (kernel.shape[axis] - 1) * conv.options.get(f"dilation_{letter}_factor", 1)
            total = max(reach - (size - 1) % stride, 0)
            same[axis] = [total // 2, total - total // 2]
        if widths.tolist() != same:
            return conv
        del self._kept[pad.index]
        self.hosts[pad.index] = conv.index
        inputs = (pad.inputs[0], *conv.inputs[1:])
        return replace(conv, inputs=inputs, options={**conv.options, "padding": "SAME"})


def _gain_and_offset(
    operator_type: str, operand: Array, is_operand_first: bool
) -> tuple[Array | int, Array | int] | None:
    """Describe the operator as `gain * x + offset`, or return None if it is no such thing."""
    return {
        "ADD": (1, operand),
        "SUB": (-1, operand) if is_operand_first else (1, -operand),
        "MUL": (operand, 0),
        "DIV": None if is_operand_first else (1 / operand, 0),
    }.get(operator_type)


def _clamped(host: Operator, bounds: tuple[float, float] | None) -> Operator | None:
    """Return the host with its result held within the bounds too, if an activation can say that."""
    own = _BOUNDS.get(host.options.get(_ACTIVATION, "NONE"))
    if own is None or bounds is None or any(map(math.isnan, bounds)):
        return None
    both = max(own[0], bounds[0]), min(own[1], bounds[1])
    for activation, its_bounds in _BOUNDS.items():
        if its_bounds == both:
            options = {**host.options, _ACTIVATION: activation}
            return replace(host, options=options, options_type=_OPTIONS_WITH_ACTIVATION[host.type])
    return None
