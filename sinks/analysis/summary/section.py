"""Turns the histograms of one section of a summary into rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from instrument import EventType
from sinks.analysis.histogram import Histogram
from sinks.analysis.summary.series import Kind, Series
from sinks.analysis.summary.tally import Tally
from sinks.arrow.catalog import Catalog, Row

_MEAN_CUT_NS = 500
_EVENT_TYPES = {
    Kind.OPERATOR: EventType.OPERATOR_INVOKE_EVENT,
    Kind.KERNEL: EventType.DELEGATE_OPERATOR_INVOKE_EVENT,
}


class Section:
    """The runs of one model on one plan."""

    def __init__(self, histograms: Mapping[Series, Histogram], tally: Tally, catalog: Catalog) -> None:
        self._tally, self._catalog = tally, catalog
        self._run_counts = dict.fromkeys(("warm_runs", "cold_runs", "failed_runs"), 0)
        for series, histogram in histograms.items():
            if series.kind == Kind.RUN:
                state = "failed" if series.is_failed else "cold" if series.is_cold else "warm"
                self._run_counts[f"{state}_runs"] += histogram.count
        sound = {series: histogram for series, histogram in histograms.items() if not series.is_failed}
        self._used = {series: histogram for series, histogram in sound.items() if not series.is_cold} or sound
        runs = self._of(Kind.RUN)
        self._latency = self._sum(runs) if runs else None
        self._runs, self._runs_ns = (self._latency.count, self._latency.total_ns) if self._latency else (0, 0)

    def rows(self, by: Collection[str]) -> dict[str, list[Row]]:
        section: Row = dict(self._run_counts)
        if self._latency:
            section |= self._latency.statistics()
            if parts := self._of(Kind.OPERATOR) or self._of(Kind.KERNEL):
                rest_ns = self._latency.total_ns - self._sum(parts).total_ns
                section["unattributed_ns"] = round(rest_ns / self._latency.count)
                section["rounding_ns"] = min(self._rounding_ns(parts), max(0, rest_ns)) // self._latency.count

        def type_of(series: Series) -> tuple[str, str]:
            if "backend" in by:
                return series.backend, series.phase * ("phase" in by)
            return (series.phase, "") if "phase" in by else (series.type, series.phase)

        types = [
            {"type": type, "phase": phase, "operators": len(_grouped(group, _operator_key))}
            | self._part(group)
            for (type, phase), group in _grouped(self._selected(Kind.OPERATOR), type_of).items()
        ]
        scopes = _grouped(self._of(Kind.SCOPE), lambda series: series.type)
        return {
            "sections": [section],
            "operators": self._operators(Kind.OPERATOR),
            "kernels": self._operators(Kind.KERNEL),
            "types": sorted(types, key=lambda row: (-row["mean_ns"] * row["count"], row["type"])),
            "scopes": [{"name": name, **self._part(scopes[name])} for name in sorted(scopes)],
            "sizes": self._sizes(),
        }

    def _sizes(self) -> list[Row]:
        rows = []
        for _, group in sorted(_grouped(self._of(Kind.SIZE), lambda series: series.position).items()):
            smallest, *_, largest = sorted(end for series in group for end in self._tally.shapes[series])
            rows.append(
                {"smallest": smallest.text, "largest": largest.text, **self._sum(group).statistics()}
                | {"min_elements": smallest.elements, "max_elements": largest.elements}
            )
        return rows

    def _rounding_ns(self, parts: Iterable[Series]) -> int:
        """Estimate the total that was cut off the times which an engine gave in whole microseconds."""
        whole = [times for series in parts if not ((times := self._used[series]).sums_ns % 1000).any()]
        calls = sum(times.count for times in whole)
        # An operator that always reads zero was merged into another, unless they are all that quick.
        if sum(times.total_ns for times in whole) > calls * _MEAN_CUT_NS:
            calls = sum(times.count for times in whole if times.total_ns)
        return calls * _MEAN_CUT_NS

    def _operators(self, kind: Kind) -> list[Row]:
        rows: list[Row] = []
        for _, group in sorted(_grouped(self._selected(kind), _operator_key).items()):
            series = group[0]
            key = _EVENT_TYPES[kind], series.subgraph, series.position, series.phase, series.type
            rows.append(
                {"model": series.model.number, "subgraph": series.subgraph, "index": series.position}
                | {"phase": series.phase, "type": series.type}
                | {"name": self._catalog.row("operators", *self._tally.names[series], *key).get("name", "")}
                | {"backend": ", ".join(sorted({series.backend for series in group})), **self._part(group)}
            )
            if self._tally.amounts and kind == Kind.OPERATOR:
                rows[-1]["mean_amounts"] = self._tally.amounts.means(group, rows[-1]["count"])
        return rows

    def _part(self, group: Iterable[Series]) -> Row:
        histogram = self._sum(group)
        if not self._runs:
            return histogram.statistics()
        total_ns = histogram.total_ns
        per_run_ns, share = round(total_ns / self._runs), total_ns / max(1, self._runs_ns)
        return {**histogram.statistics(), "per_run_ns": per_run_ns, "share": share}

    def _selected(self, kind: Kind) -> list[Series]:
        return [s for s in self._of(kind) if self._tally.sieve.takes_operator(s.backend, s.phase)]

    def _of(self, kind: Kind) -> list[Series]:
        return [series for series in self._used if series.kind == kind]

    def _sum(self, group: Iterable[Series]) -> Histogram:
        first, *others = (self._used[series] for series in group)
        if not others:
            return first
        columns = zip(*((part.buckets, part.counts, part.sums_ns) for part in (first, *others)), strict=True)
        return Histogram.combined(*map(np.concatenate, columns))


def _operator_key(series: Series) -> tuple[Any, ...]:
    """Return a key that sorts in execution order: forward, then backward in reverse, then updates."""
    stage = {"backward": 1, "update": 2}.get(series.phase, 0)
    model = -1 if series.model.number is None else series.model.number
    position = -series.position if series.phase == "backward" else abs(series.position)
    is_unmapped = series.position < 0  # it has no place among the file's operators, so it comes after them
    return stage, model, series.subgraph, is_unmapped, position, series.phase, series.type


def _grouped(all_series: Iterable[Series], key: Any) -> dict[Any, list[Series]]:
    groups: dict[Any, list[Series]] = defaultdict(list)
    for series in all_series:
        groups[key(series)].append(series)
    return groups
