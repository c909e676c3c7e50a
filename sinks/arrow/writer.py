"""ArrowSink, and how its writer thread writes a tracer's runs to a local folder or an object store."""

from __future__ import annotations

import atexit
import functools
import logging
import os
import re
import time
import uuid
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from instrument import Load, OptapError, Request, RunRecord, UsageError
from sinks.arrow.batch import EventEncoder
from sinks.arrow.calls import calls_to_arrow, loads_to_arrow, requests_to_arrow
from sinks.arrow.cap import SEGMENTS_UNDER_CAP, Cap
from sinks.arrow.catalog import Catalog
from sinks.arrow.ipc import whole_file
from sinks.arrow.presence import (
    DEAD_SUFFIX,
    FolderLock,
    Presence,
    marker_of,
    seal_after_the_dead,
    seal_open_segments,
)
from sinks.arrow.reader import LogFolder
from sinks.arrow.schema import SEALED_SUFFIX, SEGMENT_AGE_S, SEGMENTED
from sinks.arrow.segments import SegmentWriter
from sinks.delivery.queue import (
    CLOSE_TIMEOUT_S,
    DEFAULT_CAPACITY,
    Losses,
    OnFull,
    Output,
    QueuedEventSink,
    SinkStatistics,
)
from sinks.delivery.resources import Latch
from sinks.delivery.stacks import SAMPLER
from sinks.delivery.usage import UsageMeter
from sinks.files import StrPath, without_keys

HEARTBEAT_PERIOD_S = 60.0
_OBJECT_ROWS = 16_384
_OBJECT_REST_S = 1.05  # Google Cloud Storage and Cloudflare R2 allow one change to an object a second
_TYPICAL_ROW_BYTES = 16

_log = logging.getLogger("optap")

Tables = dict[str, pa.RecordBatch]


class LogOutput(Output):
    """Turns batches into rows, and keeps their descriptions up to date."""

    def __init__(self, group: str | None) -> None:
        started = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        self._name = "-".join(filter(None, [started, group, uuid.uuid4().hex[:12]]))
        self._catalog = Catalog()
        self._events = EventEncoder(self._catalog)
        self._losses = Losses()
        self._meter = UsageMeter()
        self._cap: Cap | None = None

    def write(self, records: list[RunRecord]) -> None:
        """Events come last: they alone make a run, and a reading is true even if its run is then lost."""
        self._write(self._events.encode(records))

    def write_calls(self, calls: list[RunRecord]) -> None:
        self._write({"calls": calls_to_arrow(calls, self._catalog, self._meter)})

    def write_requests(self, requests: list[Request]) -> None:
        self._write({"requests": requests_to_arrow(requests, self._catalog)})

    def write_loads(self, loads: list[Load]) -> None:
        self._write({"loads": loads_to_arrow(loads, self._catalog)})

    def tend(self, losses: Losses) -> None:
        self._losses = losses

    @abstractmethod
    def _write(self, tables: Tables) -> None:
        """Append rows to their tables, in order."""

    def _describe(self) -> None:
        """Call this before writing rows, so that a kill leaves no event undescribed."""
        catalog, expired_segments = self._catalog, self._cap.expired_segments if self._cap else 0
        if any(self._losses) or expired_segments:
            catalog.note_losses(self._name, self._losses, expired_segments)
        while catalog.changed:
            table = min(catalog.changed)
            self._put(f"{table}/{self._name}{SEALED_SUFFIX}", whole_file([catalog.as_arrow(table)]))
            catalog.changed.remove(table)

    @abstractmethod
    def _put(self, name: str, content: bytes) -> None:
        """Write or replace one of this writer's descriptions."""


@dataclass(frozen=True)
class _PacedFolder(LogFolder):
    """Waits, where it must, so that no object changes again within a second of its last change."""

    _rested_at_s: dict[str, float] = field(default_factory=dict)

    def is_rested(self, name: str) -> bool:
        return self._rested_at_s.get(name, 0) <= time.monotonic()

    def put(self, name: str, content: bytes, modified_ns: int | None = None) -> None:
        with self._changing(name):
            super().put(name, content, modified_ns)

    def delete(self, name: str) -> None:
        with self._changing(name):
            super().delete(name)

    @contextmanager
    def _changing(self, name: str) -> Iterator[None]:
        if not self.is_rested(name):
            Latch().wait(max(0, self._rested_at_s[name] - time.monotonic()))
        for rested in list(filter(self.is_rested, self._rested_at_s)):
            del self._rested_at_s[rested]
        try:
            yield
        finally:  # the store may have counted an attempt that failed
            self._rested_at_s[name] = time.monotonic() + _OBJECT_REST_S


