"""`optap summary`."""

from __future__ import annotations

import logging
from typing import Annotated

import typer

import sinks
from optap.cli import selecting
from optap.cli.options import JsonOption, LogsArgument
from optap.cli.summary_tables import print_summary
from optap.cli.tables import terminal


def summary(
    logs: LogsArgument,
    as_json: JsonOption = False,
    model: selecting.ModelFilter = None,
    host: selecting.HostFilter = None,
    backend: selecting.BackendFilter = None,
    phase: selecting.PhaseFilter = None,
    since: selecting.SinceFilter = None,
    until: selecting.UntilFilter = None,
    runs: selecting.RunsFilter = None,
    where: selecting.WhereFilter = None,
    by: Annotated[
        list[str] | None,
        typer.Option(
            help="Split by layer, shape, an attribute, model, host, backend, phase, minute, hour or day; "
            "repeatable."
        ),
    ] = None,
    slowest: Annotated[int, typer.Option(min=0, help="Explain this many of the slowest requests.")] = 0,
    scheduler: Annotated[str | None, typer.Option(help="The address of a Dask scheduler to work on.")] = None,
    top: Annotated[
        int | None, typer.Option(min=1, help="Show this many rows of each table: those with the most time.")
    ] = None,
    show_all: Annotated[bool, typer.Option("--all", help="Show every table, with every row.")] = False,
) -> None:
    """Say where the time goes, and why slow requests were slow."""
    select = sinks.Selection(
        model=model, host=host, backend=backend, phase=phase, since=since, until=until, runs=runs, where=where
    )
    result = sinks.summarize(logs, select=select, by=by or (), slowest=slowest, scheduler=scheduler)
    if as_json:
        if top:
            logging.getLogger("optap").warning("--top cuts only tables; the JSON has every row")
        print(result.to_json())
    else:
        by_layer = "layer" in [name.strip().lower() for part in by or () for name in part.split(",")]
        print_summary(result, terminal(), top, show_all=show_all, by_layer=by_layer)
