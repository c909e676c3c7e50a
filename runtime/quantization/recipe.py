"""What a file format's quantizer is asked for, and what it gives back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from instrument import TensorKey
from runtime.model.graph import Array
from runtime.quantization.ranges import Range

OperatorId = tuple[int, int]
"""An operator's subgraph, and its index there, in the user's float file."""

SCHEMES = ("int8", "int16", "weight-only", "dynamic", "float16")
SCHEMES_WITH_RANGES = ("int8", "int16")
"""The schemes that quantize activations ahead of time. The others need no recorded ranges."""


@dataclass(frozen=True)
class Recipe:
    """One way to quantize a model. Repairs and searches try variants of it."""

    scheme: str
    ranges: Mapping[TensorKey, Range]
    keep_float: frozenset[OperatorId] = frozenset()
    float_io: bool = True
    bias_shifts: Mapping[OperatorId, Array] = field(default_factory=dict)
    """For each output channel of an operator, a real number to add to its result, before any activation."""


class Quantized(NamedTuple):
    """A quantized file that has not been run yet."""

    content: bytes
    notes: tuple[str, ...] = ()
    """Sentences for the user about what had to be done to make it."""


class IntegerShare(NamedTuple):
    """How much of a quantized file is really integer."""

    operators: int
    """All operators but those that only convert between float and integer."""
    integer_operators: int
    """Those of them that compute in integers."""
    weight_bytes: int
    """The size of all weights, as the file stores them."""
    integer_weight_bytes: int
