"""Turns a float model and its recorded ranges into a quantized file that is known to run."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from instrument import TensorInfo, TensorKey, UsageError
from runtime.errors import InputError
from runtime.model.graph import Model, OnnxModel
from runtime.model.loading import ModelSource, load_model
from runtime.quantization.errors import CrashError, QuantizationError
from runtime.quantization.formats import format_of
from runtime.quantization.probes import Sample
from runtime.quantization.ranges import Range, ranges_of_model
from runtime.quantization.recipe import SCHEMES, SCHEMES_WITH_RANGES, IntegerShare, Recipe
from runtime.quantization.repairs import Repairs, masked_tensors
from runtime.quantization.sandbox import OnProgress, Sandbox
from runtime.quantization.trial import Trial
from runtime.quantization.tuning import Tuning
from sinks import Recording, read_ranges
from sinks.files import StrPath, refuse_existing, written_atomically

_log = logging.getLogger("optap")

_MOST_SAMPLES = 2000
_MOST_SAMPLE_BYTES = 512 << 20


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
    """False if there was a target and the file is not known to meet it."""


def quantize(
    model: ModelSource | Model,
    ranges: StrPath | Sequence[StrPath] | Recording | None,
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
) -> Path:
    """Write the model, quantized, to the file `out`. Nothing is written unless the result runs.

    `ranges` is one or more recorded files, which only int8 and int16 need. `keep_float` holds the indexes of
    operators to leave as they are, in every subgraph that has such an index.

    The result is tried in another process, on `samples` or else on drawn inputs, and broken operators are
    repaired. Samples also serve to correct biases, and to keep as little in float as reaches the minimums.
    Repairs and a missed target are logged as warnings; `quantize_with_outcome` returns them instead.

    An ONNX model gives an ONNX file, and any other a .tflite file.
    """
    outcome = quantize_with_outcome(
        model,
        ranges,
        out,
        scheme=scheme,
        rule=rule,
        keep_float=keep_float,
        float_io=float_io,
        overwrite=overwrite,
        samples=samples,
        signature=signature,
        min_same_answers=min_same_answers,
        min_sqnr_db=min_sqnr_db,
    )
    for note in outcome.notes:
        _log.info("%s: %s", out, note)
    for repair in outcome.repairs:
        _log.warning("%s: %s", out, repair)
    if not outcome.is_reached:
        _log.warning("%s does not reach the accuracy that was asked for. %s", out, " ".join(outcome.notes))
    return outcome.path


def quantize_with_outcome(
    model: ModelSource | Model,
    ranges: StrPath | Sequence[StrPath] | Recording | None,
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
    progress: OnProgress | None = None,
    sandbox: Sandbox | None = None,
) -> Outcome:
    """Do what `quantize` does, and return what was done instead of logging it.

    `progress(done, total, what)` is called as the work goes on. Calls that share a `sandbox` start its
    process only once.
    """
    if scheme not in SCHEMES:
        raise UsageError(f"there is no scheme {scheme!r}; choose one of {', '.join(SCHEMES)}")
    _check_target(min_same_answers, min_sqnr_db, has_samples=samples is not None)
    refuse_existing(out, overwrite)
    source = model if isinstance(model, Model) else load_model(model)
    format_of(source).check(scheme, float_io)
    if unknown := set(keep_float) - {operator.index for _, operator in source.operators()}:
        raise UsageError(
            f"{source.name} has no operator {min(unknown)} to keep in float; see `optap inspect`"
        )
    own, masked = _ranges_and_masks(source, ranges, scheme, rule, float_io)
    kept = frozenset((graph.index, op.index) for graph, op in source.operators() if op.index in keep_float)
    held = [] if samples is None else _held(samples)
    progress = progress or (lambda *_: None)
    with nullcontext(sandbox) if sandbox else Sandbox() as box:
        progress(0, 1, "Running the float model")
        unchecked = _start_trial(box, source, own, held, signature)
        repairs = Repairs(box, source, Recipe(scheme, own, kept, float_io), progress)
        repairs.keep_masks_in_float(masked)
        quantized, tuning = repairs.sound_file(), None
        if held or own:
            quantized, tuning = repairs.tuned_file(quantized, min_same_answers, min_sqnr_db)
        share = box.call(Trial.integer_share, quantized.content)
    with written_atomically(out, overwrite=overwrite) as draft:
        draft.write_bytes(quantized.content)
    notes = (*quantized.notes, *(tuning.notes if tuning else ()))
    is_reached = (min_same_answers is None and min_sqnr_db is None) or bool(tuning and tuning.is_reached)
    return Outcome(Path(out), repairs.recipe, (*repairs.notes, *unchecked), notes, share, tuning, is_reached)


def _check_target(min_same_answers: float | None, min_sqnr_db: float | None, *, has_samples: bool) -> None:
    if min_same_answers is not None and not 0 <= min_same_answers <= 1:
        raise UsageError(f"the least share of same answers must be from 0 to 1, not {min_same_answers:g}")
    if min_sqnr_db is not None and not math.isfinite(min_sqnr_db):
        raise UsageError(f"the least SQNR must be a number of decibels, not {min_sqnr_db:g}")
    if not has_samples and (min_same_answers is not None or min_sqnr_db is not None):
        raise UsageError(
            "an accuracy target needs samples to measure on; pass --inputs, or samples= in Python"
        )


def _ranges_and_masks(
    model: Model,
    ranges: StrPath | Sequence[StrPath] | Recording | None,
    scheme: str,
    rule: str,
    float_io: bool,
) -> tuple[dict[TensorKey, Range], set[TensorKey]]:
    if scheme not in SCHEMES_WITH_RANGES:
        return {}, set()
    if not ranges:
        raise UsageError(
            f"{scheme} needs ranges; record them with `optap calibrate`,"
            " or choose weight-only, dynamic or float16"
        )
    if not isinstance(ranges, Recording):
        ranges = read_ranges(ranges if isinstance(ranges, str | os.PathLike) else list(ranges))
    own = ranges_of_model(model, ranges.ranges(rule), ranges.hashes)
    masked = masked_tensors(ranges, model)
    entries = model.entry_subgraphs
    if not float_io and any(key.position == TensorInfo.INPUT and key.subgraph in entries for key in masked):
        raise QuantizationError(
            f"an input of {model.name} is a mask with huge or infinite values, which {scheme} cannot hold;"
            " keep the inputs and outputs in float"
        )
    return own, masked


def _held(samples: Iterable[Sample]) -> list[Sample]:
    """Copy the first samples, since there may be no end to them, and an iterator may reuse its arrays."""
    held: list[Sample] = []
    size_bytes = 0
    for sample in samples:
        held.append([array.copy() if isinstance(array, np.ndarray) else array for array in sample])
        size_bytes += sum(np.asarray(array).nbytes for array in held[-1])
        if len(held) == _MOST_SAMPLES or size_bytes > _MOST_SAMPLE_BYTES:
            break
    if not held:
        raise InputError("there are no samples to quantize with; an iterator gives its samples only once")
    return held


def _start_trial(
    sandbox: Sandbox,
    model: Model,
    ranges: dict[TensorKey, Range],
    samples: list[Sample],
    signature: str | None,
) -> list[str]:
    """Give the sandbox the model. Return a sentence for each signature that nothing could be drawn for."""
    content: ModelSource = b""
    if isinstance(model, OnnxModel):
        content = model.file.path if model.file.path and model.file.data_files else model.file.read()
    arguments = format_of(model).loadable(content), model.name, ranges, samples, signature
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
