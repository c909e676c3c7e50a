"""Reads a .tflite or .circle file into the graph, and checks it. Constants stay views of the file's bytes."""

from __future__ import annotations

import functools
import graphlib
import hashlib
import io
import struct
import zipfile
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from runtime.errors import ModelError
from runtime.model.flatbuffer import (
    ENUM_OPTIONS,
    EXTENDED_OPCODE,
    OPTION_UNIONS,
    Dialect,
    names_subgraphs,
    option_name,
)
from runtime.model.graph import ABSENT, Array, Model, Operator, Quantization, SignatureDef, Subgraph, Tensor

MAX_TABLES = 2**22
MIN_BYTES_PER_TABLE = 8
"""A table needs a header and an offset to it. A file that claims more tables has overlapping ones."""
MAX_EXPANSION = 16
"""The names and lists copied out of a file may total this many times its size; tables can share them."""

# The generated parser verifies nothing, so damage surfaces as whichever of these it runs into.
_PARSER_ERRORS = (struct.error, LookupError, TypeError, ValueError, AttributeError, OverflowError)

MAX_CALL_DEPTH = 64
MAX_RANK = 64

_END_RECORD = b"PK\5\6"
_MAX_END_RECORD_BYTES = 22 + 0xFFFF


def read_flatbuffer(content: bytes, dialect: Dialect) -> Model:
    """Return a model that the rest of the runtime can trust, or raise ModelError."""
    try:
        model = _Reader(content, dialect).model()
    except ModelError:
        raise
    except _PARSER_ERRORS as error:
        raise ModelError("it seems truncated or damaged; copy or download it again") from error
    _validate(model)
    return replace(model, hash=hashlib.sha256(content).hexdigest(), appended_zip=_zip_at_end(content))


class _MeteredBytes(np.ndarray[Any, np.dtype[np.uint8]]):
    """The file's bytes, counting each slice that the parser takes (one per string) against a budget."""

    room_bytes: int

    def __getitem__(self, span: Any) -> Any:
        piece = self.data[span]
        self.charge(len(piece))
        return piece

    def charge(self, size_bytes: int) -> None:
        self.room_bytes -= size_bytes
        if self.room_bytes < 0:
            raise ModelError(
                f"it is damaged: its names and lists exceed the limit of {MAX_EXPANSION} times its size"
            )


def _require_few_tables(root: Any, size_bytes: int) -> None:
    """Refuse a file that claims too many tables, before the parser trusts the claim and builds them."""
    limit = min(MAX_TABLES, size_bytes // MIN_BYTES_PER_TABLE)
    count, pending = 0, [root]
    while pending:
        table = pending.pop()
        kind: type = type(table)
        if hasattr(kind, "Sparsity") and (sparsity := table.Sparsity()):
            pending.append(sparsity)
        for field in _table_vectors(kind):
            length = getattr(table, f"{field}Length")()
            if (count := count + length) > limit:
                raise ModelError(f"it is damaged: it claims more tables than the limit of {limit:,}")
            pending += map(getattr(table, field), range(length))


@functools.cache
def _table_vectors(kind: type) -> list[str]:
    fields = [name.removesuffix("Length") for name in vars(kind) if name.endswith("Length")]
    return [f for f in fields if hasattr(kind, f"{f}IsNone") and not hasattr(kind, f"{f}AsNumpy")]


class _Reader:
    def __init__(self, content: bytes, dialect: Dialect) -> None:
        self._content = content
        self._dialect = dialect
        _require_few_tables(dialect.schema.Model.GetRootAs(content, 0), len(content))
        self._meter = np.frombuffer(content, np.uint8).view(_MeteredBytes)
        self._meter.room_bytes = MAX_EXPANSION * len(content)
        self._file = dialect.schema.ModelT.InitFromPackedBuf(self._meter, 0)
        self._buffers = [self._buffer(buffer) for buffer in self._file.buffers or ()]

    def model(self) -> Model:
        file = self._file
        subgraphs = tuple(self._subgraph(index, graph) for index, graph in enumerate(file.subgraphs or ()))
        signatures = tuple(
            SignatureDef(_text(s.signatureKey), s.subgraphIndex, _names(s.inputs), _names(s.outputs))
            for s in file.signatureDefs or ()
        )
        metadata = {_text(m.name): self._bytes(self._buffers[m.buffer]) for m in file.metadata or ()}
        return Model(subgraphs, signatures=signatures, metadata=metadata, description=_text(file.description))

    def _buffer(self, buffer: Any) -> Array | None:
        if buffer.offset > 1:  # a model over 2 GB keeps its data after the flatbuffer
            return np.frombuffer(self._content, np.uint8, buffer.size, buffer.offset)
        data: Array | None = buffer.data
        return data if data is not None and len(data) else None

    def _subgraph(self, index: int, graph: Any) -> Subgraph:
        tensors = tuple(self._tensor(tensor) for tensor in graph.tensors or ())
        operators = tuple(self._operator(i, operator) for i, operator in enumerate(graph.operators or ()))
        return Subgraph(
            index, tensors, operators, self._ints(graph.inputs), self._ints(graph.outputs), _text(graph.name)
        )

    def _tensor(self, tensor: Any) -> Tensor:
        name, shape, signature = (
            _text(tensor.name),
            self._ints(tensor.shape),
            self._ints(tensor.shapeSignature),
        )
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
            # Older writers never set the flag, so it matters only where there is neither a shape nor a value.
            has_rank=bool(tensor.hasRank or shape or buffer is not None),
        )

    def _operator(self, index: int, operator: Any) -> Operator:
        opcode = self._file.operatorCodes[operator.opcodeIndex]
        # Old writers fill only the short field and some new ones only the long; circle's codes are negative.
        short_code = opcode.deprecatedBuiltinCode
        code = opcode.builtinCode if short_code in (0, EXTENDED_OPCODE) else short_code
        builtin = self._dialect.names("BuiltinOperator").get(code, f"BUILTIN_{code}")
        table = next((t for union in OPTION_UNIONS if (t := getattr(operator, union)) is not None), None)
        options = {option_name(field): value for field, value in vars(table).items()} if table else {}
        for option in ENUM_OPTIONS.keys() & options.keys():
            if isinstance(options[option], int):
                options[option] = self._dialect.names(ENUM_OPTIONS[option])[options[option]]
        calls = {option: options.pop(option) for option in list(options) if names_subgraphs(option)}
        offset, size = operator.largeCustomOptionsOffset, operator.largeCustomOptionsSize
        custom = bytes(self._meter[offset : offset + size]) if offset > 1 else None
        return Operator(
            index=index,
            type=_text(opcode.customCode) if builtin == "CUSTOM" else builtin,
            inputs=self._ints(operator.inputs),
            outputs=self._ints(operator.outputs),
            options=options,
            options_type=type(table).__name__.removesuffix("T") if table else "",
            calls={option: i if isinstance(i, int) else self._ints(i) for option, i in calls.items()},
            is_custom=builtin == "CUSTOM",
            custom_options=self._bytes(operator.customOptions) if custom is None else custom,
            intermediates=self._ints(operator.intermediates),
            version=opcode.version,
        )

    def _ints(self, vector: Array | None) -> tuple[int, ...]:
        if vector is None:
            return ()
        self._meter.charge(vector.nbytes)
        return tuple(vector.tolist())

    def _bytes(self, vector: Array | None) -> bytes:
        if vector is None:
            return b""
        self._meter.charge(vector.nbytes)
        return vector.tobytes()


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


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="backslashreplace")


