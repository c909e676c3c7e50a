"""Interleaved timing, and the models and peers that the benchmarks share."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

_ROOT = Path(__file__).resolve().parents[1]
_BLOCK_S = 0.01

CORPUS = Path(os.environ.get("BENCHMARK_CORPUS", _ROOT.parent / "shared" / "corpus"))
RESNET = CORPUS / "models" / "resnet8_float.tflite"


@dataclass(frozen=True)
class Result:
    case: str
    ratio: float
    bar: float | None = None
    note: str = ""
    goal: float | None = None
    is_floor: bool = False
    """Whether the bar and the goal are the least that the ratio should be, and not the most."""

    def meets(self, limit: float) -> bool:
        return self.ratio >= limit if self.is_floor else self.ratio <= limit

    def toward(self, goal: float) -> "Result":
        return replace(self, goal=goal)


def seconds(function: Callable[[], object], times: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(times):
        function()
    return time.perf_counter() - start


def repeated(function: Callable[[], object], times: int) -> Callable[[], float]:
    return lambda: seconds(function, times) / times


def compare(case: str, ours: Callable[[], float], peer: Callable[[], float], bar=None, rounds=41) -> Result:
    """The median, over rounds, of our measurement divided by the peer's taken right beside it.

    Which goes first alternates, and an uncounted round warms both.
    """
    pairs = []
    for round in range(rounds + 1):
        if round % 2:
            pairs.append((ours(), peer()))
        else:
            pairs.append((peer(), ours())[::-1])
    return summarised(case, pairs[1:], bar)


def summarised(case: str, pairs: list[tuple[float, float]], bar=None) -> Result:
    low, ratio, high = statistics.quantiles(
        [mine / theirs for mine, theirs in pairs], n=4, method="inclusive"
    )
    peer_us = statistics.median(theirs for _, theirs in pairs) * 1e6
    return Result(case, ratio, bar, f"quartiles {low:.2f}-{high:.2f}; peer {peer_us:,.1f} µs")


def compare_observed(case, observing, request, peer, bar, goal=None, *, round_s=1.0, runs=None, rounds=5):
    """Two results: the wall time that our caller sees, and the whole process's CPU time, over the peer's.

    `observing(folder)` is a context manager that yields its sink. A round lasts about `round_s`, or `runs`
    requests. It takes turns with the peer every 10 ms, and which of the two goes first alternates.
    """
    once_s = min(seconds(peer) for _ in range(5))
    block = max(1, round(_BLOCK_S / once_s))
    turns = max(2, runs // block if runs else round(round_s / 2 / (block * once_s)))
    measured = [_observed_round(observing, request, peer, block, turns) for _ in range(rounds)]
    for clock, pairs in zip(("wall", "CPU"), zip(*measured, strict=True), strict=True):
        yield replace(summarised(f"{case}, {clock}", pairs, bar), goal=goal)


def _observed_round(observing, request, peer, block, turns):
    wall_s = peer_wall_s = peer_cpu_s = 0.0
    with tempfile.TemporaryDirectory() as folder, observing(folder) as sink:
        seconds(request, 3)  # the first runs open the files and map the kernels
        sink.flush()
        start_cpu_s = time.process_time()
        for turn in range(2 * turns):
            if turn % 4 in (0, 3):
                wall_s += seconds(request, block)
                continue
            process_s, thread_s = time.process_time(), time.thread_time()
            took_s = seconds(peer, block)
            process_s, thread_s = time.process_time() - process_s, time.thread_time() - thread_s
            # Where the peer waited while our writer thread was at work, the wait is ours.
            waited_s = max(0.0, min(took_s - thread_s, process_s - thread_s))
            wall_s += waited_s
            peer_wall_s += took_s - waited_s
            peer_cpu_s += thread_s
        sink.flush()
        cpu_s = time.process_time() - start_cpu_s - peer_cpu_s
        assert sink.statistics().written and not sink.statistics().dropped
    runs = block * turns
    return (wall_s / runs, peer_wall_s / runs), (cpu_s / runs, peer_cpu_s / runs)


def bare_litert(path: Path, *inputs: np.ndarray) -> Callable[[], object]:
    """One request on a stock Interpreter: set, invoke, get."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=path.read_bytes(), num_threads=1)
    feeds = [(detail["index"], x) for detail, x in zip(interpreter.get_input_details(), inputs, strict=True)]
    for index, x in feeds:
        interpreter.resize_tensor_input(index, x.shape)
    interpreter.allocate_tensors()
    results = [detail["index"] for detail in interpreter.get_output_details()]

    def request():
        for index, x in feeds:
            interpreter.set_tensor(index, x)
        interpreter.invoke()
        for index in results:
            interpreter.get_tensor(index)

    return request


def added_megabytes(setup: str, step: str) -> float:
    """The resident memory that `step` adds to a new process which has run `setup`."""
    resident = "gc.collect(); print(psutil.Process().memory_info().rss)"
    script = "\n".join(["import gc, psutil", setup, resident, step, resident])
    output = subprocess.run([sys.executable, "-c", script], cwd=_ROOT, check=True, capture_output=True).stdout
    before, after = map(int, output.split())
    return (after - before) / 1e6


def cifar_images(name: str = "cifar10_test") -> np.ndarray:
    return np.load(CORPUS / "data" / f"{name}.npz")["x"][:, None].astype(np.float32)
