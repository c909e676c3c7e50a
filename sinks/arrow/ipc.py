"""Arrow IPC files whose batches carry a checksum, and a quick way to decode many small batches.

Arrow has no checksum of its own, and reads wrong values without complaint from a damaged file. Ours lies in
each batch's custom metadata, which other readers ignore. It is the CRC-32 of the whole message, taken with
zeros in the checksum's place.

Arrow sets up a decompressor for each buffer of each message, which for a batch of a few runs costs far more
than the data does. Zstandard frames may be laid end to end, so `join` decompresses a buffer of all messages
in one call. It gets only messages that passed their checksum, so they are as our own encoder wrote them.
"""

from __future__ import annotations

import io
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sinks.arrow.schema import FORMAT_VERSION, VERSION_KEY
from sinks.files import FormatError

_Numbers = NDArray[Any]

_PREFIX_BYTES = 8  # before a message's header, and before each compressed buffer
_HEADER_FIELD = 2  # in Arrow's Message.fbs, of the table Message
_ROWS_FIELD, _BUFFERS_FIELD = 0, 2  # of the table RecordBatch
_INT16, _INT32, _INT64 = (struct.Struct(code).unpack_from for code in ("<h", "<i", "<q"))


_MAGIC = b"ARROW1"
_PREAMBLE_BYTES = 8
_BLANK = b"crc32:00000000"
_CHECKSUM = re.compile(rb"crc32:.{8}", re.DOTALL)


class Message(NamedTuple):
    """A batch that is still compressed."""

    rows: int
    buffers: memoryview
    """Each buffer's offset and length in `body`, as pairs of int64."""
    body: memoryview

    @classmethod
    def parse(cls, message: memoryview) -> Message:
        root = _follow(message, _PREFIX_BYTES)
        batch = _follow(message, _field(message, root, _HEADER_FIELD))
        rows_at = _field(message, batch, _ROWS_FIELD)
        rows = _INT64(message, rows_at)[0] if rows_at != batch else 0  # a zero is left out
        buffers = _follow(message, _field(message, batch, _BUFFERS_FIELD)) + 4
        buffers_end = buffers + 16 * _INT32(message, buffers - 4)[0]
        return cls(rows, message[buffers:buffers_end], message[_PREFIX_BYTES + _INT32(message, 4)[0] :])


def can_join(schema: pa.Schema) -> bool:
    return all(kind == pa.string() or pa.types.is_primitive(kind) for kind in schema.types)


def join(messages: Sequence[Message], schema: pa.Schema, wanted: pa.Schema) -> pa.RecordBatch:
    """Return the `wanted` columns of messages that have `schema`. None of them may be empty."""
    buffers = _Buffers(messages)
    # Each column has a bitmap of nulls and its values. Text has its offsets between the two.
    counts = [3 if kind == pa.string() else 2 for kind in schema.types]
    firsts = dict(zip(schema.names, np.cumsum([0, *counts[:-1]]).tolist(), strict=True))
    return pa.record_batch([buffers.column(firsts[field.name], field.type) for field in wanted], wanted)


class _Buffers:
    def __init__(self, messages: Sequence[Message]) -> None:
        rows, tables, bodies = zip(*messages, strict=True)
        self._rows = np.array(rows)
        self._bodies = b"".join(bodies)
        places = np.frombuffer(b"".join(tables), "<i8").reshape(len(messages), -1, 2)
        self._starts = places[:, :, 0].T + _starts_of(np.array(list(map(len, bodies))))
        self._lengths = places[:, :, 1].T

    def column(self, first: int, kind: pa.DataType) -> pa.Array:
        valid = self._bits(first) if self._lengths[first].any() else None
        if kind == pa.string():
            values = self._texts(first + 1)
        elif kind == pa.bool_():
            values = [self._bits(first + 1)]
        else:
            data, starts = self._decompressed(first + 1)
            values = [_pieces(data, starts, self._rows * kind.byte_width)]
        buffers = [None if part is None else pa.py_buffer(part) for part in (valid, *values)]
        return pa.Array.from_buffers(kind, int(self._rows.sum()), buffers)

    def _bits(self, buffer: int) -> _Numbers:
        """A message that lacks the bitmap has no nulls, and counts as all ones."""
        data, starts = self._decompressed(buffer)
        bits, has_bits = np.ones(self._rows.sum(), np.uint8), self._lengths[buffer] > 0
        stored = np.unpackbits(data, bitorder="little")
        stored = _pieces(stored, 8 * starts[has_bits], self._rows[has_bits])
        bits[has_bits.repeat(self._rows)] = stored
        return np.packbits(bits, bitorder="little")

    def _texts(self, buffer: int) -> list[_Numbers]:
        (data, starts), (text, text_starts) = self._decompressed(buffer), self._decompressed(buffer + 1)
        stored, firsts = data.view("<i4"), starts // 4
        begins, lengths = stored[firsts], stored[firsts + self._rows] - stored[firsts]
        offsets = np.zeros(self._rows.sum() + 1, np.int32)
        ends = _pieces(data, starts + 4, 4 * self._rows).view("<i4")
        np.add(ends, (_starts_of(lengths) - begins).astype(np.int32).repeat(self._rows), out=offsets[1:])
        return [offsets, _pieces(text, text_starts + begins, lengths)]

    def _decompressed(self, buffer: int) -> tuple[_Numbers, _Numbers]:
        """Return the buffer's bytes from all messages, and where each message's begin.

        A steady service writes many columns alike in batch after batch, and those are decompressed once.
        """
        starts, bodies = self._starts[buffer], self._bodies
        spans = zip(starts.tolist(), (starts + self._lengths[buffer]).tolist(), strict=True)
        distinct: dict[bytes, int] = {}
        which = [distinct.setdefault(bodies[start:end], len(distinct)) for start, end in spans]
        sizes = np.array([_INT64(stored)[0] if stored else 0 for stored in distinct])
        frames = b"".join([stored[_PREFIX_BYTES:] for stored in distinct])
        data = pa.decompress(frames, int(sizes.sum()), "zstd") if sizes.any() else b""
        return np.frombuffer(data, np.uint8), _starts_of(sizes)[which]


def _pieces(data: _Numbers, starts: _Numbers, lengths: _Numbers) -> _Numbers:
    """Return stretches of the bytes, laid end to end."""
    ends = starts + lengths
    if np.array_equal(starts[1:], ends[:-1]):
        return data[starts[0] : ends[-1]]
    view = data.data
    return np.frombuffer(
        b"".join([view[a:b] for a, b in zip(starts.tolist(), ends.tolist(), strict=True)]), np.uint8
    )


def _starts_of(lengths: _Numbers) -> _Numbers:
    starts: _Numbers = lengths.cumsum() - lengths
    return starts


def _field(flatbuffer: memoryview, table: int, number: int) -> int:
    """Return where a table's field lies, or `table` itself if the field is left out."""
    offsets = table - _INT32(flatbuffer, table)[0]
    return int(table + _INT16(flatbuffer, offsets + 4 + 2 * number)[0])


def _follow(flatbuffer: memoryview, pointer: int) -> int:
    return int(pointer + _INT32(flatbuffer, pointer)[0])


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
