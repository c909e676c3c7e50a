"""Where a model's time goes: TFLite's tables, from the events of a log."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from instrument import EventType
from sinks.analysis.histogram import Histogram
from sinks.analysis.summary.totals import Kind, Series, SummaryTotals
from sinks.analysis.wording import grouped, time_of
from sinks.arrow.catalog import Row

_MEAN_CUT_NS = 500
_EVENT_TYPES = {
    Kind.OPERATOR: EventType.OPERATOR_INVOKE_EVENT,
    Kind.KERNEL: EventType.DELEGATE_OPERATOR_INVOKE_EVENT,
}


class Section:
    """The runs of one model on one plan."""

    def __init__(self, histograms: Mapping[Series, Histogram], totals: SummaryTotals) -> None:
        self._totals, self._catalog = totals, totals.log.catalog
        self._by_latency = totals.time_by_latency.by_key
        self._run_counts = dict.fromkeys(("warm_runs", "cold_runs", "failed_runs", "outlier_runs"), 0)
        for series, histogram in histograms.items():
            if series.kind == Kind.RUN:
                state = "failed" if series.is_failed else "cold" if series.is_cold else "warm"
                self._run_counts[f"{state}_runs"] += histogram.count
                self._run_counts["outlier_runs"] += histogram.count * (series.is_outlier and state == "warm")
        sound = {series: histogram for series, histogram in histograms.items() if not series.is_failed}
        warm = {series: histogram for series, histogram in sound.items() if not series.is_cold} or sound
        self._used = {
            series: histogram for series, histogram in warm.items() if not series.is_outlier
        } or warm
        self._outliers_of = grouped((series for series in warm if series not in self._used), _sampled)
        runs = self._of(Kind.RUN)
        self._latency = self._sum(runs) if runs else None
        self._limit = self._latency.typical_limit() if self._latency else 0
        self._runs, self._runs_ns = self._typical(runs)
        self._slow_runs, slow_ns = self._slow(runs)
        self._extra_ns = slow_ns - self._slow_runs * self._runs_ns / max(1, self._runs)

    def rows(self, by: Collection[str]) -> dict[str, list[Row]]:
        section: Row = dict(self._run_counts)
        if self._latency:
            section |= self._latency.statistics()
            section |= {"typical_ns": round(self._runs_ns / self._runs), "slow_runs": self._slow_runs}
            if parts := self._of(Kind.OPERATOR) or self._of(Kind.KERNEL):
                rest_ns = (self._runs_ns - self._typical(parts)[1]) / self._runs
                section["unattributed_ns"] = round(rest_ns)
                section["rounding_ns"] = int(
                    min(self._rounding_ns(parts) / self._latency.count, max(0, rest_ns))
                )

        def type_of(series: Series) -> tuple[str, str]:
            if "backend" in by:
                return series.backend, series.phase * ("phase" in by)
            return (series.phase, "") if "phase" in by else (series.type, series.phase)

        types = [
            {"type": type, "phase": phase, "operators": len(grouped(group, _operator_key))}
            | self._part(group)
            for (type, phase), group in grouped(self._selected(Kind.OPERATOR), type_of).items()
        ]
        scopes = grouped(self._of(Kind.SCOPE), lambda series: series.type)
        return {
            "sections": [section],
            "operators": self._operators(Kind.OPERATOR),
            "kernels": self._operators(Kind.KERNEL),
            "types": sorted(types, key=lambda row: (-time_of(row), row["type"])),
            "scopes": [{"name": name, **self._part(scopes[name])} for name in sorted(scopes)],
        }

    def _rounding_ns(self, parts: Iterable[Series]) -> int:
        """Estimate the total that was cut off the times which an engine gave in whole microseconds."""
        whole = []
        for alike in grouped(parts, lambda series: series.backend).values():
            if not any((self._used[series].sums_ns % 1000).any() for series in alike):
                whole += [self._used[series] for series in alike]
        calls = sum(times.count for times in whole)
        # An operator that always reads zero was merged into another, unless they are all that quick.
        if sum(times.total_ns for times in whole) > calls * _MEAN_CUT_NS:
            calls = sum(times.count for times in whole if times.total_ns)
        return calls * _MEAN_CUT_NS

    def _operators(self, kind: Kind) -> list[Row]:
        rows: list[Row] = []
        for _, group in sorted(grouped(self._selected(kind), _operator_key).items()):
            series = group[0]
            key = _EVENT_TYPES[kind], series.subgraph, series.position, series.phase, series.type
            rows.append(
                {"model": series.model.number, "subgraph": series.subgraph, "index": series.position}
                | {"phase": series.phase, "type": series.type}
                | {"name": self._catalog.row("operators", *self._totals.names[series], *key).get("name", "")}
                | {"backend": ", ".join(sorted({series.backend for series in group})), **self._part(group)}
            )
            if self._totals.sums_amounts and kind == Kind.OPERATOR:
                rows[-1]["mean_amounts"] = self._totals.mean_amounts(group, rows[-1]["count"])
        return rows

    def _part(self, group: Collection[Series]) -> Row:
        row: Row = self._sum(group).statistics()
        if self._runs:
            calls, total_ns = self._typical(group)
            row |= {"per_run_ns": round(total_ns / self._runs), "share": total_ns / max(1, self._runs_ns)}
            row["calls_per_run"] = calls / self._runs
            if calls and not self._totals.sums_amounts:  # amounts that vary are means over all runs
                row["typical_ns"] = total_ns / calls
            if self._extra_ns > 0:
                extra_ns = self._slow(group)[1] - self._slow_runs * total_ns / self._runs
                row["tail_share"] = max(0.0, extra_ns / self._extra_ns)
        return row

    def _typical(self, group: Iterable[Series]) -> tuple[int, int]:
        """Return the count and the time of these series in the runs that did not stall."""
        parts = [self._by_latency[series].up_to(self._limit) for series in group]
        return sum(part.count for part in parts), sum(part.total_ns for part in parts)

    def _slow(self, group: Collection[Series]) -> tuple[int, int]:
        """Return their count and time in the other runs: the sample's stalls, and the outliers."""
        outliers = [outlier for series in group for outlier in self._outliers_of.get(series, ())]
        parts = [self._by_latency[series] for series in (*group, *outliers)]
        count, total_ns = self._typical(group)
        return sum(part.count for part in parts) - count, sum(part.total_ns for part in parts) - total_ns

    def _selected(self, kind: Kind) -> list[Series]:
        return [s for s in self._of(kind) if self._totals.log.sieve.takes_operator(s.backend, s.phase)]

    def _of(self, kind: Kind) -> list[Series]:
        return [series for series in self._used if series.kind == kind]

    def _sum(self, group: Iterable[Series]) -> Histogram:
        return Histogram.total([self._used[series] for series in group])


def _sampled(series: Series) -> Series:
    return series._replace(is_outlier=False)


def _operator_key(series: Series) -> tuple[Any, ...]:
    """Return a key that sorts in execution order: forward, then backward in reverse, then updates."""
    stage = {"backward": 1, "update": 2}.get(series.phase, 0)
    model = -1 if series.model.number is None else series.model.number
    position = -series.position if series.phase == "backward" else abs(series.position)
    is_unmapped = series.position < 0  # it has no place among the file's operators, so it comes after them
    return stage, model, series.subgraph, is_unmapped, position, series.phase, series.type
