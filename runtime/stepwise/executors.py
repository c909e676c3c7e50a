"""The linear, dataflow and parallel executors.

Each feeds a subgraph, runs every job between its events, and collects the outputs.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent import futures  # its executor cannot be imported once the main thread has returned
from contextlib import nullcontext, suppress
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from operator import call, itemgetter, setitem
from time import perf_counter_ns
from typing import Any

from instrument import SUBGRAPH_TAG, EventType, Probe, Step, Steps
from runtime.errors import InferenceError, engine_message
from runtime.model.describing import Taps, taps_of
from runtime.model.graph import Array, Shape, Subgraph
from runtime.plans import timing_subgraph
from runtime.stepwise.job import Job, JobGraph, ReadyJobs, Values

_OPERATORS, _TENSORS = int(EventType.OPERATOR_INVOKE_EVENT), int(EventType.TENSOR_EVENT)
_INSIDE = _OPERATORS | _TENSORS


@dataclass
class Channel:
    """Shared by a plan's executors: the current run's probe, and the event types to publish through it."""

    probe: Probe | None = None
    wants: int = 0


class Executor(ABC):
    """Runs one subgraph, for one caller at a time. A subclass decides the order of the jobs."""

    def __init__(self, subgraph: Subgraph, jobs: Sequence[Job], values: Values, channel: Channel) -> None:
        self.subgraph = subgraph
        self.jobs = jobs
        self._values = values
        self._channel = channel
        self._input_taps = taps_of(subgraph, (), with_inputs=True)
        self._sized_for: list[Shape] | None = None
        self._is_dynamic = False

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The outputs are borrowed from the kernels: copy them before the next run."""
        subgraph, values, probe = self.subgraph, self._values, self._channel.probe
        if self._is_dynamic:
            for job in self.jobs:
                job.sequence.init_running()
        shapes = [array.shape for array in inputs]
        self._is_dynamic = shapes != self._sized_for
        self._sized_for = None  # a run that fails leaves some kernels resized and some not
        values.update(zip(subgraph.inputs, inputs, strict=True))
        with timing_subgraph(probe, self._channel.wants, subgraph.index):
            self._publish(self._input_taps)
            self._run_jobs()
        self._sized_for = shapes
        return [values[tensor] for tensor in subgraph.outputs]

    @abstractmethod
    def _run_jobs(self) -> None:
        """Call `_run_job` for every job, each after those whose outputs it reads."""

    def _run_job(self, job: Job) -> None:
        channel, kernel, operator, values = self._channel, job.kernel, job.operator, self._values
        is_dynamic, probe, event = self._is_dynamic, channel.probe, None
        if is_dynamic:
            job.sequence.enable_dynamic_shape_inferer()
        else:
            kernel.load([values[tensor] for tensor in job.region.inputs])
        if probe and channel.wants & _OPERATORS:
            event = probe.begin(operator.type, operator.index, job.info, subgraph=self.subgraph.index)
        is_failed, start_ns = True, perf_counter_ns()
        try:
            job.sequence.run()
            is_failed = False
        except InferenceError:
            raise
        except Exception as error:
            raise job.failure(error) from error
        finally:
            end_ns = perf_counter_ns()
            if not is_failed and (is_dynamic or (kernel.output_shapes_vary and job.has_new_output_shapes())):
                self._is_dynamic = True
                job.note_shapes()
            if event and probe:
                event.operator = job.info
                probe.end(event, failed=is_failed)
        if job.metered and (meter := job.metered.meter) and meter.is_on:
            meter.count(end_ns - start_ns)
        if channel.wants & _TENSORS:
            self._publish(job.taps)

    def _publish(self, taps: Taps) -> None:
        if self._channel.wants & _TENSORS and self._channel.probe:
            self._channel.probe.tensors(taps.group, [self._values[tensor] for tensor in taps.tensors])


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


class DataflowExecutor(LinearExecutor):
    """Runs the highest-ranked ready job first. On one thread the order is fixed, so we find it once."""

    def __init__(
        self, subgraph: Subgraph, jobs: Sequence[Job], values: Values, channel: Channel, graph: JobGraph
    ) -> None:
        ready, order = ReadyJobs(graph), []
        while ready:
            order.append(ready.take())
            ready.finish(order[-1])
        super().__init__(subgraph, [jobs[position] for position in order], values, channel)


class ParallelExecutor(Executor):
    """Runs independent jobs side by side, by rank.

    The caller's thread works too, and workers only help it. So a run finishes even if they are all busy or,
    after a fork, gone.
    """

    def __init__(
        self,
        subgraph: Subgraph,
        jobs: Sequence[Job],
        values: Values,
        channel: Channel,
        graph: JobGraph,
        workers: futures.ThreadPoolExecutor,
    ) -> None:
        super().__init__(subgraph, jobs, values, channel)
        self._graph = graph
        self._workers = workers

    def _run_jobs(self) -> None:
        probe = self._channel.probe
        resume = probe.resumer() if probe else nullcontext

        def run_job(position: int) -> None:
            with resume():
                self._run_job(self.jobs[position])

        _Round(ReadyJobs(self._graph), run_job, self._workers).run()


class _Round:
    """One run of the parallel executor: its ready jobs, and the threads that take them."""

    def __init__(
        self, ready: ReadyJobs, run_job: Callable[[int], None], workers: futures.ThreadPoolExecutor
    ) -> None:
        self._ready = ready
        self._run_job = run_job
        self._workers = workers
        self._changed = threading.Condition()
        self._running: set[int] = set()  # thread ids
        self._helpers_called = 0
        self._error: BaseException | None = None

    def run(self) -> None:
        try:
            self._work(waits=True)
        except BaseException as error:  # Ctrl-C between two jobs
            self._error = error
        with self._changed:  # no kernel may still be running when the plan is handed on
            self._running.discard(threading.get_ident())
            self._changed.wait_for(lambda: not self._running)
        if self._error:
            raise self._error

    def _work(self, *, waits: bool) -> None:
        thread, position = threading.get_ident(), None
        while True:
            with self._changed:
                if position is not None:
                    self._running.remove(thread)
                    self._ready.finish(position)
                    self._changed.notify()
                elif not waits:
                    self._helpers_called -= 1
                while waits and self._running and not self._ready:
                    self._changed.wait()
                if self._error or not self._ready:
                    return
                position = self._ready.take()
                self._running.add(thread)
                self._call_helpers()
            try:
                self._run_job(position)
            except BaseException as error:
                self._error = self._error or error

    def _call_helpers(self) -> None:
        with suppress(RuntimeError):  # the session has closed, or no thread can be started
            while self._helpers_called < len(self._ready):
                self._workers.submit(copy_context().run, self._work, waits=False)
                self._helpers_called += 1
