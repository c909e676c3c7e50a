"""The one place that calls LiteRT's C profiler, to which XNNPACK reports the times of its kernels."""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Sequence
from ctypes import byref, c_void_p
from pathlib import Path

import numpy as np

from runtime.engines.litert.context import Context, why_layout_is_unknown
from runtime.engines.litert.kernel import RegionKernel
from runtime.model.graph import Array
from runtime.model.region import Region

Lineup = list[tuple[str, int]]
"""The tag and the index of each of a run's kernels. Runs with the same kernels share one."""

_LIBRARIES = {"linux": "libLiteRt.so", "darwin": "libLiteRt.dylib"}
_KERNEL_EVENTS = (4, 8)
_MAX_KERNELS_PER_OPERATOR = 64
_EVENT = np.dtype(
    [
        ("tag", np.uintp), ("type", np.int32), ("start_us", np.uint64), ("elapsed_us", np.int64),
        ("memory", np.uintp, 6), ("index", np.int64), ("subgraph", np.int64), ("source", np.int32),
    ],
    align=True,
)  # fmt: skip


class ProfiledKernel(RegionKernel):
    """One XNNPACK partition, whose kernels are timed. Raises RuntimeError."""

    def __init__(self, region: Region, *, threads: int) -> None:
        self._library = library = load_library()
        super().__init__(region, threads=threads, use_xnnpack=True)
        capacity = _MAX_KERNELS_PER_OPERATOR * len(region.operators)
        self._profiler = c_void_p()
        if status := library.LiteRtCreateProfiler(capacity, byref(self._profiler)):
            raise RuntimeError(f"LiteRtCreateProfiler gave status {status}")
        # Not at exit, when a daemon thread may be in a run.
        weakref.finalize(self, library.LiteRtDestroyProfiler, self._profiler).atexit = False
        self._context = Context(self._runner.interpreter.wrapper)
        self._context.set_profiler(self._profiler)
        self._count = ctypes.c_int()
        self._count_pointer = byref(self._count)
        self._lineup: Lineup | None = None
        self._make_room(0)

    def resize(self, inputs: Sequence[Array]) -> None:
        if [array.shape for array in inputs] != self._runner.shapes:
            self._lineup = None  # a kernel's tag names its variant, which may depend on the shapes
        super().resize(inputs)

    def run(self) -> Sequence[Array]:
        self._library.LiteRtStartProfiler(self._profiler)  # it forgets the run before
        return super().run()

    def timings(self) -> tuple[Lineup, list[int]]:
        """The kernels of the last run, and the microseconds that each took."""
        self._library.LiteRtGetNumProfilerEvents(self._profiler, self._count_pointer)
        count = self._count.value
        if count != len(self._events):
            self._make_room(count)
        if status := self._library.LiteRtGetProfilerEvents(self._profiler, count, self._events_pointer):
            raise RuntimeError(f"LiteRtGetProfilerEvents gave status {status}")
        if self._lineup is None:
            self._rows = np.flatnonzero(np.isin(self._events["type"], _KERNEL_EVENTS))
            self._lineup = [
                (ctypes.string_at(tag).decode(errors="replace"), index)
                for tag, index in self._events[self._rows][["tag", "index"]].tolist()
            ]
        return self._lineup, self._elapsed_us[self._rows].tolist()

    def _make_room(self, count: int) -> None:
        self._events = np.zeros(count, _EVENT)
        self._events_pointer = c_void_p(self._events.ctypes.data)
        self._elapsed_us = self._events["elapsed_us"]
        self._lineup = None


def load_library() -> ctypes.PyDLL:
    """Its calls here take a microsecond, so they keep the interpreter lock."""
    import ai_edge_litert

    if reason := why_layout_is_unknown():
        raise RuntimeError(reason)
    if sys.platform not in _LIBRARIES:
        raise RuntimeError(f"LiteRT's profiler is not known on {sys.platform}")
    return ctypes.PyDLL(str(Path(ai_edge_litert.__file__).with_name(_LIBRARIES[sys.platform])))
