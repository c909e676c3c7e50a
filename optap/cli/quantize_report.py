"""What `optap quantize` prints."""

from __future__ import annotations

from rich.console import Console

import sinks
from optap.cli.tables import microseconds, print_table, say
from runtime import quantization
from sinks.text import counted

_WORST_OPERATORS = 10


def print_recording(console: Console, recording: sinks.Recording) -> None:
    say(console, f"The ranges come from {counted(recording.runs, 'run')}.")
    if rows := recording.exclusions:
        say(
            console,
            f"Left out of them: {sum(row.nans for row in rows):,} NaNs,"
            f" {sum(row.infinities for row in rows):,} infinities and {sum(row.masks for row in rows):,} mask"
            f" values, in {len({row.key for row in rows}):,} tensors"
            f" and {len({row.run for row in rows}):,} runs.",
        )


def print_report(console: Console, report: quantization.Report) -> None:
    findings = [] if report.same_answers is None else [f"{report.same_answers:.1%} same answers"]
    if levels_db := output_levels_db(report):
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


def print_outcome(console: Console, outcome: quantization.Outcome) -> None:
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


def print_damage(console: Console, outcome: quantization.Outcome, report: quantization.Report) -> None:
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


def output_levels_db(report: quantization.Report) -> dict[str, float]:
    return {output.name: output.sqnr_db for output in report.outputs if output.sqnr_db is not None}
