"""Checks that a model read from a file is one that the rest of the runtime can trust."""

from __future__ import annotations

import graphlib
import math

from runtime.errors import ModelError
from runtime.model.graph import ABSENT, Model, Subgraph

MAX_CALL_DEPTH = 64
MAX_RANK = 64


def validate(model: Model) -> None:
    """Raise ModelError unless every index is in range, constants are whole and no subgraph calls itself."""
    if not model.subgraphs:
        raise ModelError("it has no subgraph")
    for subgraph in model.subgraphs:
        _validate_subgraph(subgraph)
    for signature in model.signatures:
        if not 0 <= signature.subgraph < len(model.subgraphs):
            raise ModelError(f"signature {signature.key!r} names a subgraph that does not exist")
    _validate_calls(model)


def _validate_subgraph(subgraph: Subgraph) -> None:
    required, optional = [*subgraph.inputs, *subgraph.outputs], []
    for operator in subgraph.operators:
        required += operator.outputs
        optional += [*operator.inputs, *operator.intermediates]
    for tensor in subgraph.tensors:
        if len(tensor.shape) > MAX_RANK:
            raise ModelError(f"tensor {tensor.name!r} has more axes than the limit of {MAX_RANK}")
        if any(size < 0 for size in tensor.shape):
            raise ModelError(f"tensor {tensor.name!r} has a negative size")
        if tensor.quantization:
            required += tensor.quantization.detail_tensors.values()
        is_plain = tensor.sparsity is None
        if tensor.buffer is not None and tensor.dtype is not None and is_plain:
            needed_bytes = math.prod(tensor.shape) * tensor.dtype.itemsize
            if tensor.buffer.size < needed_bytes:
                raise ModelError(f"constant {tensor.name!r} has {tensor.buffer.size} of {needed_bytes} bytes")
    for index in required + [i for i in optional if i != ABSENT]:
        if not 0 <= index < len(subgraph.tensors):
            raise ModelError(f"subgraph {subgraph.index} uses tensor {index}, which does not exist")


def _validate_calls(model: Model) -> None:
    callees = {s.index: {i for op in s.operators for i in op.called_subgraphs} for s in model.subgraphs}
    for caller, called in callees.items():
        if missing := called - callees.keys():
            raise ModelError(f"subgraph {caller} calls subgraph {min(missing)}, which does not exist")
    depth: dict[int, int] = {}
    try:
        for index in graphlib.TopologicalSorter(callees).static_order():
            depth[index] = 1 + max((depth[callee] for callee in callees[index]), default=0)
    except graphlib.CycleError as error:
        raise ModelError(f"subgraph {error.args[1][0]} calls itself") from None
    if max(depth.values()) > MAX_CALL_DEPTH:
        raise ModelError(f"its subgraphs nest deeper than the limit of {MAX_CALL_DEPTH}")
