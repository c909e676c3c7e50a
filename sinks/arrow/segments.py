"""One writer's series of segment files."""

from __future__ import annotations

import itertools
import os
import time
from collections import deque
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from sinks.arrow.ipc import IpcEncoder
from sinks.arrow.presence import MakeRoom
from sinks.arrow.reader import LogFolder, Segment, ignore_damage, read_segments
from sinks.arrow.schema import (
    ROW_TABLES,
    SEALED_SUFFIX,
    SEGMENT_AGE_S,
    UNSEALED_SUFFIX,
)
from sinks.files import open_for_writing, write_all

_SMALL_BATCH_BYTES = 16_384  # each batch takes some 2 kB beside its rows
_FEW_BATCHES = 4


class _OpenSegment:
    def __init__(self, sealed_path: Path, schema: pa.Schema) -> None:
        self.sealed_path = sealed_path
        self.path = sealed_path.with_name(f"_{sealed_path.stem}{UNSEALED_SUFFIX}")
        self.file = open_for_writing(self.path, os.O_WRONLY | os.O_EXCL | os.O_APPEND)
        self.encoder = IpcEncoder(schema)
        self.size_bytes = self.batches = self.rows = 0
        self.opened_s = time.monotonic()
        self.written_ns = time.time_ns()


class SegmentWriter:
    """Appends batches to a hidden file, which it seals and renames when that is large or old."""

    def __init__(self, folder: Path, writer: str, schema: pa.Schema, make_room: MakeRoom | None) -> None:
        self._paths = (folder / f"{writer}-{number:06d}{SEALED_SUFFIX}" for number in itertools.count())
        self._folder, self._schema = folder, schema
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
        segment.batches, segment.rows = segment.batches + 1, segment.rows + batch.num_rows

    @property
    def open_bytes(self) -> int:
        return self._open.size_bytes if self._open else 0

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
        if (segment := self._open) and not self._seal_joined(segment):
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

    def _seal_joined(self, segment: _OpenSegment) -> bool:
        """Rewrite a quiet service's many small batches of rows as a few large ones. Return whether it did."""
        is_sparse = segment.batches > max(_FEW_BATCHES, segment.size_bytes / _SMALL_BATCH_BYTES)
        if not (is_sparse and self._folder.name in ROW_TABLES):
            return False
        log, encoder = (
            LogFolder(fs.LocalFileSystem(), self._folder.parent.as_posix()),
            IpcEncoder(self._schema),
        )
        stored = Segment(log.filesystem, self._folder.as_posix(), segment.sealed_path.stem, False, 0)
        batches = list(read_segments([stored], self._schema, warn=ignore_damage))
        if sum(map(len, batches)) != segment.rows:
            return False
        content = b"".join([*map(encoder.encode, batches), encoder.footer()])
        try:
            if self._make_room:
                self._make_room(len(content), segment.path.as_posix())
            log.put(f"{self._folder.name}/{segment.sealed_path.name}", content, segment.written_ns)
        except OSError:  # the disk may still have room for a footer
            return False
        self._open = None
        segment.file.close()
        segment.path.unlink(missing_ok=True)
        return True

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
