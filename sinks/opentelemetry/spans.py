"""From a tracer's records to finished spans. All of it runs on the writer thread."""

from __future__ import annotations

import time
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context

from instrument import RequestFacts, RunRecord, Status, WholeRun
from sinks.delivery.calls import Call, calls_of
from sinks.opentelemetry.layers import layers_of
from sinks.text import as_text


def emit_spans(tracer: trace.Tracer, record: RunRecord | WholeRun, max_layers: int) -> None:
    """Make a span for each call in a run, and beneath it one for each of its costliest layers."""
    to_date_ns = time.time_ns() - time.perf_counter_ns()
    calls: dict[int | None, tuple[Call, Context]] = {}
    for call in calls_of(record):
        outer, context = calls.get(call.outer_id, (None, Context()))
        # The program may have begun a span of its own between an outer call and this one.
        if outer is None or call.facts.span_id != outer.facts.span_id:
            context = _request_context(call.facts)
        name = f"invoke {as_text(call.model.name)}" if call.model else "invoke"
        attributes = _attributes(call, record.weight)
        span = tracer.start_span(name, context, attributes=attributes, start_time=call.start_ns + to_date_ns)
        calls[call.id] = call, trace.set_span_in_context(span, Context())
        if span.is_recording():
            _emit_layers(tracer, span, call, max_layers, to_date_ns)
        if call.status == Status.ERROR:
            span.set_status(trace.StatusCode.ERROR, "the run raised an error")
        span.end(call.end_ns + to_date_ns)


def _emit_layers(tracer: trace.Tracer, run: trace.Span, call: Call, limit: int, to_date_ns: int) -> None:
    layers, left_out = layers_of(call, limit)
    run.set_attribute("optap.layers_left_out", left_out)
    spans: dict[tuple[str, ...], trace.Span] = {(): run}
    for layer in layers:
        attributes: dict[str, Any] = {
            "optap.layer.path": "/".join(map(as_text, layer.path)),
            "optap.layer.operators": layer.operators,
            "optap.layer.busy_ns": layer.busy_ns,
        }
        context = trace.set_span_in_context(spans[layer.path[:-1]], Context())
        span = spans[layer.path] = tracer.start_span(
            as_text(layer.path[-1]),
            context,
            attributes=attributes,
            start_time=layer.start_ns + to_date_ns,
        )
        span.end(layer.end_ns + to_date_ns)


def _request_context(facts: RequestFacts) -> Context:
    if not facts.span_id:
        return Context()
    ids = int(facts.trace_id, 16), int(facts.span_id, 16)
    parent = trace.SpanContext(*ids, is_remote=False, trace_flags=trace.TraceFlags(facts.trace_flags))
    return trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())


def _attributes(call: Call, weight: float) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        **call.facts.attributes,
        "optap.plan": call.plan,
        "optap.cold": call.is_cold,
        "optap.weight": weight,
        "optap.input_shapes": [str(list(shape)) for shape in call.facts.input_shapes],
        "optap.cpu_ns": call.facts.cpu_ns,
        "optap.gc_ns": call.facts.gc_ns,
    }
    if call.model:
        attributes |= {"optap.model.name": as_text(call.model.name), "optap.model.hash": call.model.hash}
    return attributes
