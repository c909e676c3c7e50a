"""The serving instance of an ONNX model, which runs both the fused plan and the timed one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from instrument import EventType, Probe
from runtime.engines.onnxruntime.recorder import KernelTimer, Timing
from runtime.model.graph import Array, Subgraph, boxed
from runtime.plans import Inputs, WholeModel, WholeModelPlan, timing_subgraph

_OPERATOR = int(EventType.OPERATOR_INVOKE_EVENT)


def feeds_of(subgraph: Subgraph, inputs: Sequence[Array]) -> dict[str, Any]:
    """The inputs by name, as onnxruntime takes them."""
    feeds: dict[str, Any] = {}
    for index, array in zip(subgraph.inputs, inputs, strict=True):
        tensor = subgraph.tensors[index]
        if tensor.element_type == "unknown":  # a sequence, a map or an optional
            feeds[tensor.name] = array.item()
        else:  # it misreads text that comes as bytes
            feeds[tensor.name] = np.char.decode(array) if array.dtype.kind == "S" else array
    return feeds


def as_array(value: Any) -> Array:
    return value if isinstance(value, np.ndarray) else boxed(value)


class SessionModel(WholeModel):
    """It serves any number of threads at once."""

    def __init__(self, session: Any, subgraph: Subgraph) -> None:
        self.output_names = [output.name for output in session.get_outputs()]
        self._session = session
        self._subgraph = subgraph

    def run(self, subgraph: int, inputs: Sequence[Array]) -> list[Array]:
        feeds = feeds_of(self._subgraph, inputs)
        return list(map(as_array, self._session.run(self.output_names, feeds)))


class ServingPlan(WholeModelPlan):
    """One call into one InferenceSession, whose kernels are clocked if the probe wants operators."""

    is_thread_safe = True

    def __init__(self, session: Any, subgraph: Subgraph, timing: Timing) -> None:
        super().__init__(SessionModel(session, subgraph))
        self._session, self._timing = session, timing
        self._has_opaque_inputs = any(subgraph.tensors[i].element_type == "unknown" for i in subgraph.inputs)
        self._timer: KernelTimer | None = None

    def run(self, request: Inputs, probe: Probe | None) -> list[Array]:
        """The engine names this plan for operators only if there is a clock."""
        if probe is None or not probe.wants & _OPERATOR:
            return super().run(request, probe)
        timer = self._timer or self._new_timer()
        if timer.plan_suffix:
            probe.set_plan(probe.plan + timer.plan_suffix, cold=probe.cold)
        shapes = None if self._has_opaque_inputs else tuple([array.shape for array in request[1]])
        with timing_subgraph(probe, probe.wants, 0):
            token = timer.start(shapes)
            try:
                return super().run(request, None)
            finally:
                timer.stop(probe, token)

    def providers_in(self, request: Inputs) -> dict[tuple[int, int], str]:
        """Run the request unobserved, and return the provider of each operator that it reaches."""
        timer = self._timer or self._new_timer()
        token = timer.start(None)
        try:
            self.whole.run(*request)
        finally:
            tape, reading = timer.take(token)
        steps = reading.operators.decode(tape)[0] if reading else ()
        return {(step.subgraph, step.index): step.operator.backend for step in steps if step.operator}

    def _new_timer(self) -> KernelTimer:
        self._timer = KernelTimer(self._session, self._timing)
        return self._timer
