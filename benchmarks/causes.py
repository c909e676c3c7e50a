"""Whether `--slowest` names a cause that was planted in real runs, and how many distinct values scale.

First a service runs under `optap run` at its defaults, with a few stalls among 100,000 requests.
Then, in each trial, an ONNX model serves requests of slightly different sizes, inside a program's own runs
and scopes. One request is made slow, and the summary must list it first and give the right cause.
"""

import gc
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from benchmarks.harness import Result
from instrument import Bus, TracingObserver, annotate
from runtime import Session
from sinks import ArrowSink, summarize

TRIALS = 20
REQUESTS = 60
WIDTH = 256
DELAY_S = 0.05
EXPECTED = {
    "input size": ("input", "larger input"),
    "a scope": ("scope", "'tokenize'"),
    "a sleep": ("waiting", "waiting"),
    "a sleep in a scope": ("scope", "'lookup'"),
    "a collection": ("collection", "garbage collection"),
    "one operator": ("operators", "Resize"),
}

STALLS = {
    "in the model": ("operators", "Resize"),
    "in Python": ("function", "in tokenize"),
    "in a sleep": ("function", "in look_up"),
    "in the collector": ("collection", "garbage collection"),
    "by a CPU hog": ("core", "a core"),
    "by a thread that holds the lock": ("lock", "interpreter lock"),
}


def model():
    """Three dense layers, and a Resize whose work depends on an input's values and not on its shape."""
    generator, nodes, weights, last = np.random.default_rng(0), [], [], "x"
    for layer in range(3):
        values = generator.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)).astype(np.float32)
        weights.append(numpy_helper.from_array(values, f"w{layer}"))
        nodes.append(helper.make_node("MatMul", [last, f"w{layer}"], [f"dense{layer}"]))
        nodes.append(helper.make_node("Tanh", [f"dense{layer}"], [last := f"tanh{layer}"]))
    nodes.append(helper.make_node("Resize", [last, "", "scales"], ["resized"], mode="cubic"))
    nodes.append(helper.make_node("ReduceMax", ["resized"], ["y"]))
    x, scales, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in (("x", ["rows", WIDTH]), ("scales", [2]), ("y", [1, 1]))
    )
    graph = helper.make_graph(nodes, "planted", [x, scales], [y], weights)
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, ir_version=8, opset_imports=opsets).SerializeToString()


def compute_for(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def serve(session, rows, cause):
    x = np.ones((rows * (100 if cause == "input size" else 1), WIDTH), np.float32)
    scales = np.array([1, 60 if cause == "one operator" else 1.5], np.float32)
    # What a collection has to go through is made before the request, so only the pause falls inside it.
    heap = [[] for _ in range(500_000 * (cause == "a collection"))]
    with annotate(planted=bool(cause)), session.bus.run():
        with session.bus.scope("tokenize"):
            compute_for(DELAY_S if cause == "a scope" else 0.0002)
            if heap:
                gc.collect()
        with session.bus.scope("lookup"):
            if cause == "a sleep in a scope":
                time.sleep(DELAY_S)
        if cause == "a sleep":
            time.sleep(DELAY_S)
        session.run(x, scales)


def trial(session, cause, seed, requests=REQUESTS, listed=1):
    """Return the rows of `slowest` for a log in which one request has the cause planted."""
    generator = np.random.default_rng(seed)
    slow = generator.integers(5, requests)
    with tempfile.TemporaryDirectory() as folder:
        with ArrowSink(folder) as log, session.attach(TracingObserver(log)):
            for number in range(requests):
                serve(session, generator.integers(6, 11), cause if number == slow else "")
        return summarize(folder, slowest=listed).slowest.to_pylist()


def is_named(row, cause):
    kind, words = EXPECTED[cause]
    first_sentence = row["cause"].split(" Also,")[0]
    return ("planted", "true") in row["attributes"] and row["cause_kind"] == kind and words in first_sentence


def summary_seconds(distinct, by):
    """Time a summary of one run for each distinct scope tag or, with `by`, attribute value."""
    bus = Bus()
    with tempfile.TemporaryDirectory() as folder:
        with ArrowSink(folder, on_full="block") as log, bus.attach(TracingObserver(log)):
            for number in range(distinct):
                with (
                    annotate(user=f"user {number}"),
                    bus.run(),
                    bus.scope("step" if by else f"step {number}"),
                ):
                    pass
        times_s = []
        for _ in range(3):
            start_s = time.process_time()
            summarize(folder, by=by)
            times_s.append(time.process_time() - start_s)
    return min(times_s)


def stalls_under_optap_run(requests, each):
    """Return the rows of `slowest` for the planted stalls that it lists, by the kind of stall.

    It may list twice as many requests as were planted, since the machine adds stalls of its own.
    """
    optap, program = [sys.executable, "-m", "optap"], Path(__file__).with_name("_stalling.py")
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "planted.onnx")).write_bytes(model())
        service, log = [sys.executable, program, file, str(requests), str(each)], Path(folder, "log")
        subprocess.run([*optap, "run", "--out", log, "--", *service], check=True, capture_output=True)
        summary = [*optap, "summary", log, "--json", "--slowest", str(2 * each * len(STALLS))]
        rows = json.loads(subprocess.run(summary, check=True, capture_output=True).stdout)["slowest"]
    return {stall: [row for row in rows if row["attributes"].get("planted") == stall] for stall in STALLS}


def is_explained(row, stall):
    """A call that the budget left without a clock has no operators, so its model is all that can be named."""
    if stall == "in the model" and row["cause_kind"] == "model":
        return "A call of planted" in row["cause"]
    kind, words = STALLS[stall]
    return row["cause_kind"] == kind and words in row["cause"].split(" Also,")[0]


def run(trials=TRIALS, distinct=5_000, requests=100_000, each=10):
    found, planted = stalls_under_optap_run(requests, each), each * len(STALLS)
    right = {stall: sum(is_explained(row, stall) for row in rows) for stall, rows in found.items()}
    case = f"of {planted} stalls in {requests:,} requests"
    yield Result(f"{case}: found", sum(map(len, found.values())) / planted, 1, is_floor=True)
    yield Result(f"{case}: right cause", sum(right.values()) / planted, 0.9, is_floor=True)
    for stall, rows in found.items():
        kinds = ", ".join(sorted({row["cause_kind"] for row in rows}))
        yield Result(f"right cause, of {each}: {stall}", right[stall], note=f"{len(rows)} found: {kinds}")
    with Session(model()) as session:
        trial(session, "", seed=0)  # it takes the session's cold run, which would be slower than any cause
        for cause in EXPECTED:
            named = sum(is_named(trial(session, cause, seed)[0], cause) for seed in range(trials))
            yield Result(f"named first, of {trials}: {cause}", named, trials - 1, is_floor=True)
    for case, by in (("scope tags", []), ("attribute values", ["user"])):
        few_s, many_s = (summary_seconds(count, by) for count in (distinct, 10 * distinct))
        yield Result(f"time, 10 times the distinct {case}", many_s / few_s, 12, f"{many_s:.2f} s of CPU")
