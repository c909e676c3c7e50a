"""The one place that calls LiteRT's C API, whose profiler sees the kernels inside XNNPACK."""

from __future__ import annotations

import ctypes
import math
import sys
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import byref, c_size_t, c_void_p
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from instrument.events import Shape
from runtime.formats.tflite_writer import write_tflite
from runtime.graph.model import Array, Model, SignatureDef, Subgraph

KNOWN_VERSIONS = ("2.3", "2.4")
"""The structures below are not a stable interface; these releases are known to have them."""

_LIBRARIES = {"linux": "libLiteRt.so", "darwin": "libLiteRt.dylib"}
_CPU = 1
_ACCELERATORS_OPTION = 24
_INTEGER_VALUE = 2
_OPERATOR_EVENT = 2
_KERNEL_EVENTS = (4, 8)
_MAX_RANK = 8
_RANK_BITS = 0x7F
_ALIGNMENT_BYTES = 64
_SPARE_BYTES = 128  # XNNPACK reads past the end of a tensor
_ELEMENT_TYPES = {
    "float32": 1, "int32": 2, "uint8": 3, "int64": 4, "bool": 6, "int16": 7, "complex64": 8, "int8": 9,
    "float16": 10, "float64": 11, "uint64": 13, "uint32": 16, "uint16": 17,
}  # fmt: skip
_LAYOUT_INTS = 1 + 2 * _MAX_RANK  # rank, dimensions, strides
_EVENT = np.dtype(
    [
        ("tag", np.uintp), ("type", np.int32), ("start_us", np.uint64), ("elapsed_us", np.int64),
        ("memory", np.uintp, 6), ("index", np.int64), ("subgraph", np.int64), ("source", np.int32),
    ],
    align=True,
)  # fmt: skip


@dataclass(frozen=True, eq=False, slots=True)
class Lineup:
    """The kernels of a run, in order. Runs with the same kernels share one."""

    kernels: Sequence[tuple[str, int, bool]]
    """Each one's tag, its index, and whether XNNPACK ran it. A builtin kernel has its operator's index."""
    rows: Array
    """Their places among the profiler's events."""


class ProfiledModel:
    """A CompiledModel with its profiler on. Raises RuntimeError. Not safe for two threads at once."""

    def __init__(self, model: Model, *, threads: int) -> None:
        self._api = api = _Api()
        for subgraph in (model.subgraphs[index] for index in model.entry_subgraphs):
            for tensor in (subgraph.tensors[i] for i in (*subgraph.inputs, *subgraph.outputs)):
                if tensor.element_type not in _ELEMENT_TYPES:
                    raise RuntimeError(f"{tensor.name!r} has elements of type {tensor.element_type}")
        owned = ExitStack()
        weakref.finalize(self, owned.close).atexit = False  # a daemon thread may be in a run at exit
        self._compiled = _compile(api, owned, model, threads)
        self._profiler = c_void_p()
        api.call("CompiledModelGetProfiler", self._compiled, byref(self._profiler))
        self._signatures = {
            index: _Signature(api, self._compiled, position, model.subgraphs[index])
            for position, index in enumerate(model.entry_subgraphs)
        }
        for signature in self._signatures.values():
            owned.callback(signature.buffers.close)
        self._count = ctypes.c_int()
        self._count_pointer = byref(self._count)
        self._make_room(0)

    def run(self, subgraph: int, inputs: Sequence[Array]) -> list[Array]:
        """The outputs, which the caller owns."""
        signature, library = self._signatures[subgraph], self._api.library
        signature.write(inputs)
        library.LiteRtStartProfiler(self._profiler)
        status = library.LiteRtRunCompiledModel(*signature.run_arguments)
        library.LiteRtStopProfiler(self._profiler)
        if status:
            signature.shapes = None
            raise RuntimeError(f"LiteRtRunCompiledModel gave status {status}")
        return signature.read()

    def timings(self, subgraph: int) -> tuple[Lineup, list[int]]:
        """The kernels of the last run, which was of this subgraph, and the microseconds that each took."""
        library = self._api.library
        library.LiteRtGetNumProfilerEvents(self._profiler, self._count_pointer)
        count = self._count.value
        if count != len(self._events):
            self._make_room(count)
        if status := library.LiteRtGetProfilerEvents(self._profiler, count, self._events_pointer):
            raise RuntimeError(f"LiteRtGetProfilerEvents gave status {status}")
        lineups, key = self._signatures[subgraph].lineups, self._types.tobytes()
        lineup = lineups.get(key) or lineups.setdefault(key, self._read_lineup())
        return lineup, self._elapsed_us[lineup.rows].tolist()

    def _make_room(self, count: int) -> None:
        self._events = np.zeros(count, _EVENT)
        self._events_pointer = c_void_p(self._events.ctypes.data)
        self._types, self._elapsed_us = self._events["type"], self._events["elapsed_us"]

    def _read_lineup(self) -> Lineup:
        rows = np.flatnonzero(np.isin(self._types, (_OPERATOR_EVENT, *_KERNEL_EVENTS)))
        kernels = [
            (ctypes.string_at(tag).decode(errors="replace"), index, type != _OPERATOR_EVENT)
            for tag, type, index in self._events[rows][["tag", "type", "index"]].tolist()
        ]
        return Lineup(kernels, rows)


