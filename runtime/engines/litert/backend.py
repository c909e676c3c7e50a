"""The `xnnpack` and `litert` backends. Their kernel is a region as a small model in its own interpreter."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from runtime.config.settings import Config
from runtime.engines.litert.interpreter import (
    ENGINE_ERRORS,
    Interpreter,
    LiteRtModel,
    SubgraphRunner,
    engine_content,
    may_be_static,
)
from runtime.model.flatbuffer import tflite_dialect
from runtime.model.graph import ABSENT, Array, Model, Subgraph
from runtime.model.region import Region
from runtime.model.state import State, VariableKey
from runtime.model.tflite_writer import write_tflite
from runtime.plans import WholeModel
from runtime.stepwise.backend import Backend, FixedCall, Kernel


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


class LiteRtBackend(Backend):
    """LiteRT's builtin kernels alone."""

    name = "litert"
    fuses = is_repeatable = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.threads = config.litert_thread_count(config.litert_threads)
        self._dialect = tflite_dialect()
        self._ships_custom: dict[str, bool] = {}

    def supports(self, region: Region) -> bool:
        (operator,) = region.operators
        tensors = [region.subgraph.tensors[i] for i in (*operator.inputs, *operator.outputs) if i != ABSENT]
        if any(self._dialect.value("TensorType", tensor.element_type.upper()) is None for tensor in tensors):
            return False
        if not operator.is_custom:
            return self._dialect.value("BuiltinOperator", operator.type) is not None
        if operator.type not in self._ships_custom:
            self._ships_custom[operator.type] = self._ships(region)
        return self._ships_custom[operator.type]

    def compile(self, region: Region) -> Kernel:
        return RegionKernel(region, threads=self.threads, use_xnnpack=False)

    def load(self, model: Model) -> WholeModel:
        return LiteRtModel(model, threads=self.threads, use_xnnpack=False)

    def properties(self) -> Mapping[str, str]:
        import ai_edge_litert

        return {"litert": ai_edge_litert.__version__}

    def _ships(self, custom: Region) -> bool:
        return _is_resolved(custom, use_xnnpack=False)


class XnnpackBackend(LiteRtBackend):
    """LiteRT as it comes: XNNPACK for the operators that it takes, builtin kernels for the rest."""

    name = "xnnpack"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.threads = config.litert_thread_count(config.xnnpack_threads)
        self._partitions: dict[Subgraph, dict[int, int]] = {}

    def compile(self, region: Region) -> Kernel:
        return RegionKernel(region, threads=self.threads, use_xnnpack=self.takes(region))

    def takes(self, region: Region) -> bool:
        """Whether XNNPACK runs any of it in the whole graph.

        It may take an operator alone that it declines there, and would then round differently.
        """
        if not region.inputs:  # XNNPACK cannot compute a constant
            return False
        partitions = self.partitions(region.model, region.subgraph)
        return any(operator.index in partitions for operator in region.operators)

    def partitions(self, model: Model, subgraph: Subgraph) -> Mapping[int, int]:
        """For the index of each operator that XNNPACK takes, the number of its partition."""
        if subgraph not in self._partitions:
            parts = enumerate(_delegated_parts(model, subgraph))
            self._partitions[subgraph] = {index: number for number, part in parts for index in part}
        return self._partitions[subgraph]

    def load(self, model: Model) -> WholeModel:
        return LiteRtModel(model, threads=self.threads, use_xnnpack=True)

    def _ships(self, custom: Region) -> bool:
        """XNNPACK has MediaPipe's custom operators, whose weights may be constant only in the whole graph."""
        regions = custom, _whole(custom.model, custom.subgraph)
        return super()._ships(custom) or any(_is_resolved(region, use_xnnpack=True) for region in regions)


def _whole(model: Model, subgraph: Subgraph) -> Region:
    return Region(model, subgraph, subgraph.operators, subgraph.inputs, subgraph.outputs)


def _is_resolved(region: Region, *, use_xnnpack: bool) -> bool:
    """LiteRT does not list the custom operators that it ships, so we try one."""
    try:
        interpreter = Interpreter(write_tflite(region.as_model()[0]), threads=1, use_xnnpack=use_xnnpack)
        interpreter.wrapper.AllocateTensors(0)
    except ENGINE_ERRORS as error:
        return not any(sign in str(error) for sign in ("unresolved custom op", "Select TensorFlow op"))
    return True


def _delegated_parts(model: Model, subgraph: Subgraph) -> list[set[int]]:
    """If LiteRT cannot run the whole subgraph, each operator is offered to XNNPACK alone."""
    try:
        if subgraph.index == 0 and model.content is not None:
            content = engine_content(model)
        else:
            alone, _ = _whole(model, subgraph).as_model()
            content, subgraph = write_tflite(alone), alone.subgraphs[0]
        interpreter = Interpreter(content, threads=1, use_xnnpack=True)
        interpreter.wrapper.AllocateTensors(0)
    except ENGINE_ERRORS:
        return [{operator.index} for operator in subgraph.operators]
    return interpreter.delegated_parts(subgraph)
