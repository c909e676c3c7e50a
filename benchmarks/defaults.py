"""What `optap run --out` costs at its defaults in a tight loop, and how true its latencies are.

The same program runs with optap and without, on one core, and the two take turns every 20 ms. One process
can be slower than its like for as long as it lives, so each figure is the median over several pairs of them.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import sinks
from benchmarks.harness import CORPUS, RESNET, Result
from benchmarks.minilm import minilm_path

_LOOP = [sys.executable, "-P", str(Path(__file__).with_name("_loop.py"))]
_TURN_S = 0.02
_WARMUP_TURNS = 25
_WRITER_S = 1.1  # the writer has a round at least once a second


def cases():
    """Yield a name, the program's arguments, the bar, the goal, and whether the stopwatch has bars too."""
    yield "anomaly", ["litert", CORPUS / "models" / "anomaly_float.tflite"], 1.35, 1.2, False
    yield "Silero", ["onnx", CORPUS / "models" / "silero_vad.onnx"], None, None, True
    yield "ResNet-8", ["litert", RESNET], 1.05, 1.02, True
    yield "MiniLM on onnxruntime", ["onnx", minilm_path()], 1.03, 1.01, True
    yield "MiniLM on PyTorch", ["pytorch", "sentence-transformers/all-MiniLM-L6-v2"], 1.03, 1.01, True


def run(measured_s=4.0, pairs=3):
    for name, arguments, bar, goal, has_bars in cases():
        measured = [_pair([*_LOOP, *map(str, arguments)], measured_s) for _ in range(pairs)]
        ratios, median_errors, p99_errors = zip(*measured, strict=True)
        yield _median(f"{name} under optap run --out, CPU", ratios, bar).toward(goal)
        for figure, errors, most in ("median", median_errors, 0.05), ("p99", p99_errors, 0.10):
            yield _median(f"{name}, error of the summary's {figure}", errors, most if has_bars else None)


def _median(case, values, bar):
    return Result(case, statistics.median(values), bar, f"from {min(values):.3f} to {max(values):.3f}")


def _pair(program, measured_s):
    """Return the ratio of CPU times, and how far the summary's median and p99 are from the program's own."""
    with tempfile.TemporaryDirectory() as log:
        ratio, (calls, median_ns, p99_ns) = _measure(program, log, measured_s)
        (model,) = sinks.summarize(log).models.to_pylist()
    assert model["calls"] == calls
    return ratio, abs(model["median_ns"] / median_ns - 1), abs(model["p99_ns"] / p99_ns - 1)


def _measure(program, log, measured_s):
    """Return the ratio of the two processes' CPU times, and what the observed one says at its end."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    # This variable keeps the program from making a summary as it ends.
    front = [sys.executable, "-m", "optap", "run", "--out", log, "--", "env", "OPTAP_RUN_PID=1"]
    with subprocess.Popen([*front, *program], **pipes) as ours, subprocess.Popen(program, **pipes) as peer:
        for process in ours, peer:
            _turn(process, 3)
            for thread in Path(f"/proc/{process.pid}/task").iterdir():
                os.sched_setaffinity(int(thread.name), [max(os.sched_getaffinity(0))])
        once_s = statistics.median(abs(_turn(peer, 0) - _turn(peer, 3)) / 3 for _ in range(5))
        calls = max(1, round(_TURN_S / max(once_s, 2e-5)))

        def cpu_s_after(turns):
            for _ in range(turns // 2):
                for process in ours, peer, peer, ours:
                    _turn(process, calls)
            time.sleep(_WRITER_S)
            return _turn(ours, 0), _turn(peer, 0)

        before, after = cpu_s_after(_WARMUP_TURNS), cpu_s_after(round(measured_s / 2 / _TURN_S))
        peer.communicate()
        return (after[0] - before[0]) / (after[1] - before[1]), map(float, ours.communicate()[0].split())


def _turn(process, calls):
    print(calls, file=process.stdin, flush=True)
    return float(process.stdout.readline())
