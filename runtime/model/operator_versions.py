"""The version that an operator must declare, and the release of TensorFlow Lite that first ran it.

A runtime that is too old for a version refuses the file. Each type or option that a kernel learned has a
version, and an operator needs the highest that it uses. The rules cover what quantizing, fusing and training
bring in. For the rest the file's own version stands.
"""

from __future__ import annotations

from dataclasses import replace

from runtime.model.graph import ABSENT, Model, Operator, Subgraph, Tensor

_INT8_AND_INT16 = {
    "ABS AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION GREATER_EQUAL LESS LOGISTIC MAX_POOL_2D MEAN": (2, 3),
    "ADD MIRROR_PAD PACK PAD PADV2 REDUCE_MAX REDUCE_MIN RELU RELU6 RSQRT SOFTMAX TANH TOPK_V2": (2, 3),
    "BATCH_TO_SPACE_ND GATHER MAXIMUM MINIMUM MUL NOT_EQUAL RESIZE_BILINEAR": (2, 4),
    "RESIZE_NEAREST_NEIGHBOR SLICE SPACE_TO_BATCH_ND SPLIT UNPACK": (2, 4),
    "EQUAL SUB TRANSPOSE": (2, 5),
    "ARG_MAX ARG_MIN DEPTH_TO_SPACE GELU GREATER L2_NORMALIZATION LESS_EQUAL LOG_SOFTMAX SELECT": (2, 1),
    "SPACE_TO_DEPTH SPLIT_V SQUARED_DIFFERENCE STRIDED_SLICE SUM": (2, 1),
    "EXP FLOOR_MOD LOG REDUCE_PROD SQRT TRANSPOSE_CONV": (2, 2),
    "BROADCAST_TO FILL FLOOR_DIV": (3, 3),
    "REVERSE_V2 SPARSE_TO_DENSE SVDF TILE": (3, 1),
    "CONV_2D": (3, 4),
    "DEPTHWISE_CONV_2D": (3, 5),
    "FULLY_CONNECTED": (4, 7),
    "DEQUANTIZE": (2, 3),
    "DYNAMIC_UPDATE_SLICE": (1, 4),
    "GATHER_ND": (1, 3),
    "LEAKY_RELU": (1, 2),
}
"""The versions that brought int8 and int16 data."""

_BY_DATA_TYPE = {
    (type, element_type): version
    for types, versions in _INT8_AND_INT16.items()
    for type in types.split()
    for element_type, version in zip(("int8", "int16"), versions, strict=True)
} | {("DEQUANTIZE", "float16"): 3}

_DATA_INPUT = {"FILL": 1, "SELECT": 1, "SPLIT": 1, "SPARSE_TO_DENSE": 2, "TRANSPOSE_CONV": 2}
"""Where the data is not the first input."""

_HYBRID = {
    "BATCH_MATMUL": (1, 4, 1),
    "BIDIRECTIONAL_SEQUENCE_LSTM": (2, 3, 2),
    "BIDIRECTIONAL_SEQUENCE_RNN": (2, 3, 2),
    "CONV_2D": (2, 2, 5),
    "DEPTHWISE_CONV_2D": (4, 4, 6),
    "EMBEDDING_LOOKUP": (1, 1, 4),
    "FULLY_CONNECTED": (3, 9, 12),
    "LSTM": (3, 4, 3),
    "RNN": (2, 3, 2),
    "SVDF": (2, 4, 2),
    "TRANSPOSE_CONV": (2, 2, 2),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (2, 3, 2),
    "UNIDIRECTIONAL_SEQUENCE_RNN": (2, 3, 2),
}
"""For int8 weights and float results: the plain version, with asymmetric inputs, and with many scales."""

_WITH_BIAS_TYPE = {"CONV_2D": 8, "FULLY_CONNECTED": 11, "TRANSPOSE_CONV": 5}

_NO_TENSOR = Tensor("", "", ())

