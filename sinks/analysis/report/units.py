"""Numbers and times, written as the page shows them."""

from __future__ import annotations

from datetime import UTC, datetime

from sinks.analysis.shapes import Shapes
from sinks.analysis.summary import wording

_UNITS_NS = {"s": 10**9, "ms": 10**6, "µs": 10**3}
_PREFIXES = {"T": 10**12, "G": 10**9, "M": 10**6, "k": 10**3}


def duration(duration_ns: float) -> str:
    """Write a duration as a summary's sentences do. It may be negative."""
    return "-" * bool(duration_ns < 0) + wording.duration(abs(duration_ns)) if duration_ns else "0"


def change(duration_ns: float) -> str:
    return "+" * (duration_ns > 0) + duration(duration_ns)


def round_duration(duration_ns: float) -> str:
    """Write a duration without trailing zeros, as an axis does."""
    name, unit_ns = next((unit for unit in _UNITS_NS.items() if abs(duration_ns) >= unit[1]), ("µs", 10**3))
    return f"{duration_ns / unit_ns:,g} {name}" if duration_ns else "0"


def amount(value: float) -> str:
    """Write a number to four digits, a large one as in "12.5 M"."""
    if not 10_000 <= abs(value) < 10**15:
        return f"{value:,.4g}"
    prefix, factor = next(pair for pair in _PREFIXES.items() if abs(value) >= pair[1])
    return f"{value / factor:,.4g} {prefix}"


def moment(epoch_ns: float) -> str:
    return f"{datetime.fromtimestamp(epoch_ns / 1e9, UTC):%Y-%m-%d %H:%M:%S} UTC"


def shapes(input_shapes: list[list[int]]) -> str:
    return Shapes.of(input_shapes).text
