"""The linear executor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import call, itemgetter, setitem
from time import perf_counter_ns
from typing import Any

from instrument import SUBGRAPH_TAG, EventType, Step, Steps
from runtime.engine_messages import engine_message
from runtime.errors import InferenceError
from runtime.model.graph import Array
from runtime.stepwise.executor import Executor

_OPERATORS = int(EventType.OPERATOR_INVOKE_EVENT)
_INSIDE = _OPERATORS | int(EventType.TENSOR_EVENT)


class LinearExecutor(Executor):
    """Runs the jobs in the order that they are given."""

    _calls: Sequence[Callable[[], Any]] = ()
    """While no tensor moves: the copies, clock readings and kernels of a whole run."""

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        probe = self._channel.probe
        is_recorded = probe and self._channel.wants & _INSIDE == _OPERATORS and not probe.wants_live
        if not (probe and is_recorded and self._calls and [a.shape for a in inputs] == self._sized_for):
            return super().run(inputs)
        self._values.update(zip(self.subgraph.inputs, inputs, strict=True))
        try:
            probe.spans(self._steps, self._pick_times(list(map(call, self._calls))))
        except (RuntimeError, ValueError) as error:
            raise InferenceError(f"the run failed: {engine_message(error)}") from error
        return [self._values[tensor] for tensor in self.subgraph.outputs]

    def _run_jobs(self) -> None:
        for job in self.jobs:
            self._run_job(job)
        if self._is_dynamic:
            is_fixed = all(job.kernel.fixed and job.is_plain and not job.metered for job in self.jobs)
            self._calls = self._list_calls() if is_fixed and self.jobs else ()

    def _list_calls(self) -> list[Callable[[], Any]]:
        calls: list[Callable[[], Any]] = []
        index, values = self.subgraph.index, self._values
        steps = [Step(SUBGRAPH_TAG, 0, None, index, EventType.DEFAULT)]
        for job in self.jobs:
            assert job.kernel.fixed is not None
            for view, tensor in zip(job.kernel.fixed.inputs, job.region.inputs, strict=True):
                if tensor in self.subgraph.inputs:  # it is another array in each run
                    calls.append(
                        partial(lambda view, tensor: setitem(view, ..., values[tensor]), view, tensor)
                    )
                else:
                    calls.append(partial(setitem, view, ..., values[tensor]))
            calls += perf_counter_ns, job.kernel.fixed.call, perf_counter_ns
            steps.append(Step(job.operator.type, job.operator.index, job.info, index, parent=0))
        marks = [mark for mark, function in enumerate(calls) if function is perf_counter_ns]
        self._steps, self._pick_times = Steps(steps), itemgetter(marks[0], marks[-1], *marks)
        return calls
