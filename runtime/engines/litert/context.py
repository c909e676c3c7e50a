"""An interpreter's TfLiteContext, the C structure through which delegates and kernels see the graph.

Python has no call to profile a delegate. That takes one pointer in here.
"""

from __future__ import annotations

import ctypes
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from typing import Any

KNOWN_VERSIONS = ("2.3", "2.4")
"""The structures below are not a stable interface; these releases are known to have them."""

_ALLOWS_DYNAMIC_TENSORS = 1
_Prepare = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)


class _Delegate(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("prepare", _Prepare),
        ("buffer_functions", c_void_p * 3),
        ("flags", c_int64),
        ("builder", c_void_p),
    )


class _Context(ctypes.Structure):
    _fields_ = (
        ("tensor_count", c_size_t),
        ("get_execution_plan", c_void_p),
        ("tensors", c_void_p),
        ("graph_functions", c_void_p * 6),
        ("threads", c_int),
        ("external_context_functions", c_void_p * 2),
        ("allows_fp16", c_bool),
        ("profiler", c_void_p),
    )


def why_layout_is_unknown() -> str | None:
    import ai_edge_litert

    version = ai_edge_litert.__version__
    if ".".join(version.split(".")[:2]) in KNOWN_VERSIONS and ctypes.sizeof(c_void_p) == 8:
        return None
    return f"the C structures of LiteRT {version} are not known, only those of {' and '.join(KNOWN_VERSIONS)}"


class Context:
    """That of the first subgraph. Make it before tensors are allocated, and keep it while `wrapper` runs."""

    def __init__(self, wrapper: Any) -> None:
        addresses: list[int] = []

        def prepare(context: int, delegate: int) -> int:
            addresses.append(context)
            return 0

        # A delegate that takes no operator changes nothing, and is still shown the context.
        self._delegate = _Delegate(prepare=_Prepare(prepare), flags=_ALLOWS_DYNAMIC_TENSORS)
        self._wrapper = wrapper
        wrapper.ModifyGraphWithDelegate(ctypes.addressof(self._delegate))
        self._context = _Context.from_address(addresses[0])
        if self._context.tensor_count != wrapper.NumTensors(0) or self._context.profiler:
            raise RuntimeError("this LiteRT's TfLiteContext is not laid out as its version suggests")

    def set_profiler(self, profiler: c_void_p) -> None:
        """Only delegates report to it. The interpreter's own events would each measure the whole heap."""
        self._context.profiler = profiler
