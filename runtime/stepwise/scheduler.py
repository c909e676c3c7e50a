"""The heterogeneous scheduler: places operators by their measured times, and the plan that measures them."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import perf_counter_ns

from instrument import Bus, EventType, OperatorInfo, Probe, raise_if_interruption
from runtime.config.operator_names import onert_name
from runtime.config.settings import Config
from runtime.model.graph import Array, Model, Operator, Subgraph
from runtime.model.region import Region
from runtime.model.state import has_side_effects
from runtime.plans import Inputs, WrapperPlan
from runtime.stepwise.backend import Backend, Kernel
from runtime.stepwise.executor_plan import ExecutorPlan
from runtime.stepwise.job import Job, describe_operator
from runtime.stepwise.planning import Candidates, OperatorKey, Placement
from sinks.exec_time import UNSUPPORTED_US, ExecTimes, ExecTimeSink, read_exec_times

EXEC_TIME_FILE = "exec_time.json"
WHOLE_SUBGRAPH = "FusedSubgraph"
"""In exec_time.json, the time of a subgraph compiled as one partition, at the sum of its operators' sizes."""

_BYTES_PER_US_UNMEASURED = 400  # onert's figure
_PARTITION_US = 8.0  # the executor's own work for one more job
_MIXED_MUST_GAIN = 0.1  # timings are noisy, and one backend keeps the engine's whole-graph optimisations


def exec_time_sink(path: Path | None) -> ExecTimeSink:
    """Make a sink that spells operator types as onert does."""
    return ExecTimeSink(path, spell=onert_name)


def stored_times(config: Config) -> ExecTimes:
    """Read the times in the workspace, if there are any."""
    path = config.workspace and config.workspace / EXEC_TIME_FILE
    return read_exec_times(path) if path and path.exists() else ExecTimes()


class Scheduler:
    def __init__(self, times: ExecTimes, candidates: Candidates) -> None:
        self._times = times
        self._candidates = candidates
        self.placement: Placement = {key: backends[0] for key, backends in candidates.items()}
        self.costs_us: dict[OperatorKey, float] = {}
        """Each measured operator's mean time over its backends, from which the executors rank jobs."""

    def schedule(self, model: Model) -> None:
        """Update `placement` for a folded model. An unmeasured operator stays on its first backend."""
        for subgraph in model.subgraphs:
            operators = [op for op in subgraph.operators if (subgraph.index, op.index) in self._candidates]
            if operators:
                for operator, backend in zip(operators, self._choose(subgraph, operators), strict=True):
                    self.placement[subgraph.index, operator.index] = backend

    def _choose(self, subgraph: Subgraph, operators: list[Operator]) -> list[Backend]:
        """Return a backend for each operator, along the path that finishes earliest overall.

        Choosing greedily would pay for a transfer out and not see the one back.
        """
        times_us = self._fused_times_us(subgraph, operators)
        finishes_us = dict(times_us[0])
        came_from: list[dict[Backend, Backend]] = []
        for operator, options in zip(operators[1:], times_us[1:], strict=True):
            size_bytes = sum(
                t.size_bytes for i in operator.inputs if i >= 0 and not (t := subgraph.tensors[i]).is_constant
            )
            best_last, next_us = {}, {}
            for backend, own_us in options.items():
                starts = {b: us + self._transfer_us(b, backend, size_bytes) for b, us in finishes_us.items()}
                best_last[backend] = min(starts, key=starts.__getitem__)
                next_us[backend] = starts[best_last[backend]] + own_us
            came_from.append(best_last)
            finishes_us = next_us
        path = [min(finishes_us, key=finishes_us.__getitem__)]
        for step in reversed(came_from):
            path.append(step[path[-1]])
        alone_us = {b: sum(us[b] for us in times_us) for b in times_us[0] if all(b in us for us in times_us)}
        if alone_us and min(finishes_us.values()) > (1 - _MIXED_MUST_GAIN) * min(alone_us.values()):
            # The earlier backend in the list keeps a near tie.
            bar_us = min(alone_us.values()) * (1 + _MIXED_MUST_GAIN / 3)
            return [next(backend for backend, us in alone_us.items() if us <= bar_us)] * len(operators)
        return path[::-1]

    def _fused_times_us(self, subgraph: Subgraph, operators: list[Operator]) -> list[dict[Backend, float]]:
        """Return each operator's time on each backend, scaled by what fusing the subgraph gained there."""
        times_us, size_bytes = [], 0
        infos = [describe_operator(subgraph, operator, "", {}) for operator in operators]
        for operator, info in zip(operators, infos, strict=True):
            key = subgraph.index, operator.index
            size_bytes += info.size_bytes
            names = [backend.name for backend in self._candidates[key]]
            stored_us = self._times.lookup_operator(names, operator.type, info, spell=onert_name)
            found = dict(zip(self._candidates[key], stored_us, strict=True))
            usable = [backend for backend, us in found.items() if us != UNSUPPORTED_US] or list(found)
            measured = {b: float(us) for b in usable if (us := found[b]) is not None and us != UNSUPPORTED_US}
            if measured:
                self.costs_us[key] = statistics.fmean(measured.values())
            times_us.append(measured or {usable[0]: 0.0})
        for backend in times_us[0].copy():
            records = self._times.records(backend.name, WHOLE_SUBGRAPH, infos[0].is_quantized)
            if size_bytes in records and all(backend in us for us in times_us):
                share = records[size_bytes] / max(1.0, sum(us[backend] for us in times_us))
                for options in times_us:
                    options[backend] *= share
        return times_us

    def _transfer_us(self, source: Backend, target: Backend, size_bytes: int) -> float:
        if source is target:
            return 0.0 if target.fuses else _PARTITION_US
        measured_us = self._times.lookup(source.name, target.name, False, size_bytes)
        return _PARTITION_US + (size_bytes / _BYTES_PER_US_UNMEASURED if measured_us is None else measured_us)


