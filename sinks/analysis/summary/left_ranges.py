"""The note that says when traffic left the ranges that a model was calibrated for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow.compute as pc

from instrument import RANGES_CATEGORY
from sinks.analysis.identity import ModelIdentity, Models
from sinks.analysis.selection import Sieve
from sinks.arrow.catalog import Row
from sinks.arrow.reader import Logs, read_counter_batches

_NAMED = 3


@dataclass
class _Checks:
    """A RangeWatch's check is two counts of tensors, and then the readings of the tensors that it names."""

    counts: int = 0
    failed: int = 0
    last_failed: tuple[str, int] | None = None
    readings: dict[str, list[Row]] = field(default_factory=dict)
    """Those of the last check that failed, by name. The first of each is the share of runs."""

    def add(self, row: Row) -> None:
        check = row["source"], row["time_ns"]
        if row["units"] == "tensors":
            self.counts += 1
            if row["value"] and check != self.last_failed:
                self.failed, self.last_failed, self.readings = self.failed + 1, check, {}
        elif check == self.last_failed:
            self.readings.setdefault(row["name"], []).append(row)


def left_ranges(logs: Logs, models: Models, sieve: Sieve) -> Iterator[str]:
    """Yield a note for each model on which a RangeWatch had a finding."""
    by_model: dict[ModelIdentity, _Checks] = defaultdict(_Checks)
    for batch in read_counter_batches(logs):
        for row in batch.filter(pc.equal(batch["category"], RANGES_CATEGORY)).to_pylist():
            if sieve.takes(row["source"], row["model"]):
                by_model[models.of(row["source"], row["model"])].add(row)
    for model, checks in by_model.items():
        if checks.failed:
            named = [
                f"{name} ({', '.join(map(_amount, rows))})"
                for name, rows in checks.readings.items()
                if rows[0]["value"]
            ]
            yield (
                f"Traffic left the calibrated ranges of {model.name} in {checks.failed:,} of "
                f"{checks.counts // 2:,} checks. The last of those found first: {'; '.join(named[:_NAMED])}. "
                "Check how the inputs are prepared, or calibrate again on this traffic."
            )


def _amount(row: Row) -> str:
    value = f"{row['value']:.3g}" if row["value"] < 100 else f"{row['value']:,.0f}"
    return value + " " * (not row["units"].startswith("%")) + str(row["units"])
