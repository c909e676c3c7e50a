"""Says why XNNPACK leaves an operator to LiteRT's builtin kernels, as far as that can be known."""

from __future__ import annotations

from runtime.engines.litert.alignment import KERNELS_OF
from runtime.graph.model import ABSENT, Operator, Subgraph

_TYPES = ("float32", "float16", "int8", "uint8")
_WITH_WEIGHTS = ("CONV_2D", "DEPTHWISE_CONV_2D", "PRELU")
_WITH_PARAMETERS = ("MEAN", "PAD", "RESHAPE", "RESIZE_BILINEAR", "SLICE", "STRIDED_SLICE", "SUM", "TRANSPOSE")
_MAX_RANK = 6


def why_not_delegated(subgraph: Subgraph, operator: Operator) -> str:
    if operator.type not in KERNELS_OF:
        return "XNNPACK has no such kernel"
    outputs = [subgraph.tensors[i] for i in operator.outputs]
    if other := next((tensor.element_type for tensor in outputs if tensor.element_type not in _TYPES), None):
        return f"XNNPACK does not compute in {other}"
    if any(len(tensor.shape) > _MAX_RANK for tensor in outputs):
        return f"it has over {_MAX_RANK} axes"
    if operator.type in _WITH_WEIGHTS + _WITH_PARAMETERS and not all(
        i == ABSENT or subgraph.tensors[i].is_constant for i in operator.inputs[1:]
    ):
        return f"its {'weights' if operator.type in _WITH_WEIGHTS else 'sizes or axes'} are not constant"
    if outputs[0].quantization:
        return f"XNNPACK declines it in {outputs[0].element_type}, or with these scales"
    return "XNNPACK declines its options or shapes"
