"""The flatbuffer schemas of the TFLite family, and a reader for the tables of any other schema."""

from __future__ import annotations

import functools
import importlib
import re
from dataclasses import dataclass
from typing import Any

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
    from ai_edge_litert import schema_py_generated

    return Dialect(b"TFL3", schema_py_generated)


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
