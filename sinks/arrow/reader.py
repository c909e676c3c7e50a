"""Finds logs in a folder or behind a URI, and reads them, whether their writers run, closed or died."""

from __future__ import annotations

import itertools
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import fs

from instrument import UsageError
from sinks.arrow.catalog import Catalog, Row
from sinks.arrow.ipc import DamageError, IpcDecoder, Message, has_footer
from sinks.arrow.schema import (
    CALLS,
    COUNTERS,
    DESCRIPTIONS,
    EVENTS,
    KEY_COLUMNS,
    OPERATOR_KEY,
    REQUESTS,
    SEALED_SUFFIX,
    UNSEALED_SUFFIX,
)
from sinks.files import DamagedLogWarning, FormatError, StrPath, is_uri, local_path, without_keys, write_file

__all__ = ["LogFolder"]

_FILE_URI = re.compile(r"file:(?://(?:localhost)?)?(/(?!/).*)", re.IGNORECASE | re.DOTALL)


Logs = StrPath | Iterable[StrPath]
"""A log's folder or URI, or several."""

_BATCH_ROWS = 50_000
_BATCH_MESSAGES = 2000
_READ_ATTEMPTS = 3


@dataclass(frozen=True)
class LogFolder:
    """A file's `name` is relative to the log, as in `events/x.arrow`."""

    filesystem: fs.FileSystem
    root: str

    @classmethod
    def at(cls, log: StrPath) -> LogFolder:
        text = os.fspath(log)
        if file_uri := _FILE_URI.fullmatch(text):
            text = unquote(file_uri[1])
        if not (is_uri(text) and "://" in text):
            return cls(fs.LocalFileSystem(), local_path(text).as_posix().rstrip("/"))
        try:
            filesystem, root = fs.FileSystem.from_uri(text)
        except (pa.ArrowException, OSError) as error:
            cause = str(error).replace(text, without_keys(text))
            raise UsageError(f"cannot open {without_keys(text)}: {cause}") from None
        return cls(filesystem, root.rstrip("/"))

    @classmethod
    def existing(cls, log: StrPath) -> LogFolder:
        """Raise FormatError unless there is a log."""
        folder = cls.at(log)
        root, events = folder.filesystem.get_file_info([folder.root or "/", f"{folder.root}/events"])
        if events.type != fs.FileType.Directory:
            is_missing = root.type == fs.FileType.NotFound
            cause = "does not exist" if is_missing else "is not a log: it has no events/"
            raise FormatError(
                f"{without_keys(log)} {cause};"
                " give the folder that an ArrowSink or `optap profile --out` wrote"
            )
        return folder

    @classmethod
    def created(cls, log: StrPath) -> LogFolder:
        """Make an empty log if there is none, so that a wrong place is refused at once."""
        folder = cls.at(log)
        if folder.local:
            (folder.local / "events").mkdir(parents=True, exist_ok=True)
            return folder
        try:
            folder.filesystem.create_dir(f"{folder.root}/events")
        except (pa.ArrowException, OSError) as error:
            raise UsageError(
                f"cannot write a log in {without_keys(log)}: {error}; check the bucket and the credentials"
            ) from None
        return folder

    @property
    def local(self) -> Path | None:
        return Path(self.root or "/") if isinstance(self.filesystem, fs.LocalFileSystem) else None

    def files(self, table: str) -> list[fs.FileInfo]:
        selector = fs.FileSelector(f"{self.root}/{table}", allow_not_found=True)
        return [file for file in self.filesystem.get_file_info(selector) if file.is_file]

    def put(self, name: str, content: bytes | bytearray, modified_ns: int | None = None) -> None:
        """Write a file, or replace it, so that no reader sees a part of it."""
        if not self.local:
            path = f"{self.root}/{name}"
            if self.filesystem.type_name not in ("s3", "gcs"):  # which have no real folders
                self.filesystem.create_dir(path.rpartition("/")[0])
            with self.filesystem.open_output_stream(path, compression=None) as stream:
                stream.write(content)
            return
        final = self.local / name
        final.parent.mkdir(parents=True, exist_ok=True)
        draft = final.with_name(f"_{final.stem}.{os.getpid()}.draft")
        try:
            write_file(draft, content)
            if modified_ns:
                os.utime(draft, ns=(modified_ns, modified_ns))
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_file(f"{self.root}/{name}")


