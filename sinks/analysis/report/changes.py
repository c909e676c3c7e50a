"""The rows of the page's diff. Times and ratios are as measured; only a verdict allows for the machine."""

from __future__ import annotations

from sinks.analysis.diff.comparison import Diff
from sinks.analysis.identity import OPERATOR_COLUMNS
from sinks.analysis.report.names import with_short_names
from sinks.arrow.catalog import Row


def changed_operators(diff: Diff) -> list[Row]:
    """Return the operators of both logs, those with a `verdict` first and then by time gained or lost."""
    verdicts = {
        _key(row): verdict
        for verdict, table in (("slower", diff.regressions), ("faster", diff.improvements))
        for row in table.to_pylist()
    }
    rows = [row | {"verdict": verdicts.get(_key(row), "")} for row in diff.operators.to_pylist()]
    rows.sort(key=lambda row: (not row["verdict"], -abs(row["raw_change_per_run_ns"] or 0)))
    return with_short_names(rows)


def lone_operators(diff: Diff) -> list[Row]:
    """Return the operators that only one log has, slowest first."""
    rows = [row | {"side": f"only {row['side']}"} for row in diff.unmatched.to_pylist()]
    return with_short_names(sorted(rows, key=lambda row: -row["per_run_ns"]))


def _key(row: Row) -> tuple[object, ...]:
    return row["plan"], *(row[column] for column in OPERATOR_COLUMNS)
