"""The linear executor."""

from __future__ import annotations

from functools import cached_property

from instrument import EventType, Step, Steps
from runtime.executors.base import Executor

_OPERATORS = int(EventType.OPERATOR_INVOKE_EVENT)
_INSIDE = _OPERATORS | int(EventType.TENSOR_EVENT)


class LinearExecutor(Executor):
    """Runs the jobs in the order that they are given."""

    _steps: Steps | None = None

    def _run_jobs(self) -> None:
        probe = self._channel.probe
        is_recorded = (
            probe and self._channel.wants & _INSIDE == _OPERATORS and not probe.wants_live & _OPERATORS
        )
        times_ns: list[int] | None = [] if is_recorded and self._is_flat else None
        is_complete = False
        try:
            for job in self.jobs:
                self._run_job(job, times_ns)
            is_complete = True
        finally:
            if self._is_dynamic:
                self._steps = None
            if times_ns and probe:
                self._steps = self._steps or Steps(
                    Step(job.operator.type, job.operator.index, job.info, self.subgraph.index)
                    for job in self.jobs
                )
                probe.spans(self._steps, times_ns, failed=() if is_complete else [len(times_ns) // 2 - 1])

    @cached_property
    def _is_flat(self) -> bool:
        """Whether no job can have events inside it, which need an open event for their parent."""
        return not any(job.operator.calls or job.operator.is_custom for job in self.jobs)
