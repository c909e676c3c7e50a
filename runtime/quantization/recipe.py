"""What a file format's quantizer is asked for, with which ranges, and what it gives back or raises."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from instrument import OptapError, TensorInfo, TensorKey
from runtime.model.graph import Array, Model, Tensor

Range = tuple[float, float]
_MOST_LISTED = 8
_RECORD_AGAIN = "record them on this model with `optap calibrate`"

OperatorId = tuple[int, int]
"""An operator's subgraph, and its index there, in the user's float file."""
SCHEMES = ("int8", "int16", "weight-only", "dynamic", "float16")
SCHEMES_WITH_RANGES = ("int8", "int16")
"""The schemes that quantize activations ahead of time. The others need no recorded ranges."""


class QuantizationError(OptapError, ValueError):
    """The model cannot be quantized with these ranges and settings."""


class CrashError(QuantizationError):
    """The sandbox's process died during a call."""


class CancelledError(Exception):
    """Unwinds the background thread of quantization on a device. It never reaches a caller."""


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


def is_usable(low: float, high: float) -> bool:
    return -math.inf < low <= high < math.inf


def keyed_tensors(model: Model) -> Iterator[tuple[TensorKey, Tensor]]:
    """Yield every subgraph input and operator output, with the key under which its range is recorded."""
    for subgraph in model.subgraphs:
        for position, index in enumerate(subgraph.inputs):
            yield TensorKey(0, subgraph.index, position, TensorInfo.INPUT), subgraph.tensors[index]
        for operator in subgraph.operators:
            for position, index in enumerate(operator.outputs):
                yield TensorKey(0, subgraph.index, operator.index, position), subgraph.tensors[index]


def ranges_of_model(
    model: Model, ranges: Mapping[TensorKey, Range], hashes: Mapping[int, str]
) -> dict[TensorKey, Range]:
    """Pick this model's ranges from a recording of one or more models, by hash or else by structure."""
    positions = [position for position, hash in hashes.items() if hash == model.hash] if hashes else [0]
    if not positions:
        raise QuantizationError(f"the ranges come from another model than {model.name}; {_RECORD_AGAIN}")
    own = {key._replace(model=0): bounds for key, bounds in ranges.items() if key.model == positions[0]}
    if strangers := own.keys() - dict(keyed_tensors(model)).keys():
        key = min(strangers)
        raise QuantizationError(
            f"the ranges come from another model: {model.name} has no such"
            f" {'input' if key.position < 0 else 'operator'} as {key.index} in subgraph {key.subgraph};"
            f" {_RECORD_AGAIN}"
        )
    return own


def ranges_by_name(model: Model, ranges: Mapping[TensorKey, Range]) -> dict[str, Range]:
    """Return each computed float tensor's range by its unique name. Raise if one is missing or unusable."""
    named = {}
    for key, tensor in keyed_tensors(model):
        if tensor.element_type != "float32":
            continue
        if key not in ranges and 0 not in tensor.shape:
            raise QuantizationError(
                f"there is no range for tensor {tensor.name!r} in subgraph {key.subgraph};"
                " record with inputs that reach it, in every signature (with --append) and branch"
            )
        low, high = named[tensor.name] = ranges.get(key, (0.0, 0.0))
        if not is_usable(low, high):
            raise QuantizationError(
                f"tensor {tensor.name!r} has the unusable range {low:g} to {high:g}; record the ranges again"
            )
    return named


def uniquely_named(model: Model) -> Model:
    """Append its index to each empty or repeated tensor name, since quantizers address tensors by name."""
    taken = {""}
    subgraphs = []
    for subgraph in model.subgraphs:
        tensors = []
        for index, tensor in enumerate(subgraph.tensors):
            name = tensor.name
            while name in taken:
                name += f"#{subgraph.index}.{index}"
            taken.add(name)
            tensors.append(replace(tensor, name=name))
        subgraphs.append(replace(subgraph, tensors=tuple(tensors)))
    return replace(model, subgraphs=tuple(subgraphs), content=None)


def operator_numbers(ids: Iterable[OperatorId]) -> list[str]:
    """Return each operator as the user knows it, in order."""
    return [f"{index} of subgraph {graph}" if graph else str(index) for graph, index in sorted(set(ids))]


def listed(ids: Iterable[OperatorId]) -> str:
    """Name the first few of some operators in a note, as in "operators 3, 5"."""
    names = operator_numbers(ids)
    rest = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return f"operator{'s' * (len(names) > 1)} {', '.join(names[:_MOST_LISTED])}{rest}"
