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
import itertools
import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sinks.arrow import earlier_releases
from sinks.arrow.schema import EVENTS, FORMAT_VERSION, VERSION_KEY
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
    schema: pa.Schema
    """That of its file. Only messages with the same one can be joined."""

    @classmethod
    def parse(cls, message: memoryview, schema: pa.Schema) -> Message:
        root = _follow(message, _PREFIX_BYTES)
        batch = _follow(message, _field(message, root, _HEADER_FIELD))
        rows_at = _field(message, batch, _ROWS_FIELD)
        rows = _INT64(message, rows_at)[0] if rows_at != batch else 0  # a zero is left out
        buffers = _follow(message, _field(message, batch, _BUFFERS_FIELD)) + 4
        buffers_end = buffers + 16 * _INT32(message, buffers - 4)[0]
        body = message[_PREFIX_BYTES + _INT32(message, 4)[0] :]
        return cls(rows, message[buffers:buffers_end], body, schema)


def join(messages: Sequence[Message], names: Sequence[str]) -> pa.RecordBatch:
    """Return some columns of messages that have one schema. None of them may be empty.

    The columns may be of numbers, booleans and text, and of lists and structs of those.
    """
    buffers, schema = _Buffers(messages), messages[0].schema
    rows = np.array([message.rows for message in messages])
    firsts = dict(zip(schema.names, _first_buffers(schema.types), strict=False))
    columns = [buffers.column(firsts[name], schema.field(name).type, rows) for name in names]
    return pa.record_batch(columns, list(names))


def _inner(kind: pa.DataType) -> list[pa.DataType]:
    return [kind.field(index).type for index in range(kind.num_fields)]


def _first_buffers(kinds: Iterable[pa.DataType]) -> list[int]:
    """Return the number of each column's first buffer, and then how many there are in all."""
    counts = (kind.num_buffers + _first_buffers(_inner(kind))[-1] for kind in kinds)
    return list(itertools.accumulate(counts, initial=0))


class _Buffers:
    """A column has a bitmap of nulls, then offsets if it is text or a list, and then its values."""

    def __init__(self, messages: Sequence[Message]) -> None:
        _, tables, bodies, _ = zip(*messages, strict=True)
        self._bodies = b"".join(bodies)
        places = np.frombuffer(b"".join(tables), "<i8").reshape(len(messages), -1, 2)
        self._starts = places[:, :, 0].T + _starts_of(np.array(list(map(len, bodies))))
        self._lengths = places[:, :, 1].T

    def column(self, first: int, kind: pa.DataType, rows: _Numbers) -> pa.Array:
        """`rows` says how many each message has. Inside a list that may be none."""
        valid = self._bits(first, rows) if self._lengths[first].any() else None
        values, children = [], None
        if kind == pa.string():
            offsets, begins, lengths = self._offsets(first + 1, rows)
            text, starts = self._decompressed(first + 2)
            values = [offsets, _pieces(text, starts + begins, lengths)]
        elif pa.types.is_list(kind):
            offsets, _, lengths = self._offsets(first + 1, rows)
            values, children = [offsets], [self.column(first + 2, kind.value_type, lengths)]
        elif pa.types.is_struct(kind):
            fields = zip(_first_buffers(_inner(kind)), _inner(kind), strict=False)
            children = [self.column(first + 1 + place, inner, rows) for place, inner in fields]
        elif kind == pa.bool_():
            values = [self._bits(first + 1, rows)]
        else:
            values = [_pieces(*self._decompressed(first + 1), rows * kind.byte_width)]
        buffers = [None if part is None else pa.py_buffer(part) for part in (valid, *values)]
        return pa.Array.from_buffers(kind, int(rows.sum()), buffers, children=children)

    def _bits(self, buffer: int, rows: _Numbers) -> _Numbers:
        """A message that lacks the bitmap has no nulls, and counts as all ones."""
        data, starts = self._decompressed(buffer)
        bits, has_bits = np.ones(rows.sum(), np.uint8), self._lengths[buffer] > 0
        stored = np.unpackbits(data, bitorder="little")
        bits[has_bits.repeat(rows)] = _pieces(stored, 8 * starts, rows * has_bits)
        return np.packbits(bits, bitorder="little")

    def _offsets(self, buffer: int, rows: _Numbers) -> tuple[_Numbers, _Numbers, _Numbers]:
        """Return the joined offsets, with where each message's values begin and how many they are."""
        (data, starts), has_rows = self._decompressed(buffer), rows > 0
        stored, firsts = data.view("<i4"), starts[has_rows] // 4
        begins, lengths = np.zeros((2, len(rows)), np.int64)
        begins[has_rows] = stored[firsts]
        lengths[has_rows] = stored[firsts + rows[has_rows]] - stored[firsts]
        offsets = np.zeros(rows.sum() + 1, np.int32)
        ends = _pieces(data, starts + 4, 4 * rows).view("<i4")
        np.add(ends, (_starts_of(lengths) - begins).astype(np.int32).repeat(rows), out=offsets[1:])
        return offsets, begins, lengths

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
        # Events are so many that speed counts most. The higher level makes calls a sixth smaller.
        codec = pa.Codec("zstd", 1 if schema.equals(EVENTS) else 3)
        options = pa.ipc.IpcWriteOptions(compression=codec, use_threads=False)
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


