"""A program that knows nothing of optap, and calls one model in a tight loop whenever it is told to.

It reads a number of calls from each line, and answers with its CPU time so far. At the end of its input it
prints the median and the p99 of its own stopwatch.
"""

import sys
import time
from array import array
from functools import partial

import numpy as np

_TOKENS = 32


def litert(path):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(path, num_threads=1)
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    values = np.random.default_rng(0).random(source["shape"], np.float32)
    before = partial(interpreter.set_tensor, source["index"], values)
    return before, interpreter.invoke, partial(interpreter.get_tensor, result["index"])


def onnx(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    sound = {"input": np.zeros((1, 576), np.float32), "state": np.zeros((2, 1, 128), np.float32)}
    known = {**sound, "sr": np.array(16000)}
    feeds = {
        each.name: known.get(each.name, np.ones((1, _TOKENS), np.int64)) for each in session.get_inputs()
    }
    return int, partial(session.run, None, feeds), int


def pytorch(name):
    import torch
    from transformers import AutoModel

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    return (
        int,
        partial(AutoModel.from_pretrained(name).eval(), torch.ones((1, _TOKENS), dtype=torch.long)),
        int,
    )


def main(engine, model):
    before, call, after = {"litert": litert, "onnx": onnx, "pytorch": pytorch}[engine](model)
    durations_ns, now_ns = array("q"), time.perf_counter_ns
    for line in sys.stdin:
        for _ in range(int(line)):
            before()
            start_ns = now_ns()
            call()
            durations_ns.append(now_ns() - start_ns)
            after()
        print(time.process_time(), flush=True)
    print(len(durations_ns), *np.percentile(durations_ns[1:], [50, 99]))


if __name__ == "__main__":
    main(*sys.argv[1:])
