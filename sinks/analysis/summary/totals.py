"""A log's durations as histograms, which is all that a summary needs. The totals of segments add up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from instrument import SUBGRAPH_TAG
from sinks.analysis.facts import Shapes, shapes_at, size_class
from sinks.analysis.histogram import Histograms
from sinks.analysis.identity import ModelIdentity, Origin
from sinks.analysis.runs import COLUMNS, NOBODY, Numbers, PlacedEvents, codes, groups_of, models_at
from sinks.analysis.scan import Log
from sinks.analysis.summary.grouping import Grouping, Label
from sinks.analysis.summary.slowest import SlowestRequests
from sinks.arrow.catalog import Catalog, Row
from sinks.arrow.schema import AMOUNTS, OPERATOR_KEY

SectionKey = tuple[ModelIdentity, str, str]
"""Model, plan and group."""

PERIODS_S = {"minute": 60, "hour": 3600, "day": 86_400}

_NAMING_COLUMNS = ("source", "model", "metadata1", "metadata2", "phase", "tag", "backend")


class Kind(IntEnum):
    RUN = 1
    OPERATOR = 2
    KERNEL = 3
    SCOPE = 4
    SIZE = 5
    """The runs again, apart by the class of their inputs' size, which is the series' `position`."""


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


class AmountTotals:
    """For each series, the sum of each of the `AMOUNTS`. It is NaN if the log lacks that of some call."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._totals: dict[Series, NDArray[np.float64]] = {}

    def add(self, events: PlacedEvents, number: Numbers, series: Sequence[Series]) -> None:
        """`number` has each event's position in `series`."""
        rows = np.flatnonzero(events.is_operator & (number != NOBODY))
        if not len(rows):
            return
        # An event has its own amounts only where they differ from the first ones of its process.
        group, examples = groups_of([number[rows], events.source[rows]])
        keys = events.batch.select(OPERATOR_KEY).take(rows[examples]).to_pylist()
        firsts = [self._catalog.row("operator_facts", *key.values()) for key in keys]
        details = events.batch["detail"].take(rows).fill_null("").dictionary_encode()
        sums = []
        for name in AMOUNTS:
            own = _amount_in(details.dictionary, name)[details.indices.to_numpy()]
            first = np.array([row.get(name) or np.nan for row in firsts])[group]
            sums.append(np.bincount(group, np.where(np.isnan(own), first, own)))
        for at, totals in zip(number[rows[examples]].tolist(), np.transpose(sums), strict=True):
            self._add(series[at], totals)

    def merge(self, other: AmountTotals) -> None:
        for series, totals in other._totals.items():
            self._add(series, totals)

    def means(self, group: Iterable[Series], calls: int) -> Row:
        """Return the mean of each amount over the calls of these series, or None where it is not known."""
        unknown = np.full(len(AMOUNTS), np.nan)
        totals = np.sum([self._totals.get(series, unknown) for series in group], axis=0)
        return {name: round(n / calls) if n >= 0 else None for name, n in zip(AMOUNTS, totals, strict=True)}

    def _add(self, series: Series, totals: NDArray[np.float64]) -> None:
        self._totals[series] = self._totals.get(series, 0) + totals


def _amount_in(details: pa.Array, name: str) -> NDArray[np.float64]:
    found = pc.struct_field(pc.extract_regex(details, rf'"{name}":(?P<amount>\d+)'), "amount")
    amounts: NDArray[np.float64] = found.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return amounts


