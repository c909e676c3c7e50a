"""Cuts a region where shapes depend on values, into stages that can each be planned before they run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from runtime.model.graph import ABSENT, Array, Operator
from runtime.model.region import Region
from runtime.stepwise.numpy.operators import IMPLEMENTATIONS
from runtime.stepwise.numpy.program import Program


class Stage:
    """Operators whose shapes all follow from the stage's inputs, and their latest plan."""

    def __init__(self, region: Region, variables: Mapping[int, Array], memory_planner: str) -> None:
        self.region = region
        deciding = {index for operator in region.operators for index in _shape_tensors(operator)}
        self.shape_inputs = [position for position, index in enumerate(region.inputs) if index in deciding]
        self.program: Program | None = None
        self._known = {**_constants(region), **variables}
        self._memory_planner = memory_planner
        self._packed_weights: dict[tuple[Operator, int], Array] = {}
        self._planned_for: list[object] = []

    def program_for(self, inputs: Sequence[Array]) -> Program:
        """Return the last program, or plan a new one if it does not fit these inputs."""
        key: list[object] = [array.shape for array in inputs]
        for position in self.shape_inputs:
            key.append(inputs[position].tobytes())
        if self.program is None or key != self._planned_for:
            known = self._known | {self.region.inputs[i]: np.array(inputs[i]) for i in self.shape_inputs}
            shapes = [array.shape for array in inputs]
            self.program = Program(self.region, shapes, known, self._packed_weights, self._memory_planner)
            self._planned_for = key
        return self.program


def split_into_stages(region: Region) -> list[Region]:
    """Cut the region before each operator that takes a shape from a tensor of the current stage."""
    groups: list[list[Operator]] = [[]]
    produced: set[int] = set()
    for operator in region.operators:
        if not produced.isdisjoint(_shape_tensors(operator)):
            groups.append([])
            produced.clear()
        groups[-1].append(operator)
        produced.update(operator.outputs)
    if len(groups) == 1:
        return [region]
    stages: list[Region] = []
    needed = set(region.outputs)
    for group in reversed(groups):
        inputs = Region.around(region.model, region.subgraph, group).inputs
        outputs = tuple(index for operator in group for index in operator.outputs if index in needed)
        stages.append(Region(region.model, region.subgraph, tuple(group), inputs, outputs))
        needed.update(inputs)
    return stages[::-1]


def _shape_tensors(operator: Operator) -> list[int]:
    positions = IMPLEMENTATIONS[operator.type].shape_inputs
    return [index for position, index in enumerate(operator.inputs) if position in positions]


def _constants(region: Region) -> dict[int, Array]:
    read = {i: region.subgraph.tensors[i] for op in region.operators for i in op.inputs if i != ABSENT}
    return {i: np.require(tensor.data, requirements="A") for i, tensor in read.items() if tensor.is_constant}
