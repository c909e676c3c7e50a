"""Programs that know nothing of optap. Each of `SLOW` has one fault, and those of `HEALTHY` have none.

Run `python -P _programs.py CORPUS NAME [--cured]`. Each function sets a program up, and returns its handler.
"""

import atexit
import collections
import gc
import io
import itertools
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

SERVING_S = 2.5
LEAST_REQUESTS = 100
_random = np.random.default_rng(0)


def keep_to(cores):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-cores:])


def dense_onnx(width=384, rows="rows", layers=3):
    from onnx import TensorProto, helper, numpy_helper

    nodes, weights = [], []
    for layer in range(layers):
        values = _random.normal(0, width**-0.5, (width, width)).astype("f4")
        weights.append(numpy_helper.from_array(values, f"w{layer}"))
        nodes.append(helper.make_node("MatMul", [f"x{layer}", f"w{layer}"], [f"y{layer}"]))
        nodes.append(helper.make_node("Tanh", [f"y{layer}"], [f"x{layer + 1}"]))
    ends = [[helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, [rows, width])] for n in (0, layers)]
    graph = helper.make_graph(nodes, "dense", *ends, weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def session_of(model, threads=1, spins=True, optimizes=True):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spins)))
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def dense_call(rows=128, **settings):
    session, x = session_of(dense_onnx(), **settings), np.ones((rows, 384), "f4")
    return lambda: session.run(None, {"x0": x})


def litert_call(name="mobilenet_v1_025_224_float", **settings):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(
        str(Path(sys.argv[1], "models", f"{name}.tflite")), **{"num_threads": 1} | settings
    )
    interpreter.allocate_tensors()
    (detail,) = interpreter.get_input_details()
    image = np.zeros(detail["shape"], detail["dtype"])

    def classify():
        interpreter.set_tensor(detail["index"], image)
        interpreter.invoke()

    return classify


def torch_with(threads=1):
    import torch

    torch.set_num_threads(threads)
    torch.manual_seed(0)
    return torch


def convolutions(torch):
    layers = [torch.nn.Conv2d(a, b, 3, 2) for a, b in itertools.pairwise((3, 24, 48, 96))]
    return torch.nn.Sequential(*(part for layer in layers for part in (layer, torch.nn.ReLU()))).eval()


def tiny_bert():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 384}
    return BertModel(BertConfig(vocab_size=500, **sizes)).eval()


def with_pauses(handler, pause_s=0.02):
    def handle_and_idle():
        handler()
        time.sleep(pause_s)

    return handle_and_idle


def pools_that_spin(cured):
    keep_to(2)
    stages = [dense_call(threads=2, spins=not cured) for _ in range(3)]
    return lambda: [stage() for stage in stages]


def onnx_threads(cured):
    keep_to(1)
    return with_pauses(dense_call(threads=1 if cured else 8), 0.005)


def litert_threads(cured):
    keep_to(1)
    return litert_call(num_threads=1 if cured else 4)


def torch_threads(cured):
    keep_to(1)
    torch = torch_with(1 if cured else 12)
    model, x = convolutions(torch), torch.rand(1, 3, 128, 128)
    return torch.no_grad()(lambda: model(x))


def neighbours(cured):
    keep_to(1)
    classify = litert_call()
    for _ in range(0 if cured else 2):
        spin = "import time\nend = time.time() + 30\nwhile time.time() < end: pass"
        atexit.register(subprocess.Popen([sys.executable, "-S", "-c", spin]).kill)
    return classify


def large_heap(cured):
    score, index = dense_call(), [[number] for number in range(600_000)]
    kept = collections.deque(maxlen=30)
    if cured:
        gc.freeze()

    def search():
        score()
        kept.append([[entry] for entry in index[:4000]])

    return search


def python_loop(cured):
    score, sound = dense_call(), _random.random(120_000).astype("f4")

    def loudness():
        return float(np.square(sound).sum()) if cured else sum(value * value for value in sound)

    return with_pauses(lambda: (loudness(), score()))


def interpreter_each_time(cured):
    return litert_call() if cured else lambda: litert_call()()


