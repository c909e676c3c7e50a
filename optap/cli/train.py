"""`optap train`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from optap.cli.opening import open_session
from optap.cli.options import ForceOption, OutFileOption, config_for, progress_bar
from optap.cli.tables import say, terminal
from runtime import InferenceError, InputError
from runtime.inputs import read_batch, read_targets
from sinks.files import refuse_existing


def train(
    model: Annotated[
        Path,
        typer.Argument(help="A float .tflite or .circle file, or an nnpackage of one.", show_default=False),
    ],
    inputs: Annotated[Path, typer.Option(help="A .npy, an .npz or a folder of them.", show_default=False)],
    targets: Annotated[Path, typer.Option(help="The same, of outputs or class numbers.", show_default=False)],
    out: OutFileOption,
    loss: Annotated[str, typer.Option(help="mse or cross-entropy")] = "mse",
    optimizer: Annotated[str, typer.Option(help="sgd or adam")] = "sgd",
    rate: float = 0.001,
    epochs: Annotated[int, typer.Option(min=1)] = 1,
    batch: Annotated[int, typer.Option(min=1)] = 32,
    last: Annotated[
        int | None, typer.Option(min=0, help="Train only this many operators at the end.")
    ] = None,
    force: ForceOption = False,
) -> None:
    """Fine-tune a float model, and write it as a .tflite file."""
    from runtime.training import Trainer

    refuse_existing(out, force)
    console, generator = terminal(), np.random.default_rng(0)
    with open_session(model, config_for(None)) as session:
        trainer = Trainer(session, loss=loss, optimizer=optimizer, rate=rate, last=last)
        xs, ys = read_batch(inputs, session.inputs), read_targets(targets, session.outputs)
        count = len(xs[0])
        for path, arrays in ((inputs, xs), (targets, ys)):
            if other_counts := {len(array) for array in arrays} - {count}:
                raise InputError(f"{inputs} has {count:,} samples, but {path} has {min(other_counts):,}")
        for epoch in range(1, epochs + 1):
            order, total = generator.permutation(count), 0.0
            with progress_bar(f"Epoch {epoch} of {epochs}", count) as advance:
                for rows in np.split(order, range(batch, count, batch)):
                    total += len(rows) * trainer.step([x[rows] for x in xs], [y[rows] for y in ys])
                    advance(len(rows))
            if not math.isfinite(total):
                raise InferenceError(
                    f"the loss became {total} in epoch {epoch}; lower --rate, or check the data"
                )
            say(console, f"Epoch {epoch}: loss {total / count:.4g}")
        trainer.export(out, overwrite=force)
    say(console, f"Wrote {out}")
