"""What each tensor was like in calibration, which one a live tensor is, and the limits it is held to."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from instrument.core.batches import TensorInfo
from instrument.core.events import ModelInfo
from instrument.errors import UsageError
from instrument.records import RecordedRanges, TensorKey

INT8_STEPS = 255

_LEAST_MARGIN = 0.15
_COLLAPSED_STEPS, _TELLING_STEPS = 16, 1.5
_NARROWER = 4
_KEPT_RUNS = 256
_LEAST_SHARE_OF_NAMES = 0.5
_ROUNDING_SHARE = 0.03  # how far quantization noise may move an extreme, as a share of the range
_SATURATED_VALUES = 0.05  # divided by the calibration runs: the share of values at a limit that is let pass
_LEAST_VALUES = 0.001
_BOUNDED_INPUT_VALUES = 0.03  # an ordinary image has a few white pixels
_PILED_SHARE = 0.05
_ACTIVATION_BOUNDS = 1, 6
_DOUBT_DEVIATIONS = 2.5


class Baseline:
    """One tensor's calibration. Its memory does not grow with the number of runs."""

    def __init__(self, name: str, bounds: tuple[float, float], rows: NDArray[Any]) -> None:
        self.name, self.runs = name, len(rows)
        self.low, self.high = min(bounds[0], 0.0), max(bounds[1], 0.0)  # as quantizers widen it
        self.width = self.high - self.low
        ranks = np.linspace(0, len(rows) - 1, min(len(rows), _KEPT_RUNS)).round().astype(int)
        self.minima, self.maxima, self.spans = (
            np.sort(values.astype(np.float64))[ranks] for values in (*rows.T, rows[:, 1] - rows[:, 0])
        )
        self.margin = self.width * (_LEAST_MARGIN + 1 / math.sqrt(self.runs))
        """How far past its range a float tensor must go to count. A few samples say less about the rest."""
        step = self.width / INT8_STEPS
        narrow = min(_COLLAPSED_STEPS * step, float(self.spans[len(self.spans) // 20]) / _NARROWER)
        self.collapsed_below = narrow if narrow >= _TELLING_STEPS * step else 0.0
        """The span under which it has collapsed. It is 0 if calibration too had many runs of a few steps."""


class Baselines:
    """The baselines of all the tensors in a recording."""

    def __init__(self, recording: RecordedRanges, rule: str) -> None:
        if not hasattr(recording, "extremes"):
            raise UsageError(f"RangeWatch takes a recording such as read_ranges(path), not {recording!r:.80}")
        self._hashes, self._has_names = dict(recording.hashes), bool(recording.names)
        self._by_key = {
            key: Baseline(recording.names.get(key, ""), bounds, recording.extremes[key])
            for key, bounds in recording.ranges(rule).items()
        }
        if not self._by_key:
            raise UsageError(
                "the recording has no ranges; record some on the float model with `optap calibrate`"
            )
        uses = Counter(baseline.name for baseline in self._by_key.values())
        self._by_name = {b.name: b for b in self._by_key.values() if b.name and uses[b.name] == 1}

    def match(self, model: ModelInfo | None, infos: Sequence[TensorInfo]) -> list[Baseline | None]:
        """Return each tensor's baseline: by its place in the recorded model, and by name in any other."""
        position = self._position_of(model)
        if position is not None:
            return [self._by_key.get(TensorKey(position, i.subgraph, i.index, i.position)) for i in infos]
        return [self._named(info) for info in infos]

    def are_of(self, model: ModelInfo | None, seen: Mapping[TensorInfo, Baseline | None]) -> bool:
        """Tell from the float and quantized tensors of a whole run whether the ranges are meant for it."""
        matched = {baseline for baseline in seen.values() if baseline}
        if not self._has_names:  # then only the float model can be matched, by its structure
            return all(seen.values()) and not any(info.scale for info in seen)
        if self._position_of(model) is not None:
            return True
        own = [info for info in seen if "quantize" not in info.operator_type.lower() or info.scale]
        return len(matched) > _LEAST_SHARE_OF_NAMES * min(len(own), len(self._by_name)) > 0

    def doubt_about(self, model: ModelInfo | None, seen: Mapping[TensorInfo, Baseline | None]) -> str | None:
        """Say why ranges that fit a model's tensors may yet be another's. An int8 model has its own hash."""
        if not self._hashes:
            return "do not say which model they are of"
        is_other = model and model.hash and model.hash not in self._hashes.values()
        return "were recorded on another file" if is_other and not any(i.scale for i in seen) else None

    def _position_of(self, model: ModelInfo | None) -> int | None:
        if not self._has_names:
            return int(model.properties.get("position", 0)) if model else 0
        return next((at for at, hash in self._hashes.items() if model and hash == model.hash), None)

    def _named(self, info: TensorInfo) -> Baseline | None:
        for name in (info.name, *info.stands_for):
            if name in self._by_name:
                return self._by_name[name]
        # Converters add a suffix to the inputs that they quantize.
        key = TensorKey(0, info.subgraph, info.index, TensorInfo.INPUT)
        same = self._by_key.get(key) if info.position == TensorInfo.INPUT else None
        return same if same and info.name.startswith(same.name) else None


def expectation_of(info: TensorInfo, baseline: Baseline) -> tuple[list[float], list[float]]:
    """Return a tensor's limits, and the usual shares of runs that go under, go over and collapse.

    The limits are a floor, a ceiling, the share of values that may saturate at each, and the least span.
    """
    sides = (
        _side(info, baseline, -baseline.low, -baseline.minima),
        _side(info, baseline, baseline.high, baseline.maxima),
    )
    (depth, at_lowest, under), (ceiling, at_highest, over) = sides
    collapsed = float(np.mean(baseline.spans < 2 * baseline.collapsed_below))
    return [-depth, ceiling, at_lowest, at_highest, baseline.collapsed_below], [under, over, collapsed]


def _side(
    info: TensorInfo, baseline: Baseline, end: float, extremes: NDArray[Any]
) -> tuple[float, float, float]:
    """Judge one end of a range, whose sign has been made positive, from the calibration's extremes there.

    Return the value past which a run counts, the share of values that may saturate, and the usual share
    of runs that count.
    """
    if not info.scale:
        return end + baseline.margin, 0.0, float(np.mean(extremes > end + baseline.margin))
    is_input = info.position == info.INPUT
    limit = end - max(info.scale, 0 if is_input else _ROUNDING_SHARE * baseline.width)
    reached = int(np.sum(np.abs(extremes - end) <= baseline.width / INT8_STEPS))
    is_bounded = reached > max(2, _PILED_SHARE * len(extremes)) or any(
        math.isclose(end, bound, rel_tol=0.01) for bound in _ACTIVATION_BOUNDS
    )
    # Where the float tensor cannot go further either, as after a ReLU or a softmax, saturating loses nothing.
    if limit <= 0 or (is_bounded and not is_input):
        return math.inf, 0.0, 0.0
    passed = _BOUNDED_INPUT_VALUES if is_bounded else max(_LEAST_VALUES, _SATURATED_VALUES / baseline.runs)
    return limit, passed, _at_most(float(np.mean(extremes > limit)), baseline.runs)


def _at_most(share: float, runs: int) -> float:
    """Return the largest true share that is likely if this one was seen in so many runs (Wilson's bound)."""
    doubt = _DOUBT_DEVIATIONS**2 / runs
    return (share + doubt / 2 + math.sqrt(doubt * share * (1 - share) + doubt**2 / 4)) / (1 + doubt)
