"""Whether advice names the fault of a slow program first, goes when that is cured, and spares healthy ones.

Each program runs untouched under `optap run` at its defaults. It needs an idle machine, and five minutes.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import _programs
from benchmarks.harness import CORPUS, Result
from sinks import summarize

HEALTHY_RUNS = 20


def advised(program, *arguments):
    """Return the kinds of advice in order, and the mean seconds of a request by the program's own clock."""
    # With -P, since transformers would take benchmarks/kernels.py for the package of that name.
    command = [sys.executable, "-P", _programs.__file__, CORPUS, program.__name__, *arguments]
    with tempfile.TemporaryDirectory() as folder:
        optap = [sys.executable, "-m", "optap", "run", "--out", Path(folder, "log"), "--"]
        output = subprocess.run([*optap, *command], check=True, capture_output=True).stdout
        return summarize(Path(folder, "log")).advice["kind"].to_pylist(), float(output.split()[0])


def run(slow=_programs.SLOW, healthy_runs=HEALTHY_RUNS):
    right = kept = 0
    for program, kind in slow.items():
        (kinds, slow_s), (left, cured_s) = advised(program), advised(program, "--cured")
        right, kept = right + (kinds[:1] == [kind]), kept + (kind in left)
        note = f"advice: {', '.join(kinds) or 'none'}; when cured: {', '.join(left) or 'none'}"
        yield Result(f"{program.__name__} ({kind}), time over that when cured", slow_s / cured_s, note=note)
    yield Result(f"right advice first, of {len(slow)} slow programs", right, len(slow), is_floor=True)
    yield Result("that advice after the cure", kept, 0)
    programs = [_programs.HEALTHY[number % len(_programs.HEALTHY)] for number in range(healthy_runs)]
    wrong = [f"{program.__name__}: {kinds}" for program in programs if (kinds := advised(program)[0])]
    yield Result(f"advice in {healthy_runs} runs of five healthy programs", len(wrong), 0, "; ".join(wrong))
