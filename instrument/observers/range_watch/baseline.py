"""What each tensor was like in calibration, and which recorded tensor a live one is."""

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
