"""Compares one model's recent runs with its calibration.

Some runs leave a range even in the traffic that it came from. So a tensor departs only if it does so in far
more of its recent runs than it did in calibration.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from instrument.core.batches import TensorInfo
from instrument.observers.range_watch.baseline import INT8_STEPS, Baseline
from instrument.observers.range_watch.expectation import expectation_of
from instrument.observers.range_watch.findings import AT_LIMIT, BEYOND, STEPS, Departure

WINDOW_RUNS = 64

_LEAST_SHARE = 0.25
_LEAST_SHARE_SATURATED = 0.5  # an integer cannot show a margin, so every slight excess counts
_SURE, _LIKELY = 5.5, 2.5  # in standard deviations
_STAYING = 0.8

# The measures of a tensor in one run are those of `Tensors.saturation`, and the faults are judged from them.
_LOW, _HIGH, _AT_LOWEST, _AT_HIGHEST = range(4)
_UNDER, _OVER, _COLLAPSED = range(3)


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
            amounts, units = (
                100 * rows[:, [_AT_LOWEST + s for s in sides if is_real[s]]].sum(axis=1),
                AT_LIMIT,
            )
        else:
            width = baseline.width or float((high - low).max()) or 1.0
            amounts, units = (
                100 * np.maximum(baseline.low - low, high - baseline.high).clip(0) / width,
                BEYOND,
            )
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
