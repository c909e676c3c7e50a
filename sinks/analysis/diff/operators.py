"""Compares the operators of one model in one plan."""

from __future__ import annotations

import math

import numpy as np
import pyarrow as pa

from sinks.analysis.diff.reservoir import Operator, Sample
from sinks.analysis.diff.shifts import measure_shifts, shifts_beside
from sinks.analysis.diff.whole_runs import FASTER, MIN_RUNS, SLOWER, WholeRuns
from sinks.arrow.catalog import Row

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
    if whole.verdict in (SLOWER, FASTER) and not could_be_drift:
        shifts = shifts_beside(machine, old_ns, new_ns)
    else:
        shifts = measure_shifts(old_ns, new_ns, per_run_ns, min_shift)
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
    return [
        _described(sample, operator) | {"median_ns": round(median_ns), "per_run_ns": round(median_ns * count)}
        for operator, median_ns, count in zip(
            alone, np.nanmedian(times_ns, axis=0), calls.mean(axis=0), strict=True
        )
    ]


def _described(sample: Sample, operator: Operator) -> Row:
    return dict(zip(_OPERATOR, (*operator, sample.operators[operator].name), strict=True))
