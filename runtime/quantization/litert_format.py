"""What quantizing needs to know of a LiteRT model."""

from __future__ import annotations

from dataclasses import dataclass
from importlib.util import find_spec

from runtime.formats.loading import ModelSource
from runtime.graph.model import Model, Operator
from runtime.quantization import float_graph, litert
from runtime.quantization.errors import MissingQuantizerError
from runtime.quantization.ranges import ranges_by_name
from runtime.quantization.recipe import Quantized, Recipe


@dataclass
class LiteRTFormat:
    model: Model

    def check(self, scheme: str, float_io: bool, *, is_serving: bool = False) -> None:
        """Raise unless the model can be quantized in this way."""
        if find_spec("litert_quantizer") is None:
            raise MissingQuantizerError(
                "quantizing needs litert-quantizer; run: pip install litert-quantizer"
            )
        float_graph.refuse_quantized(self.model)

    def quantize(self, recipe: Recipe) -> Quantized:
        graph = float_graph.uniquely_named(float_graph.with_constants_folded(self.model))
        named = {} if recipe.scheme == "weight-only" else ranges_by_name(graph, recipe.ranges)
        return Quantized(
            litert.quantize(
                graph, named, scheme=recipe.scheme, keep_float=recipe.keep_float, float_io=recipe.float_io
            )
        )

    def quantizable_operators(self) -> list[Operator]:
        return [operator for _, operator in self.model.operators()]

    def loadable(self, origin: ModelSource) -> ModelSource:
        """Return what a Session should open to run this model, which was read from `origin`."""
        return float_graph.tflite_bytes(self.model)

    def size_bytes(self) -> int:
        return len(float_graph.tflite_bytes(self.model))
