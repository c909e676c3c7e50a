"""Binds operators to buffers in an arena, for one set of input shapes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from runtime.model.graph import ABSENT, Array, Operator, Shape
from runtime.model.region import Region
from runtime.stepwise.numpy.arena import Block, allocate
from runtime.stepwise.numpy.node import Node, Step
from runtime.stepwise.numpy.operators import IMPLEMENTATIONS


class Program:
    """A planned region: fill `inputs`, call `run`, read `outputs`. The two never share memory."""

    def __init__(
        self,
        region: Region,
        shapes: Sequence[Shape],
        known: Mapping[int, Array],
        packed_weights: dict[tuple[Operator, int], Array],
        memory_planner: str,
    ) -> None:
        """`known` holds the constants, the variables, and the inputs whose values decide shapes."""
        survey = _Pass(region, known, None)
        survey.plan(shapes, packed_weights)
        buffers, self.arena_bytes = allocate(survey.blocks, memory_planner)
        bound = _Pass(region, known, buffers)
        self.inputs, self._steps = bound.plan(shapes, packed_weights)
        self.outputs = [bound.arrays[index] for index in region.outputs]

    def run(self) -> None:
        with np.errstate(all="ignore"):
            for step in self._steps:
                step()


class _Pass:
    """Plans every operator. Without `buffers`, it only records which blocks they ask for."""

    def __init__(self, region: Region, known: Mapping[int, Array], buffers: Sequence[Array] | None) -> None:
        self._region = region
        self._known = known
        self._buffers = buffers
        self._step = 0
        self._end = len(region.operators)
        self._last_read = {i: step for step, operator in enumerate(region.operators) for i in operator.inputs}
        self._last_read.update(dict.fromkeys((*region.inputs, *region.outputs), self._end))
        self.arrays: dict[int, Array] = {}
        self.blocks: list[Block] = []

    def plan(
        self, shapes: Sequence[Shape], packed_weights: dict[tuple[Operator, int], Array]
    ) -> tuple[list[Array], list[Step]]:
        """Return the input buffers and the steps of a run."""
        inputs = [self.tensor(index, shape) for index, shape in zip(self._region.inputs, shapes, strict=True)]
        self.arrays.update(self._known)
        tensors = self._region.subgraph.tensors
        steps: list[Step] = []
        for step, operator in enumerate(self._region.operators):
            self._step = step
            implementation = IMPLEMENTATIONS[operator.type]
            options = implementation.options(operator)
            implementation.plan(Node(operator, options, tensors, self.arrays, self, packed_weights, steps))
        return inputs, steps

    def tensor(self, index: int, shape: Shape) -> Array:
        dtype = np.dtype(self._region.subgraph.tensors[index].element_type)
        self.arrays[index] = self._take(shape, dtype, self._step, self._last_read.get(index, self._step))
        return self.arrays[index]

    def scratch(self, shape: Shape, dtype: DTypeLike) -> Array:
        return self._take(shape, np.dtype(dtype), self._step, self._step)

    def filled(self, shape: Shape, value: float) -> Array:
        array = self._take(shape, np.dtype(np.float32), 0, self._end)
        if self._buffers is not None:
            array.fill(value)
        return array

    def _take(self, shape: Shape, dtype: np.dtype[Any], first_step: int, last_step: int) -> Array:
        self.blocks.append(Block(math.prod(shape) * dtype.itemsize, first_step, last_step))
        if self._buffers is None:
            return np.empty(shape, dtype)  # never touched, so it costs only address space
        return self._buffers[len(self.blocks) - 1].view(dtype).reshape(shape)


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