class _Api:
    def __init__(self) -> None:
        import ai_edge_litert

        version = ai_edge_litert.__version__
        if ".".join(version.split(".")[:2]) not in KNOWN_VERSIONS:
            raise RuntimeError(
                f"the profiler of LiteRT {version} is not known, only that of {' and '.join(KNOWN_VERSIONS)}"
            )
        if sys.platform not in _LIBRARIES:
            raise RuntimeError(f"LiteRT's profiler is not known on {sys.platform}")
        self.library = ctypes.CDLL(str(Path(ai_edge_litert.__file__).with_name(_LIBRARIES[sys.platform])))

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, f"LiteRt{name}")(*arguments):
            raise RuntimeError(f"LiteRt{name} gave status {status}")

    def create(self, owner: ExitStack, kind: str, *arguments: object, source: str = "") -> c_void_p:
        """An object that is destroyed with `owner`, and keeps its arguments alive until then."""
        handle = c_void_p()
        self.call(f"Create{kind}{source}", *arguments, byref(handle))
        owner.callback(self._destroy, kind, handle, arguments)
        return handle

    def _destroy(self, kind: str, handle: c_void_p, kept_alive: object) -> None:
        getattr(self.library, f"LiteRtDestroy{kind}")(handle)


class _Signature:
    """One entry subgraph, with buffers for the shapes that it is sized for."""

    def __init__(self, api: _Api, compiled: c_void_p, position: int, subgraph: Subgraph) -> None:
        self._api = api
        self._address = compiled, c_size_t(position)
        self._input_types = [subgraph.tensors[i].element_type for i in subgraph.inputs]
        self._output_types = [subgraph.tensors[i].element_type for i in subgraph.outputs]
        self._layouts = np.zeros((len(subgraph.outputs), _LAYOUT_INTS), np.int32)
        self._layout_arguments = *self._address, c_size_t(len(self._layouts)), _pointer(self._layouts)
        self.buffers = ExitStack()
        self.lineups: dict[bytes, Lineup] = {}
        self.shapes: list[Shape] | None = None
        self._is_proven = False

    def write(self, inputs: Sequence[Array]) -> None:
        shapes = [array.shape for array in inputs]
        if shapes != self.shapes:
            self._resize(shapes)
        for position, memory in enumerate(self._inputs):
            memory[...] = inputs[position]

    def read(self) -> list[Array]:
        # An output that LiteRT sizes in mid-run is not written to our buffer. Allocating again shows that.
        allocates, self._is_proven = not self._is_proven, True
        status = self._api.library.LiteRtGetCompiledModelOutputTensorLayouts(
            *self._layout_arguments, allocates
        )
        if status or self._layouts.tobytes() != self._expected_layouts:
            self.shapes = None
            raise RuntimeError("the size of an output is known only in mid-run")
        return [memory.copy() for memory in self._outputs]

    def _resize(self, shapes: list[Shape]) -> None:
        self.shapes = None
        self._is_proven = False
        self.lineups.clear()
        for position, shape in enumerate(shapes):
            if shape:
                place = *self._address, c_size_t(position)
                dimensions = _pointer(np.array(shape, np.int32)), c_size_t(len(shape))
                self._api.call("CompiledModelResizeInputTensorNonStrict", *place, *dimensions)
        self._api.call("GetCompiledModelOutputTensorLayouts", *self._layout_arguments, True)
        self._expected_layouts = self._layouts.tobytes()
        output_shapes = [tuple(row[1 : 1 + (row[0] & _RANK_BITS)]) for row in self._layouts.tolist()]
        self.buffers.close()
        self._inputs, input_arguments = self._new_buffers(self._input_types, shapes)
        self._outputs, output_arguments = self._new_buffers(self._output_types, output_shapes)
        self.run_arguments = *self._address, *input_arguments, *output_arguments
        self.shapes = shapes

    def _new_buffers(self, types: list[str], shapes: list[Shape]) -> tuple[list[Array], tuple[Any, ...]]:
        """Their memory, and the count and handles that a run takes."""
        arrays, handles = [], []
        for element_type, shape in zip(types, shapes, strict=True):
            if len(shape) > _MAX_RANK or min(shape, default=0) < 0:
                raise RuntimeError(f"LiteRT has no buffer for the shape {shape}")
            size_bytes = math.prod(shape) * np.dtype(element_type).itemsize
            block = np.zeros(size_bytes + _SPARE_BYTES + _ALIGNMENT_BYTES, np.uint8)
            block = block[-block.ctypes.data % _ALIGNMENT_BYTES :]
            arrays.append(block[:size_bytes].view(element_type).reshape(shape))
            tensor_type = np.zeros(1 + _LAYOUT_INTS, np.int32)
            tensor_type[: 2 + len(shape)] = _ELEMENT_TYPES[element_type], len(shape), *shape
            arguments = _pointer(tensor_type), _pointer(block), c_size_t(size_bytes + _SPARE_BYTES), None
            handles.append(
                self._api.create(self.buffers, "TensorBuffer", *arguments, source="FromHostMemory")
            )
        return arrays, (c_size_t(len(handles)), (c_void_p * len(handles))(*handles))


