"""What `optap run` costs a FastAPI service under gunicorn, and a program that nobody asks about."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import sinks
from benchmarks.harness import RESNET, Result, seconds
from tests.service import serving

_RUN = [sys.executable, "-m", "optap", "run"]
_WARMUP_REQUESTS = 200
_BLOCK_REQUESTS = 20
_PROGRAM = f"""
import psutil
from ai_edge_litert.interpreter import Interpreter
model = Interpreter({str(RESNET)!r}, num_threads=1)
model.allocate_tensors()
model.invoke()
print(psutil.Process().memory_info().rss, flush=True)
"""


def run(serving_s=24.0, starts=9):
    # The servers inherit the one core. Otherwise which of them shares the client's would decide the ratio.
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(cores)])
    try:
        yield from _service(serving_s)
    finally:
        os.sched_setaffinity(0, cores)
    yield from _start_up(starts)


def _service(serving_s):
    """Both services are up throughout, and one client takes turns between them."""
    quiet = {"stderr": subprocess.DEVNULL}
    with tempfile.TemporaryDirectory() as log:
        with (
            serving([*_RUN, "--out", log, "--"], RESNET, **quiet) as (_, observed),
            serving([], RESNET, **quiet) as (_, plain),
        ):
            assert observed() == plain()
            latencies_s = {observed: [], plain: []}
            for request in latencies_s:
                seconds(request, _WARMUP_REQUESTS)
            end_s = time.monotonic() + serving_s
            while time.monotonic() < end_s:
                for request in observed, plain, plain, observed:
                    latencies_s[request] += [seconds(request) for _ in range(_BLOCK_REQUESTS)]
        names = sinks.read_requests(log)["name"].to_pylist()
    assert names == ["GET /"] * (1 + _WARMUP_REQUESTS + len(latencies_s[observed]))
    for percentile, bar in (50, 1.03), (99, 1.10):
        ours_s, peer_s = (float(np.percentile(each, percentile)) for each in latencies_s.values())
        note = f"peer {peer_s * 1e6:,.0f} µs; all {len(names):,} requests recorded"
        yield Result(f"ResNet-8 service under optap run --out, p{percentile}", ours_s / peer_s, bar, note)


def _start_up(starts):
    program = [sys.executable, "-c", _PROGRAM]
    pairs = [(_first_answer([*_RUN, "--", *program]), _first_answer(program)) for _ in range(starts + 1)][1:]
    for column, (case, bar) in enumerate([("start-up, seconds", 0.3), ("memory, MB", 30)]):
        added = statistics.median(ours[column] - peer[column] for ours, peer in pairs)
        without = statistics.median(peer[column] for _, peer in pairs)
        yield Result(f"an idle optap run adds to {case}", added, bar, f"{without:.2f} without")


def _first_answer(command):
    """Return the seconds until the program has run its model once, and its resident megabytes then."""
    start_s = time.perf_counter()
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE) as process:
        resident_bytes = int(process.stdout.readline())
        return time.perf_counter() - start_s, resident_bytes / 1e6
