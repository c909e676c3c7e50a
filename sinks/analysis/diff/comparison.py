"""Whether a model or a request became slower between two logs, and where. See docs/diff.md."""

from __future__ import annotations

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from difflib import SequenceMatcher

import numpy as np
import pyarrow as pa

from instrument import UsageError
from sinks.analysis.diff.latencies import UNOBSERVED, Kind
from sinks.analysis.diff.operators import MATCHED, UNMATCHED, holm, matched_rows, unmatched_rows
from sinks.analysis.diff.samples import TALLIES, Description, ModelRuns, Operator, Sample, Side
from sinks.analysis.diff.whole_runs import (
    ALLOWED,
    FASTER,
    MIN_RUNS,
    PLAIN_CHANGE,
    SLOWER,
    UNCHANGED,
    UNKNOWN,
    WholeRuns,
    about_operators,
    about_runs,
    caveats,
    compare_runs,
)
from sinks.analysis.identity import ModelIdentity, differing_settings
from sinks.analysis.scan import Log, scan
from sinks.analysis.wording import Result
from sinks.arrow.catalog import Row
from sinks.arrow.reader import Logs

Operators = dict[Operator, Description]

_VARIANT = re.compile(r" \(.*?\)")
"""Matches a delegate kernel's layout and precision, as in "Convolution (NHWC, F32) IGEMM"."""

_log = logging.getLogger("optap")

_MIN_EFFECT, _MIN_SHARE = 0.10, 0.008
_SIGNIFICANCE = 0.01
_SUSPICIOUS_LIMIT = 5
_MINOR_REQUEST_SHARE = 0.1
_WORST_FIRST = SLOWER, UNKNOWN, FASTER, UNCHANGED, ALLOWED

_TEXT, _INT, _REAL = pa.string(), pa.int64(), pa.float64()
_CHANGE = {"name": _TEXT, "before_median_ns": _INT, "after_median_ns": _INT, "ratio": _REAL}
_CHANGE |= {"ratio_low": _REAL, "ratio_high": _REAL, "machine_ratio": _REAL, "verdict": _TEXT}
_CHANGE |= {"before_runs": _INT, "after_runs": _INT}
_RUNS = pa.schema({"model": _INT, **_CHANGE, "before_plan": _TEXT, "after_plan": _TEXT})
_REQUESTS = pa.schema(_CHANGE)


def match_models(
    before: Iterable[ModelIdentity], after: Iterable[ModelIdentity]
) -> dict[ModelIdentity, ModelIdentity]:
    """Map later models to earlier ones by hash and settings, hash, name, and order if equally many remain."""
    old, new = (sorted(side, key=lambda model: model.number or 0) for side in (before, after))
    pairs = {}
    likenesses: list[Callable[[ModelIdentity, ModelIdentity], object]] = [
        lambda a, b: a.hash and a.hash == b.hash and not differing_settings([a.properties, b.properties]),
        lambda a, b: a.hash and a.hash == b.hash,
        lambda a, b: a.name and a.name == b.name,
    ]
    for are_alike in likenesses:
        for model in list(new):
            if twin := next((other for other in old if are_alike(model, other)), None):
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


@dataclass(frozen=True)
class Diff(Result):
    """The result of `diff`. Models and operators are named as in the later log."""

    regressions: pa.Table
    """The operators that became slower, ordered by time lost per run, worst first."""
    improvements: pa.Table
    operators: pa.Table
    """Every matched operator. `raw_ratio` is as measured, and `ratio` allows for the machine's speed."""
    unmatched: pa.Table
    """Operators that ran on one `side` only: "before" or "after"."""
    machine_ratio: float | None
    """The yardstick's time after over its time before, or None if a log has no yardstick."""
    is_conclusive: bool
    """Whether every model of either log, and every major request, could be judged."""
    notes: tuple[str, ...]
    runs: pa.Table = field(default_factory=_RUNS.empty_table)
    """The whole runs of each model that the logs share. `ratio` is as measured, with its 95% interval."""
    findings: tuple[str, ...] = ()
    """The answer in sentences, whole runs first."""
    verdict: str = UNKNOWN
    """One of "slower", "unknown", "faster" and "unchanged": the first that holds for any model.

    A slower operator or request makes it "slower" too, and whatever could not be compared makes it "unknown"
    at best. With `max_slowdown` it is "slower", "unknown" or "allowed".
    """
    requests: pa.Table = field(default_factory=_REQUESTS.empty_table)
    """As `runs`, for each name of a request that the logs share."""


