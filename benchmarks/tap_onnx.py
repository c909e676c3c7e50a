"""What a tap on an application's own InferenceSession costs, on MiniLM."""

import os

import numpy as np

from benchmarks.harness import compare, repeated, seconds
from benchmarks.minilm import SEQUENCE_LENGTH, bare_onnxruntime
from benchmarks.tracing import traced
from runtime import tap


def run():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 30000, (1, SEQUENCE_LENGTH))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    # Two sessions differ by more than an idle tap costs, so both sides use one. A method that was bound
    # before the tap is the untapped call.
    session, options = bare_onnxruntime(path), onnxruntime.RunOptions()
    untapped = session.run

    def bare():
        return untapped(None, feeds)

    def request():
        return session.run(None, feeds)

    def request_with_options():
        return session.run(None, feeds, options)

    once_s = min(seconds(bare) for _ in range(3))
    runs = max(4, round(0.7 / once_s))  # so that the group takes about half a minute on any machine
    with tap(session) as tapped:
        idle = repeated(request, 1), repeated(bare, 1)
        yield compare("MiniLM, tapped and idle / untapped", *idle, 1.03, rounds=4 * runs).toward(1.01)
        for case, call in (("", request), (", the caller's RunOptions", request_with_options)):
            yield from traced(f"MiniLM, tapped, every run traced{case}", tapped, call, bare, 1.15, runs=runs)
