"""Where a model's time goes: TFLite's tables, from logs alone."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa

from instrument import EventType
from sinks.analysis import display
from sinks.analysis.advice import notes
from sinks.analysis.advice.findings import findings
from sinks.analysis.facts import SHAPE
from sinks.analysis.histogram import Histogram
from sinks.analysis.identity import OPERATOR_COLUMNS, ModelIdentity, Origin
from sinks.analysis.layers import LAYERS_SCHEMA, OPERATOR_FACT_COLUMNS, layer_rows, with_operator_facts
from sinks.analysis.scan import CountedCalls, Log, scan
from sinks.analysis.selection import Selection
from sinks.analysis.summary.grouping import Census, Grouping
from sinks.analysis.summary.slowest import slowest_rows
from sinks.analysis.summary.totals import (
    PERIODS_S,
    Kind,
    SectionKey,
    Series,
    SummaryTotals,
    amounts_vary,
)
from sinks.analysis.wording import Result
from sinks.arrow.catalog import Row
from sinks.arrow.reader import Logs, list_segments, read_rows
from sinks.arrow.schema import EXPIRED

_MEAN_CUT_NS = 500
_EVENT_TYPES = {
    Kind.OPERATOR: EventType.OPERATOR_INVOKE_EVENT,
    Kind.KERNEL: EventType.DELEGATE_OPERATOR_INVOKE_EVENT,
}


_TEXT, _INT, _SHARE = pa.string(), pa.int64(), pa.float64()
_STATISTICS = dict.fromkeys(("count", "median_ns", "p95_ns", "p99_ns", "mean_ns"), _INT)
_PART = {"per_run_ns": _INT, "share": _SHARE}
_OPERATOR = {"section": _INT, "model": _INT, "subgraph": _INT, "index": _INT, "phase": _TEXT, "type": _TEXT}
_OPERATOR |= {"name": _TEXT, "backend": _TEXT, **_STATISTICS, **_PART}
_CAUSE = {name: _OPERATOR[name] for name in OPERATOR_COLUMNS}

SCHEMAS = {
    "sections": pa.schema(
        {"section": _INT, "model": _INT, "name": _TEXT, "hash": _TEXT, "properties": _TEXT, "plan": _TEXT}
        | {"group": _TEXT}
        | {"warm_runs": _INT, "cold_runs": _INT, "failed_runs": _INT, **_STATISTICS, "unattributed_ns": _INT}
        | {f"unobserved_{name}": _INT for name in _STATISTICS}
        | {"unobserved_failed_runs": _INT, "felt_median_ns": _INT, "rounding_ns": _INT}
    ),
    "operators": pa.schema(_OPERATOR | OPERATOR_FACT_COLUMNS),
    "layers": LAYERS_SCHEMA,
    "kernels": pa.schema(_OPERATOR),
    "types": pa.schema(
        {"section": _INT, "type": _TEXT, "phase": _TEXT, "operators": _INT, **_STATISTICS, **_PART}
    ),
    "scopes": pa.schema({"section": _INT, "name": _TEXT, **_STATISTICS, **_PART}),
    "sizes": pa.schema(
        {"section": _INT, "smallest": _TEXT, "largest": _TEXT, "min_elements": _INT, "max_elements": _INT}
        | _STATISTICS
    ),
    "slowest": pa.schema(
        {"source": _TEXT, "host": _TEXT, "run": _INT, "time": _TEXT, "model": _INT, "plan": _TEXT}
        | {"cold": pa.bool_(), "failed": pa.bool_(), "duration_ns": _INT}
        | {"causes": pa.list_(pa.struct({**_CAUSE, "excess_ns": _INT}))}
        | {"pid": _INT, "attributes": pa.map_(_TEXT, _TEXT), "input_shapes": pa.list_(pa.list_(_INT))}
        | {"cpu_ns": _INT, "gc_ns": _INT, "trace_id": _TEXT, "usual_ns": _INT}
        | {"cause_kind": _TEXT, "cause": _TEXT}
    ),
}


_GROUPS = ("model", "layer", SHAPE, "host", "backend", "phase", *PERIODS_S)


class Section:
    """The runs of one model on one plan."""

    def __init__(self, histograms: Mapping[Series, Histogram], totals: SummaryTotals) -> None:
        self._totals, self._catalog = totals, totals.log.catalog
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
            smallest, *_, largest = sorted(end for series in group for end in self._totals.shapes[series])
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
                | {"name": self._catalog.row("operators", *self._totals.names[series], *key).get("name", "")}
                | {"backend": ", ".join(sorted({series.backend for series in group})), **self._part(group)}
            )
            if self._totals.amounts and kind == Kind.OPERATOR:
                rows[-1]["mean_amounts"] = self._totals.amounts.means(group, rows[-1]["count"])
        return rows

    def _part(self, group: Iterable[Series]) -> Row:
        histogram = self._sum(group)
        if not self._runs:
            return histogram.statistics()
        total_ns = histogram.total_ns
        per_run_ns, share = round(total_ns / self._runs), total_ns / max(1, self._runs_ns)
        return {**histogram.statistics(), "per_run_ns": per_run_ns, "share": share}

    def _selected(self, kind: Kind) -> list[Series]:
        return [s for s in self._of(kind) if self._totals.log.sieve.takes_operator(s.backend, s.phase)]

    def _of(self, kind: Kind) -> list[Series]:
        return [series for series in self._used if series.kind == kind]

    def _sum(self, group: Iterable[Series]) -> Histogram:
        return Histogram.total([self._used[series] for series in group])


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


@dataclass(frozen=True, repr=False)
class Summary(Result):
    """docs/analysis.md explains the columns."""

    runs: int
    """Observed runs in the logs, cold and failed ones too."""
    dropped_runs: int
    sections: pa.Table
    """A row for each model and plan. The other tables refer to it by `section`."""
    operators: pa.Table
    types: pa.Table
    kernels: pa.Table
    scopes: pa.Table
    slowest: pa.Table
    notes: tuple[str, ...] = ()
    """Sentences that warn where the figures could mislead, or that the selection matches nothing."""
    findings: tuple[str, ...] = ()
    """What the tables come to, in sentences, with the most important first."""
    layers: pa.Table = field(default_factory=SCHEMAS["layers"].empty_table)
    sizes: pa.Table = field(default_factory=SCHEMAS["sizes"].empty_table)
    """The latency of each section's runs, by the size of their inputs."""

    def __repr__(self) -> str:
        return display.as_text(vars(self))

    def _repr_html_(self) -> str:
        return display.as_html(vars(self))


