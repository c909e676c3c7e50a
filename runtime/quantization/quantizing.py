"""Turns a float model and its ranges or samples into a quantized file that is sound and accurate."""

from __future__ import annotations

import inspect
import logging
import math
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ParamSpec

from instrument import TensorInfo, TensorKey, UsageError
from runtime.calibration import calibrate
from runtime.comparing.side import Sample
from runtime.comparing.timing import OnProgress
from runtime.errors import AccuracyError
from runtime.model.foreign import refuse_misnamed
from runtime.model.graph import Model, OnnxModel
from runtime.model.loading import ModelSource, load_model
from runtime.quantization.accuracy import NO_TARGET, Target, Tuning
from runtime.quantization.formats import format_of
from runtime.quantization.recipe import (
    SCHEMES,
    SCHEMES_WITH_RANGES,
    CrashError,
    IntegerShare,
    QuantizationError,
    Range,
    Recipe,
    ranges_of_model,
)
from runtime.quantization.repairs import Repairs, masked_tensors
from runtime.quantization.samples import FEWEST_TO_HOLD_OUT, divided, held
from runtime.quantization.sandbox import Sandbox
from runtime.quantization.trial import Trial
from runtime.quantization.verification import Report
from runtime.session import Session
from sinks import Recording, read_ranges
from sinks.files import StrPath, refuse_existing, rejected_path, written_atomically
from sinks.text import counted

_log = logging.getLogger("optap")
_NOT_FOR_MICRO = (
    "Do not run this file on TFLite Micro, which gives garbage for weight-only files; use int8 there."
)
_NOT_VERIFIED = "Its accuracy is not verified, so its answers may be wrong; pass samples=, or call `verify`."

Parameters = ParamSpec("Parameters")
Ranges = StrPath | Sequence[StrPath] | Recording | None


@dataclass(frozen=True)
class Outcome:
    """A written file, and how it came about."""

    path: Path
    recipe: Recipe
    """What the file was made from, after repairs and tuning."""
    repairs: tuple[str, ...]
    """A sentence for each repair, and for each thing that could not be checked."""
    notes: tuple[str, ...]
    """Sentences about what else was done, by the quantizer and by tuning."""
    integer_share: IntegerShare
    tuning: Tuning | None
    """None with neither samples nor ranges, or if tuning failed."""
    is_reached: bool
    """False if the file misses the target or a floor. An AccuracyError then carries this outcome."""
    report: Report | None = None
    """The comparison with the float model, if there were samples."""
    recording: Recording | None = None
    """The ranges that were given or recorded, if the scheme needs any."""


