"""Analysis of large logs: ten million events against duckdb, and many small segments of many processes.

Each measurement runs in a process of its own.
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks._large_logs import Recording
from benchmarks.harness import Result, summarised

BATCH_ROWS = 8192  # as a busy sink writes them
SEGMENT_BATCHES = 31  # a quarter of a million events
PROCESSES, SEGMENTS_EACH = 500, 32
ROUNDS = 3

TIMED = """
import re, sys, time, pyarrow.dataset, duckdb
import sinks.analysis.summary.tables
start = time.perf_counter()
{}
print(time.perf_counter() - start, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
SUMMARY = TIMED.format("sinks.summarize(sys.argv[1])")
REPORT = TIMED.format("sinks.report(sys.argv[1], sys.argv[1] + '.html', overwrite=True)")
DUCKDB = TIMED.format("""
events = pyarrow.dataset.dataset(sys.argv[1] + "/events", format="arrow")
duckdb.sql('''
    select model, plan, event_type, metadata2, metadata1, phase, tag, backend,
           count(*), avg(duration_ns), approx_quantile(duration_ns, [0.5, 0.95, 0.99])
    from events where not cold and status = 0 group by all''').fetchall()
""")


def measure(code, log):
    elapsed_s, peak_kb = subprocess.check_output([sys.executable, "-c", code, log]).split()[-2:]
    return float(elapsed_s), int(peak_kb) / 1000


def run():
    with tempfile.TemporaryDirectory() as folder:
        recording = Recording(Path(folder, "recorded"))
        yield from many_events(recording, Path(folder, "small"), Path(folder, "large"))
        yield from many_segments(recording, Path(folder, "fleet"))


def many_events(recording, small, large):
    for log, processes in ((small, 2), (large, 20)):
        recording.write(log, processes, 2, SEGMENT_BATCHES, BATCH_ROWS // recording.run_rows)
    rounds = [
        (measure(SUMMARY, large), measure(DUCKDB, large), measure(SUMMARY, small)) for _ in range(ROUNDS)
    ]
    pairs = [(a[0], b[0]) for a, b, _ in rounds]
    yield summarised("summary of 10 million events / duckdb, both approximate", pairs, 1.6).toward(1.0)
    yield Result("its peak memory, MB", max(a[1] for a, *_ in rounds), 500, f"duckdb {rounds[0][1][1]:.0f}")
    yield summarised("time, 10 million events / 1 million", [(a[0], c[0]) for a, _, c in rounds], 12)
    yield Result("memory, 10 million events / 1 million", max(a[1] / c[1] for a, _, c in rounds), 1.2)


def many_segments(recording, log):
    """Lightly sampled processes, whose segments are sealed by age with only a few runs in each."""
    recording.write(log, PROCESSES, SEGMENTS_EACH, batches=2, batch_runs=2)
    for name, code in (("summary", SUMMARY), ("report", REPORT)):
        times_s, peaks_mb = zip(*(measure(code, log) for _ in range(ROUNDS)), strict=True)
        case = f"{name} of {PROCESSES * SEGMENTS_EACH:,} small segments from {PROCESSES} processes, s"
        yield Result(case, statistics.median(times_s), 10, f"peak {max(peaks_mb):.0f} MB")
