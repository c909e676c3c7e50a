import json
import random
import threading

import numpy as np
import pytest

import optap
from runtime import sample
from tests.dashboards import Scripted, otlp_receiver

pytest.importorskip("opentelemetry.exporter.otlp.proto.http")
from opentelemetry import propagate
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider, sampling
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

NETWORK = ("A", "net", "stem"), ("B", "net", "head", "a"), ("C", "net", "head", "b"), ("D",)


def in_memory(**settings):
    provider, exporter = TracerProvider(shutdown_on_exit=False, **settings), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter.get_finished_spans


def tree(spans):
    names = {span.context.span_id: span.name for span in spans}
    return {span.name: names[span.parent.span_id] if span.parent else None for span in spans}


def test_a_real_run_reaches_a_collector_inside_its_request_and_the_log_has_the_trace(tmp_path):
    provider = TracerProvider(shutdown_on_exit=False)
    with (
        otlp_receiver() as (endpoint, received),
        optap.Session(sample.MODEL) as session,
        optap.ArrowSink(tmp_path) as log,
        optap.OpenTelemetrySink(provider) as sink,
    ):
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{endpoint}/v1/traces")))
        session.attach(optap.TracingObserver(sink, log))
        with provider.get_tracer("app").start_as_current_span("request"), optap.annotate(tenant="eu"):
            session.run(np.zeros(session.inputs[0].shape, np.float32))
        provider.shutdown()  # with the sink still open
    spans = {span.span_id: span for span, _ in received}
    (request,) = [span for span in spans.values() if not span.parent_span_id]
    (run,) = [span for span in spans.values() if span.parent_span_id == request.span_id]
    assert {each.key: each.value.string_value for each in run.attributes}["tenant"] == "eu"
    assert len(spans) > 3
    for span in filter(lambda span: span is not request, spans.values()):
        outer = spans[span.parent_span_id]
        assert span.trace_id == request.trace_id
        assert outer.start_time_unix_nano <= span.start_time_unix_nano <= span.end_time_unix_nano
        assert span.end_time_unix_nano <= outer.end_time_unix_nano
    (invoke,) = [row for row in optap.read_events(tmp_path).to_pylist() if row["tag"] == "invoke"]
    assert json.loads(invoke["detail"])["trace_id"] == request.trace_id.hex()
    assert run.end_time_unix_nano - run.start_time_unix_nano == invoke["duration_ns"]


@pytest.mark.parametrize(
    ("limit", "expected_ns"),
    [
        (32, {"stem": 1000, "head": 5000, "a": 2000, "b": 3000, "op3": 4000}),
        (3, {"head": 5000, "b": 3000, "op3": 4000}),
        (0, {}),
    ],
)
def test_the_costliest_layers_lie_beneath_the_run(limit, expected_ns):
    (provider, finished), model = in_memory(), Scripted(*NETWORK)
    with optap.OpenTelemetrySink(provider, max_layers=limit) as sink:
        model.bus.attach(optap.TracingObserver(sink), sample=optap.Every(5))
        model.run(5)
    *layers, run = finished()
    assert {span.name: span.end_time - span.start_time for span in layers} == expected_ns
    parents = {name: "head" if name in "ab" else "invoke scripted" for name in expected_ns}
    assert tree(finished()) == {"invoke scripted": None, **parents}
    assert (run.attributes["optap.layers_left_out"], run.attributes["optap.weight"]) == (5 - len(layers), 5)


def test_the_models_of_one_run_lie_in_its_span_and_a_failure_shows():
    (provider, finished), first = in_memory(), Scripted(name="first")
    second = Scripted(name="second", bus=first.bus)
    with optap.OpenTelemetrySink(provider) as sink:
        first.bus.attach(optap.TracingObserver(sink))
        with first.bus.run():
            first.run()
            second.run(failed=True)
    assert tree(finished()) == {"invoke": None, "invoke first": "invoke", "invoke second": "invoke"}
    assert [span.name for span in finished() if not span.status.is_ok] == ["invoke second"]


