"""Which operators became slower or faster between two logs. docs/diff.md explains the method."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from instrument import UsageError
from sinks.analysis.diff.matching import match_models, match_operators
from sinks.analysis.diff.reservoir import ModelSamples, Operator, Sample, sample_runs
from sinks.analysis.diff.shifts import holm, measure_shifts
from sinks.analysis.identity import ModelIdentity
from sinks.analysis.result import Result
from sinks.analysis.summary.notes import differing_settings
from sinks.arrow.catalog import Row
from sinks.arrow.reader import Logs

_log = logging.getLogger("optap")

MIN_RUNS = 20

_SIGNIFICANCE = 0.01
_MIN_TICKS = 2
_SMALL_SHARE = 0.045
_NOTABLE_MACHINE_RATIO = 1.05

_TEXT, _INT, _REAL = pa.string(), pa.int64(), pa.float64()
_PLACE = {"model": _INT, "plan": _TEXT, "subgraph": _INT, "index": _INT}
_PLACE |= {"phase": _TEXT, "type": _TEXT, "name": _TEXT}
_MATCHED = pa.schema(
    _PLACE
    | {"before_index": _INT, "before_median_ns": _INT, "after_median_ns": _INT}
    | {"ratio": _REAL, "lost_per_run_ns": _INT, "p_value": _REAL}
)
_UNMATCHED = pa.schema({"side": _TEXT, **_PLACE, "median_ns": _INT})


@dataclass(frozen=True)
class Diff(Result):
    """The result of `diff`. Operators are named as in the later log; `ratio` discounts machine speed."""

    regressions: pa.Table
    """The operators that became slower, ordered by time lost per run, worst first."""
    improvements: pa.Table
    operators: pa.Table
    """Every operator that was matched between the logs."""
    unmatched: pa.Table
    """Operators that ran on one `side` only: "before" or "after"."""
    machine_ratio: float | None
    """The slowdown shared by all operators (after / before), or None if it cannot be measured."""
    is_conclusive: bool
    """Whether every model that the logs share had enough comparable runs."""
    notes: tuple[str, ...]


def diff(before: Logs, after: Logs, *, min_effect: float = 0.10, min_share: float = 0.008) -> Diff:
    """Compare the successful runs of two logs, plan by plan, and warm with warm.

    An operator is reported if its change is significant, is at least `min_effect` of its own time, and
    is at least `min_share` of all operators' time in a run, or twice that for a small operator.
    """
    if not (0 < min_effect < math.inf and 0 <= min_share <= 1):
        raise UsageError("min_effect must be above 0 and min_share from 0 to 1; 0.1 means 10%")
    if min_effect >= 1:
        _log.warning(
            "the minimum effect is a fraction: %g hides every slowdown below %g%%; for %g%%, give %g",
            *(min_effect * factor for factor in (1, 100, 1, 0.01)),
        )
    old, new = sample_runs(before), sample_runs(after)
    comparison = _Comparison(math.log1p(min_effect), min_share)
    twins = match_models(old, new)
    for model, twin in twins.items():
        comparison.add_model(twin, old[twin], model, new[model])
    for side, samples, matched in (("before", old, set(twins.values())), ("after", new, set(twins))):
        if not samples:
            comparison.give_up(f"Too few runs to tell: the {side} log has no successful run with operators.")
        for model, kinds in samples.items():
            if model not in matched:
                comparison.add_lone_model(side, model, kinds)
    return comparison.result()


class _Comparison:
    """Gathers the findings of each model and plan, since their p-values are adjusted together."""

    def __init__(self, min_shift: float, min_share: float) -> None:
        self._min_shift = min_shift
        self._min_share = min_share
        self._matched: list[Row] = []
        self._unmatched: list[Row] = []
        self._notes: list[str] = []
        self._machine_ratios: list[tuple[float, float]] = []
        self._is_conclusive = True

    def give_up(self, note: str) -> None:
        self._is_conclusive = False
        self._notes.append(note)

    def add_lone_model(self, side: str, model: ModelIdentity, kinds: ModelSamples) -> None:
        self._notes.append(f"{model.name} is only in the {side} log.")
        (plan, _), sample = max(kinds.items(), key=lambda item: item[1].offered_runs)
        self._add_unmatched(side, model, plan, sample, set())

    def add_model(
        self, twin: ModelIdentity, old: ModelSamples, model: ModelIdentity, new: ModelSamples
    ) -> None:
        old_plans, new_plans = ({plan for plan, _ in side} for side in (old, new))
        if old_plans != new_plans:
            listed = [", ".join(sorted(p or "unnamed" for p in plans)) for plans in (old_plans, new_plans)]
            self._notes.append(
                f"The plans of {model.name} differ: {listed[0]} before, {listed[1]} after. "
                "One plan is never compared with another."
            )
        if twin.hash != model.hash:
            self._notes.append(
                f"The model changed from {twin.name} to {model.name}. "
                "What that did to all operators alike cannot be told from the machine's speed."
            )
        for name, (before, after) in differing_settings([twin.properties, model.properties]).items():
            self._notes.append(f"A setting of {model.name} changed: {name}, from {before} to {after}.")
        is_compared = False
        for plan in sorted(old_plans & new_plans):
            warm, cold = (
                [side.get((plan, is_cold), Sample()).offered_runs for side in (old, new)]
                for is_cold in (False, True)
            )
            title = _title(model, plan)
            is_cold = min(warm) < MIN_RUNS
            if is_cold and min(cold) < MIN_RUNS:
                caveat = " Cold runs are never compared with warm ones." if max(cold) >= MIN_RUNS else ""
                self._notes.append(
                    f"Too few runs to tell for {title}: {warm[0]:,} warm runs before and {warm[1]:,} after, "
                    f"and each side needs {MIN_RUNS}.{caveat}"
                )
                continue
            if is_cold:
                self._notes.append(f"{title} has too few warm runs, so cold runs are compared with cold.")
            is_compared |= self._add_plan(twin, old[plan, is_cold], model, new[plan, is_cold], plan)
        self._is_conclusive &= is_compared

    def result(self) -> Diff:
        rows = self._matched
        for row, p_value in zip(rows, holm(np.array([row["p_value"] for row in rows])), strict=True):
            row["p_value"] = float(p_value)
        changed = [row for row in rows if row["is_meaningful"] and row["p_value"] < _SIGNIFICANCE]
        changed.sort(key=lambda row: -abs(row["lost_per_run_ns"]))
        return Diff(
            regressions=pa.Table.from_pylist([row for row in changed if row["ratio"] > 1], _MATCHED),
            improvements=pa.Table.from_pylist([row for row in changed if row["ratio"] < 1], _MATCHED),
            operators=pa.Table.from_pylist(rows, _MATCHED),
            unmatched=pa.Table.from_pylist(self._unmatched, _UNMATCHED),
            machine_ratio=max(self._machine_ratios)[1] if self._machine_ratios else None,
            is_conclusive=self._is_conclusive and bool(rows),
            notes=tuple(dict.fromkeys(self._notes)),
        )

    def _add_plan(
        self, twin: ModelIdentity, old: Sample, model: ModelIdentity, new: Sample, plan: str
    ) -> bool:
        """Compare the operators of one plan, and return whether any had enough runs to be judged."""
        pairs = match_operators(old.operators_that_ran(), new.operators_that_ran())
        self._add_unmatched("before", twin, plan, old, set(pairs.values()))
        self._add_unmatched("after", model, plan, new, set(pairs))
        if not pairs:
            self._notes.append(f"No operator of {model.name} is in both logs.")
            return False
        (old_ns, old_calls), (new_ns, new_calls) = old.matrices([*pairs.values()]), new.matrices([*pairs])
        old_median_ns, new_median_ns = np.nanmedian(old_ns, axis=0), np.nanmedian(new_ns, axis=0)
        per_run_ns = old_median_ns * old_calls.mean(axis=0)
        shifts = measure_shifts(old_ns, new_ns, per_run_ns, self._min_shift)
        lost_ns = old_median_ns * new_calls.mean(axis=0) * np.expm1(shifts.typical)
        direction = np.sign(shifts.typical)
        has_enough = np.minimum((old_calls > 0).sum(axis=0), (new_calls > 0).sum(axis=0)) >= MIN_RUNS
        # Where the others cannot vouch for the machine, the clock itself has to show the change.
        is_vouched_for = shifts.is_witnessed & (twin.hash == model.hash)
        # A process's memory layout alone can move a small operator by half.
        is_small = per_run_ns < _SMALL_SHARE * per_run_ns.sum()
        ticks_ns = np.maximum(old.ticks_ns([*pairs.values()]), new.ticks_ns([*pairs]))
        is_meaningful = (
            has_enough
            & (old_median_ns * np.abs(np.expm1(shifts.typical)) >= _MIN_TICKS * ticks_ns)
            & (np.minimum(np.abs(shifts.typical), direction * shifts.quiet) >= self._min_shift)
            & (is_vouched_for | (direction * shifts.raw >= self._min_shift))
            & (np.abs(lost_ns) >= self._min_share * np.where(is_small, 2, 1) * per_run_ns.sum())
        )
        self._matched += [
            _place(model, plan, new, operator)
            | {"before_index": earlier.position, "before_median_ns": round(old_median_ns[i])}
            | {"after_median_ns": round(new_median_ns[i]), "ratio": math.exp(shifts.typical[i])}
            | {"lost_per_run_ns": round(lost_ns[i]), "is_meaningful": is_meaningful[i]}
            | {"p_value": shifts.p_values[i] if has_enough[i] else 1.0}
            for i, (operator, earlier) in enumerate(pairs.items())
        ]
        if rare := np.count_nonzero(~has_enough):
            self._notes.append(f"Too few runs to tell for {rare} of the operators of {model.name}.")
        self._note_machine(_title(model, plan), shifts.machine, per_run_ns.sum() * new.offered_runs)
        return bool(has_enough.any())

    def _note_machine(self, title: str, shift: float | None, total_ns: float) -> None:
        if shift is None:
            self._notes.append(f"{title} has one operator to compare, so a slower machine counts too.")
            return
        self._machine_ratios.append((total_ns, math.exp(shift)))
        if (factor := math.exp(abs(shift))) >= _NOTABLE_MACHINE_RATIO:
            self._notes.append(
                f"The whole machine was {factor:.2f} times {'slower' if shift > 0 else 'faster'} for "
                f"{title}, or every operator was. The ratios allow for that."
            )

    def _add_unmatched(
        self, side: str, model: ModelIdentity, plan: str, sample: Sample, matched: set[Operator]
    ) -> None:
        if alone := [operator for operator in sample.operators_that_ran() if operator not in matched]:
            medians_ns = np.nanmedian(sample.matrices(alone)[0], axis=0)
            self._unmatched += [
                {"side": side, **_place(model, plan, sample, operator), "median_ns": round(median_ns)}
                for operator, median_ns in zip(alone, medians_ns, strict=True)
            ]


def _title(model: ModelIdentity, plan: str) -> str:
    return f"{model.name} ({plan} plan)" if plan else model.name


def _place(model: ModelIdentity, plan: str, sample: Sample, operator: Operator) -> Row:
    return dict(zip(_PLACE, (model.number, plan, *operator, sample.operators[operator].name), strict=True))
