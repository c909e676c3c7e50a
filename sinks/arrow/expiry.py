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
    LogFolder,
    Logs,
    Segment,
    as_list,
    distinct_rows,
    ignore_damage,
    list_segments,
    read_rows,
    read_segments,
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
class _Total:
    failed: int = 0
    total_ns: int = 0
    latencies_ns: Counter[int] = field(default_factory=Counter)
    slowest: list[Row] = field(default_factory=list)

    def add(self, other: _Total) -> None:
        self.failed += other.failed
        self.total_ns += other.total_ns
        self.latencies_ns.update(other.latencies_ns)
        rows = sorted(self.slowest + other.slowest, key=lambda row: -row["duration_ns"])
        self.slowest = rows[:_SLOWEST_KEPT]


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
    _totals: dict[_Name, _Total] = field(default_factory=dict)

    @classmethod
    def stored(cls, records: list[Row], totals: list[Row]) -> Expired:
        """Sum rows of expired/ and of expired_totals/."""
        expired = cls()
        for name in EXPIRED.names:
            combine = max if name.endswith("until_ns") else sum
            setattr(expired, name, combine([0, *(record[name] for record in records)]))
        for row in totals:
            latencies_ns = Counter(dict(zip(row["latencies_ns"], row["counts"], strict=True)))
            total = _Total(row["failed"], row["total_ns"], latencies_ns, json.loads(row["slowest"]))
            expired._add((row["kind"], row["name"], row["hash"]), total)
        return expired

    @property
    def totals(self) -> list[Row]:
        """The rows of expired_totals/, from the name that took the most time, with `slowest` as a list."""
        rows = []
        for name, total in sorted(self._totals.items(), key=lambda item: -item[1].total_ns):
            latencies_ns = sorted(total.latencies_ns)
            counts = [total.latencies_ns[latency_ns] for latency_ns in latencies_ns]
            values = *name, sum(counts), total.failed, total.total_ns, latencies_ns, counts, total.slowest
            rows.append(dict(zip(EXPIRED_TOTALS.names, values, strict=True)))
        return rows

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

    def add_events(self, segments: list[Segment]) -> None:
        """A run's events lie side by side, so each run ends where the source or the run's number changes."""
        for stored in read_segments(segments, EVENTS, ["source", "run"], ignore_damage):
            if (batch := stored.drop_null()).num_rows:
                changes = pc.or_(*(pc.not_equal(column[1:], column[:-1]) for column in batch.columns))
                self.runs += 1 + changes.true_count

    def add_losses(self, drops: list[Segment]) -> None:
        rows = read_rows(drops, DESCRIPTIONS["drops"], ignore_damage)
        for name in _LOSSES:
            setattr(self, name, getattr(self, name) + sum(row[name] for row in rows))

    def add_calls(self, segments: list[Segment], catalog: Catalog) -> None:
        """`catalog` has the sources and the models of the segments' writers."""
        for batch in read_segments(segments, CALLS, warn=ignore_damage):
            self.calls += batch.num_rows
            for key, rows in _alike(batch, "source", "model"):
                model = catalog.row("models", *key)
                self._add((CALL, model.get("name"), model.get("hash")), _total_of(batch, rows, catalog))

    def add_requests(self, segments: list[Segment], catalog: Catalog) -> None:
        for batch in read_segments(segments, REQUESTS, warn=ignore_damage):
            self.requests += batch.num_rows
            for (name,), rows in _alike(batch, "name"):
                self._add((REQUEST, name, None), _total_of(batch, rows, catalog))

    def keep_names(self, most: int) -> None:
        """Sum all but the names that took the most time, so that the totals cannot fill the log."""
        named = [name for name in self._totals if name[1] is not None]
        for name in sorted(named, key=lambda name: -self._totals[name].total_ns)[most:]:
            self._add((name[0], None, None), self._totals.pop(name))

    def store(self, folder: LogFolder, stem: str) -> None:
        record = {name: getattr(self, name) for name in EXPIRED.names}
        folder.put(f"expired/{stem}{SEALED_SUFFIX}", whole_file(from_rows([record], EXPIRED)))
        if totals := [row | {"slowest": json.dumps(row["slowest"])} for row in self.totals]:
            folder.put(f"expired_totals/{stem}{SEALED_SUFFIX}", whole_file(from_rows(totals, EXPIRED_TOTALS)))

    def _add(self, name: _Name, total: _Total) -> None:
        self._totals.setdefault(name, _Total()).add(total)


def read_expired(logs: Logs) -> Expired:
    """Return what the size limits of these logs have deleted, all together."""
    logs = as_list(logs)
    records = read_rows(list_segments(logs, "expired"), EXPIRED)
    expired = Expired.stored(records, read_rows(list_segments(logs, "expired_totals"), EXPIRED_TOTALS))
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


def _total_of(batch: pa.RecordBatch, rows: _Numbers, catalog: Catalog) -> _Total:
    durations_ns = to_numbers(batch["duration_ns"])[rows]
    shifts = np.maximum(np.frexp(durations_ns)[1].astype(np.int64) - _SIGNIFICANT_BITS, 0)
    middles_ns, counts = np.unique(
        (durations_ns >> shifts << shifts) + (1 << shifts >> 1), return_counts=True
    )
    longest = np.argpartition(-durations_ns, min(_SLOWEST_KEPT, len(rows)) - 1)[:_SLOWEST_KEPT]
    slowest = []
    for row in batch.take(from_numbers(rows[longest])).to_pylist():
        known = {name: value for name, value in row.items() if value is not None}
        slowest.append(known | {"time_ns": row["start_ns"] + catalog.wall_offset_ns(row["source"])})
    latencies_ns = Counter(dict(zip(middles_ns.tolist(), counts.tolist(), strict=True)))
    failed = int(np.count_nonzero(to_numbers(batch["status"])[rows]))
    return _Total(failed, int(durations_ns.sum()), latencies_ns, slowest)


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
