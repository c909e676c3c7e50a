"""Writes the graph as a .tflite file."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import flatbuffers
import numpy as np

from runtime.errors import ModelError
from runtime.model.flatbuffer import ENUM_OPTIONS, EXTENDED_OPCODE, OPTION_UNIONS, option_name, tflite_dialect
from runtime.model.graph import Array, Model, Operator, Quantization, Subgraph, Tensor

_SCHEMA_VERSION = 3
_BUFFER_ALIGNMENT_BYTES = 16


def write_tflite(model: Model, *, description: str = "") -> bytes:
    """Encode the model with its indexes unchanged. Raise ModelError if the format cannot hold it.

    This is all that an engine needs. A file for the user comes from `shipping.write_replacement`.
    """
    return _Writer().write(model, description)


class _AlignedBuffer:
    """Stands in for the schema's BufferT, which aligns weights to four bytes where kernels expect sixteen."""

    def __init__(self, schema: Any, data: Array) -> None:
        self._table = schema.BufferT(data)
        self.size_bytes = data.size

    def Pack(self, builder: Any) -> Any:
        builder.Prep(_BUFFER_ALIGNMENT_BYTES, self.size_bytes)
        return self._table.Pack(builder)


class _Writer:
    def __init__(self) -> None:
        self._dialect = tflite_dialect()
        self._schema = self._dialect.schema
        self._buffers: list[_AlignedBuffer] = []
        self._buffer_indexes: dict[int, int] = {}
        self._opcodes: dict[tuple[str, bool, int], int] = {}

    def write(self, model: Model, description: str) -> bytes:
        schema = self._schema
        file = schema.ModelT(version=_SCHEMA_VERSION, description=description or None)
        file.subgraphs = [self._subgraph(subgraph) for subgraph in model.subgraphs]
        file.signatureDefs = [
            schema.SignatureDefT(self._names(s.inputs), self._names(s.outputs), s.key, s.subgraph)
            for s in model.signatures
        ]
        file.metadata = [
            schema.MetadataT(name, self._buffer(np.frombuffer(value, np.uint8)))
            for name, value in model.metadata.items()
        ]
        file.operatorCodes = [self._opcode(*key) for key in self._opcodes]
        file.buffers = [schema.BufferT(), *self._buffers]
        size_bytes = sum(buffer.size_bytes for buffer in self._buffers) + 4096
        if size_bytes >= flatbuffers.Builder.MAX_BUFFER_SIZE:
            raise ModelError(
                f"its {size_bytes / 2**30:.1f} GiB of weights are over the limit of 2 GiB for rewriting a "
                ".tflite model, which reading tensors and quantizing need; it can still be served and timed"
            )
        builder = flatbuffers.Builder(size_bytes)
        builder.Finish(file.Pack(builder), file_identifier=self._dialect.identifier)
        return bytes(builder.Output())

    def _buffer(self, data: Array | None) -> int:
        if data is None:
            return 0
        if id(data) not in self._buffer_indexes:  # tensors that shared a buffer still do
            self._buffers.append(_AlignedBuffer(self._schema, data))
            self._buffer_indexes[id(data)] = len(self._buffers)
        return self._buffer_indexes[id(data)]

    def _names(self, tensors: Mapping[str, int]) -> list[Any]:
        return [self._schema.TensorMapT(name, index) for name, index in tensors.items()]

    def _subgraph(self, subgraph: Subgraph) -> Any:
        return self._schema.SubGraphT(
            tensors=[self._tensor(tensor) for tensor in subgraph.tensors],
            operators=[self._operator(operator) for operator in subgraph.operators],
            inputs=subgraph.inputs,
            outputs=subgraph.outputs,
            name=subgraph.name,
        )

    def _tensor(self, tensor: Tensor) -> Any:
        return self._schema.TensorT(
            name=tensor.name,
            type=self._value("TensorType", tensor.element_type.upper()),
            shape=tensor.shape,
            shapeSignature=tensor.shape_signature,
            buffer=self._buffer(tensor.buffer),
            isVariable=tensor.is_variable,
            quantization=tensor.quantization and self._quantization(tensor.quantization),
            sparsity=tensor.sparsity,
            hasRank=tensor.has_rank,
        )

    def _quantization(self, quantization: Quantization) -> Any:
        table = self._schema.QuantizationParametersT(quantizedDimension=quantization.axis)
        if quantization.scale.size:
            table.scale = quantization.scale.astype(np.float32)
            table.zeroPoint = quantization.zero_point.astype(np.int64)
        if quantization.details is not None:
            table.details = copy.copy(quantization.details)
            vars(table.details).update(quantization.detail_tensors)
            kind = type(table.details).__name__.removesuffix("T")
            table.detailsType = self._value("QuantizationDetails", kind)
        return table

    def _operator(self, operator: Operator) -> Any:
        key = operator.type, operator.is_custom, operator.version
        custom = operator.custom_options
        table = self._schema.OperatorT(
            opcodeIndex=self._opcodes.setdefault(key, len(self._opcodes)),
            inputs=operator.inputs,
            outputs=operator.outputs,
            intermediates=operator.intermediates or None,
            customOptions=np.frombuffer(custom, np.uint8) if custom else None,
        )
        for field, union in OPTION_UNIONS.items():
            if union_type := self._dialect.value(union, operator.options_type):
                setattr(table, field, self._options(operator))
                setattr(table, f"{field}Type", union_type)
        return table

    def _options(self, operator: Operator) -> Any:
        table = getattr(self._schema, f"{operator.options_type}T")()
        options = {**operator.options, **operator.calls}
        for field in vars(table):
            if (option := option_name(field)) in options:
                value = options[option]
                is_named = option in ENUM_OPTIONS and isinstance(value, str)
                setattr(table, field, self._value(ENUM_OPTIONS[option], value) if is_named else value)
        return table

    def _opcode(self, operator_type: str, is_custom: bool, version: int) -> Any:
        code = self._value("BuiltinOperator", "CUSTOM" if is_custom else operator_type)
        return self._schema.OperatorCodeT(
            deprecatedBuiltinCode=min(code, EXTENDED_OPCODE),
            builtinCode=code,
            customCode=operator_type if is_custom else None,
            version=version,
        )

    def _value(self, enum: str, name: str) -> int:
        value = self._dialect.value(enum, name)
        if value is None:
            raise ModelError(f"the .tflite format has no {enum} {name}")
        return value
