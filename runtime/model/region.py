"""A region: some operators of one subgraph, cut out to run on their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from runtime.model.graph import ABSENT, Model, Operator, Subgraph, Tensor

# The one piece of metadata that changes what a kernel computes; the rest describes the whole graph.
_PRECISION_METADATA = "reduced_precision_support"


@dataclass(frozen=True, eq=False)
class Region:
    """What a backend compiles. Tensor indexes refer to `subgraph.tensors`."""

    model: Model
    subgraph: Subgraph
    operators: tuple[Operator, ...]
    inputs: tuple[int, ...]
    """The tensors that the operators read but do not produce, without constants or variables."""
    outputs: tuple[int, ...]

    @classmethod
    def around(cls, model: Model, subgraph: Subgraph, operators: Sequence[Operator]) -> Region:
        """Cut these operators out. The outputs are those needed outside, or all of a lone operator's."""
        inside = set(operators)
        produced = dict.fromkeys(tensor for operator in operators for tensor in operator.outputs)
        read = {i: subgraph.tensors[i] for operator in operators for i in operator.inputs if i != ABSENT}
        inputs = [i for i, t in read.items() if not (i in produced or t.is_constant or t.is_variable)]
        outputs = list(produced)
        if len(operators) > 1:
            users = subgraph.consumers
            outputs = [i for i in outputs if i in subgraph.outputs or not inside.issuperset(users.get(i, ()))]
        return cls(model, subgraph, tuple(operators), tuple(inputs), tuple(outputs))

    def as_model(self) -> tuple[Model, Mapping[int, int]]:
        """Return a model of these operators and the subgraphs they call, and old to new tensor indexes."""
        tensors = self.subgraph.tensors
        used = [*self.inputs, *self.outputs]
        for operator in self.operators:
            used += [i for i in (*operator.inputs, *operator.outputs, *operator.intermediates) if i != ABSENT]
        quantizations = [q for i in used if (q := tensors[i].quantization)]
        used += [i for quantization in quantizations for i in quantization.detail_tensors.values()]
        new_tensor = {old: new for new, old in enumerate(dict.fromkeys(used))}
        new_subgraph = {old: new for new, old in enumerate(self.model.subgraphs_under(self.operators), 1)}

        operators = tuple(_with_calls(op, new_subgraph).renumbered(new_tensor) for op in self.operators)
        inputs, outputs = (tuple(new_tensor[i] for i in ends) for ends in (self.inputs, self.outputs))
        kept = tuple(_with_detail_tensors(tensors[i], new_tensor) for i in new_tensor)
        subgraphs = [Subgraph(0, kept, operators, inputs, outputs)]
        for old, new in new_subgraph.items():
            called = self.model.subgraphs[old]
            body = tuple(_with_calls(operator, new_subgraph) for operator in called.operators)
            subgraphs.append(replace(called, index=new, operators=body))
        metadata = {key: value for key, value in self.model.metadata.items() if key == _PRECISION_METADATA}
        return Model(tuple(subgraphs), metadata=metadata, name=self.model.name), new_tensor


def _with_calls(operator: Operator, new_index: Mapping[int, int]) -> Operator:
    calls = {
        option: tuple(new_index[i] for i in target) if isinstance(target, tuple) else new_index[target]
        for option, target in operator.calls.items()
    }
    return replace(operator, calls=calls) if calls else operator


def _with_detail_tensors(tensor: Tensor, new_index: Mapping[int, int]) -> Tensor:
    quantization = tensor.quantization
    if quantization is None or not quantization.detail_tensors:
        return tensor
    renumbered = {name: new_index[i] for name, i in quantization.detail_tensors.items()}
    return replace(tensor, quantization=replace(quantization, detail_tensors=renumbered))
