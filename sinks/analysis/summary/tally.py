"""A log's durations as histograms, which is all that a summary needs. Tallies of segments add up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from instrument import SUBGRAPH_TAG
from sinks.analysis.histogram import BUCKET_BITS, Histogram, buckets_of
from sinks.analysis.identity import ModelIdentity, Models
from sinks.analysis.runs import NOBODY, Numbers, PlacedEvents, codes
from sinks.analysis.selection import Sieve
from sinks.analysis.summary.slowest import SlowestRuns
from sinks.arrow.catalog import Catalog

PERIODS_S = {"minute": 60, "hour": 3600, "day": 86_400}

_MAX_PENDING_ROWS = 100_000
_NAMING_COLUMNS = ("source", "model", "metadata1", "metadata2", "phase", "tag", "backend")

SectionKey = tuple[ModelIdentity, str, str]
"""Model, plan and group."""


class Kind(IntEnum):
    RUN = 1
    OPERATOR = 2
    KERNEL = 3
    SCOPE = 4


class Series(NamedTuple):
    """What one histogram counts. The first five fields describe the run that the events were in."""

    group: str
    owner: ModelIdentity
    plan: str
    is_cold: bool
    is_failed: bool
    kind: Kind
    model: ModelIdentity
    subgraph: int
    position: int
    phase: str
    type: str
    backend: str

    @property
    def section(self) -> SectionKey:
        return self.owner, self.plan, self.group


Origin = tuple[str, int | None]
"""A source and a model's index in it, by which the catalog describes the model."""


