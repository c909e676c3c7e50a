"""Other ways to record an event, the small models where overhead shows most, and the cost of each plan."""

import tempfile

from benchmarks.bus import Listener, statement
from benchmarks.harness import CORPUS, RESNET, Result, added_megabytes, compare, repeated
from benchmarks.ranges import recorded
from benchmarks.tracing import SERVING, with_peer
from instrument import Bus, TracingObserver
from sinks import ArrowSink
from tests.recorder import serve

TIMES = "session.attach(BufferedProfiler(1, mask=EventType.OPERATOR_INVOKE_EVENT))"
TENSORS = "import instrument; session.attach(instrument.NonFiniteWatch())"
PLANS = {"timed": (TIMES, "auto"), "stepwise": (TIMES, "stepwise"), "tapped": (TENSORS, "auto")}


def scopes():
    from opentelemetry.sdk.trace import TracerProvider
    from viztracer import VizTracer

    bus = Bus()
    bus.attach(Listener())
    ours = statement("with bus.scope('step'): pass", bus=bus)
    span = statement(
        "with tracer.start_as_current_span('step'): pass", tracer=TracerProvider().get_tracer("b")
    )
    yield compare("a heard scope / an OpenTelemetry span", ours, span, rounds=5)
    viztracer = VizTracer(verbose=0, log_sparse=True, register_global=False)
    logged = statement("with tracer.log_event('step'): pass", tracer=viztracer)
    yield compare("a heard scope / VizTracer's log_event", ours, logged, rounds=5)


def small_model(name):
    session, *pair = with_peer(CORPUS / f"models/{name}_float.tflite")
    yield compare(f"{name}, nothing attached", *(repeated(request, 20) for request in pair), rounds=101)
    yield from recorded(f"{name}, min/max on every run", session, *pair, None, rounds=3)


def long_recording():
    import psutil

    bus, resident = Bus(), []
    with (
        tempfile.TemporaryDirectory() as folder,
        ArrowSink(folder, on_full="block") as log,
        bus.attach(TracingObserver(log)),
    ):
        for runs in (10_000, 90_000):
            serve(bus, runs, tags="abcdefghijklmnopqrs")
            resident.append(psutil.Process().memory_info().rss)
    return Result("resident memory after 2,000,000 events / after 200,000", resident[1] / resident[0])


def run():
    yield from scopes()
    for name in ("vww", "anomaly"):
        yield from small_model(name)
    for path in (RESNET, CORPUS / "models/deeplabv3_257_float.tflite"):
        for plan, (attach, timing) in PLANS.items():
            serving = SERVING.format(path=str(path), timing=timing)
            added = added_megabytes(serving, f"{attach}\nfor _ in range(10): session.run(*inputs)")
            yield Result(f"{path.stem}, MB that the {plan} plan adds", added)
    yield long_recording()
