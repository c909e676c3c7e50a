"""Puts a clock on an interpreter that somebody else owns, and keeps it for as long as that lives."""

from __future__ import annotations

import ctypes
import weakref
from contextlib import suppress
from typing import Any

from runtime.engines.litert.clock import Clock, find_contexts
from runtime.engines.litert.clock_check import why_no_clock

_RECORDS_PER_OPERATOR, _LOOP_RECORDS = 16, 200_000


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
    if reason := why_no_clock():
        return reason
    contexts = find_contexts(wrapper)
    if len(contexts) != wrapper.NumSubgraphs():
        return "LiteRT hides some of its subgraphs from delegates"
    capacity = _RECORDS_PER_OPERATOR * (wrapper.NumNodes() + 2) + _LOOP_RECORDS * (len(contexts) > 1)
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
