"""Tensors, operators, subgraphs and models. All are immutable: `dataclasses.replace` makes a variant."""

from __future__ import annotations

import hashlib
import math
import mmap
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.errors import ModelError
from sinks.layer_names import Layer, layer_of_module, layer_of_name, shared_start

_TORCH_WEIGHT = re.compile(r"([^/]+)\.(\w+_)?(weight|bias)(_\w+)?")

Array = NDArray[Any]
Shape = tuple[int, ...]
ABSENT = -1
"""The tensor index of an optional input that was left out."""
_NUMPY_TYPES = frozenset(np.dtype(code).name for code in "?bhiqBHIQefdFD")


def boxed(value: Any) -> Array:
    """What is not a tensor, such as ONNX's sequences and maps, as the one item of an array without axes."""
    box = np.empty((), object)
    box[()] = value
    return box


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = scale * (stored - zero_point), with one pair in all or one for each slice along `axis`."""

    scale: Array
    zero_point: Array
    axis: int = 0
    details: Any = None
    """The file's own record of a scheme beyond that, such as blockwise."""
    detail_tensors: Mapping[str, int] = field(default_factory=dict)
    """The fields of `details` that are tensor indexes."""


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    element_type: str
    """A numpy dtype's name, or one that numpy lacks, such as int4, string or resource."""
    shape: Shape
    shape_signature: Shape | None = None
    """The shape with -1 for each axis that may vary; None if none does."""
    buffer: Array | None = None
    """A constant's bytes."""
    is_variable: bool = False
    """An operator updates it in place, and it lasts from one run to the next."""
    quantization: Quantization | None = None
    sparsity: Any = None
    has_rank: bool = True
    """False if the file does not even say how many axes it has."""

    @classmethod
    def constant(cls, name: str, value: Array, quantization: Quantization | None = None) -> Tensor:
        buffer = np.frombuffer(value.tobytes(), np.uint8)
        return cls(name, value.dtype.name, value.shape, buffer=buffer, quantization=quantization)

    @cached_property
    def dtype(self) -> np.dtype[Any] | None:
        return np.dtype(self.element_type) if self.element_type in _NUMPY_TYPES else None

    @property
    def is_constant(self) -> bool:
        return self.buffer is not None and not self.is_variable

    @property
    def is_quantized(self) -> bool:
        """Whether it holds integers that stand for real numbers."""
        return bool(self.quantization and self.quantization.scale.size and "int" in self.element_type)

    @property
    def size_bytes(self) -> int:
        """At its declared shape."""
        return math.prod(self.shape) * (self.dtype.itemsize if self.dtype else 1)

    @cached_property
    def data(self) -> Array | None:
        """A constant's value, read-only; None if it is packed in a way that numpy cannot view."""
        if self.buffer is None or self.dtype is None or self.sparsity is not None:
            return None
        return self.buffer[: self.size_bytes].view(self.dtype).reshape(self.shape)


@dataclass(frozen=True, eq=False)
class Operator:
    index: int
    """Its position in the user's model file, which every variant of the model keeps."""
    type: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    options_type: str = ""
    calls: Mapping[str, int | tuple[int, ...]] = field(default_factory=dict)
    """The options that name subgraphs."""
    is_custom: bool = False
    custom_options: bytes = b""
    intermediates: tuple[int, ...] = ()
    version: int = 1
    node_name: str = ""
    """Only in an ONNX file."""
    torch_origin: tuple[str, str] | None = None
    """If PyTorch's exporter noted them, the path of the module and the name of the call that it came from."""

    @property
    def called_subgraphs(self) -> list[int]:
        return [
            i for target in self.calls.values() for i in (target if isinstance(target, tuple) else [target])
        ]

    def renumbered(self, numbers: Mapping[int, int]) -> Operator:
        """Return the operator with each tensor index replaced by its entry in `numbers`."""
        inputs, outputs, intermediates = (
            tuple(ABSENT if index == ABSENT else numbers[index] for index in indexes)
            for indexes in (self.inputs, self.outputs, self.intermediates)
        )
        return replace(self, inputs=inputs, outputs=outputs, intermediates=intermediates)


@dataclass(frozen=True, eq=False)
class Subgraph:
    index: int
    tensors: Sequence[Tensor]
    operators: tuple[Operator, ...]
    """In an order that can be run."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    name: str = ""

    @cached_property
    def consumers(self) -> Mapping[int, list[Operator]]:
        """For each tensor that is read, the operators that read it."""
        consumers: dict[int, list[Operator]] = {}
        for operator in self.operators:
            for tensor in dict.fromkeys(operator.inputs):
                consumers.setdefault(tensor, []).append(operator)
        return consumers

    @cached_property
    def producers(self) -> Mapping[int, Operator]:
        return {tensor: operator for operator in self.operators for tensor in operator.outputs}

    def operator_name(self, operator: Operator) -> str:
        """Model files name tensors, not operators, so an operator goes by its first output."""
        return self.tensors[operator.outputs[0]].name if operator.outputs else ""

    @cached_property
    def layers(self) -> Mapping[Operator, Layer]:
        """Each operator's layer, as its names tell it, or else those of its weights or its neighbours."""
        positions = {i: position for position, op in enumerate(self.operators) for i in op.outputs}
        feeders = [[positions[i] for i in op.inputs if i in positions] for op in self.operators]
        layers = with_gaps_filled(list(map(self._own_layer, self.operators)), feeders)
        return dict(zip(self.operators, layers, strict=True))

    def _own_layer(self, operator: Operator) -> Layer:
        if operator.torch_origin:
            return layer_of_module(operator.torch_origin[0])
        named = layer_of_name(operator.node_name) or layer_of_name(
            self.operator_name(operator), operator.type
        )
        stored = (self.stored_input(i) for i in operator.inputs if len(self.consumers[i]) == 1)
        return named or _layer_of_weights(tensor.name for tensor in stored if tensor)

    def stored_input(self, index: int) -> Tensor | None:
        """Return the tensor if it is a weight, or the weight that it is dequantized from."""
        producer = self.producers.get(index)
        if producer and producer.type in ("DEQUANTIZE", "DequantizeLinear") and producer.inputs:
            index = producer.inputs[0]
        return (
            None
            if index == ABSENT or index in self.producers or index in self.inputs
            else self.tensors[index]
        )


