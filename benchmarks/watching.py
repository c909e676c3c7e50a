"""A budget's and the counters' cost on ResNet-8, against the same session unobserved."""

import tempfile

from benchmarks.harness import RESNET, Result, cifar_images, seconds, summarised
from benchmarks.tracing import traced
from instrument import Budget, Every, TracingObserver
from runtime import Session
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
