"""Times each node of a LiteRT interpreter in place, with the help of clock.c.

A stand-in on each node's `invoke` reads the clock, and XNNPACK reports its kernels to a profiler that we put
in the interpreter's C context. Both write to a tape, which Python reads after the run.

None of those structures is a promised interface, so `why_no_clock` first loads a tiny model and looks in
memory for what Python's API says of it. It does so in this process, since a clock must be fitted when its
interpreter is made. Each read goes through a pipe, so a wrong address gives an error and no segmentation
fault. Nothing is called or written before the fields on both sides of it have been found in their places.
"""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import weakref
from collections.abc import Iterator
from contextlib import suppress
from ctypes import CFUNCTYPE, POINTER, byref, c_int, c_void_p
from pathlib import Path
from time import perf_counter_ns
from typing import Any, NamedTuple

import numpy as np

from instrument import raise_if_interruption
from runtime.model.builder import SubgraphBuilder
from runtime.model.graph import Model
from runtime.model.tflite_writer import write_tflite

LIBRARY = Path(__file__).with_name("libclock.so")

# Positions on the tape, as in clock.c.
_METHODS, IS_ON, COUNT, SIGNATURE, _CAPACITY, _, _, _, NAMES_CAPACITY, _NAMES, RECORDS = range(11)
RECORD_WIDTH, _START = 5, 2
_NAME_BYTES = 64

# Offsets in bytes: in a TfLiteContext, a TfLiteRegistration, a TfLiteNode and a TfLiteTensor.
_THREADS_AT, PROFILER_AT, BUILTIN_CODE_AT, _BUILTIN_DATA_AT = 72, 104, 40, 40
_TENSORS_AT, _TENSOR_BYTES, _DIMS_AT, _INVOKE_AT = 16, 112, 16, 24

DELEGATE_CODE = 51

GetPlan, GetNode = CFUNCTYPE(c_int, c_void_p, c_void_p), CFUNCTYPE(c_int, c_void_p, c_int, c_void_p, c_void_p)

# What the check expects to find.
_CHECKED_THREADS = 7
_FULLY_CONNECTED_CODE, _SIGN_CODE = 9, 158

_RECORDS_PER_OPERATOR, _LOOP_RECORDS = 16, 200_000


class Context(ctypes.Structure):
    """The address of one subgraph's TfLiteContext, and the two functions that list its nodes."""

    _fields_ = ("address", c_void_p), ("get_plan", GetPlan), ("get_node", GetNode)

    def nodes(self) -> Iterator[tuple[int, int, int]]:
        """Yield each node that will run: its index, and the addresses of it and of its registration."""
        plan, node, registration = c_void_p(), c_void_p(), c_void_p()
        self.get_plan(self.address, byref(plan))
        for index in _int_array(plan.value or 0):
            self.get_node(self.address, index, byref(node), byref(registration))
            yield index, node.value or 0, registration.value or 0


class Node(NamedTuple):
    """One step of an interpreter's execution plan."""

    subgraph: int
    order: int
    """Its position in that plan."""
    code: int
    """Its number in the schema's BuiltinOperator."""
    operators: tuple[int, ...]
    """The positions in the subgraph of the operators that it runs."""
    partition: int | None = None
    """For a delegate's node, its number among the subgraph's partitions."""


class Record(NamedTuple):
    """A node that ran, or a kernel of the partition before it."""

    what: Node | str
    depth: int
    start_at: int
    """The position of its start time on the tape. Its end time follows."""
    has_failed: bool


@functools.cache
def library() -> ctypes.PyDLL:
    """Load clock.c's library. Its calls keep the interpreter lock, which guards its table of stand-ins."""
    return ctypes.PyDLL(str(LIBRARY))


def _find_contexts(wrapper: Any) -> list[Context]:
    """Return the context of each subgraph that delegates are offered. Call it before any allocation."""
    contexts = (Context * wrapper.NumSubgraphs())()
    library().optap_collect(contexts, len(contexts))
    try:
        wrapper.ModifyGraphWithDelegate(ctypes.addressof(c_void_p.in_dll(library(), "optap_delegate")))
    finally:
        library().optap_collect(None, 0)
    return [context for context in contexts if context.address]


