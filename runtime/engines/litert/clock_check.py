"""Makes sure that this LiteRT is laid out as clock.c expects, without a list of versions and without a crash.

A tiny model is loaded, and what Python's API says of it is looked for in memory. Each read goes through a
pipe, so a wrong address gives an error and no segmentation fault. Nothing is called or written before the
fields on both sides of it have been found in their places.
"""

from __future__ import annotations

import ctypes
import functools
import os
import struct
from time import perf_counter_ns
from typing import Any

import numpy as np

from instrument import raise_if_interruption
from runtime.engines.litert import clock
from runtime.model.builder import SubgraphBuilder
from runtime.model.graph import Model
from runtime.model.tflite_writer import write_tflite

_TENSORS_AT, _THREADS_AT, _TENSOR_BYTES, _DIMS_AT, _INVOKE_AT = 16, 72, 112, 16, 24
_THREADS = 7
_FULLY_CONNECTED_CODE, _SIGN_CODE = 9, 158


@functools.cache
def why_no_clock() -> str | None:
    """Return why LiteRT's interpreters cannot be timed in place, or None if they can."""
    if not clock.LIBRARY.exists():
        return "optap was installed without a C compiler"
    try:
        clock.library()
    except OSError as error:
        raise_if_interruption(error)
        return f"optap's clock cannot be loaded, so install optap again ({error})"
    try:
        _check()
    except Exception as error:
        raise_if_interruption(error)
        return f"this LiteRT is not laid out as optap expects ({error})"
    return None


def _check() -> None:
    from ai_edge_litert.interpreter import Interpreter

    _require(ctypes.sizeof(ctypes.c_void_p) == 8, "the size of a pointer")
    graph = SubgraphBuilder()
    dense = graph.apply("FULLY_CONNECTED", [graph.input((2, 3)), np.ones((5, 3), np.float32)], (2, 5))
    subgraph = graph.build(graph.apply("SIGN", [dense], (2, 5)))
    interpreter = Interpreter(model_content=write_tflite(Model((subgraph,))))
    wrapper = interpreter._interpreter
    (context,) = clock.find_contexts(wrapper)
    _check_context(context.address, wrapper)
    _require(_node_codes(context) == [_FULLY_CONNECTED_CODE, _SIGN_CODE], "a registration")
    tensors, first = map(_ints, _read("2Q", next(context.nodes())[1])), subgraph.operators[0]
    _require(list(tensors) == [first.inputs, first.outputs], "a node")
    timer = clock.Clock([context], 64)
    try:
        wrapper.AllocateTensors(0)
        _require(_node_codes(context) == [clock.DELEGATE_CODE, _SIGN_CODE], "a delegate's registration")
        (parameters,) = _read("Q", clock.parameters_at(next(context.nodes())[1]))
        _require(_ints(_read("2Q", parameters)[1]) == (0,), "a delegate's node")
        timer.wrap_nodes()
        _check_runs(timer, wrapper)
    finally:
        del interpreter, wrapper  # before the tape that they point to


def _check_context(address: int, wrapper: Any) -> None:
    _require(_read("Q", address) == (wrapper.NumTensors(0),), "the tensor count")
    (tensors,) = _read("Q", address + _TENSORS_AT)
    for index in range(wrapper.NumTensors(0)):
        (dims,) = _read("Q", tensors + index * _TENSOR_BYTES + _DIMS_AT)
        _require(_ints(dims) == tuple(wrapper.TensorSize(index, 0)), "a tensor")
    wrapper.SetNumThreads(_THREADS)
    threads, get_external, set_external, _, profiler = _read("i2Q?Q", address + _THREADS_AT)
    wrapper.SetNumThreads(1)
    _require(threads == _THREADS and get_external and set_external and not profiler, "the context")


def _check_runs(timer: clock.Clock, wrapper: Any) -> None:
    tape = timer.tape
    for names_capacity in (0, tape[clock.NAMES_CAPACITY]):  # at first, no pointer from XNNPACK is followed
        tape[clock.NAMES_CAPACITY], tape[clock.COUNT], tape[clock.IS_ON] = names_capacity, 0, 1
        start_ns = perf_counter_ns()
        wrapper.Invoke(0)
        _require(3 <= tape[clock.COUNT] <= 6, "the profiler")
    *rest, sign = timer.records()
    _require(any(str(kernel.what).startswith("Fully Connected") for kernel in rest), "a kernel's name")
    _require(start_ns <= tape[sign.start_at] <= perf_counter_ns(), "the clock")


def _node_codes(context: clock.Context) -> list[int]:
    registrations = [registration for _, _, registration in context.nodes()]
    _require(all(_read("Q", at + _INVOKE_AT)[0] for at in registrations), "a kernel function")
    return [_read("i", at + clock.BUILTIN_CODE_AT)[0] for at in registrations]


def _ints(address: int) -> tuple[int, ...]:
    (size,) = _read("i", address)
    _require(0 <= size <= 8, "a list of integers")
    return _read(f"{size}i", address + 4) if size else ()


def _read(layout: str, address: int) -> tuple[Any, ...]:
    size_bytes, (source, sink) = struct.calcsize(layout), os.pipe()
    try:
        os.write(sink, (ctypes.c_char * size_bytes).from_address(address))
        return struct.unpack(layout, os.read(source, size_bytes))
    finally:
        os.close(source)
        os.close(sink)


def _require(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"{what} differs")
