"""Opens logs for analysis, and makes the one pass over their events, on local threads or a Dask cluster."""

from __future__ import annotations

import os
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from instrument import UsageError
from sinks.analysis.identity import Models, Origin
from sinks.analysis.runs import Numbers, PlacedEvents
from sinks.analysis.selection import Selection, Sieve
from sinks.arrow.catalog import Row
from sinks.arrow.reader import (
    Logs,
    Segment,
    as_list,
    list_segments,
    read_catalog,
    read_counter_batches,
    read_segments,
    warn_of_damage,
)
from sinks.arrow.schema import EVENTS

_MAX_THREADS = 4
_SHARE_BYTES = 8 * 2**20  # enough that setting up and merging a tally costs little beside filling it
_CONNECT_TIMEOUT_S = 10

_Share = list[Segment]
"""The segments that one worker tallies in one go."""
_Partial = tuple[list[Any], list[str]]
"""The tallies of one share, and its warnings of damage."""
_Work = Callable[[_Share], _Partial]


@dataclass
class CountedCalls:
    """What a log says of one model's calls beside their events. A latency maps to how many calls had it."""

    unobserved_ns: Counter[int] = field(default_factory=Counter)
    caller_latencies_ns: dict[str, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    """By plan, how long callers waited for the observed calls."""
    failed: int = 0
    """Unobserved calls that raised an error."""
    slowed: int = 0
    """Unobserved calls that another observer slowed down."""


class Log:
    """One or more logs, opened as one for a question about a selection of their runs."""

    def __init__(self, logs: Logs, select: Selection | None = None, scheduler: str | None = None) -> None:
        self.paths, self.scheduler = as_list(logs), scheduler
        self.catalog = read_catalog(self.paths)
        self.models = Models(self.catalog)
        self.sieve = Sieve(select or Selection(), self.catalog, self.models)

    def counted_calls(self) -> dict[Origin, CountedCalls]:
        """Return the counts of the selected models. No other analysis reads the tables that hold them.

        The log does not say when these calls were, so a selection among a model's runs has none.
        """
        if self.sieve.has_window:
            return {}
        tables = self.catalog.tables
        found: dict[Origin, CountedCalls] = defaultdict(CountedCalls)
        for (source, model, latency_ns), row in tables["latencies"].items():
            found[source, model].unobserved_ns[latency_ns] = row["count"]
        for (source, model, plan, latency_ns), row in tables["felt"].items():
            found[source, model].caller_latencies_ns[plan][latency_ns] = row["count"]
        for origin, row in tables["failures"].items():
            found[origin].failed = row["count"]
        for origin, row in tables["slowed"].items():
            found[origin].slowed = row["count"]
        return {origin: calls for origin, calls in found.items() if self.sieve.takes(*origin)}

    def readings(self, column: str, *values: str) -> Iterator[Row]:
        """Yield the selected models' counter readings that have one of the values in a column."""
        for batch in read_counter_batches(self.paths):
            rows = batch.filter(pc.is_in(batch[column], pa.array(values))).to_pylist()
            yield from (row for row in rows if self.sieve.takes(row["source"], row["model"]))

    def wall_times_ns(self, batch: pa.RecordBatch, column: str) -> Numbers:
        """Turn a column of times on each source's own clock into nanoseconds since the epoch."""
        sources = batch["source"].dictionary_encode()
        offsets_ns = np.array(
            list(map(self.catalog.wall_offset_ns, sources.dictionary.to_pylist())), np.int64
        )
        times_ns: Numbers = batch[column].to_numpy() + offsets_ns[sources.indices.to_numpy()]
        return times_ns


class Tally(Protocol):
    """What an analysis gathers from events. Its size must not grow with their number."""

    columns: tuple[str, ...]
    """The columns of the events that it needs."""

    def add(self, events: PlacedEvents) -> object:
        """Take in a batch of whole, selected runs."""

    def compact(self) -> None:
        """Shrink, before it is handed over by its worker."""

    def merge(self, other: Self) -> None:
        """Take in the tally of other segments."""


def scan(log: Log, *makers: Callable[[Log], Tally]) -> list[Any]:
    """Read the selected events once, and return a filled tally from each of the `makers`."""
    totals = [make(log) for make in makers]
    shares, work = list(_shares(list_segments(log.paths, "events"))), partial(_tally, log, makers)
    for tallies, warnings in (
        _on_dask(work, shares, log.scheduler) if log.scheduler else _on_threads(work, shares)
    ):
        for total, tally in zip(totals, tallies, strict=True):
            total.merge(tally)
        for warning in warnings:
            warn_of_damage(warning)
    return totals


def _shares(segments: Sequence[Segment]) -> Iterator[_Share]:
    share, size_bytes = list[Segment](), 0
    for segment in segments:
        share.append(segment)
        if (size_bytes := size_bytes + segment.size_bytes) >= _SHARE_BYTES:
            yield share
            share, size_bytes = [], 0
    if share:
        yield share


def _tally(log: Log, makers: Sequence[Callable[[Log], Tally]], share: _Share) -> _Partial:
    tallies, warnings = [make(log) for make in makers], list[str]()
    columns = list(dict.fromkeys(column for tally in tallies for column in tally.columns))
    for batch in map(log.sieve.whole_runs, read_segments(share, EVENTS, columns, warnings.append)):
        if batch.num_rows:
            events = PlacedEvents(batch)
            for tally in tallies:
                tally.add(events)
    for tally in tallies:
        tally.compact()
    return tallies, warnings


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
