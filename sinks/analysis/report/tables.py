"""The rows of the page's tables that do not come straight from a summary."""

from __future__ import annotations

from collections import Counter, defaultdict

from instrument import TensorInfo, TensorKey
from sinks.analysis.identity import OPERATOR_COLUMNS
from sinks.analysis.report.study import Study
from sinks.arrow.catalog import Row
from sinks.minmax.reader import Recording


def slow_run_rows(study: Study, operators: list[Row]) -> list[Row]:
    """Return each operator's mean time in slow runs and in the others, greatest excess first."""
    if not study.runs[True] or not study.runs[False]:
        return []
    rows = []
    for operator in operators:
        key = tuple(operator[column] for column in OPERATOR_COLUMNS)
        typical_ns, slow_ns = (study.operators_ns[slow][key] / study.runs[slow] for slow in (False, True))
        times = {"typical_ns": typical_ns, "slow_ns": slow_ns, "excess_ns": slow_ns - typical_ns}
        rows.append(operator | times | {"ratio": slow_ns / typical_ns if typical_ns else None})
    return sorted(rows, key=lambda row: -row["excess_ns"])


def range_rows(recording: Recording) -> list[Row]:
    extremes = recording.ranges("absolute")
    return [
        _tensor(recording, key) | {"low": low, "high": high, "min": extremes[key][0], "max": extremes[key][1]}
        for key, (low, high) in recording.ranges().items()
    ]


def exclusion_rows(recording: Recording) -> list[Row]:
    totals: dict[TensorKey, Counter[str]] = defaultdict(Counter)
    for found in recording.exclusions:
        totals[found.key].update(runs=1, nans=found.nans, infinities=found.infinities, masks=found.masks)
    return [_tensor(recording, key) | dict(totals[key]) for key in sorted(totals)]


def _tensor(recording: Recording, key: TensorKey) -> Row:
    role = "input" if key.position == TensorInfo.INPUT else f"output {key.position}"
    return key._asdict() | {"role": role, "name": recording.names.get(key, "")}
