"""The linear executor."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import call, itemgetter, setitem
from time import perf_counter_ns
from typing import Any, NamedTuple

from instrument import bulk
from instrument.core.batches import Steps
from instrument.core.events import COSTLY_TYPES, EventType
from runtime.executors.base import Executor
from runtime.graph.model import Array

_OPERATORS = int(EventType.OPERATOR_INVOKE_EVENT)


class _Shortcut(NamedTuple):
    steps: Steps
    feeds: list[tuple[Array, int]]
    """Where each of the subgraph's inputs goes."""
    calls: list[Callable[[], Any]]
    """Copies, kernels and the clock, in one list that runs with no Python between them."""
    marks: list[int]
    """The places in `calls` of each job's start and end. Jobs with no copy between them share one."""


class LinearExecutor(Executor):
    """Runs the jobs in the order that they are given."""

    _shortcut: _Shortcut | None = None
    _is_fixed = _is_sharing = False
    _steps: Steps | None = None

    def _run_jobs(self) -> None:
        costly = self._channel.mask & COSTLY_TYPES
        only_records = costly == _OPERATORS and bulk.takes_timetables(self._bus)
        if self._is_fixed and not self._is_dynamic and (only_records or not costly):
            shortcut = self._shortcut = self._shortcut or self._find_shortcut()
            self._run_by_the_clock(shortcut, publishes=only_records)
            return
        self._shortcut = None  # `load` may end what the kernels have borrowed
        for job in self.jobs:
            self._run_job(job)
        if self._is_dynamic:
            self._is_fixed = all(job.kernel.fixed and job.is_plain and not job.metered for job in self.jobs)
            self._steps, self._is_sharing = None, False
        elif not self._is_sharing:
            self._share_buffers()

    def _share_buffers(self) -> None:
        """Spare the copies between fixed kernels, in a graph that has others too."""
        steady = {tensor for job in self.jobs if job.kernel.fixed for tensor in job.region.outputs}
        for job in self.jobs:
            if (fixed := job.kernel.fixed) and fixed.borrow:
                for position, tensor in enumerate(job.region.inputs):
                    if tensor in steady:
                        fixed.borrow(position, self._values[tensor])
        self._is_sharing = True

    def _find_shortcut(self) -> _Shortcut:
        """No tensor will move while the input shapes stay, so a run is only calls, and copies between."""
        feeds = []
        marks: list[int] = []
        calls: list[Callable[[], Any]] = []
        for job in self.jobs:
            fixed = job.kernel.fixed
            assert fixed is not None
            for position, (view, tensor) in enumerate(zip(fixed.inputs, job.region.inputs, strict=True)):
                if tensor in self.subgraph.inputs:
                    feeds.append((view, tensor))
                elif not (fixed.borrow and fixed.borrow(position, self._values[tensor])):
                    calls.append(_copier(view, self._values[tensor]))
            if not calls or calls[-1] is not perf_counter_ns:
                calls.append(perf_counter_ns)
            marks += len(calls) - 1, len(calls) + 1
            calls += fixed.call, perf_counter_ns
        operators = [(job.operator.type, job.operator.index, job.info) for job in self.jobs]
        self._steps = self._steps or Steps(self.subgraph.index, operators)
        return _Shortcut(self._steps, feeds, calls, marks)

    def _run_by_the_clock(self, shortcut: _Shortcut, *, publishes: bool) -> None:
        steps, feeds, calls, marks = shortcut
        for view, tensor in feeds:
            view[...] = self._values[tensor]
        results: list[Any] = []
        try:
            results.extend(map(call, calls))
        except BaseException as error:
            times_ns = [results[mark] for mark in marks if mark < len(results)]
            failed, is_in_a_job = divmod(len(times_ns), 2)
            if is_in_a_job and publishes:
                bulk.add_timetable(self._bus, steps, [*times_ns, perf_counter_ns()], last_failed=True)
            if is_in_a_job and isinstance(error, Exception):
                raise self.jobs[failed].failure(error) from error
            raise
        if publishes and marks:
            bulk.add_timetable(self._bus, steps, itemgetter(*marks)(results))


def _copier(target: Array, source: Array) -> Callable[[], None]:
    """As plain bytes where the layout allows, which skips numpy's checks."""
    if target.size and target.flags.c_contiguous and source.flags.c_contiguous:
        return partial(setitem, target.data.cast("B"), slice(None), source.data.cast("B"))
    return partial(setitem, target, ..., source)
