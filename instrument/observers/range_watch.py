"""The observer that compares each model's recent runs with its calibration, and words what it finds.

Some runs leave a range even in the traffic that it came from. So a tensor departs only if it does so in far
more of its recent runs than it did in calibration.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from instrument.core.batches import TensorGroup, TensorInfo, Tensors
from instrument.core.events import RANGES_CATEGORY, ModelInfo, Reading, Run
from instrument.errors import UsageError
from instrument.observers.baselines import INT8_STEPS, Baseline, Baselines, expectation_of
from instrument.observers.minmax import TensorObserver, sound_extremes
from instrument.records import RecordedRanges

NAMED_TENSORS = 3
BEYOND, AT_LIMIT, STEPS = "% of its range beyond it", "% of its values at the limit", "of 255 steps"

WINDOW_RUNS = 64

_LEAST_SHARE = 0.25
_LEAST_SHARE_SATURATED = 0.5  # an integer cannot show a margin, so every slight excess counts
_SURE, _LIKELY = 5.5, 2.5  # in standard deviations
_STAYING = 0.8

# The measures of a tensor in one run are those of `Tensors.saturation`, and the faults are judged from them.
_LOW, _HIGH, _AT_LOWEST, _AT_HIGHEST = range(4)
_UNDER, _OVER, _COLLAPSED = range(3)
_log = logging.getLogger("optap")
_CHECK_EVERY_RUNS = 16
_MAX_MODELS, _MAX_GROUPS = 16, 8192
_MAX_PUBLISHED_TENSORS = 24  # each is two series in Prometheus, for good
_NOT_SATURATED = math.nan, math.nan

_Groups = list[tuple["_Route", list[Any]]]
"""The route and the measures of each group of a model's tensors, in one run."""
_Parts = dict[ModelInfo | None, _Groups]


@dataclass(frozen=True)
class Departure:
    """How one tensor differs from its calibration."""

    name: str
    """The tensor's name in the float model."""
    tensor: TensorInfo
    """The tensor as the watched model has it."""
    kind: Literal["clips", "collapsed"]
    share_of_runs: float
    amount: float
    """The median over those runs, in `units`."""
    units: str
    calibrated: tuple[float, float]
    seen: tuple[float, float]
    """The median minimum and maximum of those runs."""

    def __str__(self) -> str:
        amount = f"{self.amount:.3g}" if self.amount < 100 else f"{self.amount:,.0f}"
        how = {
            BEYOND: f"clips, by {amount}% of its range,",
            AT_LIMIT: f"clips, with {amount}% of its values at the limit,",
            STEPS: f"has collapsed into {amount} of 255 steps",
        }[self.units]
        return (
            f"{'input' if self.tensor.position == TensorInfo.INPUT else 'tensor'} {self.name!r} {how} in"
            f" {self.share_of_runs:.0%} of recent runs (it spans {self.seen[0]:.4g} to {self.seen[1]:.4g},"
            f" and was calibrated for {self.calibrated[0]:.4g} to {self.calibrated[1]:.4g})"
        )

    def readings(self) -> list[tuple[str, Reading]]:
        name = f"{self.kind.capitalize()}: {self.name}"
        return [
            (name, Reading(100 * self.share_of_runs, "% of runs", RANGES_CATEGORY)),
            (name, Reading(self.amount, self.units, RANGES_CATEGORY)),
        ]


@dataclass(frozen=True)
class RangeFinding:
    """The tensors of one model that no longer fit their ranges."""

    model: ModelInfo | None
    tensors: tuple[Departure, ...]
    """In the order that the model computes them, so the first is nearest to the cause."""
    run: int
    """The number of the last run that was checked, as a log has it."""

    def __str__(self) -> str:
        others = len(self.tensors) - NAMED_TENSORS
        return (
            f"traffic has left the calibrated ranges of {self.model.name if self.model else 'the model'}: "
            + "; ".join(map(str, self.tensors[:NAMED_TENSORS]))
            + (f"; and {others} more" if others > 0 else "")
        )


