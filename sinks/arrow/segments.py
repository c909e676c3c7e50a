"""One writer's series of segment files."""

from __future__ import annotations

import itertools
import os
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from sinks.arrow.ipc import DamageError, IpcEncoder
from sinks.arrow.presence import MakeRoom, rewrite_sealed
from sinks.arrow.reader import LogFile, LogFolder
from sinks.arrow.schema import ROW_TABLES, SEALED_SUFFIX, SEGMENT_AGE_S, SEGMENTED, UNSEALED_SUFFIX
from sinks.files import open_for_writing, write_all

_SMALL_BATCH_BYTES = 16_384  # each batch takes some 2 kB beside its rows
_FEW_BATCHES = 4


class _OpenSegment:
    def __init__(self, sealed_path: Path, schema: pa.Schema) -> None:
        self.sealed_path = sealed_path
        self.path = sealed_path.with_name(f"_{sealed_path.stem}{UNSEALED_SUFFIX}")
        self.file = open_for_writing(self.path, os.O_WRONLY | os.O_EXCL | os.O_APPEND)
        self.encoder = IpcEncoder(schema)
        self.size_bytes = self.batches = 0
        self.opened_s = time.monotonic()
        self.written_ns = time.time_ns()


class SegmentWriter:
    """Appends batches to a hidden file, which it seals and renames when that is large or old."""

    def __init__(self, log: LogFolder, table: str, writer: str, make_room: MakeRoom | None) -> None:
        self._paths = (Path(f"{log.root}/{table}/{writer}-{n:06d}{SEALED_SUFFIX}") for n in itertools.count())
        self._log, self._table, self._make_room = log, table, make_room
        self._open: _OpenSegment | None = None
        self._history: deque[tuple[float, Path, Path]] = deque()
        """Under a cap, when each segment was opened, and its two names."""
        self.has_abandoned = False

    def write(self, batch: pa.RecordBatch) -> None:
        if (segment := self._open) is None:
            segment = self._open = _OpenSegment(next(self._paths), SEGMENTED[self._table])
            if self._make_room:
                self._history.append((segment.opened_s, segment.path, segment.sealed_path))
        self._append(segment, batch)
        segment.written_ns, segment.batches = time.time_ns(), segment.batches + 1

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
        if (segment := self._open) is None:
            return
        self._append(segment, None)
        self._open = None
        segment.file.close()
        # A cap goes by this time, and old events must not pass for new because they were sealed late.
        os.utime(segment.path, ns=(segment.written_ns, segment.written_ns))
        segment.path.rename(segment.sealed_path)
        is_sparse = segment.batches > max(_FEW_BATCHES, segment.size_bytes / _SMALL_BATCH_BYTES)
        if is_sparse and self._table in ROW_TABLES:  # a quiet service's small batches take far less joined
            sealed = LogFile(self._log, self._table, segment.sealed_path.name, 0, segment.written_ns)
            with suppress(OSError, DamageError):  # it then stays as it is
                rewrite_sealed(sealed, self._make_room)

    def _append(self, segment: _OpenSegment, batch: pa.RecordBatch | None) -> None:
        """Append a batch or, for None, the footer."""
        try:
            piece = segment.encoder.footer() if batch is None else segment.encoder.encode(batch)
            if self._make_room:
                self._make_room(len(piece), segment.path.name)
            write_all(segment.file, piece)
        except BaseException:
            self._abandon(segment)
            raise
        segment.size_bytes += len(piece)

    def _abandon(self, segment: _OpenSegment) -> None:
        """Close a segment without sealing it. Its whole batches stay readable; later ones would not be."""
        self._open, self.has_abandoned = None, True
        segment.file.close()
        if not segment.size_bytes:
            segment.path.unlink(missing_ok=True)
