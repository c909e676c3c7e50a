"""The axes of charts. A position is a percentage of the axis, so that a chart fits any screen."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

_MAX_TICKS = 5
_LEAST_GAP_PERCENT = 19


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
