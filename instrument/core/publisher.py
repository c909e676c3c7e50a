"""How optap's own sessions speak on a bus."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, TypeVar

from instrument.core.events import SUBGRAPH_TAG, EventType, ModelInfo, Status
from instrument.core.runs import Frame, Run, RunScope
from instrument.core.subscription import MAX_UNBINNED_RUNS, EndReason
from instrument.counters import BuiltinCounter
from instrument.telemetry import TelemetrySource, telemetry_metric

if TYPE_CHECKING:
    from instrument.core.bus import Bus, Setting

_Outputs = TypeVar("_Outputs")

_STATUS = EventType.TELEMETRY_EVENT
_STATUS_BIT = int(_STATUS)
_SUCCESS, _FAILURE = (telemetry_metric(TelemetrySource.INTERPRETER, status) for status in Status)


class Publisher:
    """Stands for a session on its bus, which would otherwise keep the session alive."""

    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self.count_inference = bus.counters._counts[BuiltinCounter.INFERENCES_RUN].add

    def serve(self, model: ModelInfo, run: Callable[..., _Outputs], subgraph: int, inputs: Any) -> _Outputs:
        """One request: `run(subgraph, inputs, frame)` in a run of the bus, and its status as telemetry.

        If nobody takes it, it is only timed, and `run` gets no frame. That saves most of the bus's cost.
        """
        bus = self.bus
        routing = bus._routing
        lone, is_outermost = routing.lone_periodic, bus._frame.get().run is None
        if (
            # The usual case in a service, so it takes no lock: a lone `Every` or `Budget` skips this run.
            lone
            and is_outermost
            and (lone.publisher is self or lone.publisher is None)
            and not lone.observer.satisfied
            and len(latencies_ns := lone._unobserved[model]) < MAX_UNBINNED_RUNS
            and next(lone.sampler._skips, False)  # type: ignore[union-attr]
        ):
            start_ns = perf_counter_ns()
            outputs = run(subgraph, inputs)
            latencies_ns.append(perf_counter_ns() - start_ns)
            return outputs
        if routing.has_plain_receivers or not is_outermost:
            scope = RunScope(bus, model, self)
        elif weights := routing.sample(self):
            scope = RunScope(bus, model, self, Run(routing, weights))
        else:
            start_ns = perf_counter_ns()
            outputs = run(subgraph, inputs)
            duration_ns = perf_counter_ns() - start_ns
            for subscription in routing.listening[self]:
                subscription._count_unobserved(model, duration_ns)
                if subscription._tracks_cost:
                    subscription._report_cost(False, duration_ns)
            return outputs
        with scope as frame:
            metric = _FAILURE
            try:
                outputs = run(subgraph, inputs, frame)
                metric = _SUCCESS
                return outputs
            finally:
                if frame.mask & _STATUS_BIT:
                    bus.add_event(SUBGRAPH_TAG, _STATUS, metric, -1, subgraph)

    def announcing(self, model: ModelInfo | None) -> AbstractContextManager[Frame]:
        """Events in here are in no run, and reach all who listen to us, whatever their samplers."""
        return self.bus._announcing(model, self, self.bus.subscriptions)

    def post_settings(self, model: ModelInfo, settings: Sequence[Setting]) -> None:
        """Publish them now, and to each observer that attaches later."""
        self.bus._settings[self] = model, settings
        with self.announcing(model):
            for setting in settings:
                self.bus.add_event_with_data(*setting)

    def close(self) -> None:
        """Withdraw the settings, and end the subscriptions that listen to us alone."""
        self.bus._settings.pop(self, None)
        for subscription in self.bus.subscriptions:
            if subscription.publisher is self:
                subscription.detach(EndReason.CLOSED)
