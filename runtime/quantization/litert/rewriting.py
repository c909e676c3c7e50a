"""Rewrites a LiteRT subgraph to compute in int8 or int16.

A tensor stays at its index in the type that its operator makes. Each reader, and each output of the
subgraph, then asks for the form that it needs, so no reader can change what another one gets.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from runtime.model.graph import ABSENT, Operator, Subgraph
from runtime.quantization.litert import kernels
from runtime.quantization.litert.editing import Editor, with_input
from runtime.quantization.litert.kernels import Scaling
from runtime.quantization.litert.plan import Plan
from runtime.quantization.litert.scales import Grid, channel_scales, per_channel, symmetric_grid

_LARGEST_GAIN = 100
"""Kernels fail if one step of an operand is over 128 steps of the result, or 256 for some of them."""
_BIASES = {"int8": ("int32", 2.0**30), "int16": ("int64", 2.0**40)}
"""For each scheme, the biases' type, and the most steps that leave room for the sum of products."""


class IntegerRewriter:
    def __init__(self, subgraph: Subgraph, plan: Plan, scheme: str) -> None:
        self.widened: list[Operator] = []
        """The layers that were given a wider weight scale so that their bias fits."""
        self._subgraph, self._plan, self._type = subgraph, plan, scheme
        self._editor = Editor(subgraph)
        self._grids: dict[int, Grid] = {}
        self._forms: dict[tuple[int, Grid | None], int] = {}

    def rewritten(self, float_io: bool) -> Subgraph:
        subgraph, ranges = self._subgraph, self._plan.ranges
        for index in () if float_io else subgraph.inputs:
            if index in ranges:
                self._make_integer(index, self._own_grid(index))
        for operator in subgraph.operators:
            if operator in self._plan.integer:
                operator = self._integer_operator(operator)
            else:
                operator = replace(operator, inputs=tuple(self._form(i, None) for i in operator.inputs))
            self._editor.operators.append(operator)
        outputs = tuple(
            self._form(index, None if float_io or index not in ranges else self._own_grid(index))
            for index in subgraph.outputs
        )
        return self._editor.finished(outputs=outputs)

    def _own_grid(self, index: int, least_scale: float = 0.0) -> Grid:
        return self._grids.get(index) or Grid.covering(self._plan.ranges[index], self._type, least_scale)

    def _make_integer(self, index: int, grid: Grid) -> None:
        tensors = self._editor.tensors
        tensors[index] = replace(tensors[index], element_type=self._type, quantization=grid.quantization())
        self._grids[index] = grid

    def _form(self, index: int, grid: Grid | None) -> int:
        """Return a tensor with these values on this grid, or in float for None."""
        if grid == self._grids.get(index):
            return index
        if (index, grid) not in self._forms:
            self._forms[index, grid] = self._converted(index, grid)
        return self._forms[index, grid]

    def _converted(self, index: int, grid: Grid | None) -> int:
        editor, own = self._editor, self._grids.get(index)
        tensor = editor.tensors[index]
        if grid is None:
            return editor.dequantized(index)
        if tensor.is_constant and tensor.data is not None:
            return editor.add(grid.constant(tensor.name, tensor.data))
        if own and not 1 / _LARGEST_GAIN < own.scale / grid.scale < _LARGEST_GAIN:
            index = self._form(index, None)
        target = editor.variant(index, element_type=self._type, quantization=grid.quantization())
        return editor.convert("QUANTIZE", index, target)

    def _integer_operator(self, operator: Operator) -> Operator:
        kernel = kernels.KERNELS[operator.type]
        positions = range(len(operator.inputs))[kernel.operands]
        grids = [self._operand_grid(operator, position) for position in positions]
        scales = [grid.scale for grid in grids]
        if operator.type in kernels.LAYERS:
            operator, weight_scale = self._with_integer_weights(operator, scales[0])
            scales.append(weight_scale)
        result = self._result_grid(operator, grids[0], scales)
        for position, grid in zip(positions, grids, strict=True):
            operator = with_input(operator, position, self._form(operator.inputs[position], grid))
        for index in operator.outputs:
            self._make_integer(index, result)
        options = {**operator.options, "pot_scale_int16": False, "asymmetric_quantize_inputs": False}
        return replace(operator, options=options)

    def _operand_grid(self, operator: Operator, position: int) -> Grid:
        index = operator.inputs[position]
        if kernels.KERNELS[operator.type].scaling is Scaling.JOINED:
            return self._own_grid(operator.outputs[0])
        if operator.type == "BATCH_MATMUL" and (values := self._subgraph.tensors[index].data) is not None:
            return symmetric_grid(values, self._type)
        return self._own_grid(index)

    def _result_grid(self, operator: Operator, operand: Grid, scales: list[float]) -> Grid:
        match kernels.KERNELS[operator.type].scaling:
            case Scaling.KEPT | Scaling.AVERAGED | Scaling.JOINED:
                return operand
            case Scaling.FIXED if self._type == "int16":
                return Grid(*kernels.FIXED_INT16_SCALE, self._type)
            case Scaling.FIXED:
                return Grid(*kernels.FIXED_INT8_SCALES[operator.type], self._type)
            case Scaling.LINEAR:
                step = max(scales[:1] if operator.type == "PRELU" else scales)
            case Scaling.PRODUCT:
                step = max(scales) ** 2 if operator.type == "SQUARED_DIFFERENCE" else math.prod(scales)
            case Scaling.FREE:
                step = 0.0
        return self._own_grid(operator.outputs[0], step / _LARGEST_GAIN)

    def _with_integer_weights(self, operator: Operator, input_scale: float) -> tuple[Operator, float]:
        """Return the layer with its own integer weights and bias, and the widest of the weights' scales."""
        editor, (axis, bias_position) = self._editor, kernels.LAYERS[operator.type]
        weights, bias = editor.tensors[operator.inputs[kernels.WEIGHTS_POSITION]], kernels.bias_of(operator)
        assert weights.data is not None
        scales = channel_scales(weights.data, axis)
        if bias != ABSENT and (values := editor.tensors[bias].data) is not None:
            name, values = editor.tensors[bias].name, values.astype(np.float64).reshape(-1)
        else:
            name, values = f"{weights.name}#bias", np.zeros(scales.size)
        bias_type, most_steps = _BIASES[self._type]
        needed = (np.abs(values) / (input_scale * most_steps)).astype(np.float32)
        if (needed > scales).any():
            self.widened.append(operator)
            scales = np.maximum(scales, needed)
        stored = per_channel(weights.name, weights.data, scales, axis)
        operator = with_input(operator, kernels.WEIGHTS_POSITION, editor.add(stored))
        stored = per_channel(name, values, scales * np.float32(input_scale), 0, bias_type)
        return with_input(operator, bias_position, editor.add(stored)), float(scales.max(initial=0))