class RangeWatch(TensorObserver[_Parts]):
    """Names the first tensors that clip, or have collapsed into a few steps, in much of the recent traffic.

    `recording` is the float model's, from `read_ranges`, and `rule` the one that it was quantized with. The
    watched model is that float model or a quantized one made from it. The watch stays attached. It logs a
    warning when traffic leaves the ranges, and publishes counter readings for any tracer on the bus.
    """

    def __init__(self, recording: RecordedRanges, rule: str = "percentile") -> None:
        super().__init__(dict)
        self.last_finding: RangeFinding | None = None
        """The latest finding, which stays when traffic fits again."""
        self.runs = 0
        """How many runs it has compared with the ranges."""
        self._baselines = Baselines(recording, rule)
        self._models: dict[ModelInfo | None, _Model] = {}
        self._mismatch: str | None = None

    @property
    def finding(self) -> RangeFinding | None:
        """None while the recent traffic fits. Raises UsageError if the ranges are another model's."""
        if self._mismatch and not self.runs:
            raise UsageError(self._mismatch)
        recent = [model for model in list(self._models.values()) if self.runs - model.last_run < WINDOW_RUNS]
        return next((model.finding for model in recent if model.finding), None)

    def _note(self, tensors: Tensors, parts: _Parts) -> None:
        route, infos = self._route(tensors), tensors.group.tensors
        bounds = sound_extremes(tensors)[0] if route.positions else []
        measures = [
            tensors.saturation(i) if infos[i].scale else (bounds[2 * i], bounds[2 * i + 1], *_NOT_SATURATED)
            for i in route.positions
        ]
        parts.setdefault(tensors.frame.model, []).append((route, measures))

    def on_run_end(self, run: Run) -> None:
        parts = self._notes.pop(run, None)
        if not parts or run.status:
            return
        for info, groups in parts.items():
            with self._lock:
                readings = self._take(run, info, groups)
            for subscription in self._takers(run) if readings else ():
                subscription.bus.announce_readings(readings, info, subscription.publisher)
        if self._mismatch and not self.runs:
            raise UsageError(self._mismatch)

    def on_fork(self) -> None:
        super().on_fork()
        self._models = {}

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

    def _take(self, run: Run, info: ModelInfo | None, groups: _Groups) -> list[tuple[str, Reading]]:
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
        elif doubt := self._baselines.doubt_about(info, seen):
            name = info.name if info else "the model"
            _log.warning("the ranges %s, so what the watch finds may not hold for %s", doubt, name)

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
        return [*_count_readings(tensors), *(pair for each in current.values() for pair in each.readings())]


def _count_readings(tensors: tuple[Departure, ...]) -> list[tuple[str, Reading]]:
    return [
        (name, Reading(sum(each.kind == kind for each in tensors), "tensors", RANGES_CATEGORY))
        for name, kind in (("Tensors that clip", "clips"), ("Tensors that collapsed", "collapsed"))
    ]


