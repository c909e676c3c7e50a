"""`optap tune`."""

from __future__ import annotations

import signal
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from typer.core import TyperCommand

from instrument import UsageError
from optap.cli.capture import captured
from optap.cli.models import open_session, random_inputs, refuse_shape_with_inputs
from optap.cli.options import ForceOption, JsonOption, ShapeOption, SignatureOption, with_input_options
from optap.cli.tables import print_table, progress_steps, say, say_notes, terminal
from runtime import Config, Tuning, tuning
from runtime.inputs import InputFiles
from sinks.analysis.wording import duration
from sinks.text import counted, printable

_COMMAND = "optap.command"
_IDENTICAL_DB = 200
_DEFAULT = tuning.Floors()


class WithCommand(TyperCommand):
    """Sets aside the words after `--`, which the parser would take for the model."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            at = args.index("--")
            args, ctx.meta[_COMMAND] = args[:at], args[at + 1 :]
        return super().parse_args(ctx, args)


@with_input_options
def tune(
    context: typer.Context,
    model: Annotated[
        Path | None,
        typer.Argument(help="An .onnx, .ort or .tflite file; or, after --, a program.", show_default=False),
    ] = None,
    inputs: InputFiles | None = None,
    out: Annotated[
        Path | None, typer.Option(help="Write the better model file here, if there is one.")
    ] = None,
    force: ForceOption = False,
    as_json: JsonOption = False,
    min_cosine: Annotated[
        float, typer.Option(help="The least mean cosine of embeddings after a lossy change.")
    ] = _DEFAULT.cosine,
    min_same_answers: Annotated[
        float, typer.Option(help="The least share of classes, pixels or masks that stay the same.")
    ] = _DEFAULT.same_answers,
    min_sqnr_db: Annotated[
        float | None, typer.Option(help="The least SQNR of every output: 30, or 10 beside another floor.")
    ] = None,
    max_batch: Annotated[int, typer.Option(min=1, help="The largest batch to try; 1 tries none.")] = 32,
    threads: Annotated[
        int | None, typer.Option(min=1, help="The threads that the file runs with today, if not the default.")
    ] = None,
    signature: SignatureOption = None,
    shape: ShapeOption = None,
) -> None:
    """Try the changes that could make a model, or a program's models, faster, and check the answers.

    Give a model file, or a program after two dashes: optap tune -- python serve.py
    """
    command, floors = context.meta.get(_COMMAND), tuning.Floors(min_cosine, min_same_answers, min_sqnr_db)
    if bool(model) == bool(command):
        raise UsageError("give either a model file or, after --, a program: optap tune -- python serve.py")
    if command and (inputs or threads or signature or shape):
        raise UsageError("a program brings its own inputs and settings; leave out the options for a file")
    refuse_shape_with_inputs(inputs, shape)
    tuning.check_options(out, force, floors, max_batch)
    for stop in signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM):  # so that temporary files go
        if signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, _leave)
    settings = {key: value for key, value in (("threads", threads), ("signature", signature)) if value}
    found = (
        nullcontext(_from_file(model, inputs, settings, shape or [])) if model else captured(command or [])
    )
    with found as (subjects, notes), progress_steps() as show:
        result = tuning.tune_subjects(
            subjects, out=out, overwrite=force, floors=floors, max_batch=max_batch, progress=show
        )
    result = replace(result, notes=(*result.notes, *notes))
    if as_json:
        print(result.to_json())
    else:
        print_tuning(terminal(), result)


def _leave(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # a second one would cut the removal of the files short
    sys.exit(128 + number)


def _from_file(
    model: Path, inputs: InputFiles | None, settings: dict[str, Any], shapes: list[str]
) -> tuple[list[tuning.Subject], list[str]]:
    if inputs:
        return [tuning.subject_of_file(model, inputs, settings)], []
    with open_session(model, Config()) as session:
        samples, note = random_inputs(session, settings.get("signature"), shapes)
    return [replace(tuning.subject_of_file(model, samples, settings), is_random=True)], [note]


def print_tuning(console: Console, result: Tuning) -> None:
    """Print every trial, then the best, and last the lines to paste."""
    took = f": {duration(result.latency_ns)} a call as it is" if result.latency_ns else ""
    say(console, ", ".join(result.models) + took, "bold")
    if result.trials:
        has_batches = any(trial.batch > 1 for trial in result.trials)
        figures = [">time", ">CPU", ">memory", *[">call"] * has_batches]
        rows = [_row(trial, has_batches) for trial in result.trials]
        title = (
            "Trials: new over old for each input, with 95% intervals" + ", and for a whole call" * has_batches
        )
        print_table(console, title, ["change", *figures, "<answers", "<verdict"], rows)
    objections = [f"{trial.change}: {trial.objection}." for trial in result.trials if trial.objection]
    say_notes(console, [*objections, *result.notes])
    console.print()
    best, lossless = result.best, result.best_lossless
    if best is None:
        is_measured = not result.is_interrupted and any(trial.latency_ratio for trial in result.trials)
        verdict = "It is already tuned: no change" if is_measured else "No change"
        say(console, f"{verdict} that was tried is clearly faster with the answers kept.", "bold")
        return
    if lossless and best.is_lossy:
        _print_gain(console, "Best without loss", lossless)
    _print_gain(console, "Best, lossy" if best.is_lossy else "Best, lossless", best)
    for path in result.written:
        say(console, f"Wrote {path}.")


def _print_gain(console: Console, title: str, trial: tuning.Trial) -> None:
    assert trial.latency_ratio_low and trial.latency_ratio_high and trial.latency_ns and trial.call_latency_ns
    gain = f"{trial.throughput_ratio:.1f} times {'the throughput' if trial.batch > 1 else 'as fast'}"
    interval = f"95% interval {1 / trial.latency_ratio_high:.1f} to {1 / trial.latency_ratio_low:.1f}"
    say(console, f"{title}: {trial.change}, {gain} ({interval}).", "bold")
    cost = f"An input takes {duration(trial.latency_ns)}"
    if trial.batch > 1:
        cost += (
            f", but waits {duration(trial.call_latency_ns)} for its whole batch, which is"
            f" {trial.call_latency_ratio:.2f} times today's latency, and for the batch to fill"
        )
    say(console, f"{cost}. On {counted(trial.samples, 'held-out sample')}: {_answers(trial)}.")
    console.print()
    for line in trial.lines:
        console.print(printable(line), soft_wrap=True)
    console.print()


def _row(trial: tuning.Trial, has_batches: bool) -> list[str]:
    cells = [trial.change]
    for figure in ("latency", "cpu", "memory"):
        ratio, low, high = (getattr(trial, f"{figure}_ratio{end}") for end in ("", "_low", "_high"))
        digits = 3 if ratio and ratio < 0.1 else 2
        cells.append(f"{ratio:.{digits}f} ±{max(high - ratio, ratio - low):.{digits}f}" if ratio else "")
    call = f"{trial.call_latency_ratio:.2f}" if trial.batch > 1 else ""
    gain = "lossy gain" if trial.is_lossy else "lossless gain"
    return [*cells, *[call] * has_batches, _answers(trial), gain if trial.accepted else trial.verdict]


def _answers(trial: tuning.Trial) -> str:
    if trial.sqnr_db is None:
        return ""
    if trial.sqnr_db >= _IDENTICAL_DB:
        return "identical"
    level = f"{trial.sqnr_db:.0f} dB"
    if trial.is_lossy and trial.cosine is not None:
        return f"cosine {trial.cosine:.4f}, {level}"
    if trial.is_lossy and trial.same_answers is not None:
        return f"{trial.same_answers:.1%} same, {level}"
    return level
