"""Cuts the weights out of an ONNX file's bytes, before protobuf sees them.

protobuf copies all that it parses, and holds the interpreter lock meanwhile. For a whole model, that would
stop every thread of a service for about a millisecond for each MB.
"""

from __future__ import annotations

from collections.abc import Iterator

_LARGEST_KEPT_BYTES = 1024
"""Shape inference reads only constants that are smaller."""
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_VALUES = "values"
_FIELDS = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": dict.fromkeys((4, 5, 7, 9, 10, 11), _VALUES),
}
"""For each message of onnx.proto on the way to a tensor's numbers, what its fields hold, by their number."""


def without_weights(content: bytes) -> bytes:
    """Return a model whose large tensors have only a name, a type and a shape. Damage raises ValueError."""
    return b"".join(_pieces(memoryview(content), "model"))


def _pieces(message: memoryview, kind: str) -> Iterator[bytes | memoryview]:
    at = kept_from = 0
    while at < len(message):
        start = at
        tag, at = _read_varint(message, at)
        tag_end, wire_type = at, tag & 7
        if wire_type == _VARINT:
            size, at = 0, _read_varint(message, at)[1]
        elif wire_type == _LENGTH_DELIMITED:
            size, at = _read_varint(message, at)
        elif not (size := _FIXED_BYTES.get(wire_type, 0)):
            raise ValueError(f"a {kind} has a field of no known type")
        if (at := at + size) > len(message):
            raise ValueError(f"a {kind} is cut short")
        if size > _LARGEST_KEPT_BYTES and (inner := _FIELDS[kind].get(tag >> 3)):
            yield message[kept_from : start if inner == _VALUES else tag_end]
            kept_from = at
            if inner != _VALUES:
                shortened = b"".join(_pieces(message[at - size : at], inner))
                yield from (_varint(len(shortened)), shortened)
    yield message[kept_from:]


def _read_varint(message: memoryview, at: int) -> tuple[int, int]:
    """Return the number that begins at this offset, and the offset after it."""
    value = 0
    for count, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("a number is cut short")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