def whole_file(batches: Iterable[pa.RecordBatch]) -> bytes:
    """Return nothing if there are no batches."""
    pieces, encoder = [], None
    for batch in batches:
        encoder = encoder or IpcEncoder(batch.schema)
        pieces.append(encoder.encode(batch))
    return b"".join([*pieces, encoder.footer()]) if encoder else b""


def has_footer(content: pa.Buffer) -> bool:
    return bool(content[max(0, content.size - len(_MAGIC)) :].to_pybytes() == _MAGIC)


class IpcDecoder:
    """Reads some columns of one table's files."""

    def __init__(self, schema: pa.Schema, columns: Sequence[str] | None, *, joins: bool = True) -> None:
        self._schema, self._joins = schema, joins
        self.wanted = pa.schema(map(schema.field, columns or schema.names), schema.metadata)
        self._ways: dict[bytes, tuple[pa.ipc.IpcReadOptions, pa.Schema | None]] = {}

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
            options, joinable = self._how_to_read(head, name)
            for start, end in spans:
                is_checked = _verify(view[start:end])
                if is_checked and joinable is not None:
                    yield Message.parse(view[start:end], joinable)
                else:
                    reader = pa.ipc.open_stream(head + view[start:end], options=options)
                    batch = reader.read_next_batch()
                    batch.validate(full=not is_checked)
                    yield earlier_releases.completed(batch, self.wanted)
        except (pa.ArrowException, OSError, UnicodeError, StopIteration) as error:
            raise DamageError(str(error)) from error
        if not (_ends_well(content, end) if is_sealed else _may_be_torn(content[end:])):
            raise DamageError("it is cut short or damaged")

    def join(self, messages: Sequence[Message]) -> pa.RecordBatch:
        return earlier_releases.completed(join(messages, self._stored(messages[0].schema)), self.wanted)

    def _stored(self, found: pa.Schema) -> list[str]:
        """Return the wanted columns that a file has. At least one is read, for the number of rows."""
        return [name for name in self.wanted.names if name in found.names] or found.names[:1]

    def _how_to_read(self, head: bytes, name: str) -> tuple[pa.ipc.IpcReadOptions, pa.Schema | None]:
        """Check a file's schema. Return the options for its batches, and the schema if they can be joined."""
        if head not in self._ways:
            found = pa.ipc.open_stream(head).schema
            is_earlier = _version_of(found) == earlier_releases.VERSION
            expected = earlier_releases.stored_schema(self._schema) if is_earlier else self._schema
            _check_schema(found, expected, name)
            fields = sorted(map(found.get_field_index, self._stored(expected)))
            options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
            is_joinable = self._joins and found.equals(expected)
            self._ways[head] = options, expected if is_joinable else None
        return self._ways[head]


def format_version(start: pa.Buffer) -> int | None:
    """Return the version of the file that starts so, or None if that cannot be read."""
    try:
        return _version_of(pa.ipc.open_stream(start[min(start.size, _PREAMBLE_BYTES) :]).schema)
    except (pa.ArrowException, OSError, UnicodeError):
        return None


def _version_of(schema: pa.Schema) -> int | None:
    version = (schema.metadata or {}).get(VERSION_KEY, b"")
    return int(version) if version.isdigit() else None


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
    if (version := _version_of(found)) is None:
        raise DamageError("it has no optap format version")
    if version > FORMAT_VERSION:
        raise FormatError(
            f"{name} is in log format version {version}, newer than the {FORMAT_VERSION} that this optap"
            " reads; upgrade optap"
        )
    for field in expected:
        index = found.get_field_index(field.name)
        if index < 0 or found.field(index).type != field.type:
            raise DamageError(f"it lacks the column {field.name}")
