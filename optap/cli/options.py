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
    Path, typer.Argument(help="A .tflite, .circle, .onnx or .ort file, or an nnpackage.", show_default=False)
]
InputsOption = Annotated[
    Path | None, typer.Option(help="A .npy, an .npz or a folder of them, with samples along the first axis.")
]
SignatureOption = Annotated[str | None, typer.Option(help="Which of the model's signatures to run.")]
LogsArgument = Annotated[list[str], typer.Argument(help="Log folders or URIs.", show_default=False)]
OutFileOption = Annotated[Path, typer.Option(help="The file to write.", show_default=False)]
ForceOption = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
ThreadsOption = Annotated[
    str | None,
    typer.Option(metavar="N|auto", help="How many threads the engine may use; auto leaves that to it."),
]


def _repeated(flag: str, metavar: str, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, rich_help_panel="Engine (each may be repeated)")


ProviderOption = Annotated[
    list[str] | None, _repeated("--provider", "NAME[:KEY=VALUE,...]", "An onnxruntime execution provider.")
]
OnnxOption = Annotated[
    list[str] | None,
    _repeated("--onnx-option", "KEY=VALUE", "An onnxruntime session option or config entry."),
]
CustomOpsOption = Annotated[
    list[str] | None, _repeated("--custom-ops", "LIBRARY", "A library of custom operators for onnxruntime.")
]
DelegateOption = Annotated[
    list[str] | None, _repeated("--delegate", "LIBRARY[:KEY=VALUE,...]", "A LiteRT delegate.")
]

ShapeOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=1,128",
        help="The shape of a random input; repeat it for several. A lone input needs no NAME=.",
    ),
]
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


def config_for(
    threads: int | str | None,
    timing: str | None = None,
    *,
    providers: list[str] | None = None,
    onnx_options: list[str] | None = None,
    custom_ops: list[str] | None = None,
    delegates: list[str] | None = None,
) -> Config:
    """Make the settings from the command's options and, beneath them, the OPTAP_ variables."""
    given: dict[str, Any] = {
        "threads": threads,
        "timing": timing,
        "providers": providers or None,
        "onnx_options": ";".join(onnx_options or ()) or None,
        "custom_op_libraries": custom_ops or None,
        "delegates": delegates or None,
    }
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
