"""The version that an operator must declare, so that a runtime too old for it refuses the file.

Each type or option that a kernel learned has a version, and an operator needs the highest that it uses. The
rules cover what quantizing, fusing and training bring in. For the rest the file's own version stands.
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
