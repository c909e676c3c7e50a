"""What every executor does: feed a subgraph, run each job between its events, collect the outputs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter_ns

from instrument import SUBGRAPH_TAG, EventType, Probe
from runtime.errors import InferenceError
from runtime.model.graph import Array, Shape, Subgraph
from runtime.model.taps import Taps, taps_of
from runtime.stepwise.job import Job, Values

_DEFAULT, _OPERATORS = int(EventType.DEFAULT), int(EventType.OPERATOR_INVOKE_EVENT)
_TENSORS = int(EventType.TENSOR_EVENT)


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


class timing_subgraph:
    """A context manager that publishes its body as a subgraph's `Invoke` event, if `wants` has that type."""

    def __init__(self, probe: Probe | None, wants: int, subgraph: int) -> None:
        self._probe, self._subgraph = probe if wants & _DEFAULT else None, subgraph

    def __enter__(self) -> None:
        if self._probe:
            self._event = self._probe.begin(SUBGRAPH_TAG, 0, subgraph=self._subgraph, type=EventType.DEFAULT)

    def __exit__(self, error_type: object, *exc_info: object) -> None:
        if self._probe:
            self._probe.end(self._event, failed=error_type is not None)
