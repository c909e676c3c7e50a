"""`optap export`."""

from __future__ import annotations

from typing import Annotated

import typer

import sinks
from optap.cli import selecting
from optap.cli.options import ForceOption, LogsArgument, OutFileOption
from optap.cli.tables import say, terminal


def export(
    logs: LogsArgument,
    out: OutFileOption,
    format: Annotated[
        str | None, typer.Option(help="chrome, parquet or csv; by default as --out ends.")
    ] = None,
    model: selecting.ModelFilter = None,
    host: selecting.HostFilter = None,
    since: selecting.SinceFilter = None,
    until: selecting.UntilFilter = None,
    runs: selecting.RunsFilter = None,
    force: ForceOption = False,
    where: selecting.WhereFilter = None,
) -> None:
    """Rewrite a log for Perfetto, duckdb or a spreadsheet."""
    select = sinks.Selection(model=model, host=host, since=since, until=until, runs=runs, where=where)
    count = sinks.export(logs, out, format=format, select=select, overwrite=force)
    say(terminal(beside=out), f"Wrote {count:,} events to {out}")