def diff(
    before: Logs,
    after: Logs,
    *,
    min_effect: float = _MIN_EFFECT,
    min_share: float = _MIN_SHARE,
    max_slowdown: float | None = None,
) -> Diff:
    """Compare the successful runs of two logs: each model's whole runs and operators, and the requests.

    A change counts from `min_effect`, a fraction. An operator's must also be significant, and be at least
    `min_share` of all operators' time in a run, or twice that for a small operator. With `max_slowdown`, the
    verdict is "slower" only if a median latency as measured grew by more than that. Below 1 it is a fraction
    and from 1 on a ratio, so 0.1 and 1.1 both allow 10%.
    """
    if not (0 < min_effect < math.inf and 0 <= min_share <= 1):
        raise UsageError("min_effect must be above 0 and min_share from 0 to 1; 0.1 means 10%")
    if min_effect >= 1:
        _log.warning(
            "the minimum effect is a fraction: %g hides every slowdown below %g%%; for %g%%, give %g",
            *(min_effect * factor for factor in (1, 100, 1, 0.01)),
        )
    max_ratio = _as_ratio(max_slowdown)
    old, new = (Side(*scan(Log(logs), *TALLIES)) for logs in (before, after))
    return diff_of(old, new, min_effect, min_share, max_ratio)


def diff_of(
    before: Side,
    after: Side,
    min_effect: float = _MIN_EFFECT,
    min_share: float = _MIN_SHARE,
    max_ratio: float | None = None,
) -> Diff:
    """Compare the tallies of two logs, as `diff` does."""
    comparison = _Comparison(math.log1p(min_effect), min_share, max_ratio)
    old, new = before.models, after.models
    twins = match_models(old, new)
    for model, twin in twins.items():
        comparison.add_model(twin, old[twin], model, new[model])
    for side, log, matched in (("before", before, set(twins.values())), ("after", after, set(twins))):
        if not log.models:
            comparison.notes.append(f"Too few runs to tell: the {side} log has no successful run.")
        for model, runs in log.models.items():
            if log.builds(model) > 1:
                comparison.add_mixture(model.name, f"the {side} log mixes several builds of its file")
            elif model not in matched:
                comparison.add_lone_model(side, model, runs)
    comparison.add_requests(before.requests, after.requests)
    return comparison.result()


def _as_ratio(max_slowdown: float | None) -> float | None:
    if max_slowdown is None:
        return None
    if not 0 <= max_slowdown < math.inf:
        raise UsageError(f"the maximum slowdown cannot be {max_slowdown:g}; give 0.1 or 1.1 to allow 10%")
    if max_slowdown >= _SUSPICIOUS_LIMIT:
        _log.warning(
            "a maximum slowdown of %g allows runs %g times as long; for %g%%, give %g",
            *(max_slowdown, max_slowdown, max_slowdown, 1 + max_slowdown / 100),
        )
    return max_slowdown + (max_slowdown < 1)


def _major(requests: dict[str, ModelRuns]) -> set[str]:
    """Return the names of the requests that take a notable share of all requests' time."""
    totals_ns = {name: runs.latencies[UNOBSERVED].total_ns for name, runs in requests.items()}
    minor_ns = _MINOR_REQUEST_SHARE * sum(totals_ns.values())
    return {name for name, total_ns in totals_ns.items() if total_ns >= minor_ns}


def _row(name: str, whole: WholeRuns, verdict: str) -> Row:
    machine_ratio = None if whole.machine is None else math.exp(whole.machine)
    values = name, *whole.medians_ns, whole.ratio, *whole.interval, machine_ratio, verdict, *whole.counts
    return dict(zip(_CHANGE, values, strict=True)) | {"whole": whole}


