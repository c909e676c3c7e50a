"""The cost of a budget, the counters and a NaN watch, against the same model unobserved."""

import tempfile
from functools import partial

from benchmarks.harness import RESNET, Result, cifar_images, compare, repeated, seconds, summarised
from benchmarks.minilm import bare_onnxruntime
from benchmarks.tap_onnx import cases
from benchmarks.tracing import traced
from instrument import Budget, Every, NonFiniteWatch, TracingObserver
from runtime import Session, tap
from sinks import ArrowSink


def run():
    image, session, plain = cifar_images()[0], Session(RESNET), Session(RESNET)
    requests = (lambda: session.run(image)), (lambda: plain.run(image))
    yield from traced(
        "Budget(0.02) / unobserved",
        session,
        *requests,
        1.04,
        runs=5000,
        rounds=5,
        sample=lambda: Budget(0.02),
    )
    with tempfile.TemporaryDirectory() as folder, ArrowSink(folder) as log:
        with session.attach(TracingObserver(log), sample=Budget(0.02)) as tap:
            seconds(requests[0], 10_000)
        yield Result("runs served for each one that Budget(0.02) traces", 10_000 / tap.runs, 100)

    yield counters(session, *requests)
    for name, path, feeds, bar, _ in cases():
        yield from nan_watch(name, path, feeds, max(1.1, bar))


def nan_watch(name, path, feeds, bar, rounds=41):
    """A method that was bound before the tap is the untapped call."""
    session = bare_onnxruntime(path)
    bare = partial(session.run, None, feeds)
    block = max(1, round(0.02 / min(seconds(bare) for _ in range(5))))
    with tap(session) as tapped:
        watching = tapped.attach(NonFiniteWatch())
        watched = repeated(lambda: session.run(None, feeds), block)
        yield compare(
            f"{name}, a NaN watch on every run / untapped", watched, repeated(bare, block), bar, rounds
        )
        assert watching.active and watching.runs == block * (rounds + 1) and not tapped.skipped_runs


def counters(session, request, unobserved, *, runs=350, blocks=7, rounds=21):
    """The capture is on only in our blocks, which together last as long as the sink waits to write."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ArrowSink(folder) as log,
        session.attach(TracingObserver(log), sample=Every(10**9, warmup=10**9)),
    ):

        def measure():
            ours = theirs = 0
            for _ in range(blocks):
                session.bus.counters.select()
                ours += seconds(request, runs)
                session.bus.counters.select(())
                theirs += seconds(unobserved, runs)
            return (ours + seconds(log.flush)) / runs / blocks, theirs / runs / blocks

        pairs = [measure() for _ in range(rounds + 1)][1:]
    return summarised("every counter to Arrow each 10 ms / unobserved", pairs, 1.03)
