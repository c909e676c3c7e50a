"""Rewrites a subgraph one operator at a time, and tidies the model afterwards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from runtime.model.graph import ABSENT, Array, Model, Operator, Subgraph, Tensor


class Editor:
    """Starts with a subgraph's tensors, at their indexes, and with none of its operators."""

    def __init__(self, original: Subgraph) -> None:
        self.original = original
        self.tensors = list(original.tensors)
        self.operators: list[Operator] = []

    def add(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def variant(self, index: int, **changes: Any) -> int:
        """Add a computed tensor with the name and shape of another."""
        return self.add(replace(self.tensors[index], buffer=None, **changes))

    def convert(self, type: str, source: int, target: int) -> int:
        """Add a QUANTIZE or a DEQUANTIZE, and return its result."""
        self.operators.append(Operator(ABSENT, type, (source,), (target,)))
        return target

    def dequantized(self, index: int) -> int:
        target = self.variant(index, element_type="float32", quantization=None)
        return self.convert("DEQUANTIZE", index, target)

    def finished(self, **changes: Any) -> Subgraph:
        return replace(self.original, tensors=tuple(self.tensors), operators=tuple(self.operators), **changes)


def edited(model: Model, change: Callable[[Editor, Operator], Operator]) -> Model:
    """Return the model with each operator replaced by what `change` makes of it."""
    editors = [Editor(subgraph) for subgraph in model.subgraphs]
    for editor in editors:
        editor.operators = [change(editor, operator) for operator in editor.original.operators]
    return replace(model, subgraphs=tuple(editor.finished() for editor in editors))


def with_input(operator: Operator, position: int, tensor: int) -> Operator:
    inputs = operator.inputs
    return replace(operator, inputs=(*inputs[:position], tensor, *inputs[position + 1 :]))


def tidied(model: Model, subgraphs: Sequence[Subgraph], given: Model) -> Model:
    """Return `model` with rewritten subgraphs, and with the inputs and outputs named as in `given`.

    Unused tensors are dropped, equal constants are stored once, and of tensors with one name the first
    keeps it.
    """
    taken = {
        graph.tensors[index].name
        for graph in given.subgraphs
        for index in graph.inputs + graph.outputs
        if graph.index in given.entry_subgraphs
    }
    reserved = {tensor.name for graph in model.subgraphs for tensor in graph.tensors}
    buffers: dict[bytes, Array] = {}
    tidy = []
    for subgraph in map(_without_unused_tensors, subgraphs):
        names = {}
        if subgraph.index in given.entry_subgraphs:
            old = given.subgraphs[subgraph.index]
            ends = zip(subgraph.inputs + subgraph.outputs, old.inputs + old.outputs, strict=True)
            names = {new: old.tensors[index].name for new, index in ends}
        tensors = []
        for index, tensor in enumerate(subgraph.tensors):
            name = names[index] if index in names else _free_name(tensor.name, taken, reserved)
            buffer = tensor.buffer
            if buffer is not None and not tensor.is_variable:
                buffer = buffers.setdefault(buffer.tobytes(), buffer)
            tensors.append(replace(tensor, name=name, buffer=buffer))
        tidy.append(replace(subgraph, tensors=tuple(tensors)))
    signatures = []
    for signature in given.signatures:
        old, new = given.subgraphs[signature.subgraph], tidy[signature.subgraph]
        moved = dict(zip(old.outputs + old.inputs, new.outputs + new.inputs, strict=True))
        inputs = {name: moved[index] for name, index in signature.inputs.items()}
        outputs = {name: moved[index] for name, index in signature.outputs.items()}
        signatures.append(replace(signature, inputs=inputs, outputs=outputs))
    return replace(model, subgraphs=tuple(tidy), signatures=tuple(signatures), content=None)


def _free_name(wanted: str, taken: set[str], reserved: set[str]) -> str:
    name, number = wanted, 0
    while name in taken or (number and name in reserved):
        number += 1
        name = f"{wanted}#{number}"
    taken.add(name)
    return name


def _without_unused_tensors(subgraph: Subgraph) -> Subgraph:
    used = {*subgraph.inputs, *subgraph.outputs}
    for operator in subgraph.operators:
        used.update(operator.inputs, operator.outputs, operator.intermediates)
    numbers = {index: number for number, index in enumerate(sorted(used - {ABSENT}))}
    return replace(
        subgraph,
        tensors=tuple(subgraph.tensors[index] for index in numbers),
        operators=tuple(operator.renumbered(numbers) for operator in subgraph.operators),
        inputs=tuple(numbers[index] for index in subgraph.inputs),
        outputs=tuple(numbers[index] for index in subgraph.outputs),
    )
