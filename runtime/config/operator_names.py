"""Operator types as onert spells them, in configuration keys and exec_time.json."""

from __future__ import annotations

_SPELLINGS = {
    "AVERAGE_POOL_2D": "AvgPool2D",
    "BATCH_MATMUL": "BatchMatMul",
    "BATCH_TO_SPACE_ND": "BatchToSpaceND",
    "CONCATENATION": "Concat",
    "ELU": "ELU",
    "GELU": "GELU",
    "LSTM": "LSTM",
    "MAXIMUM": "Max",
    "MEAN": "ReduceMean",
    "MINIMUM": "Min",
    "PRELU": "PReLU",
    "RELU": "ReLU",
    "REVERSE_V2": "Reverse",
    "RNN": "RNN",
    "RSQRT": "RSqrt",
    "SPACE_TO_BATCH_ND": "SpaceToBatchND",
    "SUM": "ReduceSUM",
    "TOPK_V2": "TopKV2",
}
"""The types that onert names otherwise than by their words with capitals."""

_FAMILIES = {
    "ArgMinMax": "ARG_MAX ARG_MIN",
    "BinaryArithmetic": "ADD SUB MUL DIV",
    "Comparison": "EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL",
    "ElementwiseActivation": "ELU GELU LEAKY_RELU LOGISTIC RELU RELU6 RELU_N1_TO_1 TANH",
    "ElementwiseBinary": "FLOOR_DIV FLOOR_MOD LOGICAL_AND LOGICAL_OR MAXIMUM MINIMUM",
    "ElementwiseUnary": "ABS CAST COS DEQUANTIZE EXP FLOOR LOG LOGICAL_NOT NEG QUANTIZE ROUND RSQRT SIN SQRT "
    "SQUARE ZEROS_LIKE",
    "LSTM": "UNIDIRECTIONAL_SEQUENCE_LSTM",
    "Pad": "PADV2",
    "Pool2D": "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D",
    "Reduce": "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM",
    "Select": "SELECT_V2",
}
"""onert's operations that stand for several of a file's types."""

_FAMILY_OF = {type: family for family, types in _FAMILIES.items() for type in types.split()}
_TIMED_AS_ONE = ("ArgMinMax", "Comparison", "LSTM", "Pad", "Select")
_TIMED_AS = {type: family for type, family in _FAMILY_OF.items() if family in _TIMED_AS_ONE}
_TIMED_AS |= {"RELU6": "ReLU", "RELU_N1_TO_1": "ReLU"}

_CUSTOM = "Custom"
_INTERNAL = "Permute ConvertFp16ToFp32 ConvertFp32ToFp16"
_CUSTOM_IN_FILES = "DetectionPostProcess Einsum FusedBatchNorm MatrixBandPart StatelessRandomUniform"
ONERT_OPERATIONS = (*_FAMILIES, _CUSTOM, *_INTERNAL.split(), *_CUSTOM_IN_FILES.split())
"""What may follow OP_BACKEND_, beside the builtin operator types."""


def onert_name(operator_type: str) -> str:
    """Return its name in exec_time.json, such as Conv2D for CONV_2D. A name not in capitals stays."""
    return _TIMED_AS.get(operator_type) or _SPELLINGS.get(operator_type) or _capitalised(operator_type)


def _capitalised(operator_type: str) -> str:
    """Return its words with capitals, as Maximum."""
    return operator_type.title().replace("_", "") if operator_type.isupper() else operator_type


def normalised_type(name: str) -> str:
    """Return a key that is equal for every spelling of one operator type."""
    squeezed = name.replace("_", "").strip().upper()
    return next((v.upper() for k, v in _SPELLINGS.items() if k.replace("_", "") == squeezed), squeezed)


def pin_keys(operator_type: str, *, is_custom: bool) -> list[str]:
    """Return the keys of `Config.op_backend_types` that cover a type: its own, then its family's."""
    family = _CUSTOM if is_custom else _FAMILY_OF.get(operator_type)
    return [normalised_type(name) for name in (operator_type, family) if name]
