"""Whether `optap diff` stays quiet about unchanged logs, and names an operator that really is slower."""

import itertools
import multiprocessing
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter_ns

import sinks
from benchmarks.harness import RESNET, Result, cifar_images
from instrument import TracingObserver
from runtime import BackendRegistry, Config, Session
from runtime.backends.litert.backend import XnnpackBackend

PAIRS = 20
RUNS = 200
SLOWDOWN = 0.20
MIN_SHARE = 0.05


def dawdling(call):
    def slower():
        start_ns = perf_counter_ns()
        call()
        deadline_ns = start_ns + (perf_counter_ns() - start_ns) * (1 + SLOWDOWN)
        while perf_counter_ns() < deadline_ns:
            pass

    return slower


def record(folder, slow_index):
    """Trace ResNet-8 stepwise, with a busy-wait after the kernel of the operator at `slow_index`, if any."""

    class Dawdling(XnnpackBackend):
        def compile(self, region):
            kernel = super().compile(region)
            if region.operators[0].index == slow_index:
                kernel._invoke = dawdling(kernel._invoke)
            return kernel

    registry = BackendRegistry()
    registry.deregister(Dawdling.name)
    registry.register(Dawdling)
    with (
        sinks.ArrowSink(folder, on_full="block") as log,
        Session(RESNET, Config(timing="stepwise"), registry=registry) as session,
        session.attach(TracingObserver(log)),
    ):
        for image in itertools.islice(itertools.cycle(cifar_images()), RUNS + 1):  # the first is cold
            session.run(image)


@contextmanager
def busy_core(is_busy):
    spinner = subprocess.Popen([sys.executable, "-c", "while True: pass"]) if is_busy else None
    try:
        yield
    finally:
        if spinner:
            spinner.kill()
            spinner.wait()


def record_apart(folder, slow_index=None, is_busy=False):
    """In a new interpreter, which has a memory layout of its own."""
    with busy_core(is_busy):
        process = multiprocessing.get_context("spawn").Process(target=record, args=(folder, slow_index))
        process.start()
        process.join()
    if process.exitcode:
        raise RuntimeError(f"recording {folder} failed")
    return folder


def run():
    with tempfile.TemporaryDirectory() as scratch:
        plain = [record_apart(Path(scratch, f"plain{i}"), is_busy=i % 3 == 2) for i in range(PAIRS + 1)]
        flagged = sum(bool(sinks.diff(*pair).regressions.num_rows) for pair in itertools.pairwise(plain))
        yield Result("diff: unchanged pairs flagged", flagged, 1, f"of {PAIRS}; a third of the logs busy")

        operators = sinks.summarize(plain[0]).operators.to_pylist()
        heavy = [row["index"] for row in operators if row["share"] >= MIN_SHARE]
        misses = 0
        for i, index in zip(range(PAIRS), itertools.cycle(heavy)):
            slowed = record_apart(Path(scratch, f"slowed{i}"), index)
            misses += sinks.diff(plain[i], slowed).regressions["index"].to_pylist()[:1] != [index]
        yield Result("diff: 20% slower and not named first", misses, 1, f"of {PAIRS}; operators {heavy}")
