"""What observers and dumps are told about a graph: its tensors, its operators' work, and a drawing of it.

Only sums of products count as work: convolutions, matrix products, attention and recurrent layers. Biases and
activations do not, as is usual in published totals.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

from instrument import TensorGroup, TensorInfo
from runtime.model.graph import ABSENT, Model, Operator, Shape, Subgraph
from sinks.text import printable

_QUANTIZING, _DEQUANTIZING = ("QUANTIZE", "QuantizeLinear"), ("DEQUANTIZE", "DequantizeLinear")

Shapes = Sequence[Shape]
_INDEX_TYPES = "bool", "int32", "int64"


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
    found = [(i, _with_quantization(subgraph, i, info)) for i, info in found if tensors[i].dtype is not None]
    return Taps([i for i, _ in found], TensorGroup([info for _, info in found]))


def _with_quantization(subgraph: Subgraph, index: int, info: TensorInfo) -> TensorInfo:
    """Add the scale and zero point, if the tensor has one pair for all its values."""
    tensor, quantization = subgraph.tensors[index], subgraph.tensors[index].quantization
    if quantization is None or quantization.scale.size != 1 or "int" not in tensor.element_type:
        return info
    producer = subgraph.producers.get(index)
    floats = [producer.inputs[0]] if producer and producer.type in _QUANTIZING else []
    floats += [op.outputs[0] for op in subgraph.consumers.get(index, ()) if op.type in _DEQUANTIZING]
    return replace(
        info,
        scale=float(quantization.scale.item()) or None,
        zero_point=int(quantization.zero_point.flat[0]) if quantization.zero_point.size else 0,
        stands_for=tuple(subgraph.tensors[i].name for i in floats),
    )


def litert_multiply_adds(type: str, inputs: Shapes, outputs: Shapes) -> int:
    """`inputs` are without the state of a recurrent layer. Returns 0 if the shapes do not tell."""
    return _counted(_LITERT.get(type), inputs, outputs)


def onnx_multiply_adds(type: str, inputs: Shapes, outputs: Shapes, equation: str = "") -> int:
    """A convolution's weights are the second of `inputs`. The other weights need not be there."""
    return _counted(partial(_einsum, equation) if type == "Einsum" else _ONNX.get(type), inputs, outputs)


def computing_type(input_types: Sequence[str], output_types: Sequence[str]) -> str:
    """Return the first input's type or, if that is only an index or a condition, the first output's."""
    types = [*input_types[:1], *output_types[:1]]
    return next((name for name in types if name not in _INDEX_TYPES), types[0] if types else "")


def _counted(formula: Callable[[Shapes, Shapes], int] | None, inputs: Shapes, outputs: Shapes) -> int:
    try:
        return max(0, formula(inputs, outputs)) if formula else 0
    except (IndexError, ZeroDivisionError):  # the run failed, or a tensor is empty
        return 0


def _convolution(inputs: Shapes, outputs: Shapes) -> int:
    """Each output takes one filter. With groups, a filter has only its group's channels."""
    return prod(outputs[0]) * prod(inputs[1][1:]) if len(inputs[1]) > 2 else 0


def _product(inputs: Shapes, outputs: Shapes) -> int:
    return prod(outputs[0]) * inputs[0][-1]


def _transposable_product(inputs: Shapes, outputs: Shapes) -> int:
    """Whichever way the left matrix lies, one of its sides is the output's rows and the other is summed."""
    left, output = inputs[0], outputs[0]
    if min(len(left), len(output)) < 2:
        return _product(inputs, outputs)
    if prod(left[:-2]) != prod(output[:-2]) and sorted(left[:-1]) == sorted(output[:-1]):
        return prod(left) * output[-1]  # its rows have changed places with the batch
    return prod(output) * left[-1] * left[-2] // output[-2]


def _litert_recurrent(inputs: Shapes, _: Shapes) -> int:
    """Each step of each sequence meets every matrix once."""
    return prod(inputs[0][:-1]) * sum(prod(shape) for shape in inputs[1:] if len(shape) == 2)


def _onnx_recurrent(gates: int, inputs: Shapes, outputs: Shapes) -> int:
    """The first output holds the hidden state of every step or, if it has three axes, of the last one."""
    sequence, hidden = inputs[0], outputs[0]
    states = prod(hidden) * (sequence[0] if len(hidden) == 3 else 1)
    return states * gates * (sequence[-1] + hidden[-1])


