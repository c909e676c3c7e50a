"""A summary of ten million events, against duckdb on the same segments. Each runs in a process of its own."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import RESNET, Result, cifar_images, seconds, summarised
from instrument import TracingObserver
from runtime import Session
from sinks import ArrowSink

SEGMENT_RUNS = 13_200  # a quarter of a million events

TIMED = """
import re, sys, time, pyarrow.dataset, duckdb
import sinks.analysis.summary.tables
start = time.perf_counter()
{}
print(time.perf_counter() - start, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
OURS = TIMED.format("sinks.summarize(sys.argv[1])")
DUCKDB = TIMED.format("""
events = pyarrow.dataset.dataset(sys.argv[1] + "/events", format="arrow")
duckdb.sql('''
    select model, plan, event_type, metadata2, metadata1, phase, tag, backend,
           count(*), avg(duration_ns), quantile_cont(duration_ns, [0.5, 0.95, 0.99])
    from events where not cold and status = 0 group by all''').fetchall()
""")


def measure(code, log):
    elapsed_s, peak_kb = subprocess.check_output([sys.executable, "-c", code, log]).split()[-2:]
    return float(elapsed_s), int(peak_kb) / 1000


def run():
    """One segment is really recorded, and the logs are copies of it."""
    image = cifar_images()[0]
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small"), Path(folder, "large")
        with ArrowSink(small) as log, Session(RESNET) as session, session.attach(TracingObserver(log)):
            seconds(lambda: session.run(image), SEGMENT_RUNS)
        shutil.copytree(small, large)
        for path, segments in ((small, 4), (large, 40)):
            (segment,) = (path / "events").iterdir()
            for number in range(1, segments):
                shutil.copy(segment, segment.with_stem(f"copy-{number}"))
        rounds = [(measure(OURS, large), measure(DUCKDB, large), measure(OURS, small)) for _ in range(3)]
    yield summarised("summary of 10 million events / duckdb", [(a[0], b[0]) for a, b, _ in rounds], 2.0)
    yield Result("its peak memory, MB", max(a[1] for a, *_ in rounds), 500, f"duckdb {rounds[0][1][1]:.0f}")
    yield summarised("time, 10 million events / 1 million", [(a[0], c[0]) for a, _, c in rounds], 12)
    yield Result("memory, 10 million events / 1 million", max(a[1] / c[1] for a, _, c in rounds), 1.2)
