"""TFLite's telemetry encoding."""

from __future__ import annotations

from enum import IntEnum


class TelemetrySource(IntEnum):
    """Who reports a telemetry event, numbered as in TFLite."""

    UNKNOWN = 0
    INTERPRETER = 1
    CUSTOM_DELEGATE = 2
    GPU = 3
    NNAPI = 4
    HEXAGON = 5
    XNNPACK = 6
    COREML = 7

    def metric(self, status: int) -> int:
        """Return the `metric` of a telemetry event in which this source reports `status`."""
        return int(self) << 32 | status & 0xFFFF_FFFF
