"""Other ways to record an event, the small models where overhead shows most, and the cost of each plan."""

import subprocess
import sys
import tempfile

from benchmarks.bus import Listener, statement
from benchmarks.harness import CORPUS, RESNET, Result, bare_litert, compare, repeated
from benchmarks.ranges import recorded
from benchmarks.tracing import traced
from instrument import Bus, TracingObserver
from runtime import Session
from runtime.inputs.files import random_samples
from sinks import ArrowSink
from tests.recorder import serve

PLAN_COST = """
import sys, time, psutil
from instrument import BufferedProfiler, EventType
from runtime import Session
from runtime.inputs.files import random_samples
session = Session(sys.argv[1])
(inputs,) = random_samples(session.inputs, 1)
session.run(*inputs)
before, start = psutil.Process().memory_info().rss, time.perf_counter()
session.attach(BufferedProfiler(mask=EventType[sys.argv[2]]))
session.run(*inputs)
print((time.perf_counter() - start) * 1e3, (psutil.Process().memory_info().rss - before) / 1e6)
"""
PLANS = {
    "stepwise": "OPERATOR_INVOKE_EVENT",
    "tapped": "TENSOR_EVENT",
    "kernels": "DELEGATE_OPERATOR_INVOKE_EVENT",
}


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
    path = CORPUS / f"models/{name}_float.tflite"
    session = Session(path)
    ((x,),) = random_samples(session.inputs, 1)
    pair = (lambda: session.run(x)), bare_litert(path, x)
    yield compare(
        f"{name}, nothing attached / bare LiteRT", *(repeated(request, 20) for request in pair), rounds=101
    )
    yield traced(f"{name}, every run traced / bare LiteRT", session, *pair, None, runs=1000, rounds=3)
    yield recorded(f"{name}, min/max on every run / bare LiteRT", session, *pair, None, rounds=3)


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
    for plan, event_type in PLANS.items():
        output = subprocess.check_output(
            [sys.executable, "-c", PLAN_COST, RESNET, event_type], stderr=subprocess.DEVNULL
        )
        delay_ms, memory_mb = map(float, output.split())
        yield Result(
            f"ResNet-8, ms from attach to a first {plan} run", delay_ms, None, f"{memory_mb:.1f} MB more"
        )
    yield long_recording()