@dataclass(frozen=True, eq=False)
class SignatureDef:
    """A named entry point: a subgraph, with names for its input and output tensors."""

    key: str
    subgraph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclass(frozen=True)
class MappedFile:
    path: Path
    status: os.stat_result

    def is_unchanged(self) -> bool:
        try:
            now = self.path.stat()
        except OSError:
            return False
        return os.path.samestat(now, self.status) and now.st_mtime_ns == self.status.st_mtime_ns


class OnnxFile:
    """Gives an ONNX file's bytes. It holds them until `release`, and after that reads them when asked."""

    def __init__(self, content: bytes, path: Path | None, data_files: tuple[MappedFile, ...]) -> None:
        self.data_files = data_files
        self.folder = path.parent if path and data_files else None
        """Where its external data lies, if it has any."""
        self.size_bytes = len(content) + sum(file.status.st_size for file in data_files)
        self.digest = hashlib.sha256(content)
        """The hash of the file itself. Copy it before adding to it."""
        self.path = path
        self._kept: bytes | mmap.mmap | None = content

    def read(self) -> bytes:
        """Return the bytes that were opened, or raise ModelError if they are no longer to be had."""
        if (kept := self._kept) is not None:
            content = kept[:]
            if isinstance(kept, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
                kept.madvise(mmap.MADV_DONTNEED)  # or the pages just read would stay resident
            return content
        with suppress(OSError):
            content = self.path.read_bytes() if self.path else b""
            if hashlib.sha256(content).digest() == self.digest.digest():
                return content
        raise ModelError(f"{self.path} has changed or gone since the model was opened; open it again")

    def release(self, *, keeps_copy: bool) -> None:
        """Free the bytes if they came from a regular file, which `read` then needs to find unchanged.

        With `keeps_copy` they go to a temporary file without a name instead, or stay if there is no room.
        """
        if not (isinstance(self._kept, bytes) and self.path and self.path.is_file()):
            return
        if not keeps_copy:
            self._kept = None
            return
        with suppress(OSError), tempfile.TemporaryFile() as copy:
            copy.write(self._kept)
            copy.flush()
            self._kept = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)


@dataclass(frozen=True, eq=False)
class Model:
    subgraphs: tuple[Subgraph, ...]
    signatures: tuple[SignatureDef, ...] = ()
    metadata: Mapping[str, bytes] = field(default_factory=dict)
    name: str = "model"
    hash: str = ""
    content: bytes | MappedFile | None = None
    """A file that an engine can load as it is, with the same tensor indexes and the same answers."""
    description: str = ""
    appended_zip: bytes = b""
    """The archive of labels and the like that ends a .tflite file."""

    @property
    def entry_subgraphs(self) -> list[int]:
        """The subgraphs that a caller may run."""
        return sorted({0, *(signature.subgraph for signature in self.signatures)})

    def operators(self) -> Iterator[tuple[Subgraph, Operator]]:
        for subgraph in self.subgraphs:
            for operator in subgraph.operators:
                yield subgraph, operator

    def subgraphs_under(self, operators: Iterable[Operator], through: Collection[str] = ()) -> list[int]:
        """Return those that the operators call, at any depth. `through` limits the callers' types."""
        callers, found = list(operators), []
        for caller in callers:
            for index in caller.called_subgraphs if not through or caller.type in through else ():
                if index not in found:
                    found.append(index)
                    callers += self.subgraphs[index].operators
        return found


@dataclass(frozen=True, eq=False, kw_only=True)
class OnnxModel(Model):
    """Its subgraphs only describe it, and hold no weights: onnxruntime loads the `file`."""

    file: OnnxFile
    node_names: Mapping[int, Sequence[str]]
    """For each subgraph, the name of each node, which may be empty."""
    constant_names: frozenset[str]
    """The names of the weights and of the outputs of Constant nodes, in all subgraphs."""
    ort_numbering: Mapping[int, list[int]] = field(default_factory=dict)
    """Only for a .ort file: for each subgraph, the node that has each of onnxruntime's numbers."""


def _layer_of_weights(names: Iterable[str]) -> Layer:
    """Return the layer that holds weights with names such as `stem.0.weight` or `model/dense/MatMul`."""
    layers = (
        layer_of_module(found[1]) if (found := _TORCH_WEIGHT.fullmatch(name)) else layer_of_name(name)
        for name in names
    )
    return shared_start(filter(None, layers))


def with_gaps_filled(layers: Sequence[Layer], feeders: Sequence[Sequence[int]]) -> list[Layer]:
    """Give an operator with no layer the one that holds the nearest named operators before and after it.

    The operators come in an order that can be run, and `feeders` has the positions of those that each reads.
    """
    before, after = list(layers), list(layers)
    readers: list[list[int]] = [[] for _ in layers]
    for position, own in enumerate(feeders):
        before[position] = layers[position] or shared_start(filter(None, (before[i] for i in own)))
        for feeder in own:
            readers[feeder].append(position)
    for position in reversed(range(len(layers))):
        following = filter(None, (after[i] for i in readers[position]))
        after[position] = layers[position] or shared_start(following)
    return [shared_start(pair) for pair in zip(before, after, strict=True)]
