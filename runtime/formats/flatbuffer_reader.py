"""Reads a flatbuffer model into the graph. Constants stay views of the file's bytes."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from runtime.errors import ModelError
from runtime.formats.dialect import (
    ENUM_OPTIONS,
    EXTENDED_OPCODE,
    OPTION_UNIONS,
    Dialect,
    names_subgraphs,
    snake_case,
)
from runtime.graph.model import Array, Model, Operator, Quantization, SignatureDef, Subgraph, Tensor

# The generated parser verifies nothing, so damage surfaces as whichever of these it runs into.
_PARSER_ERRORS = (struct.error, LookupError, TypeError, ValueError, AttributeError, OverflowError)


def read_flatbuffer(content: bytes, dialect: Dialect) -> Model:
    try:
        return _Reader(content, dialect).model()
    except ModelError:
        raise
    except _PARSER_ERRORS as error:
        raise ModelError(f"it is cut short or damaged ({error})") from error


class _Reader:
    def __init__(self, content: bytes, dialect: Dialect) -> None:
        self._content = content
        self._dialect = dialect
        self._file = dialect.schema.ModelT.InitFromPackedBuf(content, 0)
        self._buffers = [self._buffer(buffer) for buffer in self._file.buffers or ()]

    def model(self) -> Model:
        file = self._file
        return Model(
            subgraphs=tuple(self._subgraph(index, graph) for index, graph in enumerate(file.subgraphs or ())),
            signatures=tuple(
                SignatureDef(_text(s.signatureKey), s.subgraphIndex, _names(s.inputs), _names(s.outputs))
                for s in file.signatureDefs or ()
            ),
            metadata={
                _text(entry.name): _bytes(self._buffers[entry.buffer]) for entry in file.metadata or ()
            },
        )

    def _buffer(self, buffer: Any) -> Array | None:
        if buffer.offset > 1:  # a model over 2 GB keeps its data after the flatbuffer
            return np.frombuffer(self._content, np.uint8, buffer.size, buffer.offset)
        data: Array | None = buffer.data
        return data if data is not None and len(data) else None

    def _subgraph(self, index: int, graph: Any) -> Subgraph:
        tensors = tuple(self._tensor(tensor) for tensor in graph.tensors or ())
        operators = tuple(self._operator(i, operator) for i, operator in enumerate(graph.operators or ()))
        return Subgraph(
            index, tensors, operators, _ints(graph.inputs), _ints(graph.outputs), _text(graph.name)
        )

    def _tensor(self, tensor: Any) -> Tensor:
        name, shape, signature = _text(tensor.name), _ints(tensor.shape), _ints(tensor.shapeSignature)
        if getattr(tensor, "externalBuffer", 0):
            raise ModelError(
                f"tensor {name!r} keeps its data in another file; embed the weights in the model"
            )
        if getattr(tensor, "compressionType", 0):
            raise ModelError(f"tensor {name!r} is compressed; export the model without weight compression")
        buffer = self._buffers[tensor.buffer] if tensor.buffer else None
        return Tensor(
            name=name,
            element_type=self._dialect.names("TensorType").get(tensor.type, f"type {tensor.type}").lower(),
            shape=shape,
            shape_signature=signature if -1 in signature else None,
            buffer=buffer,
            is_variable=tensor.isVariable,
            quantization=_quantization(tensor.quantization),
            sparsity=tensor.sparsity,
        )

    def _operator(self, index: int, operator: Any) -> Operator:
        opcode = self._file.operatorCodes[operator.opcodeIndex]
        # Old writers fill only the short field and some new ones only the long; circle's codes are negative.
        short_code = opcode.deprecatedBuiltinCode
        code = opcode.builtinCode if short_code in (0, EXTENDED_OPCODE) else short_code
        builtin = self._dialect.names("BuiltinOperator").get(code, f"BUILTIN_{code}")
        table = next((t for union in OPTION_UNIONS if (t := getattr(operator, union)) is not None), None)
        options = {snake_case(field): value for field, value in vars(table).items()} if table else {}
        for option in ENUM_OPTIONS.keys() & options.keys():
            if isinstance(options[option], int):
                options[option] = self._dialect.names(ENUM_OPTIONS[option])[options[option]]
        calls = {option: options.pop(option) for option in list(options) if names_subgraphs(option)}
        offset, size = operator.largeCustomOptionsOffset, operator.largeCustomOptionsSize
        return Operator(
            index=index,
            type=_text(opcode.customCode) if builtin == "CUSTOM" else builtin,
            inputs=_ints(operator.inputs),
            outputs=_ints(operator.outputs),
            options=options,
            options_type=type(table).__name__.removesuffix("T") if table else "",
            calls={option: i if isinstance(i, int) else _ints(i) for option, i in calls.items()},
            is_custom=builtin == "CUSTOM",
            custom_options=self._content[offset : offset + size]
            if offset > 1
            else _bytes(operator.customOptions),
            intermediates=_ints(operator.intermediates),
            version=opcode.version,
        )


def _quantization(parameters: Any) -> Quantization | None:
    if parameters is None or (parameters.details is None and not np.size(_or_empty(parameters.scale))):
        return None
    indexes = {field: getattr(parameters.details, field, -1) for field in ("scales", "zeroPoints")}
    return Quantization(
        scale=np.asarray(_or_empty(parameters.scale), np.float32),
        zero_point=np.asarray(_or_empty(parameters.zeroPoint), np.int64),
        axis=parameters.quantizedDimension,
        details=parameters.details,
        detail_tensors={field: index for field, index in indexes.items() if index >= 0},
    )


def _or_empty(vector: Any) -> Any:
    return () if vector is None else vector


def _ints(vector: Array | None) -> tuple[int, ...]:
    return () if vector is None else tuple(vector.tolist())


def _bytes(vector: Array | None) -> bytes:
    return b"" if vector is None else vector.tobytes()


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="backslashreplace")


def _names(entries: Any) -> dict[str, int]:
    return {_text(entry.name): entry.tensorIndex for entry in entries or ()}
