"""`optap summary`."""

from __future__ import annotations

import sinks
from runtime.cli.options import JsonOption, LogsArgument
from runtime.cli.tables import print_summary, terminal


def summary(logs: LogsArgument, as_json: JsonOption = False) -> None:
    """Say where the time goes, operator by operator."""
    result = sinks.summarize(logs)
    if as_json:
        print(result.to_json())
    else:
        print_summary(result, terminal())
