"""Compares the operators of one model in one plan, and tells their own change from the machine's.

A shift is the logarithm of a ratio, so shifts add up.

1. Pick comparable runs. They must have the same plan. Each log needs 20 warm runs; failing that, cold runs
   are compared with cold ones. To bound the memory, at most 1,000 runs of each kind are drawn, with a fixed
   seed. Runs that were kept for being slow, cold or failed are left out.
2. Match the operators, by name and type. The rest are matched by aligning the sequences of their types and
   shapes.
3. Correct for the machine. If the whole run's time did not change, the *other* operators of a run show how
   fast the machine was. Each time is divided by their pace: a trimmed mean, weighted by time, that leaves
   out those that stand out. If the whole run did change, only the yardstick is used. Without a yardstick,
   the other operators are still used if the model is the same and changed by under 30%.
4. Test the change. It is reported if all of these hold:
    - A Mann-Whitney test finds it at the 1% level, after Holm's correction.
    - It is at least `min_effect`, both at the median and at the 10th percentile.
    - It is at least `min_share` of a run's operator time. An operator that takes under 4.5% of that time
      needs twice this share, because memory layout alone can move a small operator.
5. Be stricter where the correction is doubtful. The change must also show without the correction by the
   other operators if those are too few or too small, or if the model, its settings or its shapes changed.
   If none of these changed, both thresholds rise as the yardstick's three parts disagree, because a busy
   machine slows some operators more than others.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sinks.analysis.diff.samples import Operator, Sample
from sinks.analysis.diff.whole_runs import FASTER, MIN_RUNS, SLOWER, WholeRuns
from sinks.analysis.runs import Numbers
from sinks.arrow.catalog import Row

_QUIET_QUANTILE = 0.1
_MIN_WITNESSES = 3
_MIN_WITNESS_SHARE = 0.25
_NEGLIGIBLE_WEIGHT = 0.005
_MIN_TICKS = 2
_SMALL_SHARE = 0.045
_SHARE_PER_UNEVENNESS = 0.1
_USUAL_DRIFT = math.log(1.3)

_TEXT, _INT, _REAL = pa.string(), pa.int64(), pa.float64()
_OPERATOR = {"subgraph": _INT, "index": _INT, "phase": _TEXT, "type": _TEXT, "name": _TEXT}
_PLACE = {"model": _INT, "plan": _TEXT, **_OPERATOR}
MATCHED = pa.schema(
    _PLACE
    | {"before_index": _INT, "before_median_ns": _INT, "after_median_ns": _INT}
    | {"ratio": _REAL, "lost_per_run_ns": _INT, "p_value": _REAL}
    | {"raw_ratio": _REAL, "raw_change_per_run_ns": _INT}
)
UNMATCHED = pa.schema({"side": _TEXT, **_PLACE, "median_ns": _INT, "per_run_ns": _INT})


@dataclass(frozen=True)
class Shifts:
    """Changes in time as log(after / before). Each array has an entry per operator."""

    typical: Numbers
    """The shift of the median, after dividing each run by the pace of its other operators."""
    quiet: Numbers
    """The shift of a low quantile, minus that of the other operators."""
    raw: Numbers
    """The shift of the same low quantile, uncorrected."""
    is_witnessed: Numbers
    """Whether the other operators are enough to vouch for the machine's speed."""
    p_values: Numbers


