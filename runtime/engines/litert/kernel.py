"""A region as a small .tflite model in an interpreter of its own."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress

import numpy as np

from runtime.engines.litert.interpreter import ENGINE_ERRORS, Interpreter, SubgraphRunner, may_be_static
from runtime.model.graph import Array
from runtime.model.region import Region
from runtime.model.state import State, VariableKey
from runtime.model.tflite_writer import write_tflite
from runtime.stepwise.backend import FixedCall, Kernel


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
        interpreter = Interpreter(write_tflite(model), threads=threads, use_xnnpack=use_xnnpack, timed=model)
        self.clock = interpreter.clock
        self._runner = SubgraphRunner(interpreter, subgraph, variables)
        self._invoke = interpreter.wrapper.Invoke
        self.output_shapes_vary = not may_be_static(subgraph)
        self._output_views: list[Array] = []

    def prepare(self) -> None:
        # Files may declare placeholder shapes inside the graph; `resize` brings the real ones.
        with suppress(*ENGINE_ERRORS):
            self._runner.allocate()
            self._bind_views()

    def resize(self, inputs: Sequence[Array]) -> None:
        shapes = [array.shape for array in inputs]
        if shapes != self._runner.shapes:
            self.fixed = None
            self._runner.allocate(shapes)
            self._bind_views()

    def load(self, inputs: Sequence[Array]) -> None:
        if self.fixed is None:
            self._inputs = inputs
        else:
            for position, view in enumerate(self.fixed.inputs):
                view[...] = inputs[position]

    def run(self) -> Sequence[Array]:
        if self.fixed is None:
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
            self.fixed, self._output_views = FixedCall(views[0], self._invoke), views[1]
