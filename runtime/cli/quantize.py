"""`optap quantize`: from a float model and its ranges to a verified .tflite or .onnx file."""

from __future__ import annotations

from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

import sinks
from runtime import Session, quantization
from runtime.cli.opening import engine_banner_hidden
from runtime.cli.options import ForceOption, InputsOption, ModelArgument, OutFileOption, SignatureOption
from runtime.cli.tables import microseconds, print_table, say, terminal
from runtime.samples import read_samples
from sinks.files import written_atomically

if TYPE_CHECKING:
    from sinks.minmax.reader import Recording

_WORST_OPERATORS = 10


def quantize(
    model: ModelArgument,
    out: OutFileOption,
    ranges: Annotated[
        list[Path] | None, typer.Option(help="A file from `optap calibrate`. Repeat it to merge several.")
    ] = None,
    inputs: InputsOption = None,
    scheme: Annotated[str, typer.Option(help="int8, int16 (activations) or weight-only.")] = "int8",
    rule: Annotated[str, typer.Option(help="percentile, absolute or moving-average.")] = "percentile",
    keep_float: Annotated[
        list[int] | None, typer.Option(help="The index of an operator to leave in float. Repeatable.")
    ] = None,
    float_io: Annotated[bool, typer.Option(help="Keep the inputs and outputs in float.")] = True,
    signature: SignatureOption = None,
    force: ForceOption = False,
) -> None:
    """Quantize a model with recorded ranges and, given inputs, compare it with the original."""
    console = terminal()
    samples = None
    if inputs:
        with Session(model) as session:
            rest = read_samples(inputs, session.signature(signature).inputs)
        samples = chain([next(rest)], rest)  # inputs that do not fit are refused before anything is written
    recording = sinks.read_ranges(list(ranges)) if ranges else None
    # A file that is there may be the float model itself, so it stays until the result is verified.
    writing = written_atomically(out, overwrite=force) if out.exists() else nullcontext(out)
    with writing as target, engine_banner_hidden():
        quantization.quantize(
            model,
            recording,
            target,
            scheme=scheme,
            rule=rule,
            keep_float=keep_float or (),
            float_io=float_io,
            overwrite=force,
        )
        report = quantization.verify(model, target, samples, signature=signature) if samples else None
    if recording and scheme != "weight-only":
        _print_recording(console, recording)
    say(console, f"Wrote {out} ({scheme}, {out.stat().st_size:,} bytes).")
    if report is None:
        say(console, "It is not verified; pass --inputs to compare it with the float model.")
        return
    _print_report(console, report)


def _print_recording(console: Console, recording: Recording) -> None:
    say(console, f"The ranges come from {recording.runs:,} runs.")
    if rows := recording.exclusions:
        say(
            console,
            f"Left out of them: {sum(row.nans for row in rows):,} NaNs,"
            f" {sum(row.infinities for row in rows):,} infinities and {sum(row.masks for row in rows):,} mask"
            f" values, in {len({row.key for row in rows}):,} tensors"
            f" and {len({row.run for row in rows}):,} runs.",
        )


def _print_report(console: Console, report: quantization.Report) -> None:
    answers = "" if report.same_answers is None else f"{report.same_answers:.1%} same answers, "
    say(console, f"On {report.samples:,} samples: {answers}output SQNR {report.sqnr_db:.1f} dB.", "bold")
    if report.skipped_samples:
        say(console, f"{report.skipped_samples:,} more were skipped for NaN or infinity.")
    costs = [
        ["float", f"{report.float_size_bytes:,}", microseconds(report.float_latency_ns)],
        ["quantized", f"{report.quantized_size_bytes:,}", microseconds(report.quantized_latency_ns)],
    ]
    print_table(console, "Size and latency", ["", ">bytes", ">median µs"], costs)
    if worst := report.operators[:_WORST_OPERATORS]:
        rows = [[row.subgraph, row.index, row.type, f"{row.sqnr_db:.1f}", row.name] for row in worst]
        print_table(console, "Noisiest operators", [">subgraph", ">#", "type", ">SQNR dB", "name"], rows)
        say(console, f"To leave one in float, pass its number: --keep-float {worst[0].index}")