def _names(entries: Any) -> dict[str, int]:
    return {_text(entry.name): entry.tensorIndex for entry in entries or ()}


def _validate(model: Model) -> None:
    """Raise ModelError unless every index is in range, constants are whole and no subgraph calls itself."""
    if not model.subgraphs:
        raise ModelError("it has no subgraph")
    for subgraph in model.subgraphs:
        _validate_subgraph(subgraph)
    for signature in model.signatures:
        if not 0 <= signature.subgraph < len(model.subgraphs):
            raise ModelError(f"signature {signature.key!r} names a subgraph that does not exist")
    _validate_calls(model)


def _validate_subgraph(subgraph: Subgraph) -> None:
    required, optional = [*subgraph.inputs, *subgraph.outputs], []
    for operator in subgraph.operators:
        required += operator.outputs
        optional += [*operator.inputs, *operator.intermediates]
    for tensor in subgraph.tensors:
        if len(tensor.shape) > MAX_RANK:
            raise ModelError(f"tensor {tensor.name!r} has more axes than the limit of {MAX_RANK}")
        if any(size < 0 for size in tensor.shape):
            raise ModelError(f"tensor {tensor.name!r} has a negative size")
        if tensor.quantization:
            required += tensor.quantization.detail_tensors.values()
        is_plain = tensor.dtype is not None and tensor.sparsity is None
        if is_plain and tensor.buffer is not None and (size_bytes := tensor.buffer.size) < tensor.size_bytes:
            raise ModelError(f"constant {tensor.name!r} has {size_bytes} of {tensor.size_bytes} bytes")
    for index in required + [i for i in optional if i != ABSENT]:
        if not 0 <= index < len(subgraph.tensors):
            raise ModelError(f"subgraph {subgraph.index} uses tensor {index}, which does not exist")


def _validate_calls(model: Model) -> None:
    callees = {s.index: {i for op in s.operators for i in op.called_subgraphs} for s in model.subgraphs}
    for caller, called in callees.items():
        if missing := called - callees.keys():
            raise ModelError(f"subgraph {caller} calls subgraph {min(missing)}, which does not exist")
    depth: dict[int, int] = {}
    try:
        for index in graphlib.TopologicalSorter(callees).static_order():
            depth[index] = 1 + max((depth[callee] for callee in callees[index]), default=0)
    except graphlib.CycleError as error:
        raise ModelError(f"subgraph {error.args[1][0]} calls itself") from None
    if max(depth.values()) > MAX_CALL_DEPTH:
        raise ModelError(f"its subgraphs nest deeper than the limit of {MAX_CALL_DEPTH}")


def _zip_at_end(content: Any) -> bytes:
    """Return the archive that ends the file, if any. MediaPipe looks there for labels and vocabularies."""
    if content.rfind(_END_RECORD, max(len(content) - _MAX_END_RECORD_BYTES, 0)) < 0:
        return b""
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError, OSError, OverflowError, struct.error):
        with zipfile.ZipFile(io.BytesIO(content) if isinstance(content, bytes) else content) as archive:
            start = min(entry.header_offset for entry in archive.infolist())
        return bytes(content[start:]) if start > 0 else b""
    return b""
