"""Tracing beside a Python thread that never rests: what the caller waits, and what the operators read."""

import sys
import tempfile
import threading
import time
from contextlib import contextmanager

from benchmarks.harness import CORPUS, RESNET, Result, compare, seconds
from benchmarks.tracing import worst_major_operator
from instrument import TracingObserver
from runtime import Session
from runtime.inputs import random_samples
from sinks import ArrowSink

BLOCK = 20


@contextmanager
def busy_thread():
    is_done = threading.Event()

    def spin():
        while not is_done.is_set():
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()


def beside_busy_thread(name, path, bar, goal):
    session = Session(path)
    (inputs,) = random_samples(session.inputs, 1)

    def serve():
        return seconds(lambda: session.run(*inputs), BLOCK) / BLOCK

    def serve_traced(log):
        with session.attach(TracingObserver(log)):
            return serve()

    with tempfile.TemporaryDirectory() as folder:
        with ArrowSink(f"{folder}/cost") as log, busy_thread():
            cost = compare(f"{name}, traced / untraced", lambda: serve_traced(log), serve, bar, rounds=21)
        with (
            ArrowSink(f"{folder}/busy") as busy,
            ArrowSink(f"{folder}/quiet") as quiet,
            ArrowSink(f"{folder}/paused") as paused,
        ):
            for _ in range(15):
                serve_traced(quiet)
                with busy_thread():
                    serve_traced(busy)
                with session.attach(TracingObserver(paused)):
                    for _ in range(BLOCK):
                        time.sleep(sys.getswitchinterval())
                        session.run(*inputs)
        paused_ratio, _ = worst_major_operator(f"{folder}/paused", f"{folder}/quiet")
        ratio, index = worst_major_operator(f"{folder}/busy", f"{folder}/quiet")
    yield cost.toward(goal)
    yield Result(f"{name}, worst major operator / its quiet median", ratio, 1.3, f"operator {index}", 1.1)
    yield Result(f"{name}, the same with no busy thread, after a pause as long", paused_ratio)


def run():
    yield from beside_busy_thread("ResNet-8", RESNET, 1.25, 1.05)
    yield from beside_busy_thread("UltraFace", CORPUS / "models/ultraface_rfb_320.onnx", 1.4, 1.15)