def _compile(api: _Api, owner: ExitStack, model: Model, threads: int) -> c_void_p:
    content = write_tflite(_with_positional_signatures(model))
    # Left to itself, an environment looks for GPU and NPU libraries and loads them.
    cpu_only = np.array([_ACCELERATORS_OPTION, _INTEGER_VALUE, _CPU], np.int64)
    environment = api.create(owner, "Environment", 1, _pointer(cpu_only))
    loaded = api.create(owner, "Model", environment, content, c_size_t(len(content)), source="FromBuffer")
    # The options free each payload with the destructor, so the payloads come from the C heap.
    libc = ctypes.CDLL(None)
    libc.strdup.restype = c_void_p
    options = api.create(owner, "Options")
    api.call("SetOptionsHardwareAccelerators", options, _CPU)
    cpu = f"num_threads = {threads}\n".encode()
    payloads = {b"runtime_options_string": b"enable_profiling = true\n", b"xnnpack": cpu, b"cpu_options": cpu}
    for identifier, payload in payloads.items():
        opaque = c_void_p()
        api.call("CreateOpaqueOptions", identifier, c_void_p(libc.strdup(payload)), libc.free, byref(opaque))
        api.call("AddOpaqueOptions", options, opaque)
    return api.create(owner, "CompiledModel", environment, loaded, options)


def _with_positional_signatures(model: Model) -> Model:
    """LiteRT orders buffers by their names in a signature; these sort as the subgraph lists its tensors."""

    def named(tensors: Sequence[int]) -> dict[str, int]:
        return {f"{position:06}": tensor for position, tensor in enumerate(tensors)}

    entries = [model.subgraphs[index] for index in model.entry_subgraphs]
    signatures = tuple(
        SignatureDef(f"{position:06}", entry.index, named(entry.inputs), named(entry.outputs))
        for position, entry in enumerate(entries)
    )
    return replace(model, signatures=signatures, content=None)


def _pointer(array: Array) -> c_void_p:
    """It keeps the array alive."""
    return array.ctypes.data_as(c_void_p)
