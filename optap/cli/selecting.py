"""The options that pick a part of a log."""

from __future__ import annotations

from typing import Annotated

import typer

ModelFilter = Annotated[str | None, typer.Option(help="Only this model: its name, number or hash.")]
HostFilter = Annotated[str | None, typer.Option(help="Only runs on this host.")]
BackendFilter = Annotated[str | None, typer.Option(help="Only operators on this backend.")]
PhaseFilter = Annotated[str | None, typer.Option(help="Only forward, backward or update operators.")]
SinceFilter = Annotated[
    str | None, typer.Option(help="Only runs from this time on, as 2030-01-31T14:05 (UTC).")
]
UntilFilter = Annotated[str | None, typer.Option(help="Only runs that began before this time.")]
RunsFilter = Annotated[str | None, typer.Option(help="Only these run numbers, as 3,10-20.")]
WhereFilter = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=VALUE",
        help="Only runs with this attribute, as tenant=eu, tokens=100..200 or shape=1x128; repeatable.",
    ),
]
