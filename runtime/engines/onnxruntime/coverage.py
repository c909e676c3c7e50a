"""Finds which of the file's nodes each optimised kernel does the work of."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from runtime.graph.model import Operator, Subgraph


class Coverage:
    """The evidence is tensor names: a kernel covers the nodes between its inputs and its outputs."""

    def __init__(self, source: Subgraph, surviving_names: Collection[str]) -> None:
        self._source = source
        self._places = {tensor.name: place for place, tensor in enumerate(source.tensors)}
        self._surviving = {self._places[name] for name in surviving_names if name in self._places}
        self._claimed: set[int] = set()

    def claim(self, inputs: Sequence[str], outputs: Sequence[str]) -> list[Operator]:
        """The nodes, in the file's order, that no kernel has yet. Empty if a tensor is not the file's."""
        if any(name not in self._places for name in (*inputs, *outputs)):
            return []
        results = {self._places[name] for name in outputs}
        reached = {self._places[name] for name in inputs}
        covered = []
        for operator in self._ancestors(results):
            # A node that none of the inputs reaches was folded into a constant.
            if reached.intersection(operator.inputs) or results.intersection(operator.outputs):
                reached.update(operator.outputs)
                covered.append(operator)
        self._claimed.update(operator.index for operator in covered)
        return covered

    def _ancestors(self, results: Collection[int]) -> list[Operator]:
        found: dict[int, Operator] = {}
        pending = list(results)
        while pending:
            operator = self._source.producers.get(pending.pop())
            if operator and operator.index not in found and operator.index not in self._claimed:
                found[operator.index] = operator
                pending += [tensor for tensor in operator.inputs if tensor not in self._surviving]
        return [found[index] for index in sorted(found)]
