"""What the sinks share: a bounded queue in each process, and the thread that writes it in batches."""

from __future__ import annotations

import copy
import logging
import threading
import weakref
from _queue import Empty, SimpleQueue  # gevent replaces the one in `queue`, but not this
from abc import ABC, abstractmethod
from collections import deque
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Generic, Literal, Self, TypeVar

from instrument import Event, LatencyRecord, Reading, RequestFacts, RunRecord, UsageError, call_after_fork
from sinks.delivery.at_exit import call_at_end, cancel_at_end
from sinks.delivery.forks import lock_against_forks
from sinks.delivery.resources import Latch, start_thread
from sinks.text import as_json

_log = logging.getLogger("optap")

OnFull = Literal["drop", "block"]

DEFAULT_CAPACITY = 250_000
CLOSE_TIMEOUT_S = 10.0
_FLUSH_PERIOD_S = 0.75
_MAX_UNSAMPLED_CALLS = 100_000  # some 30 MB, behind a disk that has stalled
_UNSAMPLED_CALLS_PER_BATCH = 4096


@dataclass(frozen=True)
class SinkStatistics:
    """Counts of sampled runs. Once the sink is closed, `offered == written + dropped`."""

    offered: int
    written: int
    dropped: int
    error: Exception | None
    """The first thing that went wrong in writing."""


class Batch(ABC):
    """Whole runs, which the writer thread gathers and writes together."""

    runs = 0
    rows = 0

    @abstractmethod
    def fill(self, records: list[Any]) -> None: ...

    def add_unsampled(self, calls: list[RunRecord]) -> None:  # noqa: B027
        """Take the records of calls that the tracer's sampler did not take."""


_Batch = TypeVar("_Batch", bound=Batch)


class Output(ABC, Generic[_Batch]):
    """Where one process's records go. The writer thread calls `write`, `tend` and `finish`."""

    batch_rows = 8192  # larger batches no longer fit the processor's cache
    destination = "the disk"
    delays_forks = True
    """Whether a fork must wait until the writer is between two rounds."""

    @abstractmethod
    def new_batch(self) -> _Batch: ...

    @abstractmethod
    def write(self, batch: _Batch) -> None:
        """All of the batch or, if it raises, no run of it that will be read back."""

    def tend(self, dropped_runs: int) -> None:
        """After each round of writing, however idle. `dropped_runs` is the total so far, sampled or not."""

    @abstractmethod
    def finish(self) -> None: ...


