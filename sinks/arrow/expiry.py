"""What a log remembers of the files that its size limit has deleted: counts, totals and the slowest rows."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sinks.arrow import earlier_releases
from sinks.arrow.catalog import Catalog, Key, Row
from sinks.arrow.ipc import whole_file
from sinks.arrow.reader import (
    LogFile,
    LogFolder,
    Logs,
    Warn,
    as_list,
    distinct_rows,
    ignore_damage,
    list_segments,
    read_rows,
    read_segments,
    warn_of_damage,
)
from sinks.arrow.schema import (
    CALLS,
    DESCRIPTIONS,
    EVENTS,
    EXPIRED,
    EXPIRED_TOTALS,
    REQUESTS,
    SEALED_SUFFIX,
    from_numbers,
    from_rows,
    to_numbers,
)
from sinks.text import counted, printable

CALL, REQUEST = "call", "request"
_SLOWEST_KEPT = 5
_SIGNIFICANT_BITS = 6  # which puts a bucket's middle within 2% of its ends
_NAMES_TOLD = 5
_LOSSES = "dropped_runs", "lost_calls", "lost_requests", "lost_loads"

_Numbers = NDArray[Any]
_Name = tuple[str, str | None, str | None]
"""A kind, with a request's name, or a model's name and hash. The name None stands for all the others."""


@dataclass
class Expired:
    """Its numbers are the columns of expired/."""

    segments: int = 0
    runs: int = 0
    dropped_runs: int = 0
    until_ns: int = 0
    calls: int = 0
    requests: int = 0
    lost_calls: int = 0
    lost_requests: int = 0
    lost_loads: int = 0
    rows_until_ns: int = 0
    _totals: dict[_Name, Row] = field(default_factory=dict)

    @classmethod
    def stored(cls, records: list[LogFile], totals: list[LogFile], warn: Warn) -> Expired:
        """Sum files of expired/ and of expired_totals/."""
        expired, rows = cls(), read_rows(records, EXPIRED, warn)
        for name in EXPIRED.names:
            combine = max if name.endswith("until_ns") else sum
            setattr(expired, name, combine([0, *(row[name] for row in rows)]))
        for total in read_rows(totals, EXPIRED_TOTALS, warn):
            expired._add(total | {"slowest": json.loads(total["slowest"])})
        return expired

    @property
    def totals(self) -> list[Row]:
        """The rows of expired_totals/, from the name that took the most time, with `slowest` as a list."""
        return sorted(self._totals.values(), key=lambda total: -total["total_ns"])

    def sentences(self) -> Iterator[str]:
        """Say what the figures of a summary leave out, and what is still known of it."""
        cause = "to keep the log within its size limit"
        if self.runs:
            yield (
                f"The events of {counted(self.runs, 'older run')}, written up to {_moment(self.until_ns)},"
                f" expired {cause}, in {counted(self.segments, 'segment')}. The figures of operators leave"
                " them out."
            )
        if self.calls or self.requests:
            rows = [counted(self.calls, "older call")] * bool(self.calls)
            rows += [counted(self.requests, "older request")] * bool(self.requests)
            yield (
                f"{' and '.join(rows)}, written up to {_moment(self.rows_until_ns)}, expired {cause}."
                " All figures leave them out."
            )
            yield from map(_sentence_on, self.totals[:_NAMES_TOLD])
        elif self.segments and not self.runs:
            yield f"{counted(self.segments, 'older segment')} expired {cause}. The figures leave them out."

    def add_events(self, segments: list[LogFile]) -> None:
        """A run's events lie side by side, so each run ends where the source or the run's number changes."""
        for stored in read_segments(segments, EVENTS, ["source", "run"], ignore_damage):
            if (batch := stored.drop_null()).num_rows:
                changes = pc.or_(*(pc.not_equal(column[1:], column[:-1]) for column in batch.columns))
                self.runs += 1 + changes.true_count

    def add_losses(self, drops: list[LogFile]) -> None:
        rows = read_rows(drops, DESCRIPTIONS["drops"], ignore_damage)
        for name in _LOSSES:
            setattr(self, name, getattr(self, name) + sum(row[name] for row in rows))

    def add_calls(self, segments: list[LogFile], catalog: Catalog) -> None:
        """`catalog` has the sources and the models of the segments' writers."""
        for batch in read_segments(segments, CALLS, warn=ignore_damage):
            self.calls += batch.num_rows
            for key, rows in _alike(batch, "source", "model"):
                model = catalog.row("models", *key)
                self._add(_total_of((CALL, model.get("name"), model.get("hash")), batch, rows, catalog))

    def add_requests(self, segments: list[LogFile], catalog: Catalog) -> None:
        for batch in read_segments(segments, REQUESTS, warn=ignore_damage):
            self.requests += batch.num_rows
            for (name,), rows in _alike(batch, "name"):
                self._add(_total_of((REQUEST, name, None), batch, rows, catalog))

    def keep_names(self, most: int) -> None:
        """Sum all but the names that took the most time, so that the totals cannot fill the log."""
        for total in [total for total in self.totals if total["name"] is not None][most:]:
            del self._totals[_name_of(total)]
            self._add(total | {"name": None, "hash": None})

    def store(self, folder: LogFolder, stem: str) -> None:
        name, record = stem + SEALED_SUFFIX, {column: getattr(self, column) for column in EXPIRED.names}
        folder.put(f"expired/{name}", whole_file([from_rows([record], EXPIRED)]))
        if totals := [row | {"slowest": json.dumps(row["slowest"])} for row in self.totals]:
            folder.put(f"expired_totals/{name}", whole_file([from_rows(totals, EXPIRED_TOTALS)]))

    def _add(self, total: Row) -> None:
        known = self._totals.setdefault(_name_of(total), total)
        if known is not total:
            counts = Counter[int]()
            for each in known, total:
                counts.update(dict(zip(each["latencies_ns"], each["counts"], strict=True)))
            known |= {name: known[name] + total[name] for name in ("count", "failed", "total_ns", "slowest")}
            known["latencies_ns"], known["counts"] = map(list, zip(*sorted(counts.items()), strict=True))
        known["slowest"] = sorted(known["slowest"], key=lambda row: -row["duration_ns"])[:_SLOWEST_KEPT]


