"""Makes a recipe as accurate as was asked: corrects its biases, and keeps the least in float."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from instrument import UsageError
from runtime.comparing.answers import SQNR_LIMIT_DB, Closeness, Floors
from runtime.comparing.side import Sample, Side
from runtime.comparing.timing import OnProgress
from runtime.engines.answers import are_finite
from runtime.errors import InputError
from runtime.model.graph import Array, Model
from runtime.model.loading import ModelSource
from runtime.quantization.bias_correction import bias_shifts, guessed_bias_shifts
from runtime.quantization.formats import format_of
from runtime.quantization.recipe import OperatorId, Quantized, Recipe, operator_numbers, uniquely_named
from runtime.quantization.samples import drawn, picked, split
from runtime.quantization.verification import OperatorDamage, Report
from runtime.session import Session
from sinks.text import counted

_MOST_ANSWER_BYTES = 256 << 20

_FLOORS = Floors(cosine=0.97, same_answers=0.9, sqnr_db=10.0)
"""Below these a result is of no use, unless the user says so."""

_RANKING_SAMPLES = 16
_MOST_TRIES_TO_RETURN = 24

_SAMPLES_FOR_MEANS = 32
_SAMPLES_FOR_GAIN = 64
_MARGIN_STANDARD_ERRORS = 1.5
_MARGIN_DB = 0.5
_MOST_BYTES_TO_RANK_UNASKED = 500 << 20
"""Ranking makes one file for each operator. Without a target, it is left out if they add up to more."""


class Figures(NamedTuple):
    """How close a variant is to the float model, in the terms of a Report."""

    samples: int
    same_answers: float | None
    sqnr_db: float

    def __str__(self) -> str:
        same = "" if self.same_answers is None else f"{self.same_answers:.1%} same answers and "
        return f"{same}an output SQNR of {self.sqnr_db:.1f} dB"


class Target(NamedTuple):
    """The least that the user accepts. None leaves that measure to its floor."""

    same_answers: float | None = None
    sqnr_db: float | None = None

    def is_met_by(self, figures: Figures | Report) -> bool:
        pairs = (self.same_answers, figures.same_answers), (self.sqnr_db, figures.sqnr_db)
        return all(least is None or got is None or got >= least for least, got in pairs)

    def shortfall(self, closeness: Closeness) -> str:
        """Return what misses the target, or a floor that the target does not replace, or an empty text."""
        figures, (same_answers, sqnr_db) = _figures(closeness), self.with_floors()
        floors = Floors(_FLOORS.cosine if self.same_answers is None else -1, same_answers, sqnr_db)
        missed = floors.shortfall(closeness, may_reshape=True)
        return missed or ("" if self.is_met_by(figures) else f"it has only {figures}")

    def with_floors(self) -> tuple[float, float]:
        same_answers, sqnr_db = self
        return (
            _FLOORS.same_answers if same_answers is None else same_answers,
            _FLOORS.sqnr_db or 0 if sqnr_db is None else sqnr_db,
        )

    def is_possible(self) -> bool:
        """Tell whether the float model itself would meet it."""
        return self.is_met_by(Figures(0, 1.0, SQNR_LIMIT_DB))


NO_TARGET = Target()


class Judge:
    """Keeps the float model's answers to some samples, but for those with NaN or infinity.

    Each pass over the samples has a session of its own, so that a model with state always starts alike.
    """

    def __init__(
        self,
        source: ModelSource,
        samples: Sequence[Sample],
        quantize: Callable[[Recipe], Quantized],
        signature: str | None,
    ) -> None:
        self._quantize, self._signature = quantize, signature
        positions = []
        self._expected: list[list[Array]] = []
        size_bytes = 0
        with Session(source) as session:
            reference = Side(session, signature)
            self._names = reference.names()
            for position, sample in enumerate(samples):
                expected = reference.answer(sample)
                if are_finite([*sample, *expected]):
                    positions.append(position)
                    self._expected.append(expected)
                    size_bytes += sum(array.nbytes for array in expected)
                if size_bytes > _MOST_ANSWER_BYTES:
                    break
        self.samples = picked(samples, positions)

    def figures(self, recipe: Recipe, most_samples: int | None = None) -> Figures:
        return _figures(self.closeness(recipe, most_samples))

    def closeness(self, recipe: Recipe, most_samples: int | None = None) -> Closeness:
        closeness = Closeness(*self._names)
        with Session(self._quantize(recipe).content) as session:
            candidate = Side(session, self._signature)
            for sample, expected in zip(self.samples[:most_samples], self._expected, strict=False):
                closeness.add(sample, expected, candidate.answer(sample))
        return closeness


def _figures(closeness: Closeness) -> Figures:
    return Figures(closeness.samples, closeness.worst_answers()[0], closeness.sqnr_db())


@dataclass(frozen=True)
class Tuning:
    """A tuned recipe, and how it did on samples that tuning did not use."""

    recipe: Recipe
    notes: tuple[str, ...] = ()
    is_reached: bool = True
    """False if there was a target and `held_out` misses it."""
    held_out: Figures | None = None
    """None if there was no sample to hold out."""
    damage: tuple[OperatorDamage, ...] = ()
    """The operators that `recipe` quantizes, the most damaging first."""


def tuned(
    model: Model,
    recipe: Recipe,
    samples: Sequence[Sample],
    target: Target = NO_TARGET,
    *,
    signature: str | None = None,
    progress: OnProgress | None = None,
) -> Tuning:
    """Correct the recipe's biases, and add the least to `keep_float` that reaches the target and the floors.

    If the target is out of reach, nothing is added. Without samples, the biases are corrected on
    inputs drawn within the recipe's ranges, and nothing is judged or ranked.
    """
    has_target, progress = target != NO_TARGET, progress or (lambda *_: None)
    file_format, named = format_of(model), uniquely_named(model)
    operators = [at for at in file_format.quantizable_ids(recipe.scheme) if at not in recipe.keep_float]
    source = format_of(named).source()
    with Session(source) as session:
        reference = Side(session, signature)
        if not samples and not has_target:
            made_up = drawn(session, signature, recipe.ranges) if recipe.ranges else []
            return _with_shifts(
                recipe, guessed_bias_shifts(named, reference, made_up, operators, recipe.ranges)
            )
        tuner, examiner = (Judge(source, half, file_format.quantize, signature) for half in split(samples))
        if has_target and not (tuner.samples and examiner.samples):
            raise InputError(
                "there are too few samples free of NaN and infinity to search on some and judge on others;"
                " give a few hundred"
            )
        if not tuner.samples:
            return Tuning(recipe)
        progress(0, 1, "Correcting biases")
        corrected = _corrected(named, reference, tuner, recipe, operators)
    recipe, notes = corrected.recipe, list(corrected.notes)
    halves = [judge.closeness(recipe) for judge in (tuner, examiner)] if examiner.samples else []
    needs_search = any(_misses(closeness, target) for closeness in halves)
    damage: tuple[OperatorDamage, ...] = ()
    if needs_search or len(operators) * file_format.size_bytes() <= _MOST_BYTES_TO_RANK_UNASKED:
        damage = _ranked_damage(model, tuner, recipe, operators, progress)
    kept: list[OperatorId] | None = []
    if needs_search and damage:
        for aim in dict.fromkeys((_with_margin(target, halves[0]), target)):
            if (
                kept := _least_to_keep(tuner, recipe, damage, _weight_bytes(model), aim, progress)
            ) is not None:
                break
    if kept:
        recipe = _keeping(recipe, kept)
        names = ", ".join(operator_numbers(kept))
        notes.append(f"Kept {len(kept)} of {counted(len(operators), 'operator')} in float: {names}.")
    progress(0, 1, "Judging the result")
    held_out = examiner.figures(recipe) if kept else _figures(halves[1]) if halves else None
    is_reached = held_out is None or target.is_met_by(held_out)
    if has_target and held_out:
        notes.append(_verdict(held_out, is_reached, is_out_of_reach=kept is None))
    damage = tuple(row for row in damage if (row.subgraph, row.index) not in recipe.keep_float)
    return Tuning(recipe, tuple(notes), is_reached, held_out, damage)


def _with_shifts(recipe: Recipe, shifts: Mapping[OperatorId, Array]) -> Tuning:
    notes = (f"Corrected the biases of {counted(len(shifts), 'operator')}.",) if shifts else ()
    return Tuning(replace(recipe, bias_shifts=shifts), notes)


def _corrected(
    model: Model, reference: Side, judge: Judge, recipe: Recipe, operators: Sequence[OperatorId]
) -> Tuning:
    """Correct the recipe's biases, if that brings its outputs closer to float."""
    samples = [] if recipe.scheme == "float16" else judge.samples[:_SAMPLES_FOR_MEANS]
    corrected = _with_shifts(recipe, bias_shifts(model, reference, samples, operators, recipe.scheme))
    if not corrected.recipe.bias_shifts:
        return Tuning(recipe)
    before, after = (judge.figures(each, _SAMPLES_FOR_GAIN) for each in (recipe, corrected.recipe))
    return corrected if after.sqnr_db > before.sqnr_db else Tuning(recipe)


