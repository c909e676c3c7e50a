"""The latencies of all calls and all requests, as their callers waited, and what observing added to them."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from enum import IntFlag
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from instrument import DECODE, PREFILL
from sinks.analysis.facts import Shapes, size_class
from sinks.analysis.histogram import Histogram, Histograms
from sinks.analysis.identity import ModelIdentity
from sinks.analysis.rows import Rows, Tally
from sinks.analysis.runs import NOBODY, Numbers, codes, groups_of
from sinks.analysis.scan import Log
from sinks.analysis.summary.cost import CostPairs
from sinks.analysis.summary.grouping import Group, Grouping
from sinks.analysis.wording import grouped
from sinks.arrow.catalog import Catalog, Row


class Flag(IntFlag):
    """What a call's row says of it."""

    BLOCK = 1
    COLD = 2
    OBSERVED = 4
    CLOCKED = 8
    FAILED = 16
    GIVEN_UP = 32
    """It was an outlier, but its events were not kept."""
    UNTIMED = 64
    """An older optap only counted it."""


class CallKind(NamedTuple):
    """What one histogram of calls counts."""

    model: ModelIdentity
    group: Group
    plan: str
    flags: int
    size: int
    """The class of its inputs' size, or NOBODY."""


_Key = CallKind | tuple[str, Group]
"""A kind of call, or a request's name. The second item of either is its group."""


def _stage(plan: str | None) -> str:
    """Return the stage of a generation that a plan is for, since calls of different stages are not alike."""
    return next((stage for stage in (PREFILL, DECODE) if stage in (plan or "")), "")


class _Extents:
    """For each key, the longest duration, and when each source's first row began and its last one ended."""

    def __init__(self) -> None:
        self.max_ns: dict[_Key, int] = {}
        self.spans_ns: dict[_Key, dict[str, tuple[int, int]]] = defaultdict(dict)
        self._serving_ns: dict[tuple[str, str], tuple[int, int]] = {}
        """The span of all keys together, by source and period."""

    def add(self, rows: Rows, index: Numbers, examples: Numbers, keys: Iterable[_Key]) -> None:
        """The rows that have one `index` must have one source."""
        start_ns, duration_ns = rows.numbers("start_ns"), rows.numbers("duration_ns")
        longest_ns, first_ns = duration_ns[examples], start_ns[examples]
        last_ns = first_ns.copy()
        np.maximum.at(longest_ns, index, duration_ns)
        np.minimum.at(first_ns, index, start_ns)
        np.maximum.at(last_ns, index, start_ns + duration_ns)
        found = longest_ns.tolist(), rows.at(examples, "source"), first_ns.tolist(), last_ns.tolist()
        for key, *extents in zip(keys, *found, strict=True):
            self._add(key, *extents)

    def merge(self, other: _Extents) -> None:
        for key, spans_ns in other.spans_ns.items():
            for source, span_ns in spans_ns.items():
                self._add(key, other.max_ns[key], source, *span_ns)

    def per_s(self, keys: Iterable[_Key], count: int, catalog: Catalog) -> float | None:
        """Return the rate while their sources served anything, so that a rare key's burst is not its rate.

        A pause between two processes does not count.
        """
        spans_ns = set()
        for key in keys:
            for source, (first_ns, _) in self.spans_ns[key].items():
                if first_ns == NOBODY:  # an older optap did not note when its unobserved calls were
                    return None
                offset_ns = catalog.wall_offset_ns(source)
                spans_ns.add(tuple(ns + offset_ns for ns in self._serving_ns[source, key[1].period]))
        total_ns, reached_ns = 0.0, -math.inf
        for first_ns, last_ns in sorted(spans_ns):
            total_ns += max(0, last_ns - max(first_ns, reached_ns))
            reached_ns = max(reached_ns, last_ns)
        return count * 1e9 / total_ns if total_ns and count > 1 else None

    def _add(self, key: _Key, longest_ns: int, source: str, first_ns: int, last_ns: int) -> None:
        self.max_ns[key] = max(longest_ns, self.max_ns.get(key, 0))
        _widen(self.spans_ns[key], source, first_ns, last_ns)
        if first_ns != NOBODY:
            _widen(self._serving_ns, (source, key[1].period), first_ns, last_ns)


