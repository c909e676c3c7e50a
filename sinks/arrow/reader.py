"""Reads logs back, whether their writers are still running, have closed, or were killed."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from instrument import UsageError
from sinks.arrow.catalog import Catalog
from sinks.arrow.ipc import DamageError, decode
from sinks.arrow.schema import COUNTERS, DESCRIPTIONS, EVENTS, SEALED_SUFFIX, UNSEALED_SUFFIX
from sinks.errors import DamagedLogWarning, FormatError
from sinks.files import StrPath

Logs = StrPath | Iterable[StrPath]
"""A log's folder or URI, or several."""


def read_events(logs: Logs) -> pa.Table:
    """Return all events as one table. A damaged segment is read up to the damage, with a warning."""
    return pa.Table.from_batches(read_event_batches(logs), EVENTS)


def read_event_batches(logs: Logs, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
    """Yield the events in batches of whole runs, holding one segment in memory at a time."""
    if unknown := set(columns or ()) - set(EVENTS.names):
        raise UsageError(f"there is no column {unknown.pop()!r}; choose from {', '.join(EVENTS.names)}")
    return (batch for segment in list_segments(logs, "events") for batch in segment.batches(EVENTS, columns))


def read_counters(logs: Logs) -> pa.Table:
    """Return all counter readings as one table. Damage is handled as in `read_events`."""
    return pa.Table.from_batches(read_counter_batches(logs), COUNTERS)


def read_counter_batches(logs: Logs) -> Iterator[pa.RecordBatch]:
    return (batch for segment in list_segments(logs, "counters") for batch in segment.batches(COUNTERS))


def read_catalog(logs: Logs) -> Catalog:
    catalog = Catalog()
    for table, schema in DESCRIPTIONS.items():
        for segment in list_segments(logs, table):
            for batch in segment.batches(schema):
                catalog.merge(table, batch.to_pylist())
    return catalog


def warn_of_damage(message: str) -> None:
    warnings.warn(message, DamagedLogWarning, stacklevel=2)


@dataclass(frozen=True)
class Segment:
    filesystem: fs.FileSystem
    folder: str
    stem: str
    is_sealed: bool

    @property
    def path(self) -> str:
        name = f"{self.stem}{SEALED_SUFFIX}" if self.is_sealed else f"_{self.stem}{UNSEALED_SUFFIX}"
        return f"{self.folder}/{name}"

    def batches(
        self,
        schema: pa.Schema,
        columns: Sequence[str] | None = None,
        warn: Callable[[str], None] = warn_of_damage,
    ) -> Iterator[pa.RecordBatch]:
        try:
            with self.filesystem.open_input_file(self.path) as file:
                content = file.read_buffer()
            yield from decode(content, self.path, schema, columns, is_sealed=self.is_sealed)
        except (DamageError, OSError) as error:
            if isinstance(error, FileNotFoundError) and not self.is_sealed:  # sealed since it was listed
                yield from replace(self, is_sealed=True).batches(schema, columns, warn)
            else:
                warn(f"{self.path} is not read in full: {error}")


def as_list(logs: Logs) -> list[StrPath]:
    return [logs] if isinstance(logs, str | os.PathLike) else list(logs)


def list_segments(logs: Logs, table: str) -> list[Segment]:
    """List a table's segments, oldest writer first. One that two of the logs hold is listed once.

    A copy may be older than its original, so the sealed or else the longer one is taken.
    """
    found: list[tuple[Segment, int]] = []
    for log in as_list(logs):
        filesystem, root = _locate(log)
        folder = f"{root}/{table}"
        for file in filesystem.get_file_info(fs.FileSelector(folder, allow_not_found=True)):
            name = file.base_name
            if name.endswith(SEALED_SUFFIX) and not name.startswith(("_", ".")):
                stem = name.removesuffix(SEALED_SUFFIX)
                found.append((Segment(filesystem, folder, stem, True), file.size or 0))
            elif name.endswith(UNSEALED_SUFFIX) and name.startswith("_"):
                stem = name[1:].removesuffix(UNSEALED_SUFFIX)
                found.append((Segment(filesystem, folder, stem, False), file.size or 0))
    found.sort(key=lambda pair: (pair[0].stem, pair[0].is_sealed, pair[1]))
    return list({segment.stem: segment for segment, _ in found}.values())


def _locate(log: StrPath) -> tuple[fs.FileSystem, str]:
    if isinstance(log, str) and "://" in log:
        try:
            filesystem, root = fs.FileSystem.from_uri(log)
        except pa.ArrowException as error:
            raise UsageError(f"cannot open {log}: {error}") from error
    else:
        filesystem, root = fs.LocalFileSystem(), Path(log).absolute().as_posix()
    root = root.rstrip("/")
    folder, events = filesystem.get_file_info([root or "/", f"{root}/events"])
    if events.type != fs.FileType.Directory:
        cause = "does not exist" if folder.type == fs.FileType.NotFound else "is not a log: it has no events/"
        raise FormatError(f"{log} {cause}; give the folder that an ArrowSink or `optap profile --out` wrote")
    return filesystem, root
