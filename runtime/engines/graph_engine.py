"""What the engines have in common whose model optap reads as a graph."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence

from runtime.engines.base import Engine
from runtime.engines.description import BackendDescription, ModelDescription, OperatorDescription
from runtime.inputs.signature import signatures_of
from runtime.model.describing import as_dot
from runtime.model.graph import Model
from runtime.stepwise.planning import OperatorKey


class GraphEngine(Engine):
    notes: Sequence[str] = ()

    def __init__(self, model: Model) -> None:
        self.model = model
        self.signatures = signatures_of(model)

    def describe(self) -> ModelDescription:
        model, names, operators = self.model, self._backend_names(), []
        for subgraph, op in model.operators():
            shapes = [subgraph.tensors[i].shape_signature or subgraph.tensors[i].shape for i in op.outputs]
            name, backend = subgraph.operator_name(op), names.get((subgraph.index, op.index), "runtime")
            operators.append(OperatorDescription(subgraph.index, op.index, op.type, name, backend, shapes))
        quantized = sum(bool(t.quantization) for subgraph in model.subgraphs for t in subgraph.tensors)
        facts = {
            "subgraphs": len(model.subgraphs),
            "operators": len(operators),
            "quantized_tensors": quantized,
        }
        return ModelDescription(
            model.name, model.hash, operators, self._describe_backends(), facts, self.notes
        )

    def as_dot(self, *, with_constants: bool) -> str:
        return as_dot(self.model, self._backend_names(), with_constants=with_constants)

    def _weights_bytes(self, backend: str) -> int:
        names = self._backend_names()
        weights = {
            subgraph.tensors[i]
            for subgraph, operator in self.model.operators()
            if names.get((subgraph.index, operator.index)) == backend
            for i in operator.inputs
            if i >= 0 and i not in subgraph.producers and i not in subgraph.inputs
        }
        return sum(tensor.size_bytes for tensor in weights)

    @abstractmethod
    def _backend_names(self) -> Mapping[OperatorKey, str]:
        """Say where each operator is placed. The runtime itself runs those that are left out."""

    @abstractmethod
    def _describe_backends(self) -> list[BackendDescription]: ...
