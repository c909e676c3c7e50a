"""What serving and observing MiniLM cost, against bare onnxruntime."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import Result, compare, repeated, seconds
from benchmarks.ranges import recorded
from benchmarks.tracing import traced
from instrument import Every
from runtime import Session

SEQUENCE_LENGTH = 128

IDLE_SCRIPT = """
import gc
from functools import partial
import numpy as np, onnx, onnxruntime, psutil
from benchmarks.minilm import Session, bare_onnxruntime

path, ids = {path!r}, np.ones((1, {length}), np.int64)
before = psutil.Process().memory_info().rss
serve = {opening}
serve(dict(input_ids=ids, attention_mask=ids, token_type_ids=ids))
gc.collect()
print(psutil.Process().memory_info().rss - before)
"""


def bare_onnxruntime(path, *, profile_into=None):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if profile_into:
        options.enable_profiling, options.profile_file_prefix = True, str(Path(profile_into, "profile"))
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def own_profiler(path, feeds, bare, *, runs=20):
    """Its runs and the writing of its file, without the new session that each profile needs."""
    with tempfile.TemporaryDirectory() as folder:

        def profiled():
            session = bare_onnxruntime(path, profile_into=folder)
            session.run(None, feeds)
            return seconds(lambda: session.run(None, feeds), runs) + seconds(session.end_profiling)

        return compare(
            "MiniLM, onnxruntime's own profiler / bare", profiled, lambda: seconds(bare, runs), rounds=5
        )


def idle_bytes(path, opening):
    """The memory that a new process gains by opening the model and serving one request, imports apart."""
    script = IDLE_SCRIPT.format(path=path, opening=opening, length=SEQUENCE_LENGTH)
    root = Path(__file__).resolve().parents[1]
    return int(
        subprocess.run([sys.executable, "-c", script], cwd=root, check=True, capture_output=True).stdout
    )


def idle_memory(path):
    ours = idle_bytes(path, "Session(path).run")
    bare = idle_bytes(path, "partial(bare_onnxruntime(path).run, None)")
    note = f"{ours / 1e6:.0f} MB; peer {bare / 1e6:.0f} MB"
    return Result("MiniLM, an idle session's memory / bare onnxruntime", ours / bare, 1.15, note, 1.05)


def run():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 30000, (1, SEQUENCE_LENGTH))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    peer, session = bare_onnxruntime(path), Session(path)

    def request():
        return session.run(feeds)

    def bare():
        return peer.run(None, feeds)

    both = session, request, bare
    idle = repeated(request, 1), repeated(bare, 1)
    yield compare("MiniLM, nothing attached / bare onnxruntime", *idle, 1.03, rounds=61)
    yield traced("MiniLM, every run traced to Arrow / bare", *both, 1.15, runs=20, block=10, rounds=5).toward(
        1.10
    )
    yield traced(
        "MiniLM, every 100th run traced to Arrow / bare",
        *both,
        1.05,
        runs=100,
        sample=lambda: Every(100),
        block=10,
        rounds=3,
    )
    yield recorded("MiniLM, min/max on every run / bare", *both, 1.8, runs=20, block=10, rounds=5).toward(
        1.46
    )
    yield own_profiler(path, feeds, bare)
    yield idle_memory(path)
