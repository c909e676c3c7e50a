"""The arguments and options that several commands take."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from instrument import UsageError
from runtime.inputs import InputFiles

ModelArgument = Annotated[
    Path, typer.Argument(help="A .tflite, .circle, .onnx or .ort file, or an nnpackage.", show_default=False)
]
ClassesOption = Annotated[
    Path | None, typer.Option(help="The model's classes, one on each line, for labels that are names.")
]
SignatureOption = Annotated[str | None, typer.Option(help="Which of the model's signatures to run.")]
LogsArgument = Annotated[list[str], typer.Argument(help="Log folders or URIs.", show_default=False)]
OutFileOption = Annotated[Path, typer.Option(help="The file to write.", show_default=False)]
ForceOption = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]
AppendOption = Annotated[
    bool, typer.Option("--append", help="Add to what --out holds, which is otherwise set aside.")
]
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

    They take the place of the command's parameter `name`, which gets what `build` returns. An option of
    that same name is required if the command's parameter is.
    """

    def decorate(command: Command) -> Command:
        own = inspect.signature(command, eval_str=True).parameters
        group = dict(inspect.signature(build, eval_str=True).parameters)
        if name in group and own[name].default is inspect.Parameter.empty:
            group[name] = group[name].replace(default=...)  # typer's mark of what is required

        @functools.wraps(command)
        def with_group(**options: Any) -> None:
            options[name] = build(**{key: options.pop(key) for key in group})
            command(**options)

        offered: list[inspect.Parameter] = []
        for key, parameter in own.items():
            offered += group.values() if key == name else [parameter]
        vars(with_group)["__signature__"] = inspect.Signature(
            [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in offered]
        )
        with_group.__annotations__ = {parameter.name: parameter.annotation for parameter in offered}
        return with_group

    return decorate


def _input_files(
    inputs: Annotated[
        Path | None,
        typer.Option(help="Photos, WAV or FLAC files, or .npy or .npz arrays: one file, or a folder."),
    ] = None,
    pixels: Annotated[
        str | None,
        typer.Option(
            metavar="0..255|0..1|-1..1|imagenet",
            help="What the model takes for a pixel, unless its metadata says.",
        ),
    ] = None,
    sample_rate: Annotated[
        int | None, typer.Option(metavar="HZ", help="The model's rate, to which sounds are resampled.")
    ] = None,
) -> InputFiles | None:
    if inputs is None and (pixels or sample_rate):
        raise UsageError("--pixels and --sample-rate say how files are read; give those with --inputs")
    return None if inputs is None else InputFiles(inputs, pixels, sample_rate)


with_input_options = option_group("inputs", _input_files)
