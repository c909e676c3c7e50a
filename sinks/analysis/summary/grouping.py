"""Splits runs by host, time, shape, request or attribute, into a few groups however many values there are."""

from __future__ import annotations

import difflib
import zlib
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from instrument import UsageError
from sinks.analysis.facts import REQUEST, SHAPE, Shapes, attribute_text
from sinks.analysis.identity import ModelIdentity, Models
from sinks.analysis.rows import FACT_COLUMNS, INVOKES, Rows, Tally
from sinks.analysis.runs import NOBODY, Columns, Numbers, PlacedEvents
from sinks.analysis.scan import Log, scan

_PERIODS_S = {"minute": 60, "hour": 3600, "day": 86_400}
_BUILT_IN = ("model", "layer", SHAPE, REQUEST, "host", "backend", "phase", *_PERIODS_S)
MAX_GROUPS = 12
_RANGES = 8
_MAX_COUNTED_VALUES = 20_000
_MAX_LISTED = 10
_NO_PERIOD = -(2**40)

Label = tuple[int, str]
"""A group's place in the order of groups, and its name."""
_NONE: Label = MAX_GROUPS + 1, "(none)"
_OTHER: Label = MAX_GROUPS, "(other)"


class Group(NamedTuple):
    """One of the parts that `by` splits a log into. Groups sort as they are shown."""

    host: str = ""
    period: str = ""
    labels: tuple[Label, ...] = ()

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.host, self.period, *(text for _, text in self.labels)]))


class Census(Tally):
    """Counts how often each value occurs. The groups follow from it, so it needs a pass of its own."""

    def __init__(self, log: Log, names: Sequence[str], table: str = "calls") -> None:
        self.table, self.columns = table, FACT_COLUMNS[table]
        self.runs = 0
        self.counts: dict[tuple[str, ModelIdentity | None], Counter[Any]] = defaultdict(Counter)
        """By name and, for shapes, by model. Beyond a limit it holds the commonest values and a sample."""
        self.attribute_names: set[str] = set()
        self._names, self._models = names, log.models

    @staticmethod
    def of(log: Log, names: Sequence[str]) -> Census:
        """Count each name in the first table that has it. A training step has only events."""
        census, missing = Census(log, names), list(names)
        for table in ("calls", "requests", INVOKES):
            if missing:
                census.merge(scan(log, partial(Census, names=missing, table=table))[0])
                missing = [name for name in missing if all(name != found for found, _ in census.counts)]
        return census

    def add(self, rows: Rows) -> None:
        self.runs += len(rows)
        if len(self.attribute_names) < _MAX_COUNTED_VALUES:
            self.attribute_names.update(*rows.attributes()[1])
        for name in self._names:
            index, values = rows.values(name)
            for model, own in _by_model(rows, name, self._models):
                found, counts = np.unique(index[own], return_counts=True)
                for at, count in zip(found.tolist(), counts.tolist(), strict=True):
                    if values[at] is not None:
                        self.counts[name, model][values[at]] += count
        self.compact()

    def merge(self, other: Census) -> None:
        self.runs += other.runs
        self.attribute_names |= other.attribute_names
        for key, counts in other.counts.items():
            self.counts[key].update(counts)
        self.compact()

    def compact(self) -> None:
        for key, counts in self.counts.items():
            if len(counts) > 2 * _MAX_COUNTED_VALUES:
                kept = sorted(counts, key=lambda value: (-counts[value], zlib.crc32(ascii(value).encode())))
                self.counts[key] = Counter({value: counts[value] for value in kept[:_MAX_COUNTED_VALUES]})

    def checked(self) -> Census:
        """Refuse a name that no run has, and say which there are."""
        for name in self._names:
            if name not in (SHAPE, REQUEST) and self.runs and not self.counts.get((name, None)):
                raise UsageError(
                    f"a summary cannot be split by {name!r}{self._guess(name, _BUILT_IN)}; choose from "
                    f"{', '.join(_BUILT_IN)}, or an attribute: {self._listed_names()}"
                )
        return self

    def descriptions(self) -> Iterator[str]:
        """Yield a sentence on each name: which values it has, or which names there are instead."""
        for name in self._names:
            counts = sum((found for key, found in self.counts.items() if key[0] == name), Counter[Any]())
            if counts:
                yield f"The runs have {name} {_listed([_text(value) for value, _ in counts.most_common()])}."
            elif name == REQUEST:
                yield "The logs have no requests."
            else:
                guess = self._guess(name, [SHAPE, REQUEST])
                yield f"No run has the attribute {name!r}{guess}; {self._listed_names()}."

    def _guess(self, name: str, others: Collection[str]) -> str:
        known = {known.lower(): known for known in (*others, *sorted(self.attribute_names)) if known != name}
        close = difflib.get_close_matches(name.lower(), known, 1, 0.75)
        return f" (did you mean {known[close[0]]!r}?)" if close else ""

    def _listed_names(self) -> str:
        names = _listed(sorted(self.attribute_names))
        return f"these runs have {names or 'none; a program sets them with optap.annotate'}"


