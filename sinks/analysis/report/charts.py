"""Lays out the charts that have two axes. templates/charts.html draws them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sinks.analysis.histogram import Histogram
from sinks.analysis.report import units
from sinks.analysis.report.axes import Axis, axis_for
from sinks.analysis.report.bins import TimeBins
from sinks.arrow.catalog import Row
from sinks.text import counted

_DISTRIBUTION_BARS = 40
_TIME_UNITS_S = ("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 1), ("milliseconds", 0.001)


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


def latency_over_time(bins: TimeBins) -> Chart:
    y = axis_for("latency", bins.lows.min(), bins.highs.max(), units.round_duration)
    return _over_time(bins, y, "run", units.duration)


def counter_over_time(bins: TimeBins, unit: str) -> Chart:
    y = axis_for(unit or "value", bins.lows.min(), bins.highs.max(), units.amount)
    return _over_time(bins, y, "reading", units.amount)


def distribution(latency: Histogram) -> Chart:
    """Count latencies on a logarithmic axis, so that one stall does not squeeze the rest into one bar."""
    values_ns = np.maximum(latency.sums_ns / latency.counts, 1)
    edges_ns = np.geomspace(values_ns.min() * 0.97, values_ns.max() * 1.03, _DISTRIBUTION_BARS + 1)
    counts, _ = np.histogram(values_ns, edges_ns, weights=latency.counts)
    bars = tuple(
        Bar(low, high, count, f"{counted(count, 'run')} took {units.duration(low)} to {units.duration(high)}")
        for low, high, count in zip(edges_ns[:-1], edges_ns[1:], map(int, counts), strict=True)
        if count
    )
    x = Axis("latency, log scale", edges_ns[0], edges_ns[-1], units.round_duration, is_logarithmic=True)
    return Chart(x, Axis("runs", 0, max(5, counts.max() * 1.05), units.amount), bars=bars)


def latency_by_size(sizes: list[Row]) -> Chart:
    """`sizes` are a section's rows of the summary's table of that name."""
    points = []
    for row in sizes:
        median_ns, p95_ns, runs = row["median_ns"], row["p95_ns"], counted(row["count"], "run")
        tip = (
            f"Inputs {' to '.join(dict.fromkeys((row['smallest'], row['largest'])))}\n"
            f"{runs}: median {units.duration(median_ns)}, p95 {units.duration(p95_ns)}"
        )
        points.append(
            Point((row["min_elements"] + row["max_elements"]) / 2, median_ns, median_ns, p95_ns, tip)
        )
    x = axis_for("values in all inputs together", points[0].x, points[-1].x, units.amount)
    y = axis_for("latency", min(p.low for p in points), max(p.high for p in points), units.round_duration)
    return Chart(x, y, tuple(points))


def _over_time(bins: TimeBins, y: Axis, noun: str, write: Callable[[float], str]) -> Chart:
    """Draw each bin's mean as a dot, on a line from its lowest value to its highest."""
    starts_s = (bins.starts_ns - bins.starts_ns[0]) / 1e9
    name, unit_s = next((unit for unit in _TIME_UNITS_S if starts_s[-1] > 3 * unit[1]), _TIME_UNITS_S[-1])
    points = []
    for at, count in enumerate(map(int, bins.counts)):
        mean, low, high = bins.sums[at] / count, bins.lows[at], bins.highs[at]
        spread = f"{counted(count, noun)}: mean {write(mean)}, most {write(high)}"
        tip = f"{units.moment(bins.starts_ns[at])}\n{spread if count > 1 else write(mean)}"
        points.append(Point(starts_s[at] / unit_s, mean, low, high, tip))
    x = Axis(f"{name} since {units.moment(bins.starts_ns[0])}", 0, starts_s[-1] / unit_s, "{:g}".format)
    return Chart(x, y, tuple(points))
