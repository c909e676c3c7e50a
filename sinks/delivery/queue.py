"""What the sinks share: a bounded queue in each process, and the thread that writes it in batches."""

from __future__ import annotations

import copy
import logging
import threading
import weakref
from _queue import Empty, SimpleQueue  # gevent replaces the one in `queue`, but not this
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import repeat, starmap
from operator import attrgetter
from typing import Any, Literal, NamedTuple, Self, TypeVar

from instrument import (
    Event,
    LatencyRecord,
    Load,
    Reading,
    Request,
    RequestFacts,
    RunRecord,
    UsageError,
    call_after_fork,
)
from sinks.delivery.at_exit import call_at_end, cancel_at_end
from sinks.delivery.forks import lock_against_forks
from sinks.delivery.resources import Latch, start_thread
from sinks.text import as_json

_log = logging.getLogger("optap")

OnFull = Literal["drop", "block"]

DEFAULT_CAPACITY = 250_000
CLOSE_TIMEOUT_S = 10.0
_FLUSH_PERIOD_S = 0.75
_MAX_ROWS = 100_000  # some 40 MB of calls and requests, behind a disk that has stalled
_ROWS_PER_ROUND = 4096


@dataclass(frozen=True)
class SinkStatistics:
    """Counts of sampled runs. Once the sink is closed, `offered == written + dropped`."""

    offered: int
    written: int
    dropped: int
    error: Exception | None
    """The first thing that went wrong in writing."""


class Losses(NamedTuple):
    """What a sink has lost so far, because its queue was full or it could not write."""

    runs: int = 0
    """Sampled runs whose events are lost. Their calls still have rows, unless they are counted below."""
    calls: int = 0
    requests: int = 0
    loads: int = 0


_Row = TypeVar("_Row", RunRecord, Request, Load)


class Output:
    """Where one process's records go. The writer thread calls `write`, `tend` and `finish`."""

    batch_rows = 16_384  # larger batches no longer fit the processor's cache
    destination = "the disk"
    period_s = _FLUSH_PERIOD_S
    """How long the writer rests between two rounds, unless it is woken."""
    delays_forks = True
    """Whether a fork must wait until the writer is between two rounds."""

    @abstractmethod
    def write(self, records: list[Any]) -> None:
        """Write a batch of whole runs: all of it or, if this raises, no run that will be read back."""

    def write_calls(self, calls: list[RunRecord]) -> None:
        """Gets the record of every call, sampled or not, after any batch that holds its events."""

    def write_requests(self, requests: list[Request]) -> None:
        """Gets every request, after its calls."""

    def write_loads(self, loads: list[Load]) -> None:
        """Gets every step in loading a model."""

    def tend(self, losses: Losses) -> None:
        """After each round of writing, however idle."""

    def finish(self) -> None:
        """After the last round."""


