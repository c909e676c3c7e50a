"""Tallies a log's segments, on local threads or on a Dask cluster."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from instrument import UsageError
from sinks.analysis.runs import PlacedEvents
from sinks.analysis.summary.totals import SummaryTotals
from sinks.arrow.reader import Segment, read_segments, warn_of_damage
from sinks.arrow.schema import EVENTS

_MAX_THREADS = 4
_SHARE_BYTES = 8 * 2**20  # enough that setting up and merging a tally costs little beside filling it
_CONNECT_TIMEOUT_S = 10

_Partial = tuple[SummaryTotals, list[str]]
_Share = list[Segment]
"""The segments that one worker tallies in one go."""


def scan(
    segments: Sequence[Segment], new_tally: Callable[[], SummaryTotals], scheduler: str | None
) -> SummaryTotals:
    total = new_tally()
    shares = list(_shares(segments))
    partials = _on_dask(shares, new_tally, scheduler) if scheduler else _on_threads(shares, new_tally)
    for tally, warnings in partials:
        total.merge(tally)
        for warning in warnings:
            warn_of_damage(warning)
    return total


def _shares(segments: Sequence[Segment]) -> Iterator[_Share]:
    share, size_bytes = list[Segment](), 0
    for segment in segments:
        share.append(segment)
        if (size_bytes := size_bytes + segment.size_bytes) >= _SHARE_BYTES:
            yield share
            share, size_bytes = [], 0
    if share:
        yield share


def _tally(new_tally: Callable[[], SummaryTotals], share: _Share) -> _Partial:
    tally, warnings = new_tally(), list[str]()
    for batch in read_segments(share, EVENTS, tally.columns, warnings.append):
        if (batch := tally.sieve.whole_runs(batch)).num_rows:
            tally.add(PlacedEvents(batch))
    tally.compact()
    return tally, warnings


def _on_threads(shares: Sequence[_Share], new_tally: Callable[[], SummaryTotals]) -> Iterator[_Partial]:
    threads = min(_MAX_THREADS, os.cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool:
        begun: deque[Future[_Partial]] = deque()
        for share in shares:
            begun.append(pool.submit(_tally, new_tally, share))
            if len(begun) > threads:  # only a few ahead, so that results do not pile up
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()


def _on_dask(
    shares: Sequence[_Share], new_tally: Callable[[], SummaryTotals], scheduler: str
) -> Iterator[_Partial]:
    try:
        from distributed import Client, as_completed
    except ImportError:
        raise UsageError("a scheduler needs Dask: pip install 'dask[distributed]'") from None
    try:
        client = Client(scheduler, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot reach a Dask scheduler at {scheduler}: {error}") from error
    with client:
        futures = client.map(partial(_tally, new_tally), shares, pure=False)
        for future in as_completed(futures, loop=client.loop):
            yield future.result()
            future.release()