class _Comparison:
    """Gathers the findings of each model and plan, since their p-values are adjusted together."""

    def __init__(self, min_shift: float, min_share: float, max_ratio: float | None) -> None:
        self._min_shift, self._min_share, self._max_ratio = min_shift, min_share, max_ratio
        self._runs: list[Row] = []
        self._requests: list[Row] = []
        self._matched: list[Row] = []
        self._unmatched: list[Row] = []
        self._gaps: list[str] = []
        """A sentence for each thing that could not be compared."""
        self.notes: list[str] = []

    def add_mixture(self, name: str, cause: str) -> None:
        self._gaps.append(f"Cannot tell whether {name} became slower: {cause}. Record a new log.")

    def add_lone_model(self, side: str, model: ModelIdentity, runs: ModelRuns) -> None:
        self._gaps.append(f"{model.name} is only in the {side} log, so it could not be compared.")
        if runs.samples:
            kind, sample = max(runs.samples.items(), key=lambda item: item[1].offered_runs)
            self._add_unmatched(side, model, kind, unmatched_rows(sample, set()))

    def add_model(self, twin: ModelIdentity, old: ModelRuns, model: ModelIdentity, new: ModelRuns) -> None:
        settings = differing_settings([twin.properties, model.properties])
        # An engine's idle threads spin, which slows the yardstick and would excuse the model.
        has_same_threads = not any("threads" in name for name in settings)
        whole, verdict = self._judge(model.name, old, new, self._min_shift, uses_yardstick=has_same_threads)
        kinds, is_short_of_runs = match_kinds(model, old, new, self.notes)
        self.notes += caveats(twin, old, model, new, whole, settings)
        for kind in kinds:
            is_same = twin.hash == model.hash and not settings
            self._add_plan(twin, old.samples[kind], model, new.samples[kind], kind, whole, is_same=is_same)
        if is_short_of_runs and verdict == UNCHANGED:
            verdict = UNKNOWN
        if old.sources & new.sources and old.sources != new.sources:
            self.add_mixture(model.name, "one log holds runs of the other, beside its own")
        for side, runs, kind in ("before", old, whole.kinds[0]), ("after", new, whole.kinds[1]):
            log_medians = [part.latencies[kind].log_quantiles()[0][-1] for part in runs.parted(kind)]
            if np.ptp(log_medians) >= PLAIN_CHANGE:
                self.add_mixture(model.name, f"the {side} log mixes recordings whose times differ widely")
        plans = {"before_plan": whole.kinds[0].plan, "after_plan": whole.kinds[1].plan}
        self._runs.append(_row(model.name, whole, verdict) | plans | {"model": model.number})

    def add_requests(self, old: dict[str, ModelRuns], new: dict[str, ModelRuns]) -> None:
        totals_ns = {name: runs.latencies[UNOBSERVED].total_ns for name, runs in new.items()}
        major = _major(new)
        for name in sorted(old.keys() & new.keys(), key=lambda name: (-totals_ns[name], name)):
            # Among many quick routes, some would always differ a little from one process to the next.
            min_shift = max(self._min_shift, PLAIN_CHANGE * (name not in major))
            whole, verdict = self._judge(name, old[name], new[name], min_shift, uses_yardstick=True)
            if verdict == UNCHANGED and abs(whole.own) >= self._min_shift:
                verdict = UNKNOWN
            self._requests.append(_row(name, whole, verdict))
        for name in _major(old) | major if old else ():
            if min(side[name].count(UNOBSERVED) if name in side else 0 for side in (old, new)) < MIN_RUNS:
                self._gaps.append(f"{name} takes much of the time, and has too few requests to be compared.")
        for side, names in ("before", old.keys() - new.keys()), ("after", new.keys() - old.keys()):
            if names:
                listed = ", ".join(sorted(names)[:3]) + f" and {len(names) - 3:,} more" * (len(names) > 3)
                self.notes.append(f"Only the {side} log has successful requests of {listed}.")

    def result(self) -> Diff:
        rows = self._matched
        for row, p_value in zip(rows, holm(np.array([row["p_value"] for row in rows])), strict=True):
            row["p_value"] = float(p_value)
        changed = [row for row in rows if row["is_meaningful"] and row["p_value"] < _SIGNIFICANCE]
        changed.sort(key=lambda row: -abs(row["lost_per_run_ns"]))
        regressions = [row for row in changed if row["ratio"] > 1]
        runs, requests = (
            sorted(found, key=lambda row: _WORST_FIRST.index(row["verdict"]))
            for found in (self._runs, self._requests)
        )
        # A rare request cannot be judged, and must not make every answer "unknown".
        verdicts = [row["verdict"] for row in runs or requests] or [UNKNOWN]
        gaps = sorted(self._gaps)
        verdicts = sorted([*verdicts, *[UNKNOWN] * len(gaps)], key=_WORST_FIRST.index)
        told = [("request", row) for row in requests if row["verdict"] in (SLOWER, FASTER) or not runs]
        findings = [
            sentence
            for noun, row in [*told, *(("run", row) for row in runs)]
            for sentence in about_runs(row["name"], noun, row["verdict"], row["whole"], self._max_ratio)
        ] or ["Cannot tell whether anything became slower: no model has successful runs in both logs."]
        is_slower = (regressions and self._max_ratio is None) or any(r["verdict"] == SLOWER for r in requests)
        findings = [*findings, *gaps] if is_slower or verdicts[0] == SLOWER else [*gaps, *findings]
        return Diff(
            regressions=pa.Table.from_pylist(regressions, MATCHED),
            improvements=pa.Table.from_pylist([row for row in changed if row["ratio"] < 1], MATCHED),
            operators=pa.Table.from_pylist(rows, MATCHED),
            unmatched=pa.Table.from_pylist(self._unmatched, UNMATCHED),
            machine_ratio=next((row["machine_ratio"] for row in runs if row["machine_ratio"]), None),
            is_conclusive=UNKNOWN not in verdicts,
            notes=tuple(dict.fromkeys(self.notes)),
            runs=pa.Table.from_pylist(runs, _RUNS),
            findings=(*findings, *about_operators(changed, self._unmatched, len(rows))),
            verdict=SLOWER if is_slower else verdicts[0],
            requests=pa.Table.from_pylist(requests, _REQUESTS),
        )

    def _judge(
        self, name: str, old: ModelRuns, new: ModelRuns, min_shift: float, *, uses_yardstick: bool
    ) -> tuple[WholeRuns, str]:
        """Return how the whole runs compare, and the verdict. A used folder's older runs excuse nothing."""
        whole = compare_runs(old, new, min_shift, uses_yardstick=uses_yardstick)
        old, new = old.parted(whole.kinds[0])[-1], new.parted(whole.kinds[1])[-1]
        newest = compare_runs(old, new, min_shift, uses_yardstick=uses_yardstick)
        if newest.against(self._max_ratio) == SLOWER != whole.against(self._max_ratio):
            self.add_mixture(name, "the newest runs are slower, and older recordings in a log hide it")
        return whole, whole.against(self._max_ratio)

    def _add_plan(
        self,
        twin: ModelIdentity,
        old: Sample,
        model: ModelIdentity,
        new: Sample,
        kind: Kind,
        whole: WholeRuns,
        *,
        is_same: bool,
    ) -> None:
        before, after = old.operators_that_ran(), new.operators_that_ran()
        pairs = match_operators(before, after)
        self._add_unmatched("before", twin, kind, unmatched_rows(old, set(pairs.values())))
        self._add_unmatched("after", model, kind, unmatched_rows(new, set(pairs)))
        if not pairs:
            self.notes.append(f"No operator of {model.name} is in both logs.")
            return
        if is_same and any(after[op].output_shapes != before[was].output_shapes for op, was in pairs.items()):
            self.notes.append(f"The tensors of {model.name} changed shape, so its inputs probably did too.")
            is_same = False
        rows = matched_rows(
            old, new, pairs, whole, is_same_work=is_same, min_shift=self._min_shift, min_share=self._min_share
        )
        self._matched += [{"model": model.number, "plan": kind.plan, **row} for row in rows]
        if rare := sum(not row["has_enough"] for row in rows):
            self.notes.append(f"Too few runs to tell for {rare} of the operators of {model.name}.")

    def _add_unmatched(self, side: str, model: ModelIdentity, kind: Kind, rows: list[Row]) -> None:
        self._unmatched += [{"side": side, "model": model.number, "plan": kind.plan, **row} for row in rows]
