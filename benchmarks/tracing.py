"""What serving and tracing ResNet-8 cost, against a bare LiteRT Interpreter."""

import tempfile
import time

from benchmarks.harness import RESNET, Result, bare_litert, cifar_images, compare, repeated, seconds
from instrument import BufferedProfiler, Every, TracingObserver
from runtime import Session
from sinks import ArrowSink, summarize

MAJOR_SHARE = 0.05


def traced(session, request, runs, sample=lambda: None):
    """Mean seconds per run, from opening the sink until it has closed with nothing dropped."""

    def measure():
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            with ArrowSink(folder) as log, session.attach(TracingObserver(log), sample=sample()) as tap:
                seconds(request, runs)
            elapsed = time.perf_counter() - start
        assert log.statistics().written == tap.runs > 0
        return elapsed / runs

    return measure


def sampling_bias(session, request):
    """The major operator whose sampled median is furthest above its median when every run is traced."""
    with tempfile.TemporaryDirectory() as sampled, tempfile.TemporaryDirectory() as full:
        with ArrowSink(sampled) as sampled_log, ArrowSink(full) as full_log:
            for _ in range(60):
                with session.attach(TracingObserver(sampled_log), sample=Every(400, burst=4, warmup=396)):
                    seconds(request, 400)
                with session.attach(TracingObserver(full_log)):
                    seconds(request, 50)
        pairs = list(zip(*(summarize(log).operators.to_pylist() for log in (sampled, full)), strict=True))
    ratio, index = max(
        (ours["median_ns"] / reference["median_ns"], ours["index"])
        for ours, reference in pairs
        if reference["index"] is not None and reference["share"] >= MAJOR_SHARE
    )
    return Result(
        "operator median, Every(400, burst=4) / every run", ratio, 1.15, f"worst is operator {index}"
    )


def run():
    image = cifar_images()[0]
    bare, session = bare_litert(RESNET, image), Session(RESNET)

    def request():
        return session.run(image)

    idle = repeated(request, 20), repeated(bare, 20)
    yield compare("nothing attached / bare LiteRT", *idle, 1.03, rounds=201)
    with session.attach(BufferedProfiler()):
        seconds(request, 10)
    yield compare("after a detach / bare LiteRT", *idle, 1.03, rounds=201)
    sampled = traced(session, request, 2000, lambda: Every(100))
    yield compare(
        "every 100th run traced to Arrow / bare LiteRT", sampled, repeated(bare, 2000), 1.05, rounds=15
    )
    every_run = traced(session, request, 1000)
    yield compare("every run traced to Arrow / bare LiteRT", every_run, repeated(bare, 1000), 1.45, rounds=15)
    yield sampling_bias(session, request)
