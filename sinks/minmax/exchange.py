"""Ranges as JSON, which litert-quantizer and onnxruntime load. Its metadata keeps what else optap needs."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from instrument import TensorKey

Range = tuple[float, float]

_VERSION = 1
_KEPT_RUNS = 256
_EXCLUSION_FIELDS = 8


class Exported(NamedTuple):
    runs: int
    hashes: dict[int, str]
    names: Mapping[TensorKey, str]
    extremes: Mapping[TensorKey, NDArray[np.float32]]
    """The file keeps only some of a long recording's runs."""
    exclusions: list[list[int]]
    """Each is a key's four numbers, the run, and the three counts."""
    ranges: dict[str, dict[TensorKey, Range]]
    """By each rule, over all runs."""


def encode(exported: Exported, rule: str) -> str:
    """Other quantizers get the ranges by `rule`."""
    named = {exported.names[key]: bounds for key, bounds in exported.ranges[rule].items()}
    tensors = {
        exported.names[key]: {
            "key": key,
            "runs": _packed(_thinned(rows), "<f4"),
            "ranges": {other: ranges[key] for other, ranges in exported.ranges.items() if other != rule},
        }
        for key, rows in exported.extremes.items()
    }
    own = {"version": _VERSION, "hashes": exported.hashes, "runs": exported.runs, "rule": rule}
    own |= {"tensors": tensors, "exclusions": _packed(exported.exclusions, "<i8")}
    for_litert = {
        "model_qsvs": {name: {"min": [low], "max": [high]} for name, (low, high) in named.items()},
        "metadata": {"optap": own},
    }
    for_onnxruntime = {
        "CLS": "TensorsData",
        "data": {name: {"lowest": low, "highest": high} for name, (low, high) in named.items()},
        "calibration_method": {"CLS": "CalibrationMethod", "value": "CalibrationMethod.MinMax"},
        "smooth_quant": False,
    }
    return json.dumps(for_onnxruntime | for_litert, indent=1)


def decode(content: bytes) -> Exported:
    """Raise ValueError with the cause, or what a misshapen document leads to."""
    document = json.loads(content)
    if not (own := document.get("metadata", {}).get("optap")):
        raise ValueError("it does not say which model it is of; give the file that `optap calibrate` wrote")
    if own["version"] > _VERSION:
        raise ValueError(f"it is in format version {own['version']}; upgrade optap")
    names, extremes, ranges = {}, {}, dict[str, dict[TensorKey, Range]]()
    for name, tensor in own["tensors"].items():
        key, shown = TensorKey(*map(int, tensor["key"])), document["model_qsvs"][name]
        names[key], extremes[key] = name, _unpacked(tensor["runs"], "<f4", 2)
        by_rule = {**tensor["ranges"], own["rule"]: [*shown["min"], *shown["max"]]}
        bounds = np.array([*by_rule.values(), *extremes[key]], np.float64)
        if not (extremes[key].size and np.isfinite(bounds).all() and (bounds[:, 0] <= bounds[:, 1]).all()):
            raise ValueError(f"{name!r} has no usable range")
        for rule, (low, high) in by_rule.items():
            ranges.setdefault(rule, {})[key] = float(low), float(high)
    hashes = {int(position): str(hash) for position, hash in own["hashes"].items()}
    exclusions = _unpacked(own["exclusions"], "<i8", _EXCLUSION_FIELDS).tolist()
    return Exported(int(own["runs"]), hashes, names, extremes, exclusions, ranges)


def _thinned(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return runs from all over the recording, and those with its two extremes."""
    spread = np.linspace(0, len(rows) - 1, _KEPT_RUNS).round().astype(int)
    return rows.take(np.unique([*spread, rows[:, 0].argmin(), rows[:, 1].argmax()]), axis=0)


def _packed(rows: Any, dtype: str) -> str:
    return base64.b64encode(np.asarray(rows, dtype).tobytes()).decode()


def _unpacked(text: str, dtype: str, columns: int) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(text, validate=True), dtype).reshape(-1, columns)
