"""The linear executor."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter_ns
from typing import Any, NamedTuple

from instrument.events import COSTLY_TYPES, EventType
from instrument.timetable import Steps
from runtime.executors.base import Executor
from runtime.graph.model import Array

_OPERATORS = int(EventType.OPERATOR_INVOKE_EVENT)


class _Shortcut(NamedTuple):
    steps: Steps
    feeds: list[tuple[Array, int]]
    """Where each of the subgraph's inputs goes."""
    calls: list[tuple[list[tuple[Any, Any]], Callable[[], object]]]
    """For each job, its copies as target and source, and what to call then."""


class LinearExecutor(Executor):
    """Runs the jobs in the order that they are given."""

    _shortcut: _Shortcut | None = None

    def _run_jobs(self) -> None:
        if self._shortcut and not self._is_dynamic and self._only_records():
            self._run_by_the_clock(self._shortcut)
            return
        for job in self.jobs:
            self._run_job(job)
        if self._is_dynamic:
            self._shortcut = self._find_shortcut()

    def _only_records(self) -> bool:
        return self._publisher.mask & COSTLY_TYPES == _OPERATORS and self._bus._takes_timetables()

    def _find_shortcut(self) -> _Shortcut | None:
        """If no tensor will move while the input shapes stay, a run is only copies and calls."""
        feeds, calls = [], []
        for job in self.jobs:
            if job.kernel.fixed is None or not job.is_plain or job.metered:
                return None
            pairs = list(zip(job.kernel.fixed.inputs, job.region.inputs, strict=True))
            feeds += [(view, i) for view, i in pairs if i in self.subgraph.inputs]
            copies = [_copy(view, self._values[i]) for view, i in pairs if i not in self.subgraph.inputs]
            calls.append((copies, job.kernel.fixed.call))
        operators = [(job.operator.type, job.operator.index, job.info) for job in self.jobs]
        return _Shortcut(Steps(self.subgraph.index, operators), feeds, calls)

    def _run_by_the_clock(self, shortcut: _Shortcut) -> None:
        for view, tensor in shortcut.feeds:
            view[...] = self._values[tensor]
        times_ns: list[int] = []
        try:
            for copies, call in shortcut.calls:
                for target, source in copies:
                    target[:] = source
                times_ns.append(perf_counter_ns())
                call()
                times_ns.append(perf_counter_ns())
        except BaseException as error:
            failed = len(times_ns) // 2
            self._bus._add_timetable(shortcut.steps, [*times_ns, perf_counter_ns()], last_failed=True)
            if isinstance(error, Exception):
                raise self.jobs[failed].failure(error) from error
            raise
        self._bus._add_timetable(shortcut.steps, times_ns)


def _copy(target: Array, source: Array) -> tuple[Any, Any]:
    """As plain bytes where the layout allows, which skips numpy's checks."""
    if target.size and target.flags.c_contiguous and source.flags.c_contiguous:
        return target.data.cast("B"), source.data.cast("B")
    return target[None], source
