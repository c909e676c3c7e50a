"""`optap calibrate`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from numpy.typing import NDArray
from rich.console import Console

import runtime
import sinks
from optap.cli.models import open_session, with_engine_options
from optap.cli.options import AppendOption, ModelArgument, SignatureOption, with_input_options
from optap.cli.tables import print_table, progress_bar, say, terminal
from runtime import Config
from runtime.inputs import InputFiles, read_samples
from sinks.text import counted

_SHOWN = 10


@with_engine_options
@with_input_options
def calibrate(
    model: ModelArgument,
    inputs: InputFiles,
    out: Annotated[Path, typer.Option(help="The ranges file to write.", show_default=False)],
    export_json: Annotated[
        Path | None, typer.Option(help="Also write JSON for litert-quantizer, onnxruntime and optap.")
    ] = None,
    signature: SignatureOption = None,
    append: AppendOption = False,
    *,
    config: Config,
) -> None:
    """Record the range of every float tensor, for `optap quantize`."""
    if export_json and export_json.exists() and (export_json.is_dir() or export_json.stat().st_size):
        raise sinks.OutputExistsError(f"{export_json} exists; remove it, or give --export-json another name")
    with open_session(model, config) as session, progress_bar("Calibrating", None) as show:
        stored = read_samples(inputs, session.signature(signature).inputs)
        show(total=len(stored))

        def samples() -> Iterator[list[NDArray[Any]]]:
            for sample in stored:
                yield sample
                show(advance=1)

        runs = runtime.calibrate(session, samples(), out, signature=signature, append=append)
    console, recording = terminal(), sinks.read_ranges(out)
    say(
        console,
        f"Ran {counted(runs, 'sample')}. {out} now holds {counted(recording.runs, 'run')} in all,"
        f" with ranges for {counted(len(recording.extremes), 'tensor')}.",
    )
    _print_exclusions(console, recording)
    if export_json:
        recording.export_json(export_json)


def _print_exclusions(console: Console, recording: sinks.Recording) -> None:
    rows = []
    in_order = sorted(recording.exclusions, key=lambda e: (e.key.position >= 0, e.key, e.run))
    for key, group in itertools.groupby(in_order, lambda exclusion: exclusion.key):
        found = list(group)
        runs = ", ".join(str(exclusion.run) for exclusion in found[:3]) + ", ..." * (len(found) > 3)
        totals = [f"{sum(column):,}" for column in zip(*(exclusion[2:] for exclusion in found), strict=True)]
        rows.append([*totals, runs, recording.names.get(key, key)])
    if rows:
        title = f"Values kept out of the ranges of {len(rows)} tensors"
        if len(rows) > _SHOWN:
            title += f" (the first {_SHOWN})"
        print_table(console, title, [">NaN", ">infinite", ">mask", "in runs", "name"], rows[:_SHOWN])