class Window:
    """The last runs of each tensor. Only one thread may use it at a time."""

    def __init__(self) -> None:
        self.runs = 0
        self._columns: dict[tuple[int, int, int], int] = {}
        self._tensors: list[tuple[TensorInfo, Baseline]] = []
        self._measures = np.empty((0, WINDOW_RUNS, 4))
        self._serials = np.empty((0, WINDOW_RUNS), np.int64)
        """Which run each measure is from. Tensors in a branch or another signature miss some runs."""
        self._counts = np.empty(0, np.int64)
        self._limits = np.empty((0, 5))
        self._usual = np.empty((0, 3))
        """For each fault, the share of runs that may have it in traffic that fits."""
        self._was_triggered = False

    def columns_of(self, tensors: Sequence[tuple[TensorInfo, Baseline]]) -> NDArray[Any]:
        """Return the number of each tensor. New ones are numbered in the order that they come."""
        columns = []
        for info, baseline in tensors:
            columns.append(
                self._columns.setdefault((info.subgraph, info.index, info.position), len(self._columns))
            )
            if columns[-1] == len(self._tensors):
                self._tensors.append((info, baseline))
        return np.array(columns, np.intp)

    def add(self, columns: NDArray[Any], measures: NDArray[Any]) -> None:
        """Take one run. A column may come several times, as in a loop."""
        if len(self._counts) < len(self._tensors):
            self._grow()
        merged = np.full((len(self._counts), 4), np.nan)
        measures[:, _LOW] *= -1
        np.fmax.at(merged, columns, measures)
        merged[:, _LOW] *= -1
        columns = np.flatnonzero(~np.isnan(merged[:, _LOW]))
        slots = self._counts[columns] % WINDOW_RUNS
        self._measures[columns, slots], self._serials[columns, slots] = merged[columns], self.runs
        self._counts[columns] += 1
        self.runs += 1

    def departures(self) -> tuple[Departure, ...]:
        """Return the tensors that do not fit, in the order that they are computed."""
        faults = self._faults()
        is_quantized = np.array([bool(info.scale) for info, _ in self._tensors])[:, None]
        least = np.where(is_quantized & (np.arange(3) != _COLLAPSED), _LEAST_SHARE_SATURATED, _LEAST_SHARE)
        needed = np.maximum(least * WINDOW_RUNS, _unusually_many(self._usual, WINDOW_RUNS, _SURE))
        is_possible = needed <= WINDOW_RUNS
        is_sure = is_possible & (faults.sum(axis=1) >= needed * (_STAYING if self._was_triggered else 1))
        self._was_triggered = bool(is_sure.any())
        if not self._was_triggered:
            return ()
        # Now that these runs are known to be odd, less evidence will do for an earlier tensor in them.
        is_odd = np.isin(self._serials, self._serials[(faults & is_sure[:, None]).any(axis=2)])
        odd_runs = is_odd.sum(axis=1)[:, None]
        needed = np.maximum(odd_runs / 2, _unusually_many(self._usual, odd_runs, _LIKELY))
        is_listed = is_sure | ((faults & is_odd[..., None]).sum(axis=1) > needed)
        found: dict[object, Departure] = {}
        for column in np.flatnonzero(is_listed.any(axis=1)).tolist():
            for sides in [_UNDER, _OVER], [_COLLAPSED]:
                key = self._tensors[column][1], sides[0]  # a float tensor and its quantized copy are one
                if (listed := [side for side in sides if is_listed[column, side]]) and key not in found:
                    found[key] = self._departure(column, listed, faults[column][:, listed].any(axis=1))
        return tuple(found.values())

    def healed(self, old: Departure) -> Departure:
        """Describe as it is now a tensor that no longer departs. Its share of runs is 0."""
        column = self._columns[old.tensor.subgraph, old.tensor.index, old.tensor.position]
        sides = [_COLLAPSED] if old.kind == "collapsed" else [_UNDER, _OVER]
        return self._departure(column, sides, np.zeros(WINDOW_RUNS, bool))

    def _faults(self) -> NDArray[Any]:
        """Return whether each tensor has each fault in each run, as [tensor, run, fault]."""
        low, high, at_lowest, at_highest = np.moveaxis(self._measures, 2, 0)
        floor, ceiling, may_be_lowest, may_be_highest, narrow = self._limits.T[..., None]
        under = (low < floor) & ~(at_lowest <= may_be_lowest)  # those shares are NaN for a float tensor
        over = (high > ceiling) & ~(at_highest <= may_be_highest)
        return np.stack([under, over, high - low < narrow], axis=2)

    def _departure(self, column: int, sides: list[int], is_faulty: NDArray[Any]) -> Departure:
        info, baseline = self._tensors[column]
        is_filled = self._serials[column] >= 0
        rows = self._measures[column, is_faulty if is_faulty.any() else is_filled]
        low, high, width = rows[:, _LOW], rows[:, _HIGH], baseline.width or math.inf
        if sides == [_COLLAPSED]:
            amounts, units = (high - low) / width * INT8_STEPS, STEPS
        elif info.scale:
            is_real = [self._limits[column, 0] > -math.inf, self._limits[column, 1] < math.inf]
            shares = rows[:, [_AT_LOWEST + side for side in sides if is_real[side]]].sum(axis=1)
            amounts, units = 100 * shares, AT_LIMIT
        else:
            width = baseline.width or float((high - low).max()) or 1.0
            excess = np.maximum(baseline.low - low, high - baseline.high).clip(0)
            amounts, units = 100 * excess / width, BEYOND
        return Departure(
            baseline.name or info.name,
            info,
            "collapsed" if units == STEPS else "clips",
            float(is_faulty.sum() / is_filled.sum()),
            float(np.median(amounts)),
            units,
            (baseline.low, baseline.high),
            (float(np.median(low)), float(np.median(high))),
        )

    def _grow(self) -> None:
        new = [expectation_of(*tensor) for tensor in self._tensors[len(self._counts) :]]
        self._limits = np.concatenate([self._limits, [limits for limits, _ in new]])
        self._usual = np.concatenate([self._usual, [usual for _, usual in new]])
        self._measures = np.concatenate([self._measures, np.full((len(new), WINDOW_RUNS, 4), np.nan)])
        self._serials = np.concatenate([self._serials, np.full((len(new), WINDOW_RUNS), -1)])
        self._counts = np.concatenate([self._counts, np.zeros(len(new), np.int64)])


def _unusually_many(usual: NDArray[Any], runs: Any, deviations: float) -> NDArray[Any]:
    """Return the count of faulty runs that lies so many standard deviations above the usual."""
    return np.asarray(runs * usual + deviations * np.sqrt(runs * usual * np.maximum(1 - usual, 0)) + 1)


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


def _key(tensor: Departure) -> tuple[str, str]:
    return tensor.name, tensor.kind