class RemoteOutput(LogOutput):
    """An object cannot be appended to, so each write replaces the newest segment with a longer one."""

    destination = "the store"
    period_s = _OBJECT_REST_S

    def __init__(self, uri: str, segment_bytes: int, group: str | None) -> None:
        super().__init__(group)
        self._uri = uri
        self._newest = {table: _GrowingObject(f"{table}/{self._name}", segment_bytes) for table in SEGMENTED}
        self._heartbeat_due_s = 0.0

    @functools.cached_property
    def _folder(self) -> _PacedFolder:
        """Opened by the writer thread of each process, because connections cannot be shared with a fork."""
        folder = LogFolder.at(self._uri)
        return _PacedFolder(folder.filesystem, folder.root)

    @functools.cached_property
    def _presence(self) -> Presence:
        return Presence(self._folder, self._name)

    def _write(self, tables: Tables) -> None:
        self._beat()
        self._describe()
        for table, rows in tables.items():
            self._newest[table].add(rows, self._folder)

    def tend(self, losses: Losses) -> None:
        super().tend(losses)
        if self._heartbeat_due_s:
            self._beat()
        self._describe()

    def finish(self) -> None:
        self._describe()
        self._presence.withdraw()

    def _beat(self) -> None:
        if time.monotonic() >= self._heartbeat_due_s:
            self._presence.show()
            self._heartbeat_due_s = time.monotonic() + HEARTBEAT_PERIOD_S

    def _put(self, name: str, content: bytes) -> None:
        self._folder.put(name, content)


class _GrowingObject:
    """It stays small, because all of it is uploaded each time."""

    def __init__(self, prefix: str, segment_bytes: int) -> None:
        self._prefix, self._segment_bytes = prefix, segment_bytes
        self._number = 0
        self._rows: pa.RecordBatch | None = None
        self._full_at_s = 0.0

    @property
    def _name(self) -> str:
        return f"{self._prefix}-{self._number:06d}{SEALED_SUFFIX}"

    def add(self, rows: pa.RecordBatch, folder: _PacedFolder) -> None:
        if not folder.is_rested(self._name):  # a busy writer cannot wait, and need not for a new object
            self._rows, self._number = None, self._number + 1
        if self._rows is None:
            self._full_at_s = time.monotonic() + SEGMENT_AGE_S
        else:
            (rows,) = pa.Table.from_batches([self._rows, rows]).combine_chunks().to_batches()
        content = whole_file([rows])
        folder.put(self._name, content)
        is_large = rows.num_rows >= _OBJECT_ROWS or len(content) >= self._segment_bytes
        is_full = is_large or time.monotonic() >= self._full_at_s
        self._rows, self._number = None if is_full else rows, self._number + is_full


