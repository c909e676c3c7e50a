"""Opens logs for analysis, and makes the one pass over their tables, on local threads or a Dask cluster."""

from __future__ import annotations

import copy
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from instrument import UsageError
from sinks.analysis.facts import TRACE
from sinks.analysis.identity import Models
from sinks.analysis.rows import FACT_COLUMNS, INVOKES, Links, Marker, Rows, Tally, invoke_rows
from sinks.analysis.runs import Columns, PlacedEvents
from sinks.analysis.selection import Selection, Sieve
from sinks.arrow.catalog import Row
from sinks.arrow.reader import (
    LogFile,
    Logs,
    as_list,
    list_segments,
    read_catalog,
    read_counter_batches,
    read_segments,
    warn_of_damage,
)
from sinks.arrow.schema import EVENTS, SEGMENTED

_MAX_THREADS = 4
_SHARE_BYTES = 8 * 2**20  # enough that setting up and merging a tally costs little beside filling it
_CONNECT_TIMEOUT_S = 10

_Share = tuple[str, list[LogFile]]
"""The table and the segments that one worker tallies in one go."""
_Partial = tuple[dict[int, Any], list[str]]
"""The tallies of one share by their position, and its warnings of damage."""
_Work = Callable[[_Share], _Partial]


class Log:
    """One or more logs, opened as one for a question about a selection of their runs."""

    def __init__(self, logs: Logs, select: Selection | None = None, scheduler: str | None = None) -> None:
        self.paths, self.scheduler = as_list(logs), scheduler
        self.catalog = read_catalog(self.paths)
        self.models = Models(self.catalog)
        self.sieve = Sieve(select or Selection(), self.catalog, self.models)
        markers = self.sieve.markers(has_requests=bool(select and list_segments(self.paths, "requests")))
        self.sieve.links = self.links(markers)

    def whole(self) -> Log:
        """Return the same logs with everything selected."""
        log = copy.copy(self)
        log.sieve = Sieve(Selection(), self.catalog, self.models)
        return log

    def links(self, markers: Mapping[str, Marker]) -> dict[str, Links]:
        """Make a pass of its own to find what each request and run inherits of these facts."""
        # A call in no request has its trace id only in its events.
        tables = [(name, table) for name in markers for table in ("calls", "requests")]
        tables += [(TRACE, INVOKES)] * (TRACE in markers)
        makers = (partial(Links, markers[name], name, table) for name, table in tables)
        found = {name: Links(marker, name, "calls") for name, marker in markers.items()}
        for (name, _), links in zip(tables, scan(self.whole(), *makers) if tables else (), strict=True):
            found[name].merge(links)
        for links in found.values():
            links.settle()
        return found

    def readings(self, column: str, *values: str) -> Iterator[Row]:
        """Yield the selected models' counter readings that have one of the values in a column."""
        for batch in read_counter_batches(self.paths):
            rows = batch.filter(pc.is_in(batch[column], pa.array(values))).to_pylist()
            yield from (row for row in rows if self.sieve.takes(row["source"], row["model"]))


def scan(log: Log, *makers: Callable[[Log], Tally]) -> list[Any]:
    """Read what is selected of each table once, and return a filled tally from each of the `makers`."""
    totals = [make(log) for make in makers]
    tables = [total.table for total in totals]
    shares = [share for table in dict.fromkeys(tables) for share in _shares(log, table)]
    work = partial(_tally, log, list(zip(tables, makers, strict=True)))
    for tallies, warnings in (
        _on_dask(work, shares, log.scheduler) if log.scheduler else _on_threads(work, shares)
    ):
        for position, tally in tallies.items():
            totals[position].merge(tally)
        for warning in warnings:
            warn_of_damage(warning)
    return totals


def _shares(log: Log, table: str) -> Iterator[_Share]:
    share, size_bytes = list[LogFile](), 0
    for segment in list_segments(log.paths, "events" if table == INVOKES else table):
        share.append(segment)
        if (size_bytes := size_bytes + segment.size_bytes) >= _SHARE_BYTES:
            yield table, share
            share, size_bytes = [], 0
    if share:
        yield table, share


def _tally(log: Log, makers: Sequence[tuple[str, Callable[[Log], Tally]]], share: _Share) -> _Partial:
    (table, segments), warnings = share, list[str]()
    tallies = {position: make(log) for position, (own, make) in enumerate(makers) if own == table}
    columns = [column for tally in tallies.values() for column in tally.columns]
    columns += FACT_COLUMNS.get(table, ()) if log.sieve.is_filtering else ()
    schema = EVENTS if table == INVOKES else SEGMENTED[table]
    for batch in read_segments(segments, schema, list(dict.fromkeys(columns)), warnings.append):
        if (selected := _selected(log.sieve, batch, table)) is not None:
            for tally in tallies.values():
                tally.add(selected)
    for tally in tallies.values():
        tally.compact()
    return tallies, warnings


def _selected(sieve: Sieve, batch: pa.RecordBatch, table: str) -> PlacedEvents | Rows | None:
    if table not in ("events", INVOKES):
        return sieve.selected(Rows(batch, table)) or None
    if not (batch := sieve.whole_runs(batch)).num_rows:
        return None
    return (
        PlacedEvents(batch)
        if table == "events"
        else Rows(batch.take(invoke_rows(Columns(batch))), table) or None
    )


def _on_threads(work: _Work, shares: Sequence[_Share]) -> Iterator[_Partial]:
    threads = min(_MAX_THREADS, os.cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool:
        begun: deque[Future[_Partial]] = deque()
        for share in shares:
            begun.append(pool.submit(work, share))
            if len(begun) > threads:  # only a few ahead, so that results do not pile up
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()


def _on_dask(work: _Work, shares: Sequence[_Share], scheduler: str) -> Iterator[_Partial]:
    try:
        from distributed import Client, as_completed
    except ImportError:
        raise UsageError("a scheduler needs Dask: pip install 'dask[distributed]'") from None
    try:
        client = Client(scheduler, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot reach a Dask scheduler at {scheduler}: {error}") from error
    with client:
        futures = client.map(work, shares, pure=False)
        for future in as_completed(futures, loop=client.loop):
            yield future.result()
            future.release()
