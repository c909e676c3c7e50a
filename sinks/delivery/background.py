"""What the file sinks share: a background writer in each process, and its closing."""

from __future__ import annotations

import multiprocessing.util
import os
import threading
import weakref
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Literal, Self

from instrument import LatencyRecord, RunRecord, Spans, UsageError
from sinks.delivery.queue import CLOSE_TIMEOUT_S, Output, SinkStatistics, WriteQueue
from sinks.files import StrPath

OnFull = Literal["drop", "block"]

DEFAULT_CAPACITY = 250_000
_DURATIONS_PER_ROW = 8  # so that latencies cannot pile up behind a stalled disk


class BackgroundSink(ABC):
    """Any number of threads may write to it. As a context manager it closes on exit.

    A forked child gets a queue, a writer and counts of its own at its first record.
    """

    def __init__(self, path: StrPath, capacity: int, on_full: OnFull) -> None:
        if on_full not in ("drop", "block"):
            raise UsageError(f"on_full must be 'drop' or 'block', not {on_full!r}")
        if capacity < 1:
            raise UsageError(f"capacity must be at least 1, not {capacity!r}")
        self.path = Path(path).absolute()
        self.closed = False
        self._capacity = capacity
        self._blocks = on_full == "block"
        # By process id. A child keeps its parent's entries untouched: their locks may be held for good.
        self._queues: dict[int, WriteQueue[Any]] = {}
        self._starting: dict[int, threading.Lock] = {}
        self._before_close: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()
        self._queue()

    def flush(self, timeout_s: float | None = CLOSE_TIMEOUT_S) -> bool:
        """Wait until all that was offered so far is written or counted as dropped. False on a timeout."""
        queue = self._queues.get(os.getpid())
        return queue is None or queue.flush(timeout_s)

    def close(self, timeout_s: float | None = CLOSE_TIMEOUT_S) -> SinkStatistics:
        """Write what is queued; what is left after `timeout_s` counts as dropped. Safe to repeat."""
        for holder, function in [] if self.closed else list(self._before_close.items()):
            function(holder)
        self.closed = True
        if queue := self._queues.get(os.getpid()):
            queue.close(timeout_s)
            self._exit_hook.cancel()
        return self.statistics()

    def before_close(self, method: Any) -> None:
        """Call this bound method as closing begins, if its object is still alive then."""
        self._before_close[method.__self__] = method.__func__

    def statistics(self) -> SinkStatistics:
        queue = self._queues.get(os.getpid())
        return queue.statistics() if queue else SinkStatistics(0, 0, 0, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @abstractmethod
    def _open(self, *, is_child: bool) -> Output[Any]:
        """In a child this runs on a serving thread, so it must leave the disk to the writer."""

    def _put(self, record: object, runs: int, rows: int) -> None:
        queue = self._queues.get(os.getpid())
        if queue is not None or not self.closed:
            (queue or self._queue()).put(record, runs, rows)

    def _queue(self) -> WriteQueue[Any]:
        pid = os.getpid()
        with self._starting.setdefault(pid, threading.Lock()):
            if pid not in self._queues:
                output = self._open(is_child=bool(self._queues))
                self._queues[pid] = WriteQueue(output, str(self.path), self._capacity, blocks=self._blocks)
                # Unlike an atexit hook, this also runs when a multiprocessing worker ends.
                self._exit_hook = multiprocessing.util.Finalize(None, self.close, exitpriority=0)
            return self._queues[pid]


class BackgroundEventSink(BackgroundSink):
    """A sink for tracers."""

    def write_run(self, record: RunRecord) -> None:
        first = record.entries[0] if len(record.entries) == 1 else None
        rows = first.size if isinstance(first, Spans) else record.event_count
        self._put(record, record.run is not None, rows)

    def write_latencies(self, record: LatencyRecord) -> None:
        self._put(record, 0, 1 + (len(record.durations_ns) + len(record.counts)) // _DURATIONS_PER_ROW)
