"""Binds operators to buffers in an arena, for one set of input shapes.

Where shapes depend on values, a region is cut into stages that can each be planned before they run.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from runtime.model.graph import ABSENT, Array, Operator
from runtime.model.region import Region
from runtime.stepwise.numpy.arena import allocate
from runtime.stepwise.numpy.node import Node, PackedWeights
from runtime.stepwise.numpy.operators import IMPLEMENTATIONS


class Program:
    """Operators whose shapes all follow from their inputs. Call `resize`, `load` and `run`, in that order.

    Its outputs never share memory with its inputs.
    """

    def __init__(self, region: Region, variables: Mapping[int, Array], memory_planner: str) -> None:
        self.region = region
        deciding = {index for operator in region.operators for index in _shape_tensors(operator)}
        self.shape_inputs = [position for position, index in enumerate(region.inputs) if index in deciding]
        self.arena_bytes = 0
        self._known = {**_constants(region), **variables}
        self._memory_planner = memory_planner
        self._packed_weights: PackedWeights = {}
        self._planned_for: list[object] | None = None

    def resize(self, inputs: Sequence[Array]) -> None:
        """Plan anew, unless the last plan fits these inputs. It stays if planning fails."""
        key: list[object] = [array.shape for array in inputs]
        for position in self.shape_inputs:
            key.append(inputs[position].tobytes())
        if key != self._planned_for:
            _, survey = self._plan(inputs, None)
            buffers, arena_bytes = allocate(survey.blocks, self._memory_planner)
            self._inputs, bound = self._plan(inputs, buffers)
            self._outputs = [bound.arrays[index] for index in self.region.outputs]
            self._steps, self.arena_bytes, self._planned_for = bound.steps, arena_bytes, key

    def load(self, inputs: Sequence[Array]) -> None:
        for position, buffer in enumerate(self._inputs):
            buffer[...] = inputs[position]

    def run(self) -> list[Array]:
        with np.errstate(all="ignore"):
            for step in self._steps:
                step()
        return self._outputs

    def _plan(self, inputs: Sequence[Array], buffers: Sequence[Array] | None) -> tuple[list[Array], Node]:
        """Return the inputs' buffers, and the node that has planned every operator."""
        node, indexes = Node(self.region, self._packed_weights, buffers), self.region.inputs
        fed = [node.tensor(index, array.shape) for index, array in zip(indexes, inputs, strict=True)]
        node.arrays |= self._known | {indexes[i]: np.array(inputs[i]) for i in self.shape_inputs}
        node.plan(IMPLEMENTATIONS)
        return fed, node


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
