"""`optap demo`: the whole story, on the embedded model."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import sinks
from instrument import Every, Runs, TracingObserver
from runtime import Session, sample
from runtime.cli.tables import print_summary, terminal
from sinks.errors import OutputExistsError

_PASSES = 12


def demo(
    out: Annotated[
        Path | None, typer.Option(help="A folder to keep the files in; by default a new one.")
    ] = None,
) -> None:
    """Serve a small digit classifier, tap it, and read what was seen."""
    folder = out or Path(tempfile.mkdtemp(prefix="optap-demo-"))
    if folder.exists() and any(folder.iterdir()):
        raise OutputExistsError(f"{folder} is not empty; give a new folder")
    console = terminal()
    images, labels = sample.digits()
    console.print("Serving a digit classifier, and tracing 4 runs in every 100 until there are 160.")
    with sinks.ArrowSink(folder / "log") as log, Session(sample.MODEL) as session:
        tap = session.attach(TracingObserver(log), sample=Every(100, burst=4), until=Runs(160))
        for _ in range(_PASSES):
            answers = [session.run(image[None])[0].argmax() for image in images]
    console.print(
        f"Served {_PASSES * len(images):,} requests, {np.mean(labels == answers):.1%} of them right."
        f" The tracer left after {tap.runs} runs.\n"
    )
    print_summary(sinks.summarize(folder / "log"), console)
    sinks.export(folder / "log", folder / "trace.json")
    console.print(f"\nThe log is in {folder / 'log'}", soft_wrap=True)
    console.print(f"Open {folder / 'trace.json'} at https://ui.perfetto.dev", soft_wrap=True)
