"""Judges a model by its whole runs, and says in sentences what a diff found.

Changes are logarithms of after over before, so they add up.

1. Match the models, by hash and settings, then by hash, then by name, then by order. Every successful call
   counts, for as long as its caller waited.
2. Pick comparable runs. The first choice is the calls without the clock, shown as the plan `unobserved`.
   Each log needs 100 of those, or 20 if that is a quarter of what another choice offers. The second is runs
   of the same plan, warm ones before cold ones. Failing that, different kinds are compared, with a note.
   Cold and stepwise runs are slow anyway, so a side that has those counts as slower only beyond 1.5 times.
3. Measure the change at the 10th, 25th and 50th percentile, less the yardstick's change at the same
   percentile. The middle one of these three must reach `min_effect`. The smallest must reach half of
   `min_effect`, or all of it if there is no yardstick.
4. Compare it with the uncertainty. That is the sampling error, plus a margin that grows as the yardstick
   changes or varies. Neighbouring calls meet the same machine, so from 200 runs on, the sampling error is
   at least what follows from the differences between ten stretches of the recording. The change must be
   larger. A median that grew by 1.5 times beyond the uncertainty is enough on its own, as when only some
   inputs became slower. A model that measured clearly faster is never called slower.
5. Require enough runs. With 8 to 19 runs, only a change of 1.5 times is reported. `unchanged` needs 20 runs
   and a small uncertainty. If the logs share a plan, it also needs 20 runs with operator times. Anything
   else is `unknown`.
6. Judge the runs since each log's newest process began in the same way. If only those are slower, older
   recordings in the log hide it, and the answer is `unknown`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sinks.analysis.diff.latencies import QUANTILES, Kind
from sinks.analysis.diff.samples import ModelRuns
from sinks.analysis.identity import ModelIdentity
from sinks.analysis.runs import Numbers
from sinks.analysis.wording import duration
from sinks.arrow.catalog import Row
from sinks.text import counted
from sinks.yardstick import ARITHMETIC, MEMORY, PYTHON

SLOWER, FASTER, UNCHANGED, UNKNOWN = "slower", "faster", "unchanged", "unknown"
ALLOWED = "allowed"

MIN_RUNS = 20
_MIN_RUNS_FOR_A_PLAIN_CHANGE = 8
_AMPLE_RUNS = 100
PLAIN_CHANGE = math.log(1.5)

_PYTHON_PER_RUN_NS = 20_000
_TRUSTED_MACHINE_CHANGE = math.log(1.25)
_USUAL_UNSTEADINESS = math.log(1.1)
_COSTLY_PLANS = "stepwise", "tapped", "profiling"

_NOTABLE_MACHINE_CHANGE = math.log(1.05)
_NOTABLE_GAP = math.log(1.1)
_MAX_NAME_LENGTH = 60


@dataclass(frozen=True)
class WholeRuns:
    """One model's latency before and after."""

    kinds: tuple[Kind, Kind]
    counts: tuple[int, int]
    medians_ns: tuple[int, int]
    quartiles_ns: tuple[int, int]
    """The times that the quickest quarter of the runs stayed within."""
    interval: tuple[float, float]
    """The 95% interval of the ratio of the medians."""
    machine: float | None
    """The yardstick's change, if both logs have one."""
    unevenness: float
    """How far the changes of the yardstick's parts lie apart. Operators follow the machine as unevenly."""
    own: float
    """The change that is left once the machine's is taken out."""
    verdict: str

    @property
    def ratio(self) -> float:
        return self.medians_ns[1] / self.medians_ns[0]

    def against(self, max_ratio: float | None) -> str:
        """Return the verdict, or else that of a limit on the ratio as measured, whatever the machine did."""
        if max_ratio is None:
            return self.verdict
        low, high = self.interval
        if self.ratio > max_ratio and low > 1 and min(self.counts) >= _MIN_RUNS_FOR_A_PLAIN_CHANGE:
            return SLOWER
        if high > max_ratio or min(self.counts) < MIN_RUNS:
            return UNKNOWN
        return ALLOWED


