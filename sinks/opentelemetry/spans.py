"""From a tracer's records to finished spans. All of it runs on the writer thread."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context

from instrument import RequestFacts, RunRecord, Status
from sinks.delivery.operators import operators_of
from sinks.opentelemetry.generation import GenerationSpans
from sinks.text import as_text


def emit_spans(
    tracer: trace.Tracer, record: RunRecord, max_layers: int, generations: GenerationSpans
) -> None:
    """Make a span for each call in a run, and beneath it one for each of its costliest layers."""
    to_date_ns = time.time_ns() - time.perf_counter_ns()

    def emit(call: RunRecord, outer: RunRecord | None, context: Context) -> None:
        # The program may have begun a span of its own between an outer call and this one.
        if outer is None or call.facts.span_id != outer.facts.span_id:
            context = _request_context(call.facts)
        if outer is None and (request := call.request) and request.model_name is not None:
            context = trace.set_span_in_context(generations.span_of(tracer, request, context), Context())
        name = f"invoke {as_text(call.model.name)}" if call.model else "invoke"
        span = tracer.start_span(
            name, context, attributes=_attributes(call), start_time=call.start_ns + to_date_ns
        )
        if span.is_recording():
            _emit_layers(tracer, span, call, max_layers, to_date_ns)
        if call.status == Status.ERROR:
            span.set_status(trace.StatusCode.ERROR, "the run raised an error")
        span.end(call.start_ns + call.duration_ns + to_date_ns)
        for inner in _inner_calls(call):
            emit(inner, call, trace.set_span_in_context(span, Context()))

    for call in [record] if record.thread else _inner_calls(record):
        emit(call, None, Context())


def _inner_calls(record: RunRecord) -> list[RunRecord]:
    return [entry for entry in record.published if isinstance(entry, RunRecord)]


def _emit_layers(tracer: trace.Tracer, run: trace.Span, call: RunRecord, limit: int, to_date_ns: int) -> None:
    layers, left_out = _layers_of(call, limit)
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
    flags = trace.TraceFlags(facts.trace_flags)
    state = trace.TraceState.from_header([facts.trace_state]) if facts.trace_state else None
    parent = trace.SpanContext(*ids, is_remote=False, trace_flags=flags, trace_state=state)
    return trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())


def _attributes(call: RunRecord) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        **call.facts.attributes,
        "optap.plan": call.plan,
        "optap.cold": call.cold,
        "optap.weight": call.weight,
        "optap.input_shapes": [str(list(shape)) for shape in call.facts.input_shapes],
        "optap.cpu_ns": call.facts.cpu_ns,
        "optap.gc_ns": call.facts.gc_ns,
    }
    if call.model:
        attributes |= {"optap.model.name": as_text(call.model.name), "optap.model.hash": call.model.hash}
    return attributes


@dataclass(slots=True)
class _Layer:
    """A layer, or an operator that lies in none. It lasts from its first operator to its last."""

    path: tuple[str, ...]
    start_ns: int
    end_ns: int
    busy_ns: int = 0
    """The time in its own operators, which is less than it lasts if others ran in between."""
    operators: int = 0


def _layers_of(call: RunRecord, limit: int) -> tuple[list[_Layer], int]:
    """Return the costliest layers, each after the one that it lies in, and how many are left out."""
    steps, times_ns = call.timings()
    operators = operators_of(steps)
    times_ns = [*times_ns, *[0] * (2 * steps.size - len(times_ns))]  # a failed call's last steps have none
    spans_ns = [times_ns[2 * at : 2 * at + 2] for at in operators.positions]
    own_ns = operators.own_ns(operators.durations_ns(times_ns)).tolist()
    layers: dict[tuple[str, ...], _Layer] = {}
    for at, (start_ns, end_ns) in enumerate(spans_ns):
        if end_ns <= start_ns:  # it was merged into another operator
            continue
        is_around_others = own_ns[at] < end_ns - start_ns
        step = operators.steps[at]
        name = (step.operator and step.operator.name) or step.tag
        path = operators.layers[at] or (() if is_around_others else (name,))
        for depth in range(1, len(path) + 1):
            if (layer := layers.get(path[:depth])) is None:
                layer = layers[path[:depth]] = _Layer(path[:depth], start_ns, end_ns)
            layer.start_ns, layer.end_ns = min(layer.start_ns, start_ns), max(layer.end_ns, end_ns)
            layer.busy_ns += own_ns[at]
            layer.operators += 1
    # A layer costs at least as much as any inside it, so it is never left out while one of those stays.
    ranked = sorted(layers.values(), key=lambda layer: (-layer.busy_ns, len(layer.path)))
    return ranked[:limit], max(0, len(ranked) - limit)
