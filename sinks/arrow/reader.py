"""Finds logs in a folder or behind a URI, and reads them, whether their writers run, closed or died."""

from __future__ import annotations

import itertools
import os
import re
import warnings
from collections import defaultdict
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
from sinks.arrow import earlier_releases
from sinks.arrow.catalog import Catalog, Key, Row
from sinks.arrow.ipc import DamageError, IpcDecoder, Message, format_version, has_footer
from sinks.arrow.schema import (
    CALLS,
    COUNTERS,
    DESCRIPTIONS,
    EVENTS,
    KEY_COLUMNS,
    LOADS,
    OPERATOR_KEY,
    REQUESTS,
    SEALED_SUFFIX,
    SEGMENTED,
    UNSEALED_SUFFIX,
    from_numbers,
    to_numbers,
)
from sinks.files import DamagedLogWarning, FormatError, StrPath, is_uri, local_path, without_keys, write_file

__all__ = ["LogFolder"]

_FILE_URI = re.compile(r"file:(?://(?:localhost)?)?(/(?!/).*)", re.IGNORECASE | re.DOTALL)

Logs = StrPath | Iterable[StrPath]
"""A log's folder or URI, or several."""

Warn = Callable[[str], None]

_BATCH_ROWS = 50_000
_BATCH_MESSAGES = 2000
_READ_ATTEMPTS = 3
_HEAD_BYTES = 8192  # enough for any table's schema

NAMED_CALLS = CALLS.append(pa.field("model_name", pa.string()))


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

    def files(self, *tables: str) -> list[LogFile]:
        return [
            LogFile(self, table, file.base_name, file.size or 0, file.mtime_ns or 0)
            for table in tables
            for file in self.filesystem.get_file_info(
                fs.FileSelector(f"{self.root}/{table}", allow_not_found=True)
            )
            if file.is_file
        ]

    def has(self, name: str) -> bool:
        return bool(self.filesystem.get_file_info(f"{self.root}/{name}").type != fs.FileType.NotFound)

    def put(self, name: str, content: bytes, modified_ns: int | None = None) -> None:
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


@dataclass(frozen=True, eq=False)
class LogFile:
    """A segment, a description, a marker or any other file in a log, as it was when it was listed."""

    log: LogFolder
    table: str
    name: str
    size_bytes: int = 0
    modified_ns: int = 0

    @property
    def place(self) -> str:
        """Its name relative to the log."""
        return f"{self.table}/{self.name}"

    @property
    def path(self) -> str:
        return f"{self.log.root}/{self.place}"

    @property
    def stem(self) -> str:
        """It stays the same when a segment is sealed."""
        return self.name.removeprefix("_").rpartition(".")[0]

    @property
    def writer(self) -> str:
        stem = self.stem.partition(".")[0]
        return stem.rpartition("-")[0] if self.table in SEGMENTED else stem

    @property
    def is_open(self) -> bool:
        return self.name.startswith("_") and self.name.endswith(UNSEALED_SUFFIX)

    @property
    def has_rows(self) -> bool:
        return self.is_open or (self.name.endswith(SEALED_SUFFIX) and not self.name.startswith(("_", ".")))

    def sealed(self) -> LogFile:
        return replace(self, name=self.stem + SEALED_SUFFIX)

    def delete(self) -> None:
        self.log.delete(self.place)

    def parts(self, decoder: IpcDecoder, warn: Warn) -> Iterator[pa.RecordBatch | Message]:
        try:
            yield from decoder.decode(self._content(), self.path, is_sealed=not self.is_open)
        except (DamageError, OSError) as error:
            if isinstance(error, FileNotFoundError) and self.is_open:  # sealed since it was listed
                yield from self.sealed().parts(decoder, warn)
            elif not (isinstance(error, FileNotFoundError) and self.log.has("expired")):
                warn(f"{self.path} is not read in full: {error}")

    def is_of_earlier_release(self) -> bool:
        try:
            return format_version(self._read(_HEAD_BYTES)) == earlier_releases.VERSION
        except OSError:
            return self.is_open and self.sealed().is_of_earlier_release()

    def _content(self) -> pa.Buffer:
        """A store tells an object's size and sends it in two steps, between which it may be replaced."""
        for _ in range(_READ_ATTEMPTS):
            content = self._read()
            if self.is_open or has_footer(content):
                break
        return content

    def _read(self, most_bytes: int | None = None) -> pa.Buffer:
        with self.log.filesystem.open_input_file(self.path) as file:
            return file.read_buffer(most_bytes)


