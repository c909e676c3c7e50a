"""Arrow IPC files whose batches carry a checksum.

Arrow has none of its own, and reads wrong values without complaint from a damaged file. Ours lies in each
batch's custom metadata, which other readers ignore. It is the CRC-32 of the whole message, taken with
zeros in the checksum's place.
"""

from __future__ import annotations

import io
import re
import zlib
from collections.abc import Iterator, Sequence

import pyarrow as pa

from sinks.arrow.joining import Message, can_join, join
from sinks.arrow.schema import FORMAT_VERSION, VERSION_KEY
from sinks.errors import FormatError

_MAGIC = b"ARROW1"
_PREAMBLE_BYTES = 8
_BLANK = b"crc32:00000000"
_CHECKSUM = re.compile(rb"crc32:.{8}", re.DOTALL)


class DamageError(Exception):
    """The file is cut short or has been changed."""


class IpcEncoder:
    """Turns batches into the bytes of one file, piece by piece."""

    def __init__(self, schema: pa.Schema) -> None:
        self._buffer = io.BytesIO()
        self._is_new = True
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        self._writer = pa.ipc.new_file(self._buffer, schema, options=options)

    def encode(self, batch: pa.RecordBatch) -> bytearray:
        self._writer.write_batch(batch, custom_metadata={"optap": _BLANK})
        piece, start = self._take(), 0
        if self._is_new:  # the preamble and the schema come with the first batch
            self._is_new = False
            stream = pa.BufferReader(bytes(piece))
            stream.seek(_PREAMBLE_BYTES)
            pa.ipc.read_message(stream)
            start = stream.tell()
        place = piece.index(_BLANK, start)
        piece[place : place + len(_BLANK)] = b"crc32:%08x" % zlib.crc32(memoryview(piece)[start:])
        return piece

    def footer(self) -> bytearray:
        self._writer.close()
        return self._take()

    def _take(self) -> bytearray:
        piece = bytearray(self._buffer.getvalue())
        self._buffer.seek(0)
        self._buffer.truncate()
        return piece


def whole_file(batch: pa.RecordBatch) -> bytearray:
    encoder = IpcEncoder(batch.schema)
    return encoder.encode(batch) + encoder.footer()


def has_footer(content: pa.Buffer) -> bool:
    return bool(content[max(0, content.size - len(_MAGIC)) :].to_pybytes() == _MAGIC)


class IpcDecoder:
    """Reads some columns of one table's files."""

    def __init__(self, schema: pa.Schema, columns: Sequence[str] | None) -> None:
        self._schema = schema
        self._wanted = pa.schema(map(schema.field, columns or schema.names), schema.metadata)
        self._ways: dict[bytes, tuple[pa.ipc.IpcReadOptions, bool]] = {}

    def decode(self, content: pa.Buffer, name: str, *, is_sealed: bool) -> Iterator[pa.RecordBatch | Message]:
        """Yield intact batches and raise DamageError at the first damage. An unsealed file may end anywhere.

        A batch that is quicker to decode with others is yielded as a message, for `join`.
        """
        spans = _message_spans(content)
        _, end = next(spans, (0, 0))
        if not end:
            if is_sealed or not _may_be_torn(content):
                raise DamageError("it is not an Arrow file")
            return
        try:
            view = memoryview(content)
            head = bytes(view[_PREAMBLE_BYTES:end])
            options, is_joinable = self._how_to_read(head, name)
            for start, end in spans:
                is_checked = _verify(view[start:end])
                if is_checked and is_joinable:
                    yield Message.parse(view[start:end])
                else:
                    reader = pa.ipc.open_stream(head + view[start:end], options=options)
                    batch = reader.read_next_batch().select(self._wanted.names)
                    batch.validate(full=not is_checked)
                    yield pa.record_batch(batch.columns, self._wanted)  # no checksum covers the file's schema
        except (pa.ArrowException, OSError, UnicodeError, StopIteration) as error:
            raise DamageError(str(error)) from error
        if not (_ends_well(content, end) if is_sealed else _may_be_torn(content[end:])):
            raise DamageError("it is cut short or damaged")

    def join(self, messages: Sequence[Message]) -> pa.RecordBatch:
        return join(messages, self._schema, self._wanted)

    def _how_to_read(self, head: bytes, name: str) -> tuple[pa.ipc.IpcReadOptions, bool]:
        """Check a file's schema. Return the options for its batches, and whether they can be joined."""
        if head not in self._ways:
            found = pa.ipc.open_stream(head).schema
            _check_schema(found, self._schema, name)
            fields = sorted(map(found.get_field_index, self._wanted.names))
            options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
            self._ways[head] = options, found.equals(self._schema) and can_join(found)
        return self._ways[head]


def _message_spans(content: pa.Buffer) -> Iterator[tuple[int, int]]:
    if content[: min(content.size, len(_MAGIC))].to_pybytes() != _MAGIC or content.size < _PREAMBLE_BYTES:
        return
    stream = pa.BufferReader(content)
    stream.seek(_PREAMBLE_BYTES)
    while True:
        start = stream.tell()
        try:
            pa.ipc.read_message(stream)
        except (EOFError, pa.ArrowException, OSError):
            return
        yield start, stream.tell()


def _verify(message: memoryview) -> bool:
    """Raise DamageError for a bad checksum. Return False if there is none, as in another tool's file."""
    header_bytes = 8 + int.from_bytes(message[4:8], "little")
    header = bytes(message[:header_bytes])
    stored = _CHECKSUM.search(header)
    if stored:
        crc = zlib.crc32(message[header_bytes:], zlib.crc32(header.replace(stored[0], _BLANK)))
        if stored[0] != b"crc32:%08x" % crc:
            raise DamageError("a batch fails its checksum")
    elif b"optap" in header:
        raise DamageError("a batch has lost its checksum")
    return stored is not None


def _may_be_torn(rest: pa.Buffer) -> bool:
    """Return whether the unread rest is at most one batch, as a kill or a write in progress leaves."""
    return len(_CHECKSUM.findall(rest)) <= 1


def _ends_well(content: pa.Buffer, last_message_end: int) -> bool:
    """Return whether only the end marker and the footer follow the last message that was read."""
    tail = content[max(0, content.size - 10) :].to_pybytes()
    footer_start = content.size - len(tail) - int.from_bytes(tail[:4], "little")
    return bool(tail.endswith(_MAGIC) and 0 <= footer_start - last_message_end <= 8)


def _check_schema(found: pa.Schema, expected: pa.Schema, name: str) -> None:
    version = (found.metadata or {}).get(VERSION_KEY, b"")
    if not version.isdigit():
        raise DamageError("it has no optap format version")
    if int(version) > FORMAT_VERSION:
        raise FormatError(
            f"{name} is in log format version {int(version)}, newer than the {FORMAT_VERSION} that this optap"
            " reads; upgrade optap"
        )
    for field in expected:
        index = found.get_field_index(field.name)
        if index < 0 or found.field(index).type != field.type:
            raise DamageError(f"it lacks the column {field.name}")
