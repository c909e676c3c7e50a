"""What the sinks share: a background writer in each process, and its closing."""

from __future__ import annotations

import copy
import threading
import weakref
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Literal, Self

from instrument import (
    Event,
    LatencyRecord,
    Reading,
    RequestFacts,
    RunRecord,
    Spans,
    UsageError,
    call_after_fork,
)
from sinks.delivery.queue import CLOSE_TIMEOUT_S, Output, SinkStatistics, WriteQueue
from sinks.files import StrPath, local_path
from sinks.process.endings import call_at_end, cancel_at_end
from sinks.text import as_json

OnFull = Literal["drop", "block"]

DEFAULT_CAPACITY = 250_000
_DURATIONS_PER_ROW = 8  # so that latencies cannot pile up behind a stalled disk


class QueuedSink(ABC):
    """Any number of threads may write to it. As a context manager it closes on exit.

    It also closes when its process ends or is terminated.
    A forked child gets a queue, a writer and counts of its own at its first record.
    """

    def __init__(self, name: str, capacity: int, on_full: OnFull) -> None:
        if on_full not in ("drop", "block"):
            raise UsageError(f"on_full must be 'drop' or 'block', not {on_full!r}")
        if capacity < 1:
            raise UsageError(f"capacity must be at least 1, not {capacity!r}")
        self._name = name
        self.closed = False
        self._capacity = capacity
        self._blocks = on_full == "block"
        self._before_close: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()
        self._tracers: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()
        self._starting = threading.RLock()
        self._queue: WriteQueue[Any] | None = None
        self._start(is_child=False)
        call_after_fork(self._after_fork)

    def flush(self, timeout_s: float | None = CLOSE_TIMEOUT_S) -> bool:
        """Wait until all that was offered so far is written or counted as dropped. False on a timeout."""
        return self._queue is None or self._queue.flush(timeout_s)

    def close(self, timeout_s: float | None = CLOSE_TIMEOUT_S) -> SinkStatistics:
        """Write what is queued; what is left after `timeout_s` counts as dropped. Safe to repeat."""
        try:
            for holder, function in [] if self.closed else list(self._before_close.items()):
                function(holder)
        finally:
            self.closed = True
            if self._queue:
                self._queue.close(timeout_s)
                cancel_at_end(self.close)  # only now, so that a signal during the wait still lets it finish
        return self.statistics()

    def before_close(self, method: Any) -> None:
        """Call this bound method as closing begins, if its object is still alive then."""
        self._before_close[method.__self__] = method.__func__

    def poll_latencies(self, method: Any) -> None:
        """Call this bound method whenever the sink wants the latencies so far, while its object lives."""
        self._tracers[method.__self__] = method.__func__

    def statistics(self) -> SinkStatistics:
        return self._queue.statistics() if self._queue else SinkStatistics(0, 0, 0, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @abstractmethod
    def _open(self, *, is_child: bool) -> Output[Any]:
        """In a child this runs on a serving thread, so it must leave the disk to the writer."""

    def _ask_for_latencies(self) -> None:
        """Tracers hand these over with a sampled run, and there may be none for a long time."""
        for reference in self._tracers.keyrefs():  # a copy, since another thread may be adding one
            if (tracer := reference()) is not None:
                self._tracers[tracer](tracer)

    def _put(self, record: object, runs: int, rows: int) -> None:
        if queue := self._queue or (not self.closed and self._start(is_child=True)):
            queue.put(record, runs, rows)

    def _start(self, *, is_child: bool) -> WriteQueue[Any]:
        with self._starting:
            if self._queue is None:
                output = self._open(is_child=is_child)
                self._queue = WriteQueue(output, self._name, self._capacity, blocks=self._blocks)
                call_at_end(self.close)
            return self._queue

    def _after_fork(self) -> None:
        # The parent's queue is kept, since freeing its records could remove files that the parent will read.
        self._inherited = getattr(self, "_inherited", None), self._queue
        self._starting, self._queue = threading.RLock(), None


class BackgroundSink(QueuedSink):
    """A sink that writes to a file or a folder."""

    def __init__(self, path: StrPath, capacity: int, on_full: OnFull) -> None:
        self.path = local_path(path)
        super().__init__(str(self.path), capacity, on_full)


class BackgroundEventSink(BackgroundSink):
    """A sink for tracers."""

    def write_run(self, record: RunRecord) -> None:
        entries = record.entries
        if len(entries) == 1 and type(entries[0]) is Spans and self._queue:
            self._queue.put(record, record.run is not None, entries[0].size)
            return
        if record.has_data:  # that belongs to the caller, who may change it later
            record = replace(record, entries=list(map(_with_data_as_text, entries)))
        self._put(record, record.run is not None, record.event_count)

    def write_latencies(self, record: LatencyRecord) -> None:
        durations = len(record.durations_ns) + len(record.counts) + len(record.felt_ns)
        # A writer thread may be the caller, and must not wait for room that only it can make.
        self._put(record, 0, 0 if self._blocks else 1 + durations // _DURATIONS_PER_ROW)


class JsonText(str):
    """An event's data, already written as JSON."""


def _with_data_as_text(entry: Event | Spans) -> Event | Spans:
    if isinstance(entry, Event) and not isinstance(entry.data, Reading | RequestFacts | None):
        entry = copy.copy(entry)
        entry.data = JsonText(as_json(entry.data))
    return entry
