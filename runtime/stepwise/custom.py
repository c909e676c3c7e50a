"""Users' Python kernels for custom operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from runtime.config.settings import Config
from runtime.model.graph import ABSENT, Array
from runtime.model.region import Region
from runtime.stepwise.backend import Backend, Kernel

CustomKernel = Callable[[list[Array], bytes], Array | Sequence[Array]]


class CustomBackend(Backend):
    name = "custom"

    def __init__(self, config: Config, kernels: Mapping[str, CustomKernel]) -> None:
        super().__init__(config)
        self._kernels = kernels

    def supports(self, region: Region) -> bool:
        return region.operators[0].is_custom and region.operators[0].type in self._kernels

    def compile(self, region: Region) -> Kernel:
        return _PythonKernel(region, self._kernels[region.operators[0].type])


class _PythonKernel(Kernel):
    output_shapes_vary = True

    def __init__(self, region: Region, function: CustomKernel) -> None:
        self._region = region
        self._function = function

    def run(self) -> Sequence[Array]:
        (operator,), tensors = self._region.operators, self._region.subgraph.tensors
        given = dict(zip(self._region.inputs, self._inputs, strict=True))
        # Copies, because the function may keep them and the kernel before may free its memory.
        given = {index: np.array(array) for index, array in given.items()}
        inputs = [np.asarray(given.get(i, tensors[i].data)).view() for i in operator.inputs if i != ABSENT]
        for array in inputs:
            array.flags.writeable = False
        result = self._function(inputs, operator.custom_options)
        outputs = [np.array(array) for array in (result if isinstance(result, list | tuple) else [result])]
        for array, tensor in zip(outputs, (tensors[i] for i in operator.outputs), strict=False):
            if array.dtype != tensor.dtype:
                raise ValueError(
                    f"its kernel gave {array.dtype} for {tensor.name!r}, a {tensor.element_type}"
                )
        return outputs
