"""Makes a recipe as accurate as was asked: corrects its biases, and keeps the least in float."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from instrument import UsageError
from runtime.comparing.side import Side
from runtime.errors import InputError
from runtime.model.graph import Array, Model
from runtime.model.loading import ModelSource
from runtime.quantization.bias_correction import bias_shifts, guessed_bias_shifts
from runtime.quantization.float_graph import uniquely_named
from runtime.quantization.formats import format_of
from runtime.quantization.judging import Figures, Judge, OnProgress, Sample, Target
from runtime.quantization.probes import drawn
from runtime.quantization.recipe import OperatorId, Recipe
from runtime.quantization.report import OperatorDamage
from runtime.quantization.search import keeping, least_to_keep, ranked_damage, weight_bytes
from runtime.session import Session
from sinks.text import counted

_SAMPLES_FOR_MEANS = 32
_SAMPLES_FOR_GAIN = 64
_MARGIN_STANDARD_ERRORS = 1.5
_MARGIN_DB = 0.5
_MOST_BYTES_TO_RANK_UNASKED = 500 << 20
"""Ranking makes one file for each operator. Without a target, it is left out if they add up to more."""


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


def split(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Return a half to tune on and a half to judge on. They are shuffled, as files are often sorted."""
    shuffled = random.Random(0).sample(list(samples), len(samples))
    return shuffled[0::2], shuffled[1::2]


def tuned(
    model: Model,
    source: ModelSource,
    recipe: Recipe,
    samples: Sequence[Sample],
    *,
    min_same_answers: float | None = None,
    min_sqnr_db: float | None = None,
    signature: str | None = None,
    progress: OnProgress | None = None,
) -> Tuning:
    """Correct the recipe's biases and, given a target, add the least to `keep_float` that reaches it.

    `model` was read from `source`. If the target is out of reach, nothing is added. Without samples,
    the biases are corrected on inputs drawn within the recipe's ranges, and nothing is judged or ranked.
    """
    target, progress = Target(min_same_answers, min_sqnr_db), progress or (lambda *_: None)
    has_target = target != Target(None, None)
    file_format, named = format_of(model), uniquely_named(model)
    operators = [at for at in file_format.quantizable_ids(recipe.scheme) if at not in recipe.keep_float]
    loadable = format_of(named).loadable(source)
    with Session(loadable) as session:
        reference = Side(session, signature)
        if not samples and not has_target:
            made_up = drawn(session, signature, recipe.ranges) if recipe.ranges else []
            return _with_shifts(
                recipe, guessed_bias_shifts(named, reference, made_up, operators, recipe.ranges)
            )
        tuner, examiner = (Judge(loadable, half, file_format.quantize, signature) for half in split(samples))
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
    needs_search = has_target and any(_misses(judge, recipe, target) for judge in (tuner, examiner))
    damage: tuple[OperatorDamage, ...] = ()
    if needs_search or len(operators) * file_format.size_bytes() <= _MOST_BYTES_TO_RANK_UNASKED:
        damage = ranked_damage(model, tuner, recipe, operators, progress)
    kept: list[OperatorId] | None = []
    if needs_search and damage:
        for aim in (_with_margin(target, len(tuner.samples)), target):
            if (kept := least_to_keep(tuner, recipe, damage, weight_bytes(model), aim, progress)) is not None:
                break
    if kept:
        recipe = keeping(recipe, kept)
        names = ", ".join(f"{index} of subgraph {graph}" if graph else str(index) for graph, index in kept)
        notes.append(f"Kept {len(kept)} of {counted(len(operators), 'operator')} in float: {names}.")
    progress(0, 1, "Judging the result")
    held_out = examiner.figures(recipe) if examiner.samples else None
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


def _misses(judge: Judge, recipe: Recipe, target: Target) -> bool:
    figures = judge.figures(recipe)
    if target.same_answers is not None and figures.same_answers is None:
        raise UsageError(
            "this model's outputs are not classes, masks or embeddings, so it has no answers to count;"
            " give the target with --min-sqnr-db, or min_sqnr_db= in Python"
        )
    return not target.is_met_by(figures)


def _with_margin(target: Target, samples: int) -> Target:
    """A search stops at the first lucky result, so it aims a little higher to hold on new samples."""
    same, sqnr_db = target
    return Target(
        None
        if same is None
        else min(1.0, same + _MARGIN_STANDARD_ERRORS * math.sqrt(same * (1 - same) / samples)),
        None if sqnr_db is None else sqnr_db + _MARGIN_DB,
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
