"""Gives a model a way in to its resource variables, which LiteRT's Python API cannot reach."""

from __future__ import annotations

from dataclasses import dataclass, replace

from runtime.model.graph import Model, Operator, Subgraph, Tensor
from runtime.model.state import ResourceKey, resource_variables


@dataclass(frozen=True)
class ExposedResources:
    """`model` has no CALL_ONCE, which would undo a value written before the first run."""

    model: Model
    initializers: list[int]
    """The subgraphs that CALL_ONCE ran."""
    accessors: dict[ResourceKey, tuple[int, int]]
    """For each variable, a subgraph that returns it and one that assigns it."""


def expose_resources(model: Model) -> ExposedResources:
    initializers = [op.called_subgraphs[0] for _, op in model.operators() if op.type == "CALL_ONCE"]
    subgraphs = [
        replace(subgraph, operators=tuple(op for op in subgraph.operators if op.type != "CALL_ONCE"))
        for subgraph in model.subgraphs
    ]
    accessors = {}
    for key, (handle, value) in resource_variables(model).items():
        assert value is not None
        tensors = Tensor("handle", "resource", ()), replace(value, buffer=None)
        handle = replace(handle, index=0, outputs=(0,))
        reader, writer = accessors[key] = len(subgraphs), len(subgraphs) + 1
        subgraphs += [
            Subgraph(reader, tensors, (handle, Operator(1, "READ_VARIABLE", (0,), (1,))), (), (1,)),
            Subgraph(writer, tensors, (handle, Operator(1, "ASSIGN_VARIABLE", (0, 1), ())), (1,), ()),
        ]
    exposed = replace(model, subgraphs=tuple(subgraphs), content=None)
    return ExposedResources(exposed, list(dict.fromkeys(initializers)), accessors)
