"""Turns a float model and its ranges into a quantized file, repairing the recipe until the file is sound."""

from __future__ import annotations

import logging
import math
import os
import tempfile
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from instrument import TensorInfo, TensorKey, UsageError
from runtime.calibration import calibrate
from runtime.comparing.side import Sample
from runtime.comparing.timing import OnProgress
from runtime.errors import AccuracyError, InferenceError, ModelError
from runtime.model.foreign import refuse_misnamed
from runtime.model.graph import Model, OnnxModel
from runtime.model.loading import ModelSource, load_model
from runtime.quantization.accuracy import NO_TARGET, Target, Tuning
from runtime.quantization.formats import format_of, source_of
from runtime.quantization.held_samples import FEWEST_TO_HOLD_OUT, divided, held
from runtime.quantization.joins import uneven_joins
from runtime.quantization.recipe import (
    SCHEMES,
    SCHEMES_WITH_RANGES,
    CrashError,
    IntegerShare,
    OperatorId,
    QuantizationError,
    Quantized,
    Range,
    Recipe,
    keyed_tensors,
    ranges_of_model,
)
from runtime.quantization.sandbox import Sandbox
from runtime.quantization.trial import BrokenFileError, Error, Suspect, Trial
from runtime.quantization.verification import Report
from runtime.session import Session
from sinks import Recording, read_ranges
from sinks.files import StrPath, refuse_existing, rejected_path, written_atomically
from sinks.text import counted

_MASKED_SHARE_OF_RUNS = 0.1
"""In fewer runs than this, a huge value is taken for a bad sample."""
_LONGEST_CAUSE, _MOST_NAMED = 200, 8

_log = logging.getLogger("optap")
_NOT_FOR_MICRO = (
    "Do not run this file on TFLite Micro, which gives garbage for weight-only files; use int8 there."
)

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


def quantize(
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
) -> Path:
    """Write the model, quantized, to the file `out`. Nothing is written unless the result runs.

    `ranges` is one or more recorded files, which only int8 and int16 need. If it is None, they are recorded
    on some of the `samples`. Ranges that do not name their model are taken only with `trust_ranges`.
    `keep_float` holds the indexes of operators to leave as they are, in every subgraph that has such a one.

    The result is tried in another process, on `samples` or else on drawn inputs, and broken operators are
    repaired. Repairs are logged as warnings; `quantize_with_outcome` returns them instead.

    Samples also serve to correct biases, and to keep as little in float as reaches the minimums, which are
    90% same answers and 10 dB by default. If the result misses them, `out` stays as it was, and
    AccuracyError names the file that holds the attempt.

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
        trust_ranges=trust_ranges,
    )
    for note in outcome.notes:
        _log.info("%s: %s", out, note)
    for repair in outcome.repairs:
        _log.warning("%s: %s", out, repair)
    return outcome.path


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
    """Do what `quantize` does, and return what was done instead of logging it.

    `progress(done, total, what)` is called as the work goes on. Calls that share a `sandbox` start its
    process only once.
    """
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
        repairs = _Repairs(box, source, Recipe(scheme, own, kept, float_io), progress)
        repairs.keep_masks_in_float(masked)
        repairs.keep_joins_in_float(is_judged=bool(judged))
        quantized, tuning = repairs.sound_file(), None
        if judged or own:
            quantized, tuning = repairs.tuned_file(quantized, target)
        share = box.call(Trial.integer_share, quantized.content)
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

    with Session(source_of(model)) as session:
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
    masked = _masked_tensors(ranges, model)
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
    arguments = source_of(model), model.name, ranges, samples, signature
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


def _masked_tensors(recording: Recording, model: Model) -> set[TensorKey]:
    """Return the tensors that regularly held an attention mask's values, which their ranges leave out."""
    position = next((at for at, hash in recording.hashes.items() if hash == model.hash), 0)
    rows = [row for row in recording.exclusions if row.key.model == position]
    spoiled = {row.run for row in rows if row.nans}
    runs = Counter(row.key._replace(model=0) for row in rows if row.run not in spoiled)
    return {key for key, count in runs.items() if count > _MASKED_SHARE_OF_RUNS * recording.runs}


