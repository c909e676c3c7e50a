"""`optap quantize`: from a float model and its ranges to a verified .tflite or .onnx file."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

import sinks
from optap.cli.options import ForceOption, InputsOption, ModelArgument, OutFileOption, SignatureOption
from optap.cli.quantize_report import (
    output_levels_db,
    print_damage,
    print_outcome,
    print_recording,
    print_report,
)
from optap.cli.tables import say, terminal
from runtime import Session, quantization
from runtime.inputs import read_samples
from sinks.files import written_atomically
from sinks.text import counted

_RUINED_BELOW_DB = 10.0
_RUINED_BELOW_SAME_ANSWERS = 0.9
_SLOWER = 1.25


def quantize(
    model: ModelArgument,
    out: OutFileOption,
    ranges: Annotated[
        list[Path] | None, typer.Option(help="A file from `optap calibrate`. Repeat it to merge several.")
    ] = None,
    inputs: InputsOption = None,
    scheme: Annotated[
        str, typer.Option(help="int8 or int16, which need --ranges; or dynamic, weight-only or float16.")
    ] = "int8",
    rule: Annotated[str, typer.Option(help="percentile, absolute or moving-average.")] = "percentile",
    keep_float: Annotated[
        list[int] | None, typer.Option(help="The index of an operator to leave in float. Repeatable.")
    ] = None,
    float_io: Annotated[bool, typer.Option(help="Keep the inputs and outputs in float.")] = True,
    signature: SignatureOption = None,
    force: ForceOption = False,
    min_same_answers: Annotated[
        float | None,
        typer.Option(
            help="Keep as little in float as gives this share (0 to 1) of the float model's answers."
        ),
    ] = None,
    min_sqnr_db: Annotated[
        float | None, typer.Option(help="Keep as little in float as gives every output this SQNR.")
    ] = None,
) -> None:
    """Quantize a model, check that the result runs and, given inputs, compare it with the original.

    If a target is not reached, the file is still written, and the exit status is 1.
    """
    console = terminal()
    recording = sinks.read_ranges(list(ranges)) if ranges else None
    # A file that is there may be the float model itself, so it stays until the result is verified.
    writing = written_atomically(out, overwrite=force) if out.exists() else nullcontext(out)
    with writing as target, quantization.Sandbox() as sandbox, _staged_bar() as progress:
        outcome = quantization.quantize_with_outcome(
            model,
            recording,
            target,
            scheme=scheme,
            rule=rule,
            keep_float=keep_float or (),
            float_io=float_io,
            overwrite=force,
            samples=_samples(model, inputs, signature) if inputs else None,
            signature=signature,
            min_same_answers=min_same_answers,
            min_sqnr_db=min_sqnr_db,
            progress=progress,
            sandbox=sandbox,
        )
        progress(0, 1, "Comparing with the float model")
        report = sandbox.call(_verified, model, target, inputs, signature) if inputs else None
        float_bytes = quantization.model_size_bytes(model)
    if recording and outcome.recipe.ranges:
        print_recording(console, recording)
    say(console, f"Wrote {out} ({scheme}, {out.stat().st_size:,} bytes).")
    print_outcome(console, outcome)
    if report is None:
        say(console, "Its accuracy is not verified; pass --inputs to compare it with the float model.")
    else:
        print_report(console, report)
        print_damage(console, outcome, report)
    for warning in _warnings(report, float_bytes, out.stat().st_size):
        say(console, f"Warning: {warning}", "bold yellow")
    if not outcome.is_reached:
        say(console, f"{out} does not have the accuracy that you asked for.", "bold red")
        raise typer.Exit(1)


def _samples(model: Path, inputs: Path, signature: str | None) -> Iterator[Sequence[Any]]:
    with Session(model) as session:
        specs = session.signature(signature).inputs
    yield from read_samples(inputs, specs)


def _verified(
    _: object, model: Path, result: Path, inputs: Path, signature: str | None
) -> quantization.Report:
    """Runs in the sandbox, and reads the samples there, so that they need not all be in memory."""
    return quantization.verify(model, result, _samples(model, inputs, signature), signature=signature)


@contextmanager
def _staged_bar() -> Iterator[Callable[[int, int, str], None]]:
    """One bar on the terminal, which starts again for each stage of the work."""
    console = Console(stderr=True)
    with Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("")
        yield lambda done, total, what: bar.update(
            task, completed=done, total=total, description=what, refresh=True
        )


def _warnings(report: quantization.Report | None, float_bytes: int, quantized_bytes: int) -> Iterator[str]:
    if quantized_bytes > float_bytes:
        yield f"the result is larger than the float model: {quantized_bytes:,} bytes against {float_bytes:,}."
    if report is None:
        return
    if report.quantized_latency_ns > _SLOWER * report.float_latency_ns:
        ratio = report.quantized_latency_ns / max(1, report.float_latency_ns)
        yield f"the result is slower than the float model here: it takes {ratio:.1f} times as long."
    for output in report.outputs:
        if output.reshaped_samples:
            yield (
                f"output {output.name!r} has another shape than the float model's on"
                f" {output.reshaped_samples:,} of {counted(report.samples, 'sample')}, which its SQNR"
                " leaves out. Its shape depends on the values, so judge it by your task's own measure."
            )
    signs = [
        f"output {name!r} has an SQNR of {level_db:.1f} dB"
        for name, level_db in output_levels_db(report).items()
        if level_db < _RUINED_BELOW_DB
    ]
    if report.same_answers is not None and report.same_answers < _RUINED_BELOW_SAME_ANSWERS:
        signs.append(f"only {report.same_answers:.1%} of the answers are the same")
    if signs:
        yield (
            f"the result is far from the float model: {', '.join(signs)}. Check that the ranges and"
            " these inputs are like real traffic, and scaled as the model expects."
        )
