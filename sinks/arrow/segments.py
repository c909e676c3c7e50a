"""One writer's series of segment files, and the cap that keeps all writers' within `max_total_bytes`."""

from __future__ import annotations

import itertools
import os
import time
import uuid
from collections import Counter, defaultdict, deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from sinks.arrow.ipc import IpcEncoder, whole_file
from sinks.arrow.presence import DEAD_SUFFIX, LIVE_SUFFIX, FolderLock, MakeRoom, writer_of
from sinks.arrow.reader import LogFolder, Segment, ignore_damage, list_segments, read_rows, read_segments
from sinks.arrow.schema import (
    DESCRIPTIONS,
    EVENTS,
    EXPIRED,
    SEALED_SUFFIX,
    SEGMENT_AGE_S,
    SEGMENTED,
    UNSEALED_SUFFIX,
    from_rows,
)
from sinks.files import open_for_writing, write_all

SEGMENTS_UNDER_CAP = 8
_SPARE_BYTES = 3072  # for the record of what expired, and for a marker


class _OpenSegment:
    def __init__(self, sealed_path: Path, schema: pa.Schema) -> None:
        self.sealed_path = sealed_path
        self.path = sealed_path.with_name(f"_{sealed_path.stem}{UNSEALED_SUFFIX}")
        self.file = open_for_writing(self.path, os.O_WRONLY | os.O_EXCL | os.O_APPEND)
        self.encoder = IpcEncoder(schema)
        self.size_bytes = 0
        self.opened_s = time.monotonic()
        self.written_ns = time.time_ns()


class SegmentWriter:
    """Appends batches to a hidden file, which it seals and renames when that is large or old."""

    def __init__(self, folder: Path, writer: str, schema: pa.Schema, make_room: MakeRoom | None) -> None:
        self._paths = (folder / f"{writer}-{number:06d}{SEALED_SUFFIX}" for number in itertools.count())
        self._schema = schema
        self._make_room = make_room
        self._open: _OpenSegment | None = None
        self._history: deque[tuple[float, Path, Path]] = deque()
        """Under a cap, when each segment was opened, and its two names."""
        self.has_abandoned = False

    def write(self, batch: pa.RecordBatch) -> None:
        if (segment := self._open) is None:
            segment = self._open = _OpenSegment(next(self._paths), self._schema)
            if self._make_room:
                self._history.append((segment.opened_s, segment.path, segment.sealed_path))
        try:
            self._append(segment, segment.encoder.encode(batch))
        except BaseException:
            self._abandon(segment)
            raise
        segment.written_ns = time.time_ns()

    def is_due(self, segment_bytes: int) -> bool:
        segment = self._open
        return segment is not None and (
            segment.size_bytes >= segment_bytes or time.monotonic() >= segment.opened_s + SEGMENT_AGE_S
        )

    def forget_if_deleted(self) -> bool:
        """Return whether the open segment was deleted. If so, the next batch starts a new one."""
        if self._open is None or self._open.path.exists():
            return False
        self._abandon(self._open)
        return True

    def kept_since_s(self) -> float:
        """Under a cap, return when the oldest segment that is still there was opened."""
        while self._history and not any(path.exists() for path in self._history[0][1:]):
            self._history.popleft()
        return self._history[0][0] if self._history else float("inf")

    def seal(self) -> None:
        if segment := self._open:
            try:
                self._append(segment, segment.encoder.footer())
            except BaseException:
                self._abandon(segment)
                raise
            self._open = None
            segment.file.close()
            # A cap goes by this time, and old events must not pass for new because they were sealed late.
            os.utime(segment.path, ns=(segment.written_ns, segment.written_ns))
            segment.path.rename(segment.sealed_path)

    def _append(self, segment: _OpenSegment, piece: bytearray) -> None:
        if self._make_room:
            self._make_room(len(piece), segment.path.as_posix())
        write_all(segment.file, piece)
        segment.size_bytes += len(piece)

    def _abandon(self, segment: _OpenSegment) -> None:
        """Close a segment without sealing it. Its whole batches stay readable; later ones would not be."""
        self._open, self.has_abandoned = None, True
        segment.file.close()
        if not segment.size_bytes:
            segment.path.unlink(missing_ok=True)


class _File(NamedTuple):
    modified_ns: int
    stem: str
    table: str
    name: str
    size_bytes: int

    @property
    def writer(self) -> str:
        return writer_of(self.table, self.name)


