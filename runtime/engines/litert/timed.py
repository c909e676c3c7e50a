"""The timed plan: the serving interpreter's one call, with its clock on."""

from __future__ import annotations

from instrument import Probe
from runtime.engines.litert.interpreter import LiteRtModel
from runtime.engines.litert.layout import Mapper
from runtime.engines.litert.recorder import TIMES, ClockRecorder
from runtime.errors import InferenceError, engine_message
from runtime.model.graph import Array
from runtime.plans import Inputs, WholeModelPlan


class TimedPlan(WholeModelPlan):
    """Serves every request, and switches the clock on for those whose audience wants times."""

    def __init__(self, whole: LiteRtModel, mapper: Mapper) -> None:
        super().__init__(whole)
        assert whole.clock is not None
        self._recorder, self._runners = ClockRecorder(), whole.runners
        self._recorder.use_clock(whole.clock, mapper, whole.content, whole.interpreter.wrapper)

    def run(self, request: Inputs, probe: Probe | None) -> list[Array]:
        subgraph, inputs = request
        try:
            if probe is None:
                return self._runners[subgraph].run(inputs)
            if probe.wants & TIMES:
                token = None
                try:
                    token = self._recorder.start(probe, inputs)
                    outputs = self._runners[subgraph].run(inputs)
                except BaseException as error:
                    self._recorder.stop(probe, token, None, error)
                    raise
                self._recorder.stop(probe, token, outputs, None)
                return outputs
        except (RuntimeError, ValueError, MemoryError) as error:
            raise InferenceError(f"the run failed: {engine_message(error)}") from error
        return super().run(request, probe)
