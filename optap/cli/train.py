"""`optap train`."""

from __future__ import annotations

import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from optap.cli.models import open_session
from optap.cli.options import ClassesOption, ForceOption, OutFileOption, with_input_options
from optap.cli.tables import progress_bar, progress_steps, say, terminal
from runtime import Config, InferenceError, InputError, Session
from runtime.inputs import InputFiles, read_batch, read_targets

if TYPE_CHECKING:
    from runtime.training import Epoch

Data = tuple[list[Any], list[Any]]
"""An array for each of the model's inputs, and one for each output."""


@with_input_options
def train(
    model: Annotated[
        Path,
        typer.Argument(help="A float .tflite or .circle file, or an nnpackage of one.", show_default=False),
    ],
    inputs: InputFiles,
    out: OutFileOption,
    targets: Annotated[
        Path | None,
        typer.Option(
            "--targets",
            "--labels",
            help="Outputs (.npy, .npz) or labels (also text, CSV). By default, the inputs' sub-folders.",
        ),
    ] = None,
    classes: ClassesOption = None,
    loss: Annotated[
        str | None,
        typer.Option(help="mse or cross-entropy. By default, the latter for class numbers."),
    ] = None,
    optimizer: Annotated[str, typer.Option(help="sgd or adam")] = "sgd",
    rate: float = 0.001,
    epochs: Annotated[int, typer.Option(min=1)] = 1,
    batch: Annotated[int, typer.Option(min=1)] = 32,
    last: Annotated[
        int | None, typer.Option(min=0, help="Train only this many operators at the end.")
    ] = None,
    force: ForceOption = False,
    validation: Annotated[
        str | None,
        typer.Option(
            metavar="PATH|SHARE",
            help="Samples to judge the training on: a file or folder like --inputs,"
            " or a share of --inputs to hold out. By default, about 0.1.",
        ),
    ] = None,
    validation_targets: Annotated[
        Path | None, typer.Option(help="Their targets, unless --validation holds those too.")
    ] = None,
    float16: Annotated[
        bool, typer.Option("--float16", help="Keep a float16 model's size, by rounding the trained weights.")
    ] = False,
) -> None:
    """Fine-tune a float model, and write it as a .tflite file. Exits with 1 if it became worse."""
    from runtime.training import Trainer

    Trainer.check_out(out, overwrite=force)
    console = terminal()
    with open_session(model, Config.from_env()) as session:
        trainer = Trainer(session, loss=loss, optimizer=optimizer, rate=rate, last=last)
        inputs = replace(inputs, classes=classes)
        data = _read(session, inputs, targets, "--targets")
        held_out = _held_out(session, inputs, validation, validation_targets)
        warnings.filterwarnings("ignore", "training made the model worse")  # only the end counts
        for number in range(1, epochs + 1):
            with progress_bar(f"Epoch {number} of {epochs}", len(data[0][0])) as show:
                try:
                    (epoch,) = trainer.fit(
                        *data, batch=batch, validation=held_out, progress=lambda steps: show(advance=steps)
                    )
                except InferenceError:
                    if trainer.steps:  # it was sound at first, so the training has ruined it
                        trainer.refuse_if_worse(out, float16=float16)
                    raise
            if number == 1:
                if loss is None:
                    losses = " and ".join(dict.fromkeys(trainer.losses))
                    say(console, f"The loss is {losses}, to suit the targets")
                which = "held-out" if epoch.validation else "training"
                say(console, f"At the start, on the {which} samples: {trainer.start}")
            say(console, _describe(epoch))
        trainer.export(out, overwrite=force, float16=float16)
    say(console, f"Wrote {out}")


def _read(session: Session, inputs: InputFiles, targets: Path | None, option: str) -> Data:
    if targets is None and Path(inputs).suffix.lower() == ".npy":
        raise InputError(f"{inputs} holds only inputs; give their targets with {option}")
    ys = read_targets(targets or inputs, session.outputs, inputs, session.inputs)
    with progress_steps() as show:
        xs = read_batch(inputs, session.inputs, show)
    count = len(xs[0])
    for path, arrays in ((inputs, xs), (targets or inputs, ys)):
        if other_counts := {len(array) for array in arrays} - {count}:
            raise InputError(f"{inputs} has {count:,} samples, but {path} has {min(other_counts):,}")
    return xs, ys


def _held_out(
    session: Session, inputs: InputFiles, validation: str | None, targets: Path | None
) -> Data | float | None:
    """Return the samples to validate on, or the share of the training samples to hold out."""
    try:
        share = None if validation is None or Path(validation).exists() else float(validation)
    except ValueError:
        share = None
    if validation is not None and share is None:
        return _read(session, replace(inputs, path=Path(validation)), targets, "--validation-targets")
    if targets is not None:
        raise InputError("--validation-targets needs --validation with the path of their inputs")
    return share


def _describe(epoch: Epoch) -> str:
    line = f"Epoch {epoch.number}: loss {epoch.loss:.4g}"
    if epoch.validation:
        line += f", validation loss {epoch.validation.loss:.4g}"
        if epoch.validation.accuracy is not None:
            line += f", validation accuracy {epoch.validation.accuracy:.1%}"
    return line
