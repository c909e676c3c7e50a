"""What quantizing needs to know of an ONNX model."""

from __future__ import annotations

from dataclasses import dataclass

from instrument import UsageError
from runtime.engines.onnxruntime.tapped import weighted_operators
from runtime.formats.loading import ModelSource
from runtime.graph.model import Model, OnnxFile, Operator
from runtime.quantization import onnx_qdq
from runtime.quantization.errors import QuantizationError
from runtime.quantization.recipe import Quantized, Recipe


@dataclass
class OnnxFormat:
    model: Model
    file: OnnxFile

    def check(self, scheme: str, float_io: bool, *, is_serving: bool = False) -> None:
        if is_serving:
            raise UsageError("an ONNX model cannot be quantized while it serves; use `optap quantize`")
        if any(operator.type in onnx_qdq.QUANTIZED_TYPES for _, operator in self.model.operators()):
            raise QuantizationError(f"{self.model.name} is already quantized; give its float original")
        if scheme != "int8" or not float_io:
            raise UsageError("an ONNX model can be quantized only to int8, with float inputs and outputs")

    def quantize(self, recipe: Recipe) -> Quantized:
        operators = [op for op in self.quantizable_operators() if (0, op.index) not in recipe.keep_float]
        return Quantized(onnx_qdq.quantize(self.model, self.file, recipe.ranges, operators))

    def quantizable_operators(self) -> list[Operator]:
        graph = self.model.subgraphs[0]
        return [
            op for op in weighted_operators(graph) if graph.tensors[op.inputs[1]].element_type == "float32"
        ]

    def loadable(self, origin: ModelSource) -> ModelSource:
        return origin

    def size_bytes(self) -> int:
        return self.file.size_bytes
