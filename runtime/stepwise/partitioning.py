"""Cuts a subgraph into the groups of operators that are compiled together, in an order that can be run."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from runtime.model.graph import Operator, Subgraph
from runtime.model.state import has_side_effects
from runtime.stepwise.backend import Backend
from runtime.stepwise.placement import Placement

Partitioner = Callable[[Subgraph, Placement], list[list[Operator]]]


def single_operators(subgraph: Subgraph, placement: Placement) -> list[list[Operator]]:
    return [[operator] for operator in subgraph.operators]


def neighbours(subgraph: Subgraph, placement: Placement) -> list[list[Operator]]:
    """Group operators that are adjacent in the file and share a fusing backend."""
    groups = itertools.groupby(subgraph.operators, lambda op: _fusing_backend(subgraph, op, placement) or op)
    return [list(group) for _, group in groups]


def branches(subgraph: Subgraph, placement: Placement) -> list[list[Operator]]:
    """Group chains on one backend with no fork or join, so that independent ones can run in parallel."""
    chains: list[list[Operator]] = []
    ending_at: dict[Operator, list[Operator]] = {}
    for operator in subgraph.operators:
        producers = {subgraph.producers[i] for i in operator.inputs if i in subgraph.producers}
        before = producers.pop() if len(producers) == 1 else None
        backend = _fusing_backend(subgraph, operator, placement)
        if (
            before in ending_at
            and before is not None
            and backend is not None
            and backend is _fusing_backend(subgraph, before, placement)
            and not (has_side_effects(operator) or has_side_effects(before))
            and all(user is operator for i in before.outputs for user in subgraph.consumers.get(i, ()))
        ):
            chain = ending_at.pop(before)
        else:
            chain = []
            chains.append(chain)
        chain.append(operator)
        ending_at[operator] = chain
    return chains


def _fusing_backend(subgraph: Subgraph, operator: Operator, placement: Placement) -> Backend | None:
    backend = placement.get((subgraph.index, operator.index))
    return backend if backend and backend.fuses else None
