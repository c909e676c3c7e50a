"""Serves one request on a bus that somebody listens to."""

from __future__ import annotations

from operator import attrgetter
from time import perf_counter_ns
from typing import Any

from instrument import Publisher
from runtime.model.graph import Shape
from runtime.serving.package import Runner

_SHAPE = attrgetter("shape")


def serve(publisher: Publisher, runner: Runner, request: Any, shapes: tuple[Shape, ...] = ()) -> Any:
    """Run the request, observed if a sampler takes it and otherwise only timed.

    `shapes` are those of its inputs, if the caller knows them already.
    """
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
        probe.model, probe.subgraph = runner.info, request[0]  # another model may have taken over just now
        probe.input_shapes = shapes or tuple(map(_SHAPE, request[1]))
        if runner.is_sealed and not probe.wants_live:
            outputs = runner.run(request, probe)
            probe.finish()
            return outputs
        with probe:
            return runner.run(request, probe)
    except BaseException:
        probe.finish(failed=True)
        raise
