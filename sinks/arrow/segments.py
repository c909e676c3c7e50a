"""One writer's series of segment files, and the cap on a log's size."""

from __future__ import annotations

import itertools
import os
import time
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from sinks.arrow.ipc import IpcEncoder
from sinks.arrow.schema import SEALED_SUFFIX, UNSEALED_SUFFIX
from sinks.files import open_for_writing, write_all

SEGMENT_AGE_S = 600.0


class _OpenSegment:
    def __init__(self, sealed_path: Path, schema: pa.Schema) -> None:
        self.sealed_path = sealed_path
        self.path = sealed_path.with_name(f"_{sealed_path.stem}{UNSEALED_SUFFIX}")
        self.descriptor = open_for_writing(self.path, os.O_WRONLY | os.O_EXCL)
        self.encoder = IpcEncoder(schema)
        self.size_bytes = 0
        self.seal_at_s = time.monotonic() + SEGMENT_AGE_S


class SegmentWriter:
    """Appends batches to a hidden file, which it seals and renames when that is large or old."""

    def __init__(self, folder: Path, writer: str, schema: pa.Schema, segment_bytes: int) -> None:
        self._paths = (folder / f"{writer}-{number:06d}{SEALED_SUFFIX}" for number in itertools.count())
        self._schema = schema
        self._segment_bytes = segment_bytes
        self._open: _OpenSegment | None = None

    def write(self, batch: pa.RecordBatch) -> None:
        segment = self._open = self._open or _OpenSegment(next(self._paths), self._schema)
        try:
            piece = segment.encoder.encode(batch)
            write_all(segment.descriptor, piece)
        except BaseException:
            self._abandon(segment)
            raise
        segment.size_bytes += len(piece)

    def is_due(self) -> bool:
        segment = self._open
        return segment is not None and (
            segment.size_bytes >= self._segment_bytes or time.monotonic() >= segment.seal_at_s
        )

    def forget_if_deleted(self) -> bool:
        """Return whether the open segment was deleted. If so, the next batch starts a new one."""
        if self._open is None or self._open.path.exists():
            return False
        self._abandon(self._open)
        return True

    def seal(self) -> None:
        if segment := self._open:
            self._open = None
            try:
                write_all(segment.descriptor, segment.encoder.footer())
            finally:
                os.close(segment.descriptor)
            segment.path.rename(segment.sealed_path)

    def _abandon(self, segment: _OpenSegment) -> None:
        """Close a segment without sealing it. Its whole batches stay readable; later ones would not be."""
        self._open = None
        os.close(segment.descriptor)
        if not segment.size_bytes:
            segment.path.unlink(missing_ok=True)


def expire_oldest(log: Path, max_total_bytes: int) -> int:
    """Delete the oldest segments, whoever wrote them, until the log fits. Return how many."""
    files = []
    for path in log.glob("*/*"):
        with suppress(FileNotFoundError):  # another writer got there first
            status = path.stat()
            files.append((status.st_mtime, path, status.st_size))
    excess_bytes = sum(size_bytes for *_, size_bytes in files) - max_total_bytes
    expired = 0
    for modified_s, path, size_bytes in sorted(files):
        is_orphan = path.suffix == UNSEALED_SUFFIX and time.time() - modified_s > 2 * SEGMENT_AGE_S
        is_finished = path.suffix == SEALED_SUFFIX or is_orphan
        if excess_bytes > 0 and is_finished and path.parent.name in ("events", "counters"):
            path.unlink(missing_ok=True)
            excess_bytes -= size_bytes
            expired += 1
    return expired