def _attention(inputs: Shapes, outputs: Shapes) -> int:
    """With no keys among its inputs, it also makes the queries, keys and values from its first one."""
    has_keys = len(inputs) > 1 and len(inputs[1]) > 2
    cached = [shape for shape in outputs[1:2] if len(shape) > 3]
    key_count = (cached[0] if cached else inputs[has_keys])[-2]
    if has_keys:
        return (prod(inputs[0]) + prod(outputs[0])) * key_count
    return prod(outputs[0]) * (3 * inputs[0][-1] + 2 * key_count)


def _einsum(equation: str, inputs: Shapes, outputs: Shapes) -> int:
    """For two operands, each output sums over the axes that both have and it lacks."""
    operands, arrow, result = equation.replace(" ", "").partition("->")
    if len(terms := operands.split(",")) != 2:
        return 0
    before, _, after = terms[0].partition("...")
    sizes = dict(zip(before, inputs[0], strict=False))
    sizes.update(zip(reversed(after), reversed(inputs[0]), strict=False))
    summed = (size for axis, size in sizes.items() if axis in terms[1] and not (arrow and axis in result))
    return prod(outputs[0]) * prod(summed)


def _each(types: str, formula: Callable[[Shapes, Shapes], int]) -> dict[str, Callable[[Shapes, Shapes], int]]:
    return dict.fromkeys(types.split(), formula)


_LITERT = {
    **_each("CONV_2D", _convolution),
    **_each("DEPTHWISE_CONV_2D", lambda inputs, outputs: prod(outputs[0]) * prod(inputs[1][1:3])),
    **_each("CONV_3D", lambda inputs, outputs: prod(outputs[0]) * prod(inputs[1][:-1])),
    **_each("TRANSPOSE_CONV CONV_3D_TRANSPOSE", lambda inputs, _: prod(inputs[2]) * prod(inputs[1][:-1])),
    **_each("FULLY_CONNECTED", lambda inputs, outputs: prod(outputs[0]) * inputs[1][-1]),
    **_each("BATCH_MATMUL", _transposable_product),
    **_each("LSTM UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM", _litert_recurrent),
    **_each("RNN UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN SVDF", _litert_recurrent),
}

_ONNX = {
    **_each("Conv FusedConv NhwcConv NhwcFusedConv ConvInteger QLinearConv", _convolution),
    **_each("ConvTranspose QLinearConvTranspose", lambda inputs, _: _convolution(inputs, inputs)),
    **_each("MatMul MatMulInteger QLinearMatMul MatMulIntegerToFloat DynamicQuantizeMatMul", _product),
    **_each("MatMulNBits MatMulBnb4", _product),
    **_each("Gemm FusedGemm QGemm FusedMatMul", _transposable_product),
    **_each("LSTM DynamicQuantizeLSTM", partial(_onnx_recurrent, 4)),
    **_each("GRU", partial(_onnx_recurrent, 3)),
    **_each("RNN", partial(_onnx_recurrent, 1)),
    **_each("Attention QAttention MultiHeadAttention", _attention),
}


def as_dot(model: Model, backends: Mapping[tuple[int, int], str], *, with_constants: bool) -> str:
    """Return the model as DOT text. `backends` maps (subgraph, operator index) to a backend's name."""
    lines = [f"digraph {_quoted(model.name)} {{"]
    for subgraph in model.subgraphs:
        number, tensors = subgraph.index, subgraph.tensors
        lines.append(f'subgraph cluster_{number} {{ label="subgraph {number}";')
        shown: set[int] = set()
        for operator in subgraph.operators:
            node = f"op_{number}_{operator.index}"
            label = _quoted(f"{operator.index} {operator.type}", backends.get((number, operator.index), ""))
            inputs = [
                i for i in operator.inputs if i != ABSENT and (with_constants or not tensors[i].is_constant)
            ]
            lines.append(f"{node} [shape=box, label={label}];")
            lines += [f"tensor_{number}_{i} -> {node};" for i in inputs]
            lines += [f"{node} -> tensor_{number}_{i};" for i in operator.outputs]
            shown.update(inputs, operator.outputs)
        for i in sorted(shown):
            label = _quoted(tensors[i].name, f"{tensors[i].element_type} {list(tensors[i].shape)}")
            lines.append(f"tensor_{number}_{i} [label={label}];")
        lines.append("}")
    return "\n".join([*lines, "}\n"])


def _quoted(*lines: str) -> str:
    escaped = (
        printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines
    )
    return '"' + "\\n".join(escaped) + '"'
