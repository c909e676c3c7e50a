"""What an operator's implementation declares, and what it is given to plan with."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from runtime.model.graph import ABSENT, Array, Operator, Shape, Tensor
from runtime.stepwise.numpy.arena import aligned_bytes

Step = Callable[[], object]
InputTensors = Sequence[Tensor | None]

FLOAT = ("float32",)
NUMBERS = ("float32", "int32", "int64")
ALL_TYPES = (*NUMBERS, "bool")


@dataclass(frozen=True)
class Implementation:
    """How one type of operator is run."""

    plan: Callable[[Node], None]
    """Asks for buffers and emits steps. It runs twice per plan and must ask for the same buffers."""
    input_counts: Collection[int] | None
    """The allowed numbers of inputs, or None for any number."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The options that it knows, with the schema's defaults."""
    types: Collection[str] = FLOAT
    """The element types of its tensors, other than those of `shape_inputs`."""
    shape_inputs: Collection[int] = ()
    """The positions of the integer inputs whose values `plan` reads."""
    optional_inputs: Collection[int] = ()
    state_inputs: Collection[int] = ()
    """The positions of the variable tensors that it updates."""
    activations: Collection[str] = ("NONE", "RELU", "RELU6", "RELU_N1_TO_1")
    accepts: Callable[[Mapping[str, Any], InputTensors], bool] = lambda options, inputs: True
    """Any further condition on the options and the inputs."""

    def options(self, operator: Operator) -> dict[str, Any]:
        return {**self.defaults, **operator.options}


class Memory(Protocol):
    """Where a node's buffers come from."""

    def tensor(self, index: int, shape: Shape) -> Array: ...

    def scratch(self, shape: Shape, dtype: DTypeLike) -> Array: ...

    def filled(self, shape: Shape, value: float) -> Array: ...


@dataclass
class Node:
    """One operator with inputs of known shapes. Every buffer is contiguous, so reshaping gives a view."""

    operator: Operator
    options: Mapping[str, Any]
    tensors: Sequence[Tensor]
    arrays: Mapping[int, Array]
    memory: Memory
    packed_weights: dict[tuple[Operator, int], Array]
    steps: list[Step]

    def has(self, position: int) -> bool:
        return position < len(self.operator.inputs) and self.operator.inputs[position] != ABSENT

    def __getitem__(self, position: int) -> Array:
        """Return an input. Only constants and shape inputs hold values before the steps run."""
        return self.arrays[self.operator.inputs[position]]

    @property
    def inputs(self) -> list[Array]:
        return [self.arrays[index] for index in self.operator.inputs]

    def is_constant(self, position: int) -> bool:
        return self.tensors[self.operator.inputs[position]].is_constant

    def integers(self, position: int) -> list[int]:
        """Return the values of a shape input as a flat list."""
        return [int(value) for value in self[position].flat]

    def output(self, shape: Sequence[int], position: int = 0) -> Array:
        return self.memory.tensor(self.operator.outputs[position], tuple(shape))

    def scratch(self, shape: Sequence[int], dtype: DTypeLike = np.float32) -> Array:
        """Return a buffer that other operators may reuse before and after this one."""
        return self.memory.scratch(tuple(shape), dtype)

    def filled(self, shape: Sequence[int], value: float) -> Array:
        """Return a float buffer that is filled once and that no other operator touches."""
        return self.memory.filled(tuple(shape), value)

    def emit(self, function: Callable[..., object], *arguments: Any, **keywords: Any) -> None:
        """Have every run make this call."""
        self.steps.append(partial(function, *arguments, **keywords))

    def copy(self, target: Array, source: Array) -> None:
        """Have every run copy `source`, broadcast if need be."""
        self.emit(target.__setitem__, ..., source)

    def packed(self, position: int, view: Array) -> Array:
        """Return a contiguous copy of `view`, which rearranges an input whatever the others' shapes are.

        A constant is copied once in the kernel's life, and anything else in each run.
        """
        if not self.is_constant(position):
            copy = self.scratch(view.shape, view.dtype)
            self.copy(copy, view)
            return copy
        key = self.operator, position
        if key not in self.packed_weights:
            self.packed_weights[key] = _aligned_copy(view)
        return self.packed_weights[key]

    def tiled(self, position: int, view: Array, shape: Sequence[int]) -> Array:
        """Return a contiguous copy of `view`, a rearranged input, broadcast to `shape`."""
        view = np.broadcast_to(view, shape)
        return _aligned_copy(view) if self.is_constant(position) else self.packed(position, view)


def _aligned_copy(array: Array) -> Array:
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
