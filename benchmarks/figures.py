"""A summary's latencies against the program's own stopwatch, and its speed on ten million calls."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks._large_logs import write_calls
from benchmarks.harness import CORPUS, RESNET, Result, summarised
from benchmarks.minilm import minilm_path
from benchmarks.scale import SUMMARY, TIMED, measure
from sinks import summarize

SECONDS = 8
PROCESSES, SEGMENTS_EACH, SEGMENT_CALLS = 10, 4, 250_000
ROUNDS = 3

STOPWATCH = """
import json, sys, time, numpy as np
{}
times_ns, end_s = [], time.monotonic() + float(sys.argv[2])
while time.monotonic() < end_s:
    start_ns = time.perf_counter_ns()
    call(*arguments)
    times_ns.append(time.perf_counter_ns() - start_ns)
print(json.dumps(np.quantile(times_ns[1:], [0.5, 0.99]).tolist()))
"""
ONNX = """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
call = onnxruntime.InferenceSession(sys.argv[1], options).run
"""
SILERO = """
speech, state = np.zeros((1, 576), "f4"), np.zeros((2, 1, 128), "f4")
arguments = None, dict(input=speech, state=state, sr=np.array(16000))
"""
MINILM = """
ids = np.ones((1, 32), np.int64)
arguments = None, dict(input_ids=ids, attention_mask=ids, token_type_ids=ids)
"""
LITERT = """
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(sys.argv[1], num_threads=1)
interpreter.allocate_tensors()
call, arguments = interpreter.invoke, ()
"""
DUCKDB = TIMED.format("""
calls = pyarrow.dataset.dataset(sys.argv[1] + "/calls", format="arrow")
models = pyarrow.dataset.dataset(sys.argv[1] + "/models", format="arrow")
duckdb.sql('''
    select name, count(*), quantile_cont(duration_ns, [0.5, 0.95, 0.99])
    from calls join models using (source, model) where not cold and not block group by all''').fetchall()
""")


def run():
    yield from against_the_stopwatch("Silero", CORPUS / "models/silero_vad.onnx", ONNX + SILERO)
    yield from against_the_stopwatch("ResNet-8", RESNET, LITERT)
    yield from against_the_stopwatch("MiniLM", minilm_path(), ONNX + MINILM)
    with tempfile.TemporaryDirectory() as folder:
        yield from many_calls(Path(folder, "small"), Path(folder, "large"))


def against_the_stopwatch(name, model, setup):
    with tempfile.TemporaryDirectory() as log:
        program = [sys.executable, "-c", STOPWATCH.format(setup), model, str(SECONDS)]
        command = [sys.executable, "-m", "optap", "run", "--out", log, "--", *program]
        measured_ns = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        (row,) = summarize(log).models.to_pylist()
    for figure, true_ns, bar in zip(("median", "p99"), measured_ns, (0.05, 0.1), strict=True):
        said_ns = row[f"{figure}_ns"]
        note = f"{said_ns / 1e3:,.1f} against {true_ns / 1e3:,.1f} µs, {row['calls']:,} calls"
        yield Result(f"{name}, error of the summary's {figure}", abs(said_ns / true_ns - 1), bar, note)


def many_calls(small, large):
    write_calls(small, PROCESSES // 2, SEGMENTS_EACH, SEGMENT_CALLS // 2)
    write_calls(large, PROCESSES, SEGMENTS_EACH, SEGMENT_CALLS)
    rounds = [
        (measure(SUMMARY, large), measure(DUCKDB, large), measure(SUMMARY, small)) for _ in range(ROUNDS)
    ]
    pairs = [(ours[0], peer[0]) for ours, peer, _ in rounds]
    yield summarised("summary of 10 million calls / duckdb's quantiles", pairs, 1.5)
    peak_mb, peer_mb = max(ours[1] for ours, *_ in rounds), rounds[0][1][1]
    note = f"{peak_mb:.0f} MB; duckdb {peer_mb:.0f} MB"
    yield Result("memory, 10 million calls / 2.5 million", max(a[1] / c[1] for a, _, c in rounds), 1.2, note)
