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
    """Return onert's spelling, such as Conv2D for CONV_2D. A name not in capitals is left as it is."""
    if not operator_type.isupper():
        return operator_type
    return _ONERT_NAMES.get(operator_type) or operator_type.title().replace("_", "")


def normalised_type(name: str) -> str:
    """Return a key that is equal for every spelling of one operator type."""
    squeezed = name.replace("_", "").strip().upper()
    return next((v.upper() for k, v in _ONERT_NAMES.items() if k.replace("_", "") == squeezed), squeezed)