def quantize_with_outcome(
    model: ModelSource | Model,
    ranges: Ranges,
    out: StrPath,
    *,
    scheme: str = "int8",
    rule: str = "percentile",
    keep_float: Collection[int] = (),
    float_io: bool = True,
    overwrite: bool = False,
    samples: Iterable[Sample] | None = None,
    signature: str | None = None,
    min_same_answers: float | None = None,
    min_sqnr_db: float | None = None,
    trust_ranges: bool = False,
    progress: OnProgress | None = None,
    sandbox: Sandbox | None = None,
) -> Outcome:
    """Do what `quantize` does, and return what was done instead of logging it."""
    if scheme not in SCHEMES:
        raise UsageError(f"there is no scheme {scheme!r}; choose one of {', '.join(SCHEMES)}")
    target = Target(min_same_answers, min_sqnr_db)
    _check_target(target, has_samples=samples is not None)
    refuse_existing(out, overwrite)
    source = model if isinstance(model, Model) else load_model(model)
    format_of(source).check(scheme, float_io)
    if unknown := set(keep_float) - {operator.index for _, operator in source.operators()}:
        raise UsageError(
            f"{source.name} has no operator {min(unknown)} to keep in float; see `optap inspect`"
        )
    refuse_misnamed(out, ".onnx" if isinstance(source, OnnxModel) else ".tflite")
    kept = frozenset((graph.index, op.index) for graph, op in source.operators() if op.index in keep_float)
    progress = progress or (lambda *_: None)
    with (
        tempfile.TemporaryDirectory(prefix="optap-") as folder,
        nullcontext(sandbox) if sandbox else Sandbox() as box,
    ):
        recording: Recording | None
        notes: list[str] = []
        if scheme in SCHEMES_WITH_RANGES and not ranges and samples is not None:
            recording, judged, notes = _calibrated(source, samples, signature, Path(folder), progress)
        else:
            recording = _given_ranges(source, ranges, scheme, is_trusted=trust_ranges)
            progress(0, 1, "Reading the samples")
            judged = [] if samples is None else held(samples, Path(folder, "judged"))
        own, masked = _ranges_and_masks(source, recording, scheme, rule, float_io)
        progress(0, 1, "Running the float model")
        unchecked = _start_trial(box, source, own, judged, signature)
        repairs = Repairs(box, source, Recipe(scheme, own, kept, float_io), progress)
        repairs.keep_masks_in_float(masked)
        repairs.keep_joins_in_float(is_judged=bool(judged))
        quantized, tuning = repairs.sound_file(), None
        if judged or own:
            quantized, tuning = repairs.tuned_file(quantized, target)
        report, shortfall = None, ""
        if judged:
            progress(0, 1, "Comparing with the float model")
            report, shortfall, unseen = box.call(Trial.judgement, quantized.content, target)
            unchecked += unseen
    if tuning and not tuning.is_reached:
        shortfall = f"it has {tuning.held_out} on samples that tuning did not use, which misses the target"
    notes += [*quantized.notes, *(tuning.notes if tuning else ())]
    notes += [_NOT_FOR_MICRO] * (scheme == "weight-only" and not isinstance(source, OnnxModel))
    path = rejected_path(out) if shortfall else Path(out)
    with written_atomically(path, overwrite=overwrite or bool(shortfall)) as draft:
        draft.write_bytes(quantized.content)
    share = format_of(source).integer_share(quantized.content)
    said = (*repairs.notes, *unchecked), tuple(notes)
    outcome = Outcome(path, repairs.recipe, *said, share, tuning, not shortfall, report, recording)
    if shortfall:
        raise AccuracyError(
            f"{out} is not written, because the result is too far from the float model: {shortfall}. The best"
            f" attempt is {path}. Check that the inputs are like real traffic, try another scheme, or accept"
            " less with --min-same-answers and --min-sqnr-db",
            path,
            outcome,
        )
    return outcome


def _with_parameters_of(
    original: Callable[Parameters, Outcome],
) -> Callable[[Callable[..., Path]], Callable[Parameters, Path]]:
    """Show type checkers, `help` and the manual the parameters of a function that hands them all on."""

    def decorate(function: Callable[..., Path]) -> Callable[Parameters, Path]:
        vars(function)["__signature__"] = inspect.signature(original).replace(return_annotation="Path")
        return function

    return decorate


@_with_parameters_of(quantize_with_outcome)
def quantize(*arguments: Any, **options: Any) -> Path:
    """Write the model, quantized, to the file `out`. Nothing is written unless the result runs.

    `ranges` is one or more recorded files, which only int8 and int16 need. If it is None, they are recorded
    on some of the `samples`. Ranges that do not name their model are taken only with `trust_ranges`.
    `keep_float` holds the indexes of operators to leave as they are, in every subgraph that has such a one.

    The result is tried in another process, on `samples` or else on drawn inputs, and broken operators are
    repaired. Repairs are logged as warnings; `quantize_with_outcome` returns them instead.

    Samples also serve to correct biases, and to keep as little in float as reaches the minimums, which are
    90% same answers and 10 dB by default. If the result misses them, `out` stays as it was, and
    AccuracyError names the file that holds the attempt. Without samples, nothing shows whether the answers
    are right, and a warning says so.

    An ONNX model gives an ONNX file, and any other a .tflite file. `progress(done, total, what)` is called
    as the work goes on. Calls that share a `sandbox` start its process only once.
    """
    outcome = quantize_with_outcome(*arguments, **options)
    for note in outcome.notes:
        _log.info("%s: %s", outcome.path, note)
    for warning in outcome.repairs + (() if outcome.report else (_NOT_VERIFIED,)):
        _log.warning("%s: %s", outcome.path, warning)
    return outcome.path


