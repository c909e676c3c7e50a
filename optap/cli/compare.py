"""`optap compare`."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import runtime
from instrument import UsageError
from optap.cli.models import (
    config_of_each,
    open_session,
    random_inputs,
    refuse_shape_with_inputs,
    with_engine_options,
)
from optap.cli.options import (
    ClassesOption,
    JsonOption,
    ShapeOption,
    SignatureOption,
    with_input_options,
)
from optap.cli.tables import print_table, progress_steps, say, say_notes, terminal
from runtime import Config
from runtime.config import KEYS
from runtime.inputs import InputFiles
from sinks.analysis.wording import microseconds, percent
from sinks.text import counted, printable

_IDENTICAL_DB = 200
_SAME = {
    "class": "answers are the same",
    "detection": "detections are the same",
    "pixel": "pixels of each class are the same",
    "mask": "pixels of the mask are the same",
    "embedding": "embeddings have a cosine above 0.99",
}


def _setting(side: str) -> Any:
    return typer.Option(
        metavar="KEY=VALUE", help=f"A setting for {side} alone, as threads=4; repeat it for several."
    )


@with_engine_options
@with_input_options
def compare(
    a: Annotated[
        Path,
        typer.Argument(
            help="A model file, or a .pt2 from torch.export that you trust: loading one can run any code.",
            show_default=False,
        ),
    ],
    b: Annotated[
        Path | None,
        typer.Argument(help="The model to hold against A; by default A again.", show_default=False),
    ] = None,
    inputs: InputFiles | None = None,
    labels: Annotated[
        Path | None,
        typer.Option(help="Text, CSV, .npy or .npz, for the accuracy. By default, the inputs' sub-folders."),
    ] = None,
    classes: ClassesOption = None,
    as_json: JsonOption = False,
    set_a: Annotated[list[str] | None, _setting("A")] = None,
    set_b: Annotated[list[str] | None, _setting("B")] = None,
    rounds: Annotated[int, typer.Option(help="How many turns each model is timed for.")] = 51,
    top: Annotated[int, typer.Option(min=1, help="How many of the noisiest tensors to show.")] = 20,
    signature: SignatureOption = None,
    shape: ShapeOption = None,
    *,
    config: Config,
) -> None:
    """Run two models, or one under two settings, in turns, and compare their speed and their answers."""
    refuse_shape_with_inputs(inputs, shape)
    if (labels or classes) and not inputs:
        raise UsageError("--labels belong to real samples; give those with --inputs")
    inputs = inputs and replace(inputs, classes=classes)
    if not (b or set_a or set_b):
        raise UsageError(
            "there is nothing to compare; give a second model, or a setting such as --set-b threads=2"
        )
    paths = [a, b or a]
    if all(map(_is_program, paths)):
        raise UsageError("a .pt2 file is compared with its export; give an .onnx or .tflite file as well")
    for path, texts in zip(paths, (set_a, set_b), strict=True):
        if _is_program(path) and texts:
            raise UsageError(
                f"{path} runs on PyTorch, which takes none of optap's settings; leave out {texts[0]}"
            )
    files = [path for path in paths if not _is_program(path)]
    shared = zip(config_of_each([files[0], files[-1]], config), (set_a, set_b), strict=True)
    configs = [own.updated(dict(map(_parse_setting, texts or ()))) for own, texts in shared]
    with ExitStack() as stack:
        first, second = models = [
            path if _is_program(path) else stack.enter_context(open_session(path, own))
            for path, own in zip(paths, configs, strict=True)
        ]
        session = next(model for model in models if isinstance(model, runtime.Session))
        samples, note = (inputs, "") if inputs else random_inputs(session, signature, shape or ())
        for path in filter(_is_program, paths):
            warning = f"Loading {path}. A .pt2 file can run any code, so give only one that you trust."
            print(printable(warning), file=sys.stderr)
        show = stack.enter_context(progress_steps())
        result = runtime.compare(
            first, second, samples, labels=labels, signature=signature, rounds=rounds, progress=show
        )
    if note:
        result = replace(result, notes=(*result.notes, note))
    if as_json:
        print(result.to_json())
    else:
        _print_comparison(result, [" ".join(texts or ()) for texts in (set_a, set_b)], top)


def _is_program(path: Path) -> bool:
    return path.suffix.lower() == ".pt2"


def _parse_setting(text: str) -> tuple[str, str]:
    key, equals, value = (part.strip() for part in text.partition("="))
    name = KEYS.get(key.upper(), key.lower().replace("-", "_"))
    if not equals or name not in Config.field_names():
        raise UsageError(
            f"{text!r} is not a setting; give KEY=VALUE, with a key from {', '.join(Config.field_names())}"
        )
    return name, value


def _print_comparison(result: runtime.Comparison, settings: list[str], top: int) -> None:
    console = terminal()
    say(console, _speed(result), "bold")
    say(
        console,
        f"B takes {result.cpu_ratio:.2f} times the CPU time"
        f" (95% interval {result.cpu_ratio_low:.2f} to {result.cpu_ratio_high:.2f}).",
    )
    if agreement := _agreement(result):
        say(console, f"On {counted(result.samples, 'sample')}: {agreement}.", "bold")
    if result.first_difference:
        say(console, f"They first differ at {result.first_difference}.", "bold")
    if result.likely_reason:
        say(console, f"The likely reason: {result.likely_reason}.")
    has_labels = result.a_accuracy is not None
    sides = (
        ("A", (result.a_latency_ns, result.a_cpu_ns), result.a_accuracy, f"{result.a_name} {settings[0]}"),
        ("B", (result.b_latency_ns, result.b_cpu_ns), result.b_accuracy, f"{result.b_name} {settings[1]}"),
    )
    rows = [
        [side, *map(microseconds, ns), *[percent(right)] * has_labels, name]
        for side, ns, right, name in sides
    ]
    print_table(console, "Models", ["", ">median µs", ">CPU µs", *[">accuracy"] * has_labels, "name"], rows)
    if len(result.outputs) > 1:
        rows = [[*_errors(row.sqnr_db, row.max_error), row.name] for row in result.outputs]
        print_table(console, "Outputs", [">SQNR dB", ">max error", "name"], rows)
    differing = [row for row in result.tensors if row.sqnr_db < _IDENTICAL_DB]
    noisiest = set(sorted(differing, key=lambda row: row.sqnr_db)[:top])
    if rows := [
        ["" if r.index is None else str(r.index), r.type, *_errors(r.sqnr_db, r.max_error), r.name]
        for r in differing
        if r in noisiest
    ]:
        title = (
            f"Tensors that differ most, in the order they are made ({len(rows)} of {len(result.tensors):,})"
        )
        print_table(console, title, [">#", "type", ">SQNR dB", ">max error", "name"], rows)
    say_notes(console, result.notes)


def _speed(result: runtime.Comparison) -> str:
    ratio, low, high = result.latency_ratio, result.latency_ratio_low, result.latency_ratio_high
    verdict = (
        "B is slower than A" if low > 1 else "B is faster than A" if high < 1 else "Neither is clearly faster"
    )
    return f"{verdict}: B takes {ratio:.3f} times as long (95% interval {low:.3f} to {high:.3f})."


def _agreement(result: runtime.Comparison) -> str:
    if result.sqnr_db is None:
        return ""
    if result.sqnr_db >= _IDENTICAL_DB:
        return "the outputs are identical"
    same = f"{result.same_answers:.1%} of the {_SAME[result.answer_kind]}, and " if result.answer_kind else ""
    return f"{same}the {'noisiest ' * (len(result.outputs) > 1)}output's SQNR is {result.sqnr_db:.1f} dB"


def _errors(sqnr_db: float, max_error: float | None) -> list[str]:
    return [f"{sqnr_db:.1f}", "" if max_error is None else f"{max_error:.3g}"]
