"""`optap report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import sinks
from optap.cli import selecting
from optap.cli.options import ForceOption, LogsArgument, OutFileOption
from optap.cli.tables import say, terminal


def report(
    logs: LogsArgument,
    out: OutFileOption,
    ranges: Annotated[Path | None, typer.Option(help="A ranges file, to list tensor ranges too.")] = None,
    baseline: Annotated[
        str | None, typer.Option(help="A log to compare with; of exactly two logs, by default the first.")
    ] = None,
    force: ForceOption = False,
    model: selecting.ModelFilter = None,
    host: selecting.HostFilter = None,
    since: selecting.SinceFilter = None,
    until: selecting.UntilFilter = None,
    runs: selecting.RunsFilter = None,
    where: selecting.WhereFilter = None,
) -> None:
    """Write one HTML page about a log, which needs no network."""
    select = sinks.Selection(model=model, host=host, since=since, until=until, runs=runs, where=where)
    sinks.report(logs, out, ranges=ranges, baseline=baseline, select=select, overwrite=force)
    say(terminal(beside=out), f"Wrote {out}")
