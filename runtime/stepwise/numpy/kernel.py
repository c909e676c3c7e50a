"""A region run by numpy."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from runtime.model.graph import ABSENT, Array
from runtime.model.region import Region
from runtime.model.state import State, VariableKey
from runtime.stepwise.backend import Kernel
from runtime.stepwise.numpy.program import Program
from runtime.stepwise.numpy.stage import Stage, split_into_stages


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
        self._stages = [Stage(part, self._variables, memory_planner) for part in split_into_stages(region)]
        self.output_shapes_vary = any(stage.shape_inputs for stage in self._stages)
        self._program: Program | None = None

    @property
    def arena_bytes(self) -> int:
        """The memory planned for tensors and scratch space at the latest shapes. Weights are not in it."""
        return sum(stage.program.arena_bytes for stage in self._stages if stage.program)

    def prepare(self) -> None:
        declared = [self._region.subgraph.tensors[index] for index in self._region.inputs]
        # Files may declare placeholder shapes inside the graph; `resize` brings the real ones.
        with suppress(ValueError, IndexError, MemoryError):
            self.resize([np.empty(tensor.shape, tensor.dtype) for tensor in declared])

    def resize(self, inputs: Sequence[Array]) -> None:
        if self.output_shapes_vary:
            return
        self._program = self._stages[0].program_for(inputs)

    def load(self, inputs: Sequence[Array]) -> None:
        if self._program is not None:
            _fill(self._program, inputs)
        elif len(self._stages) == 1:
            self._inputs = inputs
        else:
            # An input may be an output of the last run, which one stage overwrites before another reads it.
            self._inputs = [np.array(array) for array in inputs]

    def run(self) -> Sequence[Array]:
        if self._program is not None:
            self._program.run()
            return self._program.outputs
        values = dict(zip(self._region.inputs, self._inputs, strict=True))
        for stage in self._stages:
            inputs = [values[index] for index in stage.region.inputs]
            program = stage.program_for(inputs)
            _fill(program, inputs)
            program.run()
            values.update(zip(stage.region.outputs, program.outputs, strict=True))
        return [values[index] for index in self._region.outputs]

    def read_state(self) -> State:
        return {self._key(index): value.copy() for index, value in self._variables.items()}

    def write_state(self, state: State) -> None:
        for index, value in self._variables.items():
            if self._key(index) in state:
                value[...] = state[self._key(index)]

    def _key(self, tensor: int) -> VariableKey:
        return VariableKey(self._region.subgraph.index, tensor)


def _fill(program: Program, inputs: Sequence[Array]) -> None:
    for position, buffer in enumerate(program.inputs):
        buffer[...] = inputs[position]
