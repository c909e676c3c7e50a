"""All that differs between quantizing a LiteRT model and an ONNX one. Both classes have the same members."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from importlib.util import find_spec

from instrument import TensorKey, UsageError
from runtime.engines.onnxruntime.tapped import weighted_operators
from runtime.formats.loading import ModelSource
from runtime.graph.model import Model, OnnxFile, OnnxModel, Operator
from runtime.quantization import float_graph, litert, onnx_qdq
from runtime.quantization.errors import MissingQuantizerError, QuantizationError
from runtime.quantization.ranges import Range, ranges_by_name


def format_of(model: Model) -> LiteRTFormat | OnnxFormat:
    if isinstance(model, OnnxModel) and model.ort_numbering:
        raise QuantizationError(f"{model.name} is a .ort file; quantize the .onnx file that it was made from")
    return OnnxFormat(model, model.file) if isinstance(model, OnnxModel) else LiteRTFormat(model)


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

    def quantize(
        self, ranges: Mapping[TensorKey, Range], scheme: str, keep_float: Collection[int], float_io: bool
    ) -> bytes:
        """Return the content of the quantized file."""
        graph = float_graph.uniquely_named(float_graph.with_constants_folded(self.model))
        named = {} if scheme == "weight-only" else ranges_by_name(graph, ranges)
        return litert.quantize(graph, named, scheme=scheme, keep_float=keep_float, float_io=float_io)

    def quantizable_operators(self) -> list[Operator]:
        return [operator for _, operator in self.model.operators()]

    def loadable(self, origin: ModelSource) -> ModelSource:
        """Return what a Session should open to run this model, which was read from `origin`."""
        return float_graph.tflite_bytes(self.model)

    def size_bytes(self) -> int:
        return len(float_graph.tflite_bytes(self.model))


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

    def quantize(
        self, ranges: Mapping[TensorKey, Range], scheme: str, keep_float: Collection[int], float_io: bool
    ) -> bytes:
        operators = [op for op in self.quantizable_operators() if op.index not in keep_float]
        return onnx_qdq.quantize(self.model, self.file, ranges, operators)

    def quantizable_operators(self) -> list[Operator]:
        graph = self.model.subgraphs[0]
        return [
            op for op in weighted_operators(graph) if graph.tensors[op.inputs[1]].element_type == "float32"
        ]

    def loadable(self, origin: ModelSource) -> ModelSource:
        return origin

    def size_bytes(self) -> int:
        return self.file.size_bytes
