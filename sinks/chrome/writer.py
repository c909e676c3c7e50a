"""ChromeTraceSink: a tracer's runs, straight into a trace file."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

from sinks.arrow.batch import EventBatch, KindTable
from sinks.arrow.catalog import Catalog
from sinks.chrome.encoder import FOOTER, HEADER, ChromeEncoder
from sinks.delivery.queue import DEFAULT_CAPACITY, OnFull, Output, QueuedEventSink
from sinks.files import StrPath, local_path, open_for_writing, refuse_existing, write_all
from sinks.process.descriptors import OwnFile

# Time 0 lies this far before the sink opens, because events that were recorded earlier may still arrive.
_LEAD_NS = 3600 * 10**9
_NAMING = '{"ph":"M"'


class ChromeTraceSink(QueuedEventSink):
    """Writes the file `path` for Perfetto; it is strict JSON after each flush.

    `capacity` and `on_full` are as for ArrowSink. A forked child writes a file of its own, with its process
    id before the suffix. Encoding JSON costs several times what the log does: for long recordings, write a
    log and export it.
    """

    _keeps_unsampled = False

    def __init__(
        self,
        path: StrPath,
        *,
        overwrite: bool = False,
        capacity: int = DEFAULT_CAPACITY,
        on_full: OnFull = "drop",
    ) -> None:
        refuse_existing(path, overwrite)
        self.path = local_path(path)
        super().__init__(str(self.path), capacity, on_full)

    def _open(self, *, is_child: bool) -> _TraceOutput:
        if is_child:
            return _TraceOutput(self.path.with_suffix(f".{os.getpid()}{self.path.suffix}"))
        output = _TraceOutput(self.path)
        output.append("")
        return output


class _TraceOutput(Output[EventBatch]):
    batch_rows = 2048

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: OwnFile | None = None
        self._size_bytes = 0  # up to the footer
        self._unwritten_names = ""
        self._catalog = Catalog()
        self._kinds = KindTable(self._catalog)
        self._encoder = ChromeEncoder(self._catalog, time.time_ns() - _LEAD_NS)

    def new_batch(self) -> EventBatch:
        return EventBatch()

    def write(self, batch: EventBatch) -> None:
        self._refuse_deleted()
        counters, events = batch.counters_to_arrow(self._catalog), batch.to_arrow(self._kinds)
        readings = "" if counters is None else self._encoder.encode_counters(counters)
        spans = () if events is None else self._encoder.encode(events)
        text = "".join([self._unwritten_names, *spans, readings])
        try:
            self.append(text)
        except OSError:  # the encoder names each track only once, and later runs need those names
            names = [line for line in text.split(",\n") if line.startswith(_NAMING)]
            self._unwritten_names = "".join(f",\n{line}" for line in names)
            raise
        self._unwritten_names = ""

    def append(self, text: str) -> None:
        if self._file is None:
            self._file = open_for_writing(self._path, os.O_WRONLY | os.O_TRUNC)
        piece = (text if self._size_bytes else HEADER + text).encode()
        try:
            self._write_at_end(self._file, piece)
        except OSError:
            with suppress(OSError):  # take back the torn piece
                os.ftruncate(self._file.fileno(), self._size_bytes)
                self._write_at_end(self._file, b"" if self._size_bytes else HEADER.encode())
            raise
        self._size_bytes += len(piece)

    def tend(self, dropped_runs: int) -> None:
        self._refuse_deleted()

    def finish(self) -> None:
        if self._file is not None:
            self._file.close()

    def _refuse_deleted(self) -> None:
        if self._file is not None and not os.fstat(self._file.fileno()).st_nlink:
            raise FileNotFoundError("the trace was deleted")

    def _write_at_end(self, file: OwnFile, piece: bytes) -> None:
        os.lseek(file.fileno(), self._size_bytes, os.SEEK_SET)
        write_all(file, piece + FOOTER.encode())