_FIRST_RELEASE = "1.5"
_RELEASES = {
    "ABS": "1.13 2.4 2.5 2.6 2.12",
    "ADD": "1.5 1.14 2.4 2.6 2.13 2.23",
    "ADD_N CEIL COS ELU MATRIX_DIAG MATRIX_SET_DIAG RANK REVERSE_SEQUENCE ROUND UNIQUE": "1.14",
    "ARG_MAX ARG_MIN": "1.9 1.14 2.9",
    "ATAN2 RELU_0_TO_1 UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM": "2.10",
    "AVERAGE_POOL_2D MAX_POOL_2D SOFTMAX": "1.5 1.14 2.3",
    "BATCH_MATMUL": "2.3 2.3 2.4 2.5",
    "BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND": "1.6 1.14 2.3 2.12",
    "BIDIRECTIONAL_SEQUENCE_LSTM GREATER LESS_EQUAL LOG_SOFTMAX": "1.14",
    "BIDIRECTIONAL_SEQUENCE_RNN UNIDIRECTIONAL_SEQUENCE_RNN LOGISTIC TANH": "1.14 1.14 2.3",
    "BITCAST BITWISE_XOR RIGHT_SHIFT": "2.13",
    "BROADCAST_ARGS CONV_3D_TRANSPOSE REDUCE_ALL VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE": "2.6",
    "BROADCAST_TO CALL_ONCE COMPLEX_ABS CONV_3D IMAG REAL RFFT2D": "2.5",
    "BUCKETIZE MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM": "2.8",
    "CAST": "1.5 2.7 2.8 2.9 2.12 2.15 2.17 2.21",
    "CONCATENATION": "1.5 1.14 2.3 2.14 2.21",
    "CONV_2D": "1.5 1.14 1.14 2.3 2.4 2.9 2.11 2.15",
    "CUMSUM": "2.4",
    "DENSIFY SEGMENT_SUM": "2.2",
    "DEPTH_TO_SPACE": "2.1 2.5",
    "DEPTHWISE_CONV_2D": "1.5 1.12 1.14 2.2 2.3 2.3 2.11",
    "DEQUANTIZE": "1.13.1 1.14 1.15 2.2 2.7 2.18 2.21 2.22",
    "DILATE REDUCE_WINDOW STABLEHLO_RNG_BIT_GENERATOR STABLEHLO_SCATTER": "2.15",
    "DIV": "1.6 2.3",
    "DYNAMIC_UPDATE_SLICE": "2.9 2.17 2.19 2.20 2.21 2.22",
    "EMBEDDING_LOOKUP": "1.13 1.14 1.14 2.18 2.21",
    "EQUAL": "1.14 1.14 2.3 2.13 2.21",
    "EXP": "1.7 2.12",
    "EXPAND_DIMS POW SHAPE": "1.10",
    "FAKE_QUANT": "1.5 1.10",
    "FILL": "1.13 2.3 2.5 2.12",
    "FLOOR NEG SIN": "1.9",
    "FLOOR_DIV GREATER_EQUAL LESS": "1.14 1.14 2.13",
    "FLOOR_MOD": "1.13 2.13",
    "FULLY_CONNECTED": "1.5 1.10 1.14 1.14 2.0 2.1 2.3 2.3 2.3 2.11 2.15 2.17 2.18 2.21",
    "GATHER": "1.6 1.14 1.15 2.4 2.5 2.13 2.15",
    "GATHER_ND": "1.14 2.3 2.5 2.13 2.16",
    "GELU": "2.9",
    "HARD_SWISH IF WHILE": "1.15",
    "HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE": "2.5",
    "L2_NORMALIZATION SPACE_TO_DEPTH": "1.5 1.14",
    "LEAKY_RELU SPLIT_V": "1.13.1 2.3",
    "LOG": "1.14 2.15",
    "LOGICAL_AND LOGICAL_NOT LOGICAL_OR ONE_HOT REDUCE_ANY": "1.11",
    "LSTM": "1.7 1.10 1.14 2.3",
    "MAXIMUM MINIMUM": "1.14 1.14 2.3",
    "MEAN": "1.6 1.14 2.4",
    "MIRROR_PAD": "1.13.1 2.3 2.12",
    "MUL": "1.5 1.14 1.15 2.3 2.6 2.11 2.13 2.23",
    "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND": "2.1",
    "NOT_EQUAL": "1.14 1.14 2.3 2.21",
    "PACK": "1.11 1.14 2.3 2.13",
    "PAD": "1.5 1.14 2.4 2.6 2.20",
    "PADV2": "1.9 1.14 2.4 2.6 2.20",
    "PRELU": "1.8",
    "QUANTIZE": "1.14 1.15 2.7 2.21",
    "RANGE": "1.13 2.14",
    "REDUCE_MAX REDUCE_MIN": "1.11 1.14 2.5",
    "REDUCE_PROD": "1.11 2.6",
    "RELU": "1.5 2.1 2.5",
    "RELU6": "1.5 1.14 2.5",
    "RESIZE_BILINEAR": "1.7 1.14 2.2 2.5",
    "RESIZE_NEAREST_NEIGHBOR": "1.13.1 1.14 2.3 2.4",
    "REVERSE_V2": "1.14 2.2 2.5",
    "RNN": "1.5 1.14 2.3",
    "RSQRT": "1.10 2.5 2.15",
    "SELECT": "1.14 1.14 2.12",
    "SELECT_V2": "2.2 2.12",
    "SIGN": "2.11 2.12",
    "SLICE": "1.14 1.14 1.14 2.4 2.5 2.14 2.21",
    "SPARSE_TO_DENSE": "1.9 1.14 1.15",
    "SPLIT": "1.5 1.14 1.14 2.3",
    "SQRT": "1.10 2.21",
    "SQUARE ZEROS_LIKE": "1.12",
    "SQUARED_DIFFERENCE": "1.13.1 2.5",
    "SQUEEZE": "1.6 2.5",
    "STABLEHLO_ADD STABLEHLO_GATHER STABLEHLO_MAXIMUM STABLEHLO_MINIMUM STABLEHLO_MULTIPLY": "2.16",
    "STABLEHLO_PAD STABLEHLO_REDUCE_WINDOW": "2.16",
    "STABLEHLO_AND STABLEHLO_CASE STABLEHLO_CBRT STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT": "2.17",
    "STRIDED_SLICE": "1.6 1.14 2.1 2.2 2.5 2.6 2.14",
    "SUB": "1.6 1.14 2.3 2.4",
    "SUM": "1.10 1.15",
    "SVDF": "1.5 1.14 2.2 2.3",
    "TILE": "1.10.1 2.2 2.8",
    "TOPK_V2": "1.7 1.14 2.13",
    "TRANSPOSE": "1.6 1.14 1.15 2.3 2.4 2.12 2.14.4 2.22",
    "TRANSPOSE_CONV": "1.9 2.2 2.3 2.13 2.15",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "1.13.1 1.14 2.3 2.12",
    "UNPACK": "1.11 1.14 2.2 2.3 2.22",
    "UNSORTED_SEGMENT_MIN": "2.11",
    "WHERE": "1.14 2.8",
}
"""The release for versions 1, 2 and so on. The last one listed stands for later versions too."""
_BY_TYPE = {type: releases.split() for types, releases in _RELEASES.items() for type in types.split()}


