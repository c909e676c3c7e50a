"""What a tap on an InferenceSession costs, how true its times are, and that it does no harm."""

import gc
import os
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil

from benchmarks.harness import CORPUS, Result, compare, repeated, seconds
from benchmarks.minilm import bare_onnxruntime, minilm_path, token_feeds
from benchmarks.tracing import traced
from instrument import BufferedProfiler, EventType, TracingObserver
from runtime import tap
from sinks import ArrowSink

ULTRAFACE = CORPUS / "models" / "ultraface_rfb_320.onnx"
CALLERS = 4


def cases():
    """Yield each model's name, file and feeds, with the bar and the goal for tracing every run."""
    generator = np.random.default_rng(0)
    yield "MiniLM, 128 tokens", minilm_path(), token_feeds(128), 1.03, 1.01
    yield "MiniLM, 16 tokens", minilm_path(), token_feeds(16), 1.08, 1.03
    yield "UltraFace", ULTRAFACE, {"input": generator.random((1, 3, 240, 320), np.float32)}, 1.06, 1.02
    sound = {"input": generator.random((1, 576), np.float32), "state": np.zeros((2, 1, 128), np.float32)}
    yield "Silero", CORPUS / "models" / "silero_vad.onnx", {**sound, "sr": np.array(16000)}, 1.6, 1.25


def operators_over_bare(name, tapped, request, bare, rounds=61):
    """The outermost operators' times added up, over the time of an untapped call beside it."""

    def operators_s():
        with tapped.attach(heard := BufferedProfiler(mask=EventType.OPERATOR_INVOKE_EVENT)):
            request()
        return sum(event.duration_ns for event in heard.events if event.metadata2 == 0) / 1e9

    result = compare(
        f"{name}, operators' sum / a bare run", operators_s, partial(seconds, bare), rounds=rounds
    )
    if seconds(bare) < 1e-3:
        return [result]
    return [
        Result(f"{result.case}, at least", result.ratio, 0.93, result.note, is_floor=True),
        Result(f"{result.case}, at most", result.ratio, 1.03, result.note),
    ]


def costs(name, path, feeds, bar, goal, round_s=1.5):
    # Two sessions differ by more than an idle tap costs, so both sides use one. A method that was bound
    # before the tap is the untapped call.
    session = bare_onnxruntime(path)
    bare = partial(session.run, None, feeds)

    def request():
        return session.run(None, feeds)

    block = max(1, round(0.005 / min(seconds(bare) for _ in range(5))))
    with tap(session) as tapped:
        idle = repeated(request, block), repeated(bare, block)
        yield compare(f"{name}, tapped and idle / untapped", *idle, 1.02, rounds=round(80 * round_s)).toward(
            1.01
        )
        yield from traced(f"{name}, every run traced", tapped, request, bare, bar, goal, round_s=round_s)
        yield from operators_over_bare(name, tapped, request, bare, round(40 * round_s))


def attaching_under_load(times=1000):
    """Attach and detach, again and again, while four callers use a session with two threads."""
    session, is_over = bare_onnxruntime(ULTRAFACE, threads=2), threading.Event()
    feeds = {"input": np.random.default_rng(0).random((1, 3, 240, 320), np.float32)}
    expected = [output.tobytes() for output in session.run(None, feeds)]

    def serve():
        is_same = []
        while not is_over.is_set():
            is_same.append([output.tobytes() for output in session.run(None, feeds)] == expected)
        return is_same

    resident_mb = []
    with (
        tempfile.TemporaryDirectory() as folder,
        ArrowSink(folder) as log,
        ThreadPoolExecutor(CALLERS) as pool,
    ):
        callers = [pool.submit(serve) for _ in range(CALLERS)]
        try:
            with tap(session) as tapped:
                for turn in range(times):
                    with tapped.attach(TracingObserver(log)):
                        time.sleep(0.01)
                    time.sleep(0.002)
                    if turn % max(1, times // 20) == 0:
                        gc.collect()
                        resident_mb.append(psutil.Process().memory_info().rss / 1e6)
        finally:
            is_over.set()
        answers = [is_same for caller in callers for is_same in caller.result()]
    traced_runs = log.statistics().written
    assert traced_runs
    case, changed = f"{times:,} attaches under {CALLERS} callers", answers.count(False)
    yield Result(f"{case}, changed answers", changed, 0, f"of {len(answers):,}; {traced_runs:,} were traced")
    early_mb, late_mb = statistics.median(resident_mb[5:10]), statistics.median(resident_mb[-5:])
    yield Result(f"{case}, late / early memory", late_mb / early_mb, 1.02, f"{early_mb:.0f} MB early")


def run():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for case in cases():
        yield from costs(*case)
    yield from attaching_under_load()
