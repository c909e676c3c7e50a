"""What the commands that run a model have in common."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

import optap
from runtime import Config

ModelArgument = Annotated[
    Path, typer.Argument(help="A .tflite, .circle or .onnx file, or an nnpackage.", show_default=False)
]
InputsOption = Annotated[
    Path | None, typer.Option(help="A .npy, an .npz or a folder of them, with samples along the first axis.")
]
SignatureOption = Annotated[str | None, typer.Option(help="Which of the model's signatures to run.")]
LogsArgument = Annotated[list[str], typer.Argument(help="Log folders or URIs.", show_default=False)]
OutFileOption = Annotated[Path, typer.Option(help="The file to write.", show_default=False)]
ForceOption = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
ThreadsOption = Annotated[int | None, typer.Option(min=1, help="How many threads the engine may use.")]


TimingOption = Annotated[
    str | None,
    typer.Option(help="auto uses the serving engine's own clock; stepwise runs each operator alone."),
]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"optap {optap.__version__}")
        raise typer.Exit


def common_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """The options that come before a command's name."""


def config_for(threads: int | None, timing: str | None = None) -> Config:
    """Make the settings from the command's options and, beneath them, the OPTAP_ variables."""
    given: dict[str, Any] = {"threads": threads, "timing": timing}
    return Config.from_env(**{name: value for name, value in given.items() if value is not None})


@contextmanager
def progress_bar(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar. It is drawn only then, so no thread disturbs a measurement."""
    console = Console(stderr=True)
    with Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task(label, total=total)
        yield lambda steps: progress.update(task, advance=steps, refresh=True)
