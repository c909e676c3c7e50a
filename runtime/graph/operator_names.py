"""Operator types as onert spells them, in configuration keys and exec_time.json."""

from __future__ import annotations

_ONERT_NAMES = {
    "AVERAGE_POOL_2D": "AvgPool2D",
    "BATCH_MATMUL": "BatchMatMul",
    "CONCATENATION": "Concat",
    "PRELU": "PReLU",
    "RELU": "ReLU",
    "RSQRT": "RSQRT",
    "MEAN": "ReduceMean",
    "SUM": "ReduceSUM",
}


def onert_name(operator_type: str) -> str:
    """CONV_2D is Conv2D. A name that is not in capitals, as a custom operator's, stays."""
    if not operator_type.isupper():
        return operator_type
    return _ONERT_NAMES.get(operator_type) or operator_type.title().replace("_", "")


def normalised_type(name: str) -> str:
    """The same for every spelling of one type."""
    squeezed = name.replace("_", "").strip().upper()
    return next((v.upper() for k, v in _ONERT_NAMES.items() if k.replace("_", "") == squeezed), squeezed)