def read_events(logs: Logs) -> pa.Table:
    """Return all events as one table. A damaged segment is read up to the damage, with a warning."""
    return pa.Table.from_batches(read_event_batches(logs), EVENTS)


def read_event_batches(logs: Logs, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
    """Yield the events in batches of whole runs, in bounded memory. A batch may span several processes."""
    if unknown := set(columns or ()) - set(EVENTS.names):
        raise UsageError(f"there is no column {unknown.pop()!r}; choose from {', '.join(EVENTS.names)}")
    return read_segments(list_segments(logs, "events"), EVENTS, columns)


def read_calls(logs: Logs) -> pa.Table:
    """Return a row for each call of a model. Damage is handled as in `read_events`."""
    return pa.Table.from_batches(read_segments(list_segments(logs, "calls"), CALLS), CALLS)


def read_requests(logs: Logs) -> pa.Table:
    """Return a row for each request of the application. Damage is handled as in `read_events`."""
    return pa.Table.from_batches(read_segments(list_segments(logs, "requests"), REQUESTS), REQUESTS)


def read_counters(logs: Logs) -> pa.Table:
    """Return all counter readings as one table. Damage is handled as in `read_events`."""
    return pa.Table.from_batches(read_counter_batches(logs), COUNTERS)


def read_counter_batches(logs: Logs) -> Iterator[pa.RecordBatch]:
    return read_segments(list_segments(logs, "counters"), COUNTERS)


def read_catalog(logs: Logs) -> Catalog:
    catalog, logs = Catalog(), as_list(logs)
    for table, schema in DESCRIPTIONS.items():
        converted: dict[bytes, list[Row]] = {}
        for batch in read_segments(list_segments(logs, table), schema):
            is_by_operator = KEY_COLUMNS[table] == len(OPERATOR_KEY)
            catalog.merge(table, _operator_rows(batch, converted) if is_by_operator else batch.to_pylist())
    return catalog


def _operator_rows(batch: pa.RecordBatch, converted: dict[bytes, list[Row]]) -> list[Row]:
    """Processes that serve one model describe it alike, so their rows are made from the first one's."""
    rest = batch.drop_columns(["source"])
    if (content := rest.serialize().to_pybytes()) not in converted:
        converted[content] = rest.to_pylist()
    pairs = zip(batch["source"].to_pylist(), converted[content], strict=True)
    return [{"source": source, **row} for source, row in pairs]


def ignore_damage(message: str) -> None:
    """Stands for `warn_of_damage` where the damage concerns nobody, as in a file about to be deleted."""


def warn_of_damage(message: str) -> None:
    warnings.warn(message, DamagedLogWarning, stacklevel=2)


@dataclass(frozen=True)
class Segment:
    filesystem: fs.FileSystem
    folder: str
    stem: str
    is_sealed: bool
    size_bytes: int

    @property
    def path(self) -> str:
        name = f"{self.stem}{SEALED_SUFFIX}" if self.is_sealed else f"_{self.stem}{UNSEALED_SUFFIX}"
        return f"{self.folder}/{name}"

    def parts(self, decoder: IpcDecoder, warn: Callable[[str], None]) -> Iterator[pa.RecordBatch | Message]:
        try:
            yield from decoder.decode(self._content(), self.path, is_sealed=self.is_sealed)
        except (DamageError, OSError) as error:
            if isinstance(error, FileNotFoundError) and not self.is_sealed:  # sealed since it was listed
                yield from replace(self, is_sealed=True).parts(decoder, warn)
            elif not (isinstance(error, FileNotFoundError) and self._may_have_expired()):
                warn(f"{self.path} is not read in full: {error}")

    def _content(self) -> pa.Buffer:
        """A store tells an object's size and sends it in two steps, between which it may be replaced."""
        for _ in range(_READ_ATTEMPTS):
            with self.filesystem.open_input_file(self.path) as file:
                content = file.read_buffer()
            if not self.is_sealed or has_footer(content):
                break
        return content

    def _may_have_expired(self) -> bool:
        record = self.filesystem.get_file_info(f"{self.folder.rpartition('/')[0]}/expired")
        return bool(record.type == fs.FileType.Directory)


def read_segments(
    segments: Iterable[Segment],
    schema: pa.Schema,
    columns: Sequence[str] | None = None,
    warn: Callable[[str], None] = warn_of_damage,
) -> Iterator[pa.RecordBatch]:
    """Yield the segments' rows in order. Stored batches are joined into large ones, and never split."""
    decoder = IpcDecoder(schema, columns)
    waiting: list[Message] = []
    rows = 0
    for part in itertools.chain.from_iterable(segment.parts(decoder, warn) for segment in segments):
        is_message = isinstance(part, Message)
        if waiting and (not is_message or rows >= _BATCH_ROWS or len(waiting) >= _BATCH_MESSAGES):
            yield from _cut_between_copies(decoder.join(waiting), waiting)
            waiting, rows = [], 0
        if not is_message:
            yield part
        elif part.rows:
            waiting.append(part)
            rows += part.rows
    if waiting:
        yield from _cut_between_copies(decoder.join(waiting), waiting)


def read_rows(
    segments: Iterable[Segment], schema: pa.Schema, warn: Callable[[str], None] = warn_of_damage
) -> list[Row]:
    return [row for batch in read_segments(segments, schema, warn=warn) for row in batch.to_pylist()]


def _cut_between_copies(batch: pa.RecordBatch, messages: Sequence[Message]) -> Iterator[pa.RecordBatch]:
    """Keep a run apart from its copy, which a second sink may write. Side by side they look like one."""
    cuts = []
    if len(messages) > 1 and {"source", "run", "event_id"} <= set(batch.schema.names):
        joints = np.cumsum([message.rows for message in messages[:-1]])
        before, after = (batch.select(["source", "run"]).take(rows) for rows in (joints - 1, joints))
        is_same = pc.and_(*map(pc.equal, before.columns, after.columns))
        cuts = pa.array(joints).filter(is_same).to_pylist()
    for start, end in itertools.pairwise([0, *cuts, batch.num_rows]):
        yield batch[start:end]


def as_list(logs: Logs) -> list[StrPath]:
    return [logs] if isinstance(logs, str | os.PathLike) else list(logs)


def list_segments(logs: Logs, table: str) -> list[Segment]:
    """List a table's segments, oldest writer first. One that two of the logs hold is listed once.

    A copy may be older than its original, so the longer one is taken.
    """
    found: list[Segment] = []
    for log in as_list(logs):
        place = LogFolder.existing(log)
        filesystem, folder = place.filesystem, f"{place.root}/{table}"
        for file in place.files(table):
            name = file.base_name
            if name.endswith(SEALED_SUFFIX) and not name.startswith(("_", ".")):
                stem = name.removesuffix(SEALED_SUFFIX)
                found.append(Segment(filesystem, folder, stem, True, file.size or 0))
            elif name.endswith(UNSEALED_SUFFIX) and name.startswith("_"):
                stem = name[1:].removesuffix(UNSEALED_SUFFIX)
                found.append(Segment(filesystem, folder, stem, False, file.size or 0))
    found.sort(key=lambda segment: (segment.stem, segment.size_bytes, segment.is_sealed))
    return list({segment.stem: segment for segment in found}.values())