class QueuedSink(ABC):
    """Any number of threads may write to it. As a context manager it closes on exit.

    It also closes when its process ends or is terminated.
    A forked child gets a queue, a writer and counts of its own at its first record.
    """

    # Serving threads only append, and take no lock. The counts are changed by statements that call nothing,
    # so neither a thread nor a signal can split one.

    closes_at_end = True
    """A sink whose output is of no use after the process sets it to False, to leave the signals alone."""
    _keeps_rows = False
    """Whether its output wants every call and every request."""

    def __init__(self, name: str, capacity: int, on_full: OnFull) -> None:
        if on_full not in ("drop", "block"):
            raise UsageError(f"on_full must be 'drop' or 'block', not {on_full!r}")
        if capacity < 1:
            raise UsageError(f"capacity must be at least 1, not {capacity!r}")
        self.closed = False
        self._name, self._capacity_events, self._blocks = name, capacity, on_full == "block"
        self._before_close: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()
        self._make_queue()
        self._start(is_child=False)
        call_after_fork(self._after_fork)

    def flush(self, timeout_s: float | None = CLOSE_TIMEOUT_S) -> bool:
        """Wait until all that was offered so far is written or counted as dropped. False on a timeout."""
        if self._output is None:
            return True
        flushed = Latch()
        self._wakings.put(flushed)
        return self._finished.is_open if self.closed else flushed.wait(timeout_s)

    def close(self, timeout_s: float | None = CLOSE_TIMEOUT_S) -> SinkStatistics:
        """Write what is queued; what is left after `timeout_s` counts as dropped. Safe to repeat."""
        was_closed = self.closed
        try:
            if not was_closed:
                self._call_back()
        finally:
            self.closed = True
            if self._output:
                self._await_writer(self._output, timeout_s)
                cancel_at_end(self.close)  # only now, so that a signal during the wait still lets it finish
        if not was_closed:
            self._call_back()
            if self._dropped:
                _log.warning("%s lost %d of %d runs", self._name, self._dropped, self._offered)
        return self.statistics()

    def before_close(self, method: Any) -> None:
        """Call this bound method as closing begins and again when it is done, while its object lives."""
        self._before_close[method.__self__] = method.__func__

    def statistics(self) -> SinkStatistics:
        return SinkStatistics(self._offered, self._written, self._dropped, self._error)

    def losses(self) -> Losses:
        return Losses(self._dropped, self._lost_calls, self._lost_requests, self._lost_loads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @abstractmethod
    def _open(self, *, is_child: bool) -> Output:
        """In a child this runs on a serving thread, so it must leave the disk to the writer."""

    def _put(self, record: object, runs: int, rows: int) -> bool:
        """Queue a record, or count it as dropped and return False. An empty queue takes one of any size."""
        while self._queued_events + rows > self._capacity_events and self._queued_events and not self.closed:
            if not self._blocks:
                break
            self.flush(_FLUSH_PERIOD_S)
        else:
            if not self.closed:
                self._queued_events += rows
                self._offered += runs
                self._records.append((record, runs, rows))
                if self._queued_events >= self._wake_at_events:
                    self._wake()
                return True
        self._offered += runs
        self._dropped += runs
        return False

    def _wake(self) -> None:
        if self._output is None:
            self._start(is_child=True)
        self._wake_at_events = self._queued_events + self._batch_events
        self._wake_at_rows = self._queued_rows + _ROWS_PER_ROUND
        self._wakings.put(None)

    def _make_queue(self) -> None:
        self._output: Output | None = None
        self._starting = threading.RLock()
        self._records: deque[tuple[object, int, int]] = deque()
        self._calls: deque[RunRecord] = deque()
        """Those that have no events."""
        self._requests: deque[Request] = deque()
        self._loads: deque[Load] = deque()
        self._queued_events = self._queued_rows = 0
        self._offered = self._written = self._dropped = 0
        self._lost_calls = self._lost_requests = self._lost_loads = 0
        self._batch_events: int = 0
        self._wake_at_events = self._wake_at_rows = 0  # a child's first record starts it
        self._wakings: SimpleQueue[Latch | None] = SimpleQueue()
        """Wakes the writer. If the item is a latch, the writer opens it after the next round."""
        self._error: Exception | None = None
        self._is_abandoned = False
        self._finished = Latch()

    def _start(self, *, is_child: bool) -> None:
        with self._starting:
            if self._output is None:
                output = self._open(is_child=is_child)
                self._batch_events = min(output.batch_rows, max(1, self._capacity_events // 2))
                working = lock_against_forks() if output.delays_forks else nullcontext()
                self._output = output
                start_thread(self._serve, output, working)
                if self.closes_at_end:
                    call_at_end(self.close)

    def _after_fork(self) -> None:
        # The parent's output is kept, since freeing it could close or remove what the parent still uses.
        self._inherited = getattr(self, "_inherited", None), self._output
        self._make_queue()

    def _call_back(self) -> None:
        for holder, function in list(self._before_close.items()):
            function(holder)

    def _await_writer(self, output: Output, timeout_s: float | None) -> None:
        self._wakings.put(None)
        if not (self._is_abandoned or self._finished.wait(timeout_s)):
            self._is_abandoned, self._dropped = True, self._offered - self._written
            self._note(TimeoutError(f"{output.destination} did not answer within {timeout_s:g} s"))

    # The writer thread runs the methods below.

    def _serve(self, output: Output, working: AbstractContextManager[Any]) -> None:
        try:
            is_last_round = False
            while not is_last_round:
                callers = []
                with suppress(Empty):
                    callers.append(self._wakings.get(timeout=output.period_s))
                is_last_round = self.closed
                while not self._wakings.empty():
                    callers.append(self._wakings.get())
                with working:
                    self._write_a_round(output, is_last_round)
                for caller in filter(None, callers):
                    caller.open()
        finally:
            self._finished.open()

    def _write_a_round(self, output: Output, is_last: bool) -> None:
        # The requests are taken first, so that the calls of each are written no later than it is.
        requests, calls, loads = _taken(self._requests), _taken(self._calls), _taken(self._loads)
        queued_rows, waiting = len(requests) + len(calls) + len(loads), len(self._records)
        while waiting:
            records, is_written = self._write_a_batch(output, waiting)
            waiting -= len(records)
            if self._keeps_rows:
                if any(map(attrgetter("published"), records)):
                    # Their events have given up their room in the queue, and must not live on in the rows.
                    records = [call._replace(published=()) for record in records for call in record.calls()]
                served = filter(attrgetter("is_request"), records)
                calls += served if is_written else map(RunRecord.without_events, served)
        calls.sort(key=attrgetter("start_ns"))
        lost_calls = self._write_rows(output.write_calls, calls, output.batch_rows)
        lost_requests = self._write_rows(output.write_requests, requests, output.batch_rows)
        lost_loads = self._write_rows(output.write_loads, loads, output.batch_rows)
        self._lost_calls += lost_calls
        self._lost_requests += lost_requests
        self._lost_loads += lost_loads
        self._queued_rows -= queued_rows
        self._wake_at_events, self._wake_at_rows = self._batch_events, _ROWS_PER_ROUND
        self._attempt(output.tend, self.losses())
        if is_last:
            self._attempt(output.finish)

    def _write_rows(self, write: Callable[[list[_Row]], None], rows: list[_Row], batch_rows: int) -> int:
        """Write a batch at a time, since a log's size limit needs small ones. Return how many are lost."""
        batches = (rows[first : first + batch_rows] for first in range(0, len(rows), batch_rows))
        return sum(len(batch) for batch in batches if not self._attempt(write, batch))

    def _write_a_batch(self, output: Output, most_records: int) -> tuple[list[Any], bool]:
        """Write up to that many records. Return them, and whether that worked."""
        records = []
        all_runs = all_rows = 0
        for record, runs, rows in starmap(self._records.popleft, repeat((), most_records)):
            records.append(record)
            all_runs, all_rows = all_runs + runs, all_rows + rows
            if all_rows >= self._batch_events:
                break
        is_written = not self._is_abandoned and self._attempt(output.write, records)
        self._queued_events -= all_rows
        self._dropped += all_runs * ((not is_written) - self._is_abandoned)  # `close` counts all as dropped
        self._written += all_runs * is_written
        return records, is_written

    def _attempt(self, action: Any, *arguments: object) -> bool:
        try:
            action(*arguments)
        except Exception as error:
            self._note(error)
            return False
        return True

    def _note(self, error: Exception) -> None:
        if self._error is None:
            self._error = error
            _log.warning("cannot write %s: %s", self._name, error)


class QueuedEventSink(QueuedSink):
    """A sink for tracers. Its `capacity` is in events; calls and requests have room of their own."""

    _keeps_rows = True

    def write_call(self, record: RunRecord) -> None:
        """Queue any record, with events or without. If the events do not fit, its calls still get rows."""
        if not record.weight:
            if not (record.is_request and self._keeps_rows):
                return
            if self._queued_rows < self._wake_at_rows <= _MAX_ROWS and not self.closed:
                self._queued_rows += 1  # the usual case, spared a further call
                self._calls.append(record)
            elif not self._put_row(self._calls, record):
                self._lost_calls += 1
            return
        if layout := record.layout:
            events = layout.size + 2
            if (
                self._queued_events + events < self._wake_at_events <= self._capacity_events
                and not self.closed
            ):
                self._queued_events += events  # as above
                self._offered += 1
                self._records.append((record, 1, events))
                return
        # An event's data belongs to the caller, who may change it later.
        if not self._put(_with_data_as_text(record), record.run is not None, record.event_count):
            for call in record.calls():
                QueuedEventSink.write_call(self, call.without_events())

    def write_request(self, request: Request) -> None:
        """Queue a request that has ended."""
        if self._keeps_rows and not self._put_row(self._requests, request):
            self._lost_requests += 1

    def write_load(self, load: Load) -> None:
        """Queue a step in loading a model."""
        if self._keeps_rows and not self._put_row(self._loads, load):
            self._lost_loads += 1

    write_run = write_call

    def write_latencies(self, record: LatencyRecord) -> None:
        for call in record.calls:
            if not call.weight:
                self.write_call(call)

    def _put_row(self, rows: deque[_Row], row: _Row) -> bool:
        while self._queued_rows >= _MAX_ROWS and self._blocks and not self.closed:
            self.flush(_FLUSH_PERIOD_S)
        if self._queued_rows >= _MAX_ROWS or self.closed:
            return False
        self._queued_rows += 1
        rows.append(row)
        if self._queued_rows >= self._wake_at_rows:
            self._wake()
        return True


def _taken(rows: deque[_Row]) -> list[_Row]:
    """Take what is in a queue now. Other threads may go on adding to it."""
    return list(starmap(rows.popleft, repeat((), len(rows))))


class JsonText(str):
    """An event's data, already written as JSON."""


def _with_data_as_text(entry: Any) -> Any:
    if isinstance(entry, RunRecord) and entry.published:
        return entry._replace(published=list(map(_with_data_as_text, entry.published)))
    if isinstance(entry, Event) and not isinstance(entry.data, Reading | RequestFacts | JsonText | None):
        entry = copy.copy(entry)
        entry.data = JsonText(as_json(entry.data))
    return entry
