"""Interleaved timing, and the models and peers that the benchmarks share."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

CORPUS = Path(os.environ.get("BENCHMARK_CORPUS", Path(__file__).resolve().parents[2] / "shared" / "corpus"))
RESNET = CORPUS / "models" / "resnet8_float.tflite"


@dataclass(frozen=True)
class Result:
    case: str
    ratio: float
    bar: float | None = None
    note: str = ""
    goal: float | None = None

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
    low, ratio, high = statistics.quantiles([mine / theirs for mine, theirs in pairs], n=4)
    peer_us = statistics.median(theirs for _, theirs in pairs) * 1e6
    return Result(case, ratio, bar, f"quartiles {low:.2f}-{high:.2f}; peer {peer_us:,.1f} µs")


def compare_in_blocks(case, observing, request, peer, bar, *, runs, block, rounds) -> Result:
    """Our total time inside `observing(folder)`, opening and closing too, with the peer's runs in between.

    `observing` is a context manager that yields a check, which is called once the clock has stopped.
    """

    def measure():
        with tempfile.TemporaryDirectory() as folder:
            start, theirs = time.perf_counter(), 0
            with observing(folder) as check:
                for _ in range(runs // block):
                    seconds(request, block)
                    theirs += seconds(peer, block)
            ours = time.perf_counter() - start - theirs
        assert check()
        return ours / runs, theirs / runs

    return summarised(case, [measure() for _ in range(rounds + 1)][1:], bar)


def bare_litert(path: Path, x: np.ndarray) -> Callable[[], object]:
    """One request on a stock Interpreter: set, invoke, get."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=path.read_bytes(), num_threads=1)
    interpreter.allocate_tensors()
    source, result = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]

    def request():
        interpreter.set_tensor(source, x)
        interpreter.invoke()
        return interpreter.get_tensor(result)

    return request


def cifar_images(name: str = "cifar10_test") -> np.ndarray:
    return np.load(CORPUS / "data" / f"{name}.npz")["x"][:, None].astype(np.float32)