def _misses(closeness: Closeness, target: Target) -> bool:
    if target.same_answers is not None and not any(output.reading.kind for output in closeness.noises):
        raise UsageError(
            "this model's outputs are not classes, detections, masks or embeddings, so it has no answers to"
            " count; give the target with --min-sqnr-db, or min_sqnr_db= in Python"
        )
    return bool(target.shortfall(closeness))


def _with_margin(target: Target, closeness: Closeness) -> Target:
    """A search stops at the first lucky result, so it aims a little higher to hold on new samples."""
    same, sqnr_db = target.with_floors()
    margin = _MARGIN_STANDARD_ERRORS * math.sqrt(same * (1 - same) / closeness.samples)
    # Asking for a share or an SQNR is stricter than their floors for embeddings and for changing shapes.
    keeps_floor = closeness.cosine() is not None and target.same_answers is None
    is_reshaped = target.sqnr_db is None and any(output.reshaped for output in closeness.noises)
    return Target(
        None if keeps_floor else min(1.0, same + margin), None if is_reshaped else sqnr_db + _MARGIN_DB
    )


def _verdict(held_out: Figures, is_reached: bool, *, is_out_of_reach: bool) -> str:
    found = f"on {counted(held_out.samples, 'sample')} that tuning did not use, the result has {held_out}"
    if is_reached:
        return f"The target is reached: {found}."
    if is_out_of_reach:
        return (
            f"The target is out of reach unless all weights stay in float, so none were kept: {found}."
            " Lower the target, or try the scheme int16 or float16."
        )
    return f"The target is not reached: {found}. Give more samples, or ask for a little more than you need."


