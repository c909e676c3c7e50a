"""How many multiply-adds an operator does, and in which type.

Only sums of products count: convolutions, matrix products, attention and recurrent layers. Biases and
activations do not, as is usual in published totals.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

from runtime.model.graph import Shape

Shapes = Sequence[Shape]

_INDEX_TYPES = "bool", "int32", "int64"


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