class Buckets:
    """The groups of one name: each value if there are few, or else ranges, or the commonest and "other"."""

    def __init__(self, counts: Counter[Any]) -> None:
        self._starts: list[Any] = []
        self._ranges: list[str] = []
        ordered = [value for value in counts if not isinstance(value, str)]
        if len(counts) > MAX_GROUPS and len(ordered) > len(counts) / 2:
            self._cut_into_ranges(sorted(ordered), counts)
            counts = Counter()
        commonest = sorted(counts, key=lambda value: (-counts[value], str(value)))
        named = commonest if len(commonest) <= MAX_GROUPS else commonest[: MAX_GROUPS - 1]
        named.sort(key=lambda value: (isinstance(value, str), value))
        self._named = {value: (place, _text(value)) for place, value in enumerate(named)}
        self.labels = [*enumerate(self._ranges), *self._named.values(), _OTHER]

    def label(self, value: Any) -> Label:
        if value is None:
            return _NONE
        if self._ranges and not isinstance(value, str):
            place = max(0, bisect_right(self._starts, value) - 1)
            return place, self._ranges[place]
        return self._named.get(value, _OTHER)

    def _cut_into_ranges(self, values: list[Any], counts: Counter[Any]) -> None:
        """Cut where each range gets an equal part of the runs, and at wide gaps, so rare giants stand out."""
        before = np.cumsum([0, *(counts[value] for value in values)])
        cuts = set(np.searchsorted(before, before[-1] * np.arange(_RANGES) / _RANGES).tolist())
        sizes = np.array([value.elements if isinstance(value, Shapes) else value for value in values], float)
        jumps = np.divide(sizes[1:], sizes[:-1], out=np.ones(len(sizes) - 1), where=sizes[:-1] > 0)
        widest = np.argsort(-jumps, kind="stable")[: MAX_GROUPS - _RANGES - 1]
        cuts |= {int(at) + 1 for at in widest if jumps[at] > 2}
        starts = sorted(cuts - {len(values)})
        for start, end in zip(starts, [*starts[1:], len(values)], strict=True):
            self._starts.append(values[start])
            self._ranges.append(" to ".join(dict.fromkeys(map(_text, (values[start], values[end - 1])))))


class _Labeller:
    """Numbers the groups of one name, with 0 for no value. As a `Marker` it gives each row's number."""

    def __init__(self, name: str, census: Census, models: Models) -> None:
        self._name, self._models = name, models
        self._buckets = {
            model: Buckets(found) for (own, model), found in census.counts.items() if own == name
        }
        labels = sorted({_OTHER, *(label for buckets in self._buckets.values() for label in buckets.labels)})
        self._numbers = {label: number for number, label in enumerate([_NONE, *labels])}
        self.labels = [(place, f"{name}={text}") for place, text in self._numbers]

    def __call__(self, rows: Rows) -> Numbers:
        (index, values), numbers = rows.values(self._name), np.zeros(len(rows), np.int64)
        for model, own in _by_model(rows, self._name, self._models):
            buckets = self._buckets.get(model) or Buckets(Counter())
            numbers[own] = np.array([self._numbers[buckets.label(value)] for value in values])[index[own]]
        if self._name == REQUEST and rows.table == "requests":  # the outermost request gives the name
            numbers[rows.numbers("outer") != NOBODY] = 0
        return numbers