class SummaryTotals:
    """The tally of a summary: a histogram for each `Series`, and the slowest requests."""

    def __init__(
        self,
        log: Log,
        *,
        slowest: int,
        sums_amounts: bool,
        by: Collection[str] = (),
        grouping: Grouping | None = None,
    ) -> None:
        """`by` may hold "host" and one of `PERIODS_S`."""
        self.log, self._grouping = log, grouping
        self.slowest = SlowestRequests(slowest, log.models, self._host)
        self.histograms = Histograms[Series]()
        self._by_host = "host" in by
        self._period_ns = min((PERIODS_S[name] * 10**9 for name in by if name in PERIODS_S), default=0)
        needs_times = bool(slowest or self._period_ns or log.sieve.has_window)
        self.columns = (*COLUMNS, "detail", *["start_ns"] * needs_times)
        self.runs = 0
        self.amounts = AmountTotals(log.catalog) if sums_amounts else None
        self.names: dict[Series, Origin] = {}
        """For each series, where the catalog describes its operator."""
        self.origins: dict[SectionKey, set[Origin]] = defaultdict(set)
        """For each section, where its runs came from."""
        self.shapes: dict[Series, tuple[Shapes, Shapes]] = {}
        """For each series of a size, the smallest and the largest inputs in it."""
        self.group_order: dict[str, tuple[str, tuple[Label, ...]]] = {}

    def add(self, events: PlacedEvents) -> Numbers:
        """Return the number of each row's series, or NOBODY for a row that is not counted."""
        run = events.numbers("run")
        is_new_run = run != NOBODY
        is_new_run[1:] &= (run[1:] != run[:-1]) | (events.source[1:] != events.source[:-1])
        self.runs += int(np.count_nonzero(is_new_run))
        kind = events.is_operator * np.int8(Kind.OPERATOR) + events.is_invoke * np.int8(Kind.RUN)
        kind += events.is_kernel * np.int8(Kind.KERNEL) + events.is_scope * np.int8(Kind.SCOPE)
        number = self._series_numbers(events, kind)
        is_counted = number != NOBODY
        self.histograms.count(number[is_counted], events.self_ns[is_counted])
        self._add_sizes(events, number)
        if self.amounts:
            self.amounts.add(events, number, self.histograms.keys)
        if self.slowest.count:
            self.slowest.add(events)
        return number

    def label(self, source: str, began_ns: int | None = None, labels: tuple[Label, ...] = ()) -> str:
        """Return the name of a run's group, from its host, its start in ns since the epoch and its facts."""
        parts = [self._host(source)] if self._by_host else []
        if self._period_ns and began_ns is not None:
            period_start_s = (began_ns - began_ns % self._period_ns) // 10**9
            parts.append(f"{datetime.fromtimestamp(period_start_s, UTC):%Y-%m-%dT%H:%MZ}")
        name = ", ".join([*parts, *(text for _, text in labels)])
        self.group_order[name] = ", ".join(parts), labels
        return name

    def merge(self, other: Self) -> None:
        self.slowest.merge(other.slowest)
        self.group_order |= other.group_order
        for series, ends in other.shapes.items():
            self._note_shapes(series, *ends)
        self.runs += other.runs
        if self.amounts and other.amounts:
            self.amounts.merge(other.amounts)
        for section, origins in other.origins.items():
            self.origins[section] |= origins
        self.names = other.names | self.names
        self.histograms.merge(other.histograms)

    def compact(self) -> None:
        self.histograms.compact()

    def _series_numbers(self, events: PlacedEvents, kind: Numbers) -> Numbers:
        batch, owner, periods = events.batch, events.owner, self._periods(events)
        model, is_indexed = events.numbers("model"), events.is_operator | events.is_kernel
        keys = [codes(batch["plan"])[owner], events.is_cold, events.is_failed, kind, events.tag, periods]
        keys += [codes(batch["phase"]), codes(batch["backend"])]
        keys += [events.numbers(name) * is_indexed for name in ("metadata1", "metadata2")]
        label, labels = self._grouping.labels(events) if self._grouping else (np.zeros_like(kind), [()])
        keys.append(label)
        own_group, own = groups_of([events.source, model[owner], model, *keys])
        # Many processes run the same model, and their groups are put together before Python sees them.
        places = [models_at(events, rows, self.log.models)[0] for rows in (own, owner[own])]
        places += [events.source[own]] * self._by_host
        group, examples = groups_of([*places, *(key[own] for key in keys)])
        examples = own[examples]
        rows = batch.select(_NAMING_COLUMNS).take(examples).to_pylist()
        owners = batch.select(("model", "plan")).take(owner[examples]).to_pylist()
        numbers = np.full(len(rows), NOBODY)
        for position, (at, row, run) in enumerate(zip(examples, rows, owners, strict=True)):
            if (own_kind := int(kind[at])) and (own_kind, row["tag"]) != (Kind.SCOPE, SUBGRAPH_TAG):
                source, indexed = row["source"], int(is_indexed[at])
                series = Series(
                    self.label(source, int(periods[at]) * self._period_ns, labels[label[at]]),
                    self.log.models.of(source, run["model"]), run["plan"], bool(events.is_cold[at]),
                    bool(events.is_failed[at]), Kind(own_kind), self.log.models.of(source, row["model"]),
                    row["metadata2"] * indexed, row["metadata1"] * indexed,
                    row["phase"], row["tag"], row["backend"],
                )  # fmt: skip
                numbers[position] = self._number(series, (source, row["model"]))
        numbers = numbers[group]
        is_owner = (owner[own] == own) & (numbers != NOBODY)
        origins = batch.select(("source", "model")).take(own[is_owner]).to_pylist()
        for number, origin in zip(numbers[is_owner].tolist(), origins, strict=True):
            self.origins[self.histograms.keys[number].section].add((origin["source"], origin["model"]))
        return numbers[own_group]

    def _add_sizes(self, events: PlacedEvents, number: Numbers) -> None:
        invokes = np.flatnonzero(events.is_invoke)
        index, found = shapes_at(events.batch, invokes)
        if not (shapes := sorted({known for known in found if known})):
            return
        ranks = {known: rank for rank, known in enumerate(shapes)}
        rank = np.array([ranks[known] if known else NOBODY for known in found])[index]
        invokes, rank = invokes[rank != NOBODY], rank[rank != NOBODY]
        size = size_class([known.elements for known in shapes])[rank]
        group, examples = groups_of([number[invokes], size])
        lowest, highest, numbers = rank[examples], rank[examples], np.empty_like(examples)
        np.minimum.at(lowest, group, rank)
        np.maximum.at(highest, group, rank)
        for position, at in enumerate(examples):
            runs = self.histograms.keys[number[invokes[at]]]
            series = runs._replace(kind=Kind.SIZE, position=int(size[at]))
            numbers[position] = self._number(series, self.names[runs])
            self._note_shapes(series, shapes[lowest[position]], shapes[highest[position]])
        self.histograms.count(numbers[group], events.self_ns[invokes])

    def _note_shapes(self, series: Series, *shapes: Shapes) -> None:
        shapes += self.shapes.get(series, ())
        self.shapes[series] = min(shapes), max(shapes)

    def _host(self, source: str) -> str:
        return str(self.log.catalog.row("sources", source).get("host", "?")) if self._by_host else ""

    def _periods(self, events: PlacedEvents) -> Numbers:
        if not self._period_ns:
            return np.zeros(len(events.source), np.int8)
        began_ns: Numbers = self.log.wall_times_ns(events.batch, "start_ns")[events.owner]
        return began_ns // self._period_ns

    def _number(self, series: Series, name: Origin) -> int:
        self.names.setdefault(series, name)
        return self.histograms.number(series)
