"""Says in sentences what a diff found."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from sinks.analysis.diff.reservoir import ModelRuns
from sinks.analysis.diff.whole_runs import FASTER, MIN_RUNS, SLOWER, UNCHANGED, UNKNOWN, WholeRuns
from sinks.analysis.identity import ModelIdentity
from sinks.arrow.catalog import Row
from sinks.text import counted

_NOTABLE_MACHINE_CHANGE = math.log(1.05)
_NOTABLE_GAP = math.log(1.1)
_MAX_NAME_LENGTH = 60


def about_runs(name: str, verdict: str, whole: WholeRuns, max_ratio: float | None) -> Iterator[str]:
    """Yield the verdict on one model's whole runs, and then the machine's part in it."""
    before, after = map(_duration, whole.medians_ns)
    measured = f"a run took {before} before and {after} after"
    is_median_misleading = abs(math.log(whole.ratio) - whole.own - (whole.machine or 0)) > _NOTABLE_GAP
    if is_median_misleading and max_ratio is None:
        measured += f" (the quickest quarter, up to {' and '.join(map(_duration, whole.quartiles_ns))})"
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
            yield f"{name} is {verdict}{allowing}, although the medians hide it: {measured}."
    elif verdict == UNCHANGED:
        yield f"{name} is about as fast as it was{allowing}: {measured}."
    else:
        cause = "the times are too unsteady to judge"
        if min(whole.counts) < MIN_RUNS or whole.verdict == UNCHANGED:
            cause = "there are too few runs"
        elif whole.kinds[0] != whole.kinds[1]:
            cause = "the runs were observed in different ways"
        yield f"Cannot tell whether {name} became slower: {measured}, but {cause}."
    if machine:
        yield f"By the yardstick, the machine was {_change(math.exp(machine))} for the later runs of {name}."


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
                f"{verb} the most: {_duration(abs(first['lost_per_run_ns']))} in each run."
            )
    for side, verb in (("after", "taking"), ("before", "which took")):
        if rows := [row for row in unmatched if row["side"] == side]:
            time = _duration(sum(row["per_run_ns"] for row in rows))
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


def _duration(time_ns: float) -> str:
    return f"{time_ns / 1e6:,.2f} ms" if time_ns >= 1e6 else f"{time_ns / 1e3:,.1f} µs"
