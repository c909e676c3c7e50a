"""Every file format, written and read back, and the analysis of logs. It knows no model and no engine."""

import importlib
from typing import TYPE_CHECKING

from sinks.exec_time import ExecTimeSink
from sinks.files import FormatError, OutputExistsError
from sinks.minmax.reader import read_ranges
from sinks.minmax.recording import Recording

# Each of these modules is imported on first use, because most need pyarrow, which costs 40 MB.
_LAZY = {
    "analysis.advice.view": ("Advice", "LogView"),
    "analysis.diff.comparison": ("Diff", "diff"),
    "analysis.export": ("export",),
    "analysis.report": ("report",),
    "analysis.selection": ("Selection",),
    "analysis.summary.tables": ("Summary", "summarize"),
    "arrow.reader": (
        "read_calls",
        "read_counters",
        "read_event_batches",
        "read_events",
        "read_loads",
        "read_requests",
    ),
    "arrow.writer": ("ArrowSink",),
    "chrome": ("ChromeTraceSink",),
    "minmax.writer": ("MinMaxSink",),
    "opentelemetry.sink": ("OpenTelemetrySink",),
    "prometheus.sink": ("PrometheusSink",),
    "replay": ("ReplaySink",),
}

if TYPE_CHECKING:
    from sinks.analysis.advice.view import Advice, LogView
    from sinks.analysis.diff.comparison import Diff, diff
    from sinks.analysis.export import export
    from sinks.analysis.report import report
    from sinks.analysis.selection import Selection
    from sinks.analysis.summary.tables import Summary, summarize
    from sinks.arrow.reader import (
        read_calls,
        read_counters,
        read_event_batches,
        read_events,
        read_loads,
        read_requests,
    )
    from sinks.arrow.writer import ArrowSink
    from sinks.chrome import ChromeTraceSink
    from sinks.minmax.writer import MinMaxSink
    from sinks.opentelemetry.sink import OpenTelemetrySink
    from sinks.prometheus.sink import PrometheusSink
    from sinks.replay import ReplaySink
else:

    def __getattr__(name: str) -> object:
        for module, names in _LAZY.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module 'sinks' has no attribute {name!r}")


__all__ = [
    "Advice",
    "ArrowSink",
    "ChromeTraceSink",
    "Diff",
    "ExecTimeSink",
    "FormatError",
    "LogView",
    "MinMaxSink",
    "OpenTelemetrySink",
    "OutputExistsError",
    "PrometheusSink",
    "Recording",
    "ReplaySink",
    "Selection",
    "Summary",
    "diff",
    "export",
    "read_calls",
    "read_counters",
    "read_event_batches",
    "read_events",
    "read_loads",
    "read_ranges",
    "read_requests",
    "report",
    "summarize",
]
