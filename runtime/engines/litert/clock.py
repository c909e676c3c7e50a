"""Times each node of a LiteRT interpreter in place, with the help of clock.c.

A stand-in on each node's `invoke` reads the clock, and XNNPACK reports its kernels to a profiler that we put
in the interpreter's C context. Both write to a tape, which Python reads after the run. None of those
structures is a promised interface, so call `clock_check.why_no_clock` before making a `Clock`.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from ctypes import CFUNCTYPE, POINTER, byref, c_int, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

LIBRARY = Path(__file__).with_name("libclock.so")

# Positions on the tape, as in clock.c.
_METHODS, IS_ON, COUNT, SIGNATURE, _CAPACITY, _, _, _, NAMES_CAPACITY, _NAMES, RECORDS = range(11)
RECORD_WIDTH, _START = 5, 2
_NAME_BYTES = 64

# Offsets in bytes: in a TfLiteContext, a TfLiteRegistration and a TfLiteNode.
_THREADS_AT, PROFILER_AT, BUILTIN_CODE_AT, _BUILTIN_DATA_AT = 72, 104, 40, 40
DELEGATE_CODE = 51

GetPlan, GetNode = CFUNCTYPE(c_int, c_void_p, c_void_p), CFUNCTYPE(c_int, c_void_p, c_int, c_void_p, c_void_p)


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


def find_contexts(wrapper: Any) -> list[Context]:
    """Return the context of each subgraph that delegates are offered.

    Call it before tensors are allocated.
    """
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
        tape[_CAPACITY], tape[NAMES_CAPACITY], tape[_NAMES] = (
            capacity,
            capacity * _NAME_BYTES,
            address + names_at,
        )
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
            name = (
                ""
                if what >= 0
                else bytes(self._names[-1 - what :][: 4 * _NAME_BYTES]).partition(b"\0")[0].decode()
            )
            records.append(Record(nodes[what] if what >= 0 else name, depth, at + _START, status != 0))
        return records

    @property
    def threads(self) -> int:
        """How many threads the interpreter was told to use."""
        return max(1, c_int.from_address(self._contexts[0].address + _THREADS_AT).value)


def parameters_at(node: int) -> int:
    """Return the address of the pointer to the TfLiteDelegateParams of a delegate's node."""
    return node + _BUILTIN_DATA_AT


def _replaced_by(node: int) -> tuple[int, ...]:
    parameters = ctypes.cast(parameters_at(node), POINTER(POINTER(c_void_p)))[0]
    return tuple(_int_array(parameters[1]))


def _int_array(address: int) -> list[int]:
    return list((c_int * c_int.from_address(address).value).from_address(address + 4))