class _Repairs:
    """Drives a sandbox that holds a Trial. `recipe` is the one reached so far, and `notes` say why."""

    def __init__(self, sandbox: Sandbox, model: Model, recipe: Recipe, progress: OnProgress) -> None:
        self.recipe = recipe
        self.notes: list[str] = []
        self._sandbox, self._model, self._progress = sandbox, model, progress
        self._operators = {(graph.index, op.index): (graph, op) for graph, op in model.operators()}
        self._keys = {tensor: key for key, tensor in keyed_tensors(model)}
        self._quantizable = sandbox.call(Trial.quantizable_ids, recipe.scheme)
        self._cleared: set[tuple[OperatorId, str]] = set()

    def keep_masks_in_float(self, masked: Collection[TensorKey]) -> None:
        """No integer scale holds both a mask and the scores beside it."""
        places = [place for place in self._quantized() if any(key in masked for key in self._ends(place))]
        if places:
            self._keep(places, "no integer range holds the infinite or huge mask values there")

    def keep_joins_in_float(self, *, is_judged: bool) -> None:
        """`is_judged` says whether samples will show what an integer output loses."""
        for join in uneven_joins(self._model, self.recipe.ranges, self.recipe.scheme):
            reason = f"a join's parts differ {join.ratio:,.0f} times in range, so they cannot share one scale"
            if join.reaches_output and not self.recipe.float_io and not is_judged:
                raise QuantizationError(
                    f"in an output of {self._model.name}, {reason}; keep the inputs and outputs in float,"
                    " or pass --inputs to have the result judged"
                )
            if set(join.operators) & set(self._quantized()):
                self._keep([place for place in join.operators if place not in self.recipe.keep_float], reason)

    def sound_file(self) -> Quantized:
        """Repair until nothing is left to repair. Raise if no choice of float operators gives a file."""
        while True:
            self._progress(0, 1, "Checking the result")
            try:
                quantized, suspects = self._sandbox.call(Trial.verdict, self.recipe)
            except (BrokenFileError, CrashError) as error:
                self._isolate_failure(str(error))
                continue
            before = self.recipe
            for done, suspect in enumerate(suspects):
                self._progress(done, len(suspects), "Checking noisy operators")
                self._examine(suspect, may_presume=self.recipe is before)
            if self.recipe is before:
                return quantized

    def tuned_file(self, untuned: Quantized, target: Target) -> tuple[Quantized, Tuning | None]:
        """Tune the repaired recipe. If that crashes, or its file does not run, keep the file that does."""
        try:
            tuning = self._sandbox.call(Trial.tuning, self.recipe, target, progress=self._progress)
            quantized = self._sandbox.call(Trial.running_file, tuning.recipe)
        except (BrokenFileError, CrashError, InferenceError, ModelError) as error:
            self.notes.append(f"The result is not tuned, because a variant of it failed ({error}).")
            return untuned, None
        self.recipe = tuning.recipe
        return quantized, tuning

    def _isolate_failure(self, cause: str) -> None:
        """Find by bisection the first operator that cannot be quantized along with those before it."""
        places = self._quantized()

        def fails(count: int) -> bool:
            self._progress(count, len(places), "Looking for the operator that fails")
            try:
                self._sandbox.call(Trial.running_file, self._only(places[:count]))
            except (BrokenFileError, CrashError):
                return True
            except QuantizationError:
                if count:  # a format may refuse to quantize nothing
                    raise
            return False

        if not places or fails(0):
            raise QuantizationError(
                f"no {self.recipe.scheme} form of {self._model.name} works, whichever operators stay in float"
                f" ({cause}); try another scheme"
                + ("" if self.recipe.float_io else ", or float inputs and outputs")
            )
        count = bisect_left(range(len(places)), True, lo=1, key=fails)
        self._keep([places[count - 1]], f"the quantized form failed ({cause[:_LONGEST_CAUSE]})")

    def _examine(self, suspect: Suspect, *, may_presume: bool) -> None:
        """Quantize each possible cause alone, so that it inherits no noise, and repair those that do harm."""
        before, quantized = self.recipe, set(self._quantized())
        places = [place for place in suspect.operators if place in quantized]
        for place, error in self._harmful(places, suspect.tensor):
            # Inside a branch or loop, all that follows an operator may magnify its ordinary noise.
            is_seen_from_afar = place[0] != suspect.operators[0][0]
            if (error.is_garbage or not is_seen_from_afar) and not self._widen(place, suspect.tensor):
                self._keep([place], f"quantized alone, it left {suspect.tensor!r} at {error.sqnr_db:.0f} dB")
        # Some faults show only among quantized neighbours, such as a conversion that is missing.
        if self.recipe is before and may_presume and suspect.is_garbage and places:
            among = self._error(self.recipe, suspect.tensor)
            if among and among.is_faulty:
                self._keep(
                    places[:1], f"from sound inputs it left {suspect.tensor!r} at {among.sqnr_db:.0f} dB"
                )

    def _harmful(self, places: list[OperatorId], tensor: str) -> list[tuple[OperatorId, Error]]:
        """Return those that ruin the tensor alone. A group that does no harm together is cleared at once."""
        places = [place for place in places if (place, tensor) not in self._cleared]
        error = self._error(self._only(places), tensor) if places else None
        is_faulty = bool(error and error.is_faulty)
        if len(places) > 1 and (is_faulty or error is None):
            half = len(places) // 2
            return self._harmful(places[:half], tensor) + self._harmful(places[half:], tensor)
        if error and is_faulty:
            return [(places[0], error)]
        self._cleared.update((place, tensor) for place in places)
        return []

    def _widen(self, place: OperatorId, tensor: str) -> bool:
        """Try its neighbour's range for a tensor that was always zero, whose scale is too fine for a bias."""
        ranges = {key: self.recipe.ranges[key] for key in self._ends(place) if key in self.recipe.ranges}
        empty = [key for key, bounds in ranges.items() if not any(bounds)]
        if len(empty) in (0, len(ranges)):
            return False
        limit = max(abs(end) for bounds in ranges.values() for end in bounds)
        wider = {**self.recipe.ranges, **dict.fromkeys(empty, (-limit, limit))}
        error = self._error(replace(self._only([place]), ranges=wider), tensor)
        if error is None or error.is_faulty:
            return False
        self.recipe = replace(self.recipe, ranges=wider)
        self.notes.append(
            f"Widened to ±{limit:.3g} the range of an all-zero tensor of operator {self._name(place)}."
        )
        return True

    def _error(self, recipe: Recipe, tensor: str) -> Error | None:
        try:
            return self._sandbox.call(Trial.error_without_clipping, recipe, tensor)
        except QuantizationError:  # this variant is only a measurement, and is never written
            return None

    def _quantized(self) -> list[OperatorId]:
        return [place for place in self._quantizable if place not in self.recipe.keep_float]

    def _only(self, places: Iterable[OperatorId]) -> Recipe:
        others = frozenset(self._quantizable).difference(places)
        return replace(self.recipe, keep_float=self.recipe.keep_float | others)

    def _ends(self, place: OperatorId) -> list[TensorKey]:
        """Return the keys of the computed tensors that an operator reads and writes."""
        graph, operator = self._operators[place]
        tensors = (graph.tensors[i] for i in (*operator.inputs, *operator.outputs) if i >= 0)
        return [self._keys[tensor] for tensor in tensors if tensor in self._keys]

    def _keep(self, places: Sequence[OperatorId], reason: str) -> None:
        self.recipe = replace(self.recipe, keep_float=self.recipe.keep_float.union(places))
        names = ", ".join(map(self._name, places[:_MOST_NAMED]))
        names += f" and {len(places) - _MOST_NAMED} more" * (len(places) > _MOST_NAMED)
        self.notes.append(f"Kept operator{'s' * (len(places) > 1)} {names} in float: {reason}.")

    def _name(self, place: OperatorId) -> str:
        graph, operator = self._operators[place]
        return f"{operator.index} ({operator.type})" + (f" of subgraph {graph.index}" if graph.index else "")