def _keeping(recipe: Recipe, operators: Collection[OperatorId]) -> Recipe:
    """Return the recipe with these operators in float too, where their biases need no correction."""
    shifts = {place: shift for place, shift in recipe.bias_shifts.items() if place not in operators}
    return replace(recipe, keep_float=recipe.keep_float.union(operators), bias_shifts=shifts)


def _ranked_damage(
    model: Model, judge: Judge, recipe: Recipe, operators: Sequence[OperatorId], progress: OnProgress
) -> tuple[OperatorDamage, ...]:
    """Quantize each operator alone and measure the model's outputs. The most damaging comes first."""
    named = {(g.index, op.index): (op.type, g.operator_name(op)) for g, op in model.operators()}
    rows = []
    for done, place in enumerate(operators):
        progress(done, len(operators), "Measuring each operator alone")
        alone = replace(_keeping(recipe, set(operators) - {place}), float_io=True)
        rows.append(OperatorDamage(*place, *named[place], judge.figures(alone, _RANKING_SAMPLES).sqnr_db))
    return tuple(sorted(rows, key=lambda row: row.sqnr_db))


def _weight_bytes(model: Model) -> dict[OperatorId, int]:
    """Return the size of the real-valued weights that each operator reads."""
    return {
        (graph.index, operator.index): sum(
            tensor.size_bytes
            for tensor in map(graph.stored_input, operator.inputs)
            if tensor and "float" in tensor.element_type and len(tensor.shape) > 1
        )
        for graph, operator in model.operators()
    }


def _least_to_keep(
    judge: Judge,
    recipe: Recipe,
    damage: Sequence[OperatorDamage],
    sizes_bytes: Mapping[OperatorId, int],
    target: Target,
    progress: OnProgress,
) -> list[OperatorId] | None:
    """Return operators that meet the target when kept in float, or None if that takes all the weights.

    They are taken in the order of damage over cost. Then those that prove needless go back, dearest first.
    """
    noise = {(row.subgraph, row.index): 10 ** (-row.sqnr_db / 10) for row in damage}
    # A float operator costs time as well as space, so even one without weights has a price.
    base_cost = 1 + sum(sizes_bytes[place] for place in noise) / len(noise) / 2
    order = sorted(noise, key=lambda place: -noise[place] / (base_cost + sizes_bytes[place]))
    last = next((place for place in reversed(order) if sizes_bytes[place]), order[-1])
    order.remove(last)
    tries, most_tries = 0, 1 + len(order).bit_length() + min(len(order), _MOST_TRIES_TO_RETURN)

    def suffices(kept: Collection[OperatorId]) -> bool:
        nonlocal tries
        progress(tries, most_tries, "Searching for the least to keep in float")
        tries += 1
        return not target.shortfall(judge.closeness(_keeping(recipe, kept)))

    count = bisect_left(range(len(order) + 1), True, key=lambda count: suffices(order[:count]))
    if count > len(order):
        return None
    kept = order[:count]
    for place in sorted(kept[-2::-1], key=lambda place: -sizes_bytes[place])[:_MOST_TRIES_TO_RETURN]:
        if suffices(rest := [other for other in kept if other != place]):
            kept = rest
    return sorted(kept)