class Grouping:
    """Says which group each call, request or event is in."""

    def __init__(self, log: Log, by: Collection[str] = ()) -> None:
        """`by` has built-in groups, in any letter case, and the names of attributes."""
        names = [name.strip() for part in ([by] if isinstance(by, str) else by) for name in part.split(",")]
        self.built_in = {name.lower() for name in names} & set(_BUILT_IN)
        facts = [name for name in (REQUEST, SHAPE) if name in self.built_in]
        facts += [name.removeprefix("attribute:") for name in names if name and name.lower() not in _BUILT_IN]
        census = Census.of(log, facts := list(dict.fromkeys(facts))).checked()
        self._catalog = log.catalog
        self._period_s = min((_PERIODS_S[name] for name in self.built_in & set(_PERIODS_S)), default=0)
        self._labellers = {name: _Labeller(name, census, log.models) for name in facts}
        self._links = log.links(self._labellers)

    def columns(self, table: str) -> tuple[str, ...]:
        """Return the columns that it needs of a table."""
        return FACT_COLUMNS[table] if self._labellers else ("source", *["start_ns"] * bool(self._period_s))

    def host(self, source: str) -> str:
        return str(self._catalog.row("sources", source).get("host", "?")) if "host" in self.built_in else ""

    def of_rows(self, rows: Rows) -> tuple[Numbers, list[Group]]:
        """Return each row's index among the groups, and those."""
        return self._groups(rows, self._periods(rows), [links.of(rows) for links in self._links.values()])

    def of_events(self, events: PlacedEvents) -> tuple[Numbers, list[Group]]:
        """Return each event's index among the groups, and those. An event is in the group of its call."""
        invokes, labels = np.flatnonzero(events.is_invoke), []
        for links in self._links.values():
            number, run = np.zeros(len(events), np.int64), events.run_numbers()
            number[invokes] = links.of(Rows(events.batch.take(invokes), INVOKES))
            # What has no value of its own, such as a program's outer block, takes the first of its run.
            of_run = np.zeros(run[-1] + 1, np.int64)
            labelled = np.flatnonzero(number)[::-1]
            of_run[run[labelled]] = number[labelled]
            labels.append(np.where(number[events.owner], number[events.owner], of_run[run]))
        return self._groups(events, self._periods(events)[events.owner], labels)

    def _periods(self, rows: Columns) -> Numbers:
        if not self._period_s:
            return np.zeros(len(rows), np.int8)
        began_ns = rows.wall_ns(self._catalog)
        return np.where(began_ns == NOBODY, _NO_PERIOD, began_ns // (self._period_s * 10**9))

    def _groups(self, rows: Columns, periods: Numbers, labels: list[Numbers]) -> tuple[Numbers, list[Group]]:
        if not (labels or self._period_s or "host" in self.built_in):
            return periods, [Group()]
        named = zip(labels, (labeller.labels for labeller in self._labellers.values()), strict=True)
        source = "source" if "host" in self.built_in else np.zeros(len(rows), np.int8)
        index, keys = rows.distinct(source, periods, *named)
        return index, [Group(self.host(host), self._period_name(at), tuple(own)) for host, at, *own in keys]

    def _period_name(self, period: int) -> str:
        if not self._period_s or period == _NO_PERIOD:
            return "(no time)" * bool(self._period_s)
        return f"{datetime.fromtimestamp(period * self._period_s, UTC):%Y-%m-%dT%H:%MZ}"


def _by_model(rows: Rows, name: str, models: Models) -> Iterable[tuple[ModelIdentity | None, Numbers]]:
    """Split the rows by model if `name` is the shape, since each model has shapes of its own."""
    if name != SHAPE or rows.table == "requests":
        return [(None, np.arange(len(rows)))]
    return [(model, own) for (model,), own in rows.split(rows.models(models))]


def _listed(texts: Sequence[str]) -> str:
    return ", ".join(texts[:_MAX_LISTED]) + " and more" * (len(texts) > _MAX_LISTED)


def _text(value: object) -> str:
    if isinstance(value, Shapes):
        return value.text
    return f"{value:.10g}" if isinstance(value, float) else attribute_text(value)