def measure_shifts(
    before_ns: Numbers, after_ns: Numbers, per_run_ns: Numbers, min_shift: float, machine: float | None
) -> Shifts:
    """Compare two run-by-operator matrices of times, which hold NaN where an operator did not run.

    Given the `machine`'s shift, every operator is corrected by that, and not by the other operators.
    """
    usual = np.nanmedian(np.log(before_ns), axis=0)
    before, after = np.log(before_ns) - usual, np.log(after_ns) - (machine or 0) - usual
    raw = np.nanquantile(after, _QUIET_QUANTILE, axis=0) - np.nanquantile(before, _QUIET_QUANTILE, axis=0)
    count = len(usual)
    has_witnesses = count > 1 and machine is None
    weights = _witness_weights(raw, per_run_ns, min_shift) if has_witnesses else np.zeros(count)
    paces = _paces(before, weights), _paces(after, weights)
    typical, quiet, p_values = np.zeros(count), np.zeros(count), np.ones(count)
    is_witnessed = np.zeros(count, bool)
    for column in range(count):
        others = np.where(np.arange(count) == column, 0, weights)
        is_influential = others.any() and weights[column] > _NEGLIGIBLE_WEIGHT * weights.sum()
        old_pace, new_pace = (_paces(before, others), _paces(after, others)) if is_influential else paces
        old, new = before[:, column] - old_pace, after[:, column] - new_pace
        old, new = old[~np.isnan(old)], new[~np.isnan(new)]
        typical[column] = np.median(new) - np.median(old)
        quiet[column] = raw[column] - _paces(raw[None], others if others.any() else weights)[0]
        p_values[column] = rank_test(old, new)
        is_witnessed[column] = (
            np.count_nonzero(others) >= _MIN_WITNESSES
            and per_run_ns[others > 0].sum() >= _MIN_WITNESS_SHARE * per_run_ns.sum()
        )
    return Shifts(typical, quiet, raw + (machine or 0), is_witnessed, p_values)


def rank_test(first: Numbers, second: Numbers) -> float:
    """Return the two-sided p-value of the Mann-Whitney test, by the normal approximation with ties."""
    _, group, ties = np.unique(np.concatenate([first, second]), return_inverse=True, return_counts=True)
    ranks = (np.cumsum(ties) - (ties - 1) / 2)[group]
    total = len(ranks)
    excess = ranks[: len(first)].sum() - len(first) * (total + 1) / 2
    variance = len(first) * len(second) / 12 * (total + 1 - (ties**3 - ties).sum() / (total * (total - 1)))
    return math.erfc(abs(excess) / math.sqrt(2 * variance)) if variance > 0 else 1.0


