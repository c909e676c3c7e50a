"""What every executor does: feed a subgraph, run each job between its events, collect the outputs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter_ns

from instrument import Bus, EventType, Status, bulk
from instrument.core.events import SUBGRAPH_TAG, Shape
from runtime.errors import InferenceError
from runtime.executors.job import Job, Values
from runtime.graph.model import Array, Subgraph
from runtime.graph.taps import Taps, taps_of

_DEFAULT = EventType.DEFAULT
_OPERATOR = EventType.OPERATOR_INVOKE_EVENT
_DEFAULT_BIT, _OPERATOR_BIT, _TENSOR_BIT = int(_DEFAULT), int(_OPERATOR), int(EventType.TENSOR_EVENT)


@dataclass
class Channel:
    """Shared by a plan's executors: where events go, and which types to publish in the current run."""

    bus: Bus
    mask: int = 0


class Executor(ABC):
    """Runs one subgraph, for one caller at a time. A subclass decides the order of the jobs."""

    def __init__(self, subgraph: Subgraph, jobs: Sequence[Job], values: Values, channel: Channel) -> None:
        self.subgraph = subgraph
        self.jobs = jobs
        self._values = values
        self._channel = channel
        self._bus = channel.bus
        self._input_taps = taps_of(subgraph, (), with_inputs=True)
        self._sized_for: list[Shape] | None = None
        self._is_dynamic = False

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """The outputs are borrowed from the kernels: copy them before the next run."""
        subgraph, values, bus = self.subgraph, self._values, self._bus
        if self._is_dynamic:
            for job in self.jobs:
                job.sequence.init_running()
        shapes = [array.shape for array in inputs]
        self._is_dynamic = shapes != self._sized_for
        self._sized_for = None  # a run that fails leaves some kernels resized and some not
        values.update(zip(subgraph.inputs, inputs, strict=True))
        handle = None
        if self._channel.mask & _DEFAULT_BIT:
            handle = bus.begin_event(SUBGRAPH_TAG, _DEFAULT, 0, subgraph.index)
        try:
            if self._channel.mask & _TENSOR_BIT:
                self._publish(self._input_taps)
            self._run_jobs()
        except BaseException:
            bus.end_event(handle, status=Status.ERROR)
            raise
        bus.end_event(handle)
        self._sized_for = shapes
        return [values[tensor] for tensor in subgraph.outputs]

    @abstractmethod
    def _run_jobs(self) -> None:
        """Call `_run_job` for every job, each after those whose outputs it reads."""

    def _run_job(self, job: Job) -> None:
        bus, kernel, operator, values = self._bus, job.kernel, job.operator, self._values
        is_dynamic = self._is_dynamic
        if is_dynamic:
            job.sequence.enable_dynamic_shape_inferer()
        else:
            kernel.load([values[tensor] for tensor in job.region.inputs])
        event = None
        if self._channel.mask & _OPERATOR_BIT:
            event = bus.begin_event(operator.type, _OPERATOR, operator.index, self.subgraph.index, job.info)
        try:
            if job.metered and (meter := job.metered.meter) and meter.is_on:
                start_ns = perf_counter_ns()
                job.sequence.run()
                meter.count(perf_counter_ns() - start_ns)
            else:
                job.sequence.run()
        except BaseException as error:
            bus.end_event(event, status=Status.ERROR)
            if isinstance(error, Exception) and not isinstance(error, InferenceError):
                raise job.failure(error) from error
            raise
        if is_dynamic or (kernel.output_shapes_vary and job.has_new_output_shapes()):
            self._is_dynamic = True
            job.note_shapes()
            if event:
                event.operator = job.info
        bus.end_event(event)
        if self._channel.mask & _TENSOR_BIT:
            self._publish(job.taps)

    def _publish(self, taps: Taps) -> None:
        bulk.add_tensors(self._bus, taps.group, [self._values[tensor] for tensor in taps.tensors])
