"""Pairs the models, runs and operators of one log with those of another."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from difflib import SequenceMatcher

from sinks.analysis.diff.reservoir import Description, Kind, ModelRuns, Operator, Sample
from sinks.analysis.diff.whole_runs import MIN_RUNS
from sinks.analysis.identity import ModelIdentity

Operators = dict[Operator, Description]

_VARIANT = re.compile(r" \(.*?\)")
"""Matches a delegate kernel's layout and precision, as in "Convolution (NHWC, F32) IGEMM"."""


def match_models(
    before: Iterable[ModelIdentity], after: Iterable[ModelIdentity]
) -> dict[ModelIdentity, ModelIdentity]:
    """Map later models to earlier ones by hash, then by name, then in order if equally many remain."""
    old, new = (sorted(side, key=lambda model: model.number or 0) for side in (before, after))
    pairs = {}
    for attribute in ("hash", "name"):
        for model in list(new):
            value = getattr(model, attribute)
            if twin := next((other for other in old if value and getattr(other, attribute) == value), None):
                pairs[model] = twin
                old.remove(twin)
                new.remove(model)
    return pairs | dict(zip(new, old, strict=True)) if len(old) == len(new) else pairs


def match_kinds(
    model: ModelIdentity, old: ModelRuns, new: ModelRuns, notes: list[str]
) -> tuple[list[Kind], bool]:
    """Return the kinds of run whose operators can be compared, and whether more runs would give any.

    What stands in the way is added to `notes`.
    """
    old_plans, new_plans = ({kind.plan for kind in side.samples} for side in (old, new))
    if old_plans != new_plans:
        listed = [
            ", ".join(sorted(p or "unnamed" for p in plans)) or "none" for plans in (old_plans, new_plans)
        ]
        notes.append(
            f"The plans that timed the operators of {model.name} differ: {listed[0]} before, "
            f"{listed[1]} after. The operators of one plan are never compared with those of another."
        )
    kinds = []
    for plan in sorted(old_plans & new_plans):
        warm, cold = (
            [side.samples.get(Kind(plan, is_cold), Sample()).offered_runs for side in (old, new)]
            for is_cold in (False, True)
        )
        title = f"{model.name} ({plan} plan)" if plan else model.name
        if min(warm) >= MIN_RUNS:
            kinds.append(Kind(plan))
        elif min(cold) >= MIN_RUNS:
            kinds.append(Kind(plan, is_cold=True))
            notes.append(f"{title} has too few warm runs, so cold runs are compared with cold.")
        else:
            caveat = " Cold runs are never compared with warm ones." if max(cold) >= MIN_RUNS else ""
            notes.append(
                f"Too few runs to tell for the operators of {title}: {warm[0]:,} warm runs before and "
                f"{warm[1]:,} after, and each side needs {MIN_RUNS}.{caveat}"
            )
    return kinds, bool(old_plans & new_plans) and not kinds


def match_operators(before: Operators, after: Operators) -> dict[Operator, Operator]:
    """Map later operators to earlier ones by unique name, then by type and shape, then by type alone."""
    if before == after:
        return {operator: operator for operator in after}
    old_names, new_names = _by_unique_name(before), _by_unique_name(after)
    pairs = {new_names[name]: old_names[name] for name in new_names.keys() & old_names.keys()}
    signatures: list[Callable[[Operator, Operators], Hashable]] = [
        lambda operator, side: (operator.phase, operator.type, side[operator].output_shapes),
        lambda operator, side: (operator.phase, _VARIANT.sub("", operator.type)),
    ]
    for signature in signatures:
        old, new = _without(before, pairs.values()), _without(after, pairs)
        aligner = SequenceMatcher(
            None, [signature(op, before) for op in old], [signature(op, after) for op in new], autojunk=False
        )
        for old_start, new_start, size in aligner.get_matching_blocks():
            pairs |= {new[new_start + step]: old[old_start + step] for step in range(size)}
    return {operator: pairs[operator] for operator in after if operator in pairs}


def _by_unique_name(operators: Operators) -> dict[tuple[str, str, str], Operator]:
    names = {op: (about.name, op.phase, op.type) for op, about in operators.items() if about.name}
    counts = Counter(names.values())
    return {name: operator for operator, name in names.items() if counts[name] == 1}


def _without(operators: Operators, taken: Iterable[Operator]) -> list[Operator]:
    left = operators.keys() - set(taken)
    return [operator for operator in operators if operator in left]
