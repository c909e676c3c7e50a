"""What quantizing needs to know of an ONNX model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from instrument import OptapError, TensorKey, UsageError
from runtime.model.graph import Model, OnnxFile, Operator
from runtime.model.loading import ModelSource
from runtime.quantization.errors import QuantizationError
from runtime.quantization.onnx.float_graph import FloatGraph, float_graph_of
from runtime.quantization.onnx.rewriting import Rewriting
from runtime.quantization.onnx.share import integer_share
from runtime.quantization.ranges import Range, is_usable, keyed_tensors
from runtime.quantization.recipe import IntegerShare, OperatorId, Quantized, Recipe

_QUANTIZED_TYPES = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulNBits")
_PER_CHANNEL_OPSET = 13
_DYNAMIC_OPSET = 11
_LARGEST_FILE_BYTES = 2**31 - 1


@dataclass
class OnnxFormat:
    model: Model
    file: OnnxFile
    _by_opset: dict[int, FloatGraph] = field(default_factory=dict, init=False, repr=False, compare=False)

    def check(self, scheme: str, float_io: bool, *, is_serving: bool = False) -> None:
        if is_serving:
            raise UsageError("an ONNX model cannot be quantized while it serves; use `optap quantize`")
        if any(operator.type in _QUANTIZED_TYPES for _, operator in self.model.operators()):
            raise QuantizationError(f"{self.model.name} is already quantized; give its float original")
        if scheme == "int16":
            raise UsageError(
                "an ONNX model has no int16 scheme; choose int8, dynamic, weight-only or float16"
            )
        if not float_io:
            raise UsageError("an ONNX model can be quantized only with float inputs and outputs")
        if self.file.size_bytes > _LARGEST_FILE_BYTES:
            raise QuantizationError(
                f"{self.model.name} is too large; only models below 2 GB can be quantized"
            )

    def quantize(self, recipe: Recipe) -> Quantized:
        ranges = self._named(recipe.ranges) if recipe.scheme == "int8" else {}
        rewriting = Rewriting(self._float_graph(recipe.scheme), recipe, ranges)
        if not rewriting.changed and not recipe.keep_float:
            raise QuantizationError(
                f"{self.model.name} has no MatMul, Conv, Gemm or embedding table with float32 weights"
            )
        return rewriting.quantized()

    def quantizable_ids(self, scheme: str) -> list[OperatorId]:
        """Return the operators whose weights the scheme changes. Those between them follow suit."""
        if scheme == "float16":
            return sorted(Rewriting(self._float_graph(scheme), Recipe(scheme, {}), {}).changed)
        return list(self._ids_with_8_bit_weights)

    def quantizable_operators(self) -> list[Operator]:
        graph = self.model.subgraphs[0]
        return [graph.operators[index] for subgraph, index in self._ids_with_8_bit_weights if subgraph == 0]

    def integer_share(self, content: bytes) -> IntegerShare:
        return integer_share(content)

    def loadable(self, origin: ModelSource) -> ModelSource:
        return origin

    def size_bytes(self) -> int:
        return self.file.size_bytes

    def _float_graph(self, scheme: str) -> FloatGraph:
        opset = _PER_CHANNEL_OPSET if scheme == "int8" else _DYNAMIC_OPSET
        try:
            if opset not in self._by_opset:
                self._by_opset[opset] = float_graph_of(self.file, opset)
            return self._by_opset[opset]
        except (OptapError, OSError):
            raise
        except Exception as error:  # onnx's inliner and converter share no base class for their errors
            raise QuantizationError(
                f"{self.model.name} cannot be brought to opset {opset} without local functions"
                f" ({' '.join(str(error).split())}); export it again with a newer opset"
            ) from error

    @cached_property
    def _ids_with_8_bit_weights(self) -> list[OperatorId]:
        return sorted(Rewriting(self._float_graph("weight-only"), Recipe("weight-only", {}), {}).changed)

    def _named(self, ranges: Mapping[TensorKey, Range]) -> dict[str, Range]:
        """Return the main graph's usable ranges, by the names of their tensors."""
        keyed = ((key, tensor) for key, tensor in keyed_tensors(self.model) if key.subgraph == 0)
        named = {t.name: ranges[key] for key, t in keyed if key in ranges and is_usable(*ranges[key])}
        if not named:
            raise QuantizationError(
                f"there is no usable range for {self.model.name}; record the ranges again"
            )
        return named
