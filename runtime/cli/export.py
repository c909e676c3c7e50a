"""`optap export`."""

from __future__ import annotations

from typing import Annotated

import typer

import sinks
from runtime.cli.options import ForceOption, LogsArgument, OutFileOption
from runtime.cli.tables import say, terminal


def export(
    logs: LogsArgument,
    out: OutFileOption,
    format: Annotated[str, typer.Option(help="chrome, for https://ui.perfetto.dev")] = "chrome",
    force: ForceOption = False,
) -> None:
    """Rewrite a log for another tool."""
    count = sinks.export(logs, out, format=format, overwrite=force)
    say(terminal(), f"Wrote {count:,} events to {out}")
