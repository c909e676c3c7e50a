"""`optap quantize`: from a float model and samples to a verified .tflite or .onnx file."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

import sinks
from optap.cli.options import ForceOption, ModelArgument, OutFileOption, SignatureOption, with_input_options
from optap.cli.tables import print_table, progress_steps, say, terminal
from runtime import AccuracyError, Session, quantization
from runtime.inputs import InputFiles, read_samples
from sinks.analysis.wording import microseconds
from sinks.text import counted

_WORST_OPERATORS = 10
_COUNTED = {
    "detection": " (detections)",
    "pixel": " (pixels, by class)",
    "mask": " (pixels of the mask)",
    "embedding": " (a cosine above 0.99)",
}


@with_input_options
def quantize(
    model: ModelArgument,
    out: OutFileOption,
    ranges: Annotated[
        list[Path] | None,
        typer.Option(help="A file from `optap calibrate`; repeatable. By default, --inputs are used."),
    ] = None,
    scheme: Annotated[
        str, typer.Option(help="int8 or int16, which need ranges; or dynamic, weight-only or float16.")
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
    trust_ranges: Annotated[
        bool, typer.Option("--trust-ranges", help="Take ranges that do not say which model they come from.")
    ] = False,
    *,
    inputs: InputFiles | None = None,
) -> None:
    """Quantize a model, check that the result runs and, given inputs, compare it with the original.

    The minimums are by default 10 dB and 90% same answers, or for embeddings a mean cosine of 0.97. If it
    misses one, the output stays as it was, the attempt is kept as NAME.rejected.SUFFIX, and the exit status
    is 1.
    """
    samples = None
    if inputs:
        with Session(model) as session:
            samples = read_samples(inputs, session.signature(signature).inputs)
    float_bytes = quantization.model_size_bytes(model)  # the output may replace it
    try:
        with progress_steps() as show:
            outcome = quantization.quantize_with_outcome(
                model,
                ranges,
                out,
                scheme=scheme,
                rule=rule,
                keep_float=keep_float or (),
                float_io=float_io,
                overwrite=force,
                samples=samples,
                signature=signature,
                min_same_answers=min_same_answers,
                min_sqnr_db=min_sqnr_db,
                trust_ranges=trust_ranges,
                progress=show,
            )
    except AccuracyError as error:
        _print_all(terminal(), error.outcome, float_bytes)
        raise
    _print_all(terminal(), outcome, float_bytes)


def _print_all(console: Console, outcome: quantization.Outcome, float_bytes: int) -> None:
    report, size_bytes = outcome.report, outcome.path.stat().st_size
    if outcome.recording:
        _print_recording(console, outcome.recording)
    say(console, f"Wrote {outcome.path} ({outcome.recipe.scheme}, {size_bytes:,} bytes).")
    _print_outcome(console, outcome)
    if report:
        _print_report(console, report)
        _print_damage(console, outcome, report)
    for warning in _warnings(report, float_bytes, size_bytes):
        say(console, f"Warning: {warning}", "bold yellow")


def _print_recording(console: Console, recording: sinks.Recording) -> None:
    say(console, f"The ranges come from {counted(recording.runs, 'run')}.")
    if rows := recording.exclusions:
        say(
            console,
            f"Left out of them: {sum(row.nans for row in rows):,} NaNs,"
            f" {sum(row.infinities for row in rows):,} infinities and {sum(row.masks for row in rows):,} mask"
            f" values, in {len({row.key for row in rows}):,} tensors"
            f" and {len({row.run for row in rows}):,} runs.",
        )


def _print_report(console: Console, report: quantization.Report) -> None:
    counts = _COUNTED.get(report.answer_kind or "", "")
    findings = [] if report.same_answers is None else [f"{report.same_answers:.1%} same answers{counts}"]
    if levels_db := _output_levels_db(report):
        name = min(levels_db, key=levels_db.__getitem__)
        among = f", the noisiest of {len(levels_db)}" * (len(levels_db) > 1)
        findings.append(f"output SQNR {levels_db[name]:.1f} dB ({name!r}{among})")
    summary = ", ".join(findings) or "no output could be compared"
    say(console, f"On {counted(report.samples, 'sample')}: {summary}.", "bold")
    if report.skipped_samples:
        say(console, f"{report.skipped_samples:,} more were skipped for NaN or infinity.")
    costs = [
        ["float", f"{report.float_size_bytes:,}", microseconds(report.float_latency_ns)],
        ["quantized", f"{report.quantized_size_bytes:,}", microseconds(report.quantized_latency_ns)],
    ]
    print_table(console, "Size and latency", ["", ">bytes", ">median µs"], costs)
    if worst := report.operators[:_WORST_OPERATORS]:
        rows = [[row.subgraph, row.index, row.type, f"{row.sqnr_db:.1f}", row.name] for row in worst]
        title = "Noisiest operators, with the noise that they inherit"
        print_table(console, title, [">subgraph", ">#", "type", ">SQNR dB", "name"], rows)


def _print_outcome(console: Console, outcome: quantization.Outcome) -> None:
    share = outcome.integer_share
    say(
        console,
        f"{share.integer_operators:,} of {counted(share.operators, 'operator')} compute in integers, and"
        f" {share.integer_weight_bytes:,} of {share.weight_bytes:,} bytes of weights are integers.",
    )
    for repair in outcome.repairs:
        say(console, repair, "yellow")
    for note in outcome.notes:
        say(console, note)


def _print_damage(console: Console, outcome: quantization.Outcome, report: quantization.Report) -> None:
    """Lists only operators that are quantized, since keeping another in float would change nothing."""
    worst = outcome.tuning.damage[:_WORST_OPERATORS] if outcome.tuning else ()
    if worst and not any(output.reshaped_samples for output in report.outputs):
        rows = [[row.subgraph, row.index, row.type, f"{row.sqnr_db:.1f}", row.name] for row in worst]
        headings = [">subgraph", ">#", "type", ">output SQNR dB", "name"]
        print_table(console, "Most damaging operators, each quantized alone", headings, rows)
        say(
            console,
            f"To leave the most damaging one in float, pass --keep-float {worst[0].index}"
            " (or let --min-same-answers or --min-sqnr-db choose)",
        )


def _output_levels_db(report: quantization.Report) -> dict[str, float]:
    return {output.name: output.sqnr_db for output in report.outputs if output.sqnr_db is not None}


def _warnings(report: quantization.Report | None, float_bytes: int, quantized_bytes: int) -> Iterator[str]:
    if quantized_bytes > float_bytes:
        yield f"the result is larger than the float model: {quantized_bytes:,} bytes against {float_bytes:,}."
    if report is None:
        yield (
            "its accuracy is not verified, so its answers may be wrong;"
            " pass --inputs to compare it with the float model."
        )
        return
    if report.is_slower:
        yield f"the result is slower than the float model here: it takes {report.slowdown:.1f} times as long."
    for output in report.outputs:
        if output.reshaped_samples:
            yield (
                f"output {output.name!r} has another shape than the float model's on"
                f" {output.reshaped_samples:,} of {counted(report.samples, 'sample')}, which its SQNR"
                " leaves out. Its shape depends on the values, so judge it by your task's own measure."
            )