class Clock:
    """The tape of one interpreter. It must live as long as that does, and one thread uses it at a time.

    To time a run, set `tape[COUNT]` to 0 and `tape[IS_ON]` to 1, and set `tape[IS_ON]` to 0 afterwards.
    """

    def __init__(self, contexts: list[Context], capacity: int) -> None:
        """`capacity` is how many records a run may have. Pages that are never written take no memory."""
        names_at = 8 * (RECORDS + capacity * RECORD_WIDTH)
        memory = np.zeros(names_at + capacity * _NAME_BYTES, np.uint8)
        address, self._names, self._contexts = memory.ctypes.data, memory[names_at:].data, contexts
        self._nodes: dict[int, Node] = {}
        self.tape = tape = memory.data.cast("q")
        tape[_METHODS] = ctypes.addressof(c_void_p.in_dll(library(), "optap_methods"))
        tape[_CAPACITY] = capacity
        tape[_NAMES], tape[NAMES_CAPACITY] = address + names_at, capacity * _NAME_BYTES
        for context in contexts:  # XNNPACK times its kernels only if this is set when it is applied
            c_void_p.from_address(context.address + PROFILER_AT).value = address

    def wrap_nodes(self) -> None:
        """Put the stand-ins on. Call it after each allocation, which may have made new nodes."""
        for context in self._contexts:
            library().optap_wrap(c_void_p(context.address), context.get_plan, context.get_node)
        self._nodes = {}

    def nodes(self) -> dict[int, Node]:
        """Return the nodes that will run, by their addresses."""
        if not self._nodes:
            for subgraph, context in enumerate(self._contexts):
                partitions = 0
                for order, (index, node, registration) in enumerate(context.nodes()):
                    code = c_int.from_address(registration + BUILTIN_CODE_AT).value
                    self._nodes[node] = Node(subgraph, order, code, (index,))
                    if code == DELEGATE_CODE:
                        self._nodes[node] = Node(subgraph, order, code, _replaced_by(node), partitions)
                        partitions += 1
        return self._nodes

    def records(self) -> list[Record]:
        """Return what the last timed run did, in the order that it began."""
        tape, nodes, records = self.tape, self.nodes(), []
        for at in range(RECORDS, RECORDS + tape[COUNT] * RECORD_WIDTH, RECORD_WIDTH):
            what, depth, _, _, status = tape[at : at + RECORD_WIDTH]
            if what >= 0 and what not in nodes:  # LiteRT made its nodes anew in the middle of the run
                self.wrap_nodes()
                return []
            ran = nodes[what] if what >= 0 else self._name_at(-1 - what)
            records.append(Record(ran, depth, at + _START, status != 0))
        return records

    def _name_at(self, offset: int) -> str:
        return bytes(self._names[offset:][: 4 * _NAME_BYTES]).partition(b"\0")[0].decode()

    @property
    def threads(self) -> int:
        """How many threads the interpreter was told to use."""
        return max(1, c_int.from_address(self._contexts[0].address + _THREADS_AT).value)


def _parameters_at(node: int) -> int:
    """Return the address of the pointer to the TfLiteDelegateParams of a delegate's node."""
    return node + _BUILTIN_DATA_AT


def _replaced_by(node: int) -> tuple[int, ...]:
    parameters = ctypes.cast(_parameters_at(node), POINTER(POINTER(c_void_p)))[0]
    return tuple(_int_array(parameters[1]))


def _int_array(address: int) -> list[int]:
    return list((c_int * c_int.from_address(address).value).from_address(address + 4))


class _Keeper(weakref.ref[Any]):
    """Holds the tape to which a native interpreter points.

    It owns a reference to itself, so neither the collector nor Python's shutdown frees it before that one.
    """

    clock: Clock


def clock_of(wrapper: Any, *, has_delegates: bool) -> Clock | str:
    """Return the interpreter's clock, fitting one if that is still safe, or else why it has none."""
    for keeper in weakref.getweakrefs(wrapper):
        if isinstance(keeper, _Keeper):
            return keeper.clock
    if has_delegates:
        return "it runs under a delegate of the application's"
    if _is_allocated(wrapper):  # fitting would plan its memory anew, under its inputs, state and views
        return "it was tapped after its tensors were allocated; tap it before allocate_tensors or any run"
    return fit_clock(wrapper, wrapper.NumNodes(), may_loop=wrapper.NumSubgraphs() > 1)


