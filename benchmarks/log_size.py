"""The bytes that a call without detail adds to the log of `optap run`, and what the default limit costs.

LOG_SIZE_SECONDS changes for how long each program runs.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import sinks
from benchmarks.harness import CORPUS, Result, compare
from instrument import Bus, Every, TracingObserver

_BAR_BYTES = 30
_PROGRAM = """
import contextlib, random, sys, time
import numpy as np, onnxruntime, optap

path, seconds, rate_hz, has_requests = sys.argv[1], *map(float, sys.argv[2:])
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session, chance, end_s = onnxruntime.InferenceSession(path, options), random.Random(0), time.time() + seconds
while time.time() < end_s:
    size, tenant = chance.randint(1, 4), chance.choice(["eu", "us", "asia"])
    feeds = {"input": np.zeros((size, 512), np.float32), "state": np.zeros((2, size, 128), np.float32)}
    with optap.request("POST /listen", tenant=tenant) if has_requests else contextlib.nullcontext():
        session.run(None, {**feeds, "sr": np.array(16_000)})
    if rate_hz:
        time.sleep(chance.expovariate(rate_hz))
"""


def run():
    seconds = float(os.environ.get("LOG_SIZE_SECONDS", "20"))
    for pace, rate_hz in ("a tight loop", 0), ("100 calls a second", 100):
        for has_requests in False, True:
            with tempfile.TemporaryDirectory() as log:
                command = [sys.executable, "-m", "optap", "run", "--out", log, "--", sys.executable, "-c"]
                command += [_PROGRAM, CORPUS / "models/silero_vad.onnx", seconds, rate_hz, int(has_requests)]
                subprocess.run(list(map(str, command)), check=True, capture_output=True)
                yield from _sizes(Path(log), pace + ", in requests" * has_requests)
    yield compare("the writer's CPU time, limited / not", _writing(10**9), _writing(None), 1.05, rounds=15)


def _sizes(log, case):
    calls, requests = sinks.read_calls(log).num_rows, sinks.read_requests(log).num_rows
    note = f"Silero with four shapes; {calls:,} calls"
    yield Result(f"bytes for a call, {case}", _size_bytes(log / "calls") / calls, _BAR_BYTES, note)
    if requests:
        yield Result("  and for its request", _size_bytes(log / "requests") / requests)


def _size_bytes(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def _writing(max_total_bytes):
    def other_threads_cpu_s():
        with (
            tempfile.TemporaryDirectory() as folder,
            sinks.ArrowSink(folder, max_total_bytes=max_total_bytes, group="bench") as log,
        ):
            bus = Bus()
            bus.attach(TracingObserver(log), sample=Every(100))
            model, start_s = bus.describe_model("net", "abc"), time.process_time() - time.thread_time()
            for _ in range(50):
                for _ in range(200):
                    with bus.run(model):
                        pass
                log.flush()
            return time.process_time() - time.thread_time() - start_s

    return other_threads_cpu_s
