"""The serving instance of an ONNX model, which runs both the fused plan and the timed one."""

from __future__ import annotations

from functools import partial
from time import perf_counter_ns
from typing import NamedTuple

from instrument import EventType, Probe, Steps
from runtime.engine_messages import engine_message
from runtime.engines.onnxruntime.fused import SessionModel
from runtime.engines.onnxruntime.profiler import RunProfiler
from runtime.engines.onnxruntime.reader import ProfileReader
from runtime.errors import InferenceError
from runtime.executors.base import timing_subgraph
from runtime.graph.model import Array
from runtime.planning.plans import Request, WholeModelPlan

_OPERATOR = int(EventType.OPERATOR_INVOKE_EVENT)
TYPICAL_EVENT_BYTES = 500


class Timing(NamedTuple):
    """What the timed plan needs beside the session."""

    profiler: RunProfiler
    reader: ProfileReader


class ServingPlan(WholeModelPlan):
    """One call into one InferenceSession, which is profiled if the probe wants operators."""

    is_thread_safe = True

    def __init__(self, session: SessionModel, timing: Timing | None) -> None:
        super().__init__(session)
        self._session = session
        self.timing = timing
        """The engine sets it before it first names the timed plan."""

    def run(self, request: Request, probe: Probe | None) -> list[Array]:
        timing = self.timing
        if probe is None or timing is None or not probe.wants & _OPERATOR:
            return super().run(request, probe)
        with timing_subgraph(probe, probe.wants, 0):
            capture = timing.profiler.begin()
            start_ns, failure = perf_counter_ns(), None
            try:
                outputs = self._session.run(*request, capture.options if capture else None)
            except Exception as error:
                failure = error
            finally:
                content = timing.profiler.end(capture) if capture else b""
            if failure:
                steps, times_ns = timing.reader.read(content, start_ns, is_whole=False)
                probe.spans(steps, times_ns, failed=failed_steps(steps, failure))
                raise InferenceError(f"the run failed: {engine_message(failure)}") from failure
            if content:
                read = partial(timing.reader.read, content, start_ns)
                probe.spans_later(read, _OPERATOR, len(content) // TYPICAL_EVENT_BYTES)
            return outputs

    def providers_in(self, request: Request) -> dict[tuple[int, int], str]:
        """Run the request unobserved, and return the provider of each operator that it reaches."""
        if not (self.timing and (capture := self.timing.profiler.begin())):
            return {}
        try:
            self._session.run(*request, capture.options)
        finally:
            content = self.timing.profiler.end(capture)
        steps, _ = self.timing.reader.read(content, 0)
        return {(step.subgraph, step.index): step.operator.backend for step in steps if step.operator}


def failed_steps(steps: Steps, error: Exception) -> list[int]:
    """Return the positions of the last step and those around it, as far as the error blames their kernels."""
    positions, position = [], len(steps) - 1
    while position >= 0:
        if f"running {steps[position].tag} node" in str(error):
            positions.append(position)
        position = steps[position].parent
    return positions