def scripted_tenants(cured):
    torch = torch_with()
    layers = [part for _ in range(100) for part in (torch.nn.Linear(32, 32), torch.nn.GELU())]
    saved = torch.jit.script(torch.nn.Sequential(*layers).eval()).save_to_buffer()
    models, x = [torch.jit.load(io.BytesIO(saved)) for _ in range(20)], torch.rand(8, 32)
    tenants = itertools.cycle(models)
    answer = torch.no_grad()(lambda: next(tenants)(x))
    for _ in range(60 * cured):
        answer()
    return answer


def half_precision(cured):
    torch = torch_with()
    dtype = torch.float32 if cured else torch.float16
    model, x = convolutions(torch).to(dtype), torch.rand(1, 3, 128, 128, dtype=dtype)
    return torch.no_grad()(lambda: model(x))


def no_delegate(cured):
    from ai_edge_litert.interpreter import OpResolverType

    resolver = OpResolverType.AUTO if cured else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return litert_call("vww_float", experimental_op_resolver_type=resolver)


def unoptimized(cured):
    import onnx

    model = onnx.load(Path(sys.argv[1], "models", "ultraface_rfb_320.onnx"))
    del model.graph.input[1:]  # its weights, which could otherwise not be folded
    session, photo = session_of(model, optimizes=cured), np.ones((1, 3, 240, 320), "f4")
    return lambda: session.run(None, {"input": photo})


def transposed(cured):
    session, x = session_of(dense_onnx(16, layers=1)), np.ones((16, 65536), "f4").T
    x = np.ascontiguousarray(x) if cured else x
    return lambda: session.run(None, {"x0": x})


def padded(cured):
    torch, model = torch_with(), tiny_bert()
    mask = (torch.arange(20 if cured else 384) < 20).long()[None]
    return torch.no_grad()(lambda: model(input_ids=mask * 7, attention_mask=mask))


def row_by_row(cured):
    session, rows = session_of(dense_onnx(1024)), np.ones((24, 1024), "f4")

    def rank():
        for batch in [rows] if cured else rows[:, None]:
            session.run(None, {"x0": batch})

    return rank


def with_gradients(cured):
    torch = torch_with()
    model = torch.nn.TransformerEncoderLayer(96, 4, 192, batch_first=True).train(not cured)
    x = torch.rand(1, 192, 96)
    return torch.set_grad_enabled(not cured)(lambda: model(x))


def uncached(cured):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch, sizes = torch_with(), {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=500, num_hidden_layers=2, **sizes)).eval()
    prompt, lengths = torch.randint(3, 500, (1, 256)), {"min_new_tokens": 8, "max_new_tokens": 8}
    return lambda: model.generate(prompt, pad_token_id=0, use_cache=cured, **lengths)


def steady_litert(cured):
    return litert_call()


def idle_onnx(cured):
    return with_pauses(dense_call())


def two_threads_on_two_cores(cured):
    return dense_call(512, threads=min(2, len(os.sched_getaffinity(0))))


def steady_torch(cured):
    return half_precision(cured=True)


def threaded_server(cured):
    score, pool = dense_call(), ThreadPoolExecutor(4)
    return lambda: [future.result() for future in [pool.submit(score) for _ in range(4)]]


SLOW = {
    pools_that_spin: "threads",
    onnx_threads: "threads",
    litert_threads: "threads",
    torch_threads: "threads",
    neighbours: "starved",
    large_heap: "collection",
    python_loop: "outside-model",
    interpreter_each_time: "reload",
    scripted_tenants: "warm-up",
    half_precision: "precision",
    no_delegate: "delegate",
    unoptimized: "optimization",
    transposed: "copy",
    padded: "padding",
    row_by_row: "batching",
    with_gradients: "autograd",
    uncached: "cache",
}
HEALTHY = steady_litert, idle_onnx, two_threads_on_two_cores, steady_torch, threaded_server


def handle(handler):
    handler()


if __name__ == "__main__":
    handler = globals()[sys.argv[2]]("--cured" in sys.argv)
    times_s, end_s = [], time.perf_counter() + SERVING_S
    while (start_s := time.perf_counter()) < end_s or len(times_s) < LEAST_REQUESTS:
        handle(handler)
        times_s.append(time.perf_counter() - start_s)
    print(sum(times_s) / len(times_s))
