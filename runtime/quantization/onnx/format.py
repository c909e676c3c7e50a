"""What quantizing needs to know of an ONNX model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from instrument import OptapError, TensorKey, UsageError
from runtime.model.graph import Model, OnnxFile
from runtime.model.loading import ModelSource
from runtime.model.onnx_reader import all_graphs
from runtime.quantization.onnx.float_graph import FloatGraph, float_graph_of
from runtime.quantization.onnx.rewriting import Rewriting
from runtime.quantization.recipe import (
    IntegerShare,
    OperatorId,
    QuantizationError,
    Quantized,
    Range,
    Recipe,
    is_usable,
    keyed_tensors,
)

_QUANTIZING_TYPES = ("QuantizeLinear", "DynamicQuantizeLinear")
_INTEGER_TYPES = ("MatMulInteger", "ConvInteger")
_FLOAT_RESULT_TYPES = ("MatMul", "Gemm")
_ACTIVATION_TYPES = ("Relu", "Clip")

_QUANTIZED_TYPES = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulNBits")
_PER_CHANNEL_OPSET = 13
_DYNAMIC_OPSET = 11
_LARGEST_FILE_BYTES = 2**31 - 1


@dataclass
class OnnxFormat:
    model: Model
    file: OnnxFile
    _by_opset: dict[int, FloatGraph] = field(default_factory=dict, init=False, repr=False, compare=False)

    def check(self, scheme: str, float_io: bool) -> None:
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
        like = scheme if scheme == "float16" else "weight-only"  # all others change the same weights
        return sorted(Rewriting(self._float_graph(like), Recipe(like, {}), {}).changed)

    def quantizable_indexes(self) -> set[int]:
        return {index for subgraph, index in self.quantizable_ids("weight-only") if subgraph == 0}

    def integer_share(self, content: bytes) -> IntegerShare:
        import onnx

        graphs = list(all_graphs(onnx.load_model_from_string(content).graph))
        stored = {t.name: t for graph in graphs for t in graph.initializer}
        types = {name: onnx.helper.tensor_dtype_to_np_dtype(t.data_type) for name, t in stored.items()}
        eight_bit = {name for name, dtype in types.items() if dtype.name in ("int8", "uint8")}
        nodes = [node for graph in graphs for node in graph.node]
        dequantized = {node.input[0] for node in nodes if node.op_type == "DequantizeLinear"}
        settings = {
            name for node in nodes if node.op_type.endswith("uantizeLinear") for name in node.input[1:]
        }
        sizes = {
            name: math.prod(t.dims) * types[name].itemsize
            for name, t in stored.items()
            if name not in settings
        }
        integer_bytes = sum(size for name, size in sizes.items() if name in eight_bit or name in dequantized)
        float_bytes = sum(size for name, size in sizes.items() if types[name].kind == "f")
        verdicts = list(_verdicts(nodes, set(stored), eight_bit))
        return IntegerShare(len(verdicts), sum(verdicts), integer_bytes + float_bytes, integer_bytes)

    def source(self) -> ModelSource:
        return self.file.path if self.file.path and self.file.data_files else self.file.read()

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

    def _named(self, ranges: Mapping[TensorKey, Range]) -> dict[str, Range]:
        """Return the main graph's usable ranges, by the names of their tensors."""
        keyed = ((key, tensor) for key, tensor in keyed_tensors(self.model) if key.subgraph == 0)
        named = {t.name: ranges[key] for key, t in keyed if key in ranges and is_usable(*ranges[key])}
        if not named:
            raise QuantizationError(
                f"there is no usable range for {self.model.name}; record the ranges again"
            )
        return named


def _verdicts(nodes: list[Any], constants: set[str], integers: set[str]) -> Iterator[bool]:
    """Yield whether it is integer, for each node that does more than convert or compute a constant."""
    rounded = {node.input[0] for node in nodes if node.op_type == "QuantizeLinear"}
    rounded |= {n.input[0] for n in nodes if n.op_type in _ACTIVATION_TYPES and n.output[0] in rounded}
    on_grid = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    row_indices: set[str] = set()
    converting: set[str] = set()
    fused: set[str] = set()
    for node in nodes:
        kind, inputs = node.op_type, [name for name in node.input if name]
        if kind == "Constant" or (inputs and constants.issuperset(inputs)):
            constants.update(node.output)
        elif kind in _INTEGER_TYPES or (kind == "Gather" and inputs[0] in integers):
            converting.update(node.output)
            row_indices.add(inputs[1])
            yield True
        elif kind in _QUANTIZING_TYPES:
            converting.update(node.output[1:])
        elif kind in ("Cast", "Mul") and inputs[0] in converting:
            converting.update(node.output if kind == "Cast" or inputs[1] in converting else ())
        elif kind == "Gather" and inputs[1] in row_indices and node.output[0].endswith("/scale"):
            continue
        elif kind != "DequantizeLinear" and not (kind in _ACTIVATION_TYPES and inputs[0] in fused):
            data = inputs[:1] if kind in ("Reshape", "Squeeze", "Unsqueeze", "Slice") else inputs
            gives_integers = kind in _FLOAT_RESULT_TYPES or rounded.issuperset(node.output)
            is_integer = bool(data) and on_grid.issuperset(data) and gives_integers
            fused.update(rounded.intersection(node.output) if is_integer else ())
            yield is_integer