def read_expired(logs: Logs) -> Expired:
    """Return what the size limits of these logs have deleted, all together."""
    logs = as_list(logs)
    records = list_segments(logs, "expired")
    expired = Expired.stored(records, list_segments(logs, "expired_totals"), warn_of_damage)
    if not records:
        drops = read_rows(list_segments(logs, "drops"), DESCRIPTIONS["drops"], ignore_damage)
        expired.segments = earlier_releases.expired_segments(drops)
    return expired


def _alike(batch: pa.RecordBatch, *columns: str) -> Iterable[tuple[Key, _Numbers]]:
    """Return each combination of the columns' values, with the positions of the rows that have it."""
    keys, key_of = distinct_rows(batch, columns)
    positions = to_numbers(key_of)
    rows = np.split(np.argsort(positions, kind="stable"), np.bincount(positions).cumsum())
    return zip(keys, rows, strict=False)


def _name_of(total: Row) -> _Name:
    return total["kind"], total["name"], total["hash"]


def _total_of(name: _Name, batch: pa.RecordBatch, rows: _Numbers, catalog: Catalog) -> Row:
    durations_ns = to_numbers(batch["duration_ns"])[rows]
    shifts = np.maximum(np.frexp(durations_ns)[1].astype(np.int64) - _SIGNIFICANT_BITS, 0)
    middles_ns, counts = np.unique(
        (durations_ns >> shifts << shifts) + (1 << shifts >> 1), return_counts=True
    )
    longest = np.argpartition(-durations_ns, min(_SLOWEST_KEPT, len(rows)) - 1)[:_SLOWEST_KEPT]
    slowest = []
    for row in batch.take(from_numbers(rows[longest])).to_pylist():
        known = {column: value for column, value in row.items() if value is not None}
        slowest.append(known | {"time_ns": row["start_ns"] + catalog.wall_offset_ns(row["source"])})
    failed = int(np.count_nonzero(to_numbers(batch["status"])[rows]))
    values = *name, len(rows), failed, int(durations_ns.sum()), middles_ns.tolist(), counts.tolist(), slowest
    return dict(zip(EXPIRED_TOTALS.names, values, strict=True))


def _sentence_on(total: Row) -> str:
    name = "other names" if total["name"] is None else printable(total["name"])
    middle = np.searchsorted(np.cumsum(total["counts"]), total["count"] / 2)
    slowest = total["slowest"][0]
    return (
        f"Expired, of {name}: {counted(total['count'], total['kind'])}, of which {total['failed']:,} failed."
        f" The median took {total['latencies_ns'][middle] / 1e6:,.3g} ms, and the slowest"
        f" {slowest['duration_ns'] / 1e6:,.1f} ms at {_moment(slowest['time_ns'])}."
    )


def _moment(time_ns: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(time_ns / 1e9))
