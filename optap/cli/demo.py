"""`optap demo`: a slow program, the cause that optap finds, the cure, and the measured gain."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.console import Console

import sinks
from instrument import OptapError
from optap.cli.tables import say, say_wrapped, terminal
from sinks.analysis.wording import advice_lines, duration
from sinks.files import local_path

_PROGRAM = '''\
"""Turns photos into vectors. It knows nothing of optap, and keeps a stopwatch of its own."""
import sys
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

here = Path(__file__)
model = str(here.with_name("mobilenet.tflite"))
interpreter = Interpreter(model, num_threads=1{setting})
interpreter.allocate_tensors()
(source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()


def embed(photo):
    interpreter.set_tensor(source["index"], photo)
    interpreter.invoke()
    return interpreter.get_tensor(result["index"])


photos = np.random.default_rng(0).random((10, *source["shape"]), np.float32)
vectors, times_ns = [], []
for number in range(int(sys.argv[1]) if sys.argv[1:] else 200):
    began_ns = time.perf_counter_ns()
    vectors.append(embed(photos[number % len(photos)]))
    times_ns.append(time.perf_counter_ns() - began_ns)
np.savez(here.with_suffix(".npz"), vectors=vectors, times_ns=times_ns)
'''
_FAULT = ", experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES"
_TURNS, _REQUESTS_IN_A_TURN = 4, 40  # short turns, so that both programs meet the same load
_INDENT = "   "


def demo(
    out: Annotated[
        Path | None, typer.Option(help="A folder to keep the files in; by default a new one.")
    ] = None,
) -> None:
    """Find out why a small program is slow, make the change that optap advises, and measure the gain."""
    from runtime.sample.mobilenet import untrained_mobilenet

    folder = local_path(out) if out else Path(tempfile.mkdtemp(prefix="optap-demo-"))
    if folder.exists() and any(folder.iterdir()):
        raise sinks.OutputExistsError(f"{folder} is not empty; give a new folder")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "mobilenet.tflite").write_bytes(untrained_mobilenet())
    for name, setting in ("app.py", _FAULT), ("cured.py", ""):
        (folder / name).write_text(_PROGRAM.format(setting=setting), encoding="utf-8")
    console = terminal()

    say(console, "1. app.py serves a MobileNet on LiteRT, too slowly. optap observes it, unchanged.", "bold")
    summary = _observe(folder, "app.py", "log", console)
    types = tuple(summary.types["type"].to_pylist())
    for finding in [*summary.findings[:1], *(each for each in summary.findings if each.startswith(types))]:
        say_wrapped(console, finding, indent=_INDENT)
    console.print()
    say(console, "2. optap names the cause, from the log alone.", "bold")
    _print_own_advice(summary, console)
    console.print()
    say(console, "3. cured.py makes the change: it leaves out the resolver.", "bold")
    _print_own_advice(_observe(folder, "cured.py", "cured-log", console), console)
    console.print()
    say(console, "4. Both run in turns, without optap, and time themselves.", "bold")
    _print_gain(folder, console)

    console.print()
    say(console, f"The files are in {folder}. There, try:")
    sinks.export(folder / "log", folder / "trace.json")
    steps = {
        "optap summary log --slowest 3": "why the slowest requests were slow",
        "optap diff log cured-log": "which operators gained",
        "optap tune -- python cured.py": "try more changes, and measure them",
        "trace.json": "a timeline, for https://ui.perfetto.dev",
    }
    if find_spec("jinja2"):
        sinks.report(folder / "log", folder / "report.html")
        steps["report.html"] = "one page to send on"
    for step, purpose in steps.items():
        say(console, f"{_INDENT}{step:32}{purpose}")


def _observe(folder: Path, program: str, log: str, console: Console) -> sinks.Summary:
    options = "run", "--out", log, "--request", "__main__:embed", "--"
    say(console, f"{_INDENT}$ optap {' '.join(options)} python {program}")
    _run(folder, "-m", "optap", *options, sys.executable, program)
    return sinks.summarize(folder / log)


def _print_own_advice(summary: sinks.Summary, console: Console) -> None:
    """Print the advice on the program. That on a busy machine is true too, but no change here cures it."""
    rows = summary.advice.to_pylist()
    own = [row | {"file": row["file"] and Path(row["file"]).name} for row in rows if row["kind"] != "starved"]
    for lines in advice_lines(own):
        for line in lines:
            say_wrapped(console, line, indent=_INDENT)
    if not own:
        say(console, f"{_INDENT}optap has no advice for this program.")
    if len(own) < len(rows):
        say(
            console, f"{_INDENT}It also finds that this machine was busy, so all times are longer than usual."
        )


def _print_gain(folder: Path, console: Console) -> None:
    times_ns: dict[str, list[int]] = {"app": [], "cured": []}
    vectors = {}
    for name in [*times_ns] * _TURNS:
        _run(folder, f"{name}.py", str(_REQUESTS_IN_A_TURN))
        with np.load(folder / f"{name}.npz") as saved:
            times_ns[name] += saved["times_ns"].tolist()
            vectors[name] = saved["vectors"]
    before_ns, after_ns = (float(np.median(each)) for each in times_ns.values())
    difference = np.abs(vectors["cured"] - vectors["app"]).max() / np.abs(vectors["app"]).max()
    text = (
        f"A request took {duration(before_ns)} and now takes {duration(after_ns)}: "
        f"{before_ns / after_ns:.1f} times as fast."
    )
    say(console, _INDENT + text)
    say(console, f"{_INDENT}The answers differ by at most {difference:.0e} of their largest value.")


def _run(folder: Path, *arguments: str) -> None:
    """Run Python in the folder. Its output is shown only if it fails."""
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if result.returncode:
        last_words = " ".join(result.stderr.splitlines()[-1:])
        raise OptapError(f"the program in {folder} ended with status {result.returncode}: {last_words}")