def summarize(
    logs: Logs,
    *,
    select: Selection | None = None,
    by: Collection[str] = (),
    slowest: int = 0,
    scheduler: str | None = None,
) -> Summary:
    """Statistics of the warm runs that succeeded or, for a model and plan with none, of the cold ones.

    `by` shape, host, minute, hour, day or an attribute's name splits the sections; `by` backend or phase
    regroups `types`. `slowest` is the number of requests to explain. With the address of a Dask `scheduler`,
    its workers read the segments.
    """
    log, (by, facts) = Log(logs, select, scheduler), _parse_groups(by)
    grouping = Grouping(facts, _census(log, facts).checked(_GROUPS), log.models) if facts else None
    (totals,) = scan(
        log, partial(SummaryTotals, slowest=slowest, sums_amounts=amounts_vary(log), by=by, grouping=grouping)
    )
    return summary_of(totals, by)


def summary_of(totals: SummaryTotals, by: Collection[str] = ()) -> Summary:
    """Turn a log's totals into tables, notes and findings. `by` has the built-in groups that they are in."""
    log = totals.log
    tables, found = _section_tables(totals, by)
    if log.sieve.conditions and not totals.runs:
        found += _census(
            Log(log.paths, None, log.scheduler), list(log.sieve.conditions.wanted)
        ).descriptions()
    if SHAPE in by and totals.runs and not tables["sizes"]:
        found.append("These runs have no input shapes, as in logs that older versions of optap wrote.")
    expired = read_rows(list_segments(log.paths, "expired"), EXPIRED)
    found += notes.about_log(log, tables["sections"], expired)
    tables["layers"] = layer_rows(tables["operators"], log.catalog, log.models)
    tables["operators"] = with_operator_facts(tables["operators"], log.catalog, log.models)
    tables["slowest"] = slowest_rows(totals.slowest, log.catalog, log.models)
    dropped_runs = sum(row["dropped_runs"] for row in (*log.catalog.tables["drops"].values(), *expired))
    arrow = {name: pa.Table.from_pylist(rows, SCHEMAS[name]) for name, rows in tables.items()}
    return Summary(
        totals.runs, dropped_runs, **arrow, notes=tuple(dict.fromkeys(found)), findings=findings(tables)
    )


