"""From a tracer's records to finished spans. All of it runs on the writer thread."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from opentelemetry import trace
from opentelemetry.context import Context

from instrument import Request, RunRecord, Status
from sinks.delivery.operators import operators_of
from sinks.delivery.queue import Losses, Output
from sinks.opentelemetry.generation import span_attributes, span_name
from sinks.text import as_text

if TYPE_CHECKING:
    from sinks.opentelemetry.provider import Guest


class SpanOutput(Output):
    """Takes sampled runs, and generations with the OpenTelemetry context that each ended in."""

    batch_rows = 64
    destination = "the collector"
    delays_forks = False  # an export may take seconds, and the SDK makes its own locks anew in a child

    def __init__(
        self,
        provider: Callable[[], trace.TracerProvider],
        new_guest: Callable[[trace.TracerProvider], Guest] | None,
        max_layers: int,
        finish: Callable[[], None],
    ) -> None:
        """`new_guest` is None if the SDK is not installed."""
        self._provider, self._new_guest, self._finish = provider, new_guest, finish
        self._max_layers = max_layers
        self._guest: Guest | None = None
        self._generations: weakref.WeakKeyDictionary[Request, trace.Span] = weakref.WeakKeyDictionary()

    def write(self, records: list[RunRecord | tuple[Request, Context]]) -> None:
        provider = self._provider()
        if self._new_guest and not (self._guest and self._guest.provider is provider):
            self.tend(Losses())
            self._guest = self._new_guest(provider)
        if guest := self._guest:
            guest.look_again()
        self._tracer = guest.tracer if guest else provider.get_tracer("optap")
        self._to_date_ns = time.time_ns() - time.perf_counter_ns()
        for record in records:
            if guest:
                guest.make_room()
            if isinstance(record, RunRecord):
                self._emit_run(record)
            else:
                self._end_generation(*record)

    def tend(self, losses: Losses) -> None:
        if self._guest:
            self._guest.send()

    def finish(self) -> None:
        self._finish()

    def _emit_run(self, run: RunRecord) -> None:
        for call in [run] if run.thread else _inner_calls(run):
            context = _request_context(call)
            if call.request and call.request.model_name is not None:
                context = _inside(self._generation_span(call.request, context))
            self._emit_call(call, context, run.weight)

    def _emit_call(self, call: RunRecord, context: Context, weight: float) -> None:
        """Make its span, and beneath that one for each of its costliest layers and each call inside it."""
        name = f"invoke {as_text(call.model.name)}" if call.model else "invoke"
        span = self._start(name, context, _attributes(call, weight), call.start_ns)
        if span.is_recording():
            self._emit_layers(span, call)
        self._end(span, call, "run")
        for inner in _inner_calls(call):
            # The program may have begun a span of its own between the two calls.
            is_child = inner.facts.span_id == call.facts.span_id
            self._emit_call(inner, _inside(span) if is_child else _request_context(inner), weight)

    def _emit_layers(self, run: trace.Span, call: RunRecord) -> None:
        layers, left_out = _layers_of(call, self._max_layers)
        run.set_attribute("optap.layers_left_out", left_out)
        spans: dict[tuple[str, ...], trace.Span] = {(): run}
        for layer in layers:
            attributes = {
                "optap.layer.path": "/".join(map(as_text, layer.path)),
                "optap.layer.operators": layer.operators,
                "optap.layer.busy_ns": layer.busy_ns,
            }
            name, context = as_text(layer.path[-1]), _inside(spans[layer.path[:-1]])
            span = spans[layer.path] = self._start(name, context, attributes, layer.start_ns)
            span.end(layer.end_ns + self._to_date_ns)

    def _generation_span(self, request: Request, context: Context) -> trace.Span:
        """It starts with the first sampled call, so that the calls' spans can lie beneath it."""
        if request not in self._generations:
            attributes = span_attributes(request)
            self._generations[request] = self._start(
                span_name(request), context, attributes, request.start_ns
            )
        return self._generations[request]

    def _end_generation(self, request: Request, context: Context) -> None:
        span = self._generation_span(request, context)
        span.set_attributes(span_attributes(request))
        self._end(span, request, "generation")

    def _start(self, name: str, context: Context, attributes: dict[str, Any], start_ns: int) -> trace.Span:
        start_ns += self._to_date_ns
        return self._tracer.start_span(name, context, attributes=attributes, start_time=start_ns)

    def _end(self, span: trace.Span, work: RunRecord | Request, what: str) -> None:
        if work.status == Status.ERROR:
            span.set_status(trace.StatusCode.ERROR, f"the {what} raised an error")
        span.end(work.start_ns + work.duration_ns + self._to_date_ns)


def _inner_calls(record: RunRecord) -> list[RunRecord]:
    return [entry for entry in record.published if isinstance(entry, RunRecord)]


def _inside(span: trace.Span) -> Context:
    return trace.set_span_in_context(span, Context())


def _request_context(call: RunRecord) -> Context:
    facts = call.facts
    if not facts.span_id:
        return Context()
    ids = int(facts.trace_id, 16), int(facts.span_id, 16)
    flags = trace.TraceFlags(facts.trace_flags)
    state = trace.TraceState.from_header([facts.trace_state]) if facts.trace_state else None
    parent = trace.SpanContext(*ids, is_remote=False, trace_flags=flags, trace_state=state)
    return _inside(trace.NonRecordingSpan(parent))


def _attributes(call: RunRecord, weight: float) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        **call.facts.attributes,
        "optap.plan": call.plan,
        "optap.cold": call.cold,
        "optap.weight": weight,
        "optap.input_shapes": [str(list(shape)) for shape in call.input_shapes],
        "optap.cpu_ns": call.cpu_ns,
        "optap.gc_ns": call.gc_ns,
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
