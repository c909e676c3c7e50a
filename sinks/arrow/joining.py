"""Decodes many compressed Arrow messages at once, into one batch.

Arrow sets up a decompressor for each buffer of each message, which for a batch of a few runs costs far more
than the data does. Zstandard frames may be laid end to end, so here one call decompresses a buffer of all
messages. Only messages that passed their checksum come here, so they are as our own encoder wrote them.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_Numbers = NDArray[Any]

_PREFIX_BYTES = 8  # before a message's header, and before each compressed buffer
_HEADER_FIELD = 2  # in Arrow's Message.fbs, of the table Message
_ROWS_FIELD, _BUFFERS_FIELD = 0, 2  # of the table RecordBatch
_INT16, _INT32, _INT64 = (struct.Struct(code).unpack_from for code in ("<h", "<i", "<q"))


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
