"""The `xnnpack` and `litert` backends."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from runtime.backends.base import Backend, Engine, Kernel
from runtime.backends.litert.engine import ModelEngine, engine_content
from runtime.backends.litert.interpreter import ENGINE_ERRORS, Interpreter
from runtime.backends.litert.kernel import RegionKernel
from runtime.formats.dialect import tflite_dialect
from runtime.formats.tflite_writer import write_tflite
from runtime.graph.model import ABSENT, Model, Subgraph
from runtime.graph.region import Region

if TYPE_CHECKING:
    from runtime.config import Config


class LiteRtBackend(Backend):
    """LiteRT's builtin kernels alone."""

    name = "litert"
    fuses = is_repeatable = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._threads = config.litert_threads or config.threads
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
            self._ships_custom[operator.type] = _is_resolved(region)
        return self._ships_custom[operator.type]

    def compile(self, region: Region) -> Kernel:
        return RegionKernel(region, threads=self._threads, use_xnnpack=False)

    def load(self, model: Model) -> Engine:
        return ModelEngine(model, threads=self._threads, use_xnnpack=False)

    def properties(self) -> Mapping[str, str]:
        import ai_edge_litert

        return {"litert": ai_edge_litert.__version__}


class XnnpackBackend(LiteRtBackend):
    """LiteRT as it comes: XNNPACK for the operators that it takes, builtin kernels for the rest."""

    name = "xnnpack"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._threads = config.xnnpack_threads or config.threads
        self._delegated: dict[Subgraph, set[int]] = {}

    def compile(self, region: Region) -> Kernel:
        if not region.inputs:  # XNNPACK cannot compute a constant
            return super().compile(region)
        # XNNPACK may take an operator alone that it declines in the whole graph, and would round differently.
        if region.subgraph not in self._delegated:
            self._delegated[region.subgraph] = _delegated_operators(region.model, region.subgraph)
        use_xnnpack = any(operator.index in self._delegated[region.subgraph] for operator in region.operators)
        return RegionKernel(region, threads=self._threads, use_xnnpack=use_xnnpack)

    def load(self, model: Model) -> Engine:
        return ModelEngine(model, threads=self._threads, use_xnnpack=True)


def _is_resolved(region: Region) -> bool:
    """LiteRT does not list the custom operators that it ships, so we try one."""
    try:
        Interpreter(write_tflite(region.as_model()[0]), threads=1, use_xnnpack=False).wrapper.AllocateTensors(
            0
        )
    except ENGINE_ERRORS as error:
        return not any(sign in str(error) for sign in ("unresolved custom op", "Select TensorFlow op"))
    return True


def _delegated_operators(model: Model, subgraph: Subgraph) -> set[int]:
    """The operators that XNNPACK takes when LiteRT runs the whole subgraph; all of them if LiteRT cannot."""
    try:
        if subgraph.index == 0 and model.content is not None:
            content = engine_content(model)
        else:
            whole = Region(model, subgraph, subgraph.operators, subgraph.inputs, subgraph.outputs)
            alone, _ = whole.as_model()
            content, subgraph = write_tflite(alone), alone.subgraphs[0]
        interpreter = Interpreter(content, threads=1, use_xnnpack=True)
        interpreter.wrapper.AllocateTensors(0)
    except ENGINE_ERRORS:
        return {operator.index for operator in subgraph.operators}
    return {index for part in interpreter.delegated_parts(subgraph) for index in part}
