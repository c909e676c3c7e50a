"""Where a model's time goes: TFLite's tables, from logs alone."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial, reduce
from operator import add

import pyarrow as pa

from instrument import UsageError
from sinks.analysis.histogram import Histogram
from sinks.analysis.identity import OPERATOR_COLUMNS, ModelIdentity, Models
from sinks.analysis.result import Result
from sinks.analysis.selection import Selection, Sieve
from sinks.analysis.summary.notes import (
    coarse_clock,
    empty_selection,
    launch_times,
    mixed_settings,
    waits_between_steps,
)
from sinks.analysis.summary.scan import scan
from sinks.analysis.summary.section import Section
from sinks.analysis.summary.slowest import SlowRun
from sinks.analysis.summary.tally import PERIODS_S, Origin, SectionKey, Series, Tally
from sinks.arrow.catalog import Catalog, Row
from sinks.arrow.reader import Logs, as_list, list_segments, read_catalog

_TEXT, _INT, _SHARE = pa.string(), pa.int64(), pa.float64()
_STATISTICS = dict.fromkeys(("count", "median_ns", "p95_ns", "p99_ns", "mean_ns"), _INT)
_PART = {"per_run_ns": _INT, "share": _SHARE}
_OPERATOR = {"section": _INT, "model": _INT, "subgraph": _INT, "index": _INT, "phase": _TEXT, "type": _TEXT}
_OPERATOR |= {"name": _TEXT, "backend": _TEXT, **_STATISTICS, **_PART}
_CAUSE = {name: _OPERATOR[name] for name in OPERATOR_COLUMNS}
_CAUSES = 3
_GROUPS = ("model", "host", "backend", "phase", *PERIODS_S)

_SCHEMAS = {
    "sections": pa.schema(
        {"section": _INT, "model": _INT, "name": _TEXT, "hash": _TEXT, "properties": _TEXT, "plan": _TEXT}
        | {"group": _TEXT}
        | {"warm_runs": _INT, "cold_runs": _INT, "failed_runs": _INT, **_STATISTICS, "unattributed_ns": _INT}
        | {f"unobserved_{name}": _INT for name in _STATISTICS}
        | {"unobserved_failed_runs": _INT, "felt_median_ns": _INT, "rounding_ns": _INT}
    ),
    "operators": pa.schema(_OPERATOR),
    "kernels": pa.schema(_OPERATOR),
    "types": pa.schema(
        {"section": _INT, "type": _TEXT, "phase": _TEXT, "operators": _INT, **_STATISTICS, **_PART}
    ),
    "scopes": pa.schema({"section": _INT, "name": _TEXT, **_STATISTICS}),
    "slowest": pa.schema(
        {"source": _TEXT, "host": _TEXT, "run": _INT, "time": _TEXT, "model": _INT, "plan": _TEXT}
        | {"cold": pa.bool_(), "failed": pa.bool_(), "duration_ns": _INT}
        | {"causes": pa.list_(pa.struct({**_CAUSE, "excess_ns": _INT}))}
    ),
}


@dataclass(frozen=True)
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


def summarize(
    logs: Logs,
    *,
    select: Selection | None = None,
    by: Collection[str] = (),
    slowest: int = 0,
    scheduler: str | None = None,
) -> Summary:
    """Statistics of the warm runs that succeeded or, for a model and plan with none, of the cold ones.

    `by` host, minute, hour or day splits the sections; `by` backend or phase regroups `types`. With the
    address of a Dask `scheduler`, its workers read the segments.
    """
    logs, by = as_list(logs), _parse_groups(by)
    catalog = read_catalog(logs)
    models = Models(catalog)
    sieve = Sieve(select or Selection(), catalog, models)
    tally = scan(
        list_segments(logs, "events"), partial(Tally, catalog, models, sieve, by, slowest), scheduler
    )
    histograms = tally.histograms()
    unobserved, felt = (_latencies(table, catalog, models, tally, by) for table in ("latencies", "felt"))
    failures: Counter[tuple[ModelIdentity, str]] = Counter()
    for (source, index), row in catalog.tables["failures"].items():
        if not sieve.has_window and sieve.takes(source, index):
            failures[models.of(source, index), tally.label(source, None)] += row["count"]
    sections: dict[SectionKey, dict[Series, Histogram]] = defaultdict(dict)
    for series, histogram in histograms.items():
        sections[series.section][series] = histogram
    tables: dict[str, list[Row]] = {name: [] for name in _SCHEMAS}
    notes = list(empty_selection(sieve, histograms))
    in_order = sorted(sections, key=lambda key: (key[0].number is None, key[0].number, *key[1:]))
    for number, (model, plan, group) in enumerate(in_order):
        rows = Section(sections[model, plan, group], tally, catalog).rows(by)
        rows["sections"][0] |= {**vars(model), "model": model.number, "plan": plan, "group": group}
        if own := felt.get((model, plan, group)):
            rows["sections"][0]["felt_median_ns"] = _statistics(own)["median_ns"]
        beside = unobserved.get((model, "", group), {}) if plan != "training" else {}
        if beside:
            statistics = _statistics(beside)
            rows["sections"][0] |= {f"unobserved_{name}": value for name, value in statistics.items()}
        rows["sections"][0]["unobserved_failed_runs"] = failures[model, group]
        notes += mixed_settings(model, {*tally.origins[model, plan, group], *beside}, catalog)
        notes += coarse_clock(rows["sections"][0])
        notes += launch_times(rows["sections"][0])
        for name, found in rows.items():
            tables[name] += [{"section": number, **row} for row in found]
    notes += waits_between_steps(logs, tables["sections"], models, sieve)
    tables["slowest"] = [_explained(run, tables, tally, catalog) for run in tally.slowest.runs]
    dropped_runs = sum(row["dropped_runs"] for row in catalog.tables["drops"].values())
    arrow = {name: pa.Table.from_pylist(rows, _SCHEMAS[name]) for name, rows in tables.items()}
    return Summary(tally.runs, dropped_runs, **arrow, notes=tuple(dict.fromkeys(notes)))


def _parse_groups(by: Collection[str]) -> set[str]:
    parts = [by] if isinstance(by, str) else by
    names = {name.strip().lower() for part in parts for name in part.split(",")}
    if unknown := names - set(_GROUPS):
        raise UsageError(f"a summary cannot be split by {unknown.pop()!r}; choose from {', '.join(_GROUPS)}")
    return names


def _latencies(
    table: str, catalog: Catalog, models: Models, tally: Tally, by: set[str]
) -> dict[SectionKey, dict[Origin, dict[int, int]]]:
    """By section, how often each origin had each latency. Unobserved runs have a plan with no name."""
    found: dict[SectionKey, dict[Origin, dict[int, int]]] = defaultdict(dict)
    # The log does not say when these runs were, so they cannot stand beside a stretch of time.
    if not (tally.sieve.has_window or by & PERIODS_S.keys()):
        for row in catalog.tables[table].values():
            if tally.sieve.takes(*(origin := (row["source"], row["model"]))):
                section = models.of(*origin), row.get("plan", ""), tally.label(row["source"], None)
                found[section].setdefault(origin, {})[row["latency_ns"]] = row["count"]
    return found


def _statistics(counts: Mapping[Origin, dict[int, int]]) -> Row:
    return reduce(add, map(Histogram.of, counts.values())).statistics()


def _explained(run: SlowRun, tables: Mapping[str, list[Row]], tally: Tally, catalog: Catalog) -> Row:
    """With the operators that most exceeded their usual time for a run."""
    began_ns = run.start_ns + catalog.wall_offset_ns(run.source)
    place = run.model.number, run.plan, tally.label(run.source, began_ns)
    section = next(s for s in tables["sections"] if (s["model"], s["plan"], s["group"]) == place)
    usual_ns = {
        tuple(row[key] for key in _CAUSE): row["median_ns"] * row["count"] // (section["count"] or 1)
        for row in (*tables["operators"], *tables["kernels"])
        if row["section"] == section["section"]
    }
    excess_ns = Counter({key: ns - usual_ns[key] for key, ns in run.operators_ns.items() if key in usual_ns})
    causes = [
        dict(zip(_CAUSE, key, strict=True), excess_ns=ns) for key, ns in (+excess_ns).most_common(_CAUSES)
    ]
    began = datetime.fromtimestamp(began_ns / 1e9, UTC)
    where = (
        run.source,
        catalog.row("sources", run.source).get("host"),
        run.run,
        began.isoformat(timespec="milliseconds"),
    )
    what = run.model.number, run.plan, run.is_cold, run.is_failed, run.duration_ns, causes
    return dict(zip(_SCHEMAS["slowest"].names, (*where, *what), strict=True))
