"""How a log's writer thread writes to a local folder, which it also looks after."""

from __future__ import annotations

import logging
import time
from contextlib import AbstractContextManager, nullcontext

import pyarrow as pa

from instrument import OptapError, UsageError
from sinks.arrow.batch import EventBatch, KindTable
from sinks.arrow.cap import SEGMENTS_UNDER_CAP, Cap
from sinks.arrow.folders import LogFolder
from sinks.arrow.locks import FolderLock
from sinks.arrow.output import HEARTBEAT_PERIOD_S, LogOutput
from sinks.arrow.presence import DEAD_SUFFIX, Presence, marker_of
from sinks.arrow.schema import SEGMENTED
from sinks.arrow.sealing import seal_after_the_dead, seal_open_segments
from sinks.arrow.segments import SegmentWriter

_log = logging.getLogger("optap")

_TYPICAL_ROW_BYTES = 16


class LocalOutput(LogOutput):
    def __init__(
        self,
        folder: LogFolder,
        segment_bytes: int,
        max_total_bytes: int | None,
    ) -> None:
        super().__init__()
        assert folder.local
        self._folder, self._root, self._segment_bytes = folder, folder.local, segment_bytes
        self._lock, self._presence = FolderLock(self._root), Presence(folder, self._name)
        self._cap = Cap(folder, self._lock, self._name, max_total_bytes) if max_total_bytes else None
        self._make_room = self._cap.make_room if self._cap else None
        if max_total_bytes:
            segment_bytes = min(segment_bytes, max_total_bytes // SEGMENTS_UNDER_CAP)
        self.batch_rows = min(self.batch_rows, max(1, segment_bytes // _TYPICAL_ROW_BYTES))
        self._segments = {
            table: SegmentWriter(self._root / table, self._name, schema, self._make_room)
            for table, schema in SEGMENTED.items()
        }
        self._descriptions: set[str] = set()
        self._last_used_s: dict[str, float] = {}
        """Under a cap, when each source's rows were last written."""
        self._upkeep_due_s = 0.0
        self._was_deleted = self._has_expired = False

    def write(self, batch: EventBatch) -> None:
        self._forget_expired_sources()
        tables = self._rows_of(batch)
        with self._turn():
            self._notice_deletion()
            if not self._presence.is_shown:
                self._presence.show()
            if tables:
                self._restore_descriptions()
            self._describe_with_losses()
            self._seal()
            for table, rows in tables.items():
                self._segments[table].write(rows)
        if self._cap:
            self._note_use(batch, tables)

    def tend(self, dropped_runs: int) -> None:
        super().tend(dropped_runs)
        if time.monotonic() >= self._upkeep_due_s:
            self._upkeep()
        with self._turn():
            self._notice_deletion()
            self._seal()
            self._describe_with_losses()
        if self._was_deleted:
            self._was_deleted = False
            raise FileNotFoundError("the log was deleted, with the runs written so far; starting it again")
        if self._cap and self._cap.is_exceeded:
            raise UsageError(
                "max_total_bytes cannot hold even the newest runs and their descriptions; raise it"
            )

    def finish(self) -> None:
        self._latencies_due_s = 0.0
        try:
            with self._turn():
                self._notice_deletion()
                self._seal(only_if_due=False)
                if any(segments.has_abandoned for segments in self._segments.values()):
                    seal_open_segments(self._folder, {self._name}, self._make_room, _log.warning)
                self._describe_with_losses()
                self._presence.withdraw()
        finally:
            self._presence.release()
        self._seal_after_the_dead()

    def _turn(self) -> AbstractContextManager[None]:
        """Under a cap, writers take turns. Without one they never wait for each other."""
        return self._lock.held() if self._cap else nullcontext()

    def _upkeep(self) -> None:
        self._upkeep_due_s = time.monotonic() + HEARTBEAT_PERIOD_S
        self._seal_after_the_dead()
        if self._presence.is_shown and not self._presence.is_missing():
            self._presence.show()
            if self._cap:
                self._cap.distrust_size()

    def _seal_after_the_dead(self) -> None:
        try:
            seal_after_the_dead(self._folder, self._lock, self._make_room)
        except (OSError, OptapError) as error:  # which costs this writer no run
            _log.debug("cannot seal what others left in %s: %s", self._root, error)

    def _notice_deletion(self) -> None:
        is_cut = [segments.forget_if_deleted() for segments in self._segments.values()]
        # Between two segments none is open, and only the descriptions show the loss.
        is_undescribed = not all((self._root / name).exists() for name in self._descriptions)
        is_unmarked = self._presence.is_missing()
        if is_unmarked:
            self._presence.show()
        self._presence.keep_locked()
        if not (any(is_cut) or is_undescribed or is_unmarked):
            return
        if is_undescribed:
            self._descriptions.clear()
            self._has_expired = True
        if (taken_for_dead := self._root / marker_of(self._name, DEAD_SUFFIX)).exists():
            taken_for_dead.unlink()  # by another machine, while this one was suspended
        elif is_unmarked or not (self._root / "expired").exists():
            self._was_deleted = True
            self._restore_descriptions()

    def _restore_descriptions(self) -> None:
        """Those that expired are written again only once there are new rows to describe."""
        if self._has_expired:
            self._has_expired = False
            self._catalog.changed.update(name for name, rows in self._catalog.tables.items() if rows)

    def _seal(self, *, only_if_due: bool = True) -> None:
        limit_bytes = min(self._segment_bytes, self._cap.segment_bytes if self._cap else self._segment_bytes)
        due = [
            segments
            for segments in self._segments.values()
            if segments.is_due(limit_bytes) or not only_if_due
        ]
        # Under a cap all are sealed together, so that counters expire with their events.
        for segments in self._segments.values() if due and self._cap else due:
            segments.seal()

    def _describe_with_losses(self) -> None:
        if self._latencies and time.monotonic() >= self._latencies_due_s:
            self._restore_descriptions()
        self._describe(self._cap.expired_segments if self._cap else 0)

    def _put(self, name: str, content: bytearray) -> None:
        if self._make_room:
            self._make_room(len(content), None)
        self._folder.put(name, content)
        self._descriptions.add(name)

    def _note_use(self, batch: EventBatch, tables: dict[str, pa.RecordBatch]) -> None:
        sources = [source for rows in tables.values() for source in rows["source"].unique().to_pylist()]
        for source in *sources, *(record.source.id for record in batch.latencies):
            self._last_used_s.pop(source, None)  # so that they stay in order of time
            self._last_used_s[source] = time.monotonic()

    def _forget_expired_sources(self) -> None:
        """One sink may outlive thousands of sessions, whose descriptions would otherwise fill the folder."""
        if len(self._last_used_s) < 2 or not (self._root / "expired").exists():
            return
        kept_since_s = min(segments.kept_since_s() for segments in self._segments.values())
        *older, _ = self._last_used_s.items()
        if expired := {source for source, used_s in older if used_s < kept_since_s}:
            self._catalog.forget(expired)
            self._latencies = [record for record in self._latencies if record.source.id not in expired]
            self._kinds = KindTable(self._catalog)
            self._last_used_s = {s: used_s for s, used_s in self._last_used_s.items() if s not in expired}
