"""The `numpy` backend."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from runtime.model.graph import ABSENT, Operator, Tensor
from runtime.model.region import Region
from runtime.stepwise.backend import Backend, Kernel
from runtime.stepwise.numpy.kernel import NumpyKernel
from runtime.stepwise.numpy.node import Implementation, Inputs
from runtime.stepwise.numpy.operators import IMPLEMENTATIONS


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


def _takes_inputs(implementation: Implementation, inputs: Inputs) -> bool:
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
