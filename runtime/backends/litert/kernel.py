"""A region as a small .tflite model in an interpreter of its own."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress

import numpy as np

from runtime.backends.base import FixedCall, Kernel
from runtime.backends.litert.interpreter import ENGINE_ERRORS, Interpreter, SubgraphRunner
from runtime.formats.tflite_writer import write_tflite
from runtime.graph.model import Array, Subgraph
from runtime.graph.region import Region
from runtime.graph.state import State, VariableKey

_SHAPE_TYPES = ("int32", "int64")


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
        self._runner = SubgraphRunner(interpreter, subgraph, variables)
        self._invoke = interpreter.wrapper.Invoke
        self.output_shapes_vary = not _may_be_static(subgraph)
        self._input_views: list[Array] | None = None
        self._output_views: list[Array] = []

    def prepare(self) -> None:
        # Files may declare placeholder shapes inside the graph; `resize` brings the real ones.
        with suppress(*ENGINE_ERRORS):
            self._runner.allocate()
            self._bind_views()

    def resize(self, inputs: Sequence[Array]) -> None:
        shapes = [array.shape for array in inputs]
        if shapes != self._runner.shapes:
            self._input_views = self.fixed = None
            self._runner.allocate(shapes)
            self._bind_views()

    def load(self, inputs: Sequence[Array]) -> None:
        if self._input_views is None:
            self._inputs = inputs
        else:
            for position, view in enumerate(self._input_views):
                view[...] = inputs[position]

    def run(self) -> Sequence[Array]:
        if self._input_views is None:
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
            self._input_views, self._output_views = views
            self.fixed = FixedCall(views[0], self._invoke)


def _may_be_static(subgraph: Subgraph) -> bool:
    """Whether having memory once allocated proves that the tensors keep their place and shape in a run.

    LiteRT moves its arena in mid-run when it meets a size that depends on data, which we cannot see between
    two operators. And some kernels, RESHAPE for one, resize an output unannounced when a shape is an input.
    """
    first, *others = subgraph.operators
    return not (
        others
        or first.calls
        or first.is_custom
        or any(subgraph.tensors[i].dtype is None for i in (*subgraph.inputs, *subgraph.outputs))
        or any(subgraph.tensors[i].element_type in _SHAPE_TYPES for i in subgraph.inputs)
    )
