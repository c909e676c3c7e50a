"""A bounded queue of batches, and the thread that writes them."""

from __future__ import annotations

import logging
import threading
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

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
    """Whole runs, in a compact form that holds on to nothing of the caller's."""

    runs = 0
    rows = 0

    @abstractmethod
    def add(self, record: Any) -> None: ...


_Batch = TypeVar("_Batch", bound=Batch)


class Output(ABC, Generic[_Batch]):
    """One process's files. The writer thread calls `write`, `tend` and `finish`."""

    batch_rows = 16_384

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
    """Serving threads fill batches, and never touch the disk. It belongs to the process that made it."""

    def __init__(self, output: Output[_Batch], name: str, capacity_rows: int, *, blocks: bool) -> None:
        self.closed = False
        self._output = output
        self._name = name
        self._capacity_rows = capacity_rows
        self._batch_rows = min(output.batch_rows, max(1, capacity_rows // 2))
        self._blocks = blocks
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._filling: _Batch | None = None
        self._full: deque[_Batch] = deque()
        self._queued_rows = self._offered = self._written = self._dropped = 0
        self._flushes_asked = self._flushes_done = 0
        self._error: Exception | None = None
        self._is_abandoned = False
        self._thread = threading.Thread(target=self._serve, name="optap writer", daemon=True)
        self._thread.start()

    def put(self, record: object, runs: int, rows: int) -> None:
        """A record larger than the whole queue is taken when the queue is empty."""
        with self._lock:
            while rows and self._queued_rows and self._queued_rows + rows > self._capacity_rows:
                if self.closed or not self._blocks:
                    break
                self._hand_over()
                self._changed.wait()
            else:
                if not self.closed:
                    self._add(record, runs, rows)
                    return
            self._offered += runs
            self._dropped += runs

    def flush(self, timeout_s: float | None) -> bool:
        with self._lock:
            if self.closed:
                return not self._thread.is_alive()
            ticket = self._flushes_asked = self._flushes_asked + 1
            self._changed.notify_all()
            return self._changed.wait_for(lambda: self._flushes_done >= ticket, timeout_s)

    def close(self, timeout_s: float | None = CLOSE_TIMEOUT_S) -> None:
        with self._lock:
            was_closed, self.closed = self.closed, True
            self._changed.notify_all()
        if self._is_abandoned:
            return
        self._thread.join(timeout_s)
        with self._lock:
            if self._thread.is_alive():
                self._is_abandoned = True
                self._dropped = self._offered - self._written
                self._note(TimeoutError(f"the disk did not answer within {timeout_s:g} s"))
        if self._dropped and not was_closed:
            _log.warning("%s lost %d of %d runs", self._name, self._dropped, self._offered)

    def statistics(self) -> SinkStatistics:
        with self._lock:
            return SinkStatistics(self._offered, self._written, self._dropped, self._error)

    def _add(self, record: object, runs: int, rows: int) -> None:
        batch = self._filling = self._filling or self._output.new_batch()
        batch.add(record)
        batch.runs += runs
        batch.rows += rows
        self._offered += runs
        self._queued_rows += rows
        if batch.rows >= self._batch_rows:
            self._hand_over()

    def _hand_over(self) -> None:
        if self._filling is not None:
            self._full.append(self._filling)
            self._filling = None
            self._changed.notify_all()

    def _serve(self) -> None:
        is_last_round = False
        while not is_last_round:
            with self._lock:
                self._changed.wait_for(self._has_work, _FLUSH_PERIOD_S)
                ticket, is_last_round = self._flushes_asked, self.closed
                self._hand_over()
                waiting = len(self._full)
            for _ in range(waiting):
                self._write(self._full.popleft())
            self._attempt(self._output.tend, self._dropped)
            if is_last_round:
                self._attempt(self._output.finish)
            with self._lock:
                self._flushes_done = ticket
                self._changed.notify_all()

    def _has_work(self) -> bool:
        return bool(self._full) or self.closed or self._flushes_asked > self._flushes_done

    def _write(self, batch: _Batch) -> None:
        is_written = not self._is_abandoned and self._attempt(self._output.write, batch)
        with self._lock:
            self._queued_rows -= batch.rows
            if self._is_abandoned:
                self._dropped -= batch.runs  # `close` counted it already
            if is_written:
                self._written += batch.runs
            else:
                self._dropped += batch.runs
            self._changed.notify_all()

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
