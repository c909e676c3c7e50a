"""A budget's and the counters' cost on ResNet-8, against the same session unobserved."""

import tempfile

from benchmarks.harness import RESNET, Result, cifar_images, compare, repeated, seconds
from benchmarks.tracing import traced
from instrument import Budget, Every, TracingObserver
from runtime import Session
from sinks import ArrowSink


def run():
    image, session, plain = cifar_images()[0], Session(RESNET), Session(RESNET)
    requests = (lambda: session.run(image)), (lambda: plain.run(image))
    yield traced(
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

        def capturing():
            with session.attach(TracingObserver(log), sample=Every(10**9, warmup=10**9)):
                session.bus.counters.select()
                elapsed = seconds(requests[0], 200)
                session.bus.counters.select(())
            return elapsed / 200

        yield compare(
            "every counter to Arrow each 10 ms / unobserved",
            capturing,
            repeated(requests[0], 200),
            1.03,
            rounds=21,
        )
