"""Serves one request on a bus that somebody listens to."""

from __future__ import annotations

from operator import attrgetter
from time import perf_counter_ns
from typing import Any

from instrument import Publisher
from runtime.serving.package import Runner

_SHAPE = attrgetter("shape")


def serve(publisher: Publisher, runner: Runner, request: Any, subgraph: int) -> Any:
    """Run the request, observed if a sampler takes it and otherwise only timed."""
    probe = publisher.admit()
    if probe is None:
        start_ns = perf_counter_ns()
        try:
            outputs = runner.run(request)
        except BaseException:
            publisher.unobserved(perf_counter_ns() - start_ns, failed=True)
            raise
        publisher.unobserved(perf_counter_ns() - start_ns)
        return outputs
    try:
        probe.model, probe.subgraph = runner.info, subgraph  # another model may have taken over just now
        probe.input_shapes = tuple(map(_SHAPE, request[1]))
        if runner.is_sealed and not probe.wants_live:
            outputs = runner.run(request, probe)
            probe.finish()
            return outputs
        with probe:
            return runner.run(request, probe)
    except BaseException:
        probe.finish(failed=True)
        raise
