"""Computes at prepare the operators whose inputs are all constant."""

from __future__ import annotations

from dataclasses import replace

from runtime.model.graph import ABSENT, Model, Subgraph, Tensor
from runtime.model.region import Region
from runtime.model.state import has_side_effects
from runtime.stepwise.placement import Placement


def fold_constants(model: Model, placement: Placement) -> Model:
    """Return the model with constant operators replaced by their results. No index changes."""
    subgraphs = tuple(_fold(model, subgraph, placement) for subgraph in model.subgraphs)
    return replace(model, subgraphs=subgraphs)


def _fold(model: Model, subgraph: Subgraph, placement: Placement) -> Subgraph:
    tensors = list(subgraph.tensors)
    kept = []
    for operator in subgraph.operators:
        is_constant = all(tensors[i].is_constant for i in operator.inputs if i != ABSENT)
        is_foldable = is_constant and all(tensors[i].dtype is not None for i in operator.outputs)
        if not is_foldable or has_side_effects(operator):
            kept.append(operator)
            continue
        # A view of the tensors as they stand, without copying the list for each operator.
        so_far = Subgraph(subgraph.index, tensors, (operator,), (), operator.outputs)
        region = Region(model, so_far, (operator,), (), operator.outputs)
        kernel = placement[subgraph.index, operator.index].compile(region)
        kernel.prepare()
        for index, value in zip(operator.outputs, kernel(()), strict=True):
            tensors[index] = Tensor.constant(tensors[index].name, value, tensors[index].quantization)
    if len(kept) == len(subgraph.operators):
        return subgraph
    return replace(subgraph, tensors=tuple(tensors), operators=tuple(kept))
