"""Which backend runs which operator."""

from __future__ import annotations

from collections.abc import Sequence

from runtime.backends.base import Backend
from runtime.errors import ModelError
from runtime.executors.host_kernels import HOST_OPERATORS
from runtime.graph.model import Model
from runtime.graph.region import Region

OperatorKey = tuple[int, int]
"""A subgraph's index and an operator's."""

Placement = dict[OperatorKey, Backend]
"""Control flow and variables are not in it: they go with the engine, or the runtime runs them."""


def place(model: Model, backends: Sequence[Backend]) -> Placement:
    """Each operator goes to the first backend that supports it. ModelError names those that none does."""
    placement: Placement = {}
    missing: dict[str, None] = {}
    for subgraph, operator in model.operators():
        if operator.type in HOST_OPERATORS:
            continue
        region = Region.around(model, subgraph, [operator])
        if backend := next((backend for backend in backends if backend.supports(region)), None):
            placement[subgraph.index, operator.index] = backend
        else:
            missing[f"{'custom ' * operator.is_custom}operator {operator.type}"] = None
    if missing:
        names = ", ".join(backend.name for backend in backends)
        raise ModelError(f"{model.name} needs the {', '.join(missing)}, which no backend has (tried {names})")
    return placement
