"""Lays out the charts that have two axes. templates/charts.html draws them.

A position is a percentage of its axis, so that a chart fits any screen.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sinks.analysis.histogram import Histogram
from sinks.analysis.report.wording import amount, moment, round_duration
from sinks.analysis.runs import Numbers
from sinks.analysis.wording import duration
from sinks.arrow.catalog import Row
from sinks.text import counted

_MAX_BINS = 120


_MAX_TICKS = 5
_LEAST_GAP_PERCENT = 19


_DISTRIBUTION_BARS = 40
_TIME_UNITS_S = ("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 1), ("milliseconds", 0.001)


class TimeBins:
    """The count, sum and extremes in each bin that has values. Bins double in width as the span grows."""

    def __init__(self) -> None:
        self._width_bits = 0
        self.starts_ns: Numbers = np.empty(0, np.int64)
        self.counts = self.sums = self.lows = self.highs = np.empty(0)

    def add(self, times_ns: Numbers, values: Numbers) -> None:
        """Add values at these times. There must be at least one."""
        self._fold(times_ns, np.ones(len(values)), values, values, values)

    def merge(self, other: TimeBins) -> None:
        self._width_bits = max(self._width_bits, other._width_bits)
        self._fold(other.starts_ns, other.counts, other.sums, other.lows, other.highs)

    def _fold(self, times_ns: Numbers, counts: Numbers, sums: Numbers, lows: Numbers, highs: Numbers) -> None:
        times_ns = np.concatenate([self.starts_ns, times_ns])
        self._width_bits += (int(np.ptp(times_ns >> self._width_bits)) // _MAX_BINS).bit_length()
        order = np.argsort(times_ns, kind="stable")
        keys, starts = np.unique(times_ns[order] >> self._width_bits, return_index=True)

        def folded(operation: np.ufunc, old: Numbers, new: Numbers) -> Numbers:
            return operation.reduceat(np.concatenate([old, new])[order], starts)

        self.starts_ns = keys << self._width_bits
        self.counts = folded(np.add, self.counts, counts)
        self.sums = folded(np.add, self.sums, sums)
        self.lows = folded(np.minimum, self.lows, lows)
        self.highs = folded(np.maximum, self.highs, highs)


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    write: Callable[[float], str]
    """Gives the label of a tick."""
    is_logarithmic: bool = False

    def percent(self, value: float) -> float:
        scale = math.log if self.is_logarithmic else float
        span = scale(self.high) - scale(self.low)
        return round(100 * (scale(value) - scale(self.low)) / span, 2) if span else 50

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The position and label of a few round values."""
        values = self._decades() if self.is_logarithmic and self.high > 5 * self.low else self._steps()
        ticks: list[tuple[float, str]] = []
        for value in values:
            if not ticks or self.percent(value) - ticks[-1][0] >= _LEAST_GAP_PERCENT:
                ticks.append((self.percent(value), self.write(value)))
        return ticks

    def _steps(self) -> list[float]:
        if self.high <= self.low:
            return [self.low]
        least = (self.high - self.low) / _MAX_TICKS
        decade = 10.0 ** math.floor(math.log10(least))
        step = next(decade * factor for factor in (1, 2, 5, 10, 20) if decade * factor > least)
        return [step * count for count in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]

    def _decades(self) -> list[float]:
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        for factors in ((1, 2, 5), (1, 3), (1,)):
            values = [v for p in powers for f in factors if self.low <= (v := f * 10.0**p) <= self.high]
            if len(values) <= _MAX_TICKS:
                break
        return values[:: math.ceil(len(values) / _MAX_TICKS)]


def axis_for(title: str, low: float, high: float, write: Callable[[float], str]) -> Axis:
    """Return an axis from zero, or a logarithmic one if the high end would squeeze the low end."""
    if 0 < low < high / 20:
        return Axis(f"{title}, log scale", low / 1.1, high * 1.1, write, is_logarithmic=True)
    return Axis(title, min(0, low * 1.05), max(0, high * 1.05), write)


class Point(NamedTuple):
    """A dot at `y`, on a line from `low` to `high`."""

    x: float
    y: float
    low: float
    high: float
    tip: str


class Bar(NamedTuple):
    left: float
    right: float
    height: float
    tip: str


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    points: tuple[Point, ...] = ()
    bars: tuple[Bar, ...] = ()


def latency_over_time(bins: TimeBins, noun: str = "run") -> Chart:
    y = axis_for("latency", bins.lows.min(), bins.highs.max(), round_duration)
    return _over_time(bins, y, noun, duration)


def counter_over_time(bins: TimeBins, unit: str) -> Chart:
    y = axis_for(unit or "value", bins.lows.min(), bins.highs.max(), amount)
    return _over_time(bins, y, "reading", amount)


def distribution(latency: Histogram, noun: str = "run") -> Chart:
    """Count latencies on a logarithmic axis, so that one stall does not squeeze the rest into one bar."""
    values_ns = np.maximum(latency.sums_ns / latency.counts, 1)
    edges_ns = np.geomspace(values_ns.min() * 0.97, values_ns.max() * 1.03, _DISTRIBUTION_BARS + 1)
    counts, _ = np.histogram(values_ns, edges_ns, weights=latency.counts)
    bars = tuple(
        Bar(low, high, count, f"{counted(count, noun)} took {duration(low)} to {duration(high)}")
        for low, high, count in zip(edges_ns[:-1], edges_ns[1:], map(int, counts), strict=True)
        if count
    )
    x = Axis("latency, log scale", edges_ns[0], edges_ns[-1], round_duration, is_logarithmic=True)
    return Chart(x, Axis(f"{noun}s", 0, max(5, counts.max() * 1.05), amount), bars=bars)


def latency_by_size(sizes: list[Row]) -> Chart:
    """`sizes` are a section's rows of the summary's table of that name."""
    points = []
    for row in sizes:
        median_ns, p95_ns, runs = row["median_ns"], row["p95_ns"], counted(row["count"], "run")
        tip = (
            f"Inputs {' to '.join(dict.fromkeys((row['smallest'], row['largest'])))}\n"
            f"{runs}: median {duration(median_ns)}, p95 {duration(p95_ns)}"
        )
        points.append(
            Point((row["min_elements"] + row["max_elements"]) / 2, median_ns, median_ns, p95_ns, tip)
        )
    x = axis_for("values in all inputs together", points[0].x, points[-1].x, amount)
    y = axis_for("latency", min(p.low for p in points), max(p.high for p in points), round_duration)
    return Chart(x, y, tuple(points))


def _over_time(bins: TimeBins, y: Axis, noun: str, write: Callable[[float], str]) -> Chart:
    """Draw each bin's mean as a dot, on a line from its lowest value to its highest."""
    starts_s = (bins.starts_ns - bins.starts_ns[0]) / 1e9
    name, unit_s = next((unit for unit in _TIME_UNITS_S if starts_s[-1] > 3 * unit[1]), _TIME_UNITS_S[-1])
    points = []
    for at, count in enumerate(map(int, bins.counts)):
        mean, low, high = bins.sums[at] / count, bins.lows[at], bins.highs[at]
        spread = f"{counted(count, noun)}: mean {write(mean)}, most {write(high)}"
        tip = f"{moment(bins.starts_ns[at])}\n{spread if count > 1 else write(mean)}"
        points.append(Point(starts_s[at] / unit_s, mean, low, high, tip))
    x = Axis(f"{name} since {moment(bins.starts_ns[0])}", 0, starts_s[-1] / unit_s, "{:g}".format)
    return Chart(x, y, tuple(points))
