"""The `numpy` backend: which operators it takes, and the kernel that runs a region of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from runtime.model.graph import ABSENT, Array, Operator, Tensor
from runtime.model.region import Region
from runtime.model.state import State, VariableKey
from runtime.stepwise.backend import Backend, Kernel
from runtime.stepwise.numpy.node import Implementation, InputTensors
from runtime.stepwise.numpy.operators import IMPLEMENTATIONS
from runtime.stepwise.numpy.program import Program, split_into_stages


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
        self._stages = [Program(part, self._variables, memory_planner) for part in split_into_stages(region)]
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
        if implementation is None or operator.is_custom or not operator.outputs:
            return False
        tensors = region.subgraph.tensors
        inputs = [None if index == ABSENT else tensors[index] for index in operator.inputs]
        outputs = [tensors[index] for index in operator.outputs]
        return (
            _takes_inputs(implementation, inputs)
            and all(_is_plain(tensor) and tensor.element_type in implementation.types for tensor in outputs)
            and _knows_options(implementation, operator)
            and implementation.accepts(implementation.options(operator), inputs)
        )

    def compile(self, region: Region) -> Kernel:
        return NumpyKernel(region, self.config.memory_planner)

    def properties(self) -> Mapping[str, str]:
        return {"numpy": np.__version__}


def _is_plain(tensor: Tensor, *, is_state: bool = False) -> bool:
    is_quantized = tensor.quantization is not None and tensor.element_type != "float32"
    return not is_quantized and tensor.sparsity is None and tensor.is_variable == is_state


def _takes_inputs(implementation: Implementation, inputs: InputTensors) -> bool:
    if implementation.input_counts is not None and len(inputs) not in implementation.input_counts:
        return False
    for position, tensor in enumerate(inputs):
        if tensor is None:
            if position not in implementation.optional_inputs:
                return False
            continue
        types = ("int32", "int64") if position in implementation.shape_inputs else implementation.types
        is_state = position in implementation.state_inputs
        if tensor.element_type not in types or not _is_plain(tensor, is_state=is_state):
            return False
    return bool(inputs)


def _knows_options(implementation: Implementation, operator: Operator) -> bool:
    """Check that every option the implementation ignores is unset (zero or empty in the schema)."""
    unread = [value for name, value in operator.options.items() if name not in implementation.defaults]
    return (
        not any(len(value) if isinstance(value, np.ndarray) else value for value in unread)
        and operator.options.get("fused_activation_function", "NONE") in implementation.activations
        and operator.options.get("padding", "SAME") in ("SAME", "VALID")
    )