def _census(log: Log, names: list[str]) -> Census:
    census: Census = scan(log, partial(Census, names=names))[0]
    return census


def _section_tables(totals: SummaryTotals, by: Collection[str]) -> tuple[dict[str, list[Row]], list[str]]:
    """Return the rows of all sections by table, and the notes on them."""
    log, histograms = totals.log, totals.histograms.by_key()
    counted: dict[tuple[ModelIdentity, str], dict[Origin, CountedCalls]] = defaultdict(dict)
    for origin, calls in log.counted_calls().items():
        counted[log.models.of(*origin), totals.label(origin[0])][origin] = calls
    sections: dict[SectionKey, dict[Series, Histogram]] = defaultdict(dict)
    for series, histogram in histograms.items():
        sections[series.section][series] = histogram
    tables: dict[str, list[Row]] = {name: [] for name in SCHEMAS}
    operators = {(each.backend, each.phase) for each in histograms if each.kind in _EVENT_TYPES}
    found = list(notes.empty_selection(log.sieve, operators, has_events=bool(histograms)))
    in_order = sorted(
        sections, key=lambda key: (key[0].number is None, key[0].number, key[1], totals.group_order[key[2]])
    )
    for number, (model, plan, group) in enumerate(in_order):
        rows = Section(sections[model, plan, group], totals).rows(by)
        section, beside = rows["sections"][0], counted[model, group]
        section |= {**vars(model), "model": model.number, "plan": plan, "group": group}
        section |= _counted_columns(beside.values(), plan)
        unobserved = [origin for origin in beside if beside[origin].unobserved_ns and plan != "training"]
        found += notes.mixed_settings(model, {*totals.origins[model, plan, group], *unobserved}, log.catalog)
        if SHAPE not in by and (model.number is not None or number == 0):  # or its models have said it
            found += notes.mixed_shapes(section, rows["sizes"])
        found += [*notes.coarse_clock(section), *notes.launch_times(section)]
        for name, own in rows.items():
            tables[name] += [{"section": number, **row} for row in own]
    return tables, found


def _counted_columns(counted: Collection[CountedCalls], plan: str) -> Row:
    """Return what a section says of unobserved calls, and of how long callers waited for its own."""
    unobserved_ns, waited_ns = Counter[int](), Counter[int]()
    for calls in counted:
        unobserved_ns.update(calls.unobserved_ns)
        waited_ns.update(calls.caller_latencies_ns.get(plan))
    columns = {"unobserved_failed_runs": sum(calls.failed for calls in counted)}
    if waited_ns:
        columns["felt_median_ns"] = Histogram.of(waited_ns).quantile_ns(0.5)
    if unobserved_ns and plan != "training":
        columns |= {
            f"unobserved_{name}": value for name, value in Histogram.of(unobserved_ns).statistics().items()
        }
    return columns


def _parse_groups(by: Collection[str]) -> tuple[set[str], list[str]]:
    """Return the built-in groups, in any letter case, and the facts to split by: attributes and the shape."""
    names = [name.strip() for part in ([by] if isinstance(by, str) else by) for name in part.split(",")]
    built_in = {name.lower() for name in names} & set(_GROUPS)
    facts = [SHAPE] * (SHAPE in built_in)
    facts += [name.removeprefix("attribute:") for name in names if name and name.lower() not in built_in]
    return built_in, list(dict.fromkeys(facts))