class Cap:
    """A writer holds the folder's lock, makes room, and only then writes.

    The lock keeps an upper bound on the folder's size, so that most writes need not list the folder.
    """

    def __init__(self, folder: LogFolder, lock: FolderLock, writer: str, max_total_bytes: int) -> None:
        assert folder.local
        self._folder, self._root, self._lock, self._writer = folder, folder.local, lock, writer
        self._room_bytes = max_total_bytes - _SPARE_BYTES
        self._live_writers = 1
        self._must_measure = True
        self.expired_segments = 0
        self.is_exceeded = False
        """Whether the newest events and their descriptions alone did not fit."""

    @property
    def segment_bytes(self) -> int:
        """Small enough that all the open segments together are a small part of the folder."""
        return self._room_bytes // (SEGMENTS_UNDER_CAP * self._live_writers)

    def distrust_size(self) -> None:
        """Measure the folder before the next write, since writers with no cap do not report theirs."""
        self._must_measure = True

    def make_room(self, size_bytes: int, segment: str | None = None) -> None:
        """Delete the oldest files until that much more fits. `segment` is the file that it is for."""
        used_bytes = None if self._must_measure else self._lock.read_number()
        if used_bytes is None or used_bytes + size_bytes > self._room_bytes:
            files = self._list()
            self._must_measure = False
            self._live_writers = max(1, sum(file.name.endswith(LIVE_SUFFIX) for file in files))
            used_bytes = sum(file.size_bytes for file in files)
            if (excess_bytes := used_bytes + size_bytes - self._room_bytes) > 0:
                # Some more, so that the next writes need not list the folder again.
                used_bytes -= self._expire(files, excess_bytes + self._room_bytes // 16, segment)
                self.is_exceeded |= (
                    self._is_own_events(segment) and used_bytes + size_bytes > self._room_bytes
                )
        self._lock.write_number(used_bytes + size_bytes)

    def _is_own_events(self, segment: str | None) -> bool:
        return f"/events/_{self._writer}-" in (segment or "")

    def _list(self) -> list[_File]:
        """Return every file in the folder, oldest first."""
        files = []
        for parent, _, names in os.walk(self._root):
            table = os.path.relpath(parent, self._root)
            for name in names:
                with suppress(FileNotFoundError):
                    status = os.lstat(f"{parent}/{name}")
                    files.append(_File(status.st_mtime_ns, name.lstrip("_"), table, name, status.st_size))
        return sorted(files)

    def _expire(self, files: list[_File], wanted_bytes: int, segment: str | None) -> int:
        """Return how much was freed. A writer's descriptions go with its last segment."""
        segments = [
            f for f in files if f.table in SEGMENTED and f.name.endswith((SEALED_SUFFIX, UNSEALED_SUFFIX))
        ]
        descriptions: dict[str, list[_File]] = defaultdict(list)
        for file in files:
            if (file.table in DESCRIPTIONS and file.name.endswith(SEALED_SUFFIX)) or file.name.endswith(
                DEAD_SUFFIX
            ):
                descriptions[file.writer].append(file)
        descriptions.pop(self._writer, None)
        kept = Counter(file.writer for file in segments)
        spared = {
            f for f in segments if f.name.startswith(f"_{self._writer}") or f.name == Path(segment or "").name
        }
        if not self._is_own_events(segment):  # or else newer events are about to be written
            spared.update([file for file in segments if file.table == "events"][-1:])
        without_segments = [own[-1] for writer, own in descriptions.items() if not kept[writer]]
        doomed: list[_File] = []
        freed_bytes = 0
        for file in sorted({*segments, *without_segments} - spared):
            if freed_bytes >= wanted_bytes:
                break
            kept[file.writer] -= 1
            going = [file] * (file.table in SEGMENTED)
            going += descriptions.pop(file.writer, []) if kept[file.writer] <= 0 else []
            doomed += going
            freed_bytes += sum(each.size_bytes for each in going)
        if doomed:
            self._delete(doomed, [file.name for file in files if file.name.endswith(LIVE_SUFFIX)])
        return freed_bytes

    def _delete(self, files: list[_File], live_markers: list[str]) -> None:
        """Delete the files, and add them to the record of what expired."""
        segments = [file for file in files if file.table in SEGMENTED]
        # A live writer writes its own count of dropped runs again.
        drops = [f for f in files if f.table == "drops" and f.writer + LIVE_SUFFIX not in live_markers]
        events = [self._as_segment(file) for file in segments if file.table == "events"]
        records = list_segments(self._root, "expired")[:1]
        record = next(iter(read_rows(records, EXPIRED, ignore_damage)), dict.fromkeys(EXPIRED.names, 0))
        record["segments"] += len(segments)
        record["runs"] += _count_runs(events)
        losses = read_rows(map(self._as_segment, drops), DESCRIPTIONS["drops"], ignore_damage)
        record["dropped_runs"] += sum(row["dropped_runs"] for row in losses)
        record["until_ns"] = max(record["until_ns"], *(file.modified_ns for file in files))
        self.expired_segments += len(segments)
        for file in files:
            self._folder.delete(f"{file.table}/{file.name}")
        stem = records[0].stem if records else uuid.uuid4().hex[:12]
        self._folder.put(f"expired/{stem}{SEALED_SUFFIX}", whole_file(from_rows([record], EXPIRED)))

    def _as_segment(self, file: _File) -> Segment:
        folder, stem = f"{self._folder.root}/{file.table}", file.stem.rpartition(".")[0]
        return Segment(
            self._folder.filesystem, folder, stem, file.name.endswith(SEALED_SUFFIX), file.size_bytes
        )


def _count_runs(segments: list[Segment]) -> int:
    """A run's events lie side by side, so each run ends where the source or the run's number changes."""
    runs = 0
    for stored in read_segments(segments, EVENTS, ["source", "run"], ignore_damage):
        if (batch := stored.drop_null()).num_rows:
            changes = pc.or_(*(pc.not_equal(column[1:], column[:-1]) for column in batch.columns))
            runs += 1 + changes.true_count
    return runs
