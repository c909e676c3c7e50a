"""ArrowSink: a tracer's runs, into a log folder."""

from __future__ import annotations

import time
import uuid
from pathlib import Path

from instrument import LatencyRecord, UsageError, WholeRun
from sinks.arrow.batch import EventBatch
from sinks.arrow.catalog import Catalog
from sinks.arrow.ipc import IpcEncoder
from sinks.arrow.kinds import KindTable
from sinks.arrow.schema import COUNTERS, DESCRIPTIONS, EVENTS, SEALED_SUFFIX
from sinks.arrow.segments import SegmentWriter, expire_oldest
from sinks.delivery.background import DEFAULT_CAPACITY, BackgroundEventSink, OnFull
from sinks.delivery.queue import Output
from sinks.files import StrPath, written_atomically

_SEGMENTS_UNDER_CAP = 8
_TYPICAL_ROW_BYTES = 16
_LATENCIES_PERIOD_S = 5.0  # rewriting that table is most of the work of a lightly sampled log


class ArrowSink(BackgroundEventSink):
    """Adds to the log in the folder `path`. Other sinks and processes may write there too.

    The queue holds `capacity` events. When it is full, `on_full` either drops the whole run, which is counted
    in the log, or blocks the request. A segment is sealed at `segment_bytes` or after ten minutes. With
    `max_total_bytes`, the folder's oldest segments are deleted to make room.
    """

    def __init__(
        self,
        path: StrPath,
        *,
        capacity: int = DEFAULT_CAPACITY,
        on_full: OnFull = "drop",
        segment_bytes: int = 16 * 2**20,
        max_total_bytes: int | None = None,
    ) -> None:
        if segment_bytes < 1 or (max_total_bytes is not None and max_total_bytes < 1):
            raise UsageError("segment_bytes and max_total_bytes must be at least 1")
        self._segment_bytes = segment_bytes
        self._max_total_bytes = max_total_bytes
        super().__init__(path, capacity, on_full)

    def write_whole_run(self, run: WholeRun) -> None:
        """Take a run by the shortcut of `Observer.on_whole_run`."""
        if queue := self._queue:
            queue.put(run, 1, run.kind[-1].size)
        else:
            self._put(run, 1, run.kind[-1].size)

    def _open(self, *, is_child: bool) -> _LogOutput:
        if not is_child:
            (self.path / "events").mkdir(parents=True, exist_ok=True)
        return _LogOutput(self.path, self._segment_bytes, self._max_total_bytes)


class _LogOutput(Output[EventBatch]):
    def __init__(self, folder: Path, segment_bytes: int, max_total_bytes: int | None) -> None:
        self._folder = folder
        self._room_bytes = None
        if max_total_bytes is not None:
            segment_bytes = min(segment_bytes, max_total_bytes // _SEGMENTS_UNDER_CAP)
            # Two segments are open, and may overshoot by a batch.
            self._room_bytes = max_total_bytes - 3 * segment_bytes
        self.batch_rows = min(self.batch_rows, max(1, segment_bytes // _TYPICAL_ROW_BYTES))
        self._name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:12]}"
        self._events = SegmentWriter(folder / "events", self._name, EVENTS, segment_bytes)
        self._counters = SegmentWriter(folder / "counters", self._name, COUNTERS, segment_bytes)
        self._catalog = Catalog()
        self._kinds = KindTable(self._catalog)
        self._latencies: list[LatencyRecord] = []
        self._latencies_due_s = 0.0
        self._descriptions: set[Path] = set()
        self._dropped_runs = self._expired_segments = 0
        self._was_deleted = False

    def new_batch(self) -> EventBatch:
        return EventBatch()

    def write(self, batch: EventBatch) -> None:
        self._latencies += batch.latencies
        self._notice_deletion()
        counters, events = batch.counters_to_arrow(self._catalog), batch.to_arrow(self._kinds)
        self._describe()  # first, so that a kill leaves no event undescribed
        self._seal()
        # Events last: they alone make a run, and a counter's reading is true even if its run is then lost.
        for segments, rows in ((self._counters, counters), (self._events, events)):
            if rows is not None:
                segments.write(rows)

    def tend(self, dropped_runs: int) -> None:
        self._dropped_runs = dropped_runs
        self._notice_deletion()
        self._seal()
        self._describe()
        if self._was_deleted:
            self._was_deleted = False
            raise FileNotFoundError("the log was deleted, with the runs written so far; starting it again")

    def finish(self) -> None:
        self._latencies_due_s = 0.0
        self._seal(only_if_due=False)
        self._describe()

    def _notice_deletion(self) -> None:
        # Between two segments none is open, and only the descriptions show the loss.
        is_undescribed = not all(path.exists() for path in self._descriptions)
        if self._events.forget_if_deleted() | self._counters.forget_if_deleted() | is_undescribed:
            self._was_deleted = True
            self._descriptions.clear()
            self._catalog.changed.update(name for name, rows in self._catalog.tables.items() if rows)

    def _seal(self, *, only_if_due: bool = True) -> None:
        due = [
            segments for segments in (self._events, self._counters) if segments.is_due() or not only_if_due
        ]
        for segments in due:
            segments.seal()
        if due and self._room_bytes is not None:
            self._expired_segments += expire_oldest(self._folder, self._room_bytes)

    def _describe(self) -> None:
        catalog = self._catalog
        if self._dropped_runs or self._expired_segments:
            catalog.note_losses(self._name, self._dropped_runs, self._expired_segments)
        if self._latencies and time.monotonic() >= self._latencies_due_s:
            self._latencies_due_s = time.monotonic() + _LATENCIES_PERIOD_S
            records, self._latencies = self._latencies, []
            catalog.note_latencies(records)
        for table in sorted(catalog.changed):
            encoder = IpcEncoder(DESCRIPTIONS[table])
            path = self._folder / table / f"{self._name}{SEALED_SUFFIX}"
            with written_atomically(path, overwrite=True) as draft:
                draft.write_bytes(encoder.encode(catalog.as_arrow(table)) + encoder.footer())
            self._descriptions.add(path)
            catalog.changed.remove(table)