def compare_runs(old: ModelRuns, new: ModelRuns, min_shift: float, *, uses_yardstick: bool) -> WholeRuns:
    kinds = _most_alike(old, new)
    counts = old.count(kinds[0]), new.count(kinds[1])
    before, before_below, before_above = old.latencies[kinds[0]].log_quantiles()
    after, after_below, after_above = new.latencies[kinds[1]].log_quantiles()
    raw = after - before
    below, above = np.hypot(before_above, after_below), np.hypot(before_below, after_above)
    machine, doubt, unevenness = None, 0.0, 0.0
    if uses_yardstick and old.yardstick_ns and new.yardstick_ns:
        machine, doubt, unevenness = _machine_change(old, new, math.exp(before[-1]))
    own = raw if machine is None else raw - machine
    typical = float(np.median(own))
    direction = math.copysign(1, typical)
    doubt += float(np.median(below if typical >= min_shift else above))
    if bias := _cost_of_observing(kinds[1]) - _cost_of_observing(kinds[0]):
        is_against_bias = bias * direction < 0 and abs(typical) >= min_shift
        doubt += 0 if is_against_bias else PLAIN_CHANGE
    needed = min_shift if min(counts) >= MIN_RUNS else max(min_shift, PLAIN_CHANGE)
    is_changed = (
        min(counts) >= _MIN_RUNS_FOR_A_PLAIN_CHANGE
        and abs(typical) >= max(needed, doubt)
        and (direction * own).min() >= (needed if machine is None else needed / 2)
        and direction * np.median(raw) > -min_shift / 2
    )
    # The median alone moves if only some inputs became slower, but also under a disturbance.
    median_rise = own[-1] - below[-1]
    median_doubt = doubt + (0 if machine is None else 2 * abs(machine[-1]))
    if (
        not is_changed
        and min(counts) >= MIN_RUNS
        and median_rise >= max(min_shift, PLAIN_CHANGE) + median_doubt
    ):
        is_changed, typical = True, float(own[-1])
    is_unchanged = (
        min(counts) >= MIN_RUNS and abs(typical) < min_shift and max(doubt, median_rise) < 2 * min_shift
    )
    return WholeRuns(
        kinds,
        counts,
        (round(math.exp(before[-1])), round(math.exp(after[-1]))),
        (round(math.exp(before[1])), round(math.exp(after[1]))),
        (math.exp(raw[-1] - below[-1]), math.exp(raw[-1] + above[-1])),
        None if machine is None else float(np.median(machine)),
        unevenness,
        typical,
        (SLOWER if typical > 0 else FASTER) if is_changed else UNCHANGED if is_unchanged else UNKNOWN,
    )


def _most_alike(old: ModelRuns, new: ModelRuns) -> tuple[Kind, Kind]:
    """Choose the runs to compare: enough of them, of one kind, warm, and as little observed as possible."""

    def merits(pair: tuple[Kind, Kind]) -> Iterator[int]:
        fewest = min(old.count(pair[0]), new.count(pair[1]))
        yield fewest >= MIN_RUNS
        yield fewest >= _MIN_RUNS_FOR_A_PLAIN_CHANGE
        yield pair[0] == pair[1]
        yield -sum(kind.is_cold for kind in pair)
        yield -sum(map(_cost_of_observing, pair))
        yield fewest >= min(_AMPLE_RUNS, most / 4)  # a budget leaves only one call in twenty unclocked
        yield sum(kind.is_unclocked for kind in pair)
        yield fewest

    most = max(min(old.count(kind), new.count(kind)) for kind in old.latencies)
    pairs = [(first, second) for first in old.latencies for second in new.latencies]
    return max(pairs, key=lambda pair: list(merits(pair)))


def _cost_of_observing(kind: Kind) -> int:
    """Count the reasons why such runs take much longer than the requests that nobody observes."""
    return kind.plan.startswith(_COSTLY_PLANS) + kind.is_cold


def _machine_change(old: ModelRuns, new: ModelRuns, run_ns: float) -> tuple[Numbers, float, float]:
    """Return the yardstick's change at each quantile, how far a model's may differ, and its unevenness."""
    # A neighbour slows Python far more than it slows kernels, so it counts only as far as a run is Python.
    python = 0.05 + 0.35 * min(1, _PYTHON_PER_RUN_NS / run_ns)  # a short run is largely the call to it
    weights = {ARITHMETIC: (1 - python) * 2 / 3, MEMORY: (1 - python) / 3, PYTHON: python}
    before, after = (
        np.array([np.log(np.quantile(side.yardstick_ns[name], QUANTILES)) for name in weights])
        for side in (old, new)
    )
    change = np.average(after - before, axis=0, weights=list(weights.values()))
    # No model follows the yardstick exactly, least of all through a large or unsteady disturbance.
    size = float(np.median(np.abs(change)))
    unsteadiness = max((side[:2, 1] - side[:2, 0]).max() for side in (before, after))
    doubt = 0.3 * size + max(0, size - _TRUSTED_MACHINE_CHANGE)
    doubt += 0.5 * max(0, unsteadiness - _USUAL_UNSTEADINESS)
    return change, doubt, float(np.ptp(after - before, axis=0).max()) + doubt


