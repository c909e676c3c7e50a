"""What the sinks for Prometheus and OpenTelemetry cost on ResNet-8, against a bare LiteRT Interpreter."""

from contextlib import contextmanager

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from prometheus_client import CollectorRegistry

from benchmarks.harness import RESNET, compare_observed
from benchmarks.tracing import with_peer
from instrument import Every, TracingObserver
from sinks import OpenTelemetrySink, PrometheusSink


class EncodingExporter(SpanExporter):
    """Does the OTLP exporter's work, short of sending the bytes."""

    def export(self, spans):
        encode_spans(spans).SerializeToString()
        return SpanExportResult.SUCCESS


@contextmanager
def open_telemetry():
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(EncodingExporter(), schedule_delay_millis=100))
    with OpenTelemetrySink(provider) as sink:
        yield sink
    provider.shutdown()


def run(round_s=2.0, rounds=5):
    session, request, bare = with_peer(RESNET)
    sinks = {
        "PrometheusSink": lambda: PrometheusSink(CollectorRegistry()),
        "OpenTelemetrySink": open_telemetry,
    }
    for name, open_sink in sinks.items():
        for period in 100, 1:

            @contextmanager
            def observing(folder, open_sink=open_sink, period=period):
                with open_sink() as sink, session.attach(TracingObserver(sink), sample=Every(period)):
                    yield sink

            case = f"ResNet-8, {name}, {'every run' if period == 1 else f'1 run in {period}'}"
            yield from compare_observed(case, observing, request, bare, None, round_s=round_s, rounds=rounds)
    session.close()