def with_versions(model: Model) -> Model:
    """Raise each operator's version to what its types and options need."""
    subgraphs = []
    for graph in model.subgraphs:
        operators = (replace(op, version=max(op.version, _needed(graph, op))) for op in graph.operators)
        subgraphs.append(replace(graph, operators=tuple(operators)))
    return replace(model, subgraphs=tuple(subgraphs), content=None)


def _needed(graph: Subgraph, operator: Operator) -> int:
    if operator.is_custom or not operator.outputs:
        return 1
    inputs = [_NO_TENSOR if i == ABSENT else graph.tensors[i] for i in (*operator.inputs, *[ABSENT] * 4)]
    data, output = inputs[_DATA_INPUT.get(operator.type, 0)], graph.tensors[operator.outputs[0]]
    weights = inputs[2 if operator.type.endswith("LSTM") else 1]
    versions = [1, *(version for version, is_used in _features(operator, inputs, output) if is_used)]
    if data.quantization or data.element_type == "float16":
        versions.append(_BY_DATA_TYPE.get((operator.type, data.element_type), 1))
    if data.element_type == "int16" and operator.options.get("quantized_bias_type"):
        versions.append(_WITH_BIAS_TYPE.get(operator.type, 1))
    if operator.type in _HYBRID and (weights.element_type, output.element_type) == ("int8", "float32"):
        plain, asymmetric, per_channel = _HYBRID[operator.type]
        versions.append(asymmetric if operator.options.get("asymmetric_quantize_inputs") else plain)
        versions.append(per_channel if _is_per_channel(weights) else plain)
    return max(versions)


def _features(operator: Operator, inputs: list[Tensor], output: Tensor) -> list[tuple[int, bool]]:
    """List the operator's other versions, each with whether it is used."""
    option = operator.options.get
    match operator.type:
        case "BROADCAST_TO":
            return [(2, True)]
        case "CONV_2D":
            depths = [tensor.shape[3] for tensor in inputs[:2] if len(tensor.shape) == 4]
            return [(6, len(depths) == 2 and depths[0] > depths[1])]  # in groups
        case "DEPTHWISE_CONV_2D":
            return [(2, max(option("dilation_w_factor", 1), option("dilation_h_factor", 1)) > 1)]
        case "DEQUANTIZE":
            return [(5, _is_per_channel(inputs[0]))]
        case "EMBEDDING_LOOKUP":
            return [(4, _is_per_channel(inputs[1]))]
        case "FULLY_CONNECTED":
            return [(5, bool(option("keep_num_dims"))), (6, len(operator.inputs) == 2)]
        case "MUL":
            scales = [t.quantization.scale.max(initial=0) for t in (*inputs[:2], output) if t.quantization]
            return [(3, len(scales) == 3 and scales[0] * scales[1] >= scales[2] > 0)]
        case "QUANTIZE":
            return [(2, output.element_type == "int16"), (3, _is_per_channel(output))]
        case "RESIZE_BILINEAR":
            return [(3, bool(option("half_pixel_centers")))]
        case "RESIZE_NEAREST_NEIGHBOR":
            return [(3, bool(option("half_pixel_centers") or option("align_corners")))]
        case "TRANSPOSE_CONV":
            has_activation = option("fused_activation_function", "NONE") != "NONE"
            return [(3, inputs[3] is not _NO_TENSOR), (4, has_activation)]
    return []


def _is_per_channel(tensor: Tensor) -> bool:
    return tensor.quantization is not None and tensor.quantization.scale.size > 1


def oldest_runtime(model: Model) -> tuple[int, ...]:
    """Return the first release that has all the model's built-in operators, such as (2, 3, 0)."""
    needed = {_FIRST_RELEASE}
    for _, operator in model.operators():
        if not operator.is_custom:
            needed.update(_BY_TYPE.get(operator.type, [])[: operator.version])
    return max((*map(int, release.split(".")), 0)[:3] for release in needed)
