"""What serving and observing MiniLM cost, against bare onnxruntime."""

import os
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import Result, added_megabytes, compare, repeated, seconds
from benchmarks.ranges import recorded
from benchmarks.tracing import traced
from instrument import Every
from runtime import Session

SEQUENCE_LENGTH = 128

IMPORTS = """
from functools import partial
import numpy as np, onnx, onnxruntime
from benchmarks.minilm import SEQUENCE_LENGTH, Session, bare_onnxruntime
ids = np.ones((1, SEQUENCE_LENGTH), np.int64)
feeds = dict(input_ids=ids, attention_mask=ids, token_type_ids=ids)
"""


def bare_onnxruntime(path, *, threads=1, profile_into=None):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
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


def idle_memory(path):
    ours, bare = (
        added_megabytes(IMPORTS, f"serve = {opening}; serve(feeds)")
        for opening in (f"Session({path!r}).run", f"partial(bare_onnxruntime({path!r}).run, None)")
    )
    note = f"{ours:.0f} MB; peer {bare:.0f} MB"
    return Result("MiniLM, an idle session's memory / bare onnxruntime", ours / bare, 1.15, note, 1.05)


def minilm_path():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def token_feeds(count):
    ids = np.random.default_rng(0).integers(1000, 30000, (1, count))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def run():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    path, feeds = minilm_path(), token_feeds(SEQUENCE_LENGTH)
    peer, session = bare_onnxruntime(path), Session(path)

    def request():
        return session.run(feeds)

    def bare():
        return peer.run(None, feeds)

    both = session, request, bare
    idle = repeated(request, 1), repeated(bare, 1)
    yield compare("MiniLM, nothing attached / bare onnxruntime", *idle, 1.03, rounds=61)
    yield from traced("MiniLM, every run traced", *both, 1.05, 1.02, runs=30, rounds=7)
    yield from traced(
        "MiniLM, every 100th run traced", *both, 1.03, sample=lambda: Every(100), runs=100, rounds=3
    )
    yield from recorded("MiniLM, min/max on every run", *both, 1.8, 1.46, runs=20)
    yield own_profiler(path, feeds, bare)
    yield idle_memory(path)
