"""What an operator's implementation declares, and what it is given to plan with."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from runtime.model.graph import ABSENT, Array, Operator, Tensor
from runtime.model.region import Region
from runtime.stepwise.numpy.arena import Block, aligned_bytes

PackedWeights = dict[tuple[Operator, int], Array]
InputTensors = Sequence[Tensor | None]

FLOAT = ("float32",)
NUMBERS = ("float32", "int32", "int64")
ALL_TYPES = (*NUMBERS, "bool")
_WINDOW_SIZES = "stride_", "dilation_", "filter_"


@dataclass(frozen=True)
class Implementation:
    """How one type of operator is run."""

    plan: Callable[[Node], None]
    """Asks for buffers and emits steps. It runs twice per plan and must ask for the same buffers."""
    input_counts: Collection[int] | None
    """The allowed numbers of inputs, or None for any number. Inputs beyond the least number are optional."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The options that it knows, with the schema's defaults."""
    types: Collection[str] = FLOAT
    """The element types of its tensors, other than those of `shape_inputs`."""
    shape_inputs: Collection[int] = ()
    """The positions of the integer inputs whose values `plan` reads."""
    absent_inputs: Collection[int] = ()
    """The positions of the inputs that it cannot use, which the model must leave out."""
    state_inputs: Collection[int] = ()
    """The positions of the variable tensors that it updates."""
    activations: Collection[str] = ("NONE", "RELU", "RELU6", "RELU_N1_TO_1")
    accepts: Callable[[Mapping[str, Any], InputTensors], bool] = lambda options, inputs: True
    """Any further condition on the options and the inputs."""

    def options(self, operator: Operator) -> dict[str, Any]:
        return {**self.defaults, **operator.options}

    def can_run(self, operator: Operator, tensors: Sequence[Tensor]) -> bool:
        inputs = [None if index == ABSENT else tensors[index] for index in operator.inputs]
        return (
            bool(inputs and operator.outputs)
            and self._takes_inputs(inputs)
            and all(_is_plain(tensors[index], self.types) for index in operator.outputs)
            and self._knows_options(operator)
            and self.accepts(self.options(operator), inputs)
        )

    def _takes_inputs(self, inputs: InputTensors) -> bool:
        counts = self.input_counts or [len(inputs)]
        for position, tensor in enumerate(inputs):
            types = ("int32", "int64") if position in self.shape_inputs else self.types
            if tensor is None:
                if position < min(counts) and position not in self.absent_inputs:
                    return False
            elif position in self.absent_inputs or not _is_plain(
                tensor, types, position in self.state_inputs
            ):
                return False
        return len(inputs) in counts

    def _knows_options(self, operator: Operator) -> bool:
        """Check that every option that it ignores is unset (zero or empty in the schema)."""
        options = self.options(operator)
        unread = [value for name, value in options.items() if name not in self.defaults]
        return (
            not any(len(value) if isinstance(value, np.ndarray) else value for value in unread)
            and options.get("fused_activation_function", "NONE") in self.activations
            and options.get("padding", "SAME") in ("SAME", "VALID")
            and all(options[name] > 0 for name in self.defaults if name.startswith(_WINDOW_SIZES))
        )


def _is_plain(tensor: Tensor, types: Collection[str], is_state: bool = False) -> bool:
    is_quantized = tensor.quantization is not None and tensor.element_type != "float32"
    is_dense = not is_quantized and tensor.sparsity is None
    return is_dense and tensor.element_type in types and tensor.is_variable == is_state


class Node:
    """The operator being planned, with inputs of known shapes. `plan` moves it through a whole region.

    Every buffer is contiguous, so reshaping gives a view. Without `buffers`, it only lists the `blocks` that
    the operators ask for.
    """

    operator: Operator
    options: Mapping[str, Any]

    def __init__(
        self, region: Region, packed_weights: PackedWeights, buffers: Sequence[Array] | None
    ) -> None:
        self.arrays: dict[int, Array] = {}
        self.blocks: list[Block] = []
        self.steps: list[Callable[[], object]] = []
        self._operators, self._tensors = region.operators, region.subgraph.tensors
        self._packed_weights = packed_weights
        self._buffers = buffers
        self._step, self._end = 0, len(region.operators)
        self._last_read = {i: step for step, operator in enumerate(region.operators) for i in operator.inputs}
        self._last_read.update(dict.fromkeys((*region.inputs, *region.outputs), self._end))

    def plan(self, implementations: Mapping[str, Implementation]) -> None:
        """Have each operator emit its steps. What the region reads must be in `arrays` by now."""
        for step, operator in enumerate(self._operators):
            implementation = implementations[operator.type]
            self._step, self.operator, self.options = step, operator, implementation.options(operator)
            implementation.plan(self)

    def has(self, position: int) -> bool:
        return position < len(self.operator.inputs) and self.operator.inputs[position] != ABSENT

    def __getitem__(self, position: int) -> Array:
        """Return an input. Only constants and shape inputs hold values before the steps run."""
        return self.arrays[self.operator.inputs[position]]

    @property
    def inputs(self) -> list[Array]:
        return [self.arrays[index] for index in self.operator.inputs]

    def is_constant(self, position: int) -> bool:
        return self._tensors[self.operator.inputs[position]].is_constant

    def integers(self, position: int) -> list[int]:
        """Return the values of a shape input as a flat list."""
        return [int(value) for value in self[position].flat]

    def tensor(self, index: int, shape: Sequence[int]) -> Array:
        """Return the buffer of a tensor, which is kept until its last reader has run."""
        last_step = self._last_read.get(index, self._step)
        self.arrays[index] = self._take(shape, self._tensors[index].element_type, self._step, last_step)
        return self.arrays[index]

    def output(self, shape: Sequence[int], position: int = 0) -> Array:
        return self.tensor(self.operator.outputs[position], shape)

    def scratch(self, shape: Sequence[int], dtype: DTypeLike = np.float32) -> Array:
        """Return a buffer that other operators may reuse before and after this one."""
        return self._take(shape, dtype, self._step, self._step)

    def filled(self, shape: Sequence[int], value: float) -> Array:
        """Return a float buffer that is filled once and that no other operator touches."""
        array = self._take(shape, np.float32, 0, self._end)
        if self._buffers is not None:
            array.fill(value)
        return array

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
        if key not in self._packed_weights:
            self._packed_weights[key] = _aligned_copy(view)
        return self._packed_weights[key]

    def tiled(self, position: int, view: Array, shape: Sequence[int]) -> Array:
        """Return a contiguous copy of `view`, a rearranged input, broadcast to `shape`."""
        view = np.broadcast_to(view, shape)
        return _aligned_copy(view) if self.is_constant(position) else self.packed(position, view)

    def _take(self, shape: Sequence[int], dtype: DTypeLike, first_step: int, last_step: int) -> Array:
        self.blocks.append(Block(math.prod(shape) * np.dtype(dtype).itemsize, first_step, last_step))
        if self._buffers is None:
            return np.empty(shape, dtype)  # never touched, so it costs only address space
        return self._buffers[len(self.blocks) - 1].view(dtype).reshape(shape)


def _aligned_copy(array: Array) -> Array:
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
