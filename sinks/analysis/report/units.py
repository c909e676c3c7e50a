"""Durations in a unit that suits them."""

from __future__ import annotations

_UNITS_NS = {"s": 10**9, "ms": 10**6, "µs": 10**3}


def unit_for(duration_ns: float) -> tuple[str, int]:
    """Return the name and the length in ns of the unit that suits this duration."""
    return next(((name, ns) for name, ns in _UNITS_NS.items() if abs(duration_ns) >= ns), ("µs", 10**3))


def duration(duration_ns: float) -> str:
    name, unit_ns = unit_for(duration_ns)
    value = duration_ns / unit_ns
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f} {name}"