def _run_and_wait(backend: Backend, run: Callable[[], None]) -> None:
    """Wait for a backend that works asynchronously, so that the time lands on the right operator."""
    run()
    backend.sync()


class ProfilingPlan(WrapperPlan):
    """The plan for a ProfileObserver: stepwise, waiting for each operator, and with trials of other backends.

    After the served run it publishes a trial event for each timing that the scheduler needs.
    """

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


@dataclass
class _Trial:
    """A region on a backend, fed with copies of what the served run fed it."""

    backend: Backend
    jobs: Sequence[Job]
    region: Region
    senders: Sequence[str]
    kernel: Kernel | None = None

    def attempt(self, bus: Bus) -> bool:
        """False if the backend fails, and so is not worth trying again."""
        first = self.jobs[0]
        if not all(tensor in first.values for tensor in self.region.inputs):
            return True  # a branch that has not run yet
        inputs = [first.values[tensor].copy() for tensor in self.region.inputs]
        try:
            if self.kernel is None:
                self.kernel = self.backend.compile(self.region)
                self.kernel.prepare()
                self.kernel(inputs)
            start_ns = perf_counter_ns()
            self.kernel.resize(inputs)
            self.kernel.load(inputs)
            loaded_ns = perf_counter_ns()
            self.kernel.run()
            self.backend.sync()
            end_ns = perf_counter_ns()
        except Exception as error:
            raise_if_interruption(error)
            return False
        size_bytes = sum(job.info.size_bytes for job in self.jobs)
        info = replace(first.info, backend=self.backend.name, size_bytes=size_bytes)
        tag = first.operator.type if len(self.jobs) == 1 else WHOLE_SUBGRAPH
        self._publish(bus, tag, info, end_ns - loaded_ns)
        # As in onert, a transfer goes by the name of the backend that it reaches.
        for sender in self.senders:
            transfer = OperatorInfo(backend=sender, size_bytes=sum(array.nbytes for array in inputs))
            self._publish(bus, self.backend.name, transfer, loaded_ns - start_ns)
        return True

    def _publish(self, bus: Bus, tag: str, info: OperatorInfo, duration_ns: int) -> None:
        place = self.region.operators[0].index, self.region.subgraph.index
        bus.add_event(tag, EventType.TRIAL_EVENT, duration_ns, *place, info)
