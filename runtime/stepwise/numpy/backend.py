"""The `numpy` backend: which operators it takes, and the kernel that runs a region of them.

Where shapes depend on values, a region is cut into stages that can each be planned before they run.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from runtime.model.graph import ABSENT, Array, Operator
from runtime.model.region import Region
from runtime.model.state import State, VariableKey
from runtime.stepwise.backend import Backend, Kernel
from runtime.stepwise.numpy.arena import allocate
from runtime.stepwise.numpy.node import Node, PackedWeights
from runtime.stepwise.numpy.operators import IMPLEMENTATIONS


class NumpyKernel(Kernel):
    """Plans in `resize`, or, if shapes depend on values, stage by stage in `run` as those become known."""

    def __init__(self, region: Region, memory_planner: str) -> None:
        self._region = region
        tensors = region.subgraph.tensors
        self._variables = {
            index: np.zeros(tensors[index].shape, tensors[index].dtype)
            for operator in region.operators
            for index in operator.inputs
            if index != ABSENT and tensors[index].is_variable
        }
        self._stages = [_Stage(part, self._variables, memory_planner) for part in _split_into_stages(region)]
        self.output_shapes_vary = any(stage.shape_inputs for stage in self._stages)

    @property
    def arena_bytes(self) -> int:
        """The memory planned for tensors and scratch space at the latest shapes. Weights are not in it."""
        return sum(stage.arena_bytes for stage in self._stages)

    def prepare(self) -> None:
        declared = [self._region.subgraph.tensors[index] for index in self._region.inputs]
        # Files may declare placeholder shapes inside the graph; `resize` brings the real ones.
        with suppress(ValueError, IndexError, MemoryError):
            self.resize([np.empty(tensor.shape, tensor.dtype) for tensor in declared])

    def resize(self, inputs: Sequence[Array]) -> None:
        if not self.output_shapes_vary:
            self._stages[0].resize(inputs)

    def load(self, inputs: Sequence[Array]) -> None:
        if not self.output_shapes_vary:
            self._stages[0].load(inputs)
        elif len(self._stages) == 1:
            self._inputs = inputs
        else:
            # An input may be an output of the last run, which one stage overwrites before another reads it.
            self._inputs = [np.array(array) for array in inputs]

    def run(self) -> Sequence[Array]:
        if not self.output_shapes_vary:
            return self._stages[0].run()
        values = dict(zip(self._region.inputs, self._inputs, strict=True))
        for stage in self._stages:
            inputs = [values[index] for index in stage.region.inputs]
            stage.resize(inputs)
            stage.load(inputs)
            values.update(zip(stage.region.outputs, stage.run(), strict=True))
        return [values[index] for index in self._region.outputs]

    def read_state(self) -> State:
        return {self._key(index): value.copy() for index, value in self._variables.items()}

    def write_state(self, state: State) -> None:
        for index, value in self._variables.items():
            if self._key(index) in state:
                value[...] = state[self._key(index)]

    def _key(self, tensor: int) -> VariableKey:
        return VariableKey(self._region.subgraph.index, tensor)


class NumpyBackend(Backend):
    """Runs float32 operators, and the integer and boolean ones that compute shapes and masks."""

    name = "numpy"
    fuses = is_repeatable = True

    def supports(self, region: Region) -> bool:
        (operator,) = region.operators
        implementation = IMPLEMENTATIONS.get(operator.type)
        if implementation is None or operator.is_custom:
            return False
        return implementation.can_run(operator, region.subgraph.tensors)

    def compile(self, region: Region) -> Kernel:
        return NumpyKernel(region, self.config.memory_planner)

    def properties(self) -> Mapping[str, str]:
        return {"numpy": np.__version__}


class _Stage:
    """Operators whose shapes all follow from their inputs, bound to buffers in an arena.

    Call `resize`, `load` and `run`, in that order. Its outputs never share memory with its inputs.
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


def _split_into_stages(region: Region) -> list[Region]:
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
