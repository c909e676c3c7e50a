"""The arguments and options that several commands take."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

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
ShapeOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=1,128",
        help="The shape of a random input; repeat it for several. A lone input needs no NAME=.",
    ),
]

PidArgument = Annotated[
    int, typer.Argument(help="A process that `optap ps` lists, or its server's master.", show_default=False)
]
ModelOption = Annotated[str | None, typer.Option(help="Observe only the model with this name or hash.")]
EveryOption = Annotated[int | None, typer.Option(min=1, help="Observe one call in this many in detail.")]
BudgetOption = Annotated[
    float | None, typer.Option(help="Observe as many calls in detail as add this share to the serving time.")
]

Command = Callable[..., None]


def option_group(name: str, build: Callable[..., object]) -> Callable[[Command], Command]:
    """Make a decorator that offers the parameters of `build` as options of a command.

    They take the place of the command's keyword-only parameter `name`, which gets what `build` returns.
    """

    def decorate(command: Command) -> Command:
        own = inspect.signature(command, eval_str=True).parameters
        group = inspect.signature(build, eval_str=True).parameters

        @functools.wraps(command)
        def with_group(**options: Any) -> None:
            options[name] = build(**{key: options.pop(key) for key in group})
            command(**options)

        offered = [*(parameter for parameter in own.values() if parameter.name != name), *group.values()]
        vars(with_group)["__signature__"] = inspect.Signature(offered)
        return with_group

    return decorate