def holm(p_values: Numbers) -> Numbers:
    """Adjust p-values by Holm's method, so that a threshold bounds the chance of any false finding."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.minimum(np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)), 1)
    return adjusted


def _witness_weights(raw: Numbers, per_run_ns: Numbers, min_shift: float) -> Numbers:
    """Weigh each operator as evidence of machine speed: by its time, or zero if its shift stands out."""
    # The heaviest counts as much as the next, so that it cannot outvote the rest.
    weights = np.minimum(per_run_ns, np.sort(per_run_ns)[-2])
    order = np.argsort(raw)
    low, high = raw[order][np.searchsorted(np.cumsum(weights[order]) / weights.sum(), [0.499, 0.501])]
    consensus = min(low, high, key=abs)  # in a tie, the machine more likely stayed as it was
    return np.where(np.abs(raw - consensus) <= min_shift, weights, 0)


def _paces(runs: Numbers, weights: Numbers) -> Numbers:
    """Return the weighted mean of each row's middle half. A row with no weight gets the others' median."""
    order = np.argsort(runs, axis=1)
    ordered = np.take_along_axis(runs, order, axis=1)
    reached = np.cumsum(np.where(np.isnan(ordered), 0, weights[order]), axis=1)
    is_known = reached[:, -1] > 0
    if not is_known.any():
        return np.zeros(len(runs))
    shares = reached[is_known] / reached[is_known, -1:]
    middle = np.diff(np.clip(shares, 0.25, 0.75), axis=1, prepend=0.25)
    known = 2 * (middle * np.nan_to_num(ordered[is_known])).sum(axis=1)
    paces = np.full(len(runs), np.median(known))
    paces[is_known] = known
    return paces


def matched_rows(
    old: Sample,
    new: Sample,
    pairs: dict[Operator, Operator],
    whole: WholeRuns,
    *,
    is_same_work: bool,
    min_shift: float,
    min_share: float,
) -> list[Row]:
    """Return a row for each pair, with `has_enough` runs and `is_meaningful` beside its columns.

    `is_same_work` says that the model, its settings and its shapes are known to be as they were.
    """
    (old_ns, old_calls), (new_ns, new_calls) = old.matrices([*pairs.values()]), new.matrices([*pairs])
    old_median_ns, new_median_ns = np.nanmedian(old_ns, axis=0), np.nanmedian(new_ns, axis=0)
    per_run_ns = old_median_ns * old_calls.mean(axis=0)
    machine = whole.machine or 0.0
    # The other operators cancel noise best, but they would also cancel a change of the whole model.
    could_be_drift = is_same_work and whole.machine is None and abs(whole.own) < _USUAL_DRIFT
    has_changed_whole = whole.verdict in (SLOWER, FASTER) and not could_be_drift
    shifts = measure_shifts(old_ns, new_ns, per_run_ns, min_shift, machine if has_changed_whole else None)
    lost_ns = old_median_ns * new_calls.mean(axis=0) * np.expm1(shifts.typical)
    direction = np.sign(shifts.typical)
    has_enough = np.minimum((old_calls > 0).sum(axis=0), (new_calls > 0).sum(axis=0)) >= MIN_RUNS
    # Where the others cannot vouch for the machine, the clock itself has to show the change.
    is_vouched_for = shifts.is_witnessed & is_same_work
    # A process's memory layout alone can move a small operator by half.
    is_small = per_run_ns < _SMALL_SHARE * per_run_ns.sum()
    ticks_ns = np.maximum(old.ticks_ns([*pairs.values()]), new.ticks_ns([*pairs]))
    # With no known cause for a change, it has to exceed what the machine does to one kind of work alone.
    slack = whole.unevenness if is_same_work else 0
    needed_ns = (min_share * np.where(is_small, 2, 1) + _SHARE_PER_UNEVENNESS * slack) * per_run_ns.sum()
    is_meaningful = (
        has_enough
        & (old_median_ns * np.abs(np.expm1(shifts.typical)) >= _MIN_TICKS * ticks_ns)
        & (np.minimum(np.abs(shifts.typical), direction * shifts.quiet) >= max(min_shift, slack))
        & (is_vouched_for | (direction * (shifts.raw - machine) >= min_shift))
        & (np.abs(lost_ns) >= needed_ns)
    )
    raw_change_ns = new_median_ns * new_calls.mean(axis=0) - per_run_ns
    return [
        _described(new, operator)
        | {"before_index": earlier.position, "before_median_ns": round(old_median_ns[i])}
        | {"after_median_ns": round(new_median_ns[i]), "ratio": math.exp(shifts.typical[i])}
        | {"lost_per_run_ns": round(lost_ns[i]), "p_value": shifts.p_values[i] if has_enough[i] else 1.0}
        | {"raw_ratio": new_median_ns[i] / old_median_ns[i], "raw_change_per_run_ns": round(raw_change_ns[i])}
        | {"has_enough": has_enough[i], "is_meaningful": is_meaningful[i]}
        for i, (operator, earlier) in enumerate(pairs.items())
    ]


def unmatched_rows(sample: Sample, matched: set[Operator]) -> list[Row]:
    alone = [operator for operator in sample.operators_that_ran() if operator not in matched]
    if not alone:
        return []
    times_ns, calls = sample.matrices(alone)
    medians_ns = np.nanmedian(times_ns, axis=0)
    return [
        _described(sample, operator) | {"median_ns": round(median_ns), "per_run_ns": round(median_ns * count)}
        for operator, median_ns, count in zip(alone, medians_ns, calls.mean(axis=0), strict=True)
    ]


def _described(sample: Sample, operator: Operator) -> Row:
    return dict(zip(_OPERATOR, (*operator, sample.operators[operator].name), strict=True))
