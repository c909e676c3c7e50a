"""The durations of a log's events as histograms. The totals of segments add up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from instrument import SUBGRAPH_TAG
from sinks.analysis.histogram import Histograms
from sinks.analysis.identity import ModelIdentity, Origin
from sinks.analysis.rows import Tally
from sinks.analysis.runs import COLUMNS, NOBODY, Numbers, PlacedEvents, codes, groups_of
from sinks.analysis.scan import Log
from sinks.analysis.summary.grouping import Group, Grouping
from sinks.arrow.catalog import Row
from sinks.arrow.schema import AMOUNTS, OPERATOR_KEY

_NAMING_COLUMNS = ("source", "model", "metadata1", "metadata2", "phase", "tag", "backend")


class Kind(IntEnum):
    RUN = 1
    OPERATOR = 2
    KERNEL = 3
    SCOPE = 4


class Series(NamedTuple):
    """What one histogram counts. The first six fields describe the run that the events were in."""

    group: Group
    owner: ModelIdentity
    plan: str
    is_cold: bool
    is_failed: bool
    is_outlier: bool
    kind: Kind
    model: ModelIdentity
    subgraph: int
    position: int
    phase: str
    type: str
    backend: str

    @property
    def section(self) -> tuple[ModelIdentity, str, Group]:
        return self.owner, self.plan, self.group


def amounts_vary(log: Log) -> bool:
    """Whether some operator's amounts differ between calls or processes. If not, the catalog has them all."""
    first: dict[object, list[int]] = {}
    for (source, model, *place), row in log.catalog.tables["operator_facts"].items():
        amounts = [row[name] for name in AMOUNTS]
        if (
            row["varying"]
            or first.setdefault((log.models.of(source, model).number, *place), amounts) != amounts
        ):
            return True
    return False


def _amount_in(details: pa.Array, name: str) -> Numbers:
    found = pc.struct_field(pc.extract_regex(details, rf'"{name}":(?P<amount>\d+)'), "amount")
    amounts: Numbers = found.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return amounts


