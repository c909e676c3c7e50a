"""Serves one request on a bus that somebody listens to."""

from __future__ import annotations

from time import perf_counter_ns
from typing import Any

from instrument import SUBGRAPH_TAG, EventType, Publisher, Status, TelemetrySource
from runtime.serving.package import Runner

_STATUS = EventType.TELEMETRY_EVENT
_STATUS_BIT = int(_STATUS)
_SUCCESS, _FAILURE = map(TelemetrySource.INTERPRETER.metric, (Status.OK, Status.ERROR))


def serve(publisher: Publisher, runner: Runner, request: Any, subgraph: int) -> Any:
    """Run the request, observed if a sampler takes it and otherwise only timed."""
    probe = publisher.admit()
    if probe is None:
        is_failed, start_ns = True, perf_counter_ns()
        try:
            outputs = runner.run(request)
            is_failed = False
            return outputs
        finally:
            publisher.unobserved(perf_counter_ns() - start_ns, failed=is_failed)
    try:
        with probe:
            probe.frame.model, metric = runner.info, _FAILURE  # another model may have taken over just now
            try:
                outputs = runner.run(request, probe)
                metric = _SUCCESS
                return outputs
            finally:
                if probe.wants & _STATUS_BIT:
                    probe.frame.bus.add_event(SUBGRAPH_TAG, _STATUS, metric, -1, subgraph)
    except BaseException:
        probe.finish(failed=True)  # a signal's exception may have come before `with` took charge
        raise