def test_a_call_inside_a_run_stands_for_as_many_as_that_run():
    class KeepsItForSeven(optap.Every):
        def keep(self, *about_the_run):
            return 7.0, False

    (provider, finished), model = in_memory(), Scripted()
    with optap.OpenTelemetrySink(provider) as sink:
        model.bus.attach(optap.TracingObserver(sink), sample=KeepsItForSeven(1))
        with model.bus.run():
            model.run()
    assert [span.attributes["optap.weight"] for span in finished()] == [7, 7]


def test_a_request_that_the_provider_does_not_sample_gets_no_spans():
    (provider, finished), model = in_memory(), Scripted(*NETWORK)
    unsampled = in_memory(sampler=sampling.ALWAYS_OFF)[0].get_tracer("app")
    with optap.OpenTelemetrySink(provider) as sink, unsampled.start_as_current_span("request"):
        model.bus.attach(optap.TracingObserver(sink))
        model.run()
    assert (finished(), sink.statistics().written) == ((), 1)


@pytest.mark.parametrize("arguments", [{"tracer_provider": "localhost:4318"}, {"max_layers": -1}])
def test_wrong_arguments_are_refused(arguments):
    with pytest.raises(optap.UsageError, match=next(iter(arguments))):
        optap.OpenTelemetrySink(**arguments)


def test_spans_keep_the_tracestate_of_their_request():
    (provider, finished), model = in_memory(), Scripted(*NETWORK)
    request = propagate.extract({"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "tracestate": "a=1,b=2"})
    with optap.OpenTelemetrySink(provider) as sink:
        model.bus.attach(optap.TracingObserver(sink))
        with provider.get_tracer("app").start_as_current_span("request", request):
            model.run()
    assert [span.context.trace_state.to_header() for span in finished()] == ["a=1,b=2"] * 7


class Stalled(InMemorySpanExporter):
    def __init__(self):
        super().__init__()
        self.is_called, self.may_answer = threading.Event(), threading.Event()

    def export(self, spans):
        self.is_called.set()
        self.may_answer.wait(60)
        return super().export(spans)


class Wrapper(SpanProcessor):
    def __init__(self, inner):
        self.inner = inner

    def on_end(self, span):
        self.inner.on_end(span)

    def force_flush(self, timeout_millis=0):
        return self.inner.force_flush()

    def shutdown(self):
        self.inner.shutdown()


@pytest.mark.parametrize(("wrap", "requests"), [(lambda inner: inner, 200), (Wrapper, 140)])
def test_a_stalled_exporter_loses_none_of_the_applications_spans(wrap, requests):
    provider, exporter, model = TracerProvider(shutdown_on_exit=False), Stalled(), Scripted(*NETWORK)
    provider.add_span_processor(
        wrap(BatchSpanProcessor(exporter, max_queue_size=200, max_export_batch_size=20))
    )
    with optap.OpenTelemetrySink(provider) as sink:
        model.bus.attach(optap.TracingObserver(sink))
        model.run(50)
        assert exporter.is_called.wait(60)
        for _ in range(requests):
            with provider.get_tracer("app").start_as_current_span("request"):
                model.run()
        sink.flush(0.2)
        exporter.may_answer.set()
    provider.shutdown()
    names = [span.name for span in exporter.get_finished_spans()]
    assert (names.count("request"), names.count("invoke scripted")) == (requests, 50 + requests)


class Coin(sampling.StaticSampler):
    def should_sample(self, *arguments, **named):
        random.random()
        return super().should_sample(*arguments, **named)


@pytest.mark.parametrize("processor", [SimpleSpanProcessor, BatchSpanProcessor])
def test_nothing_is_drawn_from_the_programs_random_numbers(processor):
    sampler = sampling.ParentBased(Coin(sampling.Decision.RECORD_AND_SAMPLE))
    provider, model = TracerProvider(sampler, shutdown_on_exit=False), Scripted(*NETWORK)
    with otlp_receiver() as (endpoint, received), optap.OpenTelemetrySink(provider) as sink:
        provider.add_span_processor(processor(OTLPSpanExporter(f"{endpoint}/v1/traces")))
        model.bus.attach(optap.TracingObserver(sink))
        before = random.getstate()
        model.run(2)
        provider.shutdown()
        assert random.getstate() == before
    assert len({span.span_id for span, _ in received}) == 12
