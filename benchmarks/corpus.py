"""The cost and the truth of tracing, over every .tflite model in the corpus that takes more than 200 µs."""

import statistics
import tempfile

from benchmarks.harness import CORPUS, Result, seconds
from benchmarks.tracing import traced, with_peer
from instrument import Every, OptapError, TracingObserver
from sinks import ArrowSink, summarize

MIN_RUN_S = 200e-6
SUM_S = 1.5


def operators_over_run(session, request, once_s):
    """The operators' times added up, over the time of the unobserved runs in between."""
    with tempfile.TemporaryDirectory() as folder:
        with ArrowSink(folder) as log, session.attach(TracingObserver(log), sample=Every(2)):
            seconds(request, max(40, int(SUM_S / once_s)))
        summary = summarize(folder)
    (section,) = summary.sections.to_pylist()
    total_ns = sum(row["median_ns"] * row["count"] for row in summary.operators.to_pylist())
    return total_ns / section["count"] / section["unobserved_median_ns"]


def run():
    walls, cpus, sums = [], [], {}
    for path in sorted((CORPUS / "models").glob("*.tflite")):
        try:
            session, request, bare = with_peer(path)
        except (OptapError, RuntimeError) as error:
            print(f"  {path.stem} is left out: {str(error).splitlines()[0]}")
            continue
        if (once_s := min(seconds(bare) for _ in range(9))) > MIN_RUN_S:
            wall, cpu = traced(path.stem, session, request, bare, None, rounds=3)
            sums[path.stem] = operators_over_run(session, request, once_s)
            walls.append(wall.ratio)
            cpus.append(cpu.ratio)
            note = f"CPU {cpu.ratio:.2f}; operators' sum {sums[path.stem]:.2f}; {wall.note}"
            yield Result(wall.case, wall.ratio, note=note)
    for clock, ratios in (("wall", walls), ("CPU", cpus)):
        mean = statistics.geometric_mean(ratios)
        yield Result(f"every run traced, geometric mean of {len(ratios)}, {clock}", mean, 1.10, goal=1.03)
    low, high = min(sums, key=sums.get), max(sums, key=sums.get)
    yield Result("operators' sum / an unobserved run, lowest", sums[low], 0.85, low, 0.95, is_floor=True)
    yield Result("operators' sum / an unobserved run, highest", sums[high], 1.08, high, 1.02)
