"""Counts how much of a LiteRT model is integer."""

from __future__ import annotations

from runtime.model.graph import ABSENT, Model, Tensor
from runtime.quantization.recipe import IntegerShare

_UNCOUNTED = ("QUANTIZE", "DEQUANTIZE", "STABLEHLO_COMPOSITE", "IF", "WHILE", "CALL_ONCE")
"""These only convert, or hand their work to operators that are counted."""


def integer_share(model: Model) -> IntegerShare:
    """An operator is integer if it reads a quantized tensor, or touches no float one."""
    verdicts = []
    for subgraph, operator in model.operators():
        if operator.type not in _UNCOUNTED:
            tensors = [subgraph.tensors[i] for i in operator.inputs + operator.outputs if i != ABSENT]
            verdicts.append(any(t.quantization for t in tensors) or not any(map(_is_float, tensors)))
    weights = {
        id(tensor.buffer): (tensor.buffer.size, not _is_float(tensor))
        for subgraph in model.subgraphs
        for tensor in subgraph.tensors
        if tensor.buffer is not None and (tensor.quantization or _is_float(tensor))
    }.values()
    return IntegerShare(
        operators=len(verdicts),
        integer_operators=sum(verdicts),
        weight_bytes=sum(size for size, _ in weights),
        integer_weight_bytes=sum(size for size, is_integer in weights if is_integer),
    )


def _is_float(tensor: Tensor) -> bool:
    return "float" in tensor.element_type
