"""A region as a small .tflite model in an interpreter of its own."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress

import numpy as np

from runtime.backends.base import FixedCall, Kernel
from runtime.backends.litert.context import Context, why_layout_is_unknown
from runtime.backends.litert.inputs import InputMemory
from runtime.backends.litert.interpreter import ENGINE_ERRORS, Interpreter, SubgraphRunner, may_be_static
from runtime.formats.tflite_writer import write_tflite
from runtime.graph.model import Array
from runtime.graph.region import Region
from runtime.graph.state import State, VariableKey


class RegionKernel(Kernel):
    """Reads and writes the interpreter's own memory where that cannot move, and copies otherwise."""

    def __init__(self, region: Region, *, threads: int, use_xnnpack: bool) -> None:
        model, new_index = region.as_model()
        subgraph = model.subgraphs[0]
        variables: dict[Hashable, int] = {
            VariableKey(region.subgraph.index, old): new
            for old, new in new_index.items()
            if subgraph.tensors[new].is_variable
        }
        interpreter = Interpreter(write_tflite(model), threads=threads, use_xnnpack=use_xnnpack)
        self._context = None if why_layout_is_unknown() else Context(interpreter.wrapper)
        self._input_tensors = subgraph.inputs
        self._runner = SubgraphRunner(interpreter, subgraph, variables)
        self._invoke = interpreter.wrapper.Invoke
        self.output_shapes_vary = not may_be_static(subgraph)
        self._input_memory: InputMemory | None = None
        self._output_views: list[Array] = []

    def prepare(self) -> None:
        # Files may declare placeholder shapes inside the graph; `resize` brings the real ones.
        with suppress(*ENGINE_ERRORS):
            self._runner.allocate()
            self._bind_views()

    def resize(self, inputs: Sequence[Array]) -> None:
        shapes = [array.shape for array in inputs]
        if shapes != self._runner.shapes:
            if self._input_memory:
                self._input_memory.give_back()
            self._input_memory = self.fixed = None
            self._runner.allocate(shapes)
            self._bind_views()

    def load(self, inputs: Sequence[Array]) -> None:
        if self._input_memory is None:
            self._inputs = inputs
        else:
            self._input_memory.load(inputs)

    def run(self) -> Sequence[Array]:
        if self._input_memory is None:
            return self._runner.run(self._inputs)
        self._invoke()
        return self._output_views

    def read_state(self) -> State:
        return self._runner.read_state()

    def write_state(self, state: State) -> None:
        self._runner.write_state(state)

    def _bind_views(self) -> None:
        self.backend = "xnnpack" if self._runner.interpreter.delegate_boundaries() else "litert"
        views = None if self.output_shapes_vary else self._runner.views()
        if views is None:
            self.output_shapes_vary = True
        elif all(isinstance(view, np.ndarray) for side in views for view in side):  # a scalar comes as a copy
            self._input_memory = InputMemory(self._input_tensors, views[0], self._context)
            self._output_views = views[1]
            self.fixed = FixedCall(views[0], self._invoke, self._input_memory.borrow)
