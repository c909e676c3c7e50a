"""Every file format, written and read back, and the analysis of logs. Knows no model and no engine."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sinks.analysis.diff.comparison import diff
    from sinks.analysis.export import export
    from sinks.analysis.report import report
    from sinks.analysis.selection import Selection
    from sinks.analysis.summary.tables import summarize
    from sinks.arrow.reader import read_counters, read_event_batches, read_events
    from sinks.arrow.writer import ArrowSink
    from sinks.chrome.writer import ChromeTraceSink
    from sinks.exec_time import ExecTimeSink
    from sinks.minmax.reader import read_ranges
    from sinks.minmax.writer import MinMaxSink
    from sinks.replay import ReplaySink

__all__ = [
    "ArrowSink",
    "ChromeTraceSink",
    "ExecTimeSink",
    "MinMaxSink",
    "ReplaySink",
    "Selection",
    "diff",
    "export",
    "read_counters",
    "read_event_batches",
    "read_events",
    "read_ranges",
    "report",
    "summarize",
]

# Each is imported on first use, because pyarrow costs 40 MB.
_HOMES = {
    "ArrowSink": "arrow.writer",
    "ChromeTraceSink": "chrome.writer",
    "ExecTimeSink": "exec_time",
    "MinMaxSink": "minmax.writer",
    "ReplaySink": "replay",
    "read_ranges": "minmax.reader",
    "Selection": "analysis.selection",
    "diff": "analysis.diff.comparison",
    "report": "analysis.report",
    "export": "analysis.export",
    "read_event_batches": "arrow.reader",
    "read_counters": "arrow.reader",
    "read_events": "arrow.reader",
    "summarize": "analysis.summary.tables",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sinks' has no attribute {name!r}")
    return getattr(importlib.import_module(f"sinks.{_HOMES[name]}"), name)
