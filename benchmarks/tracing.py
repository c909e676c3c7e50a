"""What serving and tracing cost, against a bare LiteRT Interpreter."""

import tempfile
from contextlib import contextmanager

from benchmarks.harness import (
    CORPUS,
    RESNET,
    Result,
    added_megabytes,
    bare_litert,
    cifar_images,
    compare,
    compare_observed,
    repeated,
    seconds,
)
from instrument import BufferedProfiler, EventType, Every, TracingObserver
from runtime import Config, Session
from runtime.inputs import random_samples
from sinks import ArrowSink, summarize

MAJOR_SHARE = 0.05

SERVING = """
from instrument import BufferedProfiler, EventType
from runtime import Config, Session
from runtime.inputs import random_samples
session = Session({path!r}, Config(timing={timing!r}))
(inputs,) = random_samples(session.inputs, 1)
for _ in range(3):
    session.run(*inputs)
"""
OBSERVING = """
session.attach(BufferedProfiler(1, mask=EventType.{event_type}))
for _ in range(10):
    session.run(*inputs)
"""


def traced(case, session, request, bare, bar, goal=None, *, sample=lambda: None, mask=None, **timing):
    @contextmanager
    def observing(folder):
        with ArrowSink(folder) as log, session.attach(TracingObserver(log, mask=mask), sample=sample()):
            yield log

    return compare_observed(case, observing, request, bare, bar, goal, **timing)


def with_peer(path, **settings):
    """A session, a request to it, and the same request to bare LiteRT."""
    session = Session(path, Config(**settings))
    (inputs,) = random_samples(session.inputs, 1)
    return session, lambda: session.run(*inputs), bare_litert(path, *inputs)


def worst_major_operator(log, reference_log):
    """The ratio of medians, and the index, of the major operator that is furthest above the reference."""
    pairs = zip(*(summarize(one).operators.to_pylist() for one in (log, reference_log)), strict=True)
    return max(
        (ours["median_ns"] / reference["median_ns"], ours["index"])
        for ours, reference in pairs
        if reference["share"] >= MAJOR_SHARE
    )


def sampling_bias(session, request):
    with tempfile.TemporaryDirectory() as sampled, tempfile.TemporaryDirectory() as full:
        with ArrowSink(sampled) as sampled_log, ArrowSink(full) as full_log:
            for _ in range(100):
                with session.attach(TracingObserver(sampled_log), sample=Every(100, warmup=99)):
                    seconds(request, 100)
                with session.attach(TracingObserver(full_log)):
                    seconds(request, 30)
        ratio, index = worst_major_operator(sampled, full)
    return Result("operator median, Every(100) / every run", ratio, 1.15, f"worst is operator {index}")


def plan_megabytes(path, event_type, timing="auto"):
    return added_megabytes(
        SERVING.format(path=str(path), timing=timing), OBSERVING.format(event_type=event_type)
    )


def run():
    image = cifar_images()[0]
    bare, session = bare_litert(RESNET, image), Session(RESNET)

    def request():
        return session.run(image)

    idle = repeated(request, 20), repeated(bare, 20)
    yield compare("ResNet-8, nothing attached", *idle, 1.03, rounds=201).toward(1.01)
    with session.attach(BufferedProfiler()):
        seconds(request, 10)
    yield compare("ResNet-8, after a detach", *idle, 1.03, rounds=201)
    both = session, request, bare
    yield from traced(
        "ResNet-8, every 100th run traced", *both, 1.03, 1.01, sample=lambda: Every(100), round_s=5
    )
    yield from traced("ResNet-8, every run traced", *both, 1.08, 1.04, round_s=3)
    runs_only = EventType.GENERAL_RUNTIME_INSTRUMENTATION_EVENT
    yield from traced(
        "ResNet-8, every run traced without operators", *both, 1.12, 1.05, mask=runs_only, round_s=3
    )
    yield from traced("ResNet-8, every run traced stepwise", *with_peer(RESNET, timing="stepwise"), 1.6)
    yield sampling_bias(session, request)
    yield from traced(
        "anomaly, every run traced", *with_peer(CORPUS / "models/anomaly_float.tflite"), 1.9, 1.5
    )
    added_mb = plan_megabytes(CORPUS / "models/deeplabv3_257_float.tflite", "OPERATOR_INVOKE_EVENT")
    yield Result("DeepLab, MB that a tracer adds, the sink apart", added_mb, 10, goal=2)
