"""The observer that tells when traffic leaves the calibrated ranges."""

from __future__ import annotations

import logging
import math
import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from instrument.core.batches import TensorGroup, TensorInfo, Tensors
from instrument.core.events import Event, EventType, ModelInfo, Reading, Run
from instrument.core.observer import Observer
from instrument.errors import UsageError
from instrument.observers.range_watch.baseline import Baseline, Baselines
from instrument.observers.range_watch.findings import NAMED_TENSORS, Departure, RangeFinding, count_readings
from instrument.observers.range_watch.window import WINDOW_RUNS, Window
from instrument.observers.sound_values import sound_extremes
from instrument.records import RecordedRanges

_log = logging.getLogger("optap")

_CHECK_EVERY_RUNS = 16
_MAX_MODELS, _MAX_GROUPS = 16, 8192
_MAX_PUBLISHED_TENSORS = 24  # each is two series in Prometheus, for good
_NOT_SATURATED = math.nan, math.nan


class _Route(NamedTuple):
    """Which tensors of a group are watched, and their columns in the window."""

    positions: list[int]
    columns: NDArray[Any]
    seen: dict[TensorInfo, Baseline | None]


@dataclass(eq=False)
class _Model:
    window: Window = field(default_factory=Window)
    routes: dict[TensorGroup, _Route] = field(default_factory=dict)
    is_related: bool | None = None
    finding: RangeFinding | None = None
    published: dict[tuple[str, str], Departure] = field(default_factory=dict)
    last_run: int = 0


class RangeWatch(Observer):
    """Names the first tensors that clip, or have collapsed into a few steps, in much of the recent traffic.

    `recording` is the float model's, from `read_ranges`, and `rule` the one that it was quantized with. The
    watched model is that float model or a quantized one made from it. The watch stays attached. It logs a
    warning when traffic leaves the ranges, and publishes counter readings for any tracer on the bus.
    """

    mask = EventType.TENSOR_EVENT

    def __init__(self, recording: RecordedRanges, rule: str = "percentile") -> None:
        self.last_finding: RangeFinding | None = None
        """The latest finding, which stays when traffic fits again."""
        self.runs = 0
        """How many runs it has compared with the ranges."""
        self._baselines = Baselines(recording, rule)
        self._models: dict[ModelInfo | None, _Model] = {}
        self._parts: dict[Run | None, dict[ModelInfo | None, list[tuple[_Route, list[Any]]]]] = {}
        self._mismatch: str | None = None
        self._lock = threading.RLock()

    @property
    def finding(self) -> RangeFinding | None:
        """None while the recent traffic fits. Raises UsageError if the ranges are another model's."""
        if self._mismatch and not self.runs:
            raise UsageError(self._mismatch)
        recent = [model for model in list(self._models.values()) if self.runs - model.last_run < WINDOW_RUNS]
        return next((model.finding for model in recent if model.finding), None)

    def on_run_begin(self, run: Run) -> None:
        self._parts[run] = {}

    def on_tensor(self, event: Event) -> None:
        RangeWatch.on_tensors(self, Tensors.of(event))

    def on_tensors(self, tensors: Tensors) -> None:
        parts = self._parts.get(tensors.frame.run)
        if parts is None:
            return
        route, infos = self._route(tensors), tensors.group.tensors
        bounds = sound_extremes(tensors)[0] if route.positions else []
        measures = [
            tensors.saturation(i) if infos[i].scale else (bounds[2 * i], bounds[2 * i + 1], *_NOT_SATURATED)
            for i in route.positions
        ]
        parts.setdefault(tensors.frame.model, []).append((route, measures))

    def on_run_end(self, run: Run) -> None:
        parts = self._parts.pop(run, None)
        if not parts or run.status:
            return
        for info, groups in parts.items():
            with self._lock:
                readings = self._take(run, info, groups)
            for subscription in run.weights if readings else ():
                if subscription.observer is self:
                    subscription.bus.announce_readings(readings, info, subscription.publisher)
        if self._mismatch and not self.runs:
            raise UsageError(self._mismatch)

    def on_fork(self) -> None:
        self._lock, self._parts, self._models = threading.RLock(), {}, {}

    def _model(self, info: ModelInfo | None) -> _Model:
        if info not in self._models and len(self._models) >= _MAX_MODELS:
            del self._models[min(self._models, key=lambda each: self._models[each].last_run)]
        return self._models.get(info) or self._models.setdefault(info, _Model())

    def _route(self, tensors: Tensors) -> _Route:
        with self._lock:
            model = self._model(tensors.frame.model)
            if route := model.routes.get(tensors.group):
                return route
            reals = {
                position: info
                for position, info in enumerate(tensors.group.tensors)
                if info.phase == "forward" and (info.scale or tensors.kind(position) == "f")
            }
            baselines = self._baselines.match(tensors.frame.model, list(reals.values()))
            seen = dict(zip(reals.values(), baselines, strict=True))
            watched = {at: (info, baseline) for at, info in reals.items() if (baseline := seen[info])}
            if len(model.routes) >= _MAX_GROUPS:
                model.routes.clear()
            route = _Route(list(watched), model.window.columns_of(list(watched.values())), seen)
            return model.routes.setdefault(tensors.group, route)

    def _take(
        self, run: Run, info: ModelInfo | None, groups: list[tuple[_Route, list[Any]]]
    ) -> list[tuple[str, Reading]]:
        """Add one model's part of a run to its window. Return the readings to publish, if a check was due."""
        model = self._models.get(info)
        if model is None:
            return []
        if model.is_related is None:
            self._judge_relation(model, info, {k: v for route, _ in groups for k, v in route.seen.items()})
        rows = [row for _, measures in groups for row in measures]
        if not (model.is_related and rows):
            return []
        model.window.add(np.concatenate([route.columns for route, _ in groups]), np.array(rows, np.float64))
        model.last_run = self.runs = self.runs + 1
        return [] if model.window.runs % _CHECK_EVERY_RUNS else self._check(model, info, run)

    def _judge_relation(
        self, model: _Model, info: ModelInfo | None, seen: dict[TensorInfo, Baseline | None]
    ) -> None:
        model.is_related = self._baselines.are_of(info, seen)
        if not model.is_related:
            self._mismatch = (
                f"the ranges come from another model than {info.name if info else 'this one'};"
                " record them on it, or on its float original, with `optap calibrate`"
            )
            if self.runs:  # it goes on watching the model that does match
                _log.warning("%s", self._mismatch)

    def _check(self, model: _Model, info: ModelInfo | None, run: Run) -> list[tuple[str, Reading]]:
        tensors, before = model.window.departures(), model.finding
        model.finding = RangeFinding(info, tensors, run.id) if tensors else None
        self.last_finding = model.finding or self.last_finding
        if tensors and not (before and any(_key(tensors[0]) == _key(old) for old in before.tensors)):
            _log.warning("%s", model.finding)
        elif before and not tensors:
            _log.info("traffic fits the calibrated ranges of %s again", info.name if info else "the model")
        for tensor in tensors[:NAMED_TENSORS]:
            if len(model.published) < _MAX_PUBLISHED_TENSORS:
                model.published[_key(tensor)] = tensor
        # A gauge keeps its last value, so a tensor that was named once is published from then on.
        current = {_key(tensor): tensor for tensor in tensors if _key(tensor) in model.published}
        current |= {
            key: model.window.healed(old) for key, old in model.published.items() if key not in current
        }
        return [*count_readings(tensors), *(pair for each in current.values() for pair in each.readings())]


def _key(tensor: Departure) -> tuple[str, str]:
    return tensor.name, tensor.kind
