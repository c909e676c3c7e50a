"""The commands that work on stored logs: `optap summary`, `report`, `export` and `seal`."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Annotated, Any

import typer

import sinks
from optap.cli.options import ForceOption, JsonOption, LogsArgument, OutFileOption, option_group
from optap.cli.tables import print_summary, say, terminal
from sinks.files import without_keys
from sinks.text import counted

_PRIVATE = "host names, attribute values, trace ids, user names and folders"


def _filters(
    model: Annotated[str | None, typer.Option(help="Only this model: its name, number or hash.")] = None,
    host: Annotated[str | None, typer.Option(help="Only runs on this host.")] = None,
    since: Annotated[
        str | None, typer.Option(help="Only runs from this time on, as 2030-01-31T14:05 (UTC).")
    ] = None,
    until: Annotated[str | None, typer.Option(help="Only runs that began before this time.")] = None,
    runs: Annotated[str | None, typer.Option(help="Only these run numbers, as 3,10-20.")] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE",
            help="Only runs with this attribute, as tenant=eu, tokens=100..200, shape=1x128 "
            "or request=NAME; repeatable.",
        ),
    ] = None,
) -> dict[str, Any]:
    """Return the arguments of the `Selection` that picks a part of a log."""
    return {"model": model, "host": host, "since": since, "until": until, "runs": runs, "where": where}


_with_filters = option_group("filters", _filters)


@_with_filters
def summary(
    logs: LogsArgument,
    as_json: JsonOption = False,
    backend: Annotated[str | None, typer.Option(help="Only operators on this backend.")] = None,
    phase: Annotated[
        str | None, typer.Option(help="Only forward, backward, update, prefill or decode operators.")
    ] = None,
    by: Annotated[
        list[str] | None,
        typer.Option(
            help="Split by layer, shape, request, an attribute, model, host, backend, phase, minute, hour "
            "or day; repeatable."
        ),
    ] = None,
    slowest: Annotated[int, typer.Option(min=0, help="Explain this many of the slowest requests.")] = 0,
    scheduler: Annotated[str | None, typer.Option(help="The address of a Dask scheduler to work on.")] = None,
    top: Annotated[
        int | None, typer.Option(min=1, help="Show this many rows of each table: those with the most time.")
    ] = None,
    show_all: Annotated[bool, typer.Option("--all", help="Show every table, with every row.")] = False,
    *,
    filters: dict[str, Any],
) -> None:
    """Say where the time goes, and why slow requests were slow."""
    select = sinks.Selection(**filters, backend=backend, phase=phase)
    result = sinks.summarize(logs, select=select, by=by or (), slowest=slowest, scheduler=scheduler)
    if as_json:
        if top:
            logging.getLogger("optap").warning("--top cuts only tables; the JSON has every row")
        print(result.to_json())
    else:
        by_layer = "layer" in [name.strip().lower() for part in by or () for name in part.split(",")]
        print_summary(result, terminal(), top, show_all=show_all, by_layer=by_layer)


@_with_filters
def report(
    logs: LogsArgument,
    out: OutFileOption,
    ranges: Annotated[Path | None, typer.Option(help="A ranges file, to list tensor ranges too.")] = None,
    baseline: Annotated[
        str | None, typer.Option(help="A log to compare with; of exactly two logs, by default the first.")
    ] = None,
    show_private: Annotated[
        bool, typer.Option("--show-private", help=f"Keep {_PRIVATE} in the page.")
    ] = False,
    force: ForceOption = False,
    *,
    filters: dict[str, Any],
) -> None:
    """Write one HTML page about a log, which needs no network."""
    select = sinks.Selection(**filters)
    sinks.report(
        logs, out, ranges=ranges, baseline=baseline, select=select, show_private=show_private, overwrite=force
    )
    say(terminal(beside=out), f"Wrote {out}" + f", which holds {_PRIVATE}" * show_private)


@_with_filters
def export(
    logs: LogsArgument,
    out: OutFileOption,
    format: Annotated[
        str | None, typer.Option(help="chrome, parquet or csv; by default as --out ends.")
    ] = None,
    table: Annotated[
        str, typer.Option(help="For parquet and csv: events, calls, requests or loads.")
    ] = "events",
    force: ForceOption = False,
    *,
    filters: dict[str, Any],
) -> None:
    """Rewrite a log for Perfetto, duckdb or a spreadsheet."""
    count = sinks.export(
        logs, out, format=format, table=table, select=sinks.Selection(**filters), overwrite=force
    )
    say(terminal(beside=out), f"Wrote {count:,} {table.lower()} to {out}")


def seal(logs: LogsArgument) -> None:
    """Seal the segments that dead writers left open, so that pyarrow and duckdb read them."""
    from sinks.arrow.presence import seal_log

    console, damage = terminal(), []
    for log in logs:
        done = seal_log(log)
        damage += done.damage
        sealed = f"sealed {counted(done.segments, 'segment')} of {counted(done.dead_writers, 'dead writer')}"
        say(console, f"{without_keys(log)}: {sealed if done.dead_writers else 'nothing to seal'}.")
        if done.live_writers:
            say(console, f"Left alone: {counted(done.live_writers, 'writer')} still running.")
        if done.unknown_writers:
            say(
                console,
                f"Left alone: {counted(done.unknown_writers, 'writer')} that cannot be checked from here. "
                "Such a writer counts as dead after 20 minutes of silence.",
            )
    if damage:
        raise sinks.FormatError(f"{'; '.join(damage)}; use `optap export` to save the runs before the damage")
