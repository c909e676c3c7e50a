"""Notes on what a log lacks: the last runs of dead writers, the runs that expired, and slowed runs' times."""

from __future__ import annotations

import time
from collections.abc import Iterator

from sinks.analysis.selection import Sieve
from sinks.arrow.catalog import Catalog, Row
from sinks.arrow.folders import LogFolder
from sinks.arrow.presence import State, sealed_dead_writers, unclosed_writers
from sinks.arrow.reader import Logs, as_list, list_segments, read_segments
from sinks.arrow.schema import EXPIRED
from sinks.text import counted


def early_ends(logs: Logs) -> Iterator[str]:
    """Yield a note if a writer died, and another if it cannot be told from here whether one did."""
    states: list[tuple[str, State]] = []
    sealed: set[str] = set()
    for folder in map(LogFolder.existing, as_list(logs)):
        states += unclosed_writers(folder).items()
        sealed |= sealed_dead_writers(folder)
    alive, unsealed, unknown = (
        {writer for writer, state in states if state is wanted}
        for wanted in (State.ALIVE, State.DEAD, State.UNKNOWN)
    )
    if dead := (sealed | unsealed) - alive:
        advice = " Run `optap seal` on the log, so that other tools can read all of it." * bool(unsealed)
        yield (
            f"The log ends early: {counted(len(dead), 'writer')} died without closing it, so the runs of "
            f"the last few seconds before that may be missing.{advice}"
        )
    if unknown := unknown - alive - dead:
        yield (
            f"The log was not closed by {counted(len(unknown), 'writer')} that cannot be checked from here. "
            "Either it is still being written, or it ends early."
        )


def slowed_runs(catalog: Catalog, sieve: Sieve) -> Iterator[str]:
    """Yield a note if another observer slowed unobserved runs down. The log does not say when they were."""
    runs = sum(row["count"] for origin, row in catalog.tables["slowed"].items() if sieve.takes(*origin))
    if runs and not sieve.has_window:
        yield (
            f"The unobserved figures leave out {counted(runs, 'run')} that another observer, such as "
            "`optap record`, slowed down."
        )


def read_expired(logs: Logs) -> list[Row]:
    batches = read_segments(list_segments(logs, "expired"), EXPIRED)
    return [row for batch in batches for row in batch.to_pylist()]


def expiry(expired: list[Row], catalog: Catalog) -> Iterator[str]:
    """Yield a note if a cap deleted something. Logs of version 0.1 counted only segments."""
    cause = "to keep the log within max_total_bytes"
    if segments := sum(row["segments"] for row in expired):
        runs, until_ns = sum(row["runs"] for row in expired), max(row["until_ns"] for row in expired)
        until = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(until_ns / 1e9))
        yield (
            f"{counted(runs, 'older run')} in {counted(segments, 'segment')}, written up to {until} UTC, "
            f"expired {cause}. The figures leave them out."
        )
    elif segments := sum(row["expired_segments"] for row in catalog.tables["drops"].values()):
        yield f"{counted(segments, 'older segment')} expired {cause}. The figures leave their runs out."