def _check_target(target: Target, *, has_samples: bool) -> None:
    min_same_answers, min_sqnr_db = target
    if min_same_answers is not None and not 0 <= min_same_answers <= 1:
        raise UsageError(f"the least share of same answers must be from 0 to 1, not {min_same_answers:g}")
    if min_sqnr_db is not None and not math.isfinite(min_sqnr_db):
        raise UsageError(f"the least SQNR must be a number of decibels, not {min_sqnr_db:g}")
    if not has_samples and target != NO_TARGET:
        raise UsageError(
            "an accuracy target needs samples to measure on; pass --inputs, or samples= in Python"
        )


def _calibrated(
    model: Model, samples: Iterable[Sample], signature: str | None, folder: Path, progress: OnProgress
) -> tuple[Recording, Sequence[Sample], list[str]]:
    """Record ranges on some samples. Return them, the samples to judge on, and a sentence about the two."""
    progress(0, 1, "Reading the samples")
    given = samples if isinstance(samples, Sequence) else held(samples, folder / "given")
    calibration, count, judged = divided(given, folder / "judged")

    def shown() -> Iterator[Sample]:
        for done, sample in enumerate(calibration):
            progress(done, count, "Calibrating")
            yield sample

    with Session(format_of(model).source()) as session:
        calibrate(session, shown(), folder / "ranges", signature=signature)
    how = f"set {len(judged):,} others aside to judge on"
    if count == len(given):
        how = f"judged on the same ones, which flatters the result; give at least {FEWEST_TO_HOLD_OUT}"
    # The bytes that ran may be a copy in another format, which has another hash.
    recording = replace(read_ranges(folder / "ranges"), hashes={0: model.hash})
    return recording, judged, [f"Calibrated on {counted(count, 'sample')}, and {how}."]


def _given_ranges(model: Model, ranges: Ranges, scheme: str, *, is_trusted: bool) -> Recording | None:
    if scheme not in SCHEMES_WITH_RANGES:
        return None
    if not ranges:
        raise UsageError(
            f"{scheme} needs ranges; pass --inputs (in Python, samples=) to record them, or --ranges from"
            " `optap calibrate`, or choose weight-only, dynamic or float16"
        )
    if not isinstance(ranges, Recording):
        ranges = read_ranges(ranges if isinstance(ranges, str | os.PathLike) else list(ranges))
    if not ranges.hashes and not is_trusted:
        raise QuantizationError(
            "these ranges do not say which model they come from; keep each file's .optap companion beside it,"
            " record them again, or pass --trust-ranges (in Python, trust_ranges=True) if another tool"
            f" recorded them on {model.name}"
        )
    return ranges


def _ranges_and_masks(
    model: Model, ranges: Recording | None, scheme: str, rule: str, float_io: bool
) -> tuple[dict[TensorKey, Range], set[TensorKey]]:
    if ranges is None:
        return {}, set()
    own = ranges_of_model(model, ranges.ranges(rule), ranges.hashes)
    masked = masked_tensors(ranges, model)
    entries = model.entry_subgraphs
    if not float_io and any(key.position == TensorInfo.INPUT and key.subgraph in entries for key in masked):
        raise QuantizationError(
            f"an input of {model.name} is a mask with huge or infinite values, which {scheme} cannot hold;"
            " keep the inputs and outputs in float"
        )
    return own, masked


def _start_trial(
    sandbox: Sandbox,
    model: Model,
    ranges: dict[TensorKey, Range],
    samples: Sequence[Sample],
    signature: str | None,
) -> list[str]:
    """Give the sandbox the model. Return a sentence for each signature that nothing could be drawn for."""
    arguments = format_of(model).source(), model.name, ranges, samples, signature
    sandbox.hold(Trial, *arguments, True)
    try:
        untried = sandbox.call(Trial.untried_signatures)
    except CrashError:  # drawn inputs may send the float model itself into an endless loop
        sandbox.hold(Trial, *arguments, False)
        try:
            untried = sandbox.call(Trial.untried_signatures)
        except CrashError as error:
            raise QuantizationError(f"the float model {model.name} cannot be run: {error}") from error
    return [
        f"{'The result' if key is None else f'Signature {key!r}'} was loaded but not run, because the float"
        " model takes no drawn inputs; give real ones to check it."
        for key in untried
    ]
