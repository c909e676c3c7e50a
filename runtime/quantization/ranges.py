"""Checks that recorded ranges belong to a model, and gives them its tensors' names."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from instrument import TensorInfo, TensorKey
from runtime.model.graph import Model, Tensor
from runtime.quantization.errors import QuantizationError

Range = tuple[float, float]

_RECORD_AGAIN = "record them on this model with `optap calibrate`"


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
                " record with inputs that reach it, in every signature and branch"
            )
        low, high = named[tensor.name] = ranges.get(key, (0.0, 0.0))
        if not is_usable(low, high):
            raise QuantizationError(
                f"tensor {tensor.name!r} has the unusable range {low:g} to {high:g}; record the ranges again"
            )
    return named
