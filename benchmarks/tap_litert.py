"""What a tap costs an application's own LiteRT Interpreter, against an untapped one."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from benchmarks.harness import CORPUS, RESNET, compare, repeated
from benchmarks.tracing import traced
from runtime import tap


def serving(interpreter):
    """One request: set, invoke, get."""
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    x = np.random.default_rng(0).random(source["shape"], np.float32)
    source_index, result_index = source["index"], result["index"]

    def request():
        interpreter.set_tensor(source_index, x)
        interpreter.invoke()
        interpreter.get_tensor(result_index)

    return request


def with_peer(path):
    """A tap, a request to its interpreter, and the same request to an untapped one."""
    ours, peer = (Interpreter(str(path), num_threads=1) for _ in range(2))
    return tap(ours), serving(ours), serving(peer)


def run():
    _, request, bare = resnet = with_peer(RESNET)
    idle = repeated(request, 20), repeated(bare, 20)
    yield compare("ResNet-8, tapped and idle", *idle, 1.03, rounds=201).toward(1.01)
    yield from traced("ResNet-8, every run traced through a tap", *resnet, 1.12, 1.05, round_s=2)
    anomaly = with_peer(CORPUS / "models/anomaly_float.tflite")
    yield from traced("anomaly, every run traced through a tap", *anomaly, 2.0, 1.5)
