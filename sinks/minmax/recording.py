"""Recorded ranges in memory, the rules that combine their runs, and their form as JSON."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from instrument import TensorKey, UsageError
from sinks.files import StrPath, written_atomically

Range = tuple[float, float]

RULES = ("percentile", "absolute", "moving-average")

_PERCENTILES = 1, 99
_AVERAGED_RUNS = 16
_AVERAGE_KEEPS = 0.9
_JSON_VERSION = 1
_KEPT_RUNS = 256
_EXCLUSION_FIELDS = 8  # a key's four numbers, the run, and the three counts


class Exclusion(NamedTuple):
    """How many of one tensor's values in one run were kept out of its range."""

    key: TensorKey
    run: int
    nans: int
    infinities: int
    masks: int


@dataclass
class Recording:
    runs: int = 0
    hashes: dict[int, str] = field(default_factory=dict)
    """Each model's hash by its position in the package. It is empty unless that is known of every run."""
    names: dict[TensorKey, str] = field(default_factory=dict)
    extremes: Mapping[TensorKey, NDArray[np.float32]] = field(default_factory=dict)
    """For each tensor, a row of min and max for each run that gave it a value."""
    exclusions: list[Exclusion] = field(default_factory=list)
    _exported_ranges: dict[str, dict[TensorKey, Range]] = field(default_factory=dict, repr=False)
    """By each rule, if this was read from one JSON file, which may have only some of the runs."""

    def ranges(
        self, rule: str = "percentile", *, percentiles: tuple[float, float] = _PERCENTILES
    ) -> dict[TensorKey, Range]:
        """Return each tensor's (low, high) by one of `RULES`. Only the moving average depends on order."""
        rule = _checked_rule(rule)
        if not 0 <= percentiles[0] <= percentiles[1] <= 100:
            raise UsageError(f"percentiles must rise from 0 to 100, unlike {percentiles}")
        if rule in self._exported_ranges and tuple(percentiles) == _PERCENTILES:
            return dict(self._exported_ranges[rule])
        low, high = (0, 100) if rule == "absolute" else percentiles
        ranges = {}
        for key, rows in self.extremes.items():
            minima, maxima = rows.astype(np.float64).T
            if rule == "moving-average":
                ranges[key] = -_moving_maximum(-minima), _moving_maximum(maxima)
            else:
                ranges[key] = float(np.percentile(minima, low)), float(np.percentile(maxima, high))
        return ranges

    def export_json(self, path: StrPath, rule: str = "percentile", *, overwrite: bool = False) -> None:
        """Write the ranges by tensor name, in one file that optap, litert-quantizer and onnxruntime load."""
        rule, names = _checked_rule(rule), {self.names.get(key) for key in self.extremes}
        if None in names or len(names) < len(self.extremes):
            raise UsageError(
                "these tensors lack names of their own; give the ranges to `optap quantize` instead"
            )
        with written_atomically(path, overwrite=overwrite) as draft:
            draft.write_text(_as_json(self, rule), encoding="utf-8")


def _checked_rule(rule: str) -> str:
    rule = rule.lower().replace("_", "-")
    if rule not in RULES:
        raise UsageError(f"there is no rule {rule!r}; choose from {', '.join(RULES)}")
    return rule


def _moving_maximum(values: NDArray[Any]) -> float:
    average, *rest = np.maximum.reduceat(values, np.arange(0, len(values), _AVERAGED_RUNS))
    for value in rest:
        average = _AVERAGE_KEEPS * average + (1 - _AVERAGE_KEEPS) * value
    return float(average)


def _as_json(recording: Recording, rule: str) -> str:
    """Other quantizers get the ranges by `rule`. The metadata keeps what else optap needs."""
    ranges = {each: recording.ranges(each) for each in RULES}
    named = {recording.names[key]: bounds for key, bounds in ranges.pop(rule).items()}
    tensors = {
        recording.names[key]: {
            "key": key,
            "runs": _packed(_thinned(rows), "<f4"),
            "ranges": {other: by_key[key] for other, by_key in ranges.items()},
        }
        for key, rows in recording.extremes.items()
    }
    exclusions = [[*key, *numbers] for key, *numbers in recording.exclusions]
    own = {"version": _JSON_VERSION, "hashes": recording.hashes, "runs": recording.runs, "rule": rule}
    own |= {"tensors": tensors, "exclusions": _packed(exclusions, "<i8")}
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


def from_json(content: bytes) -> Recording:
    """Raise ValueError with the cause, or what a misshapen document leads to."""
    document = json.loads(content)
    if not (own := document.get("metadata", {}).get("optap")):
        raise ValueError("it does not say which model it is of; give the file that `optap calibrate` wrote")
    if own["version"] > _JSON_VERSION:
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
    excluded = _unpacked(own["exclusions"], "<i8", _EXCLUSION_FIELDS).tolist()
    exclusions = [Exclusion(TensorKey(*numbers[:4]), *numbers[4:]) for numbers in excluded]
    return Recording(int(own["runs"]), hashes, names, extremes, exclusions, ranges)


def _thinned(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return runs from all over the recording, and those with its two extremes."""
    spread = np.linspace(0, len(rows) - 1, _KEPT_RUNS).round().astype(int)
    return rows.take(np.unique([*spread, rows[:, 0].argmin(), rows[:, 1].argmax()]), axis=0)


def _packed(rows: Any, dtype: str) -> str:
    return base64.b64encode(np.asarray(rows, dtype).tobytes()).decode()


def _unpacked(text: str, dtype: str, columns: int) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(text, validate=True), dtype).reshape(-1, columns)
