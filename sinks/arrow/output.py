"""What a log's writer thread does wherever the log lies, and how it writes to an object store."""

from __future__ import annotations

import functools
import time
import uuid
from abc import abstractmethod

import pyarrow as pa

from sinks.arrow.batch import EventBatch, KindTable
from sinks.arrow.catalog import CallCounts, Catalog
from sinks.arrow.folders import LogFolder
from sinks.arrow.ipc import whole_file
from sinks.arrow.presence import Presence
from sinks.arrow.schema import SEALED_SUFFIX, SEGMENT_AGE_S, SEGMENTED
from sinks.delivery.queue import Output

HEARTBEAT_PERIOD_S = 60.0
_LATENCIES_PERIOD_S = 5.0  # rewriting that table is most of the work of a lightly sampled log
_OBJECT_ROWS = 16_384


class LogOutput(Output[EventBatch]):
    """Turns batches into rows, and keeps their descriptions up to date."""

    def __init__(self) -> None:
        self._name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:12]}"
        self._catalog = Catalog()
        self._kinds = KindTable(self._catalog)
        self._latencies: list[CallCounts] = []
        self._latencies_due_s = 0.0
        self._dropped_runs = 0

    def new_batch(self) -> EventBatch:
        return EventBatch()

    def tend(self, dropped_runs: int) -> None:
        self._dropped_runs = dropped_runs

    def _rows_of(self, batch: EventBatch) -> dict[str, pa.RecordBatch]:
        """Events come last: they alone make a run, and a reading is true even if its run is then lost."""
        self._latencies += batch.latencies
        tables = {"counters": batch.counters_to_arrow(self._catalog), "events": batch.to_arrow(self._kinds)}
        return {table: rows for table, rows in tables.items() if rows is not None}

    def _describe(self, expired_segments: int = 0) -> None:
        """Call this before writing rows, so that a kill leaves no event undescribed."""
        catalog = self._catalog
        if self._dropped_runs or expired_segments:
            catalog.note_losses(self._name, self._dropped_runs, expired_segments)
        if self._latencies and time.monotonic() >= self._latencies_due_s:
            self._latencies_due_s = time.monotonic() + _LATENCIES_PERIOD_S
            records, self._latencies = self._latencies, []
            catalog.note_latencies(records)
        while catalog.changed:
            table = min(catalog.changed)
            self._put(f"{table}/{self._name}{SEALED_SUFFIX}", whole_file(catalog.as_arrow(table)))
            catalog.changed.remove(table)

    @abstractmethod
    def _put(self, name: str, content: bytearray) -> None:
        """Write or replace one of this writer's descriptions."""


class RemoteOutput(LogOutput):
    """An object cannot be appended to, so each write replaces the newest segment with a longer one."""

    destination = "the store"

    def __init__(self, uri: str, segment_bytes: int) -> None:
        super().__init__()
        self._uri = uri
        self._newest = {table: _GrowingObject(f"{table}/{self._name}", segment_bytes) for table in SEGMENTED}
        self._heartbeat_due_s = 0.0

    @functools.cached_property
    def _folder(self) -> LogFolder:
        """Opened by the writer thread of each process, because connections cannot be shared with a fork."""
        return LogFolder.at(self._uri)

    @functools.cached_property
    def _presence(self) -> Presence:
        return Presence(self._folder, self._name)

    def write(self, batch: EventBatch) -> None:
        tables = self._rows_of(batch)
        self._beat()
        self._describe()
        for table, rows in tables.items():
            self._newest[table].add(rows, self._folder)

    def tend(self, dropped_runs: int) -> None:
        super().tend(dropped_runs)
        if self._heartbeat_due_s:
            self._beat()
        self._describe()

    def finish(self) -> None:
        self._latencies_due_s = 0.0
        self._describe()
        self._presence.withdraw()

    def _beat(self) -> None:
        if time.monotonic() >= self._heartbeat_due_s:
            self._presence.show()
            self._heartbeat_due_s = time.monotonic() + HEARTBEAT_PERIOD_S

    def _put(self, name: str, content: bytearray) -> None:
        self._folder.put(name, content)


class _GrowingObject:
    """It stays small, because all of it is uploaded each time."""

    def __init__(self, prefix: str, segment_bytes: int) -> None:
        self._prefix, self._segment_bytes = prefix, segment_bytes
        self._number = 0
        self._rows: pa.RecordBatch | None = None
        self._full_at_s = 0.0

    def add(self, rows: pa.RecordBatch, folder: LogFolder) -> None:
        if self._rows is None:
            self._full_at_s = time.monotonic() + SEGMENT_AGE_S
        else:
            (rows,) = pa.Table.from_batches([self._rows, rows]).combine_chunks().to_batches()
        content = whole_file(rows)
        folder.put(f"{self._prefix}-{self._number:06d}{SEALED_SUFFIX}", content)
        is_large = rows.num_rows >= _OBJECT_ROWS or len(content) >= self._segment_bytes
        is_full = is_large or time.monotonic() >= self._full_at_s
        self._rows, self._number = None if is_full else rows, self._number + is_full
