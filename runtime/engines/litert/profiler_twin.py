"""Kernel events for an install without the clock: a twin of whole partitions, with LiteRT's profiler on.

Python has no call to profile a delegate. That takes one pointer in the interpreter's TfLiteContext.
"""

from __future__ import annotations

import ctypes
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from graphlib import TopologicalSorter
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import numpy as np

from instrument import EventType, OperatorInfo, Step, Steps
from runtime.engines.litert.backend import RegionKernel, XnnpackBackend
from runtime.engines.litert.clock import PROFILER_AT
from runtime.engines.litert.layout import PARTITION_TAG, XNNPACK, partition_info
from runtime.model.graph import Array, Model, Operator, Subgraph
from runtime.model.region import Region
from runtime.stepwise.backend import Kernel
from runtime.stepwise.executor_plan import ExecutorPlan
from runtime.stepwise.executors import Channel, LinearExecutor
from runtime.stepwise.job import Job
from runtime.stepwise.planning import Placement

KNOWN_VERSIONS = ("2.3", "2.4")
"""The structures here are not a stable interface; these releases are known to have them."""

_ALLOWS_DYNAMIC_TENSORS = 1
_Prepare = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)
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
_KERNEL = EventType.DELEGATE_OPERATOR_INVOKE_EVENT


class _Delegate(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("prepare", _Prepare),
        ("buffer_functions", c_void_p * 3),
        ("flags", c_int64),
        ("builder", c_void_p),
    )


def why_layout_is_unknown() -> str | None:
    import ai_edge_litert

    version = ai_edge_litert.__version__
    if ".".join(version.split(".")[:2]) in KNOWN_VERSIONS and ctypes.sizeof(c_void_p) == 8:
        return None
    return f"the C structures of LiteRT {version} are not known, only those of {' and '.join(KNOWN_VERSIONS)}"


def _set_profiler(wrapper: Any, profiler: c_void_p) -> _Delegate:
    """Put a profiler in the first subgraph's context, before tensors are allocated. Keep what it returns.

    Only delegates report to it. The interpreter's own events would each measure the whole heap.
    """
    contexts: list[int] = []

    def prepare(context: int, delegate: int) -> int:
        contexts.append(context)
        return 0

    # A delegate that takes no operator changes nothing, and is still shown the context.
    delegate = _Delegate(prepare=_Prepare(prepare), flags=_ALLOWS_DYNAMIC_TENSORS)
    wrapper.ModifyGraphWithDelegate(ctypes.addressof(delegate))
    tensor_count, place = c_size_t.from_address(contexts[0]), c_void_p.from_address(contexts[0] + PROFILER_AT)
    if tensor_count.value != wrapper.NumTensors(0) or place.value:
        raise RuntimeError("this LiteRT's TfLiteContext is not laid out as its version suggests")
    place.value = profiler.value
    return delegate


class ProfiledKernel(RegionKernel):
    """One XNNPACK partition, whose kernels are timed. Raises RuntimeError."""

    def __init__(self, region: Region, *, threads: int) -> None:
        self._library = library = _load_library()
        super().__init__(region, threads=threads, use_xnnpack=True)
        capacity = _MAX_KERNELS_PER_OPERATOR * len(region.operators)
        self._profiler = c_void_p()
        if status := library.LiteRtCreateProfiler(capacity, byref(self._profiler)):
            raise RuntimeError(f"LiteRtCreateProfiler gave status {status}")
        # Not at exit, when a daemon thread may be in a run.
        weakref.finalize(self, library.LiteRtDestroyProfiler, self._profiler).atexit = False
        self._delegate = _set_profiler(self._runner.interpreter.wrapper, self._profiler)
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


def _load_library() -> ctypes.PyDLL:
    """Its calls here take a microsecond, so they keep the interpreter lock."""
    import ai_edge_litert

    if reason := why_layout_is_unknown():
        raise RuntimeError(reason)
    if sys.platform not in _LIBRARIES:
        raise RuntimeError(f"LiteRT's profiler is not known on {sys.platform}")
    return ctypes.PyDLL(str(Path(ai_edge_litert.__file__).with_name(_LIBRARIES[sys.platform])))


class KernelsPlan(ExecutorPlan):
    """For a model that is placed on `backend` alone."""

    publishes = ~int(EventType.OPERATOR_INVOKE_EVENT)

    def __init__(self, model: Model, placement: Placement) -> None:
        """`model` has its constants folded."""
        backend = next(iter(placement.values()))
        assert isinstance(backend, XnnpackBackend)
        self._backend = backend
        super().__init__(model, placement, self._partitions, LinearExecutor)
        for executor in self.executors.values():
            positions = itertools.count()
            for job in executor.jobs:
                if (executor.subgraph.index, job.operator.index) in placement:
                    job.wrap(_TimedJob(self._channel, job, positions))

    def _compile(self, region: Region) -> Kernel:
        if self._backend.takes(region):
            return ProfiledKernel(region, threads=self._backend.threads)
        return super()._compile(region)

    def _partitions(self, subgraph: Subgraph, placement: Placement) -> list[list[Operator]]:
        group_of = {i: -1 - number for i, number in self._backend.partitions(self._model, subgraph).items()}
        groups: dict[int, list[Operator]] = {}
        order: TopologicalSorter[int] = TopologicalSorter()
        for operator in subgraph.operators:
            group = group_of.setdefault(operator.index, operator.index)
            groups.setdefault(group, []).append(operator)
            before = {
                group_of[subgraph.producers[i].index] for i in operator.inputs if i in subgraph.producers
            }
            order.add(group, *sorted(before - {group}))
        return [groups[group] for group in order.static_order()]


class _TimedJob:
    """Times a partition with its kernels, or an operator that XNNPACK declines, which is one kernel.

    The profiler gives no start times, so the kernels are laid end to end from the start of the call.
    """

    def __init__(self, channel: Channel, job: Job, partition_positions: Iterator[int]) -> None:
        self._channel, self._kernel, subgraph = channel, job.kernel, job.region.subgraph.index
        if isinstance(job.kernel, ProfiledKernel):
            info = partition_info(job.region.operators)
            step = Step(PARTITION_TAG, next(partition_positions), info, subgraph, EventType.DEFAULT, -1, True)
        else:
            info = OperatorInfo(job.info.name, "litert")
            step = Step(job.operator.type, job.operator.index, info, subgraph, _KERNEL, -1, True)
        self._steps, self._lineup = Steps([step]), Lineup()

    def __call__(self, run: Callable[[], None]) -> None:
        start_ns = perf_counter_ns()
        run()
        times_ns = [start_ns, perf_counter_ns()]
        if not self._channel.probe:
            return
        lineup, elapsed_us = self._kernel.timings() if isinstance(self._kernel, ProfiledKernel) else ([], [])
        if lineup != self._lineup:
            whole = self._steps[0]
            kernels = [Step(tag, index, XNNPACK, whole.subgraph, _KERNEL, 0, True) for tag, index in lineup]
            self._lineup, self._steps = lineup, Steps([whole, *kernels])
        for duration_us in elapsed_us:
            times_ns += start_ns, (start_ns := start_ns + duration_us * 1000)
        self._channel.probe.spans(self._steps, times_ns)