class LocalOutput(LogOutput):
    def __init__(
        self, folder: LogFolder, segment_bytes: int, max_total_bytes: int | None, group: str | None
    ) -> None:
        super().__init__(group)
        assert folder.local
        self._folder, self._root, self._segment_bytes = folder, folder.local, segment_bytes
        self._lock, self._presence = FolderLock(self._root), Presence(folder, self._name)
        self._cap = Cap(folder, self._lock, self._name, max_total_bytes, group) if max_total_bytes else None
        self._make_room = self._cap.make_room if self._cap else None
        if max_total_bytes:
            segment_bytes = min(segment_bytes, max_total_bytes // SEGMENTS_UNDER_CAP)
        self.batch_rows = min(self.batch_rows, max(1, segment_bytes // _TYPICAL_ROW_BYTES))
        self._segments = {
            table: SegmentWriter(folder, table, self._name, self._make_room) for table in SEGMENTED
        }
        self._descriptions: set[str] = set()
        self._last_used_s: dict[str, float] = {}
        """Under a cap, when each source's rows were last written."""
        self._upkeep_due_s = 0.0
        self._was_deleted = self._has_expired = False

    def _write(self, tables: Tables) -> None:
        with self._turn():
            self._notice_deletion()
            if not self._presence.is_shown:
                self._presence.show()
            if tables:
                self._restore_descriptions()
            self._describe()
            self._seal()
            for table, rows in tables.items():
                self._segments[table].write(rows)
        if self._cap:
            self._note_use(tables)

    def tend(self, losses: Losses) -> None:
        super().tend(losses)
        if time.monotonic() >= self._upkeep_due_s:
            self._upkeep()
        self._forget_expired_sources()
        with self._turn():
            self._notice_deletion()
            self._seal()
            self._describe()
        if self._was_deleted:
            self._was_deleted = False
            raise FileNotFoundError("the log was deleted, with the runs written so far; starting it again")
        if self._cap and self._cap.is_exceeded:
            raise UsageError(
                "the log's size limit cannot hold even the newest runs and their descriptions;"
                " raise max_total_bytes or --max-size"
            )

    def finish(self) -> None:
        try:
            with self._turn():
                self._notice_deletion()
                self._seal(only_if_due=False)
                if any(segments.has_abandoned for segments in self._segments.values()):
                    seal_open_segments(self._folder, {self._name}, self._make_room, _log.warning)
                self._describe()
                self._presence.withdraw()
        finally:
            self._presence.release()
        self._seal_after_the_dead()

    def _turn(self) -> AbstractContextManager[None]:
        return self._cap.turn() if self._cap else nullcontext()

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
        tables = list(self._segments.values())
        due = [segments for segments in tables if segments.is_due(self._segment_bytes) or not only_if_due]
        if not self._cap:
            for segments in due:
                segments.seal()
        elif due or sum(segments.open_bytes for segments in tables) >= self._cap.segment_bytes:
            with self._lock.held():  # so that a writer that is measuring the folder misses no renamed file
                for segments in tables:  # all together, so that counters expire with their events
                    segments.seal()

    def _put(self, name: str, content: bytes) -> None:
        if self._make_room:
            self._make_room(len(content), name)
        self._folder.put(name, content)
        self._descriptions.add(name)

    def _note_use(self, tables: Tables) -> None:
        sources = [source for rows in tables.values() for source in rows["source"].unique().to_pylist()]
        for source in sources:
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
            self._events = EventEncoder(self._catalog)
            self._last_used_s = {s: used_s for s, used_s in self._last_used_s.items() if s not in expired}


class ArrowSink(QueuedEventSink):
    """Adds to the log at `path`, a folder or a URI such as `s3://bucket/log`. Others may write there too.

    The queue holds `capacity` events. When it is full, `on_full` either drops the whole run, which is counted
    in the log, or blocks the request. A segment is sealed at `segment_bytes` or after ten minutes, and so are
    those that dead writers left open. With `max_total_bytes`, a local folder's oldest files are deleted to
    make room. With a `group`, that limit counts and deletes only the files of the sinks of that group.
    """

    request_watcher = SAMPLER

    def __init__(
        self,
        path: StrPath,
        *,
        capacity: int = DEFAULT_CAPACITY,
        on_full: OnFull = "drop",
        segment_bytes: int = 16 * 2**20,
        max_total_bytes: int | None = None,
        group: str | None = None,
    ) -> None:
        if segment_bytes < 1 or (max_total_bytes is not None and max_total_bytes < 1):
            raise UsageError("segment_bytes and max_total_bytes must be at least 1")
        if group is not None and not re.fullmatch("[a-z0-9]{1,32}", group):
            raise UsageError(f"a group's name has up to 32 lower-case letters and digits, unlike {group!r}")
        self._segment_bytes, self._max_total_bytes, self._group = segment_bytes, max_total_bytes, group
        self._location, self._folder = os.fspath(path), LogFolder.at(path)
        if self._folder.local:
            self.path: Path | str = self._folder.local
            super().__init__(str(self.path), capacity, on_full)
            return
        if max_total_bytes is not None:
            raise UsageError("max_total_bytes needs a local folder; give the bucket a lifecycle rule instead")
        self.path = self._location  # a Path would drop one of the URI's slashes
        super().__init__(without_keys(path), capacity, on_full)
        atexit.register(self.close)  # so that it runs before pyarrow's own hook, which shuts S3 down

    def close(self, timeout_s: float | None = CLOSE_TIMEOUT_S) -> SinkStatistics:
        """Write what is queued; what is left after `timeout_s` counts as dropped. Safe to repeat."""
        statistics = super().close(timeout_s)
        if not self._folder.local:
            atexit.unregister(self.close)
        return statistics

    def _open(self, *, is_child: bool) -> LogOutput:
        if not is_child:
            LogFolder.created(self._location)
        if self._folder.local:
            return LocalOutput(self._folder, self._segment_bytes, self._max_total_bytes, self._group)
        return RemoteOutput(self._location, self._segment_bytes, self._group)