def _widen(spans_ns: dict[Any, tuple[int, int]], key: object, first_ns: int, last_ns: int) -> None:
    known_ns = spans_ns.get(key, (first_ns, last_ns))
    spans_ns[key] = min(first_ns, known_ns[0]), max(last_ns, known_ns[1])


def _figures(latency: Histogram, max_ns: int) -> Row:
    tail_share = latency.tail_ns() / max(1, latency.total_ns)
    return latency.statistics() | {"max_ns": max_ns, "total_ns": latency.total_ns, "tail_share": tail_share}


class CallTotals(Tally):
    """A summary's tally of the calls: a histogram for each `CallKind`. Ask it nothing before it is full."""

    table = "calls"

    def __init__(self, log: Log, grouping: Grouping) -> None:
        self._log, self._grouping = log, grouping
        self.columns = (
            "source", "model", "run", "start_ns", "duration_ns", "status", "cold", "block", "observed",
            "clocked", "outlier", "plan", "input_shapes", *self._grouping.columns("calls"),
        )  # fmt: skip
        self._histograms, self._extents = Histograms[CallKind](), _Extents()
        self._costs = CostPairs[tuple[ModelIdentity, Group, bool]]()
        self._shapes: dict[CallKind, tuple[Shapes, Shapes]] = {}
        """For each kind, the smallest and the largest inputs in it."""

    def add(self, rows: Rows) -> None:
        (label, groups), flags, elements = self._grouping.of_rows(rows), _flags(rows), rows.elements()
        is_one_size = elements.min() == elements.max()
        size = _size_classes(elements[:1] if is_one_size else elements)
        keys = [flags, label, rows.source, rows.numbers("model"), codes(rows.batch["plan"])]
        index, examples = groups_of(keys + [size] * (not is_one_size))
        sources, models, plans = (rows.at(examples, name) for name in ("source", "model", "plan"))
        kinds = [
            CallKind(
                model, groups[label[at]], plan or "", int(flags[at]), int(size[0 if is_one_size else at])
            )
            for at, model, plan in zip(
                examples, map(self._log.models.of, sources, models), plans, strict=True
            )
        ]
        numbers = np.array(list(map(self._histograms.number, kinds)))
        self._histograms.count(numbers[index], rows.numbers("duration_ns"))
        self._extents.add(rows, index, examples, kinds)
        self._add_shapes(rows, index, examples, kinds, elements)
        self._add_costs(rows, index, kinds, sources)

    def compact(self) -> None:
        self._histograms.compact()

    def merge(self, other: CallTotals) -> None:
        self._histograms.merge(other._histograms)
        self._extents.merge(other._extents)
        self._costs.merge(other._costs)
        for kind, ends in other._shapes.items():
            self._note_shapes(kind, *ends)

    def latency(self, model: int | None) -> Histogram | None:
        """Return the latencies that the figures of the model with this number come from, if it has calls."""
        kinds = self._timed(self._of_model(model))
        return self._sum(kinds) if kinds else None

    def rows(self) -> list[Row]:
        """Return a row for each model and group, and for the program's blocks. Each has its `sizes` too."""
        rows = []
        for (model, group), kinds in sorted(self._kinds.items(), key=lambda pair: _order(*pair[0])):
            timed, calls = self._timed(kinds), self._count(kinds)
            cold = [kind for kind in kinds if kind.flags & Flag.COLD]
            watch = Flag.OBSERVED | Flag.CLOCKED
            row: Row = {"model": model.number, "name": model.name, "hash": model.hash, "group": group.name}
            if not timed:
                continue
            row |= _figures(self._sum(timed), max(self._extents.max_ns[kind] for kind in timed))
            row |= {
                "calls": calls,
                "failed": self._count(kind for kind in kinds if kind.flags & Flag.FAILED),
                "cold": self._count(cold),
                "is_first_left_out": any(kind not in timed for kind in cold),
                "cold_ns": max((self._extents.max_ns[kind] for kind in cold), default=None),
                "calls_per_s": self._extents.per_s(kinds, calls, self._log.catalog),
                "observed_calls": self._count(kind for kind in kinds if kind.flags & Flag.OBSERVED),
                "control_calls": self._count(kind for kind in kinds if not kind.flags & watch),
                "slowed_calls": self._count(kind for kind in kinds if kind.flags & watch == Flag.CLOCKED),
                "outliers_without_events": self._count(kind for kind in kinds if kind.flags & Flag.GIVEN_UP),
                "sizes": self._sizes(timed),
            }
            for stage in PREFILL, DECODE:
                if own := [kind for kind in kinds if _stage(kind.plan) == stage]:
                    row[f"{stage}_ns"] = self._sum(self._timed(own)).quantile_ns(0.5)
            rows.append(row | self._costs.columns((model, group, bool(kinds[0].flags & Flag.BLOCK)), row))
        return rows

    def section_columns(self, model: ModelIdentity, plan: str, group: Group) -> Row:
        """Return what a section says of unobserved calls, and of how long callers waited for its own."""
        kinds = [kind for kind in self._kinds.get((model, group), ()) if _stage(kind.plan) == _stage(plan)]
        kinds = [] if plan == "training" else kinds
        unobserved = [kind for kind in kinds if not kind.flags & (Flag.OBSERVED | Flag.CLOCKED)]
        failed = (kind for kind in kinds if kind.flags & (Flag.OBSERVED | Flag.FAILED) == Flag.FAILED)
        columns = {"unobserved_failed_runs": self._count(failed)}
        if felt := _warm([kind for kind in kinds if kind.flags & Flag.OBSERVED and kind.plan == plan]):
            columns["felt_median_ns"] = self._sum(felt).quantile_ns(0.5)
        if sound := [kind for kind in unobserved if not kind.flags & Flag.FAILED]:
            columns |= {f"unobserved_{name}": value for name, value in self._sum(sound).statistics().items()}
        return columns

    def usual_for(self, model: int | None, call: Row) -> Row:
        """Return the median of a call's model as `usual_ns`, and for inputs of its size as `alike_ns`."""
        kinds = _warm([kind for kind in self._of_model(model) if _stage(kind.plan) == _stage(call["plan"])])
        size = size_class(Shapes.of(call["input_shapes"]).elements) if call["input_shapes"] else NOBODY
        found = {"usual_ns": kinds, "alike_ns": [kind for kind in kinds if kind.size == size]}
        return {name: self._sum(own).quantile_ns(0.5) if own else None for name, own in found.items()}

    @cached_property
    def _kinds(self) -> dict[tuple[ModelIdentity, Group], list[CallKind]]:
        """A block counts as a model's call only if the model has no others, which would lie inside it."""
        called = {kind.model for kind in self._histograms.by_key if not kind.flags & Flag.BLOCK}
        kinds = (
            kind for kind in self._histograms.by_key if not (kind.flags & Flag.BLOCK and kind.model in called)
        )
        return dict(grouped(kinds, lambda kind: (kind.model, kind.group)))

    def _of_model(self, number: int | None) -> list[CallKind]:
        return [kind for (model, _), kinds in self._kinds.items() if model.number == number for kind in kinds]

    def _timed(self, kinds: list[CallKind]) -> list[CallKind]:
        """Leave out cold calls only if they are each process's first. Any more are part of what users get."""
        kinds = [kind for kind in kinds if not kind.flags & Flag.UNTIMED]
        cold = [kind for kind in kinds if kind.flags & Flag.COLD]
        sources = [self._log.catalog.row("sources", s) for kind in cold for s in self._extents.spans_ns[kind]]
        if self._count(cold) > len({(source.get("host"), source.get("pid")) for source in sources}):
            return kinds
        return [kind for kind in kinds if not kind.flags & Flag.COLD] or kinds

    def _sizes(self, kinds: list[CallKind]) -> list[Row]:
        rows = []
        for size, alike in sorted(grouped(kinds, lambda kind: kind.size).items()):
            if size != NOBODY:
                smallest, *_, largest = sorted(end for kind in alike for end in self._shapes[kind])
                rows.append(
                    {"smallest": smallest.text, "largest": largest.text, **self._sum(alike).statistics()}
                    | {"min_elements": smallest.elements, "max_elements": largest.elements}
                )
        return rows

    def _sum(self, kinds: Iterable[CallKind]) -> Histogram:
        return Histogram.total([self._histograms.by_key[kind] for kind in kinds])

    def _count(self, kinds: Iterable[CallKind]) -> int:
        return sum(self._histograms.by_key[kind].count for kind in kinds)

    def _add_shapes(
        self, rows: Rows, index: Numbers, examples: Numbers, kinds: list[CallKind], elements: Numbers
    ) -> None:
        ends = [examples]
        if not np.array_equal(elements, elements[examples][index]):
            ranks = np.clip(elements, 0, 2**62 // len(rows) - 1) * len(rows) + np.arange(len(rows))
            lowest, highest = ranks[examples], ranks[examples]
            np.minimum.at(lowest, index, ranks)
            np.maximum.at(highest, index, ranks)
            ends = [lowest % len(rows), highest % len(rows)]
        for kind, *shapes in zip(kinds, *(rows.at(end, "input_shapes") for end in ends), strict=True):
            if kind.size != NOBODY:
                self._note_shapes(kind, *map(Shapes.of, shapes))

    def _note_shapes(self, kind: CallKind, *shapes: Shapes) -> None:
        shapes += self._shapes.get(kind, ())
        self._shapes[kind] = min(shapes), max(shapes)

    def _add_costs(self, rows: Rows, index: Numbers, kinds: list[CallKind], sources: list[str]) -> None:
        """Calls are compared only within one process, stage and size."""
        strata: dict[tuple[tuple[ModelIdentity, Group, bool], str, str, int], int] = {}
        numbers = np.full(len(kinds), NOBODY, np.min_scalar_type(-len(kinds) - 1))  # small ones sort quickly
        for at, (kind, source) in enumerate(zip(kinds, sources, strict=True)):
            is_control = not kind.flags & (Flag.OBSERVED | Flag.CLOCKED | Flag.COLD)
            if not kind.flags & Flag.FAILED and (is_control or kind.flags & Flag.OBSERVED):
                key = kind.model, kind.group, bool(kind.flags & Flag.BLOCK)
                numbers[at] = strata.setdefault((key, source, _stage(kind.plan), kind.size), len(strata))
        start_ns, duration_ns, is_observed = map(rows.numbers, ("start_ns", "duration_ns", "observed"))
        stratum = np.where(start_ns == NOBODY, NOBODY, numbers[index])
        order = np.argsort(stratum, kind="stable")
        _, *parts = np.split(order, np.searchsorted(stratum[order], np.arange(len(strata))))
        for (key, *_), own in zip(strata, parts, strict=True):
            self._costs.add(key, start_ns[own], duration_ns[own], is_observed[own])


def _flags(rows: Rows) -> Numbers:
    flags = (rows.numbers("status") != 0) * np.uint8(Flag.FAILED)
    for flag in (Flag.BLOCK, Flag.COLD, Flag.OBSERVED, Flag.CLOCKED):
        flags |= rows.numbers(str(flag.name).lower()) * np.uint8(flag)
    is_given_up = rows.numbers("outlier") & rows.batch["run"].is_null().to_numpy(zero_copy_only=False)
    is_untimed = rows.batch["duration_ns"].is_null().to_numpy(zero_copy_only=False)
    found: Numbers = flags | is_given_up * np.uint8(Flag.GIVEN_UP) | is_untimed * np.uint8(Flag.UNTIMED)
    return found


def _size_classes(elements: Numbers) -> Numbers:
    return np.where(elements < 0, NOBODY, size_class(np.maximum(elements, 0)))


def _warm(kinds: list[CallKind]) -> list[CallKind]:
    """Return the warm calls that succeeded, or else the cold ones."""
    sound = [kind for kind in kinds if not kind.flags & (Flag.FAILED | Flag.UNTIMED)]
    return [kind for kind in sound if not kind.flags & Flag.COLD] or sound


def _order(model: ModelIdentity, group: Group) -> tuple[bool, int, Group]:
    return model.number is None, model.number or 0, group


class RequestTotals(Tally):
    """A summary's tally of the requests, by name and group."""

    table = "requests"
    _SUMMED = "duration_ns", "model_ns", "gc_ns", "calls", "failed"

    def __init__(self, log: Log, grouping: Grouping) -> None:
        self._catalog, self._grouping = log.catalog, grouping
        self.columns = (
            "source",
            "name",
            "start_ns",
            "status",
            *self._SUMMED[:-1],
            *grouping.columns(self.table),
        )
        self._sums = {name: Histograms[tuple[str, Group]]() for name in self._SUMMED}
        """Each is added up in the buckets of the requests' durations."""
        self._extents = _Extents()

    def add(self, rows: Rows) -> None:
        label, groups = self._grouping.of_rows(rows)
        index, examples = groups_of([label, rows.source, codes(rows.batch["name"])])
        keys = [
            (name, groups[label[at]]) for at, name in zip(examples, rows.at(examples, "name"), strict=True)
        ]
        self._extents.add(rows, index, examples, keys)
        for name, sums in self._sums.items():
            values = rows.numbers("status") != 0 if name == "failed" else np.maximum(rows.numbers(name), 0)
            numbers = np.array(list(map(sums.number, keys)))[index]
            sums.count(numbers, rows.numbers("duration_ns"), values.astype(np.int64))

    def compact(self) -> None:
        for sums in self._sums.values():
            sums.compact()

    def merge(self, other: RequestTotals) -> None:
        self._extents.merge(other._extents)
        for name, sums in self._sums.items():
            sums.merge(other._sums[name])

    def latency(self, name: str) -> Histogram | None:
        """Return the latencies of the requests with this name, if there are any."""
        parts = [latency for key, latency in self._sums["duration_ns"].by_key.items() if key[0] == name]
        return Histogram.total(parts) if parts else None

    def rows(self) -> list[Row]:
        """Return a row for each name and group. The name that took the most time comes first."""
        latencies, in_models, in_collector, calls, failed = (sums.by_key for sums in self._sums.values())
        totals_ns: Counter[str] = Counter()
        for (name, _), latency in latencies.items():
            totals_ns[name] += latency.total_ns
        rows = []
        for key in sorted(latencies, key=lambda key: (-totals_ns[key[0]], key)):
            latency = latencies[key]
            limit, tail_ns = latency.typical_limit(), max(1, latency.tail_ns())
            rows.append(
                {"name": key[0], "group": key[1].name, **_figures(latency, self._extents.max_ns[key])}
                | {
                    "failed": failed[key].total_ns,
                    "per_s": self._extents.per_s([key], latency.count, self._catalog),
                    "calls": calls[key].total_ns / latency.count,
                    "model_share": in_models[key].up_to(limit).total_ns
                    / max(1, latency.up_to(limit).total_ns),
                    "tail_model_share": in_models[key].tail_ns() / tail_ns,
                    "tail_gc_share": in_collector[key].tail_ns() / tail_ns,
                }
            )
        return rows
