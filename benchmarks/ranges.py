"""What recording ranges costs, in time and in memory."""

import gc
import tempfile
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import RESNET, Result, bare_litert, cifar_images, compare_observed, seconds
from instrument import MinMaxRecorder
from runtime import Session, sample
from sinks import MinMaxSink


def recorded(case, session, request, bare, bar, goal=None, **timing):
    @contextmanager
    def observing(folder):
        with MinMaxSink(Path(folder, "minmax.bin")) as sink, session.attach(MinMaxRecorder(sink)):
            yield sink

    return compare_observed(case, observing, request, bare, bar, goal, **timing)


def bytes_kept_per_run(first=5000, last=50_000):
    session, image, kept = Session(sample.MODEL), sample.digits()[0][:1], []
    with tempfile.TemporaryDirectory() as folder, MinMaxSink(Path(folder, "minmax.bin")) as sink:
        session.attach(MinMaxRecorder(sink))
        tracemalloc.start()
        for runs in (first, last - first):
            seconds(lambda: session.run(image), runs)
            sink.flush()
            gc.collect()
            kept.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    return Result("bytes kept per recorded run", (kept[1] - kept[0]) / (last - first), 8)


def run():
    image, session = cifar_images()[0], Session(RESNET)
    requests = (lambda: session.run(image)), bare_litert(RESNET, image)
    yield from recorded("ResNet-8, min/max on every run", session, *requests, 1.40, 1.15, rounds=9)
    yield bytes_kept_per_run()