class QueuedSink(ABC):
    """Any number of threads may write to it. As a context manager it closes on exit.

    It also closes when its process ends or is terminated.
    A forked child gets a queue, a writer and counts of its own at its first record.
    """

    # Serving threads only append, and take no lock. The counts are changed by statements that call nothing,
    # so neither a thread nor a signal can split one.

    def __init__(self, name: str, capacity: int, on_full: OnFull) -> None:
        if on_full not in ("drop", "block"):
            raise UsageError(f"on_full must be 'drop' or 'block', not {on_full!r}")
        if capacity < 1:
            raise UsageError(f"capacity must be at least 1, not {capacity!r}")
        self.closed = False
        self._name, self._capacity_rows, self._blocks = name, capacity, on_full == "block"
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @abstractmethod
    def _open(self, *, is_child: bool) -> Output[Any]:
        """In a child this runs on a serving thread, so it must leave the disk to the writer."""

    def _put(self, record: object, runs: int, rows: int) -> None:
        """Queue a record or count it as dropped. One larger than the queue is taken when that is empty."""
        while self._queued_rows + rows > self._capacity_rows and self._queued_rows and not self.closed:
            if not self._blocks:
                break
            self.flush(_FLUSH_PERIOD_S)
        else:
            if not self.closed:
                self._queued_rows += rows
                self._offered += runs
                self._records.append((record, runs, rows))
                if self._queued_rows >= self._wake_at_rows:
                    self._wake()
                return
        self._offered += runs
        self._dropped += runs

    def _wake(self) -> None:
        if self._output is None:
            self._start(is_child=True)
        self._wake_at_rows = self._queued_rows + self._batch_rows
        self._wake_at_calls = self._queued_calls + _UNSAMPLED_CALLS_PER_BATCH
        self._wakings.put(None)

    def _make_queue(self) -> None:
        self._output: Output[Any] | None = None
        self._starting = threading.RLock()
        self._records: deque[tuple[object, int, int]] = deque()
        self._unsampled: deque[RunRecord] = deque()
        self._queued_rows = self._queued_calls = 0
        self._offered = self._written = self._dropped = 0
        self.lost_calls = 0
        """How many calls that were not sampled found the queue full, or could not be written."""
        self._batch_rows: int = 0
        self._wake_at_rows = self._wake_at_calls = 0  # a child's first record starts it
        self._wakings: SimpleQueue[Latch | None] = SimpleQueue()
        """Wakes the writer. If the item is a latch, the writer opens it after the next round."""
        self._error: Exception | None = None
        self._is_abandoned = False
        self._finished = Latch()

    def _start(self, *, is_child: bool) -> None:
        with self._starting:
            if self._output is None:
                output = self._open(is_child=is_child)
                self._batch_rows = min(output.batch_rows, max(1, self._capacity_rows // 2))
                working = lock_against_forks() if output.delays_forks else nullcontext()
                self._output = output
                start_thread(self._serve, output, working)
                call_at_end(self.close)

    def _after_fork(self) -> None:
        # The parent's output is kept, since freeing it could close or remove what the parent still uses.
        self._inherited = getattr(self, "_inherited", None), self._output
        self._make_queue()

    def _call_back(self) -> None:
        for holder, function in list(self._before_close.items()):
            function(holder)

    def _await_writer(self, output: Output[Any], timeout_s: float | None) -> None:
        self._wakings.put(None)
        if not (self._is_abandoned or self._finished.wait(timeout_s)):
            self._is_abandoned, self._dropped = True, self._offered - self._written
            self._note(TimeoutError(f"{output.destination} did not answer within {timeout_s:g} s"))

    # The writer thread runs the methods below.

    def _serve(self, output: Output[Any], working: AbstractContextManager[Any]) -> None:
        try:
            is_last_round = False
            while not is_last_round:
                callers = []
                with suppress(Empty):
                    callers.append(self._wakings.get(timeout=_FLUSH_PERIOD_S))
                is_last_round = self.closed
                while not self._wakings.empty():
                    callers.append(self._wakings.get())
                with working:
                    self._write_a_round(output, is_last_round)
                for caller in filter(None, callers):
                    caller.open()
        finally:
            self._finished.open()

    def _write_a_round(self, output: Output[Any], is_last: bool) -> None:
        records, calls = len(self._records), len(self._unsampled)
        while records or calls:
            taken_calls = min(calls, 4 * _UNSAMPLED_CALLS_PER_BATCH)
            records, calls = records - self._write_a_batch(output, records, taken_calls), calls - taken_calls
        self._wake_at_rows, self._wake_at_calls = self._batch_rows, _UNSAMPLED_CALLS_PER_BATCH
        self._attempt(output.tend, self._dropped + self.lost_calls)
        if is_last:
            self._attempt(output.finish)

    def _write_a_batch(self, output: Output[Any], most_records: int, calls: int) -> int:
        """Write that many unsampled calls, and up to that many other records. Return how many those were."""
        batch, records = output.new_batch(), list[object]()
        while len(records) < most_records and batch.rows < self._batch_rows:
            record, runs, rows = self._records.popleft()
            records.append(record)
            batch.runs, batch.rows = batch.runs + runs, batch.rows + rows
        unsampled = [self._unsampled.popleft() for _ in range(calls)]
        is_written = (
            not self._is_abandoned
            and self._attempt(batch.fill, records)
            and self._attempt(batch.add_unsampled, unsampled)
            and self._attempt(output.write, batch)
        )
        self._queued_rows -= batch.rows
        self._queued_calls -= calls
        self.lost_calls += calls * (not is_written)
        self._dropped += batch.runs * ((not is_written) - self._is_abandoned)  # `close` counts all as dropped
        self._written += batch.runs * is_written
        return len(records)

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
    """A sink for tracers. Its `capacity` is in events; unsampled calls have room of their own."""

    _keeps_unsampled = True

    def write_call(self, record: RunRecord) -> None:
        """Queue any record, sampled or not."""
        if layout := record.layout:
            rows = layout.size + 2
            if self._queued_rows + rows < self._wake_at_rows <= self._capacity_rows and not self.closed:
                self._queued_rows += rows  # the usual case, spared a further call
                self._offered += 1
                self._records.append((record, 1, rows))
            else:
                self._put(record, 1, rows)
        elif record.weight:
            # An event's data belongs to the caller, who may change it later.
            self._put(_with_data_as_text(record), record.run is not None, record.event_count)
        elif self._keeps_unsampled and not self.closed:
            while self._queued_calls >= _MAX_UNSAMPLED_CALLS:
                if self.closed or not self._blocks:
                    self.lost_calls += 1
                    return
                self.flush(_FLUSH_PERIOD_S)
            self._queued_calls += 1
            self._unsampled.append(record)
            if self._queued_calls >= self._wake_at_calls:
                self._wake()

    write_run = write_call

    def write_latencies(self, record: LatencyRecord) -> None:
        for call in record.calls:
            if not call.weight:
                self.write_call(call)


class JsonText(str):
    """An event's data, already written as JSON."""


def _with_data_as_text(entry: Any) -> Any:
    if isinstance(entry, RunRecord) and entry.published:
        return entry._replace(published=list(map(_with_data_as_text, entry.published)))
    if isinstance(entry, Event) and not isinstance(entry.data, Reading | RequestFacts | JsonText | None):
        entry = copy.copy(entry)
        entry.data = JsonText(as_json(entry.data))
    return entry
