"""A bounded queue of batches, and the thread that writes them."""

from __future__ import annotations

import logging
from _queue import Empty, SimpleQueue  # gevent replaces the one in `queue`, but not this
from abc import ABC, abstractmethod
from collections import deque
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sinks.process.forks import lock_against_forks
from sinks.process.threads import Latch, start_thread

_log = logging.getLogger("optap")

_FLUSH_PERIOD_S = 0.75
CLOSE_TIMEOUT_S = 10.0


@dataclass(frozen=True)
class SinkStatistics:
    """Counts of runs. Once the sink is closed, `offered == written + dropped`."""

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
        """After each round of writing, however idle; `dropped_runs` is the total so far."""

    @abstractmethod
    def finish(self) -> None: ...


class WriteQueue(Generic[_Batch]):
    """Serving threads only append to it, and take no lock. It belongs to the process that made it.

    The counts are changed by statements that call nothing, so neither a thread nor a signal can split one.
    """

    def __init__(self, output: Output[_Batch], name: str, capacity_rows: int, *, blocks: bool) -> None:
        self.closed = False
        self._output = output
        self._name = name
        self._capacity_rows = capacity_rows
        self._batch_rows = min(output.batch_rows, max(1, capacity_rows // 2))
        self._blocks = blocks
        self._records: deque[tuple[object, int, int]] = deque()
        self._queued_rows = self._offered = self._written = self._dropped = 0
        # The first run is read at once: until then, runs of its kind cost the serving thread twice as much.
        self._wake_at_rows = 1
        self._calls: SimpleQueue[Latch | None] = SimpleQueue()
        """Wakes the writer. If the item is a latch, the writer opens it after the next round."""
        self._error: Exception | None = None
        self._is_abandoned = False
        self._finished = Latch()
        self._working = lock_against_forks() if output.delays_forks else nullcontext()
        start_thread(self._serve)

    def put(self, record: object, runs: int, rows: int) -> None:
        """Queue a record or count it as dropped.

        One larger than the whole queue is taken when that is empty.
        """
        while self._queued_rows + rows > self._capacity_rows and self._queued_rows and rows:
            if self.closed or not self._blocks:
                break
            self.flush(_FLUSH_PERIOD_S)
        else:
            if not self.closed:
                self._queued_rows += rows
                self._offered += runs
                self._records.append((record, runs, rows))
                if self._queued_rows >= self._wake_at_rows:
                    self._wake_at_rows = self._queued_rows + self._batch_rows
                    self._calls.put(None)
                return
        self._offered += runs
        self._dropped += runs

    def flush(self, timeout_s: float | None) -> bool:
        flushed = Latch()
        self._calls.put(flushed)
        return self._finished.is_open if self.closed else flushed.wait(timeout_s)

    def close(self, timeout_s: float | None = CLOSE_TIMEOUT_S) -> None:
        was_closed, self.closed = self.closed, True
        self._calls.put(None)
        if self._is_abandoned:
            return
        if not self._finished.wait(timeout_s):
            self._is_abandoned, self._dropped = True, self._offered - self._written
            self._note(TimeoutError(f"{self._output.destination} did not answer within {timeout_s:g} s"))
        if self._dropped and not was_closed:
            _log.warning("%s lost %d of %d runs", self._name, self._dropped, self._offered)

    def statistics(self) -> SinkStatistics:
        return SinkStatistics(self._offered, self._written, self._dropped, self._error)

    def _serve(self) -> None:
        try:
            self._write_until_closed()
        finally:
            self._finished.open()

    def _write_until_closed(self) -> None:
        is_last_round = False
        while not is_last_round:
            callers = []
            with suppress(Empty):
                callers.append(self._calls.get(timeout=_FLUSH_PERIOD_S))
            is_last_round = self.closed
            while not self._calls.empty():
                callers.append(self._calls.get())
            with self._working:
                taken = waiting = len(self._records)
                while waiting:
                    waiting -= self._write_a_batch(waiting)
                self._attempt(self._output.tend, self._dropped)
                if is_last_round:
                    self._attempt(self._output.finish)
            if taken:
                self._wake_at_rows = self._batch_rows
            for caller in filter(None, callers):
                caller.open()

    def _write_a_batch(self, at_most: int) -> int:
        """Write up to that many records, and return how many they were."""
        batch, records = self._output.new_batch(), list[object]()
        while len(records) < at_most and batch.rows < self._batch_rows:
            record, runs, rows = self._records.popleft()
            records.append(record)
            batch.runs, batch.rows = batch.runs + runs, batch.rows + rows
        is_written = not self._is_abandoned and self._attempt(batch.fill, records)
        is_written = is_written and self._attempt(self._output.write, batch)
        self._queued_rows -= batch.rows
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
