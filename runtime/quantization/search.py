"""Ranks operators by the damage that each does alone, and finds the least to keep in float."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from runtime.model.graph import Model
from runtime.quantization.judging import Judge, OnProgress, Target
from runtime.quantization.recipe import OperatorId, Recipe
from runtime.quantization.report import OperatorDamage

_RANKING_SAMPLES = 16
_MOST_TRIES_TO_RETURN = 24


def keeping(recipe: Recipe, operators: Collection[OperatorId]) -> Recipe:
    """Return the recipe with these operators in float too, where their biases need no correction."""
    shifts = {place: shift for place, shift in recipe.bias_shifts.items() if place not in operators}
    return replace(recipe, keep_float=recipe.keep_float.union(operators), bias_shifts=shifts)


def ranked_damage(
    model: Model, judge: Judge, recipe: Recipe, operators: Sequence[OperatorId], progress: OnProgress
) -> tuple[OperatorDamage, ...]:
    """Quantize each operator alone and measure the model's outputs. The most damaging comes first."""
    named = {(g.index, op.index): (op.type, g.operator_name(op)) for g, op in model.operators()}
    rows = []
    for done, place in enumerate(operators):
        progress(done, len(operators), "Measuring each operator alone")
        alone = replace(keeping(recipe, set(operators) - {place}), float_io=True)
        rows.append(OperatorDamage(*place, *named[place], judge.figures(alone, _RANKING_SAMPLES).sqnr_db))
    return tuple(sorted(rows, key=lambda row: row.sqnr_db))


def weight_bytes(model: Model) -> dict[OperatorId, int]:
    """Return the size of the real-valued weights that each operator reads."""
    return {
        (graph.index, operator.index): sum(
            tensor.size_bytes
            for tensor in map(graph.stored_input, operator.inputs)
            if tensor and "float" in tensor.element_type and len(tensor.shape) > 1
        )
        for graph, operator in model.operators()
    }


def least_to_keep(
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
        return target.is_met_by(judge.figures(keeping(recipe, kept)))

    count = bisect_left(range(len(order) + 1), True, key=lambda count: suffices(order[:count]))
    if count > len(order):
        return None
    kept = order[:count]
    for place in sorted(kept[-2::-1], key=lambda place: -sizes_bytes[place])[:_MOST_TRIES_TO_RETURN]:
        if suffices(rest := [other for other in kept if other != place]):
            kept = rest
    return sorted(kept)
