"""`optap demo`: the whole story, on the embedded model."""

from __future__ import annotations

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.console import Console

import sinks
from instrument import Every, OptapError, Runs, TracingObserver
from optap.cli.summary_tables import print_summary
from optap.cli.tables import say, terminal
from runtime import Config, Session, sample
from runtime.quantization import State, quantize_on_device
from sinks.files import local_path

_PASSES = 12
_PLAIN_PROGRAM = """\
import numpy as np
from ai_edge_litert.interpreter import Interpreter

interpreter = Interpreter({model!r})
interpreter.allocate_tensors()
(image,), (scores,) = interpreter.get_input_details(), interpreter.get_output_details()
digits = np.load({data!r})
right = 0
for pixels, label in zip(digits["held_out_images"], digits["held_out_labels"]):
    interpreter.set_tensor(image["index"], pixels[None, ..., None].astype(np.float32) / 16)
    interpreter.invoke()
    right += interpreter.get_tensor(scores["index"]).argmax() == label
print("app.py read", right, "of", len(digits["held_out_labels"]), "digits right.")
"""


def demo(
    out: Annotated[
        Path | None, typer.Option(help="A folder to keep the files in; by default a new one.")
    ] = None,
) -> None:
    """Serve a small digit classifier, tap it, read what was seen, move it to int8, and show `optap run`."""
    folder = local_path(out) if out else Path(tempfile.mkdtemp(prefix="optap-demo-"))
    if folder.exists() and any(folder.iterdir()):
        raise sinks.OutputExistsError(f"{folder} is not empty; give a new folder")
    console = terminal()
    images, labels = sample.digits()
    console.print("Serving a digit classifier, and tracing one run in every 25 until there are 160.")
    with sinks.ArrowSink(folder / "log") as log, Session(sample.MODEL) as session:
        tap = session.attach(TracingObserver(log), sample=Every(25), until=Runs(160))
        for _ in range(_PASSES):
            answers = [session.run(image[None])[0].argmax() for image in images]
    console.print(
        f"Served {_PASSES * len(images):,} requests, {np.mean(labels == answers):.1%} of them right."
        f" The tracer left after {tap.runs} runs.\n"
    )
    print_summary(sinks.summarize(folder / "log"), console)
    sinks.export(folder / "log", folder / "trace.json")
    _quantize_while_serving(folder, console)
    _observe_unchanged_program(folder, console)
    console.print(f"\nThe log is in {folder / 'log'}", soft_wrap=True)
    console.print(f"Open {folder / 'trace.json'} at https://ui.perfetto.dev", soft_wrap=True)


def _observe_unchanged_program(folder: Path, console: Console) -> None:
    program, data = folder / "app.py", sample.MODEL.with_suffix(".npz")
    program.write_text(_PLAIN_PROGRAM.format(model=str(sample.MODEL), data=str(data)), encoding="utf-8")
    arguments = ["run", "--out", str(folder / "app-log"), "--every", "5", "--", sys.executable, str(program)]
    console.print()
    say(console, "A program needs no change to be observed. app.py uses LiteRT alone:")
    say(console, f"$ optap {shlex.join(arguments)}", "bold")
    result = subprocess.run(
        [sys.executable, "-m", "optap", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    for line in result.stdout.decode(errors="replace").splitlines():
        if not line.startswith("INFO: "):  # LiteRT announces its delegate
            say(console, line)
    if result.returncode:
        raise OptapError(f"{program} ended with status {result.returncode}; its output is above")


def _quantize_while_serving(folder: Path, console: Console) -> None:
    images, _ = sample.digits()
    console.print()
    with Session(sample.MODEL, Config(workspace=folder)) as session:
        try:
            job = quantize_on_device(session, sample=Every(2))
        except ImportError as error:  # the quantizer is an optional package
            say(console, f"A session can also move itself to int8, but {error}")
            return
        say(console, "Serving again, while the session samples its traffic and moves itself to int8.")
        requests = 0
        while not job.wait(0 if job.state is State.SAMPLING else 0.01):
            session.run(images[requests % len(images)][None])
            requests += 1
    if job.report is None:
        say(console, f"Float kept serving: {job.error}")
        return
    outcome = "Swapped in" if job.state is State.SWAPPED else "Did not swap in"
    say(
        console,
        f"{outcome} the int8 model after {requests:,} requests: {job.report.same_answers:.1%} same answers on"
        f" {job.report.samples} kept inputs, {job.report.float_size_bytes:,} bytes down to"
        f" {job.report.quantized_size_bytes:,}.",
    )