def about_runs(
    name: str, noun: str, verdict: str, whole: WholeRuns, max_ratio: float | None
) -> Iterator[str]:
    """Yield the verdict on a model's whole runs or on requests, and then the machine's part in it."""
    before, after = map(duration, whole.medians_ns)
    measured = f"a {noun} took {before} before and {after} after"
    is_median_misleading = abs(math.log(whole.ratio) - whole.own - (whole.machine or 0)) > _NOTABLE_GAP
    if is_median_misleading and max_ratio is None:
        measured += f" (the quickest quarter, up to {' and '.join(map(duration, whole.quartiles_ns))})"
    machine = whole.machine if whole.machine and abs(whole.machine) >= _NOTABLE_MACHINE_CHANGE else 0
    allowing = ", allowing for the machine" if machine else ""
    if max_ratio is not None:
        side = {SLOWER: "is over", UNKNOWN: "may be over or within"}.get(verdict, "is within")
        limit = f"the limit of {(max_ratio - 1) * 100:g}% slower"
        yield f"{name} {side} {limit}: {measured}, which is {_change(whole.ratio)}."
    elif verdict in (SLOWER, FASTER):
        # The ratio beside two times must be theirs, so one that allows for anything comes apart from them.
        if (whole.ratio > 1) == (verdict == SLOWER) and not is_median_misleading:
            yield f"{name} is {_change(whole.ratio)}: {measured}."
        else:
            is_hidden = math.log(whole.ratio) / whole.own < 1
            yield f"{name} is {verdict}{allowing}{', although the medians hide it' * is_hidden}: {measured}."
    elif verdict == UNCHANGED:
        yield f"{name} is about as fast as it was{allowing}: {measured}."
    else:
        cause = "the times are too unsteady to judge"
        if min(whole.counts) < MIN_RUNS:
            cause = f"there are too few {noun}s"
        elif whole.verdict == UNCHANGED and noun == "run":
            cause = "too few runs have operator times"
        elif whole.kinds[0] != whole.kinds[1]:
            cause = "the runs were observed in different ways"
        yield f"Cannot tell whether {name} became slower: {measured}, but {cause}."
    if machine:
        change = _change(math.exp(machine))
        yield f"By the yardstick, the machine was {change} for the later {noun}s of {name}."


def about_operators(changed: Sequence[Row], unmatched: Sequence[Row], compared: int) -> Iterator[str]:
    """`changed` holds the regressions and the improvements, most time per run first."""
    for word, verb, sign in ((SLOWER, "lost", 1), (FASTER, "gained", -1)):
        if rows := [row for row in changed if sign * (row["ratio"] - 1) > 0]:
            first = rows[0]
            name = (
                first["name"] if 0 < len(first["name"]) <= _MAX_NAME_LENGTH else f"operator {first['index']}"
            )
            yield (
                f"{len(rows):,} of {compared:,} operators became {word}. {first['type']} ({name}) "
                f"{verb} the most: {duration(abs(first['lost_per_run_ns']))} in each run."
            )
    for side, verb in (("after", "taking"), ("before", "which took")):
        if rows := [row for row in unmatched if row["side"] == side]:
            time = duration(sum(row["per_run_ns"] for row in rows))
            yield f"Only the {side} log has {counted(len(rows), 'operator')}, {verb} {time} in each run."


def caveats(
    twin: ModelIdentity,
    old: ModelRuns,
    model: ModelIdentity,
    new: ModelRuns,
    whole: WholeRuns,
    settings: dict[str, list[str]],
) -> Iterator[str]:
    """Yield notes on what else differs between the two recordings of a model."""
    if twin.hash != model.hash and twin.name == model.name:
        yield f"The content of {model.name} changed."
    elif twin.hash != model.hash:
        yield f"The model changed from {twin.name} to {model.name}."
    for name, (before, after) in settings.items():
        yield f"A setting of {model.name} changed: {name}, from {before} to {after}."
    if whole.kinds[0] != whole.kinds[1]:
        yield (
            f"The logs have too few runs of one kind for {model.name}, so {whole.kinds[0]} are compared with "
            f"{whole.kinds[1]}. The cost of observing is part of the difference."
        )
    if lacking := [side for side, runs in (("before", old), ("after", new)) if not runs.yardstick_ns]:
        lack = "Neither log has a" if len(lacking) > 1 else f"The {lacking[0]} log has no"
        yield f"{lack} yardstick, so a slower machine counts as a slower model. `optap profile` records one."
    elif whole.machine is None:
        yield "The yardstick is not used, because the number of threads changed and idle threads disturb it."


def _change(ratio: float) -> str:
    if ratio >= 2:
        return f"{ratio:.1f} times slower"
    if ratio >= 1:
        return f"{ratio - 1:.0%} slower"
    return f"{1 / ratio:.{1 if ratio <= 0.5 else 2}f} times faster"
