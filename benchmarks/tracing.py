"""What serving and tracing ResNet-8 cost, against a bare LiteRT Interpreter."""

import tempfile
from contextlib import contextmanager

from benchmarks.harness import (
    RESNET,
    Result,
    bare_litert,
    cifar_images,
    compare,
    compare_in_blocks,
    repeated,
    seconds,
)
from instrument import BufferedProfiler, Every, TracingObserver
from runtime import Session
from sinks import ArrowSink, summarize

MAJOR_SHARE = 0.05


def traced(case, session, request, bare, bar, *, runs, sample=lambda: None, mask=None, block=100, rounds=3):
    @contextmanager
    def observing(folder):
        with (
            ArrowSink(folder) as log,
            session.attach(TracingObserver(log, mask=mask), sample=sample()) as tap,
        ):
            yield lambda: log.statistics().written == tap.runs > 0

    return compare_in_blocks(case, observing, request, bare, bar, runs=runs, block=block, rounds=rounds)


def sampling_bias(session, request):
    """The major operator whose sampled median is furthest above its median when every run is traced."""
    with tempfile.TemporaryDirectory() as sampled, tempfile.TemporaryDirectory() as full:
        with ArrowSink(sampled) as sampled_log, ArrowSink(full) as full_log:
            for _ in range(100):
                with session.attach(TracingObserver(sampled_log), sample=Every(400, burst=4, warmup=396)):
                    seconds(request, 400)
                with session.attach(TracingObserver(full_log)):
                    seconds(request, 30)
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
    yield compare("nothing attached / bare LiteRT", *idle, 1.03, rounds=201).toward(1.01)
    with session.attach(BufferedProfiler()):
        seconds(request, 10)
    yield compare("after a detach / bare LiteRT", *idle, 1.03, rounds=201)
    both = session, request, bare
    yield traced(
        "every 100th run traced to Arrow / bare LiteRT", *both, 1.05, runs=5000, sample=lambda: Every(100)
    )
    yield traced("every run traced to Arrow / bare LiteRT", *both, 1.6, runs=2000)
