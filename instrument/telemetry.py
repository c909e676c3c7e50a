"""TFLite's telemetry encoding."""

from __future__ import annotations

from enum import IntEnum


class TelemetrySource(IntEnum):
    UNKNOWN = 0
    INTERPRETER = 1
    CUSTOM_DELEGATE = 2
    GPU = 3
    NNAPI = 4
    HEXAGON = 5
    XNNPACK = 6
    COREML = 7


def telemetry_metric(source: int, status: int) -> int:
    """The `metric` of a telemetry event."""
    return int(source) << 32 | status & 0xFFFF_FFFF
