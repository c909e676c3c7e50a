"""Whether `optap diff` stays quiet about unchanged logs, and finds a model or an operator that is slower."""

import itertools
import multiprocessing
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter_ns

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import sinks
from benchmarks.harness import RESNET, Result, cifar_images
from instrument import TracingObserver
from runtime import BackendRegistry, Config, Session
from runtime.engines.litert.backend import XnnpackBackend

PAIRS = 20
RUNS = 200
SLOWDOWN = 0.20
MIN_SHARE = 0.05
LAYERS, ROWS, WIDTH = 10, 320, 128
PLAIN_LOGS = 8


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


def record_apart(folder, slow_index=None):
    """In a new interpreter, which has a memory layout of its own."""
    process = multiprocessing.get_context("spawn").Process(target=record, args=(folder, slow_index))
    process.start()
    process.join()
    if process.exitcode:
        raise RuntimeError(f"recording {folder} failed")
    return folder


def profile(folder, *arguments, is_busy=False):
    with busy_core(is_busy):
        command = [sys.executable, "-m", "optap", "profile", *map(str, arguments), "--out", folder]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return folder


def write_network(path, layers):
    """Dense layers, and a fifth of `LAYERS` more on a constant, which onnxruntime usually computes once."""
    chance, nodes, constants = np.random.default_rng(0), [], {"c": np.ones((ROWS, WIDTH))}

    def dense(x, count):
        for _ in range(count):
            constants[f"{x}w"] = chance.normal(size=(WIDTH, WIDTH)) / WIDTH**0.5
            nodes.append(helper.make_node("MatMul", [x, f"{x}w"], [f"{x}m"]))
            nodes.append(helper.make_node("Tanh", [f"{x}m"], [f"{x}t"]))
            x += "t"
        return x

    nodes.append(helper.make_node("ReduceMax", [dense("c", round(LAYERS * SLOWDOWN))], ["bias"], axes=[0]))
    nodes.append(helper.make_node("Add", [dense("x", layers), "bias"], ["y"]))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", WIDTH]) for name in "xy")
    weights = [numpy_helper.from_array(array.astype(np.float32), name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "dense", [x], [y], weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    path.write_bytes(model.SerializeToString())
    return path


def whole_models(scratch):
    network = write_network(scratch / "dense.onnx", LAYERS)
    deeper = write_network(scratch / "deeper.onnx", round(LAYERS * (1 + SLOWDOWN)))
    usual = ["--shape", f"{ROWS},{WIDTH}"]
    pairs = []
    for arguments in ([RESNET], [network, *usual]):
        stem = scratch / arguments[0].stem
        plain = [profile(f"{stem}{i}", *arguments, is_busy=i % 3 == 2) for i in range(PLAIN_LOGS)]
        pairs += [*itertools.pairwise(plain), *zip(plain, plain[2:], strict=False)][: PAIRS // 2]
    flagged = sum(sinks.diff(*pair).verdict == "slower" for pair in pairs)
    yield Result("diff: unchanged pairs flagged", flagged, 1, f"of {len(pairs)}; a quarter of the logs busy")

    ways = {
        "new operators": [deeper, *usual],
        "all operators": [network, "--shape", f"{round(ROWS * (1 + SLOWDOWN))},{WIDTH}"],
        "a setting": [network, *usual, "--onnx-option", "graph_optimization_level=none"],
    }
    missed, ratios = [], {way: [] for way in ways}
    for i, way, baseline in zip(range(PAIRS), itertools.cycle(ways), itertools.cycle(plain)):
        result = sinks.diff(baseline, profile(scratch / f"slower{i}", *ways[way]))
        ratio = result.runs["ratio"][0].as_py()
        ratios[way].append(ratio / result.machine_ratio)
        if result.verdict != "slower":
            missed.append(f"{result.verdict} at {ratio:.2f}, with the machine at {result.machine_ratio:.2f}")
    measured = ", ".join(f"{way} {np.median(found):.2f}" for way, found in ratios.items())
    note = "; ".join([f"of {PAIRS}", measured, *missed])
    yield Result("diff: whole model 20% slower and missed", len(missed), 1, note)


def single_operators(scratch):
    plain = [record_apart(scratch / f"plain{i}") for i in range(PLAIN_LOGS // 2)]
    operators = sinks.summarize(plain[0]).operators.to_pylist()
    heavy = [row["index"] for row in operators if row["share"] >= MIN_SHARE]
    misses = 0
    for i, index, baseline in zip(range(PAIRS), itertools.cycle(heavy), itertools.cycle(plain)):
        slowed = record_apart(scratch / f"slowed{i}", index)
        misses += sinks.diff(baseline, slowed).regressions["index"].to_pylist()[:1] != [index]
    yield Result("diff: 20% slower and not named first", misses, 1, f"of {PAIRS}; operators {heavy}")


def run():
    with tempfile.TemporaryDirectory() as scratch:
        yield from whole_models(Path(scratch))
        yield from single_operators(Path(scratch))
