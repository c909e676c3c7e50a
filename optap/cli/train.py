"""`optap train`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import typer

from optap.cli.models import open_session
from optap.cli.options import ClassesOption, ForceOption, OutFileOption, with_input_options
from optap.cli.tables import progress_bar, say, terminal
from runtime import Config, InputError, Session
from runtime.inputs import InputFiles, read_batch, read_targets
from sinks.files import refuse_existing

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
            help="Samples to report loss and accuracy on after each epoch: a file or folder like --inputs,"
            " or a share of --inputs to hold out, such as 0.1.",
        ),
    ] = None,
    validation_targets: Annotated[
        Path | None, typer.Option(help="Their targets, unless --validation holds those too.")
    ] = None,
    float16: Annotated[
        bool, typer.Option("--float16", help="Keep a float16 model's size, by rounding the trained weights.")
    ] = False,
) -> None:
    """Fine-tune a float model, and write it as a .tflite file."""
    from runtime.training import Trainer

    refuse_existing(out, force)
    console = terminal()
    with open_session(model, Config.from_env()) as session:
        trainer = Trainer(session, loss=loss, optimizer=optimizer, rate=rate, last=last)
        data, held_out = _split(
            session, replace(inputs, classes=classes), targets, validation, validation_targets
        )
        for number in range(1, epochs + 1):
            with progress_bar(f"Epoch {number} of {epochs}", len(data[0][0])) as show:
                (epoch,) = trainer.fit(
                    *data, batch=batch, validation=held_out, progress=lambda steps: show(advance=steps)
                )
            if number == 1 and loss is None:
                say(
                    console, f"The loss is {' and '.join(dict.fromkeys(trainer.losses))}, to suit the targets"
                )
            say(console, _describe(epoch))
        trainer.export(out, overwrite=force, float16=float16)
    say(console, f"Wrote {out}")


def _read(session: Session, inputs: InputFiles, targets: Path | None) -> Data:
    if targets is None and Path(inputs).suffix.lower() == ".npy":
        raise InputError(f"{inputs} holds only inputs; give their targets with --targets")
    ys = read_targets(targets or inputs, session.outputs, inputs, session.inputs)
    xs = read_batch(inputs, session.inputs)
    count = len(xs[0])
    for path, arrays in ((inputs, xs), (targets or inputs, ys)):
        if other_counts := {len(array) for array in arrays} - {count}:
            raise InputError(f"{inputs} has {count:,} samples, but {path} has {min(other_counts):,}")
    return xs, ys


def _split(
    session: Session, inputs: InputFiles, labels: Path | None, validation: str | None, targets: Path | None
) -> tuple[Data, Data | None]:
    """Return the samples to train on, and those to validate on."""
    data = _read(session, inputs, labels)
    share = None if validation is None or Path(validation).exists() else _as_number(validation)
    if validation is not None and share is None:
        path = Path(validation)
        if targets is None and path.suffix.lower() == ".npy":
            raise InputError(f"{path} holds only inputs; give their targets with --validation-targets")
        return data, _read(session, replace(inputs, path=path), targets)
    if targets is not None:
        raise InputError("--validation-targets needs --validation with the path of their inputs")
    if share is None:
        return data, None
    count = len(data[0][0])
    if not (0 < share < 1 and 0 < round(share * count) < count):
        raise InputError(
            f"--validation {validation} does not split {count:,} samples; give a share such as 0.1"
        )
    held, kept = np.split(np.random.default_rng(0).permutation(count), [round(share * count)])
    return _rows(data, kept), _rows(data, held)


def _as_number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _rows(data: Data, rows: Any) -> Data:
    return [x[rows] for x in data[0]], [y[rows] for y in data[1]]


def _describe(epoch: Epoch) -> str:
    line = f"Epoch {epoch.number}: loss {epoch.loss:.4g}"
    if epoch.validation:
        line += f", validation loss {epoch.validation.loss:.4g}"
        if epoch.validation.accuracy is not None:
            line += f", validation accuracy {epoch.validation.accuracy:.1%}"
    return line