class SummaryTotals(Tally):
    """A summary's tally of the events: a histogram for each `Series`."""

    def __init__(self, log: Log, *, sums_amounts: bool, grouping: Grouping) -> None:
        self.log, self.sums_amounts, self._grouping = log, sums_amounts, grouping
        self.histograms = Histograms[Series]()
        self.time_by_latency = Histograms[Series]()
        """Each series' time, in the buckets of its runs' latencies, as stalls are known only at the end."""
        self.columns = (*COLUMNS, *grouping.columns("events"), *["detail"] * sums_amounts)
        self.runs = 0
        self._amounts: dict[tuple[Series, str], float] = defaultdict(float)
        """For each series, the sum of each of the `AMOUNTS`. It is NaN if the log lacks that of some call."""
        self.names: dict[Series, Origin] = {}
        """For each series, where the catalog describes its operator."""

    def add(self, events: PlacedEvents) -> None:
        run = events.numbers("run")
        is_new_run = run != NOBODY
        is_new_run[1:] &= (run[1:] != run[:-1]) | (events.source[1:] != events.source[:-1])
        self.runs += int(np.count_nonzero(is_new_run))
        kind = events.is_operator * np.int8(Kind.OPERATOR) + events.is_invoke * np.int8(Kind.RUN)
        kind += events.is_kernel * np.int8(Kind.KERNEL) + events.is_scope * np.int8(Kind.SCOPE)
        number = self._series_numbers(events, kind)
        rows = np.flatnonzero(number != NOBODY)
        numbers, self_ns, owner = number[rows], events.self_ns[rows], events.owner[rows]
        self.histograms.count(numbers, self_ns)
        self.time_by_latency.count(numbers, events.numbers("duration_ns")[owner], self_ns)
        if self.sums_amounts:
            self._add_amounts(events, number)

    def merge(self, other: Self) -> None:
        self.runs += other.runs
        for key, total in other._amounts.items():
            self._amounts[key] += total
        self.names = other.names | self.names
        self.histograms.merge(other.histograms)
        self.time_by_latency.merge(other.time_by_latency)

    def compact(self) -> None:
        self.histograms.compact()
        self.time_by_latency.compact()

    def mean_amounts(self, group: Collection[Series], calls: int) -> Row:
        """Return the mean of each amount over the calls of these series, or None where it is not known."""
        totals = {
            name: sum(self._amounts.get((series, name), np.nan) for series in group) for name in AMOUNTS
        }
        return {name: round(total / calls) if total >= 0 else None for name, total in totals.items()}

    def _add_amounts(self, events: PlacedEvents, number: Numbers) -> None:
        """An event has its own amounts only where they differ from the first ones of its process."""
        rows = np.flatnonzero(events.is_operator & (number != NOBODY))
        group, examples = groups_of([number[rows], events.source[rows]])
        keys = events.batch.select(OPERATOR_KEY).take(rows[examples]).to_pylist()
        firsts = [self.log.catalog.row("operator_facts", *key.values()) for key in keys]
        details = events.batch["detail"].take(rows).fill_null("").dictionary_encode()
        for name in AMOUNTS:
            own = _amount_in(details.dictionary, name)[details.indices.to_numpy()]
            first = np.array([row.get(name) or np.nan for row in firsts])[group]
            totals = np.bincount(group, np.where(np.isnan(own), first, own))
            for at, total in zip(number[rows[examples]].tolist(), totals.tolist(), strict=True):
                self._amounts[self.histograms.keys[at], name] += total

    def _series_numbers(self, events: PlacedEvents, kind: Numbers) -> Numbers:
        """Return the number of each row's series, or NOBODY for a row that is not counted."""
        batch, owner, (label, groups) = events.batch, events.owner, self._grouping.of_events(events)
        model, is_indexed = events.numbers("model"), events.is_operator | events.is_kernel
        keys = [codes(batch["plan"])[owner], events.is_cold, events.is_failed, events.is_outlier, kind]
        keys += [events.tag, label, codes(batch["phase"]), codes(batch["backend"])]
        keys += [events.numbers(name) * is_indexed for name in ("metadata1", "metadata2")]
        own_group, own = groups_of([events.source, model[owner], model, *keys])
        # Many processes run the same model, and their groups are put together before Python sees them.
        places = [
            events.part(rows, "source", "model").models(self.log.models)[0] for rows in (own, owner[own])
        ]
        group, examples = groups_of([*places, *(key[own] for key in keys)])
        examples = own[examples]
        rows = batch.select(_NAMING_COLUMNS).take(examples).to_pylist()
        owners = batch.select(("model", "plan")).take(owner[examples]).to_pylist()
        numbers = np.full(len(rows), NOBODY)
        for position, (at, row, run) in enumerate(zip(examples, rows, owners, strict=True)):
            if (own_kind := int(kind[at])) and (own_kind, row["tag"]) != (Kind.SCOPE, SUBGRAPH_TAG):
                source, indexed = row["source"], int(is_indexed[at])
                series = Series(
                    groups[label[at]], self.log.models.of(source, run["model"]), run["plan"],
                    bool(events.is_cold[at]), bool(events.is_failed[at]), bool(events.is_outlier[at]),
                    Kind(own_kind), self.log.models.of(source, row["model"]),
                    row["metadata2"] * indexed, row["metadata1"] * indexed,
                    row["phase"], row["tag"], row["backend"],
                )  # fmt: skip
                numbers[position] = self._number(series, (source, row["model"]))
        found: Numbers = numbers[group][own_group]
        return found

    def _number(self, series: Series, name: Origin) -> int:
        self.names.setdefault(series, name)
        self.time_by_latency.number(series)  # so that both have the same numbers
        return self.histograms.number(series)
