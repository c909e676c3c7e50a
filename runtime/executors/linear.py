"""The linear executor."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter_ns

from instrument.events import COSTLY_TYPES, EventType
from instrument.timetable import Steps
from runtime.executors.base import Executor
from runtime.graph.model import Array

_OPERATORS = int(EventType.OPERATOR_INVOKE_EVENT)

_Call = tuple[list[tuple[Array, int]], Callable[[], object]]
"""Where to copy which tensors, and what to call then."""


class LinearExecutor(Executor):
    """Runs the jobs in the order that they are given."""

    _shortcut: tuple[Steps, list[_Call]] | None = None

    def _run_jobs(self) -> None:
        if self._shortcut and not self._is_dynamic and self._only_records():
            self._run_by_the_clock(*self._shortcut)
            return
        for job in self.jobs:
            self._run_job(job)
        if self._is_dynamic:
            self._shortcut = self._find_shortcut()

    def _only_records(self) -> bool:
        return self._publisher.mask & COSTLY_TYPES == _OPERATORS and self._bus._takes_timetables()

    def _find_shortcut(self) -> tuple[Steps, list[_Call]] | None:
        """If no tensor will move while the input shapes stay, a run is only copies and calls."""
        calls = []
        for job in self.jobs:
            if job.kernel.fixed is None or not job.is_plain or job.metered:
                return None
            calls.append(
                (list(zip(job.kernel.fixed.inputs, job.region.inputs, strict=True)), job.kernel.fixed.call)
            )
        operators = [(job.operator.type, job.operator.index, job.info) for job in self.jobs]
        return Steps(self.subgraph.index, operators), calls

    def _run_by_the_clock(self, steps: Steps, calls: list[_Call]) -> None:
        values, times_ns = self._values, []
        try:
            for copies, call in calls:
                for view, tensor in copies:
                    view[...] = values[tensor]
                times_ns.append(perf_counter_ns())
                call()
                times_ns.append(perf_counter_ns())
        except BaseException as error:
            failed = len(times_ns) // 2
            self._bus._add_timetable(steps, [*times_ns, perf_counter_ns()], last_failed=True)
            if isinstance(error, Exception):
                raise self.jobs[failed].failure(error) from error
            raise
        self._bus._add_timetable(steps, times_ns)
