"""The flatbuffer schemas of the TFLite family, and a reader for the tables of any other schema."""

from __future__ import annotations

import functools
import importlib
import re
import struct
from dataclasses import dataclass
from typing import Any

from runtime.libraries import require_litert

ENUM_OPTIONS = {"padding": "Padding", "fused_activation_function": "ActivationFunctionType"}
"""The options that the graph holds by name, with the schema's enum for each."""

OPTION_UNIONS = {"builtinOptions": "BuiltinOptions", "builtinOptions2": "BuiltinOptions2"}

EXTENDED_OPCODE = 127
"""In the one-byte opcode field, this says that the real code is in the four-byte one."""

_TFLITE_FIELDS = {"adjointLhs": "adjX", "adjointRhs": "adjY"}
"""TFLite's names for the option fields that circle names differently."""


@dataclass(frozen=True)
class Dialect:
    identifier: bytes
    schema: Any

    def names(self, enum: str) -> dict[int, str]:
        return _enum_names(getattr(self.schema, enum))

    def value(self, enum: str, name: str) -> int | None:
        value: int | None = getattr(getattr(self.schema, enum), name, None)
        return value


def tflite_dialect() -> Dialect:
    return Dialect(b"TFL3", require_litert("schema_py_generated"))


def circle_dialect() -> Dialect:
    return Dialect(b"CIR0", _CircleSchema())


class _CircleSchema:
    """Presents circle-schema, which has a module per table, as one module like LiteRT's."""

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(f"circle_schema.v0_10.circle.{name.removesuffix('T')}"), name)


def names_subgraphs(option: str) -> bool:
    suffixes = "subgraph_index", "subgraph_indices"
    return option in ("subgraph", "called_computations") or option.endswith(suffixes)


@functools.cache
def option_name(field: str) -> str:
    """Return the graph's name for a field of an options table: the TFLite name in snake case."""
    return re.sub("(?=[A-Z])", "_", _TFLITE_FIELDS.get(field, field)).lower()


@functools.cache
def _enum_names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if not name.startswith("_")}


class Table:
    """A flatbuffer table. An absent field reads as zero or as empty, and an absent table raises."""

    def __init__(self, content: bytes, at: int) -> None:
        import flatbuffers.table

        if not 0 < at < len(content) or not 0 <= at - struct.unpack_from("<i", content, at)[0] < len(content):
            raise ValueError("a table lies outside it")
        self._content, self._at, self._table = content, at, flatbuffers.table.Table(content, at)

    @classmethod
    def root(cls, content: bytes) -> Table:
        return cls(content, struct.unpack_from("<I", content)[0])

    def place(self, field: int) -> int:
        """Return where a field lies, if the table has it."""
        return self._at + self._offset(field)

    def has(self, field: int) -> bool:
        return bool(self._offset(field))

    def number(self, field: int, format: str) -> int:
        offset = self._offset(field)
        return struct.unpack_from(format, self._content, self._at + offset)[0] if offset else 0

    def table(self, field: int) -> Table:
        if not self.has(field):
            raise ValueError("a part of it is missing")
        return Table(self._content, self._table.Indirect(self.place(field)))

    def text(self, field: int) -> str:
        return self._text_at(self.place(field)) if self.has(field) else ""

    def tables(self, field: int) -> list[Table]:
        return [Table(self._content, self._table.Indirect(at)) for at in self.places(field, 4)]

    def texts(self, field: int) -> list[str]:
        return list(map(self._text_at, self.places(field, 4)))

    def sizes(self, field: int) -> list[int]:
        return [struct.unpack_from("<q", self._content, at)[0] for at in self.places(field, 8)]

    def _offset(self, field: int) -> int:
        return int(self._table.Offset(4 + 2 * field))

    def places(self, field: int, item_bytes: int) -> range:
        """Return where each item of a vector lies."""
        if not (offset := self._offset(field)):
            return range(0)
        start = self._table.Vector(offset)
        return range(start, start + item_bytes * self._table.VectorLen(offset), item_bytes)

    def _text_at(self, at: int) -> str:
        return str(self._table.String(at), "utf-8")