class Tally:
    def __init__(
        self, catalog: Catalog, models: Models, sieve: Sieve, by: Collection[str], slowest: int
    ) -> None:
        """`by` may hold "host" and one of `PERIODS_S`."""
        self.sieve = sieve
        self.slowest = SlowestRuns(slowest, models)
        self._catalog = catalog
        self._by_host = "host" in by
        self._period_ns = min((PERIODS_S[name] * 10**9 for name in by if name in PERIODS_S), default=0)
        self.needs_times = bool(slowest or self._period_ns or sieve.has_window)
        self.runs = 0
        self.names: dict[Series, Origin] = {}
        """For each series, where the catalog describes its operator."""
        self.origins: dict[SectionKey, set[Origin]] = defaultdict(set)
        """For each section, where its runs came from."""
        self._models = models
        self._numbers: dict[Series, int] = {}
        # One histogram for all series, with a series' number in the bits above the bucket.
        self._parts: list[Histogram] = []
        self._pending_rows = 0

    def add(self, events: PlacedEvents) -> None:
        batch = events.batch
        run = events.numbers("run")
        is_new_run = run != NOBODY
        is_new_run[1:] &= (run[1:] != run[:-1]) | (events.source[1:] != events.source[:-1])
        self.runs += int(np.count_nonzero(is_new_run))
        kind = events.is_operator * np.int8(Kind.OPERATOR) + events.is_invoke * np.int8(Kind.RUN)
        kind += events.is_kernel * np.int8(Kind.KERNEL) + events.is_scope * np.int8(Kind.SCOPE)
        model, is_indexed = events.numbers("model"), events.is_operator | events.is_kernel
        keys = [events.source, model[events.owner], codes(batch["plan"])[events.owner], events.is_cold]
        keys += [events.is_failed, kind, model, events.tag, codes(batch["phase"]), codes(batch["backend"])]
        keys += [events.numbers(name) * is_indexed for name in ("metadata1", "metadata2")]
        periods = self._periods(events)
        group, examples = _groups([*keys, periods])
        rows = batch.select(_NAMING_COLUMNS).take(examples).to_pylist()
        owners = batch.select(("model", "plan")).take(events.owner[examples]).to_pylist()
        numbers = np.full(len(rows), NOBODY)
        for position, (at, row, owner) in enumerate(zip(examples, rows, owners, strict=True)):
            if (own_kind := int(kind[at])) and (own_kind, row["tag"]) != (Kind.SCOPE, SUBGRAPH_TAG):
                source, indexed = row["source"], int(is_indexed[at])
                series = Series(
                    self.label(source, int(periods[at]) * self._period_ns),
                    self._models.of(source, owner["model"]), owner["plan"], bool(events.is_cold[at]),
                    bool(events.is_failed[at]), Kind(own_kind), self._models.of(source, row["model"]),
                    row["metadata2"] * indexed, row["metadata1"] * indexed,
                    row["phase"], row["tag"], row["backend"],
                )  # fmt: skip
                numbers[position] = self._number(series, (source, row["model"]))
                self.origins[series.section].add((source, owner["model"]))
        number = numbers[group]
        is_counted = number != NOBODY
        durations_ns = events.self_ns[is_counted]
        buckets = number[is_counted] << BUCKET_BITS | buckets_of(durations_ns)
        self._keep(Histogram(buckets, np.ones(len(buckets), np.int64), durations_ns))
        if self.slowest.count:
            self.slowest.add(events)

    def label(self, source: str, began_ns: int | None) -> str:
        """Return the name of a run's group, from its host and its start in ns since the epoch."""
        parts = [self._catalog.row("sources", source).get("host", "?")] if self._by_host else []
        if self._period_ns and began_ns is not None:
            period_start_s = (began_ns - began_ns % self._period_ns) // 10**9
            parts.append(f"{datetime.fromtimestamp(period_start_s, UTC):%Y-%m-%dT%H:%MZ}")
        return ", ".join(parts)

    def merge(self, other: Tally) -> None:
        self.slowest.merge(other.slowest.runs)
        self.runs += other.runs
        for section, origins in other.origins.items():
            self.origins[section] |= origins
        for series, histogram in other.histograms().items():
            buckets = self._number(series, other.names[series]) << BUCKET_BITS | histogram.buckets
            self._keep(Histogram(buckets, histogram.counts, histogram.sums_ns))

    def histograms(self) -> dict[Series, Histogram]:
        self.compact()
        if not self._numbers:
            return {}
        (whole,) = self._parts
        cuts = np.searchsorted(whole.buckets >> BUCKET_BITS, np.arange(1, len(self._numbers)))
        columns = whole.buckets & (1 << BUCKET_BITS) - 1, whole.counts, whole.sums_ns
        pieces = zip(*(np.split(column, cuts) for column in columns), strict=True)
        return {series: Histogram(*piece) for series, piece in zip(self._numbers, pieces, strict=True)}

    def compact(self) -> None:
        if self._pending_rows:
            columns = zip(*(vars(part).values() for part in self._parts), strict=True)
            table = pa.table(dict(zip(("bucket", "count", "ns"), map(np.concatenate, columns), strict=True)))
            sums = table.group_by("bucket", use_threads=False).aggregate([("count", "sum"), ("ns", "sum")])
            sums = sums.sort_by("bucket")
            self._parts = [Histogram(*(sums[name].to_numpy() for name in ("bucket", "count_sum", "ns_sum")))]
            self._pending_rows = 0

    def _periods(self, events: PlacedEvents) -> Numbers:
        if not self._period_ns:
            return np.zeros(len(events.source), np.int8)
        sources = events.batch["source"].unique().to_pylist()
        offsets_ns = np.array([self._catalog.wall_offset_ns(source) for source in sources])
        began_ns: Numbers = events.numbers("start_ns")[events.owner] + offsets_ns[events.source]
        return began_ns // self._period_ns

    def _number(self, series: Series, name: Origin) -> int:
        self.names.setdefault(series, name)
        return self._numbers.setdefault(series, len(self._numbers))

    def _keep(self, part: Histogram) -> None:
        if len(part.buckets):
            self._parts.append(part)
            self._pending_rows += len(part.buckets)
        if self._pending_rows > _MAX_PENDING_ROWS:
            self.compact()


def _groups(keys: Sequence[Numbers]) -> tuple[Numbers, Numbers]:
    """Group rows whose keys are all equal. Return each row's group, and one example row per group."""
    combined: Numbers = np.zeros(len(keys[0]), np.int64)
    combinations = 1
    for key in keys:
        low, high = int(key.min()), int(key.max())
        if high - low >= len(key):
            key, low, high = _dense(key), 0, len(key)
        if high > low:
            if combinations * (high - low + 1) >= 2**62:
                combined, combinations = _dense(combined), len(key)
            combined *= high - low + 1
            combined += key - np.int64(low) if low else key
            combinations *= high - low + 1
    group = _dense(combined)
    examples = np.empty(group.max() + 1, np.int64)
    examples[group] = np.arange(len(group))
    return group, examples


def _dense(values: Numbers) -> Numbers:
    dense: Numbers = pa.array(values).dictionary_encode().indices.to_numpy().astype(np.int64)
    return dense