def fit_clock(wrapper: Any, operator_count: int, *, may_loop: bool) -> Clock | str:
    """Give a new interpreter a clock that lives as long as it does, or return why it can have none."""
    if reason := why_no_clock():
        return reason
    contexts = _find_contexts(wrapper)
    if len(contexts) != wrapper.NumSubgraphs():  # one is marked for validation, which would shift our count
        return "LiteRT hides some of its subgraphs from delegates"
    capacity = _RECORDS_PER_OPERATOR * (operator_count + 2) + _LOOP_RECORDS * may_loop
    release, hold = ctypes.pythonapi.Py_DecRef, ctypes.pythonapi.Py_IncRef
    boxed = ctypes.py_object
    keeper = _Keeper(wrapper, lambda dead: release(boxed(dead)))
    hold(boxed(keeper))
    keeper.clock = Clock(contexts, capacity)
    return keeper.clock


def _is_allocated(wrapper: Any) -> bool:
    ends = [(0, int(index)) for index in (*wrapper.InputIndices(), *wrapper.OutputIndices())]
    for key, signature in wrapper.GetSignatureDefs().items():
        subgraph = wrapper.GetSubgraphIndexFromSignature(key)
        ends += [(subgraph, i) for i in (*signature["inputs"].values(), *signature["outputs"].values())]
    for subgraph, index in ends:
        with suppress(ValueError, RuntimeError):  # it has no memory
            if wrapper.tensor(wrapper, index, subgraph).size:
                return True
    return any(wrapper.NodeName(node) == "DELEGATE" for node in range(wrapper.NumNodes()))


@functools.cache
def why_no_clock() -> str | None:
    """Return why LiteRT's interpreters cannot be timed in place, or None if they can."""
    if not LIBRARY.exists():
        return "optap was installed without a C compiler"
    try:
        library()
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
    (context,) = _find_contexts(wrapper)
    _check_context(context.address, wrapper)
    _require(_node_codes(context) == [_FULLY_CONNECTED_CODE, _SIGN_CODE], "a registration")
    tensors, first = map(_ints, _read("2Q", next(context.nodes())[1])), subgraph.operators[0]
    _require(list(tensors) == [first.inputs, first.outputs], "a node")
    timer = Clock([context], 64)
    try:
        wrapper.AllocateTensors(0)
        _require(_node_codes(context) == [DELEGATE_CODE, _SIGN_CODE], "a delegate's registration")
        (parameters,) = _read("Q", _parameters_at(next(context.nodes())[1]))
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
    wrapper.SetNumThreads(_CHECKED_THREADS)
    threads, get_external, set_external, _, profiler = _read("i2Q?Q", address + _THREADS_AT)
    wrapper.SetNumThreads(1)
    _require(threads == _CHECKED_THREADS and get_external and set_external and not profiler, "the context")


def _check_runs(timer: Clock, wrapper: Any) -> None:
    tape = timer.tape
    for names_capacity in (0, tape[NAMES_CAPACITY]):  # at first, no pointer from XNNPACK is followed
        tape[NAMES_CAPACITY], tape[COUNT], tape[IS_ON] = names_capacity, 0, 1
        start_ns = perf_counter_ns()
        wrapper.Invoke(0)
        _require(3 <= tape[COUNT] <= 6, "the profiler")
    *rest, sign = timer.records()
    _require(any(str(kernel.what).startswith("Fully Connected") for kernel in rest), "a kernel's name")
    _require(start_ns <= tape[sign.start_at] <= perf_counter_ns(), "the clock")


def _node_codes(context: Context) -> list[int]:
    registrations = [registration for _, _, registration in context.nodes()]
    _require(all(_read("Q", at + _INVOKE_AT)[0] for at in registrations), "a kernel function")
    return [_read("i", at + BUILTIN_CODE_AT)[0] for at in registrations]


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
