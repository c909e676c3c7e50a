"""XNNPACK's kernels: which operator each belongs to, and why an operator has none.

XNNPACK does not say. But its kernels come in the operators' order, and their names tell their kind. So we
find every cheapest way to explain the names by the operators, and trust only what all those ways agree on.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from runtime.model.graph import ABSENT, Operator, Subgraph

_RESHAPES = "Static Reshape|Static Expand Dims|Fuse Dims|Split Dims|Copy"
_DENSE = "Fully Connected|Dynamic Fully Connected"
_TABLE = "Invalid Unary Op"  # what XNNPACK calls a lookup table that stands for a chain of 8-bit operators
_ANY_ELEMENTWISE = f"{_TABLE}|Unary Elementwise|Binary Elementwise"

_ELEMENTWISE = {
    "ABS": "Abs", "ADD": "Add", "CEIL": "Ceiling", "COS": "Cosine", "DEQUANTIZE": "Convert",
    "DIV": "Divide|Multiply", "ELU": "ELU", "EXP": "Exp", "FLOOR": "Floor", "GELU": "GELU|ApproxGELU",
    "HARD_SWISH": "HardSwish", "LEAKY_RELU": "LeakyReLU", "LOG": "Log", "LOGISTIC": "Sigmoid",
    "MAXIMUM": "Maximum|Clamp", "MINIMUM": "Minimum|Clamp", "MUL": "Multiply", "NEG": "Negate",
    "PRELU": "PReLU", "QUANTIZE": "Convert", "RELU": "Clamp", "RELU6": "Clamp", "RELU_0_TO_1": "Clamp",
    "RELU_N1_TO_1": "Clamp", "ROUND": "Bankders Rounding|Bankers Rounding", "RSQRT": "Reciprocal Square Root",
    "SIN": "Sine", "SQRT": "Square Root", "SQUARE": "Square", "SQUARED_DIFFERENCE": "Squared Difference",
    "SUB": "Subtract", "TANH": "TanH",
}  # fmt: skip
KERNELS_OF = {
    **{type: f"{kinds}|{_ANY_ELEMENTWISE}" for type, kinds in _ELEMENTWISE.items()},
    "AVERAGE_POOL_2D": "Average Pooling|Clamp", "BATCH_MATMUL": f"Batch Matrix Multiply|{_DENSE}",
    "CONCATENATION": "Copy", "CONV_2D": f"Convolution|{_DENSE}", "DEPTH_TO_SPACE": "Depth To Space|Transpose",
    "DEPTHWISE_CONV_2D": f"Convolution|{_DENSE}", "EXPAND_DIMS": _RESHAPES, "FULLY_CONNECTED": _DENSE,
    "MAX_POOL_2D": "Max Pooling|Clamp", "MEAN": "Mean|Mean Squared|Normalize", "PAD": "Constant Pad",
    "REDUCE_MAX": "Reduce Max", "REDUCE_MIN": "Reduce Min", "RESHAPE": _RESHAPES,
    "RESIZE_BILINEAR": "Resize Bilinear", "SLICE": "Slice", "SOFTMAX": "Softmax",
    "SPACE_TO_DEPTH": "Space To Depth|Transpose", "SPLIT": "Copy|Slice", "SQUEEZE": _RESHAPES,
    "STRIDED_SLICE": "Slice", "SUM": "Sum|Normalize", "TRANSPOSE": "Transpose",
    "TRANSPOSE_CONV": "Deconvolution", "Convolution2DTransposeBias": "Deconvolution",
    "MaxPoolingWithArgmax2D": "ArgMax Pooling", "MaxUnpooling2D": "Unpooling",
    "READ_VARIABLE": "Copy", "ASSIGN_VARIABLE": "Copy",
}  # fmt: skip
"""For each operator type that XNNPACK takes, the kinds of kernel that may do its main work."""

_PRODUCTS = ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "BATCH_MATMUL", "TRANSPOSE_CONV")
_PREPARATIONS = ("Static Reshape", "Convert", "Pack LH")
_OFTEN_MERGED = (
    "RELU", "PAD", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "QUANTIZE", "DEQUANTIZE", "TRANSPOSE",
    "READ_VARIABLE", "ASSIGN_VARIABLE",
)  # fmt: skip

# What an explanation costs. One that fits the table costs nothing.
_USUAL_MERGE, _UNUSUAL_MERGE, _UNEXPLAINED = 2, 3, 5
_MAX_UNEXPLAINED_KERNELS = 8
_BEAM = 4 * _UNEXPLAINED

# What XNNPACK asks of an operator that it takes.
_TYPES = ("float32", "float16", "int8", "uint8")
_WITH_WEIGHTS = ("CONV_2D", "DEPTHWISE_CONV_2D", "PRELU")
_WITH_PARAMETERS = ("MEAN", "PAD", "RESHAPE", "RESIZE_BILINEAR", "SLICE", "STRIDED_SLICE", "SUM", "TRANSPOSE")
_MAX_RANK = 6


class Stretch(NamedTuple):
    """Some neighbouring operators, and the kernels that do their work. It cannot be divided for certain."""

    operators: range
    kernels: range


def align(operators: Sequence[Operator], kernel_names: Sequence[str]) -> list[Stretch]:
    """Divide both sequences into as many matching stretches as is certain."""
    if not kernel_names:
        return [Stretch(range(len(operators)), range(0))]
    kinds = [name.partition(" (")[0] for name in kernel_names]
    # For each count of operators explained: from the count of kernels used to the least cost and its ways.
    layers: list[dict[int, tuple[int, list[int]]]] = [{0: (0, [])}]
    for operator in operators:
        layer: dict[int, tuple[int, list[int]]] = {}
        for start, (cost_so_far, _) in layers[-1].items():
            for end, cost in _explanations(operator, kinds, start):
                total = cost_so_far + cost
                least, ways = layer.get(end, (total, []))
                if total <= least:
                    layer[end] = total, [*ways, start] if total == least else [start]
        limit = min(cost for cost, _ in layer.values()) + _BEAM
        layers.append({end: entry for end, entry in layer.items() if entry[0] <= limit})
    ends, cuts = {len(kinds)} & layers[-1].keys(), []
    for count in reversed(range(len(layers))):
        if len(ends) == 1:
            cuts.append((count, min(ends), layers[count][min(ends)][0]))
        ends = {start for end in ends for start in layers[count][end][1]}
    return _stretches(cuts[::-1]) if cuts else [Stretch(range(len(operators)), range(len(kinds)))]


def _stretches(cuts: list[tuple[int, int, int]]) -> list[Stretch]:
    """Each cut has an operator count, a kernel count and a cost. One between two puzzles is only a guess."""
    is_puzzle = [after[2] - before[2] >= _UNEXPLAINED for before, after in itertools.pairwise(cuts)]
    sure = [
        cut
        for i, cut in enumerate(cuts)
        if not (0 < i < len(is_puzzle) and is_puzzle[i - 1] and is_puzzle[i])
    ]
    return [Stretch(range(a[0], b[0]), range(a[1], b[1])) for a, b in itertools.pairwise(sure)]


def _explanations(operator: Operator, kinds: Sequence[str], start: int) -> Iterator[tuple[int, int]]:
    """Yield the end and the cost of each run of kernels from `start` that the operator might have made."""
    if operator.type == "VAR_HANDLE":  # it only names a variable
        yield start, 0
        return
    yield start, _USUAL_MERGE if operator.type.startswith(_OFTEN_MERGED) else _UNUSUAL_MERGE
    for end in range(start + 1, min(start + _MAX_UNEXPLAINED_KERNELS, len(kinds)) + 1):
        yield end, _UNEXPLAINED * (end - start)
    main = KERNELS_OF.get(operator.type, "").split("|")
    if operator.type == "MUL" and operator.inputs[0] == operator.inputs[1]:
        main = ["Square", _TABLE]
    end = start
    while operator.type in _PRODUCTS and end < len(kinds) and kinds[end] in _PREPARATIONS:
        end += 1
    if end < len(kinds) and kinds[end] in main:
        end += 1
        yield end, 0
        while operator.type == "SPLIT" and end < len(kinds) and kinds[end] in main:
            end += 1
            yield end, 0 if end - start <= len(operator.outputs) else _UNEXPLAINED
        has_activation = operator.options.get("fused_activation_function", "NONE") != "NONE"
        if end < len(kinds) and kinds[end] == "Clamp" and has_activation:
            yield end + 1, 0
        if end < len(kinds) and kinds[end] == "Static Reshape" and operator.type in _PRODUCTS:
            yield end + 1, 1


def why_not_delegated(subgraph: Subgraph, operator: Operator) -> str:
    """Say why XNNPACK leaves an operator to the builtin kernels, as far as that can be known."""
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