def read_events(logs: Logs) -> pa.Table:
    """Return all events as one table. A damaged segment is read up to the damage, with a warning."""
    return pa.Table.from_batches(read_event_batches(logs), EVENTS)


def read_event_batches(logs: Logs, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
    """Yield the events in batches of whole runs, in bounded memory. A batch may span several processes."""
    if unknown := set(columns or ()) - set(EVENTS.names):
        raise UsageError(f"there is no column {unknown.pop()!r}; choose from {', '.join(EVENTS.names)}")
    return read_segments(list_segments(logs, "events"), EVENTS, columns)


def read_calls(logs: Logs, *, blocks: bool = False) -> pa.Table:
    """Return a row for each call of a model, with its `model_name`. Damage is handled as in `read_events`.

    With `blocks`, each `bus.run()` block that names no model has a row too.
    """
    return pa.Table.from_batches(read_call_batches(logs, blocks=blocks), NAMED_CALLS)


def read_call_batches(logs: Logs, *, blocks: bool = False) -> Iterator[pa.RecordBatch]:
    """Yield the rows of `read_calls` in batches, in bounded memory."""
    logs = as_list(logs)
    segments, catalog = list_segments(logs, "calls"), read_catalog(logs, ["models"])
    for stored in read_segments(segments, CALLS):
        batch = stored if blocks else stored.filter(stored["model"].is_valid())
        keys, key_of = distinct_rows(batch, ["source", "model"])
        if any(key[1] is not None and not catalog.row("models", *key) for key in keys):
            catalog = read_catalog(logs, ["models"])  # a live writer has met another model since
        names = pa.array([catalog.row("models", *key).get("name") for key in keys], pa.string())
        yield pa.record_batch([*batch.columns, names.take(key_of)], NAMED_CALLS)


def distinct_rows(batch: pa.RecordBatch, columns: Sequence[str]) -> tuple[list[Key], pa.Array]:
    """Return the different combinations of some columns' values, and each row's position among them.

    It is fit for a serving process, where pyarrow's own grouping would import pandas.
    """
    codes, most_codes = np.zeros(batch.num_rows, np.int64), 1
    for column in columns:
        encoded = pc.dictionary_encode(batch[column], "encode")
        if most_codes >= 2**31:  # so that the product cannot overflow
            codes, most_codes = np.unique(codes, return_inverse=True)[1], batch.num_rows
        codes = codes * len(encoded.dictionary) + to_numbers(encoded.indices)
        most_codes *= len(encoded.dictionary)
    _, firsts, positions = np.unique(codes, return_index=True, return_inverse=True)
    examples = batch.select(columns).take(from_numbers(firsts)).to_pylist()
    return [tuple(example.values()) for example in examples], from_numbers(positions)


def read_requests(logs: Logs) -> pa.Table:
    """Return a row for each request of the application. Damage is handled as in `read_events`."""
    return pa.Table.from_batches(read_segments(list_segments(logs, "requests"), REQUESTS), REQUESTS)


def read_loads(logs: Logs) -> pa.Table:
    """Return a row for each step in loading a model. Damage is handled as in `read_events`."""
    return pa.Table.from_batches(read_segments(list_segments(logs, "loads"), LOADS), LOADS)


def read_counters(logs: Logs) -> pa.Table:
    """Return all counter readings as one table. Damage is handled as in `read_events`."""
    return pa.Table.from_batches(read_counter_batches(logs), COUNTERS)


def read_counter_batches(logs: Logs) -> Iterator[pa.RecordBatch]:
    return read_segments(list_segments(logs, "counters"), COUNTERS)


def read_catalog(logs: Logs, tables: Iterable[str] = DESCRIPTIONS) -> Catalog:
    catalog, logs = Catalog(), as_list(logs)
    for table in tables:
        converted: dict[bytes, list[Row]] = {}
        is_by_operator = KEY_COLUMNS[table] == len(OPERATOR_KEY)
        for batch in read_segments(list_segments(logs, table), DESCRIPTIONS[table], joins=not is_by_operator):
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


@dataclass(frozen=True, eq=False, kw_only=True)
class _EarlierCalls(LogFile):
    """Stands for the calls/ of a writer that has none, as no writer of an earlier release does."""

    files: list[LogFile]

    def parts(self, decoder: IpcDecoder, warn: Warn) -> Iterator[pa.RecordBatch | Message]:
        files = [file for file in self.files if file.table != "events" or file.is_of_earlier_release()]
        damage: list[str] = []

        def read(table: str, schema: pa.Schema, columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
            return read_segments((f for f in files if f.table == table), schema, columns, damage.append)

        yield from (
            batch.select(decoder.wanted.names) for batch in earlier_releases.calls(read) if len(batch)
        )
        for message in dict.fromkeys(damage):
            warn(message)


def read_segments(
    segments: Iterable[LogFile],
    schema: pa.Schema,
    columns: Sequence[str] | None = None,
    warn: Warn = warn_of_damage,
    *,
    joins: bool = True,
) -> Iterator[pa.RecordBatch]:
    """Yield the segments' rows in order. Stored batches are joined into large ones, and never split."""
    decoder = IpcDecoder(schema, columns, joins=joins)
    waiting: list[Message] = []
    rows = 0
    for part in itertools.chain.from_iterable(segment.parts(decoder, warn) for segment in segments):
        is_message = isinstance(part, Message)
        is_full = rows >= _BATCH_ROWS or len(waiting) >= _BATCH_MESSAGES
        if waiting and (is_full or not is_message or part.schema is not waiting[0].schema):
            yield from _cut_between_copies(decoder.join(waiting), waiting)
            waiting, rows = [], 0
        if not is_message:
            yield part
        elif part.rows:
            waiting.append(part)
            rows += part.rows
    if waiting:
        yield from _cut_between_copies(decoder.join(waiting), waiting)


def read_rows(segments: Iterable[LogFile], schema: pa.Schema, warn: Warn = warn_of_damage) -> list[Row]:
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


def list_segments(logs: Logs, table: str) -> list[LogFile]:
    """List a table's segments, oldest writer first. One that two of the logs hold is listed once.

    A copy may be older than its original, so the longer one is taken. The calls of an earlier release's
    writer, which are in other tables, are listed as one segment.
    """
    logs = as_list(logs)
    segments = _list_files(logs, table)
    if table != "calls":
        return segments
    with_calls, writers = {segment.writer for segment in segments}, defaultdict(list)
    for other in "events", *earlier_releases.COUNT_TABLES:
        for file in _list_files(logs, other):
            if file.writer not in with_calls:
                writers[file.writer].append(file)
    for writer, files in writers.items():
        size_bytes = sum(file.size_bytes for file in files)
        segments.append(_EarlierCalls(files[0].log, table, writer + SEALED_SUFFIX, size_bytes, files=files))
    return sorted(segments, key=lambda segment: segment.stem)


def _list_files(logs: list[StrPath], table: str) -> list[LogFile]:
    found = [file for log in logs for file in LogFolder.existing(log).files(table) if file.has_rows]
    found.sort(key=lambda file: (file.stem, file.size_bytes, not file.is_open))
    return list({file.stem: file for file in found}.values())
