"""The plan for a ProfileObserver: stepwise, waiting for each operator, and with trials of other backends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter_ns

from instrument import Bus, EventType, OperatorInfo, Probe, raise_if_interruption
from runtime.model.graph import Array
from runtime.model.region import Region
from runtime.model.state import has_side_effects
from runtime.plans import Inputs, WrapperPlan
from runtime.stepwise.backend import Backend, Kernel
from runtime.stepwise.executor_plan import ExecutorPlan
from runtime.stepwise.job import Job, Values
from runtime.stepwise.planning import Candidates, Placement

WHOLE_SUBGRAPH = "FusedSubgraph"
"""In exec_time.json, the time of a subgraph compiled as one partition, at the sum of its operators' sizes."""


def _run_and_wait(backend: Backend, run: Callable[[], None]) -> None:
    """Wait for a backend that works asynchronously, so that the time lands on the right operator."""
    run()
    backend.sync()


class ProfilingPlan(WrapperPlan):
    """After the served run it publishes a trial event for each timing that the scheduler needs."""

    def __init__(self, stepwise: ExecutorPlan, placement: Placement, rivals: Candidates) -> None:
        """`rivals` holds the backends to try each operator on; it is empty outside profiling mode."""
        self.inner = stepwise
        self._trials: list[_Trial] = []
        for index, executor in stepwise.executors.items():
            for job in executor.jobs:
                if backend := placement.get((index, job.operator.index)):
                    job.wrap(partial(_run_and_wait, backend))
            self._add_trials(index, executor.jobs, rivals)

    def run(self, request: Inputs, probe: Probe | None) -> list[Array]:
        outputs: list[Array] = self.inner.run(request, probe)
        if probe and probe.wants & EventType.TRIAL_EVENT:
            with probe.resumer()():
                self._trials = [trial for trial in self._trials if trial.attempt(probe.bus)]
        return outputs

    def _add_trials(self, index: int, jobs: Sequence[Job], rivals: Candidates) -> None:
        options = [
            [] if has_side_effects(job.operator) else rivals.get((index, job.operator.index), [])
            for job in jobs
        ]
        for backend in dict.fromkeys(backend for backends in options for backend in backends):
            supported = [job for job, backends in zip(jobs, options, strict=True) if backend in backends]
            others = {other.name for backends in options for other in backends} - {backend.name}
            self._trials += [_Trial(backend, [job], job.region, sorted(others)) for job in supported]
            if backend.fuses and len(supported) == len(jobs) > 1:
                subgraph = jobs[0].region.subgraph
                whole = Region.around(jobs[0].region.model, subgraph, subgraph.operators)
                self._trials.append(_Trial(backend, jobs, whole, []))


class _Trial:
    """A region on a backend, fed with copies of what the served run fed it."""

    def __init__(self, backend: Backend, jobs: Sequence[Job], region: Region, senders: Sequence[str]) -> None:
        self._backend = backend
        self._jobs = jobs
        self._region = region
        self._senders = senders
        self._values: Values = jobs[0].values
        self._kernel: Kernel | None = None

    def attempt(self, bus: Bus) -> bool:
        """False if the backend fails, and so is not worth trying again."""
        if not all(tensor in self._values for tensor in self._region.inputs):
            return True  # a branch that has not run yet
        inputs = [self._values[tensor].copy() for tensor in self._region.inputs]
        try:
            if self._kernel is None:
                self._kernel = self._backend.compile(self._region)
                self._kernel.prepare()
                self._kernel(inputs)
            start_ns = perf_counter_ns()
            self._kernel.resize(inputs)
            self._kernel.load(inputs)
            loaded_ns = perf_counter_ns()
            self._kernel.run()
            self._backend.sync()
            end_ns = perf_counter_ns()
        except Exception as error:
            raise_if_interruption(error)
            return False
        first = self._jobs[0]
        size_bytes = sum(job.info.size_bytes for job in self._jobs)
        info = replace(first.info, backend=self._backend.name, size_bytes=size_bytes)
        tag = first.operator.type if len(self._jobs) == 1 else WHOLE_SUBGRAPH
        self._publish(bus, tag, info, end_ns - loaded_ns)
        # As in onert, a transfer goes by the name of the backend that it reaches.
        for sender in self._senders:
            transfer = OperatorInfo(backend=sender, size_bytes=sum(array.nbytes for array in inputs))
            self._publish(bus, self._backend.name, transfer, loaded_ns - start_ns)
        return True

    def _publish(self, bus: Bus, tag: str, info: OperatorInfo, duration_ns: int) -> None:
        place = self._region.operators[0].index, self._region.subgraph.index
        bus.add_event(tag, EventType.TRIAL_EVENT, duration_ns, *place, info)
