"""Figures and names as they stand in a summary's sentences."""

from __future__ import annotations


def duration(duration_ns: float) -> str:
    """Return a time to about three digits, in the unit that suits it."""
    unit, unit_ns = ("s", 1e9) if duration_ns >= 1e9 else ("ms", 1e6) if duration_ns >= 1e6 else ("µs", 1e3)
    value = duration_ns / unit_ns
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def times(ratio: float) -> str:
    return f"{ratio:,.{0 if ratio >= 10 else 1}f} times"


def part(share: float) -> str:
    return "under 1%" if share < 0.005 else f"{share:.0%}"


def operator(index: int, type: str, phase: str) -> str:
    """An operator that has no place in the model's file has a negative index, which would only puzzle."""
    return type + f" {phase}" * (phase not in ("", "forward")) + f" #{index}" * (index >= 0)
